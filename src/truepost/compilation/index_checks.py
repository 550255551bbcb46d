"""Bounds checks for index arrays, which Numba's gathers and scatters lack."""

from collections.abc import Sequence

import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.subtensor import (
    AdvancedIncSubtensor,
    AdvancedSubtensor,
    unflatten_index_variables,
)

_check_index = CheckAndRaise(IndexError, "An index is out of bounds for the indexed array.")


def insert_index_checks(outputs: Sequence[Variable]) -> None:
    """Make each integer index array in the graph of `outputs` check its bounds, in place."""
    for node in list(toposort(outputs)):
        if not isinstance(node.op, AdvancedSubtensor | AdvancedIncSubtensor):
            continue
        start, axis = 1 + isinstance(node.op, AdvancedIncSubtensor), 0
        checked: dict[Variable, Variable] = {}
        for index in unflatten_index_variables(node.inputs[start:], node.op.idx_list):
            is_slice = isinstance(index, slice)
            if not is_slice and index.dtype != "bool":
                length = node.inputs[0].shape[axis]
                is_valid = pt.all((index >= -length) & (index < length))
                checked[index] = _check_index(checked.get(index, index), is_valid)
            axis += index.ndim if not is_slice and index.dtype == "bool" else 1
        node.inputs[start:] = [checked.get(x, x) for x in node.inputs[start:]]
