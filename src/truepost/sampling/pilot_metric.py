"""Estimate a dense mass matrix from the draws and gradients of two short pilot chains.

The estimate minimizes the Fisher divergence between the transformed posterior and a standard
normal. It is the geometric mean of the draws' covariance and the inverse of the gradients'
covariance, which is exact for a Gaussian once there are more draws than coordinates. Unlike the
curvature at a mode, it describes the typical set, and so suits many hierarchical models too.
"""

import numpy as np

from truepost.core.types import Array
from truepost.sampling.preconditioner import compute_stiffness

# Both covariances are shrunk toward the identity by this many draws for each coordinate.
_PRIOR_DRAWS_PER_COORDINATE = 0.1
# A basis from one chain must reduce the other's mean stiffness by more than noise does.
_MIN_GAIN = 1.02
# It must leave no coordinate stiffer than this. The scale of a funnel stays at 2 or more, and there
# the longer steps of a dense basis cause divergences.
_MAX_STIFFNESS = 1.6


@np.errstate(all="ignore")
def estimate_basis(points: Array, gradients: Array) -> Array | None:
    """A basis (size, size) from arrays (2, draw, size), or None if a diagonal one is as good."""
    # Each chain has its own mean, since they may be in different modes.
    offsets, gradients = (x - x.mean(axis=1, keepdims=True) for x in (points, gradients))
    scales = np.sqrt(offsets.std(axis=1) / gradients.std(axis=1))
    if not np.all(np.isfinite(scales) & (scales > 0)):
        return None
    scale = np.sqrt(scales[0] * scales[1])
    offsets, gradients = offsets / scale, gradients * scale
    gains, maxima = zip(
        *(_validate_basis(offsets[i], gradients[i]) for i in ([0, 1], [1, 0])), strict=True
    )
    if not (min(gains) > _MIN_GAIN and np.mean(maxima) < _MAX_STIFFNESS):
        return None
    return scale[:, None] * _fit_basis(np.concatenate(offsets), np.concatenate(gradients))


def _validate_basis(offsets: Array, gradients: Array) -> tuple[float, float]:
    """The gain of the first chain's basis on the second chain, and the largest stiffness left."""
    basis = _fit_basis(offsets[0], gradients[0])
    dense = compute_stiffness(np.linalg.solve(basis, offsets[1].T).T, gradients[1] @ basis)
    return compute_stiffness(offsets[1], gradients[1]).mean() / dense.mean(), dense.max()


def _fit_basis(offsets: Array, gradients: Array) -> Array:
    """The symmetric root of the estimate, whose axes stay closest to the original coordinates."""
    size = offsets.shape[1]
    prior = _PRIOR_DRAWS_PER_COORDINATE * size * np.eye(size)
    covariance, precision = (x.T @ x + prior for x in (offsets, gradients))
    root, inverse_root = _raise_matrix(precision, 0.5), _raise_matrix(precision, -0.5)
    mean = inverse_root @ _raise_matrix(root @ covariance @ root, 0.5) @ inverse_root
    return _raise_matrix(mean, 0.5)


def _raise_matrix(matrix: Array, exponent: float) -> Array:
    """A power of a positive definite matrix, whose eigenvalues rounding may have made negative."""
    values, vectors = np.linalg.eigh(matrix)
    return vectors * np.maximum(values, np.finfo(float).eps * values[-1]) ** exponent @ vectors.T
