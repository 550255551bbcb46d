"""Find which input element each output element of a function depends on, by group testing."""

from collections.abc import Callable

import numpy as np

from truepost.core.types import Array

NO_INPUT = -1


def find_sole_inputs(find_changed: Callable[[Array], Array], size: int) -> Array | None:
    """The index (output,) of the one input that each output depends on, or NO_INPUT.

    `find_changed` maps a mask (size,) of inputs to perturb to a mask (output,) of the outputs
    that change. It is called twice for each bit of an index. Returns None if an output depends
    on several inputs.
    """
    indices, result = np.arange(size), np.zeros((), dtype=int)
    for bit in range(max(size - 1, 1).bit_length()):
        is_set = (indices >> bit) & 1 == 1
        ones, zeros = find_changed(is_set), find_changed(~is_set)
        if (ones & zeros).any():
            return None
        result = np.where(ones | zeros, result | (ones.astype(int) << bit), NO_INPUT)
    return np.where(result < size, result, NO_INPUT)
