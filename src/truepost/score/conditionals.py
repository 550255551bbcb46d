"""The exact conditional probabilities of discrete elements, many elements at a time."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy

from truepost.core.types import Array
from truepost.score.sample import split_into_blocks

# Maps points (row, coordinate) to the terms (row, term) of the log density.
type TermFunction = Callable[[Array], Array]

# Limits the memory of the arrays shaped (candidate, draw, element).
MAX_GROUP_SIZE = 256
# Draws at which an element is also changed alone, to verify that its group is independent.
VERIFIED_DRAW_COUNT = 8


@dataclass(frozen=True)
class DiscreteElements:
    """The discrete coordinates of a model.

    Attributes:
        columns: Their indices among all coordinates, shaped (element,).
        limits: The range of the values that `compute_terms` may be given, shaped (2, element).
    """

    compute_terms: TermFunction
    columns: Array
    limits: Array

    def find_dependencies(self, points: Array) -> scipy.sparse.csr_array:
        """1 where a term changes with an element at one of `points`, shaped (element, term)."""
        pairs = [np.zeros((2, 0), dtype=int)]
        for point, baseline in zip(points, self.compute_terms(points), strict=True):
            for step in (-1, 1):
                moved = point[self.columns] + step
                movable = np.flatnonzero((self.limits[0] <= moved) & (moved <= self.limits[1]))
                for block in split_into_blocks(len(movable), max(len(point), len(baseline))):
                    rows = np.tile(point, (len(movable[block]), 1))
                    rows[np.arange(len(rows)), self.columns[movable[block]]] += step
                    terms = self.compute_terms(rows)
                    # One invalid parameter makes all the terms of a distribution -inf.
                    is_valid = np.sum(~np.isfinite(terms), axis=1, keepdims=True) <= 2
                    row, term = np.nonzero((terms != baseline) & is_valid)
                    pairs.append(np.stack([movable[block][row], term]))
        indices = np.unique(np.concatenate(pairs, axis=1), axis=1)
        shape = (len(self.columns), len(baseline))
        return scipy.sparse.csr_array((np.ones(indices.shape[1]), tuple(indices)), shape)

    def compute_log_weights(
        self, points: Array, group: Array, candidates: Array, dependencies: scipy.sparse.csr_array
    ) -> Array | None:
        """The change of the log density when one element of `group` takes a candidate value.

        The result and `candidates` are shaped (candidate, draw, element), and `dependencies`
        (element, term). Returns None if the elements are not conditionally independent.
        """
        columns, log_weights = self.columns[group], np.empty(candidates.shape)
        is_allowed = (self.limits[0, group] <= candidates) & (candidates <= self.limits[1, group])
        is_foreign = dependencies.sum(axis=0) == 0
        for block in split_into_blocks(len(points), max(points.shape[1], len(is_foreign))):
            rows, current = points[block].copy(), points[block, columns]
            baseline = self.compute_terms(rows)
            for index, values in enumerate(candidates[:, block]):
                rows[:, columns] = np.where(is_allowed[index, block], values, current)
                changes = self.compute_terms(rows) - baseline
                if len(group) == 1:
                    log_weights[index, block] = changes.sum(axis=1, keepdims=True)
                    continue
                log_weights[index, block] = totals = changes @ dependencies.T
                element, head = (index + block.start) % len(group), slice(VERIFIED_DRAW_COUNT)
                alone = points[block][head].copy()
                alone[:, columns[element]] = rows[head, columns[element]]
                expected = (self.compute_terms(alone) - baseline[head]).sum(axis=1)
                if (
                    changes[:, is_foreign].any()
                    or totals[rows[:, columns] == current].any()
                    or not np.allclose(totals[head, element], expected, atol=1e-6, equal_nan=True)
                ):
                    return None
        log_weights[~is_allowed | np.isnan(log_weights)] = -np.inf
        return log_weights


def group_independent_elements(dependencies: scipy.sparse.csr_array, kinds: Array) -> list[Array]:
    """Greedy graph coloring: the elements of a group have equal `kinds` and share no term."""
    groups: list[tuple[list[int], Array]] = []
    for element, terms in enumerate(np.split(dependencies.indices, dependencies.indptr[1:-1])):
        for members, is_taken in groups:
            is_open = len(members) < MAX_GROUP_SIZE and kinds[members[0]] == kinds[element]
            if is_open and not is_taken[terms].any():
                break
        else:
            members, is_taken = [], np.zeros(dependencies.shape[1], dtype=bool)
            groups.append((members, is_taken))
        members.append(element)
        is_taken[terms] = True
    return [np.array(members) for members, _ in groups]
