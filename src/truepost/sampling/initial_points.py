"""Search for initial points at which the log density is finite."""

from collections.abc import Iterator

import numpy as np

from truepost.compilation import LogDensity
from truepost.core.types import Array
from truepost.errors import SamplingError

# Radii of the uniform jitter, in the order tried: PyMC's radius of 1, then smaller ones, then 1
# for as many attempts as nutpie makes, then larger ones.
_JITTER_RADII = (*[1.0] * 50, 0.1, 0.01, 1e-4, 0.0, *[1.0] * 500, *[5.0] * 100, *[25.0] * 100)
# Draws of PyMC's jittered initial point, which is slower to evaluate. nutpie tries 500.
_PYMC_JITTER_ATTEMPTS = 1000


class InitialPoints:
    """Valid initial points (size,), with their continuous coordinates jittered around `origin`.

    With `prefer_origin`, a valid origin is used unchanged. The last candidates come from PyMC's
    jitter, which also works where the origin is not finite.

    Attributes:
        first: The first valid point, which also replaces the result of a later failed search.
    """

    def __init__(
        self, density: LogDensity, origin: Array, prefer_origin: bool, rng: np.random.Generator
    ) -> None:
        self._density, self._origin = density, origin
        self._radii = (0.0, *_JITTER_RADII) if prefer_origin else _JITTER_RADII
        first = self._find_point(rng)
        if first is None and density.recover_from_overflow(origin):
            first = self._find_point(rng)
        if first is None:
            raise SamplingError(
                "No initial point has a finite log density and gradient. Check that the data "
                "are possible under the model, or set an initval; model.debug() names the term."
            )
        self.first = first

    def draw_point(self, rng: np.random.Generator) -> Array:
        point = self._find_point(rng)
        return self.first if point is None else point

    def _find_point(self, rng: np.random.Generator) -> Array | None:
        return next(filter(self._density.is_valid_start, self._generate_candidates(rng)), None)

    def _generate_candidates(self, rng: np.random.Generator) -> Iterator[Array]:
        density = self._density
        for radius in self._radii:
            yield self._origin + density.is_continuous * rng.uniform(-radius, radius, density.size)
        for _ in range(_PYMC_JITTER_ATTEMPTS):
            yield density.draw_jittered_point(rng)
