"""Solve a part by the method with the lowest predicted work, with the other as a fallback."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf

from truepost.core.budget import BudgetExceeded, get_budget, use_budget
from truepost.core.types import Seed
from truepost.derive.partition import Part
from truepost.derive.solvers.audit import solve_and_audit
from truepost.derive.solvers.base import Solver
from truepost.errors import ImproperPosterior, NoExactPosterior, UnresolvedMass

# Quadrature is the more accurate method, so it is preferred up to this work, in nominal seconds.
# The second limit applies when the budget has a `target_error`, which sampling reaches too.
MAX_PREFERRED_WORK, MAX_PREFERRED_WORK_WITH_TARGET = 2.0, 1.0
# A first attempt at quadrature ends at this multiple of its predicted or its preferred work.
OVERRUN_FACTOR = 3


@dataclass
class Attempt:
    """One run of a solver, which may spend `limit` nominal seconds."""

    solver_type: type[Solver]
    predicted_work: float
    limit: float = inf


class PartPlan:
    """The attempts to solve `part`, in order.

    Args:
        solver_types: From the most accurate to the least.

    Raises:
        NoExactPosterior: No solver accepts the part.
    """

    def __init__(self, part: Part, solver_types: Sequence[type[Solver]]) -> None:
        self.part = part
        # By whether the method is Monte Carlo: the first solver that accepts, or the last reason.
        accepted: dict[bool, Attempt] = {}
        self._reasons: dict[bool, str] = {}
        for solver_type in solver_types:
            if (is_sampled := solver_type.method == "importance sampling") in accepted:
                continue
            if isinstance(result := solver_type.accept(part), str):
                self._reasons[is_sampled] = result
                continue
            self._reasons.pop(is_sampled, None)
            accepted[is_sampled] = Attempt(solver_type, result.predict_work())
            if result.is_factorized or result.method == "closed form":
                break
        if not accepted:
            raise self._build_error()
        self.attempts = list(accepted.values())
        if len(accepted) > 1:
            self.attempts = _order_attempts(accepted[False], accepted[True])

    @property
    def min_work(self) -> float:
        return min(attempt.predicted_work for attempt in self.attempts)

    @property
    def prefers_sampling(self) -> bool:
        return self.attempts[0].solver_type.method == "importance sampling"

    def solve(self, seed: Seed) -> Solver:
        """The solver of the first attempt that succeeds.

        Raises:
            BudgetExceeded: An attempt that might have succeeded did not fit the budget.
            NoExactPosterior: Every method failed, with the reason of each.
        """
        budget, names = get_budget(), self.part.messages.format_names(self.part.integrated)
        failed: set[type[Solver]] = set()
        unaffordable: set[type[Solver]] = set()
        cause: UnresolvedMass | None = None
        for attempt in (x for x in self.attempts if x.solver_type not in failed):
            # A failed attempt may have left state in its solver.
            solver = attempt.solver_type.accept(self.part)
            assert isinstance(solver, Solver)
            try:
                budget.require(attempt.predicted_work, f"The {solver.method} of {names}")
                with use_budget(budget.restrict(attempt.limit)):
                    return solve_and_audit(solver, seed)
            except ImproperPosterior:
                raise
            except NoExactPosterior as error:
                self._reasons[solver.method == "importance sampling"] = str(error)
                cause = error if isinstance(error, UnresolvedMass) else cause
                (unaffordable if isinstance(error, BudgetExceeded) else failed).add(type(solver))
        error_type = BudgetExceeded if unaffordable - failed else NoExactPosterior
        raise error_type(str(self._build_error())) from cause

    def _build_error(self) -> NoExactPosterior:
        reasons = dict.fromkeys(reason for _, reason in sorted(self._reasons.items()))
        return self.part.build_error(" ".join(reasons))


def get_preferred_work() -> float:
    """The work up to which quadrature is preferred to sampling, in nominal seconds."""
    has_target = get_budget().target_error is not None
    return MAX_PREFERRED_WORK_WITH_TARGET if has_target else MAX_PREFERRED_WORK


def _order_attempts(quadrature: Attempt, sampling: Attempt) -> list[Attempt]:
    """Quadrature that is predicted to be cheap runs first, under a limit, and last without it."""
    if quadrature.predicted_work > max(get_preferred_work(), sampling.predicted_work):
        return [sampling, quadrature]
    limit = OVERRUN_FACTOR * max(quadrature.predicted_work, get_preferred_work())
    return [Attempt(quadrature.solver_type, quadrature.predicted_work, limit), sampling, quadrature]
