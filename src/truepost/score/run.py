"""The score test's entry point."""

from collections.abc import Sequence

import numpy as np
import pymc as pm

from truepost.core.threads import limit_blas_threads
from truepost.core.types import Array, Seed, Values
from truepost.errors import InputError
from truepost.score.assembly import build_families, combine_mode_errors, map_errors_to_elements
from truepost.score.contrasts import find_contrasts
from truepost.score.discrete import run_discrete_tests
from truepost.score.discrete_modes import find_unvisited_values, list_unvisited_categories
from truepost.score.fields import MAX_IRREGULAR_COUNT
from truepost.score.funnels import run_funnel_tests
from truepost.score.graph.discrete_terms import compile_discrete_elements
from truepost.score.graph.log_density import compile_log_density, find_impossible_term
from truepost.score.graph.priors import Priors
from truepost.score.graph.transforms import Unconstrainer, evaluate_free_shapes
from truepost.score.mode_search import find_category_modes, find_local_modes, find_symmetric_modes
from truepost.score.mode_weights import weigh_modes
from truepost.score.rounding import (
    MAX_ROUNDING_VARIANCE,
    measure_rounding_variance,
    move_into_support,
)
from truepost.score.sample import Sample
from truepost.score.smoothness import Smoothness, analyze_smoothness
from truepost.score.stein import run_stein_tests
from truepost.verdict.score_result import Reason, ScoreResult

# With fewer draws, neither the directions nor the standard errors can be estimated.
MIN_DRAW_COUNT = 100
# Smaller values count as 0, since a gradient that divides by them may overflow.
UNDERFLOW_THRESHOLD = 1e-150
# A mixture prior's component of weight 0.2 is missed by this many draws with probability 0.005.
PRIOR_START_COUNT = 24


def run_score_test(
    model: pm.Model, values: Values, *, var_names: Sequence[str] | None = None, seed: Seed = None
) -> ScoreResult:
    """Test whether draws follow the density of `model`.

    Args:
        values: The constrained draws of every free variable, shaped (chain, draw, ...).
        var_names: The variables to test. If one of them is not a free variable, or by default,
            all free variables are tested.

    Raises:
        InputError: A free variable has no draws, or draws of another shape than in the model.
    """
    flat = _flatten_chains(model, values)
    names = list(flat) if not var_names or set(var_names) - set(flat) else list(var_names)
    with limit_blas_threads(), np.errstate(all="ignore"):
        unconstrainer, rng = Unconstrainer(model, flat), np.random.default_rng(seed)
        sample = _build_sample(unconstrainer, flat, rng)
        if not isinstance(sample, Sample):
            return ScoreResult((), {}, tuple(sample))
        return _test_sample(unconstrainer, sample, flat, names, rng)


def _flatten_chains(model: pm.Model, values: Values) -> dict[str, Array]:
    """The draws of each free variable, shaped (draw, ...) with the chains end to end."""
    if not model.free_RVs:
        raise InputError("The model has no free variables, so there are no draws to test.")
    if missing := [rv.name for rv in model.free_RVs if rv.name not in values]:
        raise InputError(f"The score test needs draws of every free variable; missing: {missing}")
    arrays = {rv.name: np.asarray(values[rv.name], dtype=float) for rv in model.free_RVs}
    batch_shape = next(iter(arrays.values())).shape[:2]
    flat = {}
    for name, shape in evaluate_free_shapes(model).items():
        if len(batch_shape) < 2 or arrays[name].shape != batch_shape + shape:
            raise InputError(
                f"The draws of {name} have shape {arrays[name].shape}, but (chain, draw) = "
                f"{batch_shape} followed by the model's shape {shape} is expected."
            )
        array = arrays[name].reshape(batch_shape[0] * batch_shape[1], *shape)
        flat[name] = np.where(np.abs(array) < UNDERFLOW_THRESHOLD, 0, array)
    return flat


def _build_sample(
    unconstrainer: Unconstrainer, values: Values, rng: np.random.Generator
) -> Sample | list[Reason]:
    """The draws with their scores, or why they cannot be tested."""
    model, count = unconstrainer.model, len(next(iter(values.values())))
    if count < MIN_DRAW_COUNT:
        message = f"The score test needs at least {MIN_DRAW_COUNT} draws, got {count}."
        return [Reason("too_few_draws", None, message)]
    if reasons := [
        Reason("not_finite", name, f"{name} is NaN or infinite in some draws.")
        for name, array in values.items()
        if not np.isfinite(array).all()
    ]:
        return reasons
    draws = unconstrainer.transform_draws()
    if draws.reasons:
        return draws.reasons
    layout = unconstrainer.build_layout(draws.points)
    shapes = list(unconstrainer.shapes.values())
    centers = np.full(len(layout.variable), np.nan)
    for name, center in unconstrainer.circular_centers.items():
        centers[layout.get_coordinates(name)] = np.ravel(center)
    log_density = compile_log_density(model, shapes, centers)
    sample = Sample(
        log_density, layout, draws.points, *log_density(draws.points), draws.is_censored
    )
    move_into_support(sample, values, unconstrainer.transform_values, rng)
    if (is_impossible := np.isinf(sample.log_densities)).any():
        term = find_impossible_term(model, shapes, draws.points[is_impossible.argmax()])
        fraction = f"{is_impossible.sum():,} of {count:,}"
        message = f"The density of {term or 'the model'} is 0 at {fraction} draws."
        return [Reason("zero_density", term, message, "fail")]
    is_constant = (np.ptp(draws.points, axis=0) == 0) & ~layout.is_discrete
    if reasons := [
        Reason("constant_draws", name, f"An element of {name} has one value in all draws.", "fail")
        for name in dict.fromkeys(layout.variable[is_constant].tolist())
    ]:
        return reasons
    return sample


