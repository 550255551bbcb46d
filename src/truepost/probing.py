"""The verdict's queries on a PyMC model: its variables, its support, and the score test."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from truepost.core.draws import Chains
from truepost.core.labels import Labels
from truepost.core.types import Array, Values
from truepost.verdict.score_result import ScoreResult

if TYPE_CHECKING:
    from truepost.compilation import LogDensity

PROBE_COUNT = 200
# A probe is one random step, and a trajectory is many. On Uniform likelihoods, a trajectory
# crosses the boundary 2 to 3 times as often as a probe does.
DIVERGENCES_PER_CROSSING = 4
# Curvature is a second difference over this fraction of a step.
CURVATURE_STEP = 0.2
# A posterior is a funnel if its curvature at one draw is this many times that at another, for
# over this fraction of pairs. NUTS tolerates a factor of about 4 at its adapted step size.
FUNNEL_CURVATURE_RATIO, MAX_FUNNEL_FRACTION = 25, 0.03
NORMAL_IQR = 1.349
# Few points are transformed, so PyTensor's Python backend is faster than a compilation.
MODE = "FAST_COMPILE"


class ModelProbe:
    """Implements `truepost.verdict.probe.Probe`. `get_model` is called on first use.

    Where the log density cannot be evaluated, the answers are the ones that change no verdict:
    no boundary exists, and the point is in the support.
    """

    def __init__(self, get_model: Callable[[], Any]) -> None:
        self._get_model = get_model
        self._layout: list[Array] = []

    @cached_property
    def _model(self) -> Any:
        return self._get_model()

    @cached_property
    def free_names(self) -> tuple[str, ...]:
        return tuple(rv.name for rv in self._model.free_RVs)

    @property
    def free_shapes(self) -> dict[str, tuple[int, ...]]:
        from truepost.score.graph.transforms import evaluate_free_shapes

        return evaluate_free_shapes(self._model)

    @property
    def labels(self) -> Labels:
        return Labels.from_model(self._model)

    def run_score_test(
        self, values: Values, names: Sequence[str], rng: np.random.Generator
    ) -> ScoreResult:
        from truepost.score.run import run_score_test

        return run_score_test(self._model, values, var_names=names, seed=rng)

    def is_reproduced(self, values: Values, name: str) -> bool:
        from truepost.score.graph.deterministics import is_reproduced

        return is_reproduced(self._model, values, name)

    def find_boundary(self, chains: Chains) -> tuple[float, Array | None]:
        """Step away from divergent draws in unconstrained space, and count non-finite densities.

        Each step is the difference of two random draws, so it has the posterior's scale. A bound
        that a transform removes, or that lies far from the draws, is never crossed. In a funnel
        the two causes of divergence cannot be told apart, so its boundaries explain none.
        """
        rng, diverging = np.random.default_rng(0), chains.stats["diverging"]
        try:
            draws = {name: np.concatenate(chains.values[name]) for name in self.free_names}
            starts, points = (
                np.array([self._unconstrain({k: x[row] for k, x in draws.items()}) for row in rows])
                for rows in (
                    rng.choice(np.flatnonzero(diverging), PROBE_COUNT),
                    rng.choice(diverging.size, PROBE_COUNT),
                )
            )
            steps = (points - np.roll(points, 1, axis=0)) * self._is_continuous
            probes = np.stack([starts, starts + steps], axis=1)
            probes = probes[np.isfinite(probes).all(axis=(1, 2))]
            crossings = probes[~np.isfinite(self._evaluate(probes[:, 1]))]
            if not len(crossings) or self._is_funnel(points, steps):
                return 0.0, None
        except Exception:
            return 0.0, None
        return min(DIVERGENCES_PER_CROSSING * len(crossings) / PROBE_COUNT, 1.0), crossings

    def is_in_support(self, point: Values) -> bool:
        try:
            for rv in self._model.free_RVs:
                if rv.dtype.startswith(("int", "uint")) and np.any(point[rv.name] % 1):
                    return False
            return bool(np.isfinite(self._evaluate(self._unconstrain(point)[None])[0]))
        except Exception:
            return True

    @np.errstate(all="ignore")
    def _is_funnel(self, points: Array, steps: Array) -> bool:
        """Compare the curvature along each step at two draws. Both are shaped (probe, element)."""
        if np.count_nonzero(self._is_continuous) < 2:
            return False
        steps, centers = CURVATURE_STEP * np.roll(steps, 2, axis=0), self._evaluate(points)
        first, second = (
            2 * np.roll(centers, shift)
            - sum(self._evaluate(np.roll(points, shift, axis=0) + x) for x in (steps, -steps))
            for shift in (0, 1)
        )
        # The curvature of a normal with the same quartiles stands in where the density is flat.
        scale = np.ptp(np.quantile(points, [0.25, 0.75], axis=0), axis=0) / NORMAL_IQR
        typical = np.nansum((steps / scale) ** 2, axis=1)
        ratios = np.maximum(first, second) / np.maximum(np.minimum(first, second), typical)
        ratios = ratios[np.isfinite(first + second)]
        return bool(np.mean(ratios > FUNNEL_CURVATURE_RATIO) > MAX_FUNNEL_FRACTION)

    @np.errstate(all="ignore")
    def _unconstrain(self, point: Values) -> Array:
        """The value variables at `point`, as one vector. Records their layout."""
        inputs = [np.asarray(point[rv.name], rv.dtype) for rv in self._model.free_RVs]
        self._layout = [np.asarray(x) for x in self._forward(*inputs)]
        return np.concatenate(self._layout, axis=None, dtype=float)

    @property
    def _is_continuous(self) -> Array:
        return np.concatenate([np.full(x.size, x.dtype.kind == "f") for x in self._layout])

    def _evaluate(self, points: Array) -> Array:
        """The log density at unconstrained points shaped (point, element)."""
        return self._log_density.compute_values(points)

    @cached_property
    def _forward(self) -> Any:
        """Maps the free variables to their value variables."""
        import pymc as pm

        model, outputs = self._model, []
        for rv in model.free_RVs:
            transform = model.rvs_to_transforms[rv]
            outputs.append(rv if transform is None else transform.forward(rv, *rv.owner.inputs))
        return pm.compile(
            model.free_RVs, outputs, mode=MODE, on_unused_input="ignore", random_seed=0
        )

    @cached_property
    def _log_density(self) -> LogDensity:
        from truepost.compilation import LogDensity

        return LogDensity(self._model)
