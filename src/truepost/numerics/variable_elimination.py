"""Exact inference in a discrete factor graph, by bucket elimination (Dechter 1999).

On a chain this is the forward-backward algorithm. Variables are numbered from 0, and so are their
states. A factor is a table of log weights over the sorted variables in its scope, in C order.
`log_tables` holds the concatenated tables of a batch of n graphs, shaped (entry, n).
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from truepost.core.types import Array

type Scope = tuple[int, ...]

# Interior variables of a chain are eliminated in parallel if their tables have at most this many
# entries. That costs K³ for K states in place of K², and takes log T stages in place of T.
MAX_PARALLEL_TABLE_SIZE = 64


@dataclass(frozen=True)
class Bucket:
    """One elimination: `variable` is summed out, which leaves a message over `separator`.

    Buckets with the same `level` do not depend on each other's messages.
    """

    variable: int
    separator: Scope
    level: int


def find_neighbors(scopes: Sequence[Scope]) -> dict[int, set[int]]:
    """For each variable in `scopes`, the others that share a scope with it."""
    neighbors: dict[int, set[int]] = defaultdict(set)
    for scope in scopes:
        for variable in scope:
            neighbors[variable].update(x for x in scope if x != variable)
    return dict(neighbors)


def order_buckets(
    state_counts: Sequence[int], scopes: Sequence[Scope], max_table_size: float = math.inf
) -> list[Bucket]:
    """A greedy order, smallest table first, that stops before a table exceeds `max_table_size`."""
    neighbors = {x: set[int]() for x in range(len(state_counts))} | find_neighbors(scopes)
    sizes = {x: math.prod(state_counts[y] for y in (x, *neighbors[x])) for x in neighbors}
    levels, buckets = dict.fromkeys(neighbors, 0), []

    def get_priority(x: int) -> tuple[int, int, int]:
        is_parallel = len(neighbors[x]) <= 2 and sizes[x] <= MAX_PARALLEL_TABLE_SIZE
        return 0 if is_parallel else sizes[x], levels[x], x

    queue = sorted(map(get_priority, neighbors))
    while queue:
        priority = heapq.heappop(queue)
        if (x := priority[-1]) not in neighbors or priority != get_priority(x):
            continue
        if sizes[x] > max_table_size:
            break
        separator = neighbors.pop(x)
        buckets.append(Bucket(x, tuple(sorted(separator)), levels[x]))
        for y in separator:
            added = separator - neighbors[y] - {y}
            neighbors[y].remove(x)
            neighbors[y] |= added
            sizes[y] = sizes[y] // state_counts[x] * math.prod(state_counts[z] for z in added)
            levels[y] = max(levels[y], levels[x] + 1)
            heapq.heappush(queue, get_priority(y))
    return buckets


@dataclass(frozen=True)
class _Stage:
    """Buckets of one level whose variables have the same state count, as array operations.

    Attributes:
        gather: From the entries of all tables and messages to those of the buckets' joint tables,
            in the order (state of the variable, entry of the message).
        messages: The entries that the stage writes.
        starts: For each bucket, the index of its message within those entries.
        strides: From the states of all variables to the index within each message.
    """

    variables: Array
    state_count: int
    gather: scipy.sparse.csr_array
    messages: slice
    starts: Array
    strides: scipy.sparse.csr_array

    def compute_log_joint(self, entries: Array) -> Array:
        """Shaped (state, message entry, n)."""
        return (self.gather @ entries[: self.messages.start]).reshape(
            self.state_count, -1, entries.shape[1]
        )

    def compute_log_conditionals(self, entries: Array) -> Array:
        """The same, normalized over the states. It is -inf for an impossible separator."""
        messages = entries[self.messages]
        return self.compute_log_joint(entries) - np.where(messages == -np.inf, 0, messages)

    def select_log_conditionals(self, entries: Array, states: Array) -> Array:
        """Shaped (state, bucket, n), given the separators' `states` (variable, n)."""
        rows = self.starts[:, None] + self.strides @ states
        return np.take_along_axis(self.compute_log_conditionals(entries), rows[None], axis=1)


