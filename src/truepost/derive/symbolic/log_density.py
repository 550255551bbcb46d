"""A log density as one sum of basis functions, with its data compressed and its bounds found."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from pytensor.graph.basic import Variable

from truepost.core.types import Array
from truepost.derive.symbolic import elementwise
from truepost.derive.symbolic import linear_combination as linear
from truepost.derive.symbolic.algebra import Algebra
from truepost.derive.symbolic.basis_functions import ONE, BasisTable
from truepost.derive.symbolic.elementwise import as_combination
from truepost.derive.symbolic.linear_combination import LinearCombination, UnsupportedExpression
from truepost.derive.symbolic.qr_compression import SquaredRows, compress_squares

# The steps that hold (or fail) exactly when all their inputs do.
CONJUNCTIONS = {True: ("AND", "ReduceAND"), False: ("OR", "ReduceOR")}
TRANSPARENT_OPS = ("MakeVector", "Join", "DimShuffle", "Cast")
# An integer bound is not rounded up on account of an excess this small.
INTEGER_TOLERANCE = 1e-9


@dataclass
class Terms:
    """The sum of weight × basis function. Both arrays are shaped (term,)."""

    weight: Array
    basis_id: Array

    @classmethod
    def merge(cls, *parts: Terms) -> Terms:
        basis_id, inverse = np.unique(
            np.concatenate([[ONE], *[p.basis_id for p in parts]]), return_inverse=True
        )
        weights = np.concatenate([[0.0], *[part.weight for part in parts]])
        weight = linear.zero_cancelled(
            np.bincount(inverse, weights), np.bincount(inverse, np.abs(weights))
        )
        return cls(weight, basis_id.astype(int)).select(weight != 0)

    def select(self, mask: Array) -> Terms:
        return Terms(self.weight[mask], self.basis_id[mask])


def collect_terms(algebra: Algebra, variables: Sequence[Variable]) -> Terms:
    """Sum all elements of `variables`. Constraints on single elements become their bounds."""
    parts: list[Terms] = []
    batches: list[SquaredRows] = []
    for variable in variables:
        for terms, square in _iterate_terms(algebra.to_combination(variable)):
            if square is None:
                parts.append(terms)
            else:
                parts.append(_extract_squares(algebra.basis, terms, square, batches))
    return _extract_bounds(algebra, Terms.merge(*parts, _compress_to_terms(algebra.basis, batches)))


def _iterate_terms(value: LinearCombination) -> Iterator[tuple[Terms, Array | None]]:
    """The terms of all elements: first those with no square, then those with one."""
    squared = value.square != ONE
    is_always_square = squared.reshape(-1, value.term_count).all(axis=0)
    rest = LinearCombination(value.shape, *[x[..., ~is_always_square] for x in value.arrays])
    if rest.term_count:
        weight = np.where(rest.square != ONE, 0, rest.weight) if rest.square.any() else rest.weight
        if rest.basis_id.size == rest.term_count:
            copy_count = value.size * rest.term_count // max(weight.size, 1)
            weight = weight.reshape(-1, rest.term_count).sum(0) * copy_count
            yield Terms(weight, rest.basis_id.ravel()), None
        else:
            full = [
                np.broadcast_to(x, (*value.shape, rest.term_count)).ravel()
                for x in (weight, rest.basis_id)
            ]
            yield Terms(*full), None
    if squared.any():
        is_selected = np.broadcast_to(
            squared & (value.weight != 0), (*value.shape, value.term_count)
        )
        weight, basis_id, square = (
            np.broadcast_to(x, is_selected.shape)[is_selected] for x in value.arrays
        )
        yield Terms(weight, basis_id), square


def _extract_squares(
    basis: BasisTable, terms: Terms, square: Array, batches: list[SquaredRows]
) -> Terms:
    """Move the squares that lower the density to `batches`, and return the rest as terms."""
    is_negative = (terms.weight < 0) & (basis.properties["low"][terms.basis_id] >= 0)
    source_indices = basis.properties["source"][square]
    for source_index in np.flatnonzero(np.bincount(source_indices[is_negative])):
        is_selected = is_negative & (source_indices == source_index)
        source = basis.sources[source_index]
        rows = square[is_selected] - source.start
        in_order = np.array_equal(rows, np.arange(source.size))
        weight, basis_id, _ = (
            x if len(x) == 1 or in_order else x[rows] for x in source.squared.get_rows()
        )
        factor = np.sqrt(-2 * terms.weight[is_selected])[:, None]
        unscaled = len(weight) == len(rows) and (factor == 1).all()
        batch = SquaredRows(
            weight if unscaled else weight * factor, basis_id, terms.basis_id[is_selected]
        )
        batches.append(_extract_common_factor(basis, batch))
    rest = terms.select(~is_negative)
    return Terms(rest.weight, linear.multiply_ids(basis, rest.basis_id, square[~is_negative]))


def _extract_common_factor(basis: BasisTable, batch: SquaredRows) -> SquaredRows:
    """Move the positive factors common to all terms into the scale."""
    used = batch.weight != 0
    distinct = np.unique(
        batch.basis_id[used.any(0)[None] if len(batch.basis_id) == 1 else used]
    ).tolist()
    common = {
        f
        for basis_id in distinct[:1]
        for f in basis.get_factors(basis_id)
        if basis.properties["low"][f[0]] >= 0
    }
    for basis_id in distinct if common else ():
        common &= set(basis.get_factors(basis_id))
    if not common:
        return batch
    factor = basis.add_product(common)
    inverse, square = (np.array(basis.add_power(factor, power)) for power in (-1, 2))
    divided = linear.multiply_ids(basis, batch.basis_id, inverse)
    return SquaredRows(batch.weight, divided, linear.multiply_ids(basis, batch.scale, square))


def _compress_to_terms(basis: BasisTable, batches: Sequence[SquaredRows]) -> Terms:
    rows, scale = compress_squares(batches)
    members: list[set[int]] = [set() for _ in range(rows.count)]
    for row, set_id in zip(
        rows.row.tolist(), basis.properties["dependencies"][rows.basis_id].tolist(), strict=True
    ):
        members[row].add(set_id)
    dependencies = np.array([basis.intern_union(each) for each in members], int)
    squares = basis.add_source(None, (rows.count,), dependencies, (0.0, np.inf))
    basis.sources[-1].rows = rows
    offset = np.bincount(rows.row, rows.weight, rows.count)
    products = [
        basis.add_product((*basis.get_factors(factor), (square, 1.0))) if is_varying else factor
        for factor, square, is_varying in zip(
            scale.tolist(), squares.tolist(), dependencies.tolist(), strict=True
        )
    ]
    return Terms(np.where(dependencies == 0, -0.5 * offset**2, -0.5), np.array(products, int))


def _extract_bounds(algebra: Algebra, terms: Terms) -> Terms:
    """Split conditions into their parts, and turn those on a single element into its bounds."""
    basis = algebra.basis
    parts: list[Terms] = []
    source_indices = basis.properties["source"][terms.basis_id]
    kept = np.ones(len(source_indices), bool)
    for source_index in np.unique(source_indices[source_indices >= 0]):
        if (condition := basis.sources[source_index].condition) is None:
            continue
        combination = algebra.to_combination(condition[0])
        is_selected = (source_indices == source_index) & (terms.weight > 0)
        undecided = np.broadcast_to(combination.is_varying.any(-1), combination.shape)
        if is_selected.sum() == undecided.sum() and np.all(
            undecided | ((combination.get_offset() != 0) == condition[1])
        ):
            kept &= ~is_selected
            parts.extend(_impose_condition(algebra, *condition))
    return Terms.merge(terms.select(kept), *parts)


def _impose_condition(algebra: Algebra, condition: Variable, truth: bool) -> Iterator[Terms]:
    graph = algebra.graph
    if not isinstance(algebra.to_symbolic(condition), LinearCombination):
        return
    if inverted := graph.match_inputs(condition, "Invert"):
        yield from _impose_condition(algebra, inverted[0], not truth)
    elif parts := graph.match_inputs(condition, *CONJUNCTIONS[truth], *TRANSPARENT_OPS):
        for part in parts:
            yield from _impose_condition(algebra, part, truth)
    elif not _tighten_bounds(algebra, condition, truth):
        for terms, _ in _iterate_terms(as_combination(algebra.build_barrier(condition, truth))):
            yield terms


def _tighten_bounds(algebra: Algebra, condition: Variable, truth: bool) -> bool:
    """Tighten the bounds of elements to satisfy a comparison. Return whether that suffices."""
    basis, sides = algebra.basis, algebra.graph.match_inputs(condition, "LT", "LE", "GT", "GE")
    if not sides:
        return False
    name = algebra.graph.steps[condition].name
    larger, smaller = map(algebra.to_symbolic, sides if (name[0] == "G") == truth else sides[::-1])
    undecided = algebra.to_combination(condition).is_varying.any(-1)
    difference = as_combination(elementwise.subtract(basis, larger, smaller)).mask_elements(
        undecided
    )
    try:
        slope, basis_id = linear.get_single_terms(
            basis,
            LinearCombination.from_arrays(
                difference.shape, difference.weight * difference.is_varying, *difference.arrays[1:]
            ),
        )
    except UnsupportedExpression:
        _tighten_integer_bounds(algebra, difference)
        return False
    arrays = np.broadcast_arrays(slope, basis_id, difference.get_offset())
    slope, basis_id, offset = (x[arrays[1] != ONE] for x in arrays)
    if (basis_id >= len(algebra.variable_of)).any() or algebra.simplex[basis_id].any():
        return False
    # In terms of x or of -x, whichever the comparison bounds from below.
    bound, is_strict = -offset / np.abs(slope), (name[1] == "T") == truth
    integer_bound = np.floor(bound) + 1 if is_strict else np.ceil(bound)
    bound = np.where(basis.properties["is_analytic"][basis_id], bound, integer_bound)
    np.maximum.at(basis.properties["low"], basis_id[slope > 0], bound[slope > 0] + 0.0)
    np.minimum.at(basis.properties["high"], basis_id[slope < 0], 0.0 - bound[slope < 0])
    return True


def _tighten_integer_bounds(algebra: Algebra, difference: LinearCombination) -> None:
    """Given `difference` ≥ 0, its other terms bound each discrete element in it."""
    basis, difference = algebra.basis, difference.merge_terms()
    weight, basis_id, square = np.broadcast_arrays(*difference.arrays)
    is_integer = (
        (basis_id < len(algebra.variable_of))
        & ~basis.properties["is_analytic"][basis_id]
        & (square == ONE)
    )
    is_integer &= weight != 0
    for term in np.flatnonzero(is_integer.reshape(-1, difference.term_count).any(axis=0)):
        others = LinearCombination.from_arrays(
            difference.shape, weight * (np.arange(difference.term_count) != term), basis_id, square
        )
        is_selected = is_integer[..., term]
        slope, x = weight[..., term][is_selected], basis_id[..., term][is_selected]
        bound = np.ceil(
            -linear.compute_bounds(basis, others)[1][is_selected] / np.abs(slope)
            - INTEGER_TOLERANCE
        )
        np.fmax.at(basis.properties["low"], x[slope > 0], bound[slope > 0] + 0.0)
        np.fmin.at(basis.properties["high"], x[slope < 0], 0.0 - bound[slope < 0])
