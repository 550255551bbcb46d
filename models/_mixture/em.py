"""Locate the posterior modes of a Gaussian mixture by EM (Dempster, Laird and Rubin 1977)."""

from dataclasses import dataclass
from itertools import count
from typing import Self

import numpy as np

from truepost.core.types import Array

# These bound the cost of the search, which only initializes the transform and the proposal.
_STARTS_PER_COMPONENT, _MAX_STARTS, _MAX_SEARCH_ROWS, _MAX_ITERATIONS = 6, 36, 1500, 200
# A start has converged once an iteration changes its log likelihood by less than this.
_TOLERANCE = 0.02
# The binning error is of fourth order in the bin width, and the reference verifies it.
_BINS_PER_SD = 16
# exp is negligible beside 1 below this, and many times slower where it underflows.
_MIN_EXPONENT = -50
# A relative regularization that prevents division by 0.
_EPSILON = 1e-16


@dataclass(frozen=True)
class Prior:
    """Dirichlet(alpha) weights, and a normal-inverse-Wishart prior for each component."""

    alpha: float
    mean: Array
    count: float
    df: float
    scatter: Array


@dataclass(frozen=True)
class Fit:
    """Expected point counts, means and covariances, each shaped (..., component, ...)."""

    sizes: Array
    means: Array
    covs: Array

    def __getitem__(self, index: int | slice | Array) -> Self:
        return type(self)(self.sizes[index], self.means[index], self.covs[index])

    @classmethod
    def maximize(cls, points: Array, memberships: Array, prior: Prior) -> Self:
        """Run the M-step, for `memberships` shaped (..., component, point)."""
        sizes = memberships.sum(axis=-1)
        means = (memberships @ points + prior.count * prior.mean) / (sizes + prior.count)[..., None]
        offsets, shift = points.T - means[..., None], (prior.mean - means)[..., None]
        weighted = offsets * memberships[..., None, :]
        scatter = weighted @ offsets.mT + prior.count * shift @ shift.mT
        return cls(sizes, means, (scatter + prior.scatter) / (sizes + prior.df)[..., None, None])

    def assign_points(self, points: Array, alpha: float) -> tuple[Array, Array]:
        """Run the E-step: return the responsibilities, and the log density of each point."""
        weights = (self.sizes + alpha) / (self.sizes + alpha).sum(axis=-1, keepdims=True)
        whiteners = np.linalg.inv(np.linalg.cholesky(self.covs))
        log_terms = np.log(weights)[..., None] + compute_log_normal(points, self.means, whiteners)
        log_densities = log_sum_components(log_terms)
        return np.exp(log_terms - log_densities[..., None, :]), log_densities


def compute_log_normal(points: Array, means: Array, whiteners: Array) -> Array:
    """Return normal log densities shaped (..., point), given the inverse Cholesky factors."""
    log_det = np.log(np.diagonal(whiteners, axis1=-2, axis2=-1) / np.sqrt(2 * np.pi)).sum(axis=-1)
    # Row by row, since a product of many small matrices is slow.
    scaled = whiteners[..., None] / np.sqrt(2)
    offsets = [column - means[..., j, None] for j, column in enumerate(points.T.copy())]
    log_terms = log_det[..., None] - (scaled[..., 0, 0, :] * offsets[0]) ** 2
    if len(offsets) == 2:
        log_terms -= (scaled[..., 1, 0, :] * offsets[0] + scaled[..., 1, 1, :] * offsets[1]) ** 2
    return log_terms


def log_sum_components(log_terms: Array) -> Array:
    """Compute the log-sum-exp over components of an array shaped (..., component, point)."""
    maximum = log_terms.max(axis=-2)
    terms = np.exp((log_terms - maximum[..., None, :]).clip(_MIN_EXPONENT))
    return maximum + np.log(terms.sum(axis=-2))


def search_modes(points: Array, components: int, prior: Prior | None) -> tuple[Fit, Array]:
    """Run EM from many starts, and return the fits with their log likelihoods.

    With no prior, each variance is shrunk slightly towards their geometric mean. That keeps a
    component from collapsing onto a point, at any scale of the clusters.
    """
    rng = np.random.default_rng(0)
    total = len(points)
    if total > _MAX_SEARCH_ROWS:
        points = rng.choice(points, _MAX_SEARCH_ROWS, replace=False)
    counts = np.full(len(points), total / len(points))
    start_count = min(_STARTS_PER_COMPONENT * components, _MAX_STARTS)
    starts = [_initialize_clusters(points, components, rng) for _ in range(start_count)]
    return run_em(points, counts, np.array(starts) * counts, prior)