class VariableElimination:
    """The normalizing constant, marginals and draws of factor graphs with one structure.

    Attributes:
        size: The number of entries of all tables and messages.
        work: The approximate operation count for one graph.
    """

    def __init__(self, state_counts: Sequence[int], scopes: Sequence[Scope]) -> None:
        self._state_counts = state_counts
        buckets = order_buckets(state_counts, scopes)
        self._rank = {bucket.variable: rank for rank, bucket in enumerate(buckets)}
        self._inputs: dict[int, list[tuple[Scope, int]]] = defaultdict(list)
        self._roots: list[int] = []
        self.size = 0
        for scope in scopes:
            self._add_table(scope)
        groups = defaultdict(list)
        for bucket in buckets:
            groups[bucket.level, state_counts[bucket.variable]].append(bucket)
        self._stages = [self._build_stage(groups[key]) for key in sorted(groups)]
        self.work = sum(x.gather.nnz + 3 * x.gather.shape[0] for x in self._stages)

    def compute_log_mass(self, log_tables: Array) -> Array:
        """The log normalizing constant of each connected component, shaped (component, n)."""
        return self._pass_messages(log_tables)[self._roots]

    def compute_marginals(self, log_tables: Array) -> Array:
        """Probabilities shaped (variable, state, n), padded with zeros to the most states."""
        entries, n = self._pass_messages(log_tables), log_tables.shape[1]
        marginals = np.zeros((len(self._state_counts), max(self._state_counts), n))
        # The probability of the states that each entry stands for.
        probabilities = np.zeros(entries.shape)
        probabilities[self._roots] = 1
        for stage in reversed(self._stages):
            joint = np.exp(stage.compute_log_conditionals(entries)) * probabilities[stage.messages]
            sums = np.add.reduceat(joint, stage.starts, axis=1)
            marginals[stage.variables, : stage.state_count] = sums.swapaxes(0, 1)
            inputs = np.unique(stage.gather.indices)
            probabilities[inputs] += stage.gather[:, inputs].T @ joint.reshape(-1, n)
        return marginals

    def draw_states(
        self, log_tables: Array, n: int, rng: np.random.Generator, temperature: float = 1.0
    ) -> Array:
        """Joint draws (variable, n) from n graphs or from one, by the Gumbel-max method.

        A `temperature` above 1 flattens each conditional distribution, and keeps its support.
        """
        states = np.zeros((len(self._state_counts), n), int)
        for stage, log_probabilities in self._iterate_conditionals(log_tables, states):
            noise = temperature * rng.gumbel(size=log_probabilities.shape)
            states[stage.variables] = (log_probabilities + noise).argmax(axis=0)
        return states

    def compute_log_probability(self, log_tables: Array, states: Array) -> Array:
        """The log probability (n,) with which `draw_states` returns `states` (variable, n)."""
        total = np.zeros(states.shape[1])
        for stage, log_probabilities in self._iterate_conditionals(log_tables, states):
            selected = np.take_along_axis(log_probabilities, states[stage.variables][None], axis=0)
            total += selected[0].sum(axis=0)
        return total

    def _iterate_conditionals(
        self, log_tables: Array, states: Array
    ) -> Iterator[tuple[_Stage, Array]]:
        """Each stage from the last, with its log conditionals given the current `states`."""
        entries = self._pass_messages(log_tables)
        for stage in reversed(self._stages):
            yield stage, stage.select_log_conditionals(entries, states)

    @np.errstate(all="ignore")
    def _pass_messages(self, log_tables: Array) -> Array:
        entries = np.empty((self.size, log_tables.shape[1]))
        entries[: len(log_tables)] = log_tables
        for stage in self._stages:
            # Several times as fast as `np.logaddexp.reduce`, which is not vectorized.
            joint = stage.compute_log_joint(entries)
            shift = joint.max(axis=0)
            shift[np.isinf(shift)] = 0
            joint -= shift
            entries[stage.messages] = np.log(np.exp(joint, out=joint).sum(axis=0)) + shift
        return entries

    def _add_table(self, scope: Scope) -> int:
        """Allocate entries, and assign them to the first variable of `scope` to be eliminated."""
        start = self.size
        self.size += math.prod(self._state_counts[x] for x in scope)
        if scope:
            self._inputs[min(scope, key=self._rank.__getitem__)].append((scope, start))
        else:
            self._roots.append(start)
        return start

    def _build_stage(self, buckets: Sequence[Bucket]) -> _Stage:
        first, counts = self.size, self._state_counts
        starts = [self._add_table(bucket.separator) - first for bucket in buckets]
        state_count, width = counts[buckets[0].variable], self.size - first
        # Inputs with the same shape and axes share their index arithmetic.
        patterns, stride_entries = defaultdict(list), []
        for index, (bucket, start) in enumerate(zip(buckets, starts, strict=True)):
            axes = (bucket.variable, *bucket.separator)
            shape = tuple(counts[x] for x in axes)
            for scope, offset in self._inputs[bucket.variable]:
                patterns[shape, tuple(map(axes.index, scope))].append((start, offset))
            stride_entries += [
                (math.prod(shape[axis + 1 :]), index, axes[axis]) for axis in range(1, len(axes))
            ]
        rows, columns = [np.zeros(0, int)], [np.zeros(0, int)]
        for (shape, table_axes), members in patterns.items():
            start_column, offset_column = np.array(members).T[..., None]
            joint_rows = width * np.arange(state_count)[:, None] + np.arange(math.prod(shape[1:]))
            rows.append((start_column + joint_rows.ravel()).ravel())
            columns.append((offset_column + _project_indices(shape, table_axes)).ravel())
        coordinates = np.concatenate(rows), np.concatenate(columns)
        strides, *stride_coordinates = np.array(stride_entries, int).reshape(-1, 3).T
        return _Stage(
            np.array([bucket.variable for bucket in buckets]),
            state_count,
            scipy.sparse.csr_array(
                (np.ones(len(coordinates[0])), coordinates), (state_count * width, first)
            ),
            slice(first, self.size),
            np.array(starts),
            scipy.sparse.csr_array((strides, stride_coordinates), (len(buckets), len(counts))),
        )


def _project_indices(shape: tuple[int, ...], axes: tuple[int, ...]) -> Array:
    """For each flat index into `shape`, the flat index into a table over its `axes`."""
    indices = np.indices(shape).reshape(len(shape), -1)
    return np.ravel_multi_index(tuple(indices[list(axes)]), [shape[axis] for axis in axes])
