"""Models that no setting of truepost was tuned on. The benchmarks report them separately."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy.interpolate import BSpline
from scipy.special import expit

from .datasets import create_rng
from .hierarchical import declare_group_effect


def build_bradley_terry(scale: int = 1) -> pm.Model:
    rng = create_rng("bradley_terry")
    team_count, game_count = 20 * scale, 380 * scale
    home = rng.integers(team_count, size=game_count)
    away = (home + rng.integers(1, team_count, size=game_count)) % team_count
    skill = rng.normal(0, 0.9, team_count)
    wins = rng.binomial(1, expit(0.3 + skill[home] - skill[away]))
    with pm.Model() as model:
        effect = declare_group_effect("skill", pm.HalfNormal("sigma", 1.5), shape=team_count)
        logit_p = pm.Normal("home_advantage", 0, 0.7) + effect[home] - effect[away]
        pm.Bernoulli("home_win", logit_p=logit_p, observed=wins)
    return model


def build_beta_regression(scale: int = 1) -> pm.Model:
    rng = create_rng("beta_regression")
    design = rng.normal(size=(300 * scale, 4))
    mean = expit(0.4 + design @ [0.6, -0.3, 0, 0.2])
    with pm.Model() as model:
        eta = pm.Normal("intercept", 0, 2) + design @ pm.Normal("beta", 0, 0.8, shape=4)
        mu, nu = pm.math.invlogit(eta), pm.Gamma("nu", 3, 0.2)
        pm.Beta("fraction", mu=mu, nu=nu, observed=rng.beta(12 * mean, 12 * (1 - mean)))
    return model


def build_nested_schools(scale: int = 1) -> pm.Model:
    rng = create_rng("nested_schools")
    school_count, class_count, row_count = 15 * scale, 60 * scale, 900 * scale
    school, classroom = np.arange(class_count) // 4, rng.integers(class_count, size=row_count)
    means = rng.normal(50, 4, school_count)[school] + rng.normal(0, 3, class_count)
    x = rng.normal(size=row_count)
    with pm.Model() as model:
        mu, sigma_school = pm.Normal("mu", 50, 20), pm.HalfNormal("sigma_school", 8)
        by_school = pm.Normal("school", mu, sigma_school, shape=school_count)
        by_class = pm.Normal("class", by_school[school], pm.HalfNormal("sigma_class", 8))
        mean = by_class[classroom] + pm.Normal("beta", 0, 10) * x
        scores = rng.normal(means[classroom] + 2.5 * x, 5)
        pm.Normal("score", mean, pm.HalfNormal("sigma", 10), observed=scores)
    return model


def build_count_slopes(scale: int = 1) -> pm.Model:
    rng = create_rng("count_slopes")
    patient_count = 50 * scale
    patient, visit = np.indices((patient_count, 6)).reshape(2, -1)
    time = (visit - 2.5) / 2
    intercepts, slopes = rng.normal([[1.6], [-0.2]], [[0.6], [0.3]], (2, patient_count))
    counts = rng.negative_binomial(
        8, 8 / (8 + np.exp(intercepts[patient] + slopes[patient] * time))
    )
    with pm.Model() as model:
        a = declare_group_effect("a", pm.HalfNormal("sigma_a", 1.2), shape=patient_count)
        b = declare_group_effect("b", pm.HalfNormal("sigma_b", 0.6), shape=patient_count)
        eta = pm.Normal("intercept", 1, 2) + a[patient] + (pm.Normal("slope") + b[patient]) * time
        alpha = pm.Gamma("alpha", 3, 0.3)
        pm.NegativeBinomial("seizures", mu=pm.math.exp(eta), alpha=alpha, observed=counts)
    return model


def build_occupancy(scale: int = 1) -> pm.Model:
    rng = create_rng("occupancy")
    forest, wind = rng.normal(size=(2, 250 * scale))
    detections = rng.binomial(5 * rng.binomial(1, expit(0.3 + forest)), expit(-0.2 - 0.6 * wind))
    with pm.Model() as model:
        beta, alpha = pm.Normal("beta", 0, 1.5, shape=2), pm.Normal("alpha", 0, 1.5, shape=2)
        psi = pm.math.invlogit(beta[0] + beta[1] * forest)
        p = pm.math.invlogit(alpha[0] + alpha[1] * wind)
        pm.ZeroInflatedBinomial("detections", psi=psi, n=5, p=p, observed=detections)
    return model


def build_dynamic_poisson(scale: int = 1) -> pm.Model:
    rng = create_rng("dynamic_poisson")
    week = np.arange(80 * scale)
    counts = rng.poisson(np.exp(3 + 0.8 * np.sin(week / 9) + rng.normal(0, 0.12, week.size)))
    with pm.Model() as model:
        step_sd, initial = pm.HalfNormal("step_sd", 0.4), pm.Normal.dist(3, 2)
        level = pm.GaussianRandomWalk("level", sigma=step_sd, init_dist=initial, shape=week.size)
        pm.Poisson("cases", pm.math.exp(level), observed=counts)
    return model


def build_lab_variances(scale: int = 1) -> pm.Model:
    rng = create_rng("lab_variances")
    lab_count = 14 * scale
    lab = np.repeat(np.arange(lab_count), 16)
    means, sds = rng.normal(7, 1.2, lab_count), rng.lognormal(-0.3, 0.5, lab_count)
    with pm.Model() as model:
        mean = pm.Normal("mean", pm.Normal("mu", 5, 5), pm.HalfNormal("tau", 2), shape=lab_count)
        effect = declare_group_effect("log_ratio", pm.HalfNormal("omega", 0.7), shape=lab_count)
        sd = pm.LogNormal("sigma", 0, 0.8) * pm.math.exp(effect)
        pm.Normal("assay", mean[lab], sd[lab], observed=rng.normal(means[lab], sds[lab]))
    return model


def build_dose_response(scale: int = 1) -> pm.Model:
    rng = create_rng("dose_response")
    dose = np.tile([1.0, 2.5, 5, 10, 20, 40, 80, 160], 15 * scale)
    response = rng.normal(4 + 12 / (1 + (14 / dose) ** 1.5), 1.3)
    with pm.Model() as model:
        ed50, hill = pm.LogNormal("ed50", 3, 1), pm.LogNormal("hill", 0, 0.5)
        mu = pm.Normal("e0", 5, 5) + pm.Normal("emax", 10, 6) / (1 + (ed50 / dose) ** hill)
        pm.Normal("response", mu, pm.Exponential("sigma", 0.5), observed=response)
    return model


def build_gamma_spline(scale: int = 1) -> pm.Model:
    rng = create_rng("gamma_spline")
    x = rng.uniform(0, 1, 300 * scale)
    basis = BSpline.design_matrix(x, np.linspace(-0.25, 1.25, 19), 3).toarray()
    costs = rng.gamma(5, np.exp(1 + np.sin(7 * x)) / 5)
    with pm.Model() as model:
        steps = declare_group_effect("step", pm.HalfNormal("tau", 0.7), shape=basis.shape[1] - 1)
        weights = pm.Normal("first", 1, 2) + pt.concatenate([[0.0], pt.cumsum(steps)])
        shape = pm.Gamma("shape", 2, 0.3)
        pm.Gamma("cost", shape, shape / pm.math.exp(basis @ weights), observed=costs)
    return model


def build_lasso_probit(scale: int = 1) -> pm.Model:
    rng = create_rng("lasso_probit")
    design = rng.normal(size=(500 * scale, 25))
    y = (0.2 + design[:, :4] @ [0.7, -0.5, 0.4, 0.3] > rng.normal(size=len(design))).astype(int)
    with pm.Model() as model:
        beta = pm.Laplace("beta", 0, pm.HalfNormal("b", 0.5), shape=25)
        p = pm.math.invprobit(pm.Normal("intercept", 0, 1.5) + design @ beta)
        pm.Bernoulli("y", p=p, observed=y)
    return model
