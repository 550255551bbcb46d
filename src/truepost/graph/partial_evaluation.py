"""Partial evaluation: compute the part of a graph that does not depend on its inputs.

The results become data arguments of the remaining graph, so that one compiled function serves
every data set and every value of the hyperparameters.
"""

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import toposort
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.type import DenseTensorType

from truepost.core.types import Array
from truepost.graph.evaluation import Givens, evaluate_node, get_value
from truepost.graph.hashing import GraphHasher

# PyTensor's stabilizing rewrites match these constants, as in log(1 + x) or x ** 2.
_SPECIAL_CONSTANTS = frozenset({0, 0.5, -0.5, 1, -1, 2, -2, np.inf, -np.inf})
# Integer arrays this short may be shapes or axes, which must be known at compile time.
_MAX_SHAPE_LENGTH = 8


@dataclass(frozen=True)
class BoundGraph:
    """A `GraphTemplate` with a value for each variable that does not depend on `inputs`.

    Attributes:
        data: The values that become arguments of the compiled function.
        literals: The values that become constants in it.
        digest: Covers all but `data` and `opaque_objects`, for which see `GraphHasher`.
    """

    inputs: Sequence[Variable]
    outputs: Sequence[Variable]
    data: Mapping[Variable, Array]
    literals: Givens
    digest: str
    opaque_objects: Sequence[object]

    def clone_graph(self) -> tuple[list[Variable], list[Variable]]:
        """The inputs and outputs of a copy that takes `inputs` followed by `data`."""
        arguments = {variable: variable.type() for variable in (*self.inputs, *self.data)}
        # Compiled code may hold the address of a large literal, which the user could then edit.
        constants = {
            x: x.type.make_constant(copy.deepcopy(value)) for x, value in self.literals.items()
        }
        return list(arguments.values()), clone_replace(list(self.outputs), arguments | constants)


class GraphTemplate:
    """A graph split at the boundary where it starts to depend on `inputs`."""

    def __init__(
        self,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        hasher_type: type[GraphHasher] = GraphHasher,
    ) -> None:
        self.inputs, self.outputs, self._hasher_type = inputs, outputs, hasher_type
        self._constants: dict[Variable, Any] = {}
        self._data_nodes: list[Apply] = []
        input_dependent, data_dependent = set(inputs), set[Variable]()
        clients: dict[Variable, list[Apply]] = defaultdict(list)

        def is_data(x: Variable) -> bool:
            return x in data_dependent or isinstance(x, SharedVariable)

        for node in toposort(outputs, blockers=inputs):
            if not input_dependent.isdisjoint(node.inputs):
                input_dependent.update(node.outputs)
                for x in node.inputs:
                    clients[x].append(node)
            elif any(map(is_data, node.inputs)):
                data_dependent.update(node.outputs)
                self._data_nodes.append(node)
            else:
                evaluate_node(node, self._constants)
        self._boundary = {
            x: (is_data(x), clients[x]) for x in [*clients, *outputs] if x not in input_dependent
        }
        hasher = hasher_type()
        self._digest = hasher.hash_graph([*inputs, *self._boundary], outputs)
        self._opaque_objects = hasher.opaque_objects

    def bind(self, givens: Givens) -> BoundGraph:
        """Evaluate the boundary. A shared variable outside `givens` has its current value."""
        values = {**self._constants, **givens}
        for node in self._data_nodes:
            evaluate_node(node, values)
        data, literals, literals_by_index = {}, {}, {}
        for index, (x, (is_data, clients)) in enumerate(self._boundary.items()):
            value = get_value(x, values)
            if _is_literal(x, value, is_data, clients):
                literals[x] = literals_by_index[index] = value
            else:
                data[x] = np.asarray(value, dtype=x.type.dtype, order="C")
        hasher = self._hasher_type()
        digest = hasher.hash_value([self._digest, len(self.inputs), literals_by_index])
        opaque_objects = self._opaque_objects + hasher.opaque_objects
        return BoundGraph(self.inputs, self.outputs, data, literals, digest, opaque_objects)


def _is_literal(x: Variable, value: Any, is_data: bool, clients: list[Apply]) -> bool:
    """Whether the compiler needs the value of `x`, which the nodes in `clients` read."""
    if not isinstance(x.type, DenseTensorType):
        return True
    if value.dtype == bool:
        # A check that the data all pass, or all fail, can be compiled away.
        return bool(value.all() or not value.any())
    if is_data:
        return False
    if value.size == 1 and (value.item() in _SPECIAL_CONSTANTS or np.isnan(value.item())):
        return True
    if value.dtype.kind == "f" or value.size > _MAX_SHAPE_LENGTH:
        return False
    return not all(
        isinstance(node.op, Elemwise) and "int" not in node.outputs[0].dtype for node in clients
    )
