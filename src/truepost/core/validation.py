"""Validation of the arguments of public functions. Each raises InputError naming the argument."""

from numbers import Real
from typing import Any

import numpy as np

from truepost.core.types import Seed
from truepost.errors import InputError

# A generated seed fits the signed 32-bit integer that other samplers take.
_GENERATED_SEED_BOUND = 2**31


def validate_integer(name: str, value: Any, minimum: int, maximum: int | None = None) -> None:
    """Require an integer with `minimum <= value <= maximum`."""
    is_integer = isinstance(value, int | np.integer)
    if not is_integer or value < minimum or (maximum is not None and value > maximum):
        bounds = f">= {minimum:,}" if maximum is None else f"in [{minimum:,}, {maximum:,}]"
        raise InputError(f"{name} must be an integer {bounds}, got {value!r}.")


def validate_probability(name: str, value: Any) -> None:
    """Require a real number in the open interval (0, 1)."""
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise InputError(f"{name} must be in (0, 1), got {value!r}.")


def validate_work_budget(work_budget: Any) -> None:
    """Require None, or a number of nominal seconds."""
    if work_budget is not None and not (isinstance(work_budget, Real) and float(work_budget) >= 0):
        raise InputError(f"work_budget must be a number >= 0, got {work_budget!r}.")


def validate_alpha(alpha: Any) -> None:
    """Require a significance level."""
    validate_probability("alpha", alpha)


def validate_callable(name: str, value: Any, *, optional: bool = False) -> None:
    """Require a callable. If `optional`, None is accepted too."""
    if not callable(value) and not (optional and value is None):
        raise InputError(f"{name} must be callable, got {value!r}.")


def normalize_seed(seed: Seed) -> int:
    """A non-negative integer that a report can record. Any other kind of seed generates one."""
    if seed is None or isinstance(seed, np.random.Generator | np.random.SeedSequence):
        return int(np.random.default_rng(seed).integers(_GENERATED_SEED_BOUND))
    validate_integer("seed", seed, 0)
    return int(seed)
