"""Sequential (Kalman) updates of a Gaussian vector that is observed one component at a time."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from truepost.analytic.closed_form import ClosedForm
from truepost.core.array_validation import (
    broadcast_to_size,
    compute_cholesky,
    validate_array,
    validate_positive,
)
from truepost.core.types import Array
from truepost.distributions.base import Standard
from truepost.errors import InputError


def correlated_beliefs(prior_mean: ArrayLike, prior_cov: ArrayLike) -> ClosedForm:
    """`theta` ~ N(prior_mean, prior_cov), before any observation.

    `update(component, value, noise_var)` takes one observation of theta[component], or arrays of
    them, with no matrix inverse. `predictive(component, noise_var)` is the predictive.
    """
    mean = np.atleast_1d(validate_array("prior_mean", prior_mean, ndim=1))
    zeros = np.zeros(len(mean))
    return _build_posterior(
        mean, compute_cholesky("prior_cov", prior_cov, len(mean)), 0.0, zeros, zeros
    )


def _build_posterior(
    mean: Array, cov_factor: Array, log_evidence: float, precisions: Array, totals: Array
) -> ClosedForm:
    """The covariance is `cov_factor @ cov_factor.T`; `totals / precisions` are the sample means."""
    size, cov = len(mean), cov_factor @ cov_factor.T

    def update(component: ArrayLike, value: ArrayLike, noise_var: ArrayLike) -> ClosedForm:
        values = np.atleast_1d(validate_array("value", value, ndim=1))
        indices = broadcast_to_size("component", _validate_components(component, size), len(values))
        variances = validate_positive("noise_var", noise_var, ndim=1)
        weights = 1 / broadcast_to_size("noise_var", variances, len(values))
        # Observations of one component act as their weighted average does.
        precision = np.bincount(indices, weights, size)
        total = np.bincount(indices, weights * values, size)
        average = total / np.where(precision > 0, precision, 1)
        deviance = np.sum(weights * (values - average[indices]) ** 2 + np.log(2 * np.pi / weights))
        new_mean, new_factor = mean, cov_factor
        for k in np.flatnonzero(precision):
            innovation_var = new_factor[k] @ new_factor[k] + 1 / precision[k]
            innovation = average[k] - new_mean[k]
            gain = new_factor @ new_factor[k] / innovation_var
            new_mean = new_mean + gain * innovation
            # Potter's form of the covariance update, which stays positive definite.
            shrinkage = 1 / (1 + np.sqrt(1 / (precision[k] * innovation_var)))
            new_factor = new_factor - shrinkage * np.outer(gain, new_factor[k])
            deviance += innovation**2 / innovation_var + np.log(precision[k] * innovation_var)
        new_log_evidence = float(log_evidence - deviance / 2)
        return _build_posterior(
            new_mean, new_factor, new_log_evidence, precisions + precision, totals + total
        )

    def predictive(component: ArrayLike, noise_var: ArrayLike) -> object:
        k = _validate_components(component, size)
        variance = cov[k, k] + validate_positive("noise_var", noise_var, ndim=1)
        return stats.norm(mean[k], np.sqrt(variance))

    return ClosedForm(
        {"theta": Standard(stats.norm, mean, np.sqrt(np.diag(cov)))},
        lambda n, rng: {"theta": mean + rng.standard_normal((n, size)) @ cov_factor.T},
        log_evidence=log_evidence,
        explanation=["Gaussian, by one rank-one update for each observed component."],
        parameters={"mean": mean, "cov": cov},
        mle={"theta": totals / np.where(precisions > 0, precisions, np.nan)},
        map={"theta": mean},
        update=update,
        predictive=predictive,
    )


def _validate_components(component: ArrayLike, size: int) -> Array:
    indices = validate_array("component", component, 0, ndim=1)
    if ((indices >= size) | (indices != np.floor(indices))).any():
        raise InputError(f"component must be an integer from 0 to {size - 1}, got {indices}.")
    return indices.astype(int)
