"""Adaptive quadrature of a posterior over a few scalars, or of many with one scalar each."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import prod

import numpy as np
from numpy.typing import ArrayLike

from truepost.core.grouping import rank_within
from truepost.core.types import Array
from truepost.distributions.base import ArrayFunction, Marginal
from truepost.distributions.empirical import Empirical
from truepost.distributions.integrated import MixtureMarginal, TransformedMarginal
from truepost.distributions.mixture import FiniteMixture
from truepost.distributions.posterior import Draw, Posterior
from truepost.errors import NoExactPosterior
from truepost.numerics.quadrature.compression import build_mixture, prune_nodes
from truepost.numerics.quadrature.convergence import Solution, solve_integrals
from truepost.numerics.quadrature.moments import Moments
from truepost.numerics.quadrature.rule import QuadratureRule
from truepost.numerics.subsampled_mixture import ConditionalDistribution, MixtureSubsampler, Nodes
from truepost.numerics.tail_analysis import TailProfiles
from truepost.numerics.target import MAX_EVALUATIONS, Target, replace_nan_with_neg_inf

MAX_COORDINATES = 4
MAX_STATES = 1_000_000
# The fraction of a target error that the subsampling of a mixture may use.
_MIXTURE_ERROR_FRACTION = 0.3


def _identity(x: Array) -> Array:
    return x


@np.errstate(all="ignore")
def integrate(
    log_density: ArrayFunction,
    start: ArrayLike,
    *,
    discrete: Sequence[ArrayLike] = (),
    names: Sequence[str] = (),
    landmarks: Array | None = None,
    limit: int = MAX_EVALUATIONS,
    batch: int = 8192,
    target_error: float | None = None,
) -> Integral:
    """Integrate a density over up to four real coordinates, and sum it over discrete ones.

    Args:
        log_density: From points shaped (n, d + k) to (n,): the d real coordinates, then the values
            of the k discrete variables. It returns -inf outside the support, and must not raise,
            however extreme the point.
        start: An initial point shaped (d,), or several shaped (m, d), possibly far from a mode.
        discrete: The values that each discrete variable takes.
        names: A name for each column, for messages.
        landmarks: Candidate locations of narrow modes along each coordinate, shaped (d, any).
        limit: The maximum number of evaluations.
        batch: The maximum number of points in one call of `log_density`.
        target_error: An error, in sds, that suffices for the moments and CDFs. By default they
            have full accuracy.

    Raises:
        ImproperPosterior: The integral is infinite.
        NoExactPosterior: It did not converge within the limit.
    """
    starts = np.atleast_2d(np.asarray(start, float))
    dimension = starts.shape[1]
    values = [np.asarray(each, float) for each in discrete]
    names = list(names) or [f"coordinate {i}" for i in range(dimension + len(values))]
    label, count = ", ".join(names), prod(map(len, values))
    if dimension > MAX_COORDINATES or count > MAX_STATES:
        raise NoExactPosterior(
            f"Quadrature takes at most {MAX_COORDINATES} scalars and {MAX_STATES:,} discrete "
            f"states, but {label} make {dimension} and {count:,}."
        )
    states = np.array(np.meshgrid(*values, indexing="ij")).reshape(len(values), count).T
    breakpoints = None if landmarks is None else landmarks[None]
    target = Target(
        lambda x, state: log_density(np.hstack([x, states[state]])),
        limit,
        batch,
        label,
        breakpoints,
    )
    if not dimension:
        log_masses = replace_nan_with_neg_inf(target(np.empty((count, 0)), np.arange(count)))
        if log_masses.max() == -np.inf:
            raise NoExactPosterior(f"No value of {label} with a finite density was found.")
        return Integral(states, log_masses, None, label)
    problem_index = np.repeat(np.arange(count), len(starts))
    starts = np.tile(starts, (count, 1))
    solution = solve_integrals(
        target, starts, problem_index, names[:dimension], is_joint=True, target_error=target_error
    )
    log_masses = np.full(count, -np.inf)
    log_masses[solution.problems] = solution.integrals[0].log_mass
    return Integral(states, log_masses, solution, label)


class Integral:
    """A posterior computed by `integrate`.

    Attributes:
        log_mass: The log of the integral.
        error: The estimated error of the log mass, and of means and sds in sds.
        evaluations: How many times the density was evaluated.
        points: The nodes, shaped (n, d + k).
        weights: Their normalized weights, shaped (n,).
    """

    def __init__(
        self, states: Array, log_masses: Array, solution: Solution | None, label: str
    ) -> None:
        self._states, self._solution = states, solution
        self.log_mass = float(np.logaddexp.reduce(log_masses))
        self._state_probabilities = np.exp(log_masses - self.log_mass)
        if solution is None:
            self.error, self.evaluations = 0.0, len(states)
            has_mass = self._state_probabilities > 0
            self.points, self.weights = states[has_mass], self._state_probabilities[has_mass]
            self.explanation = f"Summed over the {len(states):,} states of {label}."
        else:
            self.error, self.evaluations = solution.error, solution.target.evaluations
            self.points, self.weights = self._get_nodes(solution.rules[0])
            self.explanation = f"Integrated over {label} on {len(self.weights):,} adaptive nodes."

    def posterior(self, marginals: Mapping[str, Marginal], draw: Draw) -> Posterior:
        """The posterior of named variables, for a density that includes all its constants."""
        error, explanation = self.error, [self.explanation]
        return Posterior(
            marginals,
            draw,
            "quadrature",
            self.log_mass,
            error,
            np.inf,
            explanation,
            log_evidence_error=error,
        )

    @property
    def tail_profiles(self) -> TailProfiles | None:
        """The tail profiles, with the discrete states appended to their points."""
        if self._solution is None:
            return None
        tails = self._solution.tails
        states = self._states[self._solution.problems[tails.problem_index], None]
        states = states.repeat(tails.points.shape[1], axis=1)
        return replace(tails, points=np.concatenate([tails.points, states], axis=2))

    def _append_states(self, points: Array, state: Array) -> Array:
        return np.hstack([points, self._states[state]])

    def _get_nodes(self, rule: QuadratureRule) -> Nodes:
        assert self._solution is not None
        points = self._append_states(rule.points, self._solution.problems[rule.problem_index])
        return points, np.exp(rule.log_weights)

    @np.errstate(all="ignore")
    def draw(self, n: int, rng: np.random.Generator) -> Array:
        """Joint, independent points, shaped (n, d + k)."""
        if self._solution is None:
            return self.points[rng.choice(len(self.points), n, p=self.weights)]
        return self._get_nodes(self._solution.draw(n, rng))[0]

    @np.errstate(all="ignore")
    def marginal(
        self, column: int, forward: ArrayFunction = _identity, inverse: ArrayFunction = _identity
    ) -> Marginal:
        """The distribution of a monotone map of one column."""
        solution, dimension = self._solution, self.points.shape[1] - self._states.shape[1]
        if solution is None or column >= dimension:
            values = forward(self._states[:, column - dimension])
            return Empirical(values, self._state_probabilities, np.inf)
        moments = partial(self._compute_moments, lambda x: (forward(x[:, column]), np.zeros(1)))
        integral = solution.integrals[column]
        if len(integral.log_mass) == 1:
            return TransformedMarginal(integral.tables[0], np.array(0), forward, inverse, moments)
        probabilities = np.exp(integral.log_mass - np.logaddexp.reduce(integral.log_mass))
        lines, weights = prune_nodes(np.arange(len(probabilities)), probabilities)
        components = TransformedMarginal(integral.tables[0], lines, forward, inverse, moments)
        mixture = FiniteMixture(components, weights)
        return MixtureMarginal((), False, lambda: (mixture, np.inf), moments)

    @np.errstate(all="ignore")
    def derived(self, function: ArrayFunction) -> Marginal:
        """The distribution of any function from points to arrays shaped (n, ...)."""
        if self._solution is None:
            return Empirical(function(self.points), self.weights, np.inf)
        points, weights = self._get_nodes(self._solution.qmc_points)
        moments = partial(self._compute_moments, lambda x: (function(x), np.zeros(1)), True)
        return Empirical(function(points), weights, find_moments=moments)

    @np.errstate(all="ignore")
    def mixture(self, law: ConditionalDistribution) -> Marginal:
        """The distribution of a variable, given its conditional at points, shaped (n, ...)."""
        example = law(self.points[[self.weights.argmax()]])

        def compute_conditional_moments(points: Array) -> tuple[Array, Array]:
            marginal = law(points)
            return np.broadcast_to(marginal.mean(), marginal.shape), marginal.sd()

        moments = partial(self._compute_moments, compute_conditional_moments)
        build = partial(self._build_mixture, law)
        return MixtureMarginal(example.shape[1:], example.discrete, build, moments)

    def _build_mixture(self, conditional: ConditionalDistribution) -> tuple[FiniteMixture, float]:
        solution = self._solution
        if solution is None:
            nodes = self.points, self.weights
            return build_mixture(conditional, [nodes, nodes], lambda: nodes)[0], np.inf
        if self._subsampler and (marginal := self._subsampler.build_marginal(conditional)):
            return marginal.build_mixture()
        rules = map(self._get_nodes, solution.iterate_refined_rules())
        mixture, is_resolved = build_mixture(
            conditional, rules, lambda: self._get_nodes(solution.qmc_points)
        )
        return mixture, np.inf if is_resolved else float(1 / (mixture.weights @ mixture.weights))

    @cached_property
    def _subsampler(self) -> MixtureSubsampler | None:
        """It compares two rules, to detect a conditional that their nodes do not resolve."""
        solution = self._solution
        # One coordinate has few nodes, and a subsample may omit a discrete state.
        if not (solution and solution.target_error) or len(solution.names) < 2 or self._states.size:
            return None
        node_sets = [prune_nodes(*self._get_nodes(rule)) for rule in solution.rules[:2]]
        return MixtureSubsampler(node_sets, np.inf, _MIXTURE_ERROR_FRACTION * solution.target_error)

    def _compute_moments(
        self,
        conditional: Callable[[Array], tuple[Array, Array]],
        may_be_discontinuous: bool = False,
    ) -> tuple[Array, Array]:
        def evaluate_flat(points: Array) -> tuple[Array, Array]:
            mean, sd = conditional(points)
            mean = np.asarray(mean, float)
            sd = np.broadcast_to(sd, mean.shape)
            return mean.reshape(len(mean), -1), sd.reshape(len(mean), -1)

        if self._solution is None:
            means, sds = evaluate_flat(self.points)
            mean = self.weights @ means
            return mean, np.sqrt(self.weights @ ((means - mean) ** 2 + sds**2))
        result = Moments(
            self._solution,
            lambda points, state: evaluate_flat(self._append_states(points, state)),
            may_be_discontinuous,
        )
        return result.mean, result.sd


@np.errstate(all="ignore")
def integrate_each(
    log_density: Callable[[Array, Array], Array],
    start: ArrayLike,
    *,
    name: str = "each element",
    landmarks: Array | None = None,
    limit: int = 10 * MAX_EVALUATIONS,
    batch: int = 2**16,
) -> Integrals:
    """Integrate many independent densities, each over the real line.

    Args:
        log_density: From flat arrays of positions and of element numbers to log densities.
        start: An initial point for each element.
        landmarks: Candidate locations of narrow modes, shaped (element, any).
    """
    starts = np.asarray(start, float).reshape(-1, 1)
    breakpoints = None if landmarks is None else landmarks[:, None]
    target = Target(lambda x, index: log_density(x[:, 0], index), limit, batch, name, breakpoints)
    solution = solve_integrals(target, starts, np.arange(len(starts)), [name], is_joint=False)
    if len(solution.problems) < len(starts):
        raise NoExactPosterior(f"For some elements of {name}, no finite density was found.")
    return Integrals(solution)


@dataclass
class Integrals:
    """Independent posteriors computed by `integrate_each`."""

    solution: Solution

    @property
    def log_mass(self) -> Array:
        return self.solution.log_total

    @property
    def error(self) -> float:
        return self.solution.error

    @property
    def explanation(self) -> str:
        nodes = len(self.solution.rules[0].problem_index) // len(self.log_mass)
        return f"Integrated over {self.solution.names[0]}, on about {nodes} nodes an element."

    @np.errstate(all="ignore")
    def draw(self, n: int, rng: np.random.Generator) -> Array:
        """Independent draws, shaped (n, element)."""
        count = len(self.log_mass)
        line = np.broadcast_to(np.arange(count)[:, None], (count, n))
        table = self.solution.integrals[0].tables[0]
        return table.invert(line, rng.random((count, n)), steps=4)[0].T

    @np.errstate(all="ignore")
    def marginal(
        self,
        forward: ArrayFunction = _identity,
        inverse: ArrayFunction = _identity,
        shape: tuple[int, ...] | None = None,
    ) -> Marginal:
        """The marginal of a monotone map of each element. The maps act on arrays (..., *shape)."""
        count = len(self.log_mass)
        line = np.arange(count).reshape(count if shape is None else shape)

        def compute_conditional_moments(points: Array, element: Array) -> tuple[Array, Array]:
            row = rank_within(element)
            padded = np.zeros((row.max() + 1, count))
            padded[row, element] = points[:, 0]
            values = forward(padded.reshape(-1, *line.shape)).reshape(padded.shape)
            return values[row, element, None], np.zeros((len(row), 1))

        def compute_moments() -> tuple[Array, Array]:
            result = Moments(self.solution, compute_conditional_moments)
            return result.mean, result.sd

        table = self.solution.integrals[0].tables[0]
        return TransformedMarginal(table, line, forward, inverse, compute_moments)
