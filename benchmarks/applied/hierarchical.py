"""Hierarchical models: GLMMs, correlated slopes, frailties and item response."""

import numpy as np
import pymc as pm
from scipy.special import expit

from .datasets import create_rng, load_dataset


def declare_group_effect(name: str, sigma: pm.Distribution, **shape: object) -> pm.Distribution:
    """Declare a non-centered N(0, `sigma`) effect with the given `dims` or `shape`."""
    return sigma * pm.Normal(f"{name}_z", 0, 1, **shape)


def build_eight_schools(scale: int = 1) -> pm.Model:
    data = load_dataset("eight_schools")
    with pm.Model(coords={"school": list("ABCDEFGH")}) as model:
        mu, tau = pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5)
        effect = declare_group_effect("theta", tau, dims="school")
        theta = pm.Deterministic("theta", mu + effect, dims="school")
        pm.Normal("y", theta, data["sigma"], observed=data["y"], dims="school")
    return model


def build_seeds(scale: int = 1) -> pm.Model:
    data = load_dataset("seeds_data")
    x1, x2 = data["x1"], data["x2"]
    with pm.Model(coords={"term": ["intercept", "x1", "x2", "x1:x2"]}) as model:
        alpha = pm.Normal("alpha", 0, 1000, dims="term")
        sigma = pm.Deterministic("sigma", pm.Gamma("tau", 0.001, 0.001) ** -0.5)
        eta = alpha[0] + alpha[1] * x1 + alpha[2] * x2 + alpha[3] * x1 * x2
        b = declare_group_effect("b", sigma, shape=x1.size)
        pm.Binomial("n", n=data["N"], logit_p=eta + b, observed=data["n"])
    return model


def build_surgical(scale: int = 1) -> pm.Model:
    data = load_dataset("surgical_data")
    with pm.Model(coords={"hospital": list("ABCDEFGHIJKL")}) as model:
        mu, variance = pm.Normal("mu", 0, 1000), pm.InverseGamma("sigmasq", 0.001, 0.001)
        effect = declare_group_effect("b", pm.math.sqrt(variance), dims="hospital")
        p = pm.Deterministic("p", pm.math.invlogit(mu + effect), dims="hospital")
        pm.Binomial("r", n=data["n"], p=p, observed=data["r"], dims="hospital")
    return model


def build_radon_intercepts(scale: int = 1) -> pm.Model:
    data = load_dataset("radon_mn")
    with pm.Model(coords={"county": np.arange(data["J"])}) as model:
        county = pm.Data("county_index", data["county_idx"] - 1)
        floor = pm.Data("floor", data["floor_measure"])
        effect = declare_group_effect("alpha", pm.Exponential("sigma_alpha", 1), dims="county")
        alpha = pm.Deterministic("alpha", pm.Normal("mu_alpha", 0, 10) + effect, dims="county")
        mu = alpha[county] + pm.Normal("beta", 0, 10) * floor
        pm.Normal("log_radon", mu, pm.Exponential("sigma", 1), observed=data["log_radon"])
    return model


def build_radon_lkj(scale: int = 1) -> pm.Model:
    data = load_dataset("radon_mn")
    county = data["county_idx"] - 1
    with pm.Model(coords={"county": np.arange(data["J"]), "term": ["intercept", "floor"]}) as model:
        cholesky, _, _ = pm.LKJCholeskyCov("chol", n=2, eta=2, sd_dist=pm.Exponential.dist(1))
        mean, z = pm.Normal("mean", 0, 5, dims="term"), pm.Normal("z", dims=("term", "county"))
        effects = pm.Deterministic("effects", mean + (cholesky @ z).T, dims=("county", "term"))
        mu = effects[county, 0] + effects[county, 1] * data["floor_measure"]
        pm.Normal("log_radon", mu, pm.Exponential("sigma", 1), observed=data["log_radon"])
    return model


def build_rats(scale: int = 1) -> pm.Model:
    """Growth curves. The groups are well informed, so the centered form mixes best."""
    data = load_dataset("rats_data")
    rat = data["rat"] - 1
    with pm.Model(coords={"rat": np.arange(data["N"])}) as model:
        mu_alpha, mu_beta = pm.Normal("mu_alpha", 250, 100), pm.Normal("mu_beta", 0, 100)
        alpha = pm.Normal("alpha", mu_alpha, pm.HalfNormal("sigma_alpha", 50), dims="rat")
        beta = pm.Normal("beta", mu_beta, pm.HalfNormal("sigma_beta", 5), dims="rat")
        mu = alpha[rat] + beta[rat] * (data["x"] - data["xbar"])
        pm.Normal("y", mu, pm.HalfNormal("sigma", 20), observed=data["y"])
    return model


def build_logistic_glmm(scale: int = 1) -> pm.Model:
    rng = create_rng("logistic_glmm")
    group_count, row_count = 120 * scale, 1500 * scale
    group, design = rng.integers(group_count, size=row_count), rng.normal(size=(row_count, 4))
    eta = -0.5 + design @ [0.8, -0.4, 0.2, 0] + rng.normal(0, 0.9, group_count)[group]
    with pm.Model(coords={"clinic": np.arange(group_count)}) as model:
        intercept, beta = pm.Normal("intercept", 0, 2), pm.Normal("beta", 0, 1, shape=4)
        effect = declare_group_effect("clinic", pm.HalfNormal("sigma", 1.5), dims="clinic")
        logit_p = intercept + design @ beta + effect[group]
        pm.Bernoulli("y", logit_p=logit_p, observed=rng.binomial(1, expit(eta)))
    return model


