"""The conditional of groups that are integrated numerically."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import numpy as np

from truepost.core.budget import get_budget
from truepost.core.types import Array
from truepost.derive.conditionals.base import (
    EMPTY_POINT,
    Candidates,
    NumericalConditional,
    Pilot,
    SymbolicDensity,
)
from truepost.derive.conditionals.groups import accuracy, structure
from truepost.derive.conditionals.groups.block import Block
from truepost.derive.conditionals.groups.density import BoundDensity, GroupDensity
from truepost.derive.symbolic.algebra import Algebra
from truepost.derive.symbolic.evaluation import iterate_chunks
from truepost.derive.symbolic.log_density import Terms
from truepost.distributions.base import Marginal
from truepost.distributions.finite import FiniteDiscrete
from truepost.graph.costs import OPERATION_COST
from truepost.numerics.groups.counts import CountIntegrator
from truepost.numerics.groups.integrator import Estimate

# In dimensions of quadrature. A closed form for the same elements is cheaper, and so is joint
# quadrature over fewer than `MIN_GROUP_COUNT` more scalars.
ELEMENT_COST, FIXED_COST = 1e-6, structure.MIN_GROUP_COUNT - 1
# With more scalars left, importance sampling takes too many evaluations of all the groups.
MAX_INTEGRATED = 24
# Before calibration, the error allowed in the summed log integrals.
PILOT_TOLERANCE = 0.1
# In a tail, the error may reach this fraction of the deficit in the outer log density.
TAIL_TOLERANCE_FRACTION = 0.02
# Beyond this deficit, an outer point has negligible mass.
NEGLIGIBLE_DEFICIT = 40
# The largest total variation distance of a group's draws from its conditional distribution.
MAX_DRAW_ERROR = 1e-3
# A draw takes about this many evaluations of a group, by dimension, and these further operations
# for each element.
DRAW_NODES, ELEMENT_DRAW_WORK = {1: 80, 2: 150, 3: 400}, 80


class Grouped(NumericalConditional):
    """Groups of up to three continuous elements, or of one count with no upper bound."""

    draw_order = 2

    def __init__(self, algebra: Algebra, integrated: Array, terms: Terms, elements: Array) -> None:
        self.elements, self.blocks = elements, []
        for members in structure.split_groups(algebra, terms, elements):
            own = terms.select(structure.find_term_groups(algebra, terms.basis_id, members) >= 0)
            self.blocks.append(Block(GroupDensity.from_terms(algebra, integrated, own, members)))
        self.name = " and ".join(map(_describe_block, self.blocks))
        self.size = max(x.density.size * x.integrator.count_nodes(0) for x in self.blocks)
        self.work = int(sum(x.work for x in self.blocks))
        self.has_marginals = not len(integrated) and all(x.full.is_count for x in self.blocks)
        self._pilot: Pilot | None = None
        self._tolerance = PILOT_TOLERANCE

    @classmethod
    def find_candidates(cls, density: SymbolicDensity) -> Candidates:
        return Candidates(
            structure.find_group_elements(density),
            lambda *arguments: [cls(density.algebra, *arguments)],
            cost=ELEMENT_COST,
            fixed_cost=FIXED_COST,
            max_integrated=MAX_INTEGRATED,
            is_joint=True,
        )

    @np.errstate(all="ignore")
    def calibrate(self, pilot: Pilot, tolerance: float) -> None:
        self._pilot, self._tolerance = pilot, tolerance / len(self.blocks)
        for block in self.blocks:
            with _charge_work(self.blocks):
                accuracy.calibrate_block(block, pilot.points, pilot.unconstrain, self._tolerance)
        self.work = int(sum(x.work for x in self.blocks))

    @np.errstate(all="ignore")
    def measure_error(self, points: Array, weights: Array) -> float:
        errors, missed_mass = np.zeros(len(points)), 0.0
        with _charge_work(self.blocks):
            for block, bound, estimate in self._integrate_blocks(points):
                error, draw_error = accuracy.measure_errors(block, bound, estimate, self._tolerance)
                errors += error
                missed_mass += accuracy.measure_missed_mass(block, points, estimate)
                if weights @ draw_error > MAX_DRAW_ERROR:
                    return np.inf
        return float(np.sqrt(weights @ errors**2)) + missed_mass

    @property
    def table_work(self) -> float:
        """The operations that precede the first draw at a point."""
        tables = [x.density.node_work * DRAW_NODES[x.integrator.dimension] for x in self.blocks]
        return self.work + sum(tables)

    @property
    def draw_work(self) -> float:
        return self.table_work + ELEMENT_DRAW_WORK * len(self.elements)

    @property
    def audit_size(self) -> int:
        return 2 * min(accuracy.COMPARED_POINTS[x.integrator.dimension] for x in self.blocks)

    def compute_log_mass(self, points: Array) -> tuple[Array, Array]:
        value, magnitude = np.zeros((2, len(points)))
        # The solver has charged the typical work.
        with _charge_work(self.blocks, len(points) * self.work):
            for block, _, estimate in self._integrate_blocks(points):
                value += block.multiplicity @ estimate.log_mass
                magnitude += block.multiplicity @ np.abs(estimate.log_mass)
        return value, magnitude

    def compute_log_density(self, points: Array, x: Array) -> Array:
        points = np.broadcast_to(points, (len(x), points.shape[1]))
        total = np.empty(len(x))
        for chunk in iterate_chunks(len(x), max(block.full.size for block in self.blocks)):
            total[chunk] = -self.compute_log_mass(points[chunk])[0]
            for block in self.blocks:
                values = x[chunk].T[np.searchsorted(self.elements, block.members)][:, None]
                total[chunk] += block.full.bind(points[chunk]).sum_terms(values)[0].sum(axis=0)
        return total

    @np.errstate(all="ignore")
    def draw(self, points: Array, n: int, rng: np.random.Generator, tail_inflation: float) -> Array:
        x, repeats = np.empty((len(self.elements), n)), n // len(points)
        for block, bound, estimate in self._center_blocks(points):
            counts = block.multiplicity * repeats
            if tail_inflation == 1:
                draws = block.integrator.draw(bound, estimate, counts, rng)
            else:
                draws = block.integrator.draw_probes(estimate, counts, rng, tail_inflation)
            draws = block.expand_draws(draws.reshape(len(draws), -1, n))
            x[np.searchsorted(self.elements, block.members)] = draws
        return x.T

    @cached_property
    def distinct_columns(self) -> Array:
        """For each element, its index among the elements of the distinct groups."""
        columns, offset = np.empty(len(self.elements), int), 0
        for block in self.blocks:
            shape = block.density.members.shape
            distinct = offset + np.arange(np.prod(shape)).reshape(shape)
            rows = np.searchsorted(self.elements, block.members)
            columns[rows], offset = distinct[:, block.distinct_index], offset + distinct.size
        return columns

    @np.errstate(all="ignore")
    def draw_distinct(self, points: Array, repeats: int, rng: np.random.Generator) -> Array:
        """Stratified draws of distinct continuous groups, shaped (column, point, repeats).

        `distinct_columns` maps elements to columns. Only the marginal of each group is correct:
        different groups share their strata.
        """
        x = np.empty((self.distinct_columns.max() + 1, len(points), repeats))
        for chunk in iterate_chunks(len(points), max(self.size, len(x) * repeats)):
            columns = []
            for block, bound, estimate in self._center_blocks(points[chunk]):
                dimension, count = block.density.members.shape
                counts = np.full(count, repeats)
                draws = block.integrator.draw_stratified(bound, estimate, counts, rng)
                draws = block.density.constrain(draws.reshape(dimension, 1, count, -1))
                columns.append(draws.reshape(dimension * count, repeats, -1))
            x[:, chunk] = np.concatenate(columns).swapaxes(1, 2)
        return x

    @np.errstate(all="ignore")
    def compute_moments(self, points: Array) -> tuple[Array, Array]:
        moments = np.empty((2, len(self.elements), len(points)))
        for chunk in iterate_chunks(len(points), self.size):
            for block, bound, estimate in self._integrate_blocks(points[chunk]):
                values = block.integrator.compute_moments(
                    bound, estimate, block.density.constrain, block.density.is_log_concave
                )
                rows = np.searchsorted(self.elements, block.members)
                moments[:, rows, chunk] = values[:, :, block.distinct_index]
        return moments[0].T, moments[1].T

    @np.errstate(all="ignore")
    def build_marginal(self, points: Array, columns: Array) -> Marginal:
        """Only for counts that are conditioned on nothing."""
        [(block, bound, estimate)] = self._integrate_blocks(EMPTY_POINT)
        assert isinstance(block.integrator, CountIntegrator)
        first, probabilities = block.integrator.tabulate(bound, estimate)
        groups = block.distinct_index[columns]
        low = block.density.constrain(first[None, None])[0, 0, groups]
        return FiniteDiscrete(low.T, probabilities[:, groups].T)

    def label_components(self) -> Array:
        labels = self.elements.copy()
        for block in self.blocks:
            labels[np.searchsorted(self.elements, block.members)] = block.members[0]
        return labels

    def _center_blocks(self, points: Array) -> Iterator[tuple[Block, BoundDensity, Estimate]]:
        """As `_integrate_blocks`, but only as accurate as draws need."""
        levels = [block.coarse_level for block in self.blocks]
        if None in levels:
            yield from self._integrate_blocks(points)
            return
        for block, level in zip(self.blocks, levels, strict=True):
            bound = block.density.bind(points)
            yield block, bound, block.integrate_once(bound, points, level or 0)[0]

    def _integrate_blocks(self, points: Array) -> Iterator[tuple[Block, BoundDensity, Estimate]]:
        """Each block's tolerance depends on the outer density, which includes the other blocks."""
        bounds = [block.density.bind(points) for block in self.blocks]
        estimates = [
            x.integrate_once(y, points, x.settings.level)
            for x, y in zip(self.blocks, bounds, strict=True)
        ]
        tolerance, is_negligible = np.full(len(points), self._tolerance), np.ones(len(points), bool)
        if self._pilot:
            deficit = self._pilot.compute_deficit(points)
            for block, (estimate, _) in zip(self.blocks, estimates, strict=True):
                deficit -= block.multiplicity @ (estimate.log_mass + np.minimum(estimate.error, 1))
            # An error matters in proportion to the outer density. The root allows for volume.
            deficit = np.fmax(deficit, 0)
            tail = np.minimum(tolerance * np.exp(deficit / 2), TAIL_TOLERANCE_FRACTION * deficit)
            tolerance, is_negligible = np.maximum(tolerance, tail), deficit > NEGLIGIBLE_DEFICIT
        for block, bound, (estimate, has_failed) in zip(
            self.blocks, bounds, estimates, strict=True
        ):
            block.refine(bound, estimate, has_failed, tolerance, is_negligible)
            yield block, bound, estimate


@contextmanager
def _charge_work(blocks: list[Block], prepaid: float = 0.0) -> Iterator[None]:
    """Charge the budget for the operations of `blocks` beyond `prepaid`."""
    before = sum(x.density.operation_count for x in blocks)
    yield
    excess = sum(x.density.operation_count for x in blocks) - before - prepaid
    get_budget().spend(OPERATION_COST * max(excess, 0), "Quadrature by group")


def _describe_block(block: Block) -> str:
    dimension, count = block.members.shape
    if block.full.is_count:
        return "a sum over a window of its values"
    return f"quadrature over {count:,} groups of {dimension}"
