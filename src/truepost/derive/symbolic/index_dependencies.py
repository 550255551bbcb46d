"""The latent elements that each element of an array depends on, if its indices are latent."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pytensor.tensor.subtensor import unflatten_index_variables

from truepost.core.types import Array
from truepost.derive.symbolic import linear_combination as linear
from truepost.derive.symbolic.basis_functions import BasisTable
from truepost.derive.symbolic.linear_combination import LinearCombination


def find_indexing_dependencies(basis: BasisTable, op: Any, inputs: Sequence[Any]) -> Array | None:
    """The set id of each element of `inputs[0][*inputs[1:]]`. None for a mask or a latent slice.

    An element depends on its own indices, and on every element that they could select.
    """
    x, *operands = inputs
    index = list(unflatten_index_variables(operands, op.idx_list))
    latent = {axis: i for axis, i in enumerate(index) if isinstance(i, LinearCombination)}
    has_mask = any(isinstance(i, np.ndarray) and i.dtype == bool for i in operands)
    if has_mask or len(latent) < sum(isinstance(i, LinearCombination) for i in operands):
        return None
    for axis, i in enumerate(index):
        if not isinstance(i, slice):
            index[axis] = np.zeros(i.shape, int) if axis in latent else np.asarray(i, int)
    sets = _find_set_ids(basis, x)
    for axis in latent:
        sets = np.expand_dims(basis.unite_sets(np.moveaxis(sets, axis, -1)), axis)
    parts = [sets[*index]]
    for axis, i in latent.items():
        # Selecting from the flat set ids of the index arranges them like the output.
        source = _find_set_ids(basis, i).reshape(-1, *[1] * (sets.ndim - axis - 1))
        source = np.broadcast_to(source, (*sets.shape[:axis], i.size, *sets.shape[axis + 1 :]))
        parts.append(source[*index[:axis], np.arange(i.size).reshape(i.shape), *index[axis + 1 :]])
    return basis.unite_sets(np.stack(parts, axis=-1))


def _find_set_ids(basis: BasisTable, x: LinearCombination | Array) -> Array:
    set_ids = linear.find_dependencies(basis, x) if isinstance(x, LinearCombination) else 0
    return np.broadcast_to(set_ids, x.shape)
