"""Small models and samplers that the tests share, and that worker processes can import."""

import numpy as np
import pymc as pm

PRIOR_MEAN, PRIOR_SD, NOISE_SD, POINTS = 1.5, 2.0, 3.0, 6


def normal_mean(prior_sd=PRIOR_SD):
    with pm.Model() as model:
        mu = pm.Normal("mu", PRIOR_MEAN, prior_sd)
        pm.Normal("y", mu, NOISE_SD, observed=np.linspace(-1, 4, POINTS))
    return model


def custom_normal(logp_sd=NOISE_SD, logp_slope=1.0):
    """The same model through a CustomDist, whose density can be made to disagree."""

    def random(mu, rng=None, size=None):
        return rng.normal(mu, NOISE_SD, size)

    def logp(value, mu):
        return pm.logp(pm.Normal.dist(logp_slope * mu, logp_sd), value)

    with pm.Model() as model:
        mu = pm.Normal("mu", PRIOR_MEAN, PRIOR_SD)
        pm.CustomDist("y", mu, random=random, logp=logp, observed=np.zeros(POINTS))
    return model


def observed(model):
    value = model.rvs_to_values[model["y"]]
    return value.get_value() if hasattr(value, "get_value") else value.data


def conjugate(shift=0.0, scale=1.0):
    """A sampler of independent draws from the posterior of `normal_mean`, or from a biased one."""

    def sampler(model, seed, chains, draws):
        precision = PRIOR_SD**-2 + POINTS / NOISE_SD**2
        mean = (PRIOR_MEAN / PRIOR_SD**2 + observed(model).sum() / NOISE_SD**2) / precision
        noise = np.random.default_rng(seed).normal(shift, scale, (chains, draws))
        return {"mu": mean + noise / np.sqrt(precision)}

    return sampler
