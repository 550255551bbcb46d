"""The kernel for Scan: a Python loop whose body runs on the full batch in each iteration."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import numpy as np
from pytensor.graph.basic import Apply, Variable

from truepost.core.types import Array
from truepost.errors import NoExactPosterior
from truepost.graph.kernels import KernelFunction

# The Python overhead of one op in the body, divided by the points of a typical batch.
LOOP_CALL_WORK = 4


class InnerGraph(Protocol):
    """The interpreter of the loop body."""

    leaves: dict[Variable, frozenset[Variable]]

    def add_leaf(self, leaf: Variable, value: Array) -> None: ...
    def add_expression(self, variable: Variable) -> Variable: ...
    def build_positional_function(
        self, outputs: Sequence[Variable], inputs: Sequence[Variable]
    ) -> Callable[[Sequence[Array]], list[Array]]: ...
    def estimate_cost(
        self, outputs: Sequence[Variable], varying_leaves: Iterable[Variable]
    ) -> tuple[int, int]: ...


def count_body_calls(node: Apply, step_count: Array) -> int:
    """The op calls of one run of a Scan."""
    return int(step_count) * len(node.op.fgraph.apply_nodes)


def build_scan_kernel(
    node: Apply, values: Sequence[Any], varying: Sequence[bool], inner: InnerGraph
) -> tuple[KernelFunction, int]:
    """The kernel, and its work for one point.

    `values` are the node's inputs at one point, and `varying` marks the non-constant ones.
    """
    op, info = node.op, node.op.info
    is_fixed = not (info.as_while or varying[0] or info.n_mit_mot)
    if not is_fixed or not all(isinstance(v, np.ndarray) for v in values):
        raise NoExactPosterior("A scan is stochastic, or has no fixed length.")
    taps = [*info.mit_sot_in_slices, *info.sit_sot_in_slices]
    offsets = [-min(lags) for lags in taps]
    reads = [(i, lag + offsets[i]) for i, lags in enumerate(taps) for lag in lags]
    counts = np.cumsum([1, info.n_seqs, len(taps), info.n_untraced_sit_sot, info.n_nit_sot])

    def split_inputs(inputs: Sequence[Any]) -> list[list[Array]]:
        return [list(inputs[a:b]) for a, b in zip(counts, [*counts[1:], None], strict=True)]

    def get_body_inputs(iteration: int, parts: list[list[Array]]) -> list[Array]:
        sequences, histories, states, _, non_sequences = parts
        past = [histories[i][:, iteration + offset] for i, offset in reads]
        return [*[x[:, iteration] for x in sequences], *past, *states, *non_sequences]

    for leaf, x in zip(
        op.inner_inputs, get_body_inputs(0, split_inputs([v[None] for v in values])), strict=True
    ):
        inner.add_leaf(leaf, x[0])
    # A constant non-sequence is a constant of the body, where it may set a shape.
    for leaf, is_varying in zip(
        op.inner_non_seqs(op.inner_inputs), split_inputs(varying)[4], strict=True
    ):
        if not is_varying:
            inner.leaves[leaf] = frozenset()
    outputs = [inner.add_expression(x) for x in op.inner_outputs]
    body = inner.build_positional_function(outputs, op.inner_inputs)

    def run_loop(*inputs: Array) -> list[Array]:
        n, parts = max(map(len, inputs)), split_inputs(inputs)
        # Fortran order keeps the batch of one iteration together in memory.
        parts[1] = [np.array(np.broadcast_to(x, (n, *x.shape[1:])), order="F") for x in parts[1]]
        collected: list[list[Array]] = [[] for _ in range(info.n_nit_sot)]
        for iteration in range(int(inputs[0][0])):
            results = iter(body(get_body_inputs(iteration, parts)))
            for history, offset in zip(parts[1], offsets, strict=True):
                history[:, iteration + offset] = next(results)
            for series in collected:
                series.append(next(results))
            parts[2] = list(results)
        stacked = [np.stack(np.broadcast_arrays(*series), axis=1) for series in collected]
        return [*parts[1], *stacked, *parts[2]]

    work = int(values[0]) * inner.estimate_cost(outputs, op.inner_inputs)[0]
    return run_loop, work + LOOP_CALL_WORK * count_body_calls(node, values[0])
