"""The proposal: a Student-t mixture that is fitted to weighted points."""

from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from math import comb
from typing import Self

import numpy as np
import scipy

from truepost.core.budget import get_budget
from truepost.core.types import Array

# Each component mixes three concentric Student-t shells. The first is nearly Gaussian, for
# efficiency; the others keep the importance weights bounded in the tails.
_SHELL_WEIGHTS = np.array([0.74, 0.2, 0.06])
_SHELL_DF = np.array([100.0, 8.0, 2.0])
_SHELL_SCALES = np.array([1.02, 1.15, 1.5])
# Wide components hold little mass but much of a variance, so they get a fixed mixture weight.
_WIDE_WEIGHT, _MAX_WIDE_COMPONENTS = 0.6, 80
# The total weight of the components in heavy tails.
_REMOTE_WEIGHT_RANGE = (0.03, 0.3)
# The weight that a refit spreads evenly over the components, so that none vanishes.
_WEIGHT_FLOOR = 0.03
# The whitened coordinates that are held in memory at once.
_CHUNK_SIZE = 2**16
# The nominal seconds of one component's density at one point, and of each entry of its factor.
_COMPONENT_COST, _ENTRY_COST = 6e-8, 2e-10


@dataclass
class Proposal:
    """A mixture with weights shaped (k,), means (k, d) and covariance factors (k, d, d)."""

    mixture_weights: Array
    means: Array
    cov_factors: Array

    def draw(self, n: int, rng: np.random.Generator) -> Array:
        component = rng.choice(len(self.mixture_weights), n, p=self.mixture_weights)
        shell = rng.choice(len(_SHELL_WEIGHTS), n, p=_SHELL_WEIGHTS)
        radius = _SHELL_SCALES[shell] * np.sqrt(_SHELL_DF[shell] / rng.chisquare(_SHELL_DF[shell]))
        points = rng.standard_normal((n, self.means.shape[1])) * radius[:, None]
        for index, (mean, factor) in enumerate(zip(self.means, self.cov_factors, strict=True)):
            points[component == index] = mean + points[component == index] @ factor.T
        return points

    def log_density(self, points: Array) -> Array:
        log_densities = self._compute_component_log_densities(points)
        maximum = log_densities.max(axis=0)
        return maximum + np.log(np.exp(log_densities - maximum).sum(axis=0))

    def _whiten(self, points: Array, index: int) -> Array:
        return (points - self.means[index]) @ self._inverse_factors[index].T

    def _compute_component_log_densities(self, points: Array) -> Array:
        """The log of each component's weight times its density, shaped (component, point)."""
        dimension = points.shape[1]
        work = len(self.means) * len(points) * (_COMPONENT_COST + _ENTRY_COST * dimension**2)
        get_budget().spend(work, "Importance sampling")
        power = (_SHELL_DF + dimension) / 2
        constant = (
            np.log(_SHELL_WEIGHTS)
            + scipy.special.gammaln(power)
            - scipy.special.gammaln(_SHELL_DF / 2)
            - dimension / 2 * np.log(np.pi * _SHELL_DF * _SHELL_SCALES**2)
        )
        # All components are evaluated together, on as many points as fit the cache.
        log_densities = np.empty((len(self.mixture_weights), len(points)))
        step = max(_CHUNK_SIZE // self.means.size, 1)
        for chunk in (slice(first, first + step) for first in range(0, len(points), step)):
            z = self._inverse_factors @ (points[chunk].T - self.means[..., None])
            squares = np.einsum("kij,kij->kj", z, z) / (_SHELL_DF * _SHELL_SCALES**2)[:, None, None]
            shells = constant[:, None, None] - power[:, None, None] * np.log1p(squares)
            # The heaviest-tailed shell is never far below the others, so none overflows.
            log_densities[:, chunk] = shells[-1] + np.log1p(np.exp(shells[:-1] - shells[-1]).sum(0))
        return log_densities + self._log_scales[:, None]

    @cached_property
    def _inverse_factors(self) -> Array:
        return np.linalg.inv(self.cov_factors)

    @cached_property
    def _log_scales(self) -> Array:
        return np.log(self.mixture_weights) - np.linalg.slogdet(self.cov_factors)[1]

    def refit(self, points: Array, weights: Array) -> Self:
        """One step of weighted EM, damped for a component with a small effective sample size."""
        dimension = points.shape[1]
        responsibilities = (
            scipy.special.softmax(self._compute_component_log_densities(points), axis=0) * weights
        )
        means, cov_factors = self.means.copy(), self.cov_factors.copy()
        for index, point_weights in enumerate(responsibilities):
            if not (point_weights @ point_weights) > 0:
                continue
            point_weights = point_weights / point_weights.sum()
            step_size = 1 / (1 + 3 * dimension * (point_weights @ point_weights))
            z = self._whiten(points, index)
            shift = step_size * point_weights @ z
            z -= shift
            covariance = step_size * (z.T * point_weights) @ z + (1 - step_size) * np.eye(dimension)
            means[index] += cov_factors[index] @ shift
            cov_factors[index] = cov_factors[index] @ np.linalg.cholesky(covariance)
        mixture_weights = responsibilities.sum(
            axis=1
        ) / responsibilities.sum() + _WEIGHT_FLOOR / len(responsibilities)
        return type(self)(mixture_weights / mixture_weights.sum(), means, cov_factors)

    def build_nearby_components(self, locations: Array) -> Self:
        """A mixture with one component near each of the undersampled `locations`, shaped (m, d)."""
        nearest = self._compute_component_log_densities(locations).argmax(axis=0)
        means = 0.7 * locations + 0.3 * self.means[nearest]
        return type(self)(np.full(len(means), 1 / len(means)), means, self.cov_factors[nearest])

    def mix(self, other: Self, weight: float) -> Self:
        """The mixture in which `other` has the total `weight`."""
        return type(self)(
            np.append((1 - weight) * self.mixture_weights, weight * other.mixture_weights),
            np.concatenate([self.means, other.means]),
            np.concatenate([self.cov_factors, other.cov_factors]),
        )

    def add_wide_components(self, center: Array, factor: Array, offsets: Array) -> Self:
        """Add components at `center` whose covariances cover subsets of `offsets`, (m, d)."""
        if not len(offsets):
            return self
        mixture_weights: list[float] = []
        covariances = []
        for size in range(1, len(offsets) + 1):
            if size > 1 and len(mixture_weights) + comb(len(offsets), size) > _MAX_WIDE_COMPONENTS:
                break
            for subset in map(np.array, combinations(offsets, size)):
                mixture_weights.append(1 / (size * comb(len(offsets), size)))
                covariances.append(factor @ factor.T + subset.T @ subset / 2)
        wide = type(self)(
            np.divide(mixture_weights, sum(mixture_weights)),
            np.tile(center, (len(mixture_weights), 1)),
            np.linalg.cholesky(covariances),
        )
        return self.mix(wide, _WIDE_WEIGHT)

    def add_remote_components(
        self, center: Array, factor: Array, offsets: Array, log_masses: Array
    ) -> Self:
        """Add a component at each of `center + offsets`, (m, d), elongated along its offset."""
        # The square root gives the lighter points more weight than their mass.
        weights = scipy.special.softmax(log_masses / 2)
        covariances = factor @ factor.T + offsets[:, :, None] * offsets[:, None] / 4
        remote = type(self)(weights, center + offsets, np.linalg.cholesky(covariances))
        total = np.exp(log_masses / 2).sum()
        return self.mix(remote, float(np.clip(total, *_REMOTE_WEIGHT_RANGE)))

    def draw_steps(self, points: Array, count: int, rng: np.random.Generator) -> Array:
        """Random-walk steps of log-uniform scale, shaped (count, *points.shape)."""
        cov_factors = self.cov_factors[self._compute_component_log_densities(points).argmax(axis=0)]
        lengths = np.exp(rng.uniform(-1.5, 1.2, (count, len(points), 1))) / np.sqrt(points.shape[1])
        return lengths * np.einsum(
            "pij,spj->spi", cov_factors, rng.standard_normal((count, *points.shape))
        )