def _test_sample(
    unconstrainer: Unconstrainer,
    sample: Sample,
    values: Values,
    names: list[str],
    rng: np.random.Generator,
) -> ScoreResult:
    model, layout, transform = unconstrainer.model, sample.layout, unconstrainer.transform_values
    marginal, conditional = measure_rounding_variance(sample, values, transform, rng)
    if marginal.max() > MAX_ROUNDING_VARIANCE:
        name = str(layout.variable[marginal.argmax()])
        message = f"The draws of {name} are rounded too coarsely for the score test."
        return ScoreResult((), {}, (Reason("coarse_rounding", name, message),))

    priors = Priors(unconstrainer, sample, values)
    hierarchy = priors.read_hierarchy()
    smoothness = analyze_smoothness(sample, rng)
    contrasts = find_contrasts(sample, values, smoothness.is_irregular)
    stein = run_stein_tests(sample, smoothness, hierarchy, contrasts, rng)
    tests, errors = stein.tests, stein.errors
    if conditional.max() > MAX_ROUNDING_VARIANCE:
        # Only the marginal directions are insensitive to noise in the narrow directions.
        tests["conditional"] = tests["dependence"] = []

    reasons, categories = [], []
    if layout.is_discrete.any():
        shapes = list(unconstrainer.shapes.values())
        elements = compile_discrete_elements(model, shapes, sample)
        tests["discrete"], errors[:, layout.is_discrete] = run_discrete_tests(sample, elements, rng)
        reasons = find_unvisited_values(sample, elements)
        categories = list_unvisited_categories(sample, elements)

    tests["funnel"], funnel_reasons = run_funnel_tests(sample, hierarchy)
    maps, starts = find_symmetric_modes(sample, values, transform)
    starts = np.concatenate([starts, priors.draw_points(PRIOR_START_COUNT, rng)])
    # A factor that looks like a non-centered scale may be a frequency, say, with modes of its own.
    centered = {funnel.coordinate for funnel in hierarchy.funnels if funnel.is_centered}
    for fixed in dict.fromkeys(map(frozenset, (hierarchy.scale_coordinates, centered))):
        maps += find_local_modes(sample, starts, sorted(fixed), rng)
    maps += find_category_modes(sample, categories, sorted(hierarchy.scale_coordinates))
    pairs, tests["mode"], mode_reasons = weigh_modes(sample, maps, np.isin(layout.variable, names))
    combine_mode_errors(sample, pairs, errors)

    reasons += funnel_reasons + _list_untested(sample, smoothness, errors)
    return ScoreResult(
        build_families(tests, names, unconstrainer.find_gap_elements()),
        {
            name: map_errors_to_elements(layout, name, values[name][0].size, errors)
            for name in names
        },
        (*mode_reasons, *(reason for reason in reasons if reason.variable in names)),
    )


def _list_untested(sample: Sample, smoothness: Smoothness, errors: Array) -> list[Reason]:
    """The first reason, for each variable, why its tests do not support a pass."""
    irregular_count = smoothness.is_irregular.sum()
    conditions = {
        "wrong_gradient": (
            smoothness.has_wrong_gradient,
            "The model's gradient with respect to {} disagrees with finite differences.",
        ),
        "no_gradient": (
            smoothness.is_irregular & (irregular_count > MAX_IRREGULAR_COUNT),
            f"The log density has no usable gradient in {{}}, and {irregular_count:,} such "
            f"elements exceed the {MAX_IRREGULAR_COUNT} that finite differences are limited to.",
        ),
        "heavy_tailed_score": (
            ~np.isfinite(errors).all(axis=0),
            "The score of {} is too heavy-tailed in these draws to bound its bias.",
        ),
    }
    reasons: dict[str, Reason] = {}
    for code, (mask, template) in conditions.items():
        for name in sample.layout.variable[mask].tolist():
            reasons.setdefault(name, Reason(code, name, template.format(name)))
    return list(reasons.values())
