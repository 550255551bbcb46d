"""Derive the joint posterior of a model graph, or raise `NoExactPosterior` with the reason."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
from pytensor.graph.basic import Variable

from truepost.core.budget import BudgetExceeded, get_budget, use_budget
from truepost.core.types import Array, Seed
from truepost.derive.concavity import DerivationDeferred, prefers_laplace
from truepost.derive.conditionals import CONDITIONALS, VARIABLE_CONDITIONALS
from truepost.derive.conditionals.base import SymbolicDensity, VariableConditional
from truepost.derive.conditionals.gaussian import MAX_DENSE_SIZE, Gaussian
from truepost.derive.innovations import parameterize_by_states
from truepost.derive.joint import JointPosterior
from truepost.derive.messages import MessageFormatter
from truepost.derive.partition import INTEGRATED, Partition
from truepost.derive.solvers import SOLVERS, select_solver
from truepost.derive.solvers.audit import solve_and_audit
from truepost.derive.solvers.base import Solver
from truepost.derive.solvers.selection import OVERRUN_FACTOR, PartPlan, get_preferred_work
from truepost.derive.symbolic import linear_combination as linear
from truepost.derive.symbolic.algebra import Algebra
from truepost.derive.symbolic.basis_functions import ONE
from truepost.derive.symbolic.linear_combination import UnsupportedExpression
from truepost.derive.symbolic.log_density import collect_terms
from truepost.errors import ImproperPosterior, NoExactPosterior
from truepost.graph.model_graph import ModelGraph, ParameterizedGraph
from truepost.numerics.importance.sampler import MAX_DIMENSION

# Quadrature in up to this many dimensions is cheap, so there is no reason to ignore bounds.
MAX_CHEAP_DIMENSION = 2
# Bounds are ignored if the mass outside them is below this, and each is this many sds out.
MAX_OUTSIDE_MASS, MIN_BOUND_Z_SCORE = 1e-9, 6
# Up to this many non-Gaussian innovations stay as written, which suits importance sampling.
MAX_SAMPLED_INNOVATIONS = 200
# Ordinary groups take up to five times their predicted work. Beyond this multiple of it, and this
# many nominal seconds, sampling every group effect is tried first.
GROUP_OVERRUN_FACTOR, MIN_GROUP_WORK_LIMIT = 10, 12.0


def derive_exact(model_graph: ModelGraph) -> JointPosterior:
    """The posterior by the deterministic solvers."""
    try:
        return _derive_in_either_form(model_graph, is_greedy=False)
    except NoExactPosterior:
        if not _has_greedy_alternative(model_graph):
            raise
    return _derive_in_either_form(model_graph, is_greedy=True)


def _derive_in_either_form(model_graph: ModelGraph, is_greedy: bool) -> JointPosterior:
    """The states of a recursion cannot resolve a tiny step size, whereas its innovations can."""
    derivation = Derivation(model_graph, is_greedy)
    attempts = [derivation.solve_exactly]
    if 0 < derivation.state_count <= MAX_DENSE_SIZE:
        attempts.append(
            lambda: Derivation(model_graph, is_greedy, uses_states=False).solve_exactly()
        )
    return _solve_first(attempts)


def derive_by_cost(model_graph: ModelGraph, seed: Seed, may_defer: bool = False) -> JointPosterior:
    """The posterior by the method of the lowest predicted work for each part."""
    if _has_greedy_alternative(model_graph) and (
        joint := _try_cheaply(lambda: Derivation(model_graph, is_greedy=False).solve_exactly())
    ):
        return joint
    derivation = Derivation(model_graph, is_greedy=True)
    return derivation.solve_by_cost(np.random.default_rng(seed), may_defer)


def _has_greedy_alternative(model_graph: ModelGraph) -> bool:
    return any(
        x.find_candidates(model_graph, (), False) != x.find_candidates(model_graph, (), True)
        for x in VARIABLE_CONDITIONALS
    )


def _try_cheaply(solve: Callable[[], JointPosterior | None]) -> JointPosterior | None:
    """The result of `solve`, or None if it fails or takes more work than sampling would."""
    with use_budget(get_budget().restrict(OVERRUN_FACTOR * get_preferred_work())):
        try:
            return solve()
        except NoExactPosterior:
            return None


def derive_by_importance(model_graph: ModelGraph, seed: Seed) -> JointPosterior:
    """The posterior with importance sampling in place of every joint quadrature."""
    derivation = Derivation(model_graph, is_greedy=True)
    solvers = [x for x in SOLVERS if x.method != "quadrature" or x.is_factorized]
    rng = np.random.default_rng(seed)
    return _solve_first([partial(derivation.solve, x, solvers, rng) for x in derivation.partitions])


def _solve_first(attempts: Sequence[Callable[[], JointPosterior]]) -> JointPosterior:
    """The result of the first attempt that succeeds. Otherwise raise the first one's error."""
    first, *others = attempts
    try:
        return first()
    except NoExactPosterior as error:
        for attempt in () if isinstance(error, ImproperPosterior) else others:
            with suppress(NoExactPosterior):
                return attempt()
        raise


