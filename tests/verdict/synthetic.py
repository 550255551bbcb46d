"""Chains whose distribution and autocorrelation are known."""

import numpy as np
from scipy import signal, stats

GAMMA = stats.gamma(3.5, scale=0.4)
NORMAL = stats.norm(3, 2)


def autoregressive(seed, rho=0.4, chains=4, draws=1000, shape=()):
    """Stationary standard normal chains."""
    innovations = np.random.default_rng(seed).standard_normal((chains, draws, *shape))
    innovations[:, 1:] *= np.sqrt(1 - rho**2)
    return signal.lfilter([1], [1, -rho], innovations, axis=1)


def through(distribution, normal):
    """Normal chains transformed to another distribution."""
    return distribution.ppf(stats.norm.cdf(normal))


def simulate_lazy_chains(seed, distribution, move_probability, chains=4, draws=1000, shape=()):
    """Chains that redraw with probability `move_probability`, and otherwise keep their value."""
    rng = np.random.default_rng(seed)
    size = (chains, draws, *shape)
    steps = np.arange(draws).reshape(-1, *[1] * len(shape))
    latest = np.maximum.accumulate(steps * (rng.random(size) < move_probability), axis=1)
    return np.take_along_axis(distribution.rvs(size=size, random_state=rng), latest, axis=1)
