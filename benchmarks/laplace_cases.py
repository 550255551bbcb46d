"""Small hierarchical models whose posteriors are known by integration on a grid."""

from dataclasses import dataclass

import numpy as np
import pymc as pm
from scipy import special, stats

TRIAL_COUNT = 6


@dataclass(frozen=True)
class KnownPosterior:
    """`moments` holds the mean and the sd of each scalar variable."""

    moments: dict[str, tuple[float, float]]
    log_evidence: float


def simulate_successes(group_count, group_sd):
    rng = np.random.default_rng(group_count)
    return rng.binomial(TRIAL_COUNT, special.expit(rng.normal(-0.4, group_sd, group_count)))


def build_binomial_glmm(successes, is_centered):
    with pm.Model(coords={"group": np.arange(len(successes))}) as model:
        mu, sigma = pm.Normal("mu", 0.5, 3), pm.HalfNormal("sigma", 2)
        if is_centered:
            effect = pm.Normal("effect", mu, sigma, dims="group")
        else:
            effect = pm.Deterministic("effect", mu + sigma * pm.Normal("z", dims="group"))
        pm.Binomial("y", n=TRIAL_COUNT, logit_p=effect, observed=successes)
    return model


def integrate_binomial_glmm(successes):
    """The midpoint rule in mu and sigma, and Gauss-Hermite quadrature for each group."""
    step = 0.04
    mu, sigma = np.meshgrid(np.arange(-5, 4, step), np.arange(step / 2, 7, step))
    nodes, weights = special.roots_hermitenorm(80)
    probabilities = special.expit(mu[..., None] + sigma[..., None] * nodes)
    log_joint = stats.norm.logpdf(mu, 0.5, 3) + stats.halfnorm.logpdf(sigma, scale=2)
    for k, group_count in zip(*np.unique(successes, return_counts=True), strict=True):
        likelihoods = probabilities**k * (1 - probabilities) ** (TRIAL_COUNT - k)
        integrals = special.comb(TRIAL_COUNT, k) * likelihoods @ weights / weights.sum()
        log_joint += group_count * np.log(integrals)
    masses = special.softmax(log_joint)
    moments = {}
    for name, values in (("mu", mu), ("sigma", sigma)):
        mean = np.sum(masses * values)
        moments[name] = mean, np.sqrt(np.sum(masses * (values - mean) ** 2))
    return KnownPosterior(moments, np.logaddexp.reduce(log_joint, axis=None) + 2 * np.log(step))


def compute_z_scores(posterior, known):
    """The errors of the means, and then of the log marginal likelihood, in stated errors."""
    means = [
        (posterior.mean(name) - mean) / (sd * posterior.error)
        for name, (mean, sd) in known.moments.items()
    ]
    return [*means, (posterior.log_evidence - known.log_evidence) / posterior.log_evidence_error]
