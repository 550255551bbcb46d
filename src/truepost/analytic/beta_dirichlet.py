"""Posteriors of probabilities, from counts."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import special, stats

from truepost.analytic.closed_form import ClosedForm
from truepost.core.array_validation import broadcast_to_size, validate_array, validate_vector
from truepost.core.types import Array
from truepost.distributions.base import Standard
from truepost.errors import ImproperPosterior, InputError


def beta_bernoulli(outcomes: ArrayLike, *, a: float = 1, b: float = 1) -> ClosedForm:
    """`theta` ~ Beta(a, b), given 0/1 outcomes. `update` takes more outcomes."""
    return beta_binomial(outcomes, 1, a=a, b=b)


def beta_binomial(
    successes: ArrayLike, trials: ArrayLike, *, a: float = 1, b: float = 1
) -> ClosedForm:
    """`theta` ~ Beta(a, b), given the successes in one or several runs of trials.

    `update(successes, trials=1)` takes more runs; `predictive(trials=1)` is beta-binomial.
    """
    prior = np.array([validate_array("a", a, 0, ndim=0), validate_array("b", b, 0, ndim=0)])
    return _build_beta(prior, *_count_outcomes(successes, trials))


def dirichlet(counts: ArrayLike, alpha: ArrayLike = 1, *, ordered: bool = False) -> ClosedForm:
    """`theta` ~ Dirichlet(alpha), given a count for each category, or rows of such counts.

    `log_evidence` is that of multinomial rows or, if `ordered`, of one sequence with these counts.
    `update(counts)` takes more; `predictive(trials=1)` is Dirichlet-multinomial.
    """
    totals, log_coefficient = _count_categories(counts, ordered)
    if len(totals) < 2:
        raise InputError(f"counts must have at least 2 categories, got {len(totals)}.")
    prior = validate_vector("alpha", alpha, len(totals), minimum=0)
    return _build_dirichlet(prior, totals, log_coefficient, ordered)


def _build_beta(prior: Array, counts: Array, log_coefficient: float) -> ClosedForm:
    a, b = _update_concentration(prior, counts)
    marginal = Standard(stats.beta, a, b)

    def update(successes: ArrayLike, trials: ArrayLike = 1) -> ClosedForm:
        new_counts, new_log_coefficient = _count_outcomes(successes, trials)
        return _build_beta(prior, counts + new_counts, log_coefficient + new_log_coefficient)

    return ClosedForm(
        {"theta": marginal},
        lambda n, rng: {"theta": rng.beta(a, b, n)},
        log_evidence=_compute_log_evidence(prior, counts, log_coefficient),
        explanation=[f"theta ~ Beta({a:.10g}, {b:.10g}): the prior plus the counts."],
        parameters={"a": a, "b": b},
        mle={"theta": _compute_mode(counts + 1)[0]},
        map={"theta": _compute_mode(prior + counts)[0]},
        update=update,
        predictive=lambda trials=1: stats.betabinom(trials, a, b),
    )


def _build_dirichlet(
    prior: Array, counts: Array, log_coefficient: float, ordered: bool
) -> ClosedForm:
    alpha = _update_concentration(prior, counts)

    def update(new_counts: ArrayLike) -> ClosedForm:
        totals, new_log_coefficient = _count_categories(new_counts, ordered)
        totals = broadcast_to_size("counts", totals, len(counts))
        total_log_coefficient = log_coefficient + new_log_coefficient
        return _build_dirichlet(prior, counts + totals, total_log_coefficient, ordered)

    formatted = ", ".join(f"{x:.10g}" for x in alpha[:12]) + (", ..." if len(alpha) > 12 else "")
    return ClosedForm(
        {"theta": Standard(stats.beta, alpha, alpha.sum() - alpha)},
        lambda n, rng: {"theta": rng.dirichlet(alpha, n)},
        log_evidence=_compute_log_evidence(prior, counts, log_coefficient),
        explanation=[f"theta ~ Dirichlet({formatted}): the prior plus the counts."],
        parameters={"alpha": alpha},
        mle={"theta": _compute_mode(counts + 1)},
        map={"theta": _compute_mode(alpha)},
        update=update,
        predictive=lambda trials=1: stats.dirichlet_multinomial(alpha, trials),
    )


def _update_concentration(prior: Array, counts: Array) -> Array:
    if (prior + counts == 0).any():
        raise ImproperPosterior("An outcome with no prior weight was never observed.")
    return prior + counts


def _compute_log_evidence(prior: Array, counts: Array, log_coefficient: float) -> float | None:
    def compute_log_beta(alpha: Array) -> float:
        return special.betaln(np.cumsum(alpha)[:-1], alpha[1:]).sum()

    if not prior.all():
        return None
    return float(log_coefficient + compute_log_beta(prior + counts) - compute_log_beta(prior))


def _compute_mode(alpha: Array) -> Array:
    """A Dirichlet's mode. Where alpha is below 1 the density is highest, without bound, at 0."""
    excess = np.maximum(alpha - 1, 0)
    if not excess.any():
        excess = (alpha == 1) * 1.0 if (alpha == 1).sum() == 1 else excess * np.nan
    return excess / excess.sum()


def _count_outcomes(successes: ArrayLike, trials: ArrayLike) -> tuple[Array, float]:
    """The total successes and failures, and the log of the product of binomial coefficients."""
    successes = np.atleast_1d(_validate_counts("successes", successes, ndim=1))
    trials = broadcast_to_size("trials", _validate_counts("trials", trials, ndim=1), len(successes))
    if (successes > trials).any():
        raise InputError("successes must be <= trials, got more successes than trials.")
    has_multiple_trials = trials > 1
    k, n = successes[has_multiple_trials], trials[has_multiple_trials]
    log_coefficient = -np.sum(np.log1p(n) + special.betaln(k + 1, n - k + 1))
    return np.array([successes.sum(), trials.sum() - successes.sum()]), log_coefficient


def _count_categories(counts: ArrayLike, ordered: bool) -> tuple[Array, float]:
    rows = np.atleast_2d(_validate_counts("counts", counts, ndim=2))
    sizes = rows.sum(axis=1)
    log_coefficient = special.gammaln(sizes[sizes > 1] + 1).sum()
    log_coefficient -= special.gammaln(rows[rows > 1] + 1).sum()
    return rows.sum(axis=0), 0.0 if ordered else log_coefficient


def _validate_counts(name: str, value: ArrayLike, ndim: int) -> Array:
    array = validate_array(name, value, 0, ndim)
    if (is_fractional := array != np.floor(array)).any():
        raise InputError(f"{name} must be integers, got {array[is_fractional][0]:g}.")
    return array
