"""The log density of each group, in the coordinates in which it is integrated."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from truepost.core.types import Array
from truepost.derive.conditionals.groups.affine_terms import (
    AffineMatcher,
    Branch,
    hash_columns,
    sum_hashes,
)
from truepost.derive.conditionals.groups.kernels import (
    AFFINE_KERNELS,
    BranchKernel,
    GenericKernel,
    Kernel,
    Parameters,
    TabulatedKernel,
)
from truepost.derive.symbolic.algebra import Algebra
from truepost.derive.symbolic.evaluation import BasisSums
from truepost.derive.symbolic.log_density import Terms
from truepost.numerics.bijectors import IntervalBijector
from truepost.numerics.groups.centering import Frame, conjugate_axes, select_frame

# Nodes are evaluated in blocks whose arrays have about this many values, which stay in the cache.
BLOCK_SIZE = 2**15
# The overhead of one evaluation and of the step that requests it, in operations.
CALL_WORK = 160_000
# The operation counts of a quadrature rule, and of a bijector, for each element at each node.
RULE_WORK, BIJECTOR_WORK = 8, 30


class GroupDensity:
    """The terms of the groups `members`, which is shaped (dimension, group).

    A continuous element's coordinate is unconstrained, and a count's is its excess over its bound.

    Attributes:
        operation_count: The operations that its evaluations have taken so far.
    """

    def __init__(
        self, algebra: Algebra, integrated: Array, members: Array, branches: Sequence[Branch]
    ) -> None:
        self.algebra, self.integrated, self.members = algebra, integrated, members
        self._branches = branches
        properties = algebra.basis.properties[members[:, None, :, None]]
        self._low, self._high = properties["low"], properties["high"]
        self.is_count = not properties["is_analytic"].all()
        self.is_bounded = (np.isfinite(self._low) | np.isfinite(self._high))[:, 0]
        has_bijector = self.is_bounded.any() and not self.is_count
        self.bijector = IntervalBijector(self._low, self._high) if has_bijector else None
        self.kernels = self._build_kernels(branches[0])
        for branch in branches[1:]:
            row, basis_id = np.zeros(1, int), np.array([branch.condition])
            condition = BasisSums(algebra, integrated, 1, row, basis_id, np.ones(1))
            is_typical = bool(condition(algebra.initial_point[None, integrated]).item())
            self.kernels += [
                BranchKernel(x, condition, branch.truth, is_typical == branch.truth)
                for x in self._build_kernels(branch)
            ]
        self.is_log_concave = not has_bijector and all(x.is_concave for x in self.kernels)
        self.size = max([members.size, *[x.size for x in self.kernels]])
        self.bind_work = sum(x.bind_work for x in self.kernels)
        self.node_work = sum(x.node_work for x in self.kernels)
        self.node_work += members.size * (RULE_WORK + (BIJECTOR_WORK if has_bijector else 0))
        self.operation_count = 0.0

    @classmethod
    def from_terms(
        cls, algebra: Algebra, integrated: Array, terms: Terms, members: Array
    ) -> GroupDensity:
        return cls(
            algebra, integrated, members, AffineMatcher(algebra, members).split_branches(terms)
        )

    def _build_kernels(self, branch: Branch) -> list[Kernel]:
        algebra, members, others = self.algebra, self.members, branch.others
        kernels: list[Kernel] = [
            AFFINE_KERNELS[x.function](algebra, self.integrated, x, members.shape)
            for x in branch.affine
        ]
        if self.is_count:
            set_ids = algebra.basis.properties["dependencies"][others.basis_id].tolist()
            is_static = np.array([len(algebra.basis.sets[i]) == 1 for i in set_ids], bool)
            if is_static.any():
                kernels.append(TabulatedKernel(algebra, others.select(is_static), members))
            others = others.select(~is_static)
        if len(others.weight):
            kernels.append(GenericKernel(algebra, self.integrated, others, members))
        return kernels

    def merge_groups(self) -> tuple[GroupDensity, Array]:
        """The density of the distinct groups, and the index there of each group."""
        count, (main, *switched) = self.members.shape[1], self._branches
        hashes = hash_columns(*self._low[:, 0, :, 0], *self._high[:, 0, :, 0])
        for index, x in enumerate(main.affine):
            terms = hash_columns(np.full(len(x.group), index), x.weight, x.scale, x.hash_entries())
            hashes += sum_hashes(terms, x.group, count)
        _, first, inverse = np.unique(hashes, return_index=True, return_inverse=True)
        if switched or len(main.others.weight) or len(first) == count:
            return self, np.arange(count)
        new_index = np.full(count, -1)
        new_index[first] = np.arange(len(first))
        merged = Branch([x.select_groups(new_index) for x in main.affine], main.others)
        return GroupDensity(
            self.algebra, self.integrated, self.members[:, first], [merged]
        ), inverse

    def bind(self, points: Array) -> BoundDensity:
        self.operation_count += len(points) * self.bind_work
        return BoundDensity(self, [x.bind(points) for x in self.kernels], len(points))

    def constrain(self, u: Array) -> Array:
        """The values at coordinates shaped (dimension, node, group, point)."""
        if self.is_count:
            return u + self._low
        return self.bijector.constrain(u) if self.bijector else u

    def unconstrain(self, x: Array) -> Array:
        if self.is_count:
            return x - self._low
        return self.bijector.unconstrain(x) if self.bijector else x


@dataclass
class BoundDensity:
    """A `GroupDensity` at some values of the integrated elements."""

    density: GroupDensity
    parameters: list[Parameters]
    point_count: int

    def __call__(self, u: Array) -> Array:
        """From coordinates shaped (dimension, node, group, point) to (node, group, point)."""
        density, total = self.density, np.empty(u.shape[1:])
        step = -(-BLOCK_SIZE // (density.size * self.point_count))
        density.operation_count += CALL_WORK
        for start in range(0, len(total), step):
            block = u[:, start : start + step]
            total[start : start + step] = self.sum_terms(density.constrain(block))
            if density.bijector:
                total[start : start + step] += density.bijector.compute_log_jacobian(block).sum(0)
        return total

    def sum_terms(self, x: Array) -> Array:
        """As a call, but of the constrained values and with no Jacobian."""
        self.density.operation_count += x.shape[1] * self.point_count * self.density.node_work
        total = np.zeros(x.shape[1:])
        for kernel, parameters in zip(self.density.kernels, self.parameters, strict=True):
            total += kernel.evaluate(parameters, x)
        return total

    def select_points(self, indices: Array | slice) -> BoundDensity:
        kept = np.arange(self.point_count)[indices]
        parameters = [[x.take(kept, axis=-1) for x in each] for each in self.parameters]
        return BoundDensity(self.density, parameters, len(kept))

    def guess_frame(self) -> Frame:
        """The normal from a quadratic approximation of the affine terms, where they give one.

        It scales with the slopes and the prior's sd, so it is useful at extreme values of those.
        """
        density = self.density
        shape, diagonal = (*density.members.shape, self.point_count), np.eye(len(density.members))
        pairs = list(zip(density.kernels, self.parameters, strict=True))
        linear = np.zeros(shape) + sum(kernel.compute_linear_slopes(x) for kernel, x in pairs)
        gradient, precision = linear, np.zeros((shape[0], *shape))
        for kernel, parameters in pairs:
            first, second = kernel.approximate(parameters, linear)
            gradient, precision = gradient + first, precision + second
        axes, pivots = conjugate_axes(precision, np.asarray)
        factor = axes / np.sqrt(pivots)
        center = (factor * (factor * gradient[:, None]).sum(axis=0)).sum(axis=1)
        is_usable = (np.isfinite(center) & (pivots < np.inf) & ~density.is_bounded).all(axis=0)
        initial = density.algebra.initial_point[density.members][:, None, :, None]
        initial = np.nan_to_num(density.unconstrain(initial)[:, 0], posinf=0, neginf=0)
        default = Frame(initial, diagonal[..., None, None])
        guess = default.replace_where(is_usable, Frame(center, factor))
        if density.is_log_concave or density.is_count or not is_usable.any():
            return guess
        # The terms that it has not seen, such as a prior, may be far narrower.
        return select_frame(self, guess, default.replace_where(np.zeros(shape[1:], bool), guess))
