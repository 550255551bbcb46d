"""Expectations under a posterior: of a test function, the entropy and the KL divergence."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy

from truepost.core.types import Array, Seed
from truepost.distributions.base import Marginal
from truepost.distributions.empirical import HISTOGRAM_TAIL_DRAWS
from truepost.distributions.posterior import Posterior
from truepost.errors import InputError, NoExactPosterior, UnknownMoment

# The range of integration, as a normal score. Beyond it a probability rounds to 1.
_MAX_SCORE = 7.5
_GAUSS = np.polynomial.legendre.leggauss(7)
# The Lobatto rule includes the endpoints, so it detects a discontinuity near a panel's edge.
_LOBATTO = (
    np.array([-1, -((3 / 7) ** 0.5), 0, (3 / 7) ** 0.5, 1]),
    np.array([9, 49, 64, 49, 9]) / 90,
)
_ERROR_FORMAT: Any = {"float": "{:.2g}".format}
_MAX_PANELS, _MAX_SUPPORT_SIZE = 400, 2_000_000
# The maximum probability outside the range of a sample's histogram.
_MAX_UNCOVERED_MASS = 5e-3
_QUANTILE_COUNT = 4000
# A tail is not extrapolated as a power law if its exponent changes by more than the first value.
# That is an error if the tail holds more than the second, as a fraction of the integral.
_MAX_DECAY_CHANGE, _MAX_TAIL_FRACTION = 0.02, 1e-3
# The error at which a panel is bisected, relative to the integral of the absolute value.
_RELATIVE_TOLERANCE, _MAX_BISECTIONS = 1e-11, 35
# A tail diverges unless it decays with a larger exponent, or is a smaller fraction of the integral.
_MIN_DECAY, _NEGLIGIBLE_TAIL_FRACTION = 0.01, 1e-12
# The probability in each tail that a sum over a discrete support omits.
_OMITTED_PROBABILITY = 1e-15
# The number of draws of a Monte Carlo expectation is limited by memory.
_MIN_DRAWS, _MAX_DRAWS, _MAX_STORED_VALUES = 1000, 400_000, 20_000_000


@dataclass(frozen=True)
class Expectation:
    """A value with its error: a Monte Carlo standard error, or an estimate for quadrature."""

    value: Array
    error: Array

    def __repr__(self) -> str:
        value, error = np.asarray(self.value), np.asarray(self.error)
        error_text = np.array2string(error, formatter=_ERROR_FORMAT)
        return f"{np.array2string(value, precision=6)} ± {error_text}"


def compute_posterior_expectation(
    posterior: Posterior, function: Callable[..., Any], seed: Seed
) -> Expectation:
    """Integrate a function of one scalar variable; average any other over independent draws."""
    names = get_argument_names(function, posterior.names)
    marginal = posterior.marginal(names[0])
    if len(names) == 1 and not marginal.shape and marginal.effective_size == np.inf:
        return _compute_expectation(marginal, lambda x: call_on_draws(function, [x]))
    element_count = sum(int(np.prod(each.shape)) for each in posterior.marginals.values())
    draw_count = int(np.clip(_MAX_STORED_VALUES // element_count, _MIN_DRAWS, _MAX_DRAWS))
    draws = posterior.sample(draw_count, seed)
    values = call_on_draws(function, [draws[name] for name in names])
    error = values.std(axis=0, ddof=1) * np.sqrt(1 / draw_count + 1 / posterior.effective_size)
    return Expectation(values.mean(axis=0), error)


def get_argument_names(function: Callable[..., Any], variables: Collection[str]) -> list[str]:
    """The variables that `function` takes. A sole variable matches any parameter name."""
    names = []
    if not isinstance(function, np.ufunc):
        # Annotations may use names that are imported only for type checking.
        signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
        names = [p.name for p in signature.parameters.values() if p.default is p.empty]
    if len(variables) == 1 and len(names) <= 1:
        return list(variables)
    if not names or not set(names) <= set(variables):
        raise InputError(
            f"The function's arguments ({', '.join(names)}) must be among the variables: "
            f"{', '.join(variables)}."
        )
    return names


def call_on_draws(function: Callable[..., Any], arrays: list[Array]) -> Array:
    """Call `function` on arrays shaped (draw, ...), and require a result shaped (draw, ...)."""
    values = np.asarray(function(*arrays), dtype=float)
    if values.shape[:1] != arrays[0].shape[:1]:
        raise InputError(
            "function must return one result per draw along the first axis, got shape "
            f"{values.shape} for an argument of shape {arrays[0].shape}. Index with [:, i]."
        )
    return values


def entropy(posterior: Posterior, name: str) -> Array:
    """The entropy of each element of a variable, in nats; differential if it is continuous."""
    marginal = posterior.marginal(name)
    return -_average_log_density(marginal, marginal, name)


def kl_divergence(posterior: Posterior, other: Posterior, name: str) -> Array:
    """KL(posterior ‖ other) for each element of a variable, in nats."""
    p, q = posterior.marginal(name), other.marginal(name)
    if p.shape != q.shape or p.discrete != q.discrete:
        raise InputError(f"{name} must have one shape in both, and be discrete in both or neither.")
    if p.effective_size == q.effective_size == np.inf:
        divergence = _compute_expectation(p, lambda x: p.log_density(x) - q.log_density(x))
        return np.maximum(divergence.value, 0)
    return np.maximum(_average_log_density(p, p, name) - _average_log_density(p, q, name), 0)


@np.errstate(all="ignore")
def _average_log_density(p: Marginal, q: Marginal, name: str) -> Array:
    """The mean of log q(x) under p. Raises NoExactPosterior if a sample cannot determine it."""
    if q.effective_size == np.inf and (p.discrete or p.effective_size == np.inf):
        return _compute_expectation(p, q.log_density).value
    if p.discrete:
        uncovered_mass = _compute_expectation(p, lambda x: q.density(x) == 0).value
        result = _compute_expectation(p, lambda x: np.nan_to_num(q.log_density(x), neginf=0)).value
    else:
        probabilities = (np.arange(_QUANTILE_COUNT) + 0.5) / _QUANTILE_COUNT
        x = p.quantile(_to_column(probabilities, len(p.shape)))
        if q.effective_size == np.inf:
            return q.log_density(x).mean(axis=0)
        log_densities, is_covered = _estimate_log_density(q, x, name)
        uncovered_mass = np.zeros(()) if p is q else 1 - is_covered.mean(axis=0)
        result = log_densities.mean(axis=0)
    if np.any(uncovered_mass > _MAX_UNCOVERED_MASS):
        raise NoExactPosterior(
            f"The KL divergence of {name} is unknown: {np.max(uncovered_mass):.1%} of the first "
            "posterior lies outside the sample that represents the second."
        )
    return result


def _estimate_log_density(marginal: Marginal, x: Array, name: str) -> tuple[Array, Array]:
    """A histogram's log density at x, shaped (n, *marginal.shape), and whether x is in range.

    The bins are equally spaced in normal score, to suit any shape or bound. Their number grows
    as the cube root of the sample size, which balances the bias against the variance.
    """
    max_score = -scipy.special.ndtri(min(HISTOGRAM_TAIL_DRAWS / marginal.effective_size, 0.1))
    bin_count = int(3 * marginal.effective_size ** (1 / 3))
    probabilities = scipy.special.ndtr(np.linspace(-max_score, max_score, bin_count + 1))
    edges = marginal.quantile(_to_column(probabilities, len(marginal.shape)))
    widths = np.diff(edges, axis=0)
    if not (widths > 0).all():
        raise NoExactPosterior(f"{name} has no density: it has both a point mass and a continuum.")
    log_densities = np.log(np.diff(marginal.cdf(edges), axis=0) / widths)
    index = sum((x > edge for edge in edges[1:-1]), np.zeros(x.shape, int))
    return np.take_along_axis(log_densities, index, axis=0), (x >= edges[0]) & (x <= edges[-1])


@np.errstate(all="ignore")
def _compute_expectation(marginal: Marginal, function: Callable[[Array], Array]) -> Expectation:
    """The mean of function(x), elementwise, where x is shaped (n, *marginal.shape).

    A mean that does not exist is inf or nan. Raises UnknownMoment if it depends on a tail that
    the quantiles do not reach.
    """
    compute_mean = _sum_over_support if marginal.discrete else _integrate_over_scores
    value, error = compute_mean(marginal, function)
    return Expectation(value[()], error[()])


def _integrate_over_scores(
    marginal: Marginal, function: Callable[[Array], Array]
) -> tuple[Array, Array]:
    """Adaptive Gauss-Legendre quadrature of function(quantile(Φ(z))) φ(z), and its error."""
    ends = marginal.quantile(_to_column(np.array([0.0, 1.0]), len(marginal.shape)))
    interior = np.nextafter(ends[0], np.inf), np.nextafter(ends[1], -np.inf)

    def evaluate_integrand(z: Array) -> Array:
        x = marginal.quantile(_to_column(scipy.special.ndtr(z), len(marginal.shape)))
        values = np.asarray(function(np.clip(x, *interior)), dtype=float)
        return values * _to_column(np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi), values.ndim - 1)

    def apply_rule(starts: Array, width: float, nodes: Array, weights: Array) -> Array:
        values = evaluate_integrand((starts[:, None] + width * (1 + nodes) / 2).ravel())
        values = values.reshape(len(starts), len(nodes), *values.shape[1:])
        return np.tensordot(weights * width / 2, values, (0, 1))

    # A user's function of a scalar may be nonzero only on a narrow interval.
    count = 32 if marginal.shape else 256
    width = _MAX_SCORE / count
    starts = np.arange(-count, count) * width
    total = error = magnitude = np.zeros(())
    for depth in range(_MAX_BISECTIONS + 1):
        areas = apply_rule(starts, width, *_GAUSS)
        lobatto_areas = apply_rule(starts, width, *_LOBATTO)
        differences = np.nan_to_num(np.abs(lobatto_areas - areas), nan=0, posinf=0)
        magnitude = magnitude if depth else np.abs(areas).sum(axis=0)
        is_inaccurate = differences > _RELATIVE_TOLERANCE * magnitude
        needs_split = is_inaccurate.reshape(len(starts), -1).any(axis=1)
        needs_split &= depth < _MAX_BISECTIONS and needs_split.sum() <= _MAX_PANELS
        total = total + areas[~needs_split].sum(axis=0)
        error = error + differences[~needs_split].sum(axis=0)
        if not needs_split.any():
            break
        width /= 2
        starts = np.concatenate([starts[needs_split], starts[needs_split] + width])

    for side in (-1, 1):
        # Extrapolate as a power of the tail probability. An exponent of -1 diverges.
        z = _MAX_SCORE - np.array([2, 1, 0])
        tails = scipy.special.ndtr(-z)
        mills_ratios = _to_column(tails / scipy.stats.norm.pdf(z), total.ndim)
        terms = evaluate_integrand(side * z) * mills_ratios
        log_steps = _to_column(np.diff(np.log(tails)), total.ndim)
        earlier_decay, decay = np.diff(np.log(np.abs(terms)), axis=0) / log_steps
        is_curved = np.isfinite(earlier_decay) & (decay > earlier_decay + _MAX_DECAY_CHANGE)
        if np.any(is_curved & (np.abs(terms[1:]).max(axis=0) > _MAX_TAIL_FRACTION * magnitude)):
            raise UnknownMoment(
                "The expectation is unknown: it is dominated by a tail with probability below "
                f"{tails[1]:.0e}. Declare the function as a Deterministic of the model."
            )
        remainder = np.where(decay > _MIN_DECAY, terms[2] / decay, terms[2] * np.inf)
        is_negligible = np.abs(terms[2]) <= _NEGLIGIBLE_TAIL_FRACTION * magnitude
        remainder = np.where(is_negligible | ~np.isfinite(magnitude), 0, remainder)
        total, error = total + remainder, error + np.abs(remainder)
    return total, error


def _sum_over_support(
    marginal: Marginal, function: Callable[[Array], Array]
) -> tuple[Array, Array]:
    ends = np.array([_OMITTED_PROBABILITY, 1 - _OMITTED_PROBABILITY])
    low, high = marginal.quantile(_to_column(ends, len(marginal.shape)))
    count = np.max(high - low) + 1
    if not count * np.prod(marginal.shape) <= _MAX_SUPPORT_SIZE:
        raise InputError(f"The variable takes more than {_MAX_SUPPORT_SIZE:,} values to sum over.")
    x = low + _to_column(np.arange(count), len(marginal.shape))
    if (marginal.density(x).sum(axis=0) < 1 - 1e-9).any():
        # The support is not a unit lattice, so it is enumerated through the CDF.
        support = [low]
        while (support[-1] < high).any() and len(support) < 10_000:
            next_probability = np.minimum(marginal.cdf(support[-1]) + 1e-12, ends[1])
            support.append(marginal.quantile(next_probability))
        x = np.array(support)
    mass = marginal.density(x) * (np.diff(x, axis=0, prepend=-np.inf) > 0)
    values = np.asarray(function(x), dtype=float)
    mass = mass.reshape(mass.shape + (1,) * (values.ndim - mass.ndim))
    terms = np.where(mass > 0, mass * values, 0)
    return terms.sum(axis=0), np.abs(1 - mass.sum(axis=0)) * np.abs(terms).sum(axis=0)


def _to_column(x: Array, axes: int) -> Array:
    return x.reshape(-1, *[1] * axes)