def build_crossed_poisson(scale: int = 1) -> pm.Model:
    rng = create_rng("crossed_poisson")
    site_count, year_count, row_count = 30 * scale, 12 * scale, 300 * scale
    site, year = rng.integers(site_count, size=row_count), rng.integers(year_count, size=row_count)
    eta = 0.4 + rng.normal(0, 0.5, site_count)[site] + rng.normal(0, 0.3, year_count)[year]
    with pm.Model() as model:
        by_site = declare_group_effect("site", pm.HalfNormal("sigma_site", 0.8), shape=site_count)
        by_year = declare_group_effect("year", pm.HalfNormal("sigma_year", 0.8), shape=year_count)
        rate = pm.math.exp(pm.Normal("intercept", 0, 2) + by_site[site] + by_year[year])
        pm.Poisson("count", rate, observed=rng.poisson(np.exp(eta)))
    return model


def build_election88(scale: int = 1) -> pm.Model:
    data = load_dataset("election88")
    black, female = data["black"], data["female"]
    design = np.column_stack([black**0, black, female, black * female, data["v_prev_full"]])
    with pm.Model() as model:
        logit_p = design @ pm.Normal("beta", 0, 100, shape=5)
        for name in ("age", "edu", "age_edu", "state", "region_full"):
            sigma = pm.Uniform(f"sigma_{name}", 0, 100)
            effect = declare_group_effect(name, sigma, shape=int(data[f"n_{name}"]))
            logit_p += effect[data[name] - 1]
        pm.Bernoulli("y", logit_p=logit_p, observed=data["y"])
    return model


def build_frailty_survival(scale: int = 1) -> pm.Model:
    """Exponential survival with a gamma frailty, and right censoring written as a Potential."""
    rng = create_rng("frailty_survival")
    center_count = 25 * scale
    center = np.repeat(np.arange(center_count), 12)
    x = rng.normal(size=center.size)
    hazard = 0.1 * np.exp(0.5 * x) * rng.gamma(2.5, 0.4, center_count)[center]
    time = rng.exponential(1 / hazard)
    is_event = time < 20
    with pm.Model() as model:
        precision = pm.Gamma("precision", 3, 1)
        frailty = pm.Gamma("frailty", precision, precision, shape=center_count)
        eta = pm.Normal("intercept", -2, 2) + pm.Normal("beta", 0, 1) * x
        rate = frailty[center] * pm.math.exp(eta)
        pm.Exponential("time", rate[is_event], observed=time[is_event])
        pm.Potential("censored", -20 * rate[~is_event])
    return model


def build_lsat(scale: int = 1) -> pm.Model:
    data = load_dataset("lsat_data")
    responses = np.repeat(data["response"], np.diff(data["culm"], prepend=0), axis=0)
    with pm.Model(coords={"student": np.arange(data["N"]), "item": np.arange(data["T"])}) as model:
        alpha, theta = pm.Normal("alpha", 0, 100, dims="item"), pm.Normal("theta", dims="student")
        logit_p = pm.HalfNormal("beta", 100, initval=1) * theta[:, None] - alpha
        pm.Bernoulli("r", logit_p=logit_p, observed=responses, dims=("student", "item"))
    return model


def build_irt_2pl(scale: int = 1) -> pm.Model:
    data = load_dataset("irt_2pl")
    with pm.Model(coords={"item": np.arange(data["I"]), "person": np.arange(data["J"])}) as model:
        theta = declare_group_effect("theta", pm.HalfCauchy("sigma_theta", 2), dims="person")
        a = pm.math.exp(declare_group_effect("a", pm.HalfCauchy("sigma_a", 2), dims="item"))
        b = pm.Normal("b", pm.Normal("mu_b", 0, 5), pm.HalfCauchy("sigma_b", 2), dims="item")
        logit_p = a[:, None] * (theta - b[:, None])
        pm.Bernoulli("y", logit_p=logit_p, observed=data["y"], dims=("item", "person"))
    return model


def build_item_response(scale: int = 1) -> pm.Model:
    """The published model, with each N(0, 1) vector split into its mean and a zero-sum part.

    The data determine only the sum of the three means, along which the plain form mixes slowly.
    """
    data = load_dataset("item_response", "inference_gym")
    with pm.Model(coords={"student": np.arange(400), "question": np.arange(100)}) as model:
        ability_mean = pm.Normal("ability_mean", 0, 400**-0.5)
        difficulty_mean = pm.Normal("difficulty_mean", 0, 100**-0.5)
        intercept = pm.Normal("intercept", 0.75 + ability_mean - difficulty_mean, 1)
        ability = pm.ZeroSumNormal("ability_deviation", dims="student")
        difficulty = pm.ZeroSumNormal("difficulty_deviation", dims="question")
        pm.Deterministic("mean_ability", intercept - ability_mean + difficulty_mean)
        pm.Deterministic("ability", ability_mean + ability, dims="student")
        pm.Deterministic("difficulty", difficulty_mean + difficulty, dims="question")
        logit_p = intercept + ability[data["student"]] - difficulty[data["question"]]
        pm.Bernoulli("correct", logit_p=logit_p, observed=data["correct"])
    return model


def build_robust_meta_analysis(scale: int = 1) -> pm.Model:
    rng = create_rng("robust_meta_analysis")
    errors = rng.uniform(0.08, 0.3, 35 * scale)
    estimates = rng.normal(0.3 + 0.35 * rng.standard_t(4, errors.size), errors)
    with pm.Model() as model:
        mu, tau = pm.Normal("mu", 0, 1.5), pm.HalfNormal("tau", 0.6)
        theta = pm.StudentT("theta", nu=4, mu=mu, sigma=tau, shape=errors.size)
        pm.Normal("estimate", theta, errors, observed=estimates)
    return model
