"""Time series: autoregression, GARCH, state space, stochastic volatility and an ODE."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from scipy.integrate import odeint

from .datasets import create_rng, load_dataset


def build_autoregression(scale: int = 1) -> pm.Model:
    y = load_dataset("arK")["y"]
    with pm.Model() as model:
        rho, sigma = pm.Normal("rho", 0, 10, shape=6), pm.HalfCauchy("sigma", 2.5)
        initial = pm.Normal.dist(0, 10, shape=5)
        pm.AR("y", rho, sigma=sigma, constant=True, init_dist=initial, observed=y)
    return model


def build_garch11(scale: int = 1) -> pm.Model:
    """GARCH(1, 1), whose stationarity constraint is a hard boundary set by a Potential."""
    data = load_dataset("garch")
    y, initial = data["y"], np.float64(data["sigma1"] ** 2)
    with pm.Model() as model:
        mu, alpha0 = pm.Flat("mu"), pm.HalfFlat("alpha0")
        alpha1, beta1 = (pm.Uniform(name, 0, 1, initval=0.25) for name in ("alpha1", "beta1"))
        pm.Potential("stationarity", pt.switch(alpha1 + beta1 < 1, 0, -np.inf))
        variance = pytensor.scan(
            lambda shock, previous, persistence: shock + persistence * previous,
            sequences=[alpha0 + alpha1 * (y[:-1] - mu) ** 2],
            outputs_info=[pt.as_tensor(initial)],
            non_sequences=[beta1],
            return_updates=False,
        )
        pm.Normal("y", mu, pt.sqrt(pt.concatenate([[initial], variance])), observed=y)
    return model


def build_local_level(scale: int = 1) -> pm.Model:
    rng = create_rng("local_level")
    y = rng.normal(5 + np.cumsum(rng.normal(0, 0.5, 100 * scale)), 0.8)
    with pm.Model(coords={"time": np.arange(y.size)}) as model:
        step_sd, initial = pm.Gamma("step_sd", 3, 5), pm.Normal.dist(5, 5)
        level = pm.GaussianRandomWalk("level", sigma=step_sd, init_dist=initial, dims="time")
        pm.Normal("y", level, pm.Gamma("sigma", 3, 3), observed=y, dims="time")
    return model


def build_volatility_100(scale: int = 1) -> pm.Model:
    returns = load_dataset("volatility_100", "inference_gym")["returns"]
    with pm.Model() as model:
        persistence = pm.Deterministic("persistence", 2 * pm.Beta("persistence_unit", 20, 1.5) - 1)
        mean = pm.Cauchy("mean_log_volatility", 0, 5)
        shock_scale = pm.HalfCauchy("shock_scale", 2)
        shocks = shock_scale * pm.Normal("shocks", shape=returns.size - 1)
        # The data determine the initial value well, so it alone is centered.
        initial = pm.Normal("initial", mean, shock_scale / pt.sqrt(1 - persistence**2)) - mean
        deviation = pytensor.scan(
            lambda shock, previous, rho: shock + rho * previous,
            sequences=[shocks],
            outputs_info=[initial],
            non_sequences=[persistence],
            return_updates=False,
        )
        path = pm.Deterministic("log_volatility", mean + pt.concatenate([[initial], deviation]))
        pm.Normal("returns", 0, pt.exp(path / 2), observed=returns)
    return model


def build_sir_ode(scale: int = 1) -> pm.Model:
    """An SIR epidemic, integrated by the midpoint rule inside a scan."""
    step_count, population = 30 * scale, 2000
    step_size = 30 / step_count

    def compute_derivative(susceptible, infected, beta, gamma):
        return -beta * susceptible * infected, (beta * susceptible - gamma) * infected

    def advance_state(susceptible, infected, beta, gamma):
        ds, di = compute_derivative(susceptible, infected, beta, gamma)
        midpoint = susceptible + ds * step_size / 2, infected + di * step_size / 2
        ds, di = compute_derivative(*midpoint, beta, gamma)
        return susceptible + ds * step_size, infected + di * step_size

    times = step_size * np.arange(step_count + 1)
    solution = odeint(lambda state, _: compute_derivative(*state, 0.6, 0.2), [0.99, 0.01], times)
    cases = create_rng("sir_ode").poisson(0.3 * population * solution[1:, 1])
    with pm.Model() as model:
        beta = pm.LogNormal("beta", np.log(0.5), 0.3)
        gamma = pm.LogNormal("gamma", np.log(0.25), 0.3)
        _, infected = pytensor.scan(
            advance_state,
            outputs_info=[pt.as_tensor(np.float64(0.99)), pt.as_tensor(np.float64(0.01))],
            non_sequences=[beta, gamma],
            n_steps=step_count,
            return_updates=False,
        )
        pm.Poisson("cases", pm.Beta("reporting", 3, 6) * population * infected, observed=cases)
    return model
