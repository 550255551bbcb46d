"""The draws of one variable together with its marginal in a reference."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from truepost.core.draws import Chains
from truepost.core.types import Array
from truepost.distributions.base import Marginal
from truepost.distributions.posterior import Posterior
from truepost.verdict.draws import align_draws
from truepost.verdict.mean_test import MAX_DEGREES_OF_FREEDOM, compute_degrees_of_freedom
from truepost.verdict.moments import compute_moments
from truepost.verdict.pit import PitStatistics, compute_pit_statistics
from truepost.verdict.rounding import CSV_RELATIVE_PRECISION, Resolution
from truepost.verdict.variable_summary import Variable, create_generator, summarize_variables

# Without moments, an element is constant if the quantiles at these probabilities are equal.
RANGE_PROBABILITIES = np.array([1e-9, 1 - 1e-9])
# The relative rounding error of a short sum in double precision.
SUM_RELATIVE_PRECISION = 1e-14
# The minimum, the 10%, 50% and 90% quantiles, and the maximum, which findings quote.
REPORTED_PROBABILITIES = np.array([0, 0.1, 0.5, 0.9, 1])


@dataclass(frozen=True)
class ComparedVariable(Variable):
    """A variable that the reference covers.

    Attributes:
        moments: The result of `compute_moments`.
        rounding_noise: What rounding can leave of a sum that should be zero.
    """

    marginal: Marginal
    moments: tuple[Array, Array, tuple[str, ...]]
    resolution: Resolution
    pit: PitStatistics
    rounding_noise: float

    @cached_property
    def exact_moments(self) -> tuple[Array, Array, Array]:
        mean, sd, unknown_names = self.moments
        return mean.ravel(), sd.ravel(), np.isnan(mean + sd).ravel() & bool(unknown_names)

    @cached_property
    def center_and_scale(self) -> tuple[Array, Array]:
        """The exact mean and sd, or the midpoint and half the range where they are unknown."""
        mean, sd, is_unknown = self.exact_moments
        if not is_unknown.any():
            return mean, sd
        low, high = self.compute_quantiles(RANGE_PROBABILITIES)
        center, scale = np.where(is_unknown, [(low + high) / 2, (high - low) / 2], [mean, sd])
        return center, scale

    @cached_property
    def is_constant(self) -> Array:
        (center, scale), resolution = self.center_and_scale, self.resolution
        is_noise = (np.abs(center) + scale <= self.rounding_noise) & (not self.marginal.discrete)
        is_noise &= resolution.distinct_count < resolution.move_count / 4
        return np.isfinite(center) & (scale <= SUM_RELATIVE_PRECISION * np.abs(center)) | is_noise

    @cached_property
    def constant_tolerance(self) -> Array:
        """How far rounding can move a draw of a constant element from its value."""
        size, noise = np.abs(self.center_and_scale[0]), self.rounding_noise
        return np.where(size > noise, CSV_RELATIVE_PRECISION * size, 100 * noise)

    @cached_property
    def degrees_of_freedom(self) -> Array:
        """The degrees of freedom that each element's mixing supports."""
        ess = np.minimum(self.get_ess("bulk"), self.get_ess("folded"))
        # A weak but long autocorrelation leaves fewer independent segments than the ESS suggests.
        ess = np.fmin(ess, self.draw_count / (4 * self.summary["mean_lag"] + 1))
        # Each occurrence of a rare event is one observation of its duration.
        visit_count = np.maximum(self.resolution.move_count // 2, 1).astype(int)
        supported = np.minimum(compute_degrees_of_freedom(ess), visit_count)
        return np.where(self.is_frozen, MAX_DEGREES_OF_FREEDOM, supported)

    @cached_property
    def reported_quantiles(self) -> Array:
        return self.compute_quantiles(REPORTED_PROBABILITIES)

    def compute_quantiles(self, probabilities: Array) -> Array:
        """The reference's quantiles, shaped (probability, element)."""
        shape, count = self.marginal.shape, len(probabilities)
        quantiles = self.marginal.quantile(probabilities.reshape(-1, *[1] * len(shape)))
        return np.broadcast_to(quantiles, (count, *shape)).reshape(count, -1)


def compare_variables(
    chains: Chains, reference: Posterior, names: Sequence[str]
) -> list[ComparedVariable]:
    """Summarize and transform `names`, which both the draws and the reference have."""
    variables = summarize_variables({name: align_draws(chains, reference, name) for name in names})
    rng = create_generator(variables)
    noise = SUM_RELATIVE_PRECISION * max(
        np.abs(np.nan_to_num(variable.draws[0, :8] * 1.0, posinf=0, neginf=0)).max()
        for variable in variables
    )
    compared = []
    for variable in variables:
        marginal, draws = reference.marginal(variable.name), variable.draws
        moments = compute_moments(marginal)
        if np.isnan(variable.summary["mean"]).any():
            # Such elements are not tested, but the reference must not receive their nans.
            draws = np.where(np.isfinite(draws), draws, 0)
        resolution = Resolution(draws, marginal, moments[1].ravel())
        pit = compute_pit_statistics(draws.reshape(-1, draws.shape[2]), marginal, resolution, rng)
        compared.append(
            ComparedVariable(
                **vars(variable),
                marginal=marginal,
                moments=moments,
                resolution=resolution,
                pit=pit,
                rounding_noise=noise,
            )
        )
    return compared