def _solve_with_limit(
    first: Callable[[], JointPosterior], limit: float, second: Callable[[], JointPosterior]
) -> JointPosterior:
    """As `_solve_first`, but `first` may exceed `limit` nominal seconds only after `second`."""
    budget = get_budget()

    def solve_within_limit() -> JointPosterior:
        with use_budget(budget.restrict(limit)):
            return first()

    if budget.remaining <= limit:
        return _solve_first([first, second])
    with suppress(BudgetExceeded):
        return _solve_first([solve_within_limit, second])
    return first()


class Derivation:
    """The symbolic log density of a model, and its partition.

    Args:
        is_greedy: Whether the variable conditionals eliminate every variable that they can.
        uses_states: Whether the states of a recursion may replace its innovations.
    """

    def __init__(self, model_graph: ModelGraph, is_greedy: bool, uses_states: bool = True) -> None:
        self.model_graph, self.is_greedy = model_graph, is_greedy
        # Candidates that a variable conditional rejected, and simplexes that are not conjugate.
        self._excluded: set[Variable] = set()
        self._transformed: set[Variable] = set()
        self._uses_states = uses_states
        while not self._try_analysis():
            pass
        self.messages = MessageFormatter(self.parameterized, self.algebra)

    @property
    def state_count(self) -> int:
        """The number of elements of the variables that hold the states of recursions."""
        variables = {rv for x in self.parameterized.substitutions for rv in x.leaves}
        return sum(self.parameterized.latents[rv].size for rv in variables)

    def solve_exactly(self) -> JointPosterior:
        return self._solve_without_bounds() or self.solve(self.partition, _list_exact_solvers())

    def solve_by_cost(self, seed: Seed, may_defer: bool = False) -> JointPosterior:
        """Solve each part by its `PartPlan`, if the budget covers the predicted work of all."""
        if joint := _try_cheaply(self._solve_without_bounds):
            return joint
        options, errors = [], []
        for partition in self.partitions:
            try:
                options.append(
                    [PartPlan(x, SOLVERS) for x in partition.iterate_parts(self.messages)]
                )
            except NoExactPosterior as error:
                errors.append(error)
        if not options:
            raise errors[0]
        # Sampling every group effect is less accurate, so it comes first only to save much work.
        options.sort(key=lambda x: max(sum(plan.min_work for plan in x), get_preferred_work()))
        if may_defer and any(x.prefers_sampling for x in options[0]) and self._prefers_laplace():
            raise DerivationDeferred("A Laplace proposal is predicted to be cheaper.")
        attempts = [partial(self._solve_plans, plans, seed) for plans in options]
        if len(options) == 1:
            return attempts[0]()
        predicted_work = sum(plan.min_work for plan in options[0])
        limit = max(GROUP_OVERRUN_FACTOR * predicted_work, MIN_GROUP_WORK_LIMIT)
        return _solve_with_limit(attempts[0], limit, attempts[1])

    def _prefers_laplace(self) -> bool:
        """Only for a verdict on group effects, and never where propriety needs the derivation."""
        target_error = get_budget().target_error
        if target_error is None or not self.partition.has_numerical_conditional:
            return False
        if self.conditionals or self.model_graph.may_be_improper():
            return False
        return prefers_laplace(self.partition.density, target_error)

    @property
    def partitions(self) -> list[Partition]:
        """The partition, and if it has a numerical conditional, then the one without."""
        if not self.partition.has_numerical_conditional or (
            self.partition.max_dimension > MAX_DIMENSION
        ):
            return [self.partition]
        density = replace(self.partition.density, numerical_elements=np.zeros(0, int))
        return [self.partition, Partition(density)]

    def _solve_plans(self, plans: Sequence[PartPlan], seed: Seed) -> JointPosterior:
        if len(plans) > 1:
            get_budget().require(sum(x.min_work for x in plans), "Integrating the model's parts")
        return self._join([plan.solve(seed) for plan in plans])

    def _solve_without_bounds(self) -> JointPosterior | None:
        """Bounds, as from wide uniform priors, can be ignored if no mass lies outside them."""
        density, dimension = self.partition.density, self.partition.max_dimension
        properties = self.algebra.basis.properties[density.elements]
        is_bounded = np.isfinite(properties["low"]) | np.isfinite(properties["high"])
        if dimension <= MAX_CHEAP_DIMENSION or not is_bounded.any():
            return None
        relaxed = Partition(replace(density, ignore_bounds=True))
        with suppress(NoExactPosterior):
            if relaxed.max_dimension < dimension and _is_within_bounds(
                joint := self.solve(relaxed, _list_exact_solvers())
            ):
                return joint
        return None

    def solve(
        self, partition: Partition, solvers: Sequence[type[Solver]], seed: Seed = None
    ) -> JointPosterior:
        """Solve each part with the first of `solvers` that accepts it."""
        selected = [select_solver(part, solvers) for part in partition.iterate_parts(self.messages)]
        get_budget().require(sum(x.predict_work() for x in selected), "Integrating the model")
        for index, solver in enumerate(selected):
            try:
                selected[index] = solve_and_audit(solver, seed)
            except NoExactPosterior as error:
                # Sampling follows a failed exact derivation, whose error has named the causes.
                if isinstance(error, ImproperPosterior | BudgetExceeded) or seed is not None:
                    raise
                raise solver.part.build_error(str(error)) from error
        return self._join(selected)

    def _join(self, solvers: Sequence[Solver]) -> JointPosterior:
        return JointPosterior(
            self.parameterized, self.algebra, solvers, self.conditionals, self.constant
        )

    def _try_analysis(self) -> bool:
        """Build the partition, or extend `_excluded` or `_transformed` and return False."""
        if not self._eliminate_variables():
            return False
        parameterized, latents = self.parameterized, self.parameterized.latents
        replaced = {rv for conditional in self.conditionals for rv in conditional.replaces}
        eliminated = {rv: x for x in self.conditionals for rv in x.variables}
        expressions = [term for rv, term in parameterized.terms.items() if rv not in replaced]
        expressions += [*parameterized.jacobians, *[t for x in self.conditionals for t in x.terms]]
        self.algebra = algebra = Algebra(parameterized.graph, list(latents.values()))
        try:
            with np.errstate(all="ignore"):
                constraints = [c for x in self.conditionals for c in x.build_constraints(algebra)]
                # A constraint from a child truncates the distribution of its parent.
                if constrained := self._find_dependencies(constraints) & eliminated.keys():
                    self._excluded |= {eliminated[rv].variables[0] for rv in constrained}
                    return False
                terms = collect_terms(algebra, [*expressions, *constraints])
        except UnsupportedExpression:
            raise NoExactPosterior("The model has too many distinct terms to analyse.") from None
        self.constant = float(terms.weight[terms.basis_id == ONE].sum())
        elements = {
            rv: algebra.elements[x].ravel() for rv, x in latents.items() if rv not in eliminated
        }
        self._require_mass(terms.weight, elements)
        # Only the solvers analyze tails, so they keep the elements whose mass may be infinite.
        normalized = [ids for rv, ids in elements.items() if not parameterized.is_flat(rv)]
        density = SymbolicDensity(algebra, terms, _concatenate_ids(elements.values()))
        self.partition = Partition(
            replace(density, numerical_elements=_concatenate_ids(normalized))
        )
        if self._has_few_non_gaussian_states(elements):
            self._uses_states = False
            return False
        simplexes = {
            rv
            for rv, ids in elements.items()
            if latents[rv].is_simplex and INTEGRATED in self.partition.assignment[ids]
        }
        self._transformed |= simplexes
        return not simplexes

    def _has_few_non_gaussian_states(self, elements: dict[Variable, Array]) -> bool:
        variables = {rv for x in self.parameterized.substitutions for rv in x.leaves}
        states = _concatenate_ids(elements[rv] for rv in variables)
        is_gaussian = self.partition.assignment[states] == CONDITIONALS.index(Gaussian) + 1
        return len(states) <= MAX_SAMPLED_INNOVATIONS and not is_gaussian.all()

    def _eliminate_variables(self) -> bool:
        """Build the variable conditionals, or exclude the rejected candidates and return False."""
        candidates = [
            x.find_candidates(self.model_graph, self._excluded, self.is_greedy)
            for x in VARIABLE_CONDITIONALS
        ]
        drawn_later = set[Variable]().union(*candidates)
        parameterize = parameterize_by_states if self._uses_states else ParameterizedGraph
        self.parameterized = parameterize(self.model_graph, drawn_later, self._transformed)
        self.conditionals: list[VariableConditional] = []
        for conditional_type, variables in zip(VARIABLE_CONDITIONALS, candidates, strict=True):
            drawn_later = drawn_later.difference(variables)
            built = {
                rv: conditional_type.build(self.parameterized, rv, drawn_later) for rv in variables
            }
            if rejected := {rv for rv, conditional in built.items() if conditional is None}:
                self._excluded |= rejected
                return False
            self.conditionals += filter(None, built.values())
        return True

    def _find_dependencies(self, expressions: Sequence[Variable]) -> set[Variable]:
        """The free variables that the symbolic form of any of `expressions` depends on."""
        algebra, latents = self.algebra, set()
        for expression in expressions:
            set_ids = linear.find_dependencies(algebra.basis, algebra.to_combination(expression))
            latents |= {algebra.variable_of[x] for x in algebra.basis.get_elements(set_ids)}
        return {rv for rv, latent in self.parameterized.latents.items() if latent in latents}

    def _require_mass(self, weights: Array, elements: dict[Variable, Array]) -> None:
        for rv, ids in elements.items():
            properties = self.algebra.basis.properties[ids]
            low, high = properties["low"], properties["high"]
            if np.any((low > high) | (properties["is_analytic"] & (low == high))):
                raise NoExactPosterior(
                    f"No value of {rv.name} agrees with both its prior and the data."
                )
        if not np.isfinite(weights).all():
            names = ", ".join(
                rv.name
                for rv, term in self.parameterized.terms.items()
                if not np.isfinite(self.algebra.to_combination(term).weight).all()
            )
            raise NoExactPosterior(
                f"The density of {names or 'the model'} is zero or undefined for all values of "
                "the free variables. Look for data or parameters that are out of range."
            )


def _concatenate_ids(arrays: Iterable[Array]) -> Array:
    return np.concatenate([np.zeros(0, int), *arrays])


def _list_exact_solvers() -> list[type[Solver]]:
    return [x for x in SOLVERS if x.method != "importance sampling"]


def _is_within_bounds(joint: JointPosterior) -> bool:
    """Whether the mass outside the bounds that the conditionals ignored is negligible."""
    properties, outside_mass = joint.algebra.basis.properties, 0.0
    is_bounded = np.isfinite(properties["low"]) | np.isfinite(properties["high"])
    for solver in joint.solvers:
        for conditional in (x for x in solver.conditionals if x.ignores_bounds):
            elements = conditional.elements[is_bounded[conditional.elements]]
            for indices, marginal in solver.iterate_marginals(elements):
                low, high = (properties[x][elements[indices]] for x in ("low", "high"))
                outside_mass += np.sum(marginal.cdf(low) + 1 - marginal.cdf(high))
                # A heavy tail can hold much of a variance and almost none of the mass.
                distance = np.minimum(marginal.mean() - low, high - marginal.mean())
                outside_mass += np.any(~(distance > MIN_BOUND_Z_SCORE * marginal.sd()))
    return outside_mass < MAX_OUTSIDE_MASS