def run_em(
    points: Array, counts: Array, memberships: Array, prior: Prior | None, *, is_fixed: bool = False
) -> tuple[Fit, Array]:
    """Run EM from `memberships` shaped (start, component, point), updated unless `is_fixed`."""
    variance = np.var(points, axis=0)
    pooled = np.tile(variance / memberships.shape[1] ** 2, (len(memberships), 1))
    memberships, log_likelihoods = memberships.copy(), np.full(len(memberships), -np.inf)

    def run_m_step(starts: Array) -> Fit:
        scatter = (pooled[starts] + _EPSILON * variance)[:, None, :, None] * np.eye(len(variance))
        shrinkage = Prior(1, points.mean(axis=0), _EPSILON, 1, scatter)
        return Fit.maximize(points, memberships[starts], prior or shrinkage)

    active = np.arange(len(memberships))
    for _ in range(_MAX_ITERATIONS):
        fit = run_m_step(active)
        log_vars = np.log(np.diagonal(fit.covs, axis1=-2, axis2=-1))
        pooled[active] = np.exp((fit.sizes[..., None] * log_vars).sum(axis=1) / counts.sum())
        assigned, log_densities = fit.assign_points(points, prior.alpha if prior else 1)
        changes = np.abs(log_densities @ counts - log_likelihoods[active])
        log_likelihoods[active] = log_densities @ counts
        if not is_fixed:
            memberships[active] = assigned * counts
        if not len(active := active[changes > _TOLERANCE]):
            break
    return run_m_step(np.arange(len(memberships))), log_likelihoods


def fit_pilot(
    points: Array, labels: Array | None, components: int | None, max_components: int
) -> Fit:
    """Return the best fit. If `components` is None, it increases from 2 until BIC worsens."""
    if labels is not None:
        memberships = labels == np.arange(components or 0)[:, None]
        fits, _ = run_em(points, np.ones(len(points)), memberships[None] * 1.0, None, is_fixed=True)
        return fits[0]
    axes = points.shape[1]
    penalty = (axes + 1) * (axes + 2) / 4 * np.log(min(len(points), _MAX_SEARCH_ROWS))
    best_criterion = -np.inf
    for candidate in count(components or 2):
        fits, log_likelihoods = search_modes(points, candidate, None)
        # The search uses a subsample, so BIC is computed for that sample size.
        fraction = min(1, _MAX_SEARCH_ROWS / len(points))
        criterion = log_likelihoods.max() * fraction - candidate * penalty
        if criterion <= best_criterion:
            break
        best_criterion, best_fit = criterion, fits[int(log_likelihoods.argmax())]
        if components or candidate >= max_components:
            break
    return best_fit


def bin_points(points: Array, min_sd: float) -> tuple[Array, Array]:
    """Return fewer points, with weights, that have nearly the same likelihood.

    Ties are merged. In one dimension, each narrow bin then becomes the two points that keep its
    first three moments. That is exact where one component dominates, and of fourth order in
    the bin's width where two meet.
    """
    if points.shape[1] > 1:
        distinct, counts = np.unique(points, axis=0, return_counts=True)
        return distinct, counts.astype(float)
    x, counts = np.unique(points, return_counts=True)
    _, bins = np.unique(np.floor((x - x[0]) * _BINS_PER_SD / min_sd), return_inverse=True)
    if 4 * bins.max() + 4 > len(x):
        return x[:, None], counts.astype(float)
    sizes, x = np.bincount(bins, counts), x - (origin := x[0])
    means = np.bincount(bins, counts * x) / sizes
    second, third = (np.bincount(bins, counts * (x - means[bins]) ** k) / sizes for k in (2, 3))
    second = np.maximum(second, (1e-9 * min_sd) ** 2)
    skew = third / (2 * second)
    half_width = np.sqrt(second + skew**2)
    nodes = origin + np.r_[means + skew - half_width, means + skew + half_width]
    weights = np.r_[sizes * (1 + skew / half_width), sizes * (1 - skew / half_width)] / 2
    return nodes[:, None], weights


def _initialize_clusters(points: Array, components: int, rng: np.random.Generator) -> Array:
    """Assign each point to its nearest center, with centers chosen by greedy k-means++."""
    # The extreme constants keep the scales and the seeding probabilities positive.
    # Random axis scales let some starts separate elongated clusters.
    scales = (points.std(axis=0) + 1e-150) * np.exp(rng.normal(size=points.shape[1]))
    distances: list[Array] = []
    nearest = np.full(len(points), 1e300)
    for _ in range(components):
        candidates = points[rng.choice(len(points), components, p=nearest / nearest.sum())]
        squares = (((points - candidates[:, None]) / scales) ** 2).sum(axis=2)
        potentials = np.minimum(nearest, squares).sum(axis=1)
        distances.append(squares[potentials.argmin() if distances else 0])
        nearest = np.minimum(nearest, distances[-1] + 1e-300)
    return np.argmin(distances, axis=0) == np.arange(components)[:, None]
