"""Draws of a proposal with their importance ratios, and the diagnostics of those ratios."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import scipy

from truepost.core.arviz_access import get_array_stats
from truepost.core.types import Array
from truepost.distributions.base import ArrayFunction
from truepost.errors import NoExactPosterior
from truepost.numerics.importance.proposal import Proposal
from truepost.numerics.target import replace_nan_with_neg_inf

# Tempering keeps the effective sample size of a refit above this fraction of its points.
_TEMPERED_ESS_FRACTION = 0.1


@dataclass
class WeightedSample:
    """Points shaped (n, d), with their log target densities and log importance ratios, (n,)."""

    points: Array
    log_densities: Array
    log_ratios: Array

    def __add__(self, other: Self) -> Self:
        return type(self)(
            np.concatenate([self.points, other.points]),
            np.concatenate([self.log_densities, other.log_densities]),
            np.concatenate([self.log_ratios, other.log_ratios]),
        )

    def compute_weights(self, power: float = 1.0) -> Array:
        return scipy.special.softmax(power * self.log_ratios)

    def compute_ess(self, power: float = 1.0) -> float:
        return float(1 / np.square(self.compute_weights(power)).sum())

    @property
    def efficiency(self) -> float:
        return self.compute_ess() / len(self.points)

    @cached_property
    def tempering_power(self) -> float:
        """The largest power of the ratios at which the ESS fraction reaches its target."""
        target_ess = _TEMPERED_ESS_FRACTION * np.isfinite(self.log_ratios).sum()
        powers = np.geomspace(1, 1e-12, 100)
        return float(
            next((power for power in powers if self.compute_ess(power) > target_ess), powers[-1])
        )

    @cached_property
    def pareto_k(self) -> float:
        return estimate_pareto_k(self.compute_weights())

    def compute_min_ess(self) -> float:
        """The minimum effective sample size over each coordinate's location and scale."""
        weights = self.compute_weights()
        z = self.points - weights @ self.points
        z = np.arcsinh(z / (weights @ np.abs(z)))
        squares = np.hstack([z - weights @ z, np.abs(z) - weights @ np.abs(z)]) ** 2
        return float(min(self.compute_ess(), (weights @ squares / (weights**2 @ squares)).min()))


def draw_weighted(
    log_density: ArrayFunction, proposal: Proposal, n: int, rng: np.random.Generator
) -> WeightedSample:
    points = proposal.draw(n, rng)
    log_densities = replace_nan_with_neg_inf(log_density(points))
    log_ratios = replace_nan_with_neg_inf(log_densities - proposal.log_density(points))
    if log_ratios.max() == -np.inf:
        raise NoExactPosterior("Importance sampling found no point with a finite density.")
    return WeightedSample(points, log_densities, log_ratios)


def estimate_pareto_k(weights: Array) -> float:
    """The PSIS diagnostic of Vehtari et al. (2024); inf if `weights` (n,) are degenerate."""
    pareto_k = float(get_array_stats().pareto_khat(weights[None], r_eff=1, tail="right"))
    return np.inf if np.isnan(pareto_k) else pareto_k


def resample_systematically(weights: Array, n: int, rng: np.random.Generator) -> Array:
    """`n` indices in random order. Index i occurs n × `weights[i]` times, rounded up or down.

    Systematic resampling (Kitagawa 1996) thus repeats a point as seldom as its weight allows.
    """
    positions = (rng.random() + np.arange(n)) / max(n, 1)
    return rng.permutation(np.searchsorted(np.cumsum(weights)[:-1], positions, side="right"))
