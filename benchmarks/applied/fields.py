"""Gaussian processes and spatial random fields."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from .datasets import create_rng, load_dataset


def build_gp_regression(scale: int = 1) -> pm.Model:
    rng = create_rng("gp_regression")
    x = np.sort(rng.uniform(0, 10 * scale, 30 * scale))
    y = rng.normal(1.5 * np.sin(x), 0.3)
    with pm.Model() as model:
        amplitude, length = pm.HalfNormal("amplitude", 2), pm.InverseGamma("length", 5, 8)
        gp = pm.gp.Marginal(cov_func=amplitude**2 * pm.gp.cov.Matern52(1, length))
        gp.marginal_likelihood("y", X=x[:, None], y=y, sigma=pm.HalfNormal("sigma", 0.7))
    return model


def build_gp_pois_regr(scale: int = 1) -> pm.Model:
    data = load_dataset("gp_pois_regr")
    with pm.Model() as model:
        rho, alpha = pm.Gamma("rho", 25, 4), pm.HalfNormal("alpha", 2)
        gp = pm.gp.Latent(cov_func=alpha**2 * pm.gp.cov.ExpQuad(1, rho))
        f = gp.prior("f", X=data["x"][:, None].astype(float), jitter=1e-10)
        pm.Poisson("k", pm.math.exp(f), observed=data["k"])
    return model


def build_hsgp(scale: int = 1) -> pm.Model:
    rng = create_rng("hsgp")
    x = rng.uniform(-5, 5, 120 * scale)
    y = rng.normal(1 + np.sin(1.3 * x) + 0.15 * x, 0.7)
    with pm.Model() as model:
        amplitude, length = pm.Gamma("amplitude", 4, 4), pm.InverseGamma("length", 8, 10)
        gp = pm.gp.HSGP(m=[20], c=1.5, cov_func=amplitude**2 * pm.gp.cov.Matern52(1, length))
        mu = pm.Normal("intercept", 0, 2) + gp.prior("f", X=x[:, None])
        pm.Normal("y", mu, pm.HalfNormal("sigma", 1.5), observed=y)
    return model


def simulate_disease_map(name: str, scale: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the adjacency matrix (n, n), expected counts (n,) and cases (n,) of a lattice."""
    rng = create_rng(name)
    row, column = np.indices((7 * scale, 6)).reshape(2, -1)
    adjacency = (abs(row[:, None] - row) + abs(column[:, None] - column) == 1).astype(int)
    expected = rng.uniform(8, 30, row.size)
    log_risk = 0.5 * np.sin(row / 1.5) + 0.4 * np.cos(column / 1.2) + rng.normal(0, 0.2, row.size)
    return adjacency, expected, rng.poisson(expected * np.exp(log_risk))


def build_car(scale: int = 1) -> pm.Model:
    adjacency, expected, cases = simulate_disease_map("car", scale)
    with pm.Model(coords={"area": np.arange(cases.size)}) as model:
        alpha, tau = pm.Beta("alpha", 4, 2), pm.Gamma("tau", 3, 1)
        mean = pm.Normal("intercept", 0, 2) * np.ones(cases.size)
        phi = pm.CAR("phi", mean, adjacency, alpha, tau, dims="area")
        pm.Poisson("cases", expected * pm.math.exp(phi), observed=cases, dims="area")
    return model


def build_bym2(scale: int = 1) -> pm.Model:
    adjacency, expected, cases = simulate_disease_map("bym2", scale)
    laplacian = np.diag(adjacency.sum(axis=1)) - adjacency
    variance = np.exp(np.log(np.diag(np.linalg.pinv(laplacian, hermitian=True))).mean())
    with pm.Model(coords={"area": np.arange(cases.size)}) as model:
        phi = pm.ICAR("phi", W=adjacency, zero_sum_stdev=0.02, dims="area")
        theta = pm.Normal("theta", dims="area")
        rho, sigma = pm.Beta("rho", 2, 2), pm.HalfNormal("sigma", 0.8)
        effect = sigma * (pt.sqrt(1 - rho) * theta + pt.sqrt(rho / variance) * phi)
        rate = expected * pm.math.exp(pm.Normal("intercept", 0, 2) + effect)
        pm.Poisson("cases", rate, observed=cases, dims="area")
    return model
