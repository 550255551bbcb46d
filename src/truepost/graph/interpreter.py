"""The batched interpreter: a PyTensor graph as a sequence of NumPy kernels."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import TypeCastingOp
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import ancestors
from pytensor.graph.type import HasShape
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.random.op import RandomVariable

from truepost.core.types import Array
from truepost.errors import NoExactPosterior
from truepost.graph.capabilities import get_op_name, has_variable_shape
from truepost.graph.costs import estimate_kernel_work, estimate_perform_work
from truepost.graph.kernels import (
    KernelFunction,
    build_kernel,
    perform_with_declared_dtypes,
    widen_dtype,
)
from truepost.graph.lowering import lower_graph
from truepost.graph.scan import build_scan_kernel
from truepost.graph.scan_vectorization import vectorize_scan

IDENTITY_OPS = {"Identity", "SpecifyShape", "ScalarFromTensor", "TensorFromScalar", "DeepCopyOp"}
NO_LEAVES: frozenset[Variable] = frozenset()


@dataclass(eq=False)
class Step:
    node: Apply
    name: str
    inputs: list[Variable]
    run: KernelFunction
    index: int
    work: int


class BatchedGraph:
    """PyTensor expressions, each with its value at one base point.

    A variable may be an alias: a random variable of its value, a nested graph of its body.
    Constant subgraphs are evaluated once. Every other node becomes a `Step`.

    Attributes:
        leaves: For each variable, the leaves that it depends on. Empty for a constant.
        stochastic: The variables that depend on a random number generator.
    """

    def __init__(self) -> None:
        self.base_values: dict[Variable, Any] = {}
        self.leaves: dict[Variable, frozenset[Variable]] = {}
        self.steps: dict[Variable, Step] = {}
        self.stochastic: set[Variable] = set()
        self._aliases: dict[Variable, Variable] = {}
        # Variables whose shapes may depend on a leaf, with the op that is the cause.
        self._variable_shapes: dict[Variable, Any] = {}

    def add_leaf(self, leaf: Variable, value: Array) -> None:
        self.base_values[leaf], self.leaves[leaf] = widen_dtype(value), frozenset([leaf])

    def add_alias(self, variable: Variable, target: Variable) -> None:
        self._aliases[variable] = target

    def get_base_value(self, variable: Variable) -> Any:
        return self.base_values[self.add_expression(variable)]

    def add_expression(self, variable: Variable) -> Variable:
        """Add an expression, and return the variable that its aliases resolve to."""
        pending = [variable]
        with np.errstate(all="ignore"):
            while pending:
                current = self._resolve_alias(pending[-1])
                if current in self.base_values:
                    pending.pop()
                elif current.owner is None:
                    self._add_constant(current)
                else:
                    inputs = [self._resolve_alias(x) for x in current.owner.inputs]
                    if self._select_constant_branch(current.owner, inputs):
                        continue
                    if missing := [x for x in inputs if x not in self.base_values]:
                        # The condition of an IfElse comes first, and may make a branch unnecessary.
                        pending.extend(missing[:1] if _is_if_else(current.owner) else missing)
                    else:
                        self._add_node(current.owner, inputs)
        return self._resolve_alias(variable)

    def add_real_output(self, expression: Variable) -> Variable:
        """`add_expression`, which raises unless `expression` is a deterministic, real array."""
        variable = self.add_expression(expression)
        if variable in self.stochastic:
            raise NoExactPosterior("It draws random numbers.")
        value = self.base_values[variable]
        if not isinstance(value, np.ndarray) or value.dtype.kind == "c":
            raise NoExactPosterior(f"Its type, {variable.type}, is not a real array.")
        return variable

    def apply_function(self, function: Callable[..., Variable], *inputs: Variable) -> Variable:
        """Add `function(*inputs)`, for inputs that are already in the graph."""
        return self.add_expression(function(*map(self._create_placeholder, inputs)))

    def match_inputs(self, variable: Variable, *names: str) -> list[Variable]:
        """The inputs of the step that computes `variable` if its name is in `names`, or []."""
        step = self.steps.get(variable)
        return step.inputs if step and step.name in names else []

    def plan_steps(
        self,
        outputs: Iterable[Variable],
        varying_leaves: Iterable[Variable],
        computed: Container[Variable] = (),
    ) -> list[Step]:
        """The steps from `varying_leaves` to `outputs`, in topological order."""
        varying_leaves, pending, steps = set(varying_leaves), list(outputs), set()
        while pending:
            variable = pending.pop()
            step = self.steps.get(variable)
            needed = variable not in computed and not varying_leaves.isdisjoint(
                self.leaves[variable]
            )
            if step and needed and step not in steps:
                steps.add(step)
                pending.extend(step.inputs)
        return sorted(steps, key=lambda step: step.index)

    def build_function(
        self, outputs: Sequence[Variable], varying_leaves: Iterable[Variable]
    ) -> Callable[[Mapping[Variable, Array]], list[Array]]:
        """A function from batches of `varying_leaves` to batches of `outputs`.

        Batches are shaped (point, *variable). Other leaves keep their base values.
        """
        leaves = list(varying_leaves)
        evaluate = self.build_positional_function(outputs, leaves)
        defaults = [self._get_base_batch(x) if x in self.base_values else None for x in leaves]
        return lambda values: evaluate([*map(values.get, leaves, defaults, strict=True)])

    def build_positional_function(
        self, outputs: Sequence[Variable], inputs: Sequence[Variable]
    ) -> Callable[[Sequence[Any]], list[Array]]:
        """As `build_function`, from one batch for each of the distinct leaves `inputs`."""
        # Variables are numbered, since hashing those in a loop's body is slower than running it.
        slots = {x: i for i, x in enumerate(inputs)}

        def assign_slots(variables: Iterable[Variable]) -> list[int]:
            return [slots.setdefault(x, len(slots)) for x in variables]

        output_slots = assign_slots(outputs)
        program: list[tuple[KernelFunction, list[int], list[int], list[int]]] = [
            (step.run, assign_slots(step.inputs), assign_slots(step.node.outputs), [])
            for step in self.plan_steps(outputs, inputs)
        ]
        last_use = {i: released for _, reads, _, released in program for i in reads}
        for i in last_use.keys() - output_slots:
            last_use[i].append(i)
        base_batches = [self._get_base_batch(x) for x in list(slots)[len(inputs) :]]

        def evaluate(batches: Sequence[Any]) -> list[Array]:
            storage = [*batches, *base_batches]
            for run, reads, writes, released in program:
                result = run(*[storage[i] for i in reads])
                if type(result) is list:
                    for i, batch in zip(writes, result, strict=True):
                        storage[i] = batch
                else:
                    storage[writes[0]] = result
                for i in released:
                    storage[i] = None
            return [storage[i] for i in output_slots]

        return evaluate

    def estimate_cost(
        self, outputs: Sequence[Variable], varying_leaves: Iterable[Variable]
    ) -> tuple[int, int]:
        """The work, in nominal nanoseconds, and the largest array size, for one point."""
        steps = self.plan_steps(outputs, varying_leaves)
        sizes = [np.size(self.base_values[step.node.outputs[0]]) for step in steps]
        return 1 + sum(step.work for step in steps), max([1, *sizes])

    def _get_base_batch(self, variable: Variable) -> Any:
        value = self.base_values[variable]
        return value[None] if isinstance(value, np.ndarray) else [value]

    def _resolve_alias(self, variable: Variable) -> Variable:
        while variable in self._aliases:
            variable = self._aliases[variable]
        return variable

    def _create_placeholder(self, variable: Variable) -> Variable:
        value = self.base_values[variable]
        tensor = pt.tensor(dtype=value.dtype.name, shape=value.shape)
        self.add_alias(tensor, variable)
        return tensor

    def _select_constant_branch(self, node: Apply, inputs: list[Variable]) -> bool:
        """Alias an IfElse with a constant condition to one branch. The other may be invalid."""
        condition = inputs[0] if _is_if_else(node) else None
        if (
            condition not in self.base_values
            or self.leaves[condition]
            or condition in self.stochastic
        ):
            return False
        start = 1 if self.base_values[condition] else 1 + len(node.outputs)
        self._aliases.update(zip(node.outputs, inputs[start:], strict=False))
        return True

    def _add_constant(self, variable: Variable) -> None:
        if isinstance(variable, SharedVariable):
            value = variable.get_value(borrow=True)
        elif isinstance(variable, Constant):
            value = variable.data
        else:
            raise NoExactPosterior(f"The model uses {variable}, which has no value.")
        if isinstance(value, np.random.Generator):
            self.stochastic.add(variable)
        self.base_values[variable], self.leaves[variable] = widen_dtype(value), NO_LEAVES

    def _add_node(self, node: Apply, inputs: list[Variable]) -> None:
        name = get_op_name(node)
        if isinstance(node.op, RandomVariable | SymbolicRandomVariable):
            self._add_draw(node, inputs)
            return
        if (targets := self._simplify_node(node, name, inputs)) is not None:
            for output, target in zip(node.outputs, targets, strict=True):
                if output not in self._aliases:
                    self.add_alias(output, target)
            return
        values = [self.base_values[x] for x in inputs]
        is_shape_query = name in ("Shape", "Shape_i")
        leaves = NO_LEAVES if is_shape_query else NO_LEAVES.union(*[self.leaves[x] for x in inputs])
        varying = [bool(leaves and self.leaves[x]) for x in inputs]
        cause = next((self._variable_shapes[x] for x in inputs if x in self._variable_shapes), None)
        if is_shape_query and cause:
            raise NoExactPosterior(f"The shape of {cause} depends on a variable or a loop index.")
        run: KernelFunction | None
        if name == "Scan":
            run, work = build_scan_kernel(node, values, varying, BatchedGraph())
        else:
            run = build_kernel(node, values, varying)
            work = 0 if run else estimate_perform_work(node, values)
        if not (run or cause) and leaves and has_variable_shape(node, values, varying):
            cause = node.op
        run = run or partial(_evaluate_pointwise, node, self.base_values)
        results = _as_list(run(*map(self._get_base_batch, inputs)))
        work += estimate_kernel_work(node, name, values, np.size(results[0][0])) if leaves else 0
        step = Step(node, name, inputs, run, len(self.base_values), work)
        for output, result in zip(node.outputs, results, strict=True):
            self.base_values[output], self.leaves[output] = widen_dtype(result[0]), leaves
            if leaves:
                self.steps[output] = step
            if cause and any(n is None for n in getattr(output.type, "shape", ())):
                self._variable_shapes[output] = cause
            if not is_shape_query and not self.stochastic.isdisjoint(inputs):
                self.stochastic.add(output)

    def _add_draw(self, node: Apply, inputs: list[Variable]) -> None:
        """Only the shape of a draw enters a density, and a flat prior cannot be drawn."""
        shapes = [
            tuple(map(pt.as_tensor, self.base_values[x].shape))
            if hasattr(self.base_values[x], "shape")
            else None
            for x in inputs
        ]
        for output, shape in zip(node.outputs, node.op.infer_shape(node, shapes), strict=True):
            value = None
            if shape is not None:
                value = widen_dtype(
                    np.zeros([self.get_base_value(pt.as_tensor(n)) for n in shape], output.dtype)
                )
            self.base_values[output], self.leaves[output] = value, NO_LEAVES
            self.stochastic.add(output)

    def _simplify_node(
        self, node: Apply, name: str, inputs: list[Variable]
    ) -> list[Variable] | None:
        """The alias targets of a node's outputs, if it is a wrapper or has a stable rewrite."""
        op = node.op
        is_assertion = isinstance(op, CheckAndRaise) and name != "Check"
        if name in IDENTITY_OPS or isinstance(op, TypeCastingOp) or is_assertion:
            return inputs[:1]
        if isinstance(op, OpFromGraph):
            body = op.fgraph.unfreeze()
            self._aliases.update(zip(body.inputs, inputs, strict=True))
            return body.outputs
        if name == "Scan" and not self.leaves[inputs[0]]:
            has_latent_index = any(
                self.leaves[x] and "int" in x.dtype for x in op.outer_seqs(inputs)
            )
            step_count = int(self.base_values[inputs[0]])
            if has_latent_index and (outputs := vectorize_scan(node, step_count)):
                return outputs
        if any(hasattr(output.type, "dims") for output in node.outputs):
            return self.lower_dims(node, node.outputs)
        if (operand := self._find_unchanged_operand(node, name, inputs)) is not None:
            return [operand]
        if (merged := self._merge_log_sigmoids(name, inputs)) is not None:
            return [merged]
        stabilized = self._stabilize_node(name, inputs)
        return None if stabilized is None else [stabilized]

    def _find_unchanged_operand(
        self, node: Apply, name: str, inputs: list[Variable]
    ) -> Variable | None:
        """The x of x - 0, x / 1, or a switch whose constant condition selects x everywhere."""
        if name not in ("Sub", "TrueDiv", "Switch"):
            return None
        constant = inputs[0 if name == "Switch" else 1]
        if self.leaves[constant] or not self.stochastic.isdisjoint(inputs):
            return None
        value = self.base_values[constant]
        if name == "Switch":
            operand, is_uniform = inputs[1 if value.all() else 2], value.all() or not value.any()
        else:
            operand, is_uniform = inputs[0], np.all(value == (name == "TrueDiv"))
        shape = np.broadcast_shapes(*[self.base_values[x].shape for x in inputs])
        is_same_type = operand.dtype == node.outputs[0].dtype == "float64"
        is_unchanged = is_uniform and is_same_type and self.base_values[operand].shape == shape
        return operand if is_unchanged and self._variable_shapes.keys().isdisjoint(inputs) else None

    def lower_dims(self, node: Apply, outputs: Sequence[Variable]) -> list[Variable]:
        """Outputs of a node from `pymc.dims`, made by ordinary operations from the same inputs."""
        arrays = [x for x in node.inputs if isinstance(x.type, HasShape)]
        placeholders = {x: x.type() for x in arrays if not isinstance(x, Constant)}
        clone = node.clone_with_new_inputs([placeholders.get(x, x) for x in node.inputs])
        tensor_inputs, lowered = lower_graph(
            list(placeholders.values()), [clone.outputs[x.index] for x in outputs]
        )
        if any(type(x.owner.op) is type(node.op) for x in ancestors(lowered) if x.owner):
            raise NoExactPosterior(f"The operation {node.op} has no version without dims.")
        self._aliases.update(zip(tensor_inputs, placeholders, strict=True))
        return lowered

    def _stabilize_node(self, name: str, inputs: list[Variable]) -> Variable | None:
        """The compiler rewrites that PyMC's densities need to stay finite in the tails."""
        if name == "Sub" and (logit := self.match_inputs(inputs[1], "Sigmoid")):
            minuend = self.base_values[inputs[0]]
            if not self.leaves[inputs[0]] and minuend.size == 1 and minuend.item() == 1:
                return self.apply_function(lambda x: pt.sigmoid(-x), *logit)
        if name == "Log" and (power := self.match_inputs(inputs[0], "Exp")):
            return power[0]
        if name == "Log" and (logit := self.match_inputs(inputs[0], "Sigmoid")):
            return self.apply_function(lambda x: -pt.softplus(-x), *logit)
        if name == "Log1p" and (power := self.match_inputs(inputs[0], "Exp")):
            return self.apply_function(pt.softplus, *power)
        negated = self.match_inputs(inputs[0], "Neg") if name in ("Log1p", "Neg") else []
        if name == "Neg":
            return negated[0] if negated and negated[0].dtype == "float64" else None
        if negated and (logit := self.match_inputs(negated[0], "Sigmoid")):
            return self.apply_function(lambda x: -pt.softplus(x), *logit)
        return None

    def _merge_log_sigmoids(self, name: str, inputs: list[Variable]) -> Variable | None:
        """A Bernoulli log likelihood with one softplus for each row, where PyMC's has two."""
        if name != "Switch" or self.leaves[inputs[0]]:
            return None
        success = self._match_chain(inputs[1], "Neg", "Softplus", "Neg")
        if success is None or success is not self._match_chain(inputs[2], "Neg", "Softplus"):
            return None
        return self.apply_function(
            lambda y, x: -pt.softplus(pt.switch(y, -1.0, 1.0) * x), inputs[0], success
        )

    def _match_chain(self, variable: Variable, *names: str) -> Variable | None:
        """The argument of nested unary steps with these names, outermost first."""
        for name in names:
            if not (inputs := self.match_inputs(variable, name)):
                return None
            variable = inputs[0]
        return variable


