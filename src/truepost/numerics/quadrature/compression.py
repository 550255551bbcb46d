"""Compression of a quadrature rule to few nodes that give the same mixture distribution."""

from collections.abc import Callable, Iterable
from contextlib import suppress

import numpy as np
import scipy

from truepost.core.types import Array
from truepost.distributions.base import Standard
from truepost.distributions.mixture import FiniteMixture
from truepost.numerics.subsampled_mixture import ConditionalDistribution, Nodes, calibrate_weights

# The normal scores at which CDFs are compared, and their tolerance at the median.
_PROBE_SCORES = np.array([-3.6, -2.4, -1.4, -0.5, 0.4, 1.3, 2.3, 3.5])
_CDF_TOLERANCE = 1e-4
_CHUNK_SIZE = 2**21
_MIN_NODES_TO_COMPRESS = 80
# The sizes of the subsamples of nodes that are tried in turn.
_SUBSAMPLE_SIZES = (600, 3_000, 15_000)
# The total weight of the nodes that pruning drops.
_MAX_PRUNED_MASS = 1e-8
# This many nodes, spaced evenly by weight, are enough to locate the probes.
_COARSE_NODE_COUNT = 32
# With more elements, only the most variable ones and some evenly spaced ones are probed.
_MAX_PROBED_ELEMENTS, _VARIABLE_ELEMENT_COUNT, _SPACED_ELEMENT_COUNT = 12, 6, 4
# A mixture with fewer components, summed over its elements, is fast without compression.
_MIN_COMPONENTS_TO_COMPRESS = 2_000
# A larger subsample, as a fraction of the nodes, saves too little to try.
_MAX_SUBSAMPLE_FRACTION = 0.6
# The fraction of the CDF tolerance that compression may use.
_COMPRESSION_ERROR_FRACTION = 0.3
# The degree of the matched moments by dimension, which gives 17 to 56 constraints.
_DEGREES, _DEFAULT_DEGREE = {1: 16, 2: 8, 3: 5}, 3


def build_mixture(
    conditional: ConditionalDistribution, rules: Iterable[Nodes], get_qmc_nodes: Callable[[], Nodes]
) -> tuple[FiniteMixture, bool]:
    """The mixture over the first rule that agrees with the next, and whether any did.

    A conditional distribution that is narrow relative to the node spacing makes the CDF a step
    function. Then no two rules agree, and quasi-Monte Carlo points are used instead.
    """
    rules = (prune_nodes(*rule) for rule in rules)
    nodes = next(rules)
    probe = _CdfProbe(conditional, nodes)
    features = probe.compute_features(nodes[0])
    for finer in rules:
        finer_features = probe.compute_features(finer[0])
        if probe.is_close(features @ nodes[1], finer_features @ finer[1]):
            return probe.compress_nodes(nodes, features), True
        nodes, features = finer, finer_features
    points, weights = get_qmc_nodes()
    # Any prefix of a Sobol sequence whose length is a power of two is balanced.
    count = max(2**12, 2 ** int(np.log2(2 * _CHUNK_SIZE / probe.size)))
    weights = weights[:count] / weights[:count].sum()
    tolerance = 2 * np.sqrt(weights @ weights)
    return FiniteMixture(conditional(points[:count]), weights, tolerance), False


def prune_nodes(points: Array, weights: Array) -> Nodes:
    """Drop the nodes of lowest weight, whose total mass is negligible."""
    order = np.argsort(weights)
    kept = order[np.cumsum(weights[order]) > _MAX_PRUNED_MASS]
    return points[kept], weights[kept] / weights[kept].sum()


