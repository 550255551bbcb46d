"""Whether E exp(p x) diverges in a tail of the integrated scalars.

Given those scalars, a normal x has log E exp(p x) = p mean + (p sd)² / 2. That can outgrow their
log density far beyond every node and draw, as for a new group's rate under an exponential scale.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from pytensor.graph.basic import Variable

from truepost.core.types import Array
from truepost.derive.conditionals.base import NumericalConditional
from truepost.derive.marginals.closed_form import Strategies
from truepost.derive.solvers.numerical import NumericalSolver
from truepost.derive.symbolic import linear_combination as linear
from truepost.numerics.tail_analysis import TailProfiles

# The powers p that are tested. The first two decide the mean and the sd of exp(x).
TESTED_POWERS = np.array([1, 2, 0.5, 3, 4, 6, 8])
# An x that is not known to be normal is drawn this often at each point, or less often if that
# would exceed the number of values.
_DRAW_LIMITS, _MAX_DRAWN_VALUES = (200, 1000), 1_000_000
# A sampled variance is uncertain by this many standard errors.
_STANDARD_ERRORS = 3.5
# A step is ignored if its log mass and log factor cancel to within this fraction.
_CANCELLATION_TOLERANCE = 1e-6
# A profile whose log mass drops by this much ended in a light tail, not at a bound of the support.
_LIGHT_TAIL_DROP = 1e4
# An exponent whose conditional sd grows by a smaller factor is left to the nodes or the draws.
_MIN_SD_GROWTH = 30.0
# The ratio of the mean to the sd is 0 for a normal effect, and 1.32 for a half-normal one.
_ONE_SIDED_RATIO = 0.7
# The largest draw is 1.32 sds above the mean of a negated half-normal x, and over this many above
# that of a normal x, except with probability 1e-4.
_MIN_UPPER_SCORE = 1.7


class ExponentialTails(Strategies):
    @np.errstate(all="ignore")
    def classify_powers(self, exponent: Variable, sign: int = 1) -> Array:
        """Whether E exp(sign p x) is infinite, and whether it may be: (2, power, element)."""
        size = self.graph.base_values[exponent].size
        result = np.zeros((2, len(TESTED_POWERS), size), bool)
        for solver, tails in self._iterate_profiles(exponent):
            is_known = tails.log_masses > -np.inf
            points = solver.constrain(tails.points[is_known])
            mean, sd = np.full((2, *is_known.shape, size), np.nan)
            moments = self._compute_normal_moments(exponent, solver, points)
            if moments is None:
                moments = self._sample_moments(exponent, solver, points, sign)
            mean[is_known], sd[is_known], relative_error = moments
            has_growth = (sd > _MIN_SD_GROWTH * np.fmin.reduce(sd[:, 0])).any(axis=1)
            if relative_error and any(
                isinstance(x, NumericalConditional) for x in solver.conditionals
            ):
                # Along a location, the data truncate such an effect, which is then far from normal.
                has_growth &= np.isfinite(solver.bijector.low)[tails.axis, None]
            if not has_growth.any():
                continue
            drop = tails.log_masses[:, 0] - tails.log_masses.min(1, where=is_known, initial=np.inf)
            tails = replace(tails, is_unbounded=tails.is_unbounded | (drop > _LIGHT_TAIL_DROP))
            for index, power in enumerate(TESTED_POWERS):
                lower, upper = (
                    has_growth
                    & _classify_factor(tails, sign * power * mean + scale * (power * sd) ** 2 / 2)
                    for scale in (1 - relative_error, 1 + relative_error)
                )
                # A sampled x may not be normal, so its divergence is never established.
                result[0, index] |= lower[0].any(axis=0) & (relative_error == 0)
                result[1, index] |= (lower | upper).any(axis=(0, 1))
        return result

    def _iterate_profiles(
        self, exponent: Variable
    ) -> Iterator[tuple[NumericalSolver, TailProfiles]]:
        """The solvers on whose integrated scalars the conditional sd of `exponent` may depend."""
        combination = self.algebra.to_combination(exponent)
        elements = self.basis.get_elements(linear.find_dependencies(self.basis, combination))
        has_prior = not self.joint.priors.keys().isdisjoint(self.graph.leaves[exponent])
        for solver in (x for x in self.joint.solvers if isinstance(x, NumericalSolver)):
            is_relevant = has_prior or np.isin(elements, solver.elements).any()
            if not is_relevant or np.isin(elements, solver.integrated).all():
                continue
            if (tails := solver.tail_profiles) and (tails.log_masses > -np.inf).any():
                yield solver, tails

    def _compute_normal_moments(
        self, exponent: Variable, solver: NumericalSolver, points: Array
    ) -> tuple[Array, Array, float] | None:
        """The exact conditional mean and sd, shaped (point, element), and their error of zero."""
        size = self.graph.base_values[exponent].size
        rows = self.select_rows(exponent, np.arange(size))
        elements = self.basis.get_elements(linear.find_dependencies(self.basis, rows))
        if not np.isin(elements, solver.elements).all():
            return None
        for conditional in solver.conditionals:
            is_relevant = np.isin(elements, conditional.elements).any()
            normal = conditional.find_normal_expressions(rows) if is_relevant else None
            if normal and len(normal.rows) == size:
                mean, sd = normal.moments(points)
                return mean, sd, 0.0
        return None

    def _sample_moments(
        self, exponent: Variable, solver: NumericalSolver, points: Array, sign: int
    ) -> tuple[Array, Array, float]:
        """The conditional mean and sd from draws, and the relative error of the variance."""
        size, element_count = self.graph.base_values[exponent].size, len(self.algebra.variable_of)
        cost = len(points) * max(size, element_count, solver.part.size)
        count = int(np.clip(_MAX_DRAWN_VALUES / cost, *_DRAW_LIMITS))
        flat = np.zeros((count, element_count))
        for other in (x for x in self.joint.solvers if x is not solver):
            flat[:, other.elements] = other.draw(count, np.random.default_rng(other.elements))
        numerical = [x for x in solver.conditionals if isinstance(x, NumericalConditional)]
        numerical_moments = [x.compute_moments(points) for x in numerical]
        mean, sd = np.empty((2, len(points), size))
        evaluate = None
        for index, point in enumerate(points):
            # Common random numbers keep the sampling error constant along a profile.
            rng = np.random.default_rng(0)
            flat[:, solver.integrated] = point
            for conditional in (x for x in solver.conditionals if x not in numerical):
                flat[:, conditional.elements] = conditional.draw(point[None], count, rng, 1.0)
            for conditional, (means, sds) in zip(numerical, numerical_moments, strict=True):
                noise = rng.standard_normal((count, len(conditional.elements)))
                flat[:, conditional.elements] = means[index] + sds[index] * noise
            try:
                leaves = self.joint.complete_draws(flat, rng)
                evaluate = evaluate or self.graph.build_function([exponent], leaves)
                values = evaluate(leaves)[0].reshape(-1, size)
            except ValueError, IndexError:
                # At an extreme point, a parameter of a prior can round to an invalid value.
                values = np.full((1, size), np.nan)
            mean[index], sd[index] = values.mean(axis=0), values.std(axis=0)
            upper_range = (sign * (values - mean[index])).max(axis=0)
            sd[index, upper_range < _MIN_UPPER_SCORE * sd[index]] = np.nan
        if numerical:
            # The data bound such an effect on one side, as for a group with only zero counts.
            sd[sign * mean < -_ONE_SIDED_RATIO * sd] = np.nan
        return mean, sd, _STANDARD_ERRORS * np.sqrt(2 / count)


def _classify_factor(tails: TailProfiles, log_factor: Array) -> Array:
    """`classify_integral` as one array, without the steps that are lost to cancellation."""
    terms = tails.log_masses[..., None] + log_factor
    is_cancelled = np.abs(terms) < _CANCELLATION_TOLERANCE * np.abs(log_factor)
    return np.array(tails.classify_integral(np.where(is_cancelled, np.nan, log_factor)))
