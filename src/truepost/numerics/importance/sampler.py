"""Adaptive importance sampling, for posteriors with too many dimensions for quadrature."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import scipy
from numpy.typing import ArrayLike

from truepost.core.budget import BudgetExceeded, get_budget
from truepost.core.types import Array, Seed, Values
from truepost.distributions.base import ArrayFunction, Marginal
from truepost.distributions.empirical import Empirical
from truepost.distributions.posterior import Posterior
from truepost.errors import NoExactPosterior, UnresolvedMass
from truepost.numerics.importance.adaptation import (
    adapt_bulk,
    adapt_tails,
    add_tail_components,
    count_pilot_draws,
)
from truepost.numerics.importance.proposal import Proposal
from truepost.numerics.importance.scaling_rays import ScalingRays
from truepost.numerics.importance.surrogate import fit_surrogate
from truepost.numerics.importance.tails import (
    analyze_tails,
    classify_moments,
    estimate_moments,
    find_remote_mass,
    find_shoulders,
)
from truepost.numerics.importance.unsampled_mass import UnsampledMass, search_unsampled_mass
from truepost.numerics.importance.weighted_sample import (
    WeightedSample,
    draw_weighted,
    resample_systematically,
)
from truepost.numerics.optimize.mode_search import find_modes
from truepost.numerics.subsampled_mixture import ConditionalDistribution, MixtureSubsampler
from truepost.numerics.tail_analysis import TailProfiles
from truepost.numerics.target import Target

MAX_DIMENSION = 80
MAX_EVALUATIONS = 3_000_000
MIN_EFFECTIVE_SIZE, DEFAULT_EFFECTIVE_SIZE = 2_000, 20_000
MAX_PARETO_K = 0.7
BATCH_SIZE = 8192
_MAX_DRAWS, _MAX_ATTEMPTS = 300_000, 3
# A mode whose log mass is this far below the largest gets no component.
_MAX_LOG_MASS_DEFICIT = 15
# The sample is this much larger than the pilot's efficiency predicts.
_DRAW_SURPLUS = 1.1
# A sample with this fraction of the target effective size is not improved on.
_ADEQUATE_SIZE_FRACTION = 0.5
# Degenerate weights are worth another attempt only if the proposal fits the bulk this well.
_MIN_RETRY_EFFICIENCY = 0.25
# A larger sample is drawn only if these first draws have an acceptable Pareto k.
_SCREENING_DRAWS = 30_000
# Below this many nominal seconds for each point, a density is as fast as its surrogate.
_MIN_SURROGATE_COST = 8e-6
# The error that the subsampling of a mixture may add, as a fraction of the sample's own.
_MIXTURE_ERROR_FRACTION = 0.7


@dataclass
class ImportanceEstimate:
    """A sample of a fixed proposal, with its diagnostics.

    Attributes:
        surrogate_error: The rms error of the log densities in `sample`, under the posterior.
        tails: None if the tails were not analyzed.
        rays: None if no coordinate is known to be a log scale.
    """

    sample: WeightedSample
    unsampled: UnsampledMass
    surrogate_error: float
    tails: TailProfiles | None
    rays: ScalingRays | None = None

    def __post_init__(self) -> None:
        weights, count = self.sample.compute_weights(), len(self.sample.points)
        is_significant = weights > 1e-6 / count
        self.points = self.sample.points[is_significant]
        self.weights = weights[is_significant] / weights[is_significant].sum()
        # Above 0.5 the weights have infinite variance, and the sample overestimates the ESS.
        inflation = 1 + 10 * max(self.sample.pareto_k - 0.5, 0)
        # The fit makes a surrogate's error nearly uncorrelated with any mean or CDF.
        variance = inflation / self.sample.compute_min_ess() + (self.surrogate_error / 2) ** 2
        self.effective_size = float(1 / (variance + self.unsampled.bias**2))
        self.log_mass = float(np.logaddexp.reduce(self.sample.log_ratios) - np.log(count))
        variance = inflation * (weights @ weights) - 1 / count + (self.surrogate_error / 10) ** 2
        self.log_mass_error = float(np.sqrt(max(variance, 0) + self.unsampled.mass**2))

    @np.errstate(all="ignore")
    def build_mixture(self, conditional: ConditionalDistribution) -> Marginal | None:
        """The average of a conditional distribution, if it is accurate and has finite variances."""
        marginal, tails = self._subsampler.build_marginal(conditional), self.tails
        if marginal and tails is not None and (is_known := tails.log_masses > -np.inf).any():
            remote = conditional(tails.points[is_known])
            means, sds = (remote.get_moment(name).filled(np.nan) for name in ("mean", "sd"))
            deviations = np.hypot(means - marginal.mean(), sds).reshape(len(means), -1)
            if classify_moments(tails, deviations).any():
                return None
        if marginal and (rays := self.rays) and len(rays.log_mass_changes):
            remote = conditional(np.concatenate(rays.points))
            sizes = np.hypot(*(remote.get_moment(name).filled(np.nan) for name in ("mean", "sd")))
            if rays.find_divergent_moments(sizes.reshape(*rays.points.shape[:2], -1)).any():
                return None
        return marginal

    @cached_property
    def _subsampler(self) -> MixtureSubsampler:
        tolerance = _MIXTURE_ERROR_FRACTION * self.effective_size**-0.5
        return MixtureSubsampler([(self.points, self.weights)] * 2, self.effective_size, tolerance)

    @np.errstate(all="ignore")
    def build_posterior(self, variables: Callable[[Array], Values], is_proper: bool) -> Posterior:
        values, weights, tails = variables(self.points), self.weights, self.tails

        def draw(n: int, rng: np.random.Generator) -> Values:
            chosen = resample_systematically(weights, n, rng)
            return {name: value[chosen] for name, value in values.items()}

        marginals = {name: Empirical(x, weights, self.effective_size) for name, x in values.items()}
        if tails is not None and (is_known := tails.log_masses > -np.inf).any():
            for name, tail_values in variables(tails.points[is_known]).items():
                marginal = marginals[name]
                marginal.find_moments = partial(
                    estimate_moments, marginal, tails, tail_values.reshape(len(tail_values), -1)
                )
        if (rays := self.rays) and len(rays.log_mass_changes):
            for name, ray_values in variables(np.concatenate(rays.points)).items():
                marginals[name].find_moments = partial(
                    rays.mask_moments,
                    ray_values.reshape(*rays.points.shape[:2], -1),
                    marginals[name].find_moments,
                )
        explanation = [
            f"Weighted {len(self.sample.points):,} independent draws of a fitted Student-t "
            f"mixture: effective size {self.effective_size:,.0f}, "
            f"Pareto k {self.sample.pareto_k:.2f}."
        ]
        if self.surrogate_error:
            explanation.append(
                "In the bulk, a polynomial gave the log density, with an rms error of "
                f"{self.surrogate_error:.1g}."
            )
        return Posterior(
            marginals,
            draw,
            "importance sampling",
            log_evidence=self.log_mass if is_proper else None,
            log_evidence_error=self.log_mass_error,
            error=self.effective_size**-0.5,
            effective_size=self.effective_size,
            explanation=explanation,
        )


def predict_evaluations(dimension: int, effective_size: int) -> tuple[float, float]:
    """The typical number of points that `importance_sample` evaluates, and of their batches."""
    # In few dimensions, a surrogate usually evaluates most of the final sample.
    draws_per_effective_draw = 0.3 if dimension <= 6 else 1 + dimension / 10
    return 6_000 + 300 * dimension**2 + draws_per_effective_draw * effective_size, 300


@np.errstate(all="ignore")
def importance_sample(
    log_density: ArrayFunction,
    start: ArrayLike,
    variables: Callable[[Array], Values],
    *,
    seed: Seed = None,
    proper: bool = True,
    may_diverge: bool = False,
    search: bool = True,
    effective_size: int = DEFAULT_EFFECTIVE_SIZE,
    names: Sequence[str] = (),
    landmarks: Array | None = None,
    limit: int = MAX_EVALUATIONS,
    batch: int = BATCH_SIZE,
) -> Posterior:
    """A reference from weighted draws of a proposal that is first fitted to the density.

    Args:
        log_density: From points shaped (n, d) to (n,), as for `integrate`.
        start: A guess shaped (d,), or several shaped (m, d).
        variables: From points to the named variables, as arrays shaped (n, ...).
        proper: Whether the density is normalised, so that its integral is the marginal likelihood.
        may_diverge: Whether the integral must be shown to be finite, even if `proper`.
        search: Whether to look for other modes and for infinite mass. Required unless the
            prior is proper and the starts lead to every mode.
        effective_size: The target effective sample size.
        names: A name for each coordinate, for messages.
        landmarks: Candidate locations of narrow modes, as for `integrate`.
        limit: The maximum number of evaluations.
        batch: The maximum number of points in one call of `log_density`.

    Raises:
        NoExactPosterior: The weights fail the Pareto k or the effective sample size criterion, or
            there are too many parameters to show that the integral is finite.
    """
    starts = np.atleast_2d(np.asarray(start, float))
    sampler = ImportanceSampler(log_density, starts, landmarks, limit, batch)
    is_unnormalized = np.ones(starts.shape[1], bool) if may_diverge or not proper else None
    sampler.locate_mass(search, is_unnormalized, names)
    return sampler.sample(effective_size, seed).build_posterior(variables, proper)


class ImportanceSampler:
    """The phases of `importance_sample`: call `locate_mass`, and then `sample`.

    Args:
        starts: Shaped (m, d).
        point_cost: The nominal seconds that `log_density` charges the budget for each point.
    """

    def __init__(
        self,
        log_density: ArrayFunction,
        starts: Array,
        breakpoints: Array | None,
        max_evaluations: int,
        batch_size: int = BATCH_SIZE,
        point_cost: float = 0.0,
    ) -> None:
        self._starts, self._dimension, self._point_cost = starts, starts.shape[1], point_cost
        if self._dimension > MAX_DIMENSION:
            raise NoExactPosterior(
                f"Importance sampling takes at most {MAX_DIMENSION} parameters, "
                f"got {self._dimension}."
            )
        self._target = Target(
            lambda x, _: log_density(x),
            max_evaluations,
            batch_size,
            f"{self._dimension} parameters",
            None if breakpoints is None else breakpoints[None],
        )
        self._tails: TailProfiles | None = None

    @np.errstate(all="ignore")
    def locate_mass(
        self,
        search: bool,
        may_diverge: Array | None,
        names: Sequence[str],
        has_costly_tails: bool = False,
    ) -> None:
        """Find the modes and, with `search`, analyze the tails as `analyze_tails` does."""
        problem_index = np.zeros(len(self._starts), int)
        modes, is_complete = find_modes(self._target, self._starts, problem_index, search)
        if search:
            names = names or [f"coordinate {axis}" for axis in range(self._dimension)]
            self._tails = analyze_tails(
                self._target, modes[:1], names, may_diverge, has_costly_tails
            )
        if not is_complete:
            raise UnresolvedMass("The mode search for importance sampling did not converge.")
        self._modes = modes[modes.log_masses > modes.log_masses[0] - _MAX_LOG_MASS_DEFICIT]

    @np.errstate(all="ignore")
    def sample(self, target_size: int, seed: Seed) -> ImportanceEstimate:
        """The best acceptable sample of a few attempts, each with a better proposal."""
        rng, min_size = np.random.default_rng(seed), min(MIN_EFFECTIVE_SIZE, target_size / 2)
        proposal, pilot = self._fit_proposal(rng)
        accepted: list[ImportanceEstimate] = []
        for _ in range(_MAX_ATTEMPTS):
            try:
                estimate = self._draw_estimate(proposal, pilot, target_size, rng)
            except BudgetExceeded:
                if accepted:
                    break
                raise
            pareto_k, size = estimate.sample.pareto_k, estimate.effective_size
            if pareto_k < MAX_PARETO_K and size >= min_size:
                accepted.append(estimate)
            if accepted and size > _ADEQUATE_SIZE_FRACTION * target_size:
                break
            is_degenerate = pareto_k > 1 or not _is_feasible(estimate.sample)
            if is_degenerate and pilot.efficiency < _MIN_RETRY_EFFICIENCY:
                break
            proposal = add_tail_components(proposal, estimate.unsampled.states, rng)
        if not accepted:
            raise self._build_error(pareto_k, size)
        return max(accepted, key=lambda candidate: candidate.effective_size)

    def _evaluate(self, points: Array) -> Array:
        return self._target(points, np.zeros(len(points), int))

    def _fit_proposal(self, rng: np.random.Generator) -> tuple[Proposal, WeightedSample]:
        """The proposal, and a pilot sample of it."""
        modes = self._modes
        weights = scipy.special.softmax(modes.log_masses) + 0.2 / len(modes)
        proposal = Proposal(weights / weights.sum(), modes.points, modes.cov_factors)
        proposal, pilot = adapt_bulk(self._evaluate, proposal, rng, self._point_cost)
        if (widened := self._cover_profiles(proposal)) is not proposal:
            draw_count = count_pilot_draws(self._dimension)
            proposal, pilot = widened, draw_weighted(self._evaluate, widened, draw_count, rng)
        if pilot.pareto_k < 1 or _is_feasible(pilot):
            proposal, pilot = adapt_tails(self._evaluate, proposal, pilot, rng)
        if not _is_feasible(pilot):
            raise self._build_error(pilot.pareto_k, pilot.compute_ess())
        return proposal, pilot

    def _cover_profiles(self, proposal: Proposal) -> Proposal:
        """Add components for the mass that the tail profiles found far from the main mode."""
        if self._tails is None:
            return proposal
        center, factor = self._modes.points[0], self._modes.cov_factors[0]
        points, log_masses = find_remote_mass(self._tails)
        if len(points):
            proposal = proposal.add_remote_components(center, factor, points - center, log_masses)
        return proposal.add_wide_components(center, factor, find_shoulders(self._tails) - center)

    def _draw_estimate(
        self, proposal: Proposal, pilot: WeightedSample, target_size: int, rng: np.random.Generator
    ) -> ImportanceEstimate:
        """The proposal is now fixed, so this sample is independent of those that fitted it."""
        draw_count = int(min(_DRAW_SURPLUS * target_size / pilot.efficiency, _MAX_DRAWS))
        surrogate = None
        if len(self._modes) == 1 and self._point_cost > _MIN_SURROGATE_COST:
            surrogate = fit_surrogate(self._evaluate, proposal, pilot, target_size**-0.5)
        if surrogate is None:
            description = f"Importance sampling over {self._target.label}"
            get_budget().require(draw_count * self._point_cost, description)
        log_density = surrogate or self._evaluate
        sample = draw_weighted(log_density, proposal, min(draw_count, _SCREENING_DRAWS), rng)
        if draw_count > _SCREENING_DRAWS and sample.pareto_k < MAX_PARETO_K:
            sample += draw_weighted(log_density, proposal, draw_count - _SCREENING_DRAWS, rng)
        unsampled = search_unsampled_mass(log_density, proposal, sample, rng)
        return ImportanceEstimate(
            sample, unsampled, surrogate.error if surrogate else 0.0, self._tails
        )

    def _build_error(self, pareto_k: float, effective_size: float) -> NoExactPosterior:
        return NoExactPosterior(
            f"Importance sampling over {self._target.label} failed: Pareto k is {pareto_k:.2f} "
            f"(it must be under {MAX_PARETO_K}) and the effective size is {effective_size:,.0f} "
            f"(it must reach {MIN_EFFECTIVE_SIZE:,})."
        )


def _is_feasible(sample: WeightedSample) -> bool:
    """Whether the most draws that are allowed may reach the minimum effective size."""
    return sample.efficiency * _MAX_DRAWS >= 2 * MIN_EFFECTIVE_SIZE
