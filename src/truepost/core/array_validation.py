"""Validation of array arguments. Each function returns floats or raises InputError."""

import numpy as np
from numpy.typing import ArrayLike

from truepost.core.types import Array
from truepost.errors import InputError

# The asymmetry that is attributed to rounding, on the scale of a correlation.
_SYMMETRY_TOLERANCE = 1e-8


def validate_array(
    name: str, value: ArrayLike, minimum: float = -np.inf, ndim: int | None = None
) -> Array:
    """Require finite values >= `minimum`, with at most `ndim` axes."""
    try:
        array = np.asarray(value, dtype=float)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be numbers ({error}).") from error
    if ndim is not None and array.ndim > ndim:
        raise InputError(f"{name} must have at most {ndim} axes, got shape {array.shape}.")
    if not (is_valid := np.isfinite(array) & (array >= minimum)).all():
        bound = f" and at least {minimum:g}" if minimum > -np.inf else ""
        raise InputError(f"{name} must be finite{bound}, got {array[~is_valid][0]:g}.")
    return array


def validate_positive(name: str, value: ArrayLike, ndim: int = 0) -> Array:
    array = validate_array(name, value, ndim=ndim)
    if (array <= 0).any():
        raise InputError(f"{name} must be positive, got {array.min():g}.")
    return array


def broadcast_to_size(name: str, array: Array, size: int) -> Array:
    """Require a scalar or a vector of length `size`, and return the shape (size,)."""
    if array.shape not in ((), (size,)):
        raise InputError(f"{name} must be a scalar or have length {size}, got shape {array.shape}.")
    return np.broadcast_to(array, size)


def validate_vector(name: str, value: ArrayLike, size: int, minimum: float = -np.inf) -> Array:
    """Require finite values >= `minimum`, and broadcast a scalar to the shape (size,)."""
    return broadcast_to_size(name, validate_array(name, value, minimum), size)


def compute_cholesky(name: str, value: ArrayLike, size: int) -> Array:
    """The lower Cholesky factor, shaped (size, size). A scalar or vector `value` is a diagonal."""
    matrix = validate_array(name, value, ndim=2)
    matrix = np.diag(broadcast_to_size(name, matrix, size)) if matrix.ndim < 2 else matrix
    if matrix.shape != (size, size):
        raise InputError(f"{name} must be {size} by {size}, got shape {matrix.shape}.")
    sds = np.sqrt(np.abs(np.diag(matrix)))
    if (np.abs(matrix - matrix.T) > _SYMMETRY_TOLERANCE * np.outer(sds, sds)).any():
        raise InputError(f"{name} must be symmetric.")
    try:
        return np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError as error:
        raise InputError(f"{name} must be positive definite.") from error
