"""Regressions without group effects: GLMs, ordinal, survival, missing data and media mix."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy.special import expit, softmax

from .datasets import create_rng, load_dataset


def build_kidiq(scale: int = 1) -> pm.Model:
    data = load_dataset("kidiq")
    design = np.column_stack([np.ones(data["N"]), data["mom_hs"], data["mom_iq"]])
    with pm.Model(coords={"predictor": ["intercept", "mom_hs", "mom_iq"]}) as model:
        beta = pm.Flat("beta", dims="predictor")
        pm.Normal(
            "kid_score", design @ beta, pm.HalfCauchy("sigma", 2.5), observed=data["kid_score"]
        )
    return model


def build_wells(scale: int = 1) -> pm.Model:
    data = load_dataset("wells_data")
    predictors = ["dist", "arsenic", "assoc", "educ"]
    with pm.Model(coords={"predictor": predictors}) as model:
        design = pm.Data("X", np.column_stack([data[name] for name in predictors]))
        alpha, beta = pm.Flat("alpha"), pm.Flat("beta", dims="predictor")
        pm.Bernoulli("switched", logit_p=alpha + design @ beta, observed=data["switched"])
    return model


def build_wide_logistic(scale: int = 1) -> pm.Model:
    rng = create_rng("wide_logistic")
    design = rng.normal(size=(600 * scale, 100))
    y = rng.binomial(1, expit(design @ rng.normal(0, 0.2, 100) - 0.4))
    with pm.Model() as model:
        intercept, beta = pm.Normal("intercept", 0, 2), pm.Normal("beta", 0, 0.5, shape=100)
        pm.Bernoulli("y", p=pm.math.invlogit(intercept + pm.math.dot(design, beta)), observed=y)
    return model


def build_negative_binomial(scale: int = 1) -> pm.Model:
    rng = create_rng("negative_binomial")
    row_count = 250 * scale
    design, exposure = rng.normal(size=(row_count, 3)), rng.uniform(0.5, 4, row_count)
    mean = exposure * np.exp(0.7 + design @ [0.4, -0.3, 0.1])
    counts = rng.negative_binomial(3, 3 / (3 + mean))
    with pm.Model(coords={"predictor": ["age", "income", "urban"]}) as model:
        intercept, beta = pm.Normal("intercept", 0, 2), pm.Normal("beta", 0, 1, dims="predictor")
        mu = pm.math.exp(intercept + design @ beta + np.log(exposure))
        alpha = pm.Exponential("alpha", 0.2)
        pm.NegativeBinomial("claims", mu=mu, alpha=alpha, observed=pm.Data("counts", counts))
    return model


def build_robust_regression(scale: int = 1) -> pm.Model:
    rng = create_rng("robust_regression")
    x = rng.uniform(-2, 5, 150 * scale)
    y = 1.5 + 2.05 * x + 0.6 * rng.standard_t(3, x.size)
    with pm.Model() as model:
        mu = pm.Normal("intercept", 0, 10) + pm.Normal("slope", 0, 5) * x
        nu, sigma = pm.Gamma("nu", 2, 0.1), pm.HalfNormal("sigma", 2)
        pm.StudentT("y", nu=nu, mu=mu, sigma=sigma, observed=y)
    return model


def build_softmax_regression(scale: int = 1) -> pm.Model:
    rng = create_rng("softmax_regression")
    design = np.column_stack([np.ones(200 * scale), rng.normal(size=(200 * scale, 2))])
    logits = design @ [[0, 0.5, -0.3], [0, 1.0, -0.7], [0, -0.4, 0.8]]
    choice = rng.multinomial(1, softmax(logits, axis=1)).argmax(axis=1)
    coords = {"predictor": ["intercept", "price", "time"], "mode": ["bus", "train"]}
    with pm.Model(coords=coords) as model:
        beta = pm.Normal("beta", 0, 2, dims=("predictor", "mode"))
        eta = design @ pt.concatenate([pt.zeros((3, 1)), beta], axis=1)
        pm.Categorical("choice", p=pm.math.softmax(eta, axis=1), observed=choice)
    return model


def build_ordinal(scale: int = 1) -> pm.Model:
    rng = create_rng("ordinal")
    design = rng.normal(size=(250 * scale, 2))
    rating = np.digitize(design @ [0.9, -0.5] + rng.logistic(size=len(design)), [-1.2, 0.3, 1.6])
    with pm.Model() as model:
        beta = pm.Normal("beta", 0, 2, shape=2)
        ordered = pm.distributions.transforms.ordered
        cutpoints = pm.Normal("cutpoints", [-1, 0, 1], 2, shape=3, transform=ordered)
        pm.OrderedLogistic(
            "rating", eta=design @ beta, cutpoints=cutpoints, observed=rating, compute_p=False
        )
    return model


def build_weibull_survival(scale: int = 1) -> pm.Model:
    rng = create_rng("weibull_survival")
    row_count = 200 * scale
    treated, follow_up = rng.binomial(1, 0.5, row_count), rng.uniform(5, 25, row_count)
    event_time = np.exp(2.2 + 0.5 * treated) * rng.weibull(1.6, row_count)
    with pm.Model() as model:
        log_scale = pm.Normal("intercept", 2, 2) + pm.Normal("treatment", 0, 1) * treated
        latent = pm.Weibull.dist(pm.Gamma("shape", 2, 1), pm.math.exp(log_scale))
        pm.Censored(
            "time", latent, lower=None, upper=follow_up, observed=np.minimum(event_time, follow_up)
        )
    return model


def build_zero_inflated_poisson(scale: int = 1) -> pm.Model:
    rng = create_rng("zero_inflated_poisson")
    x = rng.normal(size=300 * scale)
    catch = rng.binomial(1, expit(0.8 - 0.6 * x)) * rng.poisson(np.exp(1.2 + 0.4 * x))
    with pm.Model() as model:
        gamma, beta = pm.Normal("gamma", 0, 1.5, shape=2), pm.Normal("beta", 0, 2, shape=2)
        psi, mu = pm.math.invlogit(gamma[0] + gamma[1] * x), pm.math.exp(beta[0] + beta[1] * x)
        pm.ZeroInflatedPoisson("catch", psi=psi, mu=mu, observed=catch)
    return model


def build_missing_covariate(scale: int = 1) -> pm.Model:
    """A regression whose predictor is imputed in 15% of the rows."""
    rng = create_rng("missing_covariate")
    x = rng.normal(3, 1.5, 120 * scale)
    y = rng.normal(-1 + 0.8 * x, 0.9)
    x[rng.random(x.size) < 0.15] = np.nan
    with pm.Model() as model:
        imputed = pm.Normal("x", pm.Normal("x_mean", 0, 5), pm.HalfNormal("x_sd", 3), observed=x)
        mu = pm.Normal("intercept", 0, 5) + pm.Normal("slope", 0, 2) * imputed
        pm.Normal("y", mu, pm.HalfNormal("sigma", 2), observed=y)
    return model


def build_media_mix(scale: int = 1) -> pm.Model:
    """Sales on advertising spend, with geometric adstock and logistic saturation."""
    rng = create_rng("media_mix")
    week_count, lags = 130 * scale, np.arange(6)
    spend = rng.gamma(2, 0.4, (week_count + lags.size, 3))
    spend *= rng.random(spend.shape) < 0.5
    lagged = np.stack([spend[lags.size - lag :][:week_count] for lag in lags])
    season = np.sin(2 * np.pi * np.arange(week_count) / 52)

    def compute_response(decay, saturation):
        weights = decay ** lags[:, None]
        adstock = ((weights / weights.sum(axis=0))[:, None, :] * lagged).sum(axis=0)
        return np.tanh(saturation * adstock / 2)

    response = compute_response(np.array([0.6, 0.3, 0.45]), np.array([3.0, 2.0, 4.0]))
    sales = rng.normal(2 + response @ [1.2, 0.8, 0.6] + 0.3 * season, 0.15)
    coords = {"channel": ["tv", "search", "social"], "week": np.arange(week_count)}
    with pm.Model(coords=coords) as model:
        decay = pm.Beta("decay", 2, 3, dims="channel")
        saturation = pm.Gamma("saturation", 6, 2, dims="channel")
        beta = pm.HalfNormal("beta", 1.5, dims="channel")
        contribution = pm.Deterministic(
            "contribution", beta * compute_response(decay, saturation), dims=("week", "channel")
        )
        baseline = pm.Normal("intercept", 2, 2) + pm.Normal("seasonality", 0, 1) * season
        sigma = pm.HalfNormal("sigma", 0.5)
        pm.Normal("sales", baseline + contribution.sum(axis=1), sigma, observed=sales, dims="week")
    return model
