"""Evaluate a vectorized function in batches that fit the CPU cache."""

from collections.abc import Callable

import numpy as np

from truepost.core.types import Array

# A temporary array of this many elements stays in the CPU cache.
_BATCH_ELEMENTS = 16_384


def map_batches(function: Callable[..., Array], row_size: int, *arrays: Array) -> Array:
    """Compute `function(*arrays)` by slices of axis 0. A row allocates `row_size` elements."""
    row_count = max(1, _BATCH_ELEMENTS // max(row_size, 1))
    batches = (slice(i, i + row_count) for i in range(0, len(arrays[0]), row_count))
    return np.concatenate([function(*(array[batch] for array in arrays)) for batch in batches])
