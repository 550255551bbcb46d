"""Ordinary PyMC models, and the baseline that truepost is timed against: sampling with no verdict.

As a script, `peers.py MODEL SAMPLER` runs the baseline on one of `USER_MODELS`.
"""

import logging
import sys
import warnings

import numpy as np
import pymc as pm


def build_coin(seed=0, row_count=100):
    flips = np.random.default_rng(seed).binomial(1, 0.7, row_count)
    with pm.Model() as model:
        pm.Bernoulli("k", pm.Beta("theta", 2, 2), observed=flips)
    return model


def build_regression(seed=0, row_count=200, column_count=3):
    rng = np.random.default_rng(seed)
    design = rng.normal(size=(row_count, column_count))
    y = design @ rng.normal(size=column_count) + 0.7 * rng.normal(size=row_count)
    with pm.Model() as model:
        slopes = pm.Normal("b", 0, 5, shape=column_count)
        pm.Normal("y", design @ slopes, pm.HalfNormal("sigma", 2), observed=y)
    return model


def build_eight_schools(seed=0):
    sd = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
    y = np.random.default_rng(seed).normal(8, sd)
    with pm.Model() as model:
        mu, tau = pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5)
        theta = pm.Deterministic("theta", mu + tau * pm.Normal("z", shape=8))
        pm.Normal("y", theta, sd, observed=y)
    return model


def build_ill_conditioned(seed=0, row_count=10_000):
    rng = np.random.default_rng(seed)
    x = rng.uniform(size=row_count)
    y = np.sin(2 * np.pi * x) + 0.25 * rng.normal(size=row_count)
    with pm.Model() as model:
        weights = pm.Normal("w", 0, 1000**0.5, shape=10)
        pm.Normal("y", np.vander(x, 10, increasing=True) @ weights, 0.25, observed=y)
    return model


def build_gaussian_mean(x):
    with pm.Model() as model:
        pm.Normal("x", pm.Normal("theta", 0, 0.3**0.5), 0.1**0.5, observed=x[:, 0])
    return model


def build_gaussian(x):
    with pm.Model() as model:
        sigma = pm.math.sqrt(pm.InverseGamma("variance", 1, x.var()))
        pm.Normal("x", pm.Normal("mu", x.mean(), 10 * sigma), sigma, observed=x[:, 0])
    return model


def build_beta_bernoulli(x):
    with pm.Model() as model:
        pm.Bernoulli("k", pm.Beta("theta", 2, 2), observed=x[:, 0].astype(int))
    return model


USER_MODELS = {
    "coin": build_coin,
    "regression": build_regression,
    "eight_schools": build_eight_schools,
}
# Each takes the data of the textbook model with that name, with shape (row_count, 1).
TEXTBOOK_BASELINES = {
    "beta-bernoulli": build_beta_bernoulli,
    "gaussian-mean": build_gaussian_mean,
    "gaussian": build_gaussian,
}


def run_baseline(model, sampler="nutpie", **options):
    """Run `pm.sample` (4 chains of 1,000 draws) and `az.summary`. Return the minimum bulk ESS."""
    import arviz as az

    logging.getLogger("pymc").setLevel(logging.CRITICAL)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        idata = pm.sample(
            model=model,
            chains=4,
            cores=2,
            nuts_sampler=sampler,
            random_seed=1,
            progressbar=False,
            **options,
        )
        return float(az.summary(idata, round_to="none")["ess_bulk"].min())


if __name__ == "__main__":
    run_baseline(USER_MODELS[sys.argv[1]](), sys.argv[2])
