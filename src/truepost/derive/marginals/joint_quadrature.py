"""Quadrature over the few elements that an expression depends on."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from truepost import analytic
from truepost.core.types import Array
from truepost.derive.conditionals.base import Factorized
from truepost.derive.joint import JointPosterior
from truepost.derive.solvers.base import match_elements
from truepost.derive.solvers.quadrature import QuadratureSolver
from truepost.distributions.base import Marginal
from truepost.distributions.composite import ConcatenatedMarginal
from truepost.errors import NoExactPosterior
from truepost.numerics.bijectors import IntervalBijector
from truepost.numerics.quadrature.integral import Integral

# A narrow mode with a twentieth of the mass or more contains one of these quantiles.
BREAKPOINT_PROBABILITIES = np.linspace(0.025, 0.975, 20)
# A missed mass below this, plus a multiple of the quadrature error, moves no moment noticeably.
MASS_TOLERANCE, ERROR_SAFETY_FACTOR = 1e-5, 10
# A pair of elements that needs more evaluations is sampled instead.
MAX_EVALUATIONS = 300_000


def find_quantile_breakpoints(marginal: Marginal, bijector: IntervalBijector) -> Array:
    """Unconstrained values at which to look for modes, shaped (element, quantile)."""
    return bijector.unconstrain(marginal.quantile(BREAKPOINT_PROBABILITIES[:, None])).T


def require_unit_mass(log_mass: Array | float, error: float) -> None:
    """Raise NoExactPosterior if the quadrature of a normalized density missed a mode."""
    if not np.all(np.abs(log_mass) < MASS_TOLERANCE + ERROR_SAFETY_FACTOR * error):
        raise NoExactPosterior("The quadrature of a normalized marginal density did not sum to 1.")


@dataclass
class JointQuadrature:
    """An integral, with the map from its nodes to the values of `elements`."""

    integral: Integral
    elements: Array
    constrain: Callable[[Array], Array]


class QuadratureFinder:
    """Finds and caches a `JointQuadrature` for each set of elements."""

    def __init__(self, joint: JointPosterior) -> None:
        self.joint = joint
        self._cache: dict[bytes, JointQuadrature | None] = {}

    def find_solver(self, elements: Array) -> QuadratureSolver | None:
        """The solver whose quadrature rule covers all `elements`."""
        solvers = (x for x in self.joint.solvers if isinstance(x, QuadratureSolver))
        return next((x for x in solvers if np.isin(elements, x.integrated).all()), None)

    def find_quadrature(self, elements: Array) -> JointQuadrature | None:
        key = elements.tobytes()
        if key not in self._cache:
            self._cache[key] = None
            with suppress(NoExactPosterior):
                self._cache[key] = self._integrate_elements(elements)
        return self._cache[key]

    def _integrate_elements(self, elements: Array) -> JointQuadrature | None:
        if solver := self.find_solver(elements):
            return JointQuadrature(solver.integral, solver.integrated, solver.constrain)
        properties = self.joint.algebra.basis.properties[elements]
        if len(elements) > 2 or not properties["is_analytic"].all():
            return None
        if not (factorized := self._factorize_pair(elements) or self._join_independent(elements)):
            return None
        marginal, combine = factorized
        bijector = IntervalBijector(properties["low"], properties["high"])

        def compute_log_density(u: Array) -> Array:
            log_densities = marginal.log_density(bijector.constrain(u))
            return (log_densities + bijector.compute_log_jacobian(u)).sum(axis=1)

        integral = analytic.integrate(
            compute_log_density,
            bijector.unconstrain_finite(marginal.quantile(0.5)),
            landmarks=find_quantile_breakpoints(marginal, bijector),
            limit=MAX_EVALUATIONS,
            target_error=self.joint.target_error,
        )
        require_unit_mass(integral.log_mass, integral.error)
        return JointQuadrature(integral, elements, lambda u: combine(bijector.constrain(u)))

    def _factorize_pair(self, elements: Array) -> Factorized | None:
        """Two dependent elements of one conditional that is conditioned on nothing."""
        for solver in (x for x in self.joint.solvers if not len(x.integrated)):
            for conditional in solver.conditionals:
                if len(columns := match_elements(elements, conditional.elements)[1]) == 2:
                    return conditional.factorize_pair(columns)
        return None

    def _join_independent(self, elements: Array) -> Factorized | None:
        segments = []
        for solver in self.joint.solvers:
            count = np.isin(elements, solver.elements).sum()
            if count and (
                solver.effective_size < np.inf or (count > 1 and not solver.is_factorized)
            ):
                return None
            segments += list(solver.iterate_marginals(elements))
        segments += self.joint.iterate_constant_priors(elements)
        is_complete = sum(len(indices) for indices, _ in segments) == len(elements)
        return (ConcatenatedMarginal(elements.shape, segments), np.asarray) if is_complete else None