class _CdfProbe:
    """The conditional CDFs of representative elements, at points across their range."""

    def __init__(self, conditional: ConditionalDistribution, nodes: Nodes) -> None:
        self.conditional = conditional
        points, weights = nodes
        count = _COARSE_NODE_COUNT
        indices = np.searchsorted(np.cumsum(weights), (np.arange(count) + 0.5) / count)
        coarse = FiniteMixture(conditional(points[indices]), np.full(count, 1 / count))
        self.size = coarse.size
        self.elements = np.arange(coarse.size)
        self.is_scipy_family = isinstance(coarse.components, Standard)
        if self.is_scipy_family and coarse.size > _MAX_PROBED_ELEMENTS:
            self.elements = _select_representative_elements(coarse)
            coarse = coarse.select_elements(self.elements)
        probabilities = np.outer(scipy.special.ndtr(_PROBE_SCORES), np.ones(coarse.size))
        quantiles = np.sort(coarse.evaluate_components(probabilities, "quantile"), axis=1)
        ranks = ((count - 0.1) * scipy.special.ndtr(_PROBE_SCORES / 2)).astype(int)
        self.x = quantiles[np.arange(len(_PROBE_SCORES)), ranks]

    def compute_features(self, points: Array) -> Array:
        """The conditional CDF at each probe point, shaped (probe, node)."""
        parts = []
        for chunk in np.array_split(points, len(points) * self.size // _CHUNK_SIZE + 1):
            mixture = FiniteMixture(self.conditional(chunk), np.ones(len(chunk)))
            if len(self.elements) < self.size:
                mixture = mixture.select_elements(self.elements)
            parts.append(mixture.evaluate_components(self.x).swapaxes(1, 2).reshape(-1, len(chunk)))
        return np.concatenate(parts, axis=1)

    @staticmethod
    def is_close(cdf: Array, other: Array, fraction: float = 1.0) -> bool:
        tolerance = fraction * _CDF_TOLERANCE * _compute_error_scale(cdf)
        return bool((np.abs(cdf - other) < tolerance).all())

    def compress_nodes(self, nodes: Nodes, features: Array) -> FiniteMixture:
        """A mixture over few nodes if it matches the held-out probes, or else over all."""
        points, weights = nodes
        full_cdf = features @ weights
        is_large = len(points) * self.size > _MIN_COMPONENTS_TO_COMPRESS
        if self.is_scipy_family and is_large and len(points) > _MIN_NODES_TO_COMPRESS:
            rng = np.random.default_rng(0)
            for size in _SUBSAMPLE_SIZES:
                if size > _SUBSAMPLE_SIZES[0] and size >= _MAX_SUBSAMPLE_FRACTION * len(points):
                    break
                chosen, fitted = _match_moments(points, weights, features, size, rng)
                compressed_cdf = features[:, chosen] @ fitted
                if self.is_close(full_cdf, compressed_cdf, _COMPRESSION_ERROR_FRACTION):
                    return FiniteMixture(self.conditional(points[chosen]), fitted)
        return FiniteMixture(self.conditional(points), weights)


def _compute_error_scale(cdf: Array) -> Array:
    return 2 * np.sqrt(np.abs(cdf * (1 - cdf))) + 1e-3


def _select_representative_elements(coarse: FiniteMixture) -> Array:
    """The elements whose conditionals vary most across nodes, by column-pivoted QR."""
    quartiles = coarse.evaluate_components(np.outer([0.25, 0.75], np.ones(coarse.size)), "quantile")
    widths = np.median(quartiles[1] - quartiles[0], axis=0)
    changes = np.nan_to_num((quartiles - np.median(quartiles, axis=1, keepdims=True)) / widths)
    changes = changes.clip(-1e6, 1e6).reshape(-1, coarse.size)
    varied = scipy.linalg.qr(changes, mode="r", pivoting=True)[1][:_VARIABLE_ELEMENT_COUNT]
    return np.union1d(varied, np.linspace(0, coarse.size - 1, _SPACED_ELEMENT_COUNT).astype(int))


def _match_moments(
    points: Array, weights: Array, features: Array, size: int, rng: np.random.Generator
) -> Nodes:
    """Reweight a systematic subsample of nodes to match polynomial moments and most features."""
    dimension = points.shape[1]
    center = weights @ points
    z = np.tanh((points - center) / (5 * (weights @ np.abs(points - center)) + 1e-300))
    is_smallest = size == _SUBSAMPLE_SIZES[0]
    degree = _DEGREES.get(dimension, _DEFAULT_DEGREE) + (0 if is_smallest else 2)
    powers = np.indices((degree + 1,) * dimension).reshape(dimension, -1)
    powers = powers[:, powers.sum(axis=0) <= degree]
    polynomials = np.ones((powers.shape[1], len(points)))
    for column, power in zip(z.T, powers, strict=True):
        polynomials *= np.polynomial.chebyshev.chebvander(column, degree).T[power]
    fitted = features[::2] if is_smallest else np.delete(features, np.s_[::5], axis=0)
    error_scales = _compute_error_scale(fitted @ weights)[:, None]
    rows = np.concatenate([polynomials, 10 * fitted / error_scales])
    inclusion_probabilities = np.minimum(size * weights**0.5 / (weights**0.5).sum(), 1)
    counts = np.floor(np.cumsum(inclusion_probabilities) + rng.random())
    chosen = np.flatnonzero(np.diff(counts, prepend=0))
    new_weights = weights[chosen] / inclusion_probabilities[chosen]
    kept, sums = rows[:, chosen], rows @ weights
    if is_smallest:
        # Non-negative least squares keeps at most one node for each constraint.
        with suppress(RuntimeError):
            new_weights = scipy.optimize.nnls(kept, sums, maxiter=10 * size)[0]
    else:
        new_weights = calibrate_weights(kept, new_weights, sums)
    return chosen[new_weights > 0], new_weights[new_weights > 0] / new_weights.sum()