def _is_if_else(node: Apply) -> bool:
    return type(node.op).__name__ == "IfElse" and get_op_name(node) == "IfElse"


def _as_list(result: Array | list[Array]) -> list[Array]:
    return result if isinstance(result, list) else [result]


def _evaluate_pointwise(node: Apply, base: Mapping[Variable, Any], *inputs: Any) -> list[Any]:
    """The fallback for an op with no batched kernel: its `perform` at each point."""

    def evaluate_point(i: int) -> list[Any]:
        try:
            return perform_with_declared_dtypes(node, [widen_dtype(x[i % len(x)]) for x in inputs])
        except NotImplementedError as error:
            raise NoExactPosterior(
                f"The operation {node.op} has no Python implementation."
            ) from error
        except (ArithmeticError, ValueError) as error:
            if node.outputs[0] not in base:
                raise NoExactPosterior(f"The operation {node.op} failed: {error}") from error
            # Tail analysis evaluates extreme points, at which a user's op may raise.
            return [np.full(np.shape(base[x]), np.nan) for x in node.outputs]

    results = [evaluate_point(i) for i in range(max(map(len, inputs), default=1))]
    columns = [list(column) for column in zip(*results, strict=True)]
    for output, column in zip(node.outputs, columns, strict=True):
        if {np.shape(value) for value in column} != {np.shape(base.get(output, column[0]))}:
            raise NoExactPosterior(f"The shape of {node.op} changes with the model's variables.")
    return [np.stack(c) if isinstance(c[0], np.ndarray) else c for c in columns]
