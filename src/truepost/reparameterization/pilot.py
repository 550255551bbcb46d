"""A short NUTS run, which locates the posterior and measures a parameterization's efficiency."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm

from truepost.core.types import Values
from truepost.sampling import Sampler
from truepost.verdict.diagnostics import compute_bulk_ess
from truepost.verdict.divergences import MAX_DIVERGENT_FRACTION

# About a sixth, and a half, of the iterations of a default run.
SHORT_RUN: dict[str, Any] = {"chains": 2, "tune": 200, "draws": 300}
LONG_RUN: dict[str, Any] = {"chains": 3, "tune": 300, "draws": 700}
# Enough draws to find the variance of a function of the hyperparameters within 30%.
POINT_COUNT = 32
# The ratio of two short runs' efficiencies can be off by a factor of 2, so long runs decide
# within this range. Their ratio varies by about 25%, and must exceed MIN_GAIN.
UNCERTAIN_GAINS, MIN_GAIN = (0.5, 2.5), 1.25
# NUTS on independent normals has about twice this ESS per gradient, so little can be gained.
SUFFICIENT_EFFICIENCY = 0.1
# The cost of a leapfrog step, in observations: for the step itself, and for each coordinate.
STEP_WORK, COORDINATE_WORK = 300, 2


@dataclass(frozen=True)
class Pilot:
    """The result of a pilot run.

    Attributes:
        draws: A few evenly spaced draws of the free variables.
        efficiency: The least ESS of an element's location or spread, per gradient evaluation.
        work: The cost of a leapfrog step, in observations. A measured time would be irreproducible.
    """

    draws: list[Values]
    efficiency: float
    divergent_fraction: float
    work: float

    @property
    def is_efficient(self) -> bool:
        return self.efficiency > SUFFICIENT_EFFICIENCY and not self.divergent_fraction

    def is_close_to(self, other: Pilot, cost_ratio: float) -> bool:
        """Whether short runs cannot tell which is better. See `is_better_than`."""
        low, high = UNCERTAIN_GAINS
        return low < self.efficiency / other.efficiency / cost_ratio < high

    def is_better_than(self, other: Pilot, cost_ratio: float) -> bool:
        """`cost_ratio` is the cost of this model's gradient over that of the other's."""
        if self.divergent_fraction > 2 * max(other.divergent_fraction, MAX_DIVERGENT_FRACTION):
            return False
        removes_divergences = other.divergent_fraction > max(
            2 * self.divergent_fraction, MAX_DIVERGENT_FRACTION
        )
        gain = self.efficiency / other.efficiency / cost_ratio
        return gain > (1 if removes_divergences else MIN_GAIN)


def run_pilot(model: pm.Model, names: Sequence[str], is_long: bool = False) -> Pilot:
    """Sample `model` with a fixed seed, and measure the ESS of the variables `names`."""
    sampler, options = Sampler(model), LONG_RUN if is_long else SHORT_RUN
    chains, shape = sampler.run(seed=0, **options), (options["chains"], options["draws"])
    columns = [chains.values[name].reshape(*shape, -1) for name in names]
    elements = np.moveaxis(np.concatenate(columns, axis=-1), -1, 0)
    elements = elements[np.ptp(elements, axis=(1, 2)) > 0]
    folded = np.abs(elements - np.median(elements, axis=(1, 2), keepdims=True))
    ess = compute_bulk_ess(np.concatenate([elements, folded]))
    min_ess = np.nanmin(ess, initial=np.prod(shape)) if len(ess) else 1.0
    # Consecutive draws alternate between the chains, so any leading subset covers them all.
    indices = np.linspace(0, shape[1] - 1, POINT_COUNT).astype(int)
    draws: list[Values] = [
        {rv.name: chains.values[rv.name][i % shape[0], index] for rv in model.free_RVs}
        for i, index in enumerate(np.random.default_rng(0).permutation(indices))
    ]
    efficiency = float(min_ess / max(chains.stats["n_steps"].sum(), 1))
    work = STEP_WORK + COORDINATE_WORK * sampler.density.size
    work += sum(x.size for x in chains.observed.values())
    return Pilot(draws, efficiency, float(chains.stats["diverging"].mean()), work)
