"""Evaluate the terms of all groups at many nodes, with the work for each outer point done once.

`bind` maps the outer points to parameters, which are arrays whose last axis is the point.
`evaluate` maps those and values shaped (dimension, node, group, point) to (node, group, point).
"""

from abc import ABC, abstractmethod
from itertools import pairwise
from typing import Any

import numpy as np
import scipy

from truepost.core.grouping import rank_within
from truepost.core.types import Array
from truepost.derive.conditionals.groups.affine_terms import OFFSET, AffineTerms, hash_columns
from truepost.derive.conditionals.groups.structure import find_term_groups
from truepost.derive.symbolic.algebra import Algebra
from truepost.derive.symbolic.evaluation import BasisSums
from truepost.derive.symbolic.linear_combination import multiply_ids
from truepost.derive.symbolic.log_density import Terms
from truepost.numerics import elementary

# A product of this many factors below 2 exp(MAX_EXPONENT) does not overflow.
MAX_PRODUCT_LENGTH, MAX_EXPONENT = 16, 43.0
# With offsets up to this, softplus is linear to 1e-11 beyond MAX_EXPONENT.
MAX_RELATIVE_OFFSET = 18.0
# The most entries, and the most counts for each group, in a table of terms.
MAX_TABLE_ENTRIES, MAX_TABLE_LENGTH = 2**21, 4096

type Parameters = list[Array]


class Kernel(ABC):
    """Some of the terms of each group.

    Attributes:
        size: The size of the largest array for one node and point.
        bind_work, node_work: The operation counts for one point, and for each node at that point.
    """

    size: int
    bind_work: float
    node_work: float
    is_concave = False

    @abstractmethod
    def bind(self, points: Array) -> Parameters: ...

    @abstractmethod
    def evaluate(self, parameters: Parameters, x: Array) -> Array: ...

    def compute_linear_slopes(self, parameters: Parameters) -> Array | float:
        """The gradient of its linear terms, shaped (dimension, group, point)."""
        return 0.0

    def approximate(self, parameters: Parameters, linear: Array) -> tuple[Any, Any]:
        """For its other terms, a quadratic approximation's gradient at 0 and negated Hessian.

        `linear` is the sum of `compute_linear_slopes` over all kernels.
        """
        return 0.0, 0.0


class BranchKernel(Kernel):
    """A kernel that counts at the points where `condition` has the value `truth`."""

    def __init__(self, kernel: Kernel, condition: BasisSums, truth: bool, is_typical: bool) -> None:
        self._kernel, self._condition, self._truth = kernel, condition, truth
        self.size, self.bind_work = kernel.size, kernel.bind_work
        self.node_work, self.is_concave = is_typical * kernel.node_work, kernel.is_concave

    def bind(self, points: Array) -> Parameters:
        is_active = (self._condition(points)[0] != 0) == self._truth
        return [*(self._kernel.bind(points) if is_active.any() else []), is_active]

    def evaluate(self, parameters: Parameters, x: Array) -> Array:
        *own, is_active = parameters
        return np.where(is_active, self._kernel.evaluate(own, x) if is_active.any() else 0.0, 0.0)

    def compute_linear_slopes(self, parameters: Parameters) -> Array:
        *own, is_active = parameters
        return np.where(is_active, self._kernel.compute_linear_slopes(own) if own else 0.0, 0.0)

    def approximate(self, parameters: Parameters, linear: Array) -> tuple[Array, Array]:
        *own, is_active = parameters
        gradient, precision = self._kernel.approximate(own, linear) if own else (0.0, 0.0)
        return np.where(is_active, gradient, 0.0), np.where(is_active, precision, 0.0)


class GenericKernel(Kernel):
    """Any terms, through the interpreter. `members` is shaped (dimension, group)."""

    def __init__(self, algebra: Algebra, integrated: Array, terms: Terms, members: Array) -> None:
        inputs, groups = (
            np.append(integrated, members),
            find_term_groups(algebra, terms.basis_id, members),
        )
        self._sums = BasisSums(
            algebra, inputs, members.shape[1], groups, terms.basis_id, terms.weight
        )
        self._outer_count = len(integrated)
        self.size, self.bind_work, self.node_work = self._sums.size, 0, self._sums.work

    def bind(self, points: Array) -> Parameters:
        return [points.T[: self._outer_count]]

    def evaluate(self, parameters: Parameters, x: Array) -> Array:
        _, node_count, group_count, point_count = x.shape
        inner = x.swapaxes(1, 2).reshape(-1, node_count * point_count)
        values = self._sums(np.vstack([np.tile(parameters[0], node_count), inner]).T)
        return values.reshape(group_count, node_count, point_count).swapaxes(0, 1)


