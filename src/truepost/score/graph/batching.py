"""Evaluate small graphs of the constrained free variables in NumPy, for many draws at once."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import support_point
from pymc.logprob.utils import replace_rvs_by_values
from pytensor.graph.basic import Variable
from pytensor.graph.replace import graph_replace, vectorize_graph
from pytensor.graph.traversal import ancestors, toposort
from pytensor.scan.op import Scan
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.random.op import RNGConsumerOp

from truepost.core.types import Array, Values
from truepost.graph import evaluate
from truepost.graph.lowering import find_shared_generators, lower_graph

# Numbers in all the intermediate arrays of one evaluation, which keeps them alive: 64 MB.
MAX_BATCH_VALUES = 2**23


def _has_loop(outputs: Sequence[Variable]) -> bool:
    ops = [getattr(node.op, "core_op", node.op) for node in toposort(outputs)]
    return any(isinstance(op, Scan) or _has_loop(getattr(op, "inner_outputs", [])) for op in ops)


def _replace_draw_with_support_point(output: Variable) -> Variable:
    """Applied after `lower_graph`, since a variable of `pymc.dims` has no support point."""
    used = set(ancestors([output]))
    node = [node for node in toposort([output]) if isinstance(node.op, RNGConsumerOp)][-1]
    draw = next(x for x in node.outputs if x in used and isinstance(x.type, pt.TensorType))
    point = support_point(draw)
    return point if draw is output else graph_replace(output, {draw: point})


class DrawFunction:
    """`output` as a function of the free variables' constrained values.

    If `drawn` is given, that variable is not an input, and is drawn from its distribution, or
    unless `is_random` set to its support point.
    """

    def __init__(
        self,
        model: pm.Model,
        output: Variable,
        drawn: Variable | None = None,
        *,
        is_random: bool = True,
    ) -> None:
        placeholders = {rv: rv.type() for rv in model.free_RVs if rv is not drawn}
        observed = {rv: model.rvs_to_values[rv] for rv in model.observed_RVs}
        outputs = replace_rvs_by_values([output], rvs_to_values=placeholders | observed)
        inputs, outputs = lower_graph(list(placeholders.values()), outputs)
        if not is_random:
            # A support point may take its shape from a draw.
            point = _replace_draw_with_support_point(outputs[0])
            outputs = lower_graph(inputs, [point], drop_shape_only_draws=True)[1]
        used = set(ancestors(outputs))
        pairs = zip(placeholders, inputs, strict=True)
        self.inputs = {rv.name: variable for rv, variable in pairs if variable in used}
        self._output, self._batch_size = outputs[0], 0

    @property
    def has_loop(self) -> bool:
        """Whether the graph holds a Scan, whose evaluation compiles it."""
        return _has_loop([self._output])

    def evaluate_draw(self, values: Values, seed: int = 0) -> Array:
        """The output for one draw. The same `seed` gives the same random numbers."""
        givens = {x: np.array(values[name], dtype=x.dtype) for name, x in self.inputs.items()}
        sources = find_shared_generators([self._output])
        generators = zip(sources, np.random.default_rng(seed).spawn(len(sources)), strict=True)
        return evaluate([self._output], givens | dict(generators))[0]

    def evaluate_draws(self, values: Values) -> Array:
        """The output (draw, ...) for `values` shaped (draw, ...). An invalid draw gives NaN."""
        count = len(next(iter(values.values())))
        size = self._batch_size = self._batch_size or self._choose_batch_size(values)
        batches = (
            {name: array[start : start + size] for name, array in values.items()}
            for start in range(0, count, size)
        )
        return np.concatenate([self._evaluate_batch(batch) for batch in batches])

    def _choose_batch_size(self, values: Values) -> int:
        givens = {x: np.array(values[name][0], dtype=x.dtype) for name, x in self.inputs.items()}
        varying = set(givens)
        for node in toposort([self._output]):
            if not varying.isdisjoint(node.inputs):
                varying.update(node.outputs)
        try:
            value_count = sum(map(np.size, evaluate(list(varying), givens)))
        except ValueError:  # The first draw is invalid.
            value_count = sum(map(np.size, givens.values())) * len(varying)
        return max(MAX_BATCH_VALUES // max(value_count, 1), 1)

    def _evaluate_batch(self, values: Values) -> Array:
        count = len(next(iter(values.values())))
        if not self.inputs:
            constant = self.evaluate_draw({})
            return np.broadcast_to(constant, (count, *constant.shape))
        try:
            inputs, output = self._vectorized
            return evaluate(
                [output], {x: values[name].astype(x.dtype) for name, x in inputs.items()}
            )[0]
        except Exception:
            # One invalid draw makes a whole batch raise, and some ops cannot be vectorized.
            return self._evaluate_separately(values, count)

    def _evaluate_separately(self, values: Values, count: int) -> Array:
        results: list[Array | float] = []
        for row in range(count):
            try:
                results.append(
                    self.evaluate_draw({name: values[name][row] for name in self.inputs})
                )
            except ValueError:
                results.append(np.nan)
        return np.stack(np.broadcast_arrays(*results))

    @cached_property
    def _vectorized(self) -> tuple[dict[str, Variable], Variable]:
        inputs = {
            name: pt.tensor(dtype=x.dtype, shape=(None, *x.type.shape))
            for name, x in self.inputs.items()
        }
        output = vectorize_graph(self._output, {self.inputs[name]: x for name, x in inputs.items()})
        if output.ndim == self._output.ndim:
            output = pt.broadcast_to(output, (next(iter(inputs.values())).shape[0], *output.shape))
        for node in toposort([output]):
            if isinstance(node.op, Blockwise):
                # By default it would compile its core op.
                node.op.prepare_node(node, None, None, impl="py")
        return inputs, output
