"""Validate a model's hyperparameters, and fill in the data-dependent ones."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from truepost.core.array_validation import broadcast_to_size
from truepost.core.types import Array
from truepost.errors import InputError
from truepost.textbook.base import HyperparameterError, Textbook

# A scalar that is broadcast, or nested tuples with a value for each element.
type Numbers = float | tuple[Any, ...]

# Indexed by the maximum number of axes.
_SHAPE_NAMES = ("a scalar", "a scalar or a list of numbers", "a scalar, a list or a matrix")
# A smaller eigenvalue of a correlation matrix cannot be told from rounding error.
_MIN_EIGENVALUE = 1e-13


def require_finite(model: Textbook, *names: str, ndim: int = 0) -> None:
    """Require finite numbers with at most `ndim` axes, and store them as floats or tuples.

    Call the validators in `__post_init__`. None is valid where it is the default.
    """
    _require(model, names, ndim, np.isfinite, "finite")


def positive(model: Textbook, *names: str, ndim: int = 0) -> None:
    _require(model, names, ndim, lambda x: x > 0, "positive and finite")


def require_non_negative(model: Textbook, *names: str, ndim: int = 0) -> None:
    _require(model, names, ndim, lambda x: x >= 0, "non-negative and finite")


def require_integer(model: Textbook, name: str, minimum: int, maximum: int) -> None:
    def is_valid(x: Array) -> Array:
        return (x == np.floor(x)) & (x >= minimum) & (x <= maximum)

    _require(model, (name,), 0, is_valid, f"an integer from {minimum} to {maximum}")
    if getattr(model, name) is not None:
        object.__setattr__(model, name, int(getattr(model, name)))


def require_exclusive(model: Textbook, first: str, second: str) -> None:
    if getattr(model, first) is not None and getattr(model, second) is not None:
        raise InputError(f"{first} and {second} are mutually exclusive. Set only one.")


def get_vector(model: Textbook, name: str, size: int) -> Array:
    """Return a hyperparameter shaped (size,). A scalar is broadcast."""
    return broadcast_to_size(name, np.asarray(getattr(model, name), dtype=float), size).copy()


def get_covariance(model: Textbook, name: str, size: int) -> Array:
    """Return a hyperparameter shaped (size, size). A scalar or a list is the diagonal."""
    value = np.asarray(getattr(model, name), dtype=float)
    value = np.diag(get_vector(model, name, size)) if value.ndim < 2 else value
    if value.shape != (size, size):
        raise InputError(f"{name} must have shape {(size, size)}, got {value.shape}.")
    if not is_covariance(value):
        raise InputError(f"{name} must be symmetric and positive definite.")
    return (value + value.T) / 2


def is_covariance(matrix: Array) -> bool:
    """Whether a matrix is symmetric and positive definite, by more than rounding."""
    if not (np.isfinite(matrix).all() and (np.diag(matrix) > 0).all()):
        return False
    sds = np.sqrt(np.diag(matrix))
    correlation = matrix / np.outer(sds, sds)
    is_symmetric = np.allclose(correlation, correlation.T)
    return is_symmetric and np.linalg.eigvalsh(correlation)[0] > _MIN_EIGENVALUE


def list_unset(model: Textbook) -> list[str]:
    """Return the names of the hyperparameters that are None."""
    return [name for name, value in model.hyperparameters.items() if value is None]


def fill[Model: Textbook](model: Model, **estimates: Any) -> Model:
    """Replace each None by its estimate. An estimate that the data cannot provide is nan."""
    changes = {name: value for name, value in estimates.items() if getattr(model, name) is None}
    if undetermined := [name for name, value in changes.items() if not np.isfinite(value).all()]:
        raise HyperparameterError(
            f"The data are too few, or vary too little, to estimate the prior of {model.name}. "
            f"Set {', '.join(undetermined)}."
        )
    return replace(model, **changes) if changes else model


def _require(
    model: Textbook, names: Iterable[str], ndim: int, is_valid: Callable, expected: str
) -> None:
    for name in names:
        argument = getattr(model, name)
        if argument is None and getattr(type(model), name, 0) is None:
            continue
        try:
            value = np.asarray(argument, dtype=float)
        except TypeError, ValueError:
            value = np.empty(0)
        if argument is None or isinstance(argument, bool) or not value.size or value.ndim > ndim:
            raise InputError(f"{name} must be {_SHAPE_NAMES[ndim]}, got {argument!r}.")
        if not (np.isfinite(value) & is_valid(value)).all():
            raise InputError(f"{name} must be {expected}, got {argument!r}.")
        object.__setattr__(model, name, _to_builtin(value))


def _to_builtin(value: Array) -> Numbers:
    return tuple(map(_to_builtin, value)) if value.ndim else float(value)