class TabulatedKernel(GenericKernel):
    """Terms of a count alone, such as log factorials, which are looked up from `low` upward."""

    def __init__(self, algebra: Algebra, terms: Terms, members: Array) -> None:
        super().__init__(algebra, np.zeros(0, int), terms, members)
        self._low = algebra.basis.properties["low"][members[0], None]
        self._length = int(np.clip(MAX_TABLE_ENTRIES // self.size, 1, MAX_TABLE_LENGTH))
        counts = (self._low + np.arange(self._length))[None, None]
        self._table = super().evaluate([np.empty((0, self._length))], counts).ravel()
        self._starts = self._length * np.arange(len(self._low))[:, None] - self._low
        self.size, self.node_work = members.size, 6 * members.size

    def evaluate(self, parameters: Parameters, x: Array) -> Array:
        values = self._table.take((x[0] + self._starts).astype(int), mode="clip")
        is_listed = (x[0].max(axis=0) - self._low < self._length).all(axis=0)
        if len(points := np.flatnonzero(~is_listed)):
            values[..., points] = super().evaluate([parameters[0][:, points]], x[..., points])
        return values


class AffineKernel(Kernel):
    """Terms with one function. A segment is some terms of a group that differ only in the offset.

    Its parameters start with each segment's scale, slopes (dimension, segment, point) and offset.
    """

    # The operation count for each segment at each node.
    segment_work = 3.0

    def __init__(
        self, algebra: Algebra, integrated: Array, terms: AffineTerms, shape: tuple[int, ...]
    ) -> None:
        self._dimension, group_count = shape
        terms, self._segment = self._find_segments(terms)
        first = np.unique(self._segment, return_index=True)[1]
        count, heads = len(first), terms.select_terms(first)
        self._group, self._term_weight = heads.group, terms.weight
        self._weight = self._get_segment_weights(heads)
        self._reduction = scipy.sparse.csr_array(
            (self._weight, (heads.group, np.arange(count))), (group_count, count)
        )
        self._is_aligned = np.array_equal(heads.group, np.arange(group_count))
        # The rows are the scales, the slopes, and the offsets of all terms.
        self._ends = [count, count * (1 + self._dimension)]
        is_slope, is_offset = heads.slot != OFFSET, terms.slot == OFFSET
        entries = [
            (np.arange(count), heads.scale, np.ones(count)),
            (
                (heads.row + count * (1 + heads.slot))[is_slope],
                heads.basis_id[is_slope],
                heads.coefficient[is_slope],
            ),
            (
                terms.row[is_offset] + self._ends[1],
                terms.basis_id[is_offset],
                terms.coefficient[is_offset],
            ),
        ]
        row_count, columns = self._ends[1] + len(terms.group), zip(*entries, strict=True)
        self._sums = BasisSums(algebra, integrated, row_count, *map(np.concatenate, columns))
        self._has_scale = bool(heads.scale.any())
        low = algebra.basis.properties["low"][terms.scale]
        self.is_concave = bool(np.all((terms.weight < 0) & (low >= 0)))
        self.size, self.node_work = count, self.segment_work * count
        self.bind_work = self._sums.work / 2 + 5 * len(terms.group)

    def _find_segments(self, terms: AffineTerms) -> tuple[AffineTerms, Array]:
        """The terms in the order of evaluation, and the segment of each."""
        return terms.select_terms(np.argsort(terms.group, kind="stable")), np.arange(
            len(terms.group)
        )

    def _get_segment_weights(self, heads: AffineTerms) -> Array:
        return heads.weight

    @abstractmethod
    def _apply_function(self, argument: Array, extra: Parameters) -> Array:
        """The sum over each segment's terms. `argument`, (node, segment, point), may be reused."""

    @abstractmethod
    def _expand_function(self, parameters: Parameters, linear: Array) -> tuple[Array, Array]:
        """A quadratic approximation of each segment: its slope at the offset, and its curvature."""

    def bind(self, points: Array) -> Parameters:
        scale, slopes, offsets = np.split(self._sums(points), self._ends)
        return [scale, slopes.reshape(self._dimension, *scale.shape), offsets]

    def evaluate(self, parameters: Parameters, x: Array) -> Array:
        scale, slopes, offset, *extra = parameters
        x = x if self._is_aligned else x.take(self._group, axis=2)
        argument = slopes[0] * x[0]
        for slope, element in zip(slopes[1:], x[1:], strict=True):
            argument += slope * element
        argument += offset
        values = self._apply_function(argument, extra)
        if self._has_scale:
            values *= scale
        return self._sum_segments(values)

    def approximate(self, parameters: Parameters, linear: Array) -> tuple[Array, Array]:
        scale, slopes, *_ = parameters
        slope, curvature = self._expand_function(parameters, linear)
        gradient = self._sum_segments(scale * slope * slopes)
        products = (scale * curvature * slopes[:, None] * slopes).reshape(-1, *scale.shape)
        return gradient, -self._sum_segments(products).reshape(len(slopes), *gradient.shape)

    def _sum_segments(self, values: Array) -> Array:
        """The weighted sums, from (any, segment, point) to (any, group, point)."""
        if self._is_aligned:
            return values * self._weight[:, None]
        sums = self._reduction @ values.swapaxes(0, 1).reshape(len(self._group), -1)
        return sums.reshape(len(sums), len(values), -1).swapaxes(0, 1)


class SquareKernel(AffineKernel):
    def _apply_function(self, argument: Array, extra: Parameters) -> Array:
        return np.square(argument, out=argument)

    def _expand_function(self, parameters: Parameters, linear: Array) -> tuple[Array, Array]:
        return 2 * parameters[2], np.array(2.0)


class LinearKernel(Kernel):
    """Affine terms, summed. Its parameters are the slopes (dimension, group, point) and offsets."""

    is_concave = True

    def __init__(
        self, algebra: Algebra, integrated: Array, terms: AffineTerms, shape: tuple[int, ...]
    ) -> None:
        self._group_count, self.size = shape[1], (shape[0] + 1) * shape[1]
        rows = (terms.slot - OFFSET) * shape[1] + terms.group[terms.row]
        basis_ids = multiply_ids(algebra.basis, terms.scale[terms.row], terms.basis_id)
        weights = terms.weight[terms.row] * terms.coefficient
        self._sums = BasisSums(algebra, integrated, self.size, rows, basis_ids, weights)
        self.bind_work, self.node_work = 2 * self.size, self.size

    def bind(self, points: Array) -> Parameters:
        sums = self._sums(points).reshape(-1, self._group_count, len(points))
        return [sums[1:], sums[0]]

    def evaluate(self, parameters: Parameters, x: Array) -> Array:
        return np.einsum("dgn,dkgn->kgn", parameters[0], x) + parameters[1]

    def compute_linear_slopes(self, parameters: Parameters) -> Array:
        return parameters[0]


class ExpKernel(AffineKernel):
    """Σ weight × exp(offset + s) is one exponential in s, so rows cost nothing at a node."""

    segment_work = 6.0

    def _find_segments(self, terms: AffineTerms) -> tuple[AffineTerms, Array]:
        keys = _hash_segments(terms, np.sign(terms.weight))
        order = np.lexsort((keys, terms.group))
        return terms.select_terms(order), np.cumsum(np.append(0, np.diff(keys[order]) != 0))

    def _get_segment_weights(self, heads: AffineTerms) -> Array:
        return np.sign(heads.weight)

    def bind(self, points: Array) -> Parameters:
        scale, slopes, offsets = super().bind(points)
        offsets += np.log(np.abs(self._term_weight))[:, None]
        starts = np.flatnonzero(np.diff(self._segment, prepend=-1))
        peak = np.maximum.reduceat(offsets, starts)
        total = np.add.reduceat(elementary.exp(offsets - peak[self._segment]), starts)
        return [scale, slopes, peak + np.log(total)]

    def _apply_function(self, argument: Array, extra: Parameters) -> Array:
        return elementary.exp(argument)

    def _expand_function(self, parameters: Parameters, linear: Array) -> tuple[Array, Array]:
        """About the argument at which it balances the linear terms, as at a Poisson mode."""
        scale, slopes, offset = parameters
        ratio = (linear[:, self._group] * slopes).sum(axis=0) / np.square(slopes).sum(axis=0)
        ratio /= np.bincount(self._group)[self._group, None] * scale
        value = np.nan_to_num(np.abs(ratio), posinf=0) + 1
        return value * (1 + offset - np.log(value)), value


class SoftplusKernel(AffineKernel):
    """Σ softplus(a + s) = Σ s + log Π (exp(a) + exp(-s)): one exp and one log at a node.

    Segments are sorted by decreasing length, and terms by their rank within the segment. The terms
    of one rank then belong to a prefix of the segments.
    """

    segment_work = 12.0

    def _find_segments(self, terms: AffineTerms) -> tuple[AffineTerms, Array]:
        labels = np.unique(_hash_segments(terms, terms.weight), return_inverse=True)[1]
        block, rank = np.divmod(rank_within(labels), MAX_PRODUCT_LENGTH)
        keys = labels * (block.max() + 1) + block
        _, labels, lengths = np.unique(keys, return_inverse=True, return_counts=True)
        by_length = np.argsort(-lengths, kind="stable")
        segment = np.argsort(by_length)[labels]
        self._lengths, self._rank_ends = (
            lengths[by_length, None] * 1.0,
            np.cumsum(np.bincount(rank)),
        )
        order = np.lexsort((segment, rank))
        is_single = len(self._rank_ends) == 1
        self.segment_work += -4 if is_single else 0.8 * len(order) / len(lengths)
        return terms.select_terms(order), segment[order]

    def bind(self, points: Array) -> Parameters:
        scale, slopes, offsets = super().bind(points)
        first = offsets[: len(scale)].copy()
        offsets -= first[self._segment]
        is_extreme = np.maximum(offsets.max(axis=0), -offsets.min(axis=0)) > MAX_RELATIVE_OFFSET
        exponentials = elementary.exp(offsets)
        # An extreme point keeps its offsets, for the direct formula.
        exponentials[:, is_extreme] = offsets[:, is_extreme]
        return [scale, slopes, first, exponentials, is_extreme]

    def _apply_function(self, argument: Array, extra: Parameters) -> Array:
        exponentials, is_extreme = extra
        if len(self._rank_ends) == 1:
            return elementary.softplus(argument)
        if not is_extreme.any():
            return self._sum_by_product(argument, exponentials)
        values = np.empty(argument.shape)
        for function, mask in (self._sum_directly, is_extreme), (self._sum_by_product, ~is_extreme):
            if mask.any():
                values[..., mask] = function(
                    argument.compress(mask, -1), exponentials.compress(mask, -1)
                )
        return values

    def _sum_by_product(self, argument: Array, exponentials: Array) -> Array:
        np.maximum(argument, -MAX_EXPONENT, out=argument)
        inverse = elementary.exp(np.maximum(-argument, -MAX_EXPONENT))
        product, factor = inverse + 1, np.empty(inverse.shape)
        for start, end in pairwise(self._rank_ends):
            head = np.s_[:, : end - start]
            product[head] *= np.add(inverse[head], exponentials[start:end], out=factor[head])
        argument *= self._lengths
        argument += elementary.log(product)
        return argument

    def _sum_directly(self, argument: Array, offsets: Array) -> Array:
        return self._sum_terms(elementary.softplus(argument.take(self._segment, axis=1) + offsets))

    def _sum_terms(self, values: Array) -> Array:
        """From (..., term, point) to (..., segment, point), in place."""
        for start, end in pairwise(self._rank_ends):
            values[..., : end - start, :] += values[..., start:end, :]
        return values[..., : len(self._lengths), :]

    def _expand_function(self, parameters: Parameters, linear: Array) -> tuple[Array, Array]:
        """Close to the bound of Jaakkola and Jordan (2000) that touches at the offset."""
        *_, first, exponentials, is_extreme = parameters
        offsets = np.where(is_extreme, exponentials, elementary.log(exponentials))
        offsets += first[self._segment]
        curvatures = 1 / np.maximum(4, 2 * np.abs(offsets))
        return self._sum_terms(1 / 2 + curvatures * offsets), self._sum_terms(curvatures)


def _hash_segments(terms: AffineTerms, weight: Array) -> Array:
    return hash_columns(terms.group, terms.scale, weight, terms.hash_entries(terms.slot != OFFSET))


AFFINE_KERNELS: dict[str, type[LinearKernel | AffineKernel]] = {
    "Identity": LinearKernel,
    "Square": SquareKernel,
    "Exp": ExpKernel,
    "Softplus": SoftplusKernel,
}
