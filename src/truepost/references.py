"""The ordered list of methods that find a reference posterior."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields, replace
from math import inf

from truepost.core.budget import Budget, BudgetExceeded, get_budget, use_budget
from truepost.core.types import Seed
from truepost.distributions.posterior import Posterior
from truepost.errors import ImproperPosterior, NoExactPosterior, UnresolvedMass
from truepost.problem import Problem
from truepost.verdict.probe import ModelPosterior

# A reference this many times as accurate as the draws widens their standard errors by 5%.
ACCURACY_FACTOR, TYPICAL_ESS_FRACTION = 3, 0.5
# The range of the error, in sds, that a verdict asks for. The work grows as its inverse square.
MIN_TARGET_ERROR, MAX_TARGET_ERROR = 0.004, 0.01
# In nominal seconds: about the time of `pm.sample` on an ordinary model.
DEFAULT_VERDICT_WORK = 8.0
REFERENCE_ACTIVITY = "Finding a reference"

# Returns None if it does not apply, and raises NoExactPosterior with the reason if it fails.
type ReferenceSolver = Callable[[Problem, Seed], Posterior | None]


def solve_exactly(problem: Problem, seed: Seed = None) -> Posterior:
    """Closed form or quadrature, which are deterministic."""
    return problem.compute_exact_posterior()


def solve_by_derivation(problem: Problem, seed: Seed) -> Posterior:
    """Closed form, quadrature or importance sampling, by predicted work; or a textbook's own."""
    if not problem.has_derived_reference:
        return solve_exactly(problem)
    from truepost import derive

    return derive.find_posterior(problem.pymc_model, seed)


def solve_unless_deferred(problem: Problem, seed: Seed) -> Posterior | None:
    """As `solve_by_derivation`, but None where a Laplace proposal is as safe and cheaper."""
    if not problem.has_derived_reference:
        return solve_exactly(problem)
    from truepost import derive
    from truepost.derive.concavity import DerivationDeferred

    try:
        return derive.find_posterior(problem.pymc_model, seed, may_defer=True)
    except DerivationDeferred:
        return None


def solve_by_laplace(problem: Problem, seed: Seed) -> Posterior | None:
    """Importance sampling from a Laplace approximation, for any differentiable model."""
    if not problem.has_derived_reference or problem.pymc_model.discrete_value_vars:
        return None
    from truepost import laplace

    return laplace.estimate_posterior(problem.pymc_model, seed)


@dataclass(frozen=True)
class ScheduledSolver:
    """A `ReferenceSolver` with the conditions under which `solve_problem` runs it.

    Attributes:
        first_attempt_work: A solver that needs more nominal seconds than this yields to the later
            ones, and runs again if they fail and leave it more than this.
        first_attempt: Replaces `solve` in that attempt. By returning None, it defers `solve` until
            the later solvers have failed.
        has_weak_search: Whether it is skipped after an `UnresolvedMass`, since it would miss the
            mass that an earlier solver could not cover.
    """

    solve: ReferenceSolver
    first_attempt_work: float = inf
    first_attempt: ReferenceSolver | None = None
    has_weak_search: bool = False

    def __call__(self, problem: Problem, seed: Seed) -> Posterior | None:
        return self.solve(problem, seed)


# The most accurate first. Laplace's method is the cheaper on large fields, but the derivation
# searches harder for modes.
REFERENCE_SOLVERS: list[ReferenceSolver] = [
    ScheduledSolver(
        solve_by_derivation, first_attempt_work=5.0, first_attempt=solve_unless_deferred
    ),
    ScheduledSolver(solve_by_laplace, has_weak_search=True),
]


def create_verdict_budget(draw_count: int, work_budget: float | None) -> Budget:
    """The budget of a reference against which `draw_count` draws will be tested."""
    draws_error = (TYPICAL_ESS_FRACTION * max(draw_count, 1)) ** -0.5
    target_error = min(max(draws_error / ACCURACY_FACTOR, MIN_TARGET_ERROR), MAX_TARGET_ERROR)
    return Budget(DEFAULT_VERDICT_WORK if work_budget is None else work_budget, target_error)


def solve_problem(
    problem: Problem, seed: Seed, solvers: list[ReferenceSolver] = REFERENCE_SOLVERS
) -> Posterior:
    """The result of the first of `solvers` that succeeds.

    Raises:
        ImproperPosterior: As soon as one solver establishes it.
        NoExactPosterior: With the reason of every solver.
    """
    problem, budget = problem.original, get_budget()
    entries = (x if isinstance(x, ScheduledSolver) else ScheduledSolver(x) for x in solvers)
    attempts = deque((x, x.first_attempt or x.solve, x.first_attempt_work) for x in entries)
    errors: dict[ReferenceSolver, NoExactPosterior] = {}
    while attempts:
        solver, solve, limit = attempts.popleft()
        if solver.has_weak_search and any(map(_has_unresolved_mass, errors.values())):
            continue
        if solver in errors and budget.remaining <= solver.first_attempt_work:
            continue  # It has already failed with more work.
        try:
            with use_budget(budget.restrict(limit)):
                posterior = solve(problem, seed)
        except NoExactPosterior as error:
            errors[solver] = error
            if isinstance(error, ImproperPosterior):
                raise ImproperPosterior(_join_reasons(errors.values())) from None
            if isinstance(error, BudgetExceeded) and limit < inf:
                attempts.append((solver, solver.solve, inf))
            continue
        if posterior is not None:
            return _attach_model(posterior, problem)
        if solve is solver.first_attempt:
            attempts.append((solver, solver.solve, inf))
    is_over_budget = any(isinstance(error, BudgetExceeded) for error in errors.values())
    raise (BudgetExceeded if is_over_budget else NoExactPosterior)(_join_reasons(errors.values()))


def _has_unresolved_mass(error: BaseException | None) -> bool:
    """Whether `error` or any of its causes is an `UnresolvedMass`."""
    while error is not None and not isinstance(error, UnresolvedMass):
        error = error.__cause__
    return error is not None


def _join_reasons(errors: Iterable[NoExactPosterior]) -> str:
    reason = ""
    for message in map(str, errors):
        if message not in reason:
            reason = f"{reason} {message}".lstrip()
    return reason


def _attach_model(posterior: Posterior, problem: Problem) -> Posterior:
    if not problem.has_derived_reference:
        return replace(posterior, load_data=problem.read_data)
    # The data are read now, since `pm.set_data` may change them later.
    data = problem.read_data()
    values = {field.name: getattr(posterior, field.name) for field in fields(Posterior)}
    values["load_data"] = lambda: data
    return ModelPosterior(**values, probe=problem.probe)
