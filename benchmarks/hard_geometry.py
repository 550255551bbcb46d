"""Models whose draws fail, or mix too slowly for a verdict, as they are written.

`MODELS[name]()` builds one.
"""

import numpy as np
import pymc as pm
from scipy.special import expit

from benchmarks.applied.datasets import create_rng, load_dataset


def build_eight_schools():
    data = load_dataset("eight_schools")
    with pm.Model(coords={"school": list("ABCDEFGH")}) as model:
        mu, tau = pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5)
        theta = pm.Normal("theta", mu, tau, dims="school")
        pm.Normal("y", theta, data["sigma"], observed=data["y"], dims="school")
    return model


def build_funnel():
    """Neal (2003), "Slice sampling"."""
    with pm.Model() as model:
        pm.Normal("x", 0, pm.math.exp(pm.Normal("v", 0, 3) / 2), shape=9)
    return model


def build_radon_slopes():
    data = load_dataset("radon_mn")
    county = data["county_idx"] - 1
    with pm.Model(coords={"county": np.arange(data["J"])}) as model:
        a, b = (
            pm.Normal(x, pm.Normal(f"mu_{x}", 0, 10), pm.HalfNormal(f"sigma_{x}", 1), dims="county")
            for x in "ab"
        )
        mu = a[county] + b[county] * data["floor_measure"]
        pm.Normal("log_radon", mu, pm.HalfNormal("sigma", 1), observed=data["log_radon"])
    return model


def build_radon_lkj():
    data = load_dataset("radon_mn")
    county = data["county_idx"] - 1
    with pm.Model(coords={"county": np.arange(data["J"]), "term": ["intercept", "floor"]}) as model:
        cholesky, _, _ = pm.LKJCholeskyCov("chol", n=2, eta=2, sd_dist=pm.Exponential.dist(1))
        mean = pm.Normal("mean", 0, 5, dims="term")
        effects = pm.MvNormal("effects", mean, chol=cholesky, dims=("county", "term"))
        mu = effects[county, 0] + effects[county, 1] * data["floor_measure"]
        pm.Normal("log_radon", mu, pm.Exponential("sigma", 1), observed=data["log_radon"])
    return model


def build_seeds():
    """posteriordb's seeds_model."""
    data = load_dataset("seeds_data")
    x1, x2 = data["x1"], data["x2"]
    with pm.Model(coords={"term": ["intercept", "x1", "x2", "x1:x2"]}) as model:
        alpha = pm.Normal("alpha", 0, 1000, dims="term")
        b = pm.Normal("b", 0, tau=pm.Gamma("tau", 0.001, 0.001), shape=x1.size)
        eta = alpha[0] + alpha[1] * x1 + alpha[2] * x2 + alpha[3] * x1 * x2
        pm.Binomial("n", n=data["N"], logit_p=eta + b, observed=data["n"])
    return model


def build_irt_2pl():
    """posteriordb's irt_2pl."""
    data = load_dataset("irt_2pl")
    with pm.Model(coords={"item": np.arange(data["I"]), "person": np.arange(data["J"])}) as model:
        theta = pm.Normal("theta", 0, pm.HalfCauchy("sigma_theta", 2), dims="person")
        a = pm.LogNormal("a", 0, pm.HalfCauchy("sigma_a", 2), dims="item")
        b = pm.Normal("b", pm.Normal("mu_b", 0, 5), pm.HalfCauchy("sigma_b", 2), dims="item")
        logit_p = a[:, None] * (theta - b[:, None])
        pm.Bernoulli("y", logit_p=logit_p, observed=data["y"], dims=("item", "person"))
    return model


def build_random_walk():
    rng = create_rng("random_walk")
    y = rng.normal(3 + np.cumsum(rng.normal(0, 0.08, 80)), 1.5)
    with pm.Model(coords={"time": np.arange(y.size)}) as model:
        step_sd, initial = pm.HalfNormal("step_sd", 0.5), pm.Normal.dist(0, 5)
        level = pm.GaussianRandomWalk("level", sigma=step_sd, init_dist=initial, dims="time")
        pm.Normal("y", level, pm.HalfNormal("sigma", 2), observed=y, dims="time")
    return model


def build_nested():
    """Classes within schools, with little variation at either level."""
    rng = create_rng("nested")
    school, group = np.repeat(np.arange(8), 4), np.repeat(np.arange(32), 5)
    y = rng.normal(rng.normal(rng.normal(50, 1.5, 8)[school], 1)[group], 8)
    with pm.Model() as model:
        mu, school_sd = pm.Normal("mu", 50, 20), pm.HalfNormal("school_sd", 5)
        schools = pm.Normal("schools", mu, school_sd, shape=8)
        classes = pm.Normal("classes", schools[school], pm.HalfNormal("class_sd", 5), shape=32)
        pm.Normal("y", classes[group], pm.HalfNormal("sigma", 15), observed=y)
    return model


def build_informed_groups():
    """Non-centered by hand, though each group has 20,000 trials."""
    rng = create_rng("informed_groups")
    successes = rng.binomial(20_000, expit(rng.normal(-0.5, 1.2, 30)))
    with pm.Model() as model:
        mu, sigma = pm.Normal("mu", 0, 2), pm.HalfNormal("sigma", 2)
        logit_p = mu + sigma * pm.Normal("z", shape=30)
        pm.Binomial("successes", n=20_000, logit_p=logit_p, observed=successes)
    return model


def build_robust_effects():
    rng = create_rng("robust_effects")
    errors = rng.uniform(0.2, 0.8, 15)
    with pm.Model() as model:
        mu, tau = pm.Normal("mu", 0, 2), pm.HalfNormal("tau", 0.5)
        theta = pm.StudentT("theta", nu=4, mu=mu, sigma=tau, shape=15)
        pm.Normal(
            "y", theta, errors, observed=rng.normal(0.3 + 0.1 * rng.standard_t(4, 15), errors)
        )
    return model


def build_change_point():
    """The onset of a trend, within a gap in the record. It is correlated with the slope."""
    time = np.r_[0:10, 70:110]
    y = create_rng("change_point").normal(0.1 * np.maximum(time - 40, 0), 0.5)
    with pm.Model() as model:
        switchpoint = pm.DiscreteUniform("switchpoint", 0, 99)
        mean = pm.Normal("slope", 0, 0.5) * pm.math.maximum(time - switchpoint, 0)
        pm.Normal("y", mean, 0.5, observed=y)
    return model


def build_mixture_labels():
    rng = create_rng("mixture_labels")
    y = rng.normal(1.2 * rng.binomial(1, 0.35, 60), 1)
    with pm.Model() as model:
        labels = pm.Bernoulli("labels", pm.Beta("weight", 1, 1), shape=y.size)
        pm.Normal("y", pm.HalfNormal("shift", 2) * labels, 1, observed=y)
    return model


MODELS = {
    name.removeprefix("build_"): builder
    for name, builder in list(vars().items())
    if name.startswith("build_")
}
