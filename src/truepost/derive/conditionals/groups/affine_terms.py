"""Match the terms that are a known function of an expression that is affine in one group."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from truepost.core.types import Array
from truepost.derive.conditionals.groups.structure import find_term_groups
from truepost.derive.symbolic.algebra import Algebra
from truepost.derive.symbolic.basis_functions import ONE
from truepost.derive.symbolic.log_density import Terms
from truepost.derive.symbolic.qr_compression import SparseRows

# The slot of the constant part of an affine expression, and of a part that is not affine.
OFFSET, NONLINEAR = -1, -2
# By op, and by None for its value or else the c of log|value - c|: the function that this equals,
# and the signs of that function and of its argument.
IDENTITIES: dict[tuple[str, float | None], tuple[str, int, int]] = {
    ("Exp", None): ("Exp", 1, 1),
    ("Exp", 0): ("Identity", 1, 1),
    ("Softplus", None): ("Softplus", 1, 1),
    ("Sigmoid", 0): ("Softplus", -1, -1),
    ("Sigmoid", 1): ("Softplus", -1, 1),
}
# The multiplier and shift of the SplitMix64 finalizer (Steele, Lea and Flood, 2014).
HASH_MULTIPLIER, HASH_SHIFT = np.uint64(0xBF58476D1CE4E5B9), np.uint64(31)


@dataclass
class AffineTerms:
    """Terms weight × scale × function(offset + Σ slope × element), with one group in each.

    The scale, the offset and the slopes depend on integrated elements alone.

    Attributes:
        function: "Identity", "Square", "Exp" or "Softplus".
        group, weight, scale: Shaped (term,). `scale` holds basis ids.
        row, slot, basis_id, coefficient: Shaped (entry,). An entry adds coefficient × basis
            function to the offset of term `row`, or to its slope in the group's element `slot`.
    """

    function: str
    group: Array
    weight: Array
    scale: Array
    row: Array
    slot: Array
    basis_id: Array
    coefficient: Array

    def select_terms(self, indices: Array) -> AffineTerms:
        new_index = np.full(len(self.group), -1)
        new_index[indices] = np.arange(len(indices))
        kept = new_index[self.row] >= 0
        group, weight, scale = (x[indices] for x in (self.group, self.weight, self.scale))
        row = new_index[self.row[kept]]
        entries = self.slot[kept], self.basis_id[kept], self.coefficient[kept]
        return AffineTerms(self.function, group, weight, scale, row, *entries)

    def select_groups(self, new_index: Array) -> AffineTerms:
        """Renumber the groups, and drop those whose `new_index` is negative."""
        selected = self.select_terms(np.flatnonzero(new_index[self.group] >= 0))
        return replace(selected, group=new_index[selected.group])

    def hash_entries(self, is_included: Array | bool = True) -> Array:
        """For each term, a hash of its included entries that does not depend on their order."""
        hashes = hash_columns(self.slot, self.basis_id, self.coefficient) * is_included
        return sum_hashes(hashes, self.row, len(self.group))


@dataclass
class Branch:
    """Terms that count where the basis function `condition`, of no group, has the value `truth`."""

    affine: list[AffineTerms]
    others: Terms
    condition: int = ONE
    truth: bool = True


def hash_columns(*columns: Array) -> Array:
    """A 64-bit hash of the bits of each row."""
    hashes = np.full(len(columns[0]), HASH_MULTIPLIER)
    for column in columns:
        hashes ^= column.astype(float).view(np.uint64) if column.dtype != np.uint64 else column
        for _ in range(3):
            hashes = (hashes ^ (hashes >> HASH_SHIFT)) * HASH_MULTIPLIER + HASH_SHIFT
    return hashes


def sum_hashes(hashes: Array, index: Array, count: int) -> Array:
    sums = np.zeros(count, np.uint64)
    np.add.at(sums, index, hashes)
    return sums


class AffineMatcher:
    """Splits the terms of the groups `members`, which is shaped (dimension, group)."""

    def __init__(self, algebra: Algebra, members: Array) -> None:
        self.algebra, self.basis, self.members = algebra, algebra.basis, members
        self._slot = {x: slot for slot, row in enumerate(members.tolist()) for x in row}

    def split_branches(self, terms: Terms) -> list[Branch]:
        """The unconditional terms, then both sides of each switch that no group affects.

        PyMC's negative binomial is such a switch, on whether `alpha` is nearly infinite.
        """
        algebra, branches = self.algebra, []
        sources = self.basis.properties["source"][terms.basis_id]
        is_kept = np.ones(len(sources), bool)
        for source_index in np.unique(sources[sources >= 0]):
            source, is_own = self.basis.sources[source_index], sources == source_index
            inputs = algebra.graph.match_inputs(source.variable, "Switch")
            if not inputs or source.squared is not None or source.condition is not None:
                continue
            condition, *sides = map(algebra.to_combination, inputs)
            if condition.size * condition.term_count > 1 or condition.square.any():
                continue
            basis_id, indices = condition.basis_id.ravel(), terms.basis_id[is_own] - source.start
            is_outer = find_term_groups(algebra, basis_id, self.members).item() < 0
            if not is_outer or condition.weight.item() != 1 or any(x.square.any() for x in sides):
                continue
            is_kept &= ~is_own
            shape = algebra.graph.base_values[source.variable].shape
            for truth, side in zip((True, False), sides, strict=True):
                weight, ids = side.broadcast(shape).take(indices).get_dense_rows()
                own = Terms.merge(Terms((weight * terms.weight[is_own, None]).ravel(), ids.ravel()))
                branches.append(Branch(*self._split_terms(own), basis_id.item(), truth))
        return [Branch(*self._split_terms(terms.select(is_kept))), *branches]

    def _split_terms(self, terms: Terms) -> tuple[list[AffineTerms], Terms]:
        """The affine terms, by function, and the other terms."""
        factor, power, scale = self._split_products(terms.basis_id)
        # A term of a branch may depend on no group. It is then a constant of the first.
        groups = find_term_groups(self.algebra, terms.basis_id, self.members).clip(0)
        is_matched, matched = np.zeros(len(factor), bool), []
        for function, sign, indices, rows in self._iterate_arguments(factor, power):
            candidates = self.build_terms(
                function, rows, groups[indices], sign * terms.weight[indices], scale[indices]
            )
            nonlinear = candidates.row[candidates.slot == NONLINEAR]
            if len(affine := np.setdiff1d(np.arange(len(indices)), nonlinear)):
                is_matched[indices[affine]] = True
                matched.append(candidates.select_terms(affine))
        return _merge_by_function(matched), terms.select(~is_matched)

    def build_terms(
        self, function: str, rows: SparseRows, group: Array, weight: Array, scale: Array
    ) -> AffineTerms:
        """The terms with the arguments `rows`. An entry that is not affine is `NONLINEAR`."""
        shifted = np.flatnonzero(rows.origin)
        row = np.append(rows.row, rows.row[shifted])
        coefficient = np.append(rows.weight, -(rows.weight * rows.origin)[shifted])
        factor, power, rest = self._split_products(np.append(rows.basis_id, 0 * shifted + ONE))
        slots = np.full(self.basis.count, NONLINEAR)
        slots[self.members], slots[ONE] = np.arange(len(self.members))[:, None], OFFSET
        slot = np.where(power == 1, slots[factor], NONLINEAR)
        return AffineTerms(function, group, weight, scale, row, slot, rest, coefficient)

    def _split_products(self, basis_ids: Array) -> tuple[Array, Array, Array]:
        """Each as factor ** power × rest, where only the factor depends on a group.

        The factor is ONE if there is none, and the power is nan if there are several.
        """
        basis = self.basis
        distinct, inverse = np.unique(basis_ids, return_inverse=True)
        is_inner = find_term_groups(self.algebra, distinct, self.members) >= 0
        factor, rest = np.where(is_inner, distinct, ONE), np.where(is_inner, ONE, distinct)
        power = np.ones(len(distinct))
        for i in np.flatnonzero(is_inner & (basis.properties["source"][distinct] < 0)).tolist():
            inner = [
                x
                for x in basis.get_factors(int(distinct[i]))
                if not self._slot.keys().isdisjoint(basis.get_dependencies(x[0]))
            ]
            factor[i], power[i] = inner[0] if len(inner) == 1 else (inner[0][0], np.nan)
            rest[i] = basis.remove_factor(int(distinct[i]), int(factor[i]))
        return factor[inverse], power[inverse], rest[inverse]

    def _iterate_arguments(
        self, factor: Array, power: Array
    ) -> Iterator[tuple[str, int, Array, SparseRows]]:
        """A function, its sign, the terms whose factor applies it, and their arguments."""
        is_element = factor < len(self.algebra.variable_of)
        for function, exponent in (("Identity", 1), ("Square", 2)):
            indices = np.flatnonzero(is_element & (power == exponent))
            yield (
                function,
                1,
                indices,
                build_rows(np.ones((len(indices), 1)), factor[indices, None]),
            )
        logs = [self.basis.logs.get(x, (x, np.inf)) for x in factor.tolist()]
        inner, origins = np.array([x for x, _ in logs], int), np.array([c for _, c in logs], float)
        sources = np.where(np.isnan(power), -1, self.basis.properties["source"][inner])
        for source_index in np.unique(sources[sources >= 0]):
            source, is_own = self.basis.sources[source_index], sources == source_index
            if source.rows is not None:
                indices = np.flatnonzero(is_own & (power == 1) & (origins == np.inf))
                # `select_rows` takes each row once, and the other terms stay unmatched.
                indices = indices[np.unique(inner[indices], return_index=True)[1]]
                yield "Square", 1, indices, source.rows.select_rows(inner[indices] - source.start)
            step = self.algebra.graph.steps.get(source.variable) if source.squared is None else None
            for (name, origin), (function, sign, inner_sign) in IDENTITIES.items():
                if step is None or step.name != name:
                    continue
                is_match = is_own & (origins == (np.inf if origin is None else origin))
                indices = np.flatnonzero(is_match & ((power == 1) | (function == "Exp")))
                argument = self.algebra.to_combination(step.inputs[0])
                if len(indices) and not argument.square.any():
                    weight, basis_id = argument.take(inner[indices] - source.start).get_dense_rows()
                    rows = build_rows(inner_sign * power[indices, None] * weight, basis_id)
                    yield function, sign, indices, rows


def build_rows(weight: Array, basis_id: Array) -> SparseRows:
    """From arrays shaped (row, term)."""
    row, term = np.nonzero(weight)
    ids = basis_id[row, term].astype(int)
    return SparseRows(row, ids, weight[row, term], np.zeros(len(row)), len(weight))


def _merge_by_function(parts: list[AffineTerms]) -> list[AffineTerms]:
    merged = []
    for function in dict.fromkeys(x.function for x in parts):
        same = [x for x in parts if x.function == function]
        starts = np.cumsum([0, *[len(x.group) for x in same]])
        columns = [
            (x.group, x.weight, x.scale, x.row + start, x.slot, x.basis_id, x.coefficient)
            for x, start in zip(same, starts, strict=False)
        ]
        merged.append(AffineTerms(function, *map(np.concatenate, zip(*columns, strict=True))))
    return merged
