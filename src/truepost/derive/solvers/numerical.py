"""What quadrature and importance sampling share: the unconstrained density and its tail checks."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import product

import numpy as np

from truepost.core.budget import get_budget
from truepost.core.types import Array
from truepost.derive.conditionals.base import CANCELLED_SD, NormalExpressions
from truepost.derive.partition import Part
from truepost.derive.solvers.base import Solver
from truepost.derive.solvers.breakpoints import BreakpointFinder
from truepost.derive.solvers.relabeling import RelabeledModeFinder
from truepost.distributions.base import Marginal
from truepost.errors import ImproperPosterior, NoExactPosterior, UnresolvedMass
from truepost.graph.costs import OPERATION_COST
from truepost.graph.scan import count_body_calls
from truepost.numerics.bijectors import IntervalBijector
from truepost.numerics.tail_analysis import DivergentTail, TailProfiles

# The operation count that one integral may spend, which takes some tens of seconds.
MAX_WORK = 3e10
# The cost model, in nominal seconds, fitted to the applied benchmark models. It counts each unit of
# `Part.work` and each point; and for each batch, the remainder, each conditional and each op call
# in a loop. The costs of a point and a batch include the algorithm that requests them.
POINT_COST = 2e-6
BATCH_COST, CONDITIONAL_COST, LOOP_CALL_COST = 1e-3, 3e-4, 8e-6
# Unconstrained values at which a tail is probed. The square of exp(300) is still finite.
TAIL_PROBES = np.array([16, 20, 24, 30, 45, 70, 150, 300])
# The values at which the exponent of a power-law tail is measured, and the error of that exponent.
POWER_LAW_PROBES, POWER_LAW_TOLERANCE = 10.0 ** np.array([20, 40, 80, 150]), 1e-6
# A steeper tail is exponential or Gaussian.
MAX_POWER_LAW_EXPONENT = 1e6
# A decrease in the log density below this, between two tail probes, is rounding error.
ROUNDING_TOLERANCE = 1e-9
# The offset that moves a tail probe off any line of symmetry through the initial point.
PROBE_JITTER = 0.1
# A plateau varies by less than the first over three tail probes, and the second over all.
PLATEAU_NEAR_TOLERANCE, PLATEAU_FAR_TOLERANCE = 1e-4, 1e-2
# The points, at increasing distances from the initial one, at which propriety is tested.
PROPRIETY_PROBE_COUNT = 8
# The density must be computable one unit beyond these quantiles of each coordinate.
EXTREME_PROBABILITIES = (1e-5, 1 - 1e-5)
# The extremes of this many draws leave out a mass below the error that quadrature may have.
CANCELLATION_DRAWS = 10_000
# A tail is flat if the log density falls by less than this over the last FLAT_TAIL_LENGTH units.
FLAT_TAIL_TOLERANCE, FLAT_TAIL_LENGTH = 0.1, 4


class NumericalSolver(Solver):
    """A solver over coordinates: the unconstrained continuous elements, then the discrete ones.

    Attributes:
        continuous, discrete: Indices into `integrated`.
    """

    def __init__(self, part: Part) -> None:
        super().__init__(part)
        properties = self.algebra.basis.properties[self.integrated]
        self.continuous = np.flatnonzero(properties["is_analytic"])
        self.discrete = np.flatnonzero(~properties["is_analytic"])
        steps, variable_of = self.algebra.graph.steps.values(), self.algebra.variable_of
        exponents = {step.inputs[0] for step in steps if step.name == "Exp"}
        is_log_scale = np.array(
            [variable_of[x].leaf in exponents for x in self.integrated.tolist()]
        )
        self.bijector = IntervalBijector(properties["low"], properties["high"], is_log_scale)[
            self.continuous
        ]
        initial = self.algebra.initial_point[self.integrated]
        self._initial = np.append(
            self.bijector.unconstrain_finite(initial[self.continuous]), initial[self.discrete]
        )

    def constrain(self, coordinates: Array) -> Array:
        """The values of the integrated elements. Both arrays are shaped (n, d)."""
        points, count = np.empty(coordinates.shape), len(self.continuous)
        points[:, self.continuous] = self.bijector.constrain(coordinates[:, :count])
        points[:, self.discrete] = coordinates[:, count:]
        return points

    def compute_log_target(self, coordinates: Array) -> Array:
        """The unnormalized log density of the coordinates, shaped (n,). It charges the budget."""
        get_budget().spend(self.estimate_work(len(coordinates)), self._description)
        jacobian = self.bijector.compute_log_jacobian(coordinates[:, : len(self.continuous)])
        return self.compute_log_marginal(self.constrain(coordinates))[0] + jacobian.sum(axis=1)

    def marginalize_normal(self, expressions: NormalExpressions) -> Marginal | None:
        if self._has_point_mass(expressions) or self._has_cancelled_mass(expressions):
            return None
        return super().marginalize_normal(expressions)

    def _has_point_mass(self, expressions: NormalExpressions) -> bool:
        """Whether an indicator sets the sd of an expression to zero at some typical point."""
        if not expressions.may_be_degenerate:
            return False
        return not (expressions.moments(self.constrain(self._typical_coordinates))[1] > 0).all()

    def _has_cancelled_mass(self, expressions: NormalExpressions) -> bool:
        """Whether the sd of an expression is lost to rounding on a non-negligible mass."""
        if not expressions.may_cancel:
            return False
        draws = self._draw_integrated(CANCELLATION_DRAWS, np.random.default_rng(0), 1.0)
        extremes = draws[np.append(draws.argmin(axis=0), draws.argmax(axis=0))]
        return bool((expressions.moments(extremes)[1] == CANCELLED_SD).any())

    @property
    def tail_profiles(self) -> TailProfiles | None:
        """The profiles of the solved distribution, whose points hold every coordinate."""
        return None

    @property
    def _typical_coordinates(self) -> Array:
        """Points that represent the solved distribution, shaped (n, d)."""
        return self._initial[None]

    def estimate_work(self, point_count: float, batch_count: float = 1) -> float:
        """The nominal seconds of evaluating the density at `point_count` points in all."""
        point_cost = POINT_COST + OPERATION_COST * self.part.work
        return point_count * point_cost + batch_count * self._batch_cost

    @cached_property
    def _batch_cost(self) -> float:
        graph = self.algebra.graph
        loop_call_count = sum(
            count_body_calls(step.node, graph.base_values[step.inputs[0]])
            for step in graph.steps.values()
            if step.name == "Scan"
        )
        conditional_cost = CONDITIONAL_COST * len(self.conditionals)
        return BATCH_COST + conditional_cost + LOOP_CALL_COST * loop_call_count

    @cached_property
    def _description(self) -> str:
        return f"The {self.method} of {self.messages.format_names(self.integrated)}"

    @cached_property
    def _default_starts(self) -> Array:
        """The initial point and the origin, in the continuous coordinates."""
        start = self._initial[: len(self.continuous)]
        return np.unique([start, np.zeros_like(start)], axis=0) if len(start) else np.empty((1, 0))

    @cached_property
    def _breakpoints(self) -> BreakpointFinder:
        return BreakpointFinder(
            self.part, self.continuous, self.bijector, self.constrain, self._initial
        )

    def _find_search_starts(self) -> Array:
        starts = np.vstack([self._default_starts, self._breakpoints.find_joint_maxima()])
        return self._relabeling.extend_starts(starts)

    @cached_property
    def _relabeling(self) -> RelabeledModeFinder:
        return RelabeledModeFinder(self, self.compute_log_target, self.constrain)

    def _format_axis(self, axis: int) -> str:
        return self.messages.format_element(self.integrated[self.continuous[axis]])

    def _build_tail_error(self, axis: int, sign: int, is_improper: bool) -> NoExactPosterior:
        direction = f"{self._format_axis(axis)} {'rises' if sign > 0 else 'falls'}"
        if is_improper and self.messages.parameterized.model_graph.has_flat_prior():
            return ImproperPosterior(
                "The posterior is improper: its density does not decay fast enough to have a "
                f"finite integral as {direction}."
            )
        return UnresolvedMass(
            f"The posterior still has mass as {direction} past the point where it can be computed."
        )

    @contextmanager
    def _verify_divergence(self) -> Iterator[None]:
        """Downgrade a `DivergentTail` to `NoExactPosterior`, unless it is established."""
        try:
            yield
        except DivergentTail as error:
            if self._is_improper(error.axis, error.sign):
                raise
            raise self._build_tail_error(error.axis, error.sign, is_improper=False) from error

    def _is_improper(self, axis: int, sign: int) -> bool:
        """Whether a tail that does not decay within the floating-point range has infinite mass.

        A proper prior can decay arbitrarily late. It takes an unbounded factor to overcome one,
        and then the density must not decrease at all, along a line through a random point.
        """
        parameterized, count = self.messages.parameterized, len(self.continuous)
        latent = self.algebra.variable_of[self.integrated[self.continuous[axis]]]
        rv = next(rv for rv, candidate in parameterized.latents.items() if candidate is latent)
        if parameterized.is_flat(rv):
            return not self._has_late_decay(axis, sign)
        point = self._initial.copy()
        point[:count] += np.random.default_rng(0).uniform(-PROBE_JITTER, PROBE_JITTER, count)
        log_densities = self._probe_tail(point, axis, sign)[1:]
        is_nondecreasing = np.isfinite(log_densities[:2]).all() and not np.any(
            np.diff(log_densities[np.isfinite(log_densities)]) < -ROUNDING_TOLERANCE
        )
        return bool(is_nondecreasing and parameterized.model_graph.may_be_improper())

    @np.errstate(all="ignore")
    def _has_late_decay(self, axis: int, sign: int) -> bool:
        """Whether the density is an integrable power of a coordinate, beyond the tail profiles."""
        probes = np.tile(self._initial, (len(POWER_LAW_PROBES), 1))
        probes[:, axis] = sign * POWER_LAW_PROBES
        slopes = np.diff(self.compute_log_target(probes)) / np.diff(np.log(POWER_LAW_PROBES))
        # With more coordinates, the density may decay along this axis but not along a ridge.
        is_integrable = slopes < -1 - POWER_LAW_TOLERANCE
        if len(self.continuous) > 1:
            is_integrable &= np.abs(slopes) < MAX_POWER_LAW_EXPONENT
        return bool(is_integrable[np.isfinite(slopes)][-1:].any())

    @np.errstate(all="ignore")
    def _probe_tail(self, point: Array, axis: int, sign: int) -> Array:
        """The log density with one coordinate of `point` moved to each of `sign * TAIL_PROBES`."""
        probes = np.tile(point, (len(TAIL_PROBES), 1))
        probes[:, axis] = sign * TAIL_PROBES
        return self.compute_log_target(probes)

    @np.errstate(all="ignore")
    def _require_proper_conditionals(self) -> None:
        """Raise if a conditional is improper for all values of the integrated elements."""
        count = len(self.continuous)
        noise = np.random.default_rng(0).normal(size=(PROPRIETY_PROBE_COUNT, count))
        probes = np.tile(self._initial, (len(noise), 1))
        probes[:, :count] = self._default_starts[0] + noise * np.arange(len(noise))[:, None]
        points = self.constrain(probes)
        is_in_support = np.isfinite(self.part.remainder(points)[0])
        for conditional in self.conditionals if is_in_support.any() else ():
            self._require_proper(conditional, points[is_in_support])

    @np.errstate(invalid="ignore")
    def _require_no_plateau(self) -> None:
        """Raise if the density is constant along a tail for as far as it can be computed."""
        start = np.append(self._default_starts[0], self._initial[len(self.continuous) :])
        for axis, sign in product(range(len(self.continuous)), (-1, 1)):
            log_densities = self._probe_tail(start, axis, sign)
            changes = np.abs(log_densities - log_densities[0])
            if (
                (changes[:3] < PLATEAU_NEAR_TOLERANCE).all()
                and not (changes > PLATEAU_FAR_TOLERANCE).any()
                and self._is_improper(axis, sign)
            ):
                raise self._build_tail_error(axis, sign, is_improper=True)

    @np.errstate(all="ignore")
    def _require_computable_tails(self, coordinates: Array, weights: Array) -> None:
        """Raise if the mass extends to where a conditional is lost to rounding error."""
        for axis in range(len(self.continuous)) if self.conditionals else ():
            order = np.argsort(coordinates[:, axis])
            extremes = order[np.searchsorted(np.cumsum(weights[order]), EXTREME_PROBABILITIES)]
            for extreme, sign in zip(extremes, (-1, 1), strict=True):
                probes = np.tile(coordinates[extreme], (3, 1))
                probes[:, axis] += sign * np.array([1, 0, -FLAT_TAIL_LENGTH])
                outside, boundary, inside = self.compute_log_target(probes)
                is_in_support = np.isfinite(self.part.remainder(self.constrain(probes[:1]))[0, 0])
                if np.isnan(outside) and is_in_support:
                    is_flat = boundary > inside - FLAT_TAIL_TOLERANCE
                    raise self._build_tail_error(
                        axis, sign, is_flat and self._is_improper(axis, sign)
                    )

    def _inflate_tails(self, coordinates: Array, tail_inflation: float) -> Array:
        """The values of the elements, after scaling `coordinates` in place about their median."""
        continuous = coordinates[:, : len(self.continuous)]
        if tail_inflation != 1:
            continuous += (tail_inflation - 1) * (continuous - np.median(continuous, axis=0))
        return self.constrain(coordinates)
