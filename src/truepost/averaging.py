"""The expectation of a test function, under a posterior or from MCMC draws."""

from collections.abc import Callable
from typing import Any

from truepost.core.types import Seed
from truepost.distributions.expectations import (
    Expectation,
    call_on_draws,
    compute_posterior_expectation,
    get_argument_names,
)
from truepost.distributions.posterior import Posterior


def expectation(source: Any, function: Callable[..., Any], *, seed: Seed = 0) -> Expectation:
    """The mean of a function of the variables, with its error.

    The function's arguments name the variables, and each has one leading axis of draws:
    `expectation(posterior, lambda mu, sigma: mu / sigma > 2)`.

    `source` is a `Posterior` or MCMC draws. Under a posterior, a function of one scalar is
    integrated; any other is averaged over independent draws, made with `seed`. The error from
    MCMC draws allows for their autocorrelation.
    """
    if isinstance(source, Posterior):
        return compute_posterior_expectation(source, function, seed)
    return _compute_mcmc_expectation(source, function)


def _compute_mcmc_expectation(draws: Any, function: Callable[..., Any]) -> Expectation:
    from truepost.verdict import as_chains
    from truepost.verdict.diagnostics import compute_diagnostics

    variables = as_chains(draws).values
    arrays = [variables[name] for name in get_argument_names(function, variables)]
    values = call_on_draws(function, [array.reshape(-1, *array.shape[2:]) for array in arrays])
    (summary,) = compute_diagnostics([values.reshape(*arrays[0].shape[:2], -1)])
    return Expectation(values.mean(axis=0), summary["mcse_mean"].reshape(values.shape[1:])[()])
