"""The stages of the method, from the first approximation to the checked sample."""

from dataclasses import dataclass

import numpy as np

from truepost.core.budget import get_budget, use_budget
from truepost.laplace.conditional import Approximations, Approximator
from truepost.laplace.marginal import (
    MarginalMode,
    Profile,
    maximize_marginal,
    scan_scales,
    trace_profiles,
)
from truepost.laplace.modes import require_single_mode
from truepost.laplace.proposal import JointProposal
from truepost.laplace.sampler import (
    MAX_STORED_VALUES,
    MIN_ESS_MARGIN,
    Sample,
    draw_sample,
    get_max_error,
)
from truepost.laplace.sparsity import analyze_sparsity
from truepost.laplace.tails import TailPath, convert_profiles, require_coverage, trace_rays
from truepost.laplace.target import (
    METHOD_NAME,
    ApproximationFailure,
    FitFailure,
    LaplaceFailure,
    Target,
)

# The limit on all stages together, in nominal seconds.
MAX_WORK = 120.0
# The start is moved by up to this on each axis, off any saddle or zero of a product.
JITTER, MAX_INITIAL_HESSIANS = 0.1, 30
# About this many Hessians are needed for each hyperparameter, and this many factors are kept.
HESSIANS_PER_HYPERPARAMETER, FACTORS_PER_HYPERPARAMETER = 80, 40
# An expansion at the mode is trusted if, down to this drop of each profile, the squared distance
# to the variational mean is below the second number plus twice the drop.
CHECKED_DROP, MAX_MEAN_SHIFT = 5.0, 4.0


@dataclass(frozen=True)
class Solution:
    sample: Sample
    paths: list[TailPath]
    is_variational: bool


def solve_target(target: Target, rng: np.random.Generator) -> Solution:
    """Try the expansion at the mode, and if it is too coarse, the variational one."""
    min_draw_count = MIN_ESS_MARGIN / get_max_error() ** 2
    if min_draw_count * target.size > MAX_STORED_VALUES:
        raise LaplaceFailure(
            f"{min_draw_count:,.0f} draws of {target.size:,} scalars exceed the limit of "
            f"{MAX_STORED_VALUES:,} stored values"
        )
    with use_budget(get_budget().restrict(MAX_WORK)) as budget:
        budget.require(min_draw_count * target.gradient_work, METHOD_NAME)
        point = target.graph.start + rng.uniform(-JITTER, JITTER, target.size)
        sparsity = analyze_sparsity(target, point, rng)
        approximator = Approximator(target, sparsity, rng, is_variational=False)
        _require_resources(approximator)
        start = approximator.create_starts(point[None])
        start = approximator.fit_fields(start.hyperparameters, start, MAX_INITIAL_HESSIANS)
        start = scan_scales(approximator, start)
        try:
            start = (mode := _find_mode(approximator, start)).center
            return _solve_from_mode(approximator, mode, rng)
        except ApproximationFailure as error:
            # A variational bound may decay where the density does not.
            if isinstance(error, FitFailure) and target.may_diverge.any():
                raise
            approximator = Approximator(target, sparsity, rng, is_variational=True)
        _require_resources(approximator)
        start = approximator.fit_fields(start.hyperparameters, start, MAX_INITIAL_HESSIANS)
        return _solve_from_mode(approximator, _find_mode(approximator, start), rng)


def _require_resources(approximator: Approximator) -> None:
    count = len(approximator.target.hyperparameters)
    entry_count = approximator.sparsity.factor_pattern.nnz
    if count * FACTORS_PER_HYPERPARAMETER * entry_count > MAX_STORED_VALUES:
        raise LaplaceFailure(
            f"a Cholesky factor with {entry_count:,} entries is too large to interpolate over "
            f"{count} hyperparameters"
        )
    work = (1 + HESSIANS_PER_HYPERPARAMETER * count) * approximator.hessian_work
    get_budget().require(work, METHOD_NAME)


def _find_mode(approximator: Approximator, start: Approximations) -> MarginalMode:
    if (mode := maximize_marginal(approximator, start)) is None:
        raise FitFailure(
            "no maximum with a negative definite Hessian was found. The posterior may be "
            "improper, or have a funnel or a hard boundary"
        )
    return mode


def _solve_from_mode(
    approximator: Approximator, mode: MarginalMode, rng: np.random.Generator
) -> Solution:
    profiles = trace_profiles(approximator, mode)
    if not approximator.is_variational:
        _require_small_shifts(approximator, profiles)
    paths, peaks = trace_rays(approximator, mode)
    paths += convert_profiles(approximator, profiles)
    proposal = JointProposal(approximator, mode, profiles, rng)
    require_single_mode(proposal, peaks, rng)
    sample = draw_sample(proposal, rng)
    require_coverage(paths, sample.draws, approximator.target.names)
    return Solution(sample, paths, approximator.is_variational)


def _require_small_shifts(approximator: Approximator, profiles: list[Profile]) -> None:
    for profile in profiles:
        is_checked = profile.drops < CHECKED_DROP
        shifts = approximator.estimate_mean_shifts(profile.path[is_checked])
        # The shift is infinite at a hard boundary, where the variational form does not apply.
        if np.any((shifts > MAX_MEAN_SHIFT + 2 * profile.drops[is_checked]) & (shifts < np.inf)):
            raise ApproximationFailure("the conditional mode is far from the mean")
