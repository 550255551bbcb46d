"""Translate a PyTensor graph to a `Program`, node by node."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from pytensor.compile.mode import optdb
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.graph.rewriting.db import RewriteDatabaseQuery
from pytensor.graph.traversal import toposort
from pytensor.scalar import ScalarType
from pytensor.tensor.type import DenseTensorType

from truepost.compilation.codegen.program import Program
from truepost.compilation.codegen.views import UnsupportedGraphError, View, create_literal
from truepost.core.types import Array
from truepost.graph.evaluation import evaluate_node

# Gives a view for each output of a node, or an array if its value is known at compile time.
type Rule = Callable[[Translator, Apply], Sequence[View | Array]]

# The rewrites of PyTensor that choose loops, memory or library calls for another backend.
_BACKEND_REWRITES = (
    *("fusion", "add_mul_fusion", "inplace", "BlasOpt", "cxx_only", "compile_inner_graph"),
    *("scan_save_mem", "scan_sit_sot_to_untraced", "specialize_matmul_to_batched_dot"),
    # They would replace a solve, which has a rule, by an LU factorization.
    *("reuse_decomposition_multiple_solves", "scan_split_non_sequence_decomposition_and_solve"),
    # It would replace an integer power by a Composite op, which has no rule.
    "local_pow_to_nested_squaring",
)

_rules: dict[type[Op], Rule] = {}


def register_rule(*op_types: type[Op]) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _rules.update(dict.fromkeys(op_types, rule))
        return rule

    return register


def rewrite_for_translation(graph: FunctionGraph, *excluded: str) -> FunctionGraph:
    """Apply PyTensor's algebraic and stabilizing rewrites in place, as PyMC does."""
    _get_rewriter(excluded).rewrite(graph)
    return graph


@cache
def _get_rewriter(excluded: tuple[str, ...]) -> Any:
    included = ["fast_run", "local_check_parameter_to_ninf_switch"]
    return optdb.query(RewriteDatabaseQuery(included, exclude=[*_BACKEND_REWRITES, *excluded]))


class Translator:
    """Tracks the view of each variable, and the values that are known at compile time.

    Attributes:
        fixed_data: The indices of the data arrays whose values the program has compiled in, such
            as a length. It is valid only for these values.
    """

    def __init__(self, data: dict[Variable, Array]) -> None:
        self.program, self.fixed_data = Program(), set[int]()
        self._data = {x: (index, value) for index, (x, value) in enumerate(data.items())}
        self._views: dict[Variable, View] = {}
        self._literals: dict[Variable, Any] = {}
        self._aliases: dict[Variable, Variable] = {}

    def translate_graph(
        self,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        arguments: Sequence[View | Variable],
    ) -> list[View]:
        """Add the statements of a graph, whose inputs are views or variables of an outer graph."""
        for x, argument in zip(inputs, arguments, strict=True):
            if isinstance(argument, View):
                self._views[x] = argument
            else:
                self._aliases[x] = self._resolve(argument)
        for node in toposort(outputs, blockers=inputs):
            for x, result in zip(node.outputs, self._translate_node(node), strict=True):
                if isinstance(result, View):
                    _validate_type(x, result)
                    self._views[x] = result
                else:
                    self._literals[x] = result
        return self.get_views(outputs)

    def get_views(self, variables: Sequence[Variable]) -> list[View]:
        for x in map(self._resolve, variables):
            if x not in self._views:
                _validate_type(x)
                self._views[x] = create_literal(self.get_value(x))
        return [self._views[self._resolve(x)] for x in variables]

    def is_literal(self, x: Variable) -> bool:
        """Whether the value of `x` is known without the data."""
        x = self._resolve(x)
        return isinstance(x, Constant) or x in self._literals

    def get_value(self, x: Variable) -> Any:
        """The value of `x` at compile time. The data that it depends on join `fixed_data`."""
        x = self._resolve(x)
        if self.is_literal(x):
            return self._literals[x] if x in self._literals else x.data
        if x in self._data:
            index, value = self._data[x]
            self.fixed_data.add(index)
            return value
        if x.owner is None:
            raise UnsupportedGraphError("A shape, or an op without a rule, depends on an input.")
        return self.evaluate_node(x.owner)[x.index]

    def evaluate_node(self, node: Apply) -> list[Any]:
        values = {x: self.get_value(x) for x in node.inputs}
        evaluate_node(node, values)
        return [values[x] for x in node.outputs]

    def _translate_node(self, node: Apply) -> Sequence[View | Array]:
        # A subclass outside these libraries may compute something else than its base class.
        is_known = type(node.op).__module__.partition(".")[0] in ("pytensor", "pymc")
        rule = next((_rules[base] for base in type(node.op).__mro__ if base in _rules), None)
        if rule is None or not is_known or all(map(self.is_literal, node.inputs)):
            try:
                return self.evaluate_node(node)
            except UnsupportedGraphError as error:
                raise UnsupportedGraphError(f"The op {node.op} has no rule.") from error
        return rule(self, node)

    def _resolve(self, x: Variable) -> Variable:
        return self._aliases.get(x, x)


def _validate_type(x: Variable, view: View | None = None) -> None:
    is_dense = isinstance(x.type, DenseTensorType | ScalarType)
    if not is_dense or np.dtype(x.type.dtype).kind not in "biuf":
        raise UnsupportedGraphError(f"The type {x.type} is not a dense real array.")
    pairs = zip(getattr(x.type, "shape", ()), view.shape, strict=True) if view else ()
    if any(declared not in (None, actual) for declared, actual in pairs):
        raise UnsupportedGraphError(f"The result of {x.owner.op} is not of type {x.type}.")
