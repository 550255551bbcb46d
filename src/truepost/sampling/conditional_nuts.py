"""PyMC's NUTS on some coordinates of a compiled log density, given the others.

nutpie cannot do this: it keeps the last gradient between draws, which an update of the other
coordinates would make stale.
"""

import numpy as np
import pymc as pm
from pymc.blocking import RaveledVars
from pymc.step_methods.hmc.quadpotential import QuadPotentialDiagAdapt

from truepost.compilation import CompiledFunction
from truepost.core.types import Array
from truepost.errors import SamplingError

STATISTICS = {"diverging": bool, "energy": float, "tree_depth": int, "reached_max_treedepth": bool}
_PYMC_NAMES = ("diverging", "energy", "depth", "reached_max_treedepth")
# The mass matrix is estimated in doubling windows, the first of this length.
_FIRST_WINDOW, _DISCARDED_DRAWS = 25, 10


class ConditionalNUTS:
    """One chain's NUTS, which updates `point[indices]` in place.

    It also has the attributes of `pm.model.core.ValueGradFunction` that PyMC's step method reads.

    Args:
        density: From a point to its log density, followed by the gradient in every coordinate.
    """

    dtype, _raveled_inputs = "float64", True

    def __init__(
        self,
        density: CompiledFunction,
        point: Array,
        indices: Array,
        target_accept: float,
        rng: np.random.Generator,
    ) -> None:
        self._density, self._point, self._indices = density, point, indices
        self._gradient_indices, self._extra_vars_shared = indices + 1, dict[str, object]()
        start, size = point[indices], len(indices)
        self._layout = (("x", (size,), size, start.dtype),)
        potential = QuadPotentialDiagAdapt(
            size,
            start,
            adaptation_window=_FIRST_WINDOW,
            adaptation_window_multiplier=2,
            discard_window=_DISCARDED_DRAWS,
            dtype=self.dtype,
            rng=rng.spawn(1)[0],
        )
        # The step method needs a model only for its variable's name and size.
        with pm.Model(model=None):
            self._step = pm.NUTS(
                [pm.Flat("x", shape=size)],
                logp_dlogp_func=self,
                initial_point={"x": start},
                potential=potential,
                target_accept=target_accept,
                rng=rng.spawn(1)[0],
            )

    def update_point(self, is_adapting: bool) -> list[float]:
        """Make one transition, and return its `STATISTICS`."""
        self._step.tune = is_adapting
        try:
            end, [statistics] = self._step.astep(
                RaveledVars(self._point[self._indices], self._layout)
            )
        except pm.exceptions.SamplingError as error:
            raise SamplingError("NUTS started at a log density that is not finite.") from error
        self._point[self._indices] = end.data
        return [statistics[name] for name in _PYMC_NAMES]

    def _pytensor_function(self, position: Array) -> tuple[float, Array]:
        self._point[self._indices] = position
        result = self._density(self._point)[0]
        return result[0], result[self._gradient_indices]
