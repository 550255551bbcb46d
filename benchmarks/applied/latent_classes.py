"""Mixtures, hidden Markov models and models with discrete latent variables."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.distributions.transforms import ordered

from .datasets import create_rng, load_dataset


def build_low_dim_gauss_mix(scale: int = 1) -> pm.Model:
    data = load_dataset("low_dim_gauss_mix")
    with pm.Model() as model:
        mu = pm.Normal("mu", 0, 2, shape=2, transform=ordered, initval=[-1, 1])
        sigma, theta = pm.HalfNormal("sigma", 2, shape=2), pm.Beta("theta", 5, 5)
        pm.NormalMixture(
            "y", w=pt.stack([theta, 1 - theta]), mu=mu, sigma=sigma, observed=data["y"]
        )
    return model


def build_poisson_mixture(scale: int = 1) -> pm.Model:
    rng = create_rng("poisson_mixture")
    visits = rng.poisson(rng.choice([2, 11, 30], 200 * scale, p=[0.5, 0.3, 0.2]))
    with pm.Model(coords={"segment": ["light", "medium", "heavy"]}) as model:
        weights = pm.Dirichlet("weights", np.full(3, 4.0), dims="segment")
        log_rate = pm.Normal("log_rate", [1, 2, 3], 1, transform=ordered, dims="segment")
        pm.Mixture("visits", weights, pm.Poisson.dist(pm.math.exp(log_rate)), observed=visits)
    return model


def build_hmm_example(scale: int = 1) -> pm.Model:
    """A two-state hidden Markov model, marginalized by the forward algorithm."""
    y = load_dataset("hmm_example")["y"]
    with pm.Model() as model:
        rows = [pm.Dirichlet(name, np.ones(2)) for name in ("theta1", "theta2")]
        # The posterior has no mass near the published constraint mu > 0, which is omitted.
        mu = pm.Normal("mu", [3, 10], 1, transform=ordered)
        emission = pm.logp(pm.Normal.dist(mu, 1), y[:, None])
        forward = pytensor.scan(
            lambda current, previous, transition: (
                current + pt.logsumexp(previous[:, None] + transition, axis=0)
            ),
            sequences=[emission[1:]],
            outputs_info=[emission[0] + np.log(0.5)],
            non_sequences=[pt.log(pt.stack(rows))],
            return_updates=False,
        )
        pm.Potential("likelihood", pt.logsumexp(forward[-1]))
    return model


def build_hmm_discrete(scale: int = 1) -> pm.Model:
    """A two-state hidden Markov model whose states are free variables."""
    rng = create_rng("hmm_discrete")
    true_state = np.cumsum(rng.random(40 * scale) < 0.2) % 2
    y = rng.normal(2.5 * true_state, 0.8)
    with pm.Model() as model:
        stay = pm.Beta("stay", 4, 2)
        state = pm.Bernoulli("state", 0.5, shape=y.size)
        pm.Potential("transitions", pt.log(pt.where(pt.eq(state[1:], state[:-1]), stay, 1 - stay)))
        mu = pm.Normal("mu", [0, 3], 0.7)
        pm.Normal("y", mu[state], pm.LogNormal("sigma", 0, 0.4), observed=y)
    return model


def build_change_point(scale: int = 1) -> pm.Model:
    year = np.arange(1900, 1900 + 100 * scale)
    counts = create_rng("change_point").poisson(np.where(year < 1900 + 40 * scale, 3.1, 0.9))
    with pm.Model(coords={"year": year}) as model:
        switchpoint = pm.DiscreteUniform("switchpoint", year[0], year[-1])
        early, late = pm.Exponential("early_rate", 0.5), pm.Exponential("late_rate", 0.5)
        rate = pm.math.switch(year < switchpoint, early, late)
        pm.Poisson("accidents", rate, observed=counts, dims="year")
    return model
