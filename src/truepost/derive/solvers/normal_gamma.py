"""A Gaussian block whose precision is one gamma variable: the normal-gamma distribution."""

from collections.abc import Iterator
from functools import cached_property
from typing import Self

import numpy as np
from scipy import stats

from truepost.core.types import Array, Seed
from truepost.derive.conditionals.base import (
    EMPTY_POINT,
    Conditional,
    NormalExpressions,
    NormalMoments,
    draw_inflated,
)
from truepost.derive.conditionals.conjugate import Conjugate, find_family, find_usages
from truepost.derive.conditionals.gaussian import Gaussian
from truepost.derive.partition import Part
from truepost.derive.solvers.base import EPSILON, Solver
from truepost.derive.solvers.quadrature import QuadratureSolver
from truepost.derive.symbolic.log_density import Terms
from truepost.distributions.base import Marginal, Standard
from truepost.distributions.composite import Pieces
from truepost.distributions.generalized_gamma import PowerGamma

UNIT_SCALE = np.ones((1, 1))
# The terms of a gamma log density are at most about this many times its shape parameter.
MAGNITUDE_PER_SHAPE = 30


class NormalGammaSolver(QuadratureSolver):
    """The marginals are Student-t. Only a nonlinear Deterministic needs the quadrature rule."""

    method = "closed form"

    def __init__(self, part: Part, gaussian: Gaussian, scale: Conjugate, constant: float) -> None:
        super().__init__(part)
        self.gaussian, self.scale, self.constant = gaussian, scale, constant

    @classmethod
    def accept(cls, part: Part) -> Self | str:
        match part.integrated.tolist(), part.conditionals:
            case [x], [Gaussian(has_constant_matrix=True) as gaussian]:
                algebra, precision = part.algebra, int(gaussian.scales[0])
            case _:
                return "The part is not one Gaussian block with one scale."
        factors = algebra.basis.get_factors(precision)
        if (gaussian.scales != precision).any() or [factor for factor, _ in factors] != [x]:
            return "The precision is not proportional to a power of the scale."
        power, count, qr = factors[0][1], len(gaussian.elements), gaussian.factorize(UNIT_SCALE)
        gaussian_terms = Terms(
            np.array([-power * count / 2, -qr.residual[0] / 2]),
            np.array([algebra.basis.add_log(x), precision]),
        )
        terms = Terms.merge(part.terms, gaussian_terms)
        usages, non_conjugate = find_usages(algebra, terms)
        usages[x].powers.add(power)
        family = find_family(algebra, x, usages[x])
        if non_conjugate or family is None or family.name != "gamma":
            return "The precision does not have a gamma prior."
        scale = Conjugate(algebra, np.zeros(0, int), terms, {x: usages[x]}, family)
        return cls(part, gaussian, scale, count / 2 * np.log(2 * np.pi) - float(qr.log_det[0]))

    def predict_work(self) -> float:
        return 0.0

    def solve(self, seed: Seed) -> None:
        self._require_proper(self.gaussian, UNIT_SCALE)
        self._require_proper(self.scale, EMPTY_POINT)
        self.log_mass = self.constant + float(self.scale.compute_log_mass(EMPTY_POINT)[0][0])

    @cached_property
    def gamma(self) -> PowerGamma:
        """The marginal of the scale, shaped (1,)."""
        marginal = self.scale.build_marginal(EMPTY_POINT, np.arange(1))
        assert isinstance(marginal, PowerGamma)
        return PowerGamma(marginal.count[0], marginal.rate[0], marginal.power)

    def explain(self) -> Iterator[str]:
        yield from Solver.explain(self)
        names = self.messages.format_names(self.integrated)
        yield f"{names}: {self.scale.name}, with those integrated out."

    def compute_log_marginal(self, points: Array) -> tuple[Array, Array]:
        with np.errstate(all="ignore"):
            value = self.log_mass + self.gamma.log_density(points)[:, 0]
        return value, EPSILON * (np.abs(value) + MAGNITUDE_PER_SHAPE * self.gamma.count[0])

    def marginalize_normal(self, expressions: NormalExpressions) -> Marginal | None:
        if expressions.has_constant_weights and not self._has_point_mass(expressions):
            return self._build_student_t(expressions.moments)
        return super().marginalize_normal(expressions)

    def _marginalize_conditional(self, conditional: Conditional, columns: Array) -> Marginal:
        return self._build_student_t(self.gaussian.build_moments(columns))

    def _build_student_t(self, compute_moments: NormalMoments) -> Marginal:
        mean, sd = compute_moments(UNIT_SCALE)
        scale = sd[0] * np.sqrt(self.gamma.rate / self.gamma.count)
        return Standard(stats.t, 2 * self.gamma.count[0], mean[0], scale)

    def _iterate_integrated_marginals(self, columns: Array) -> Pieces:
        gamma = self.gamma
        marginal = PowerGamma(gamma.count[columns], gamma.rate[columns], gamma.power)
        yield np.arange(len(columns)), marginal

    def _draw_integrated(self, n: int, rng: np.random.Generator, tail_inflation: float) -> Array:
        return draw_inflated(self.gamma, (n, 1), rng, tail_inflation)
