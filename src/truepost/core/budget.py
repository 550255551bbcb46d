"""A deterministic limit on the work of finding a reference, and the accuracy that it needs.

Work is counted, never timed, so one seed gives one result on any machine. Its unit is the nominal
second: about one second of one core, by a cost model of array sizes and call counts.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from truepost.errors import NoExactPosterior


class BudgetExceeded(NoExactPosterior):
    """A method needs more work than remains. It may succeed with a larger budget."""


@dataclass
class Budget:
    """The work that a solver may do, and has done.

    Attributes:
        limit: The work allowed, in nominal seconds.
        target_error: The error of a mean or sd, in posterior sds, at which a solver may stop.
            None asks for each solver's full accuracy.
        parent: An enclosing budget, which is charged for the same work.
    """

    limit: float = math.inf
    target_error: float | None = None
    parent: Budget | None = None
    spent: float = 0.0

    @property
    def remaining(self) -> float:
        return min(self.limit - self.spent, self.parent.remaining if self.parent else math.inf)

    def require(self, work: float, description: str) -> None:
        """Raise `BudgetExceeded` unless the predicted `work` of `description` remains."""
        if work > (remaining := self.remaining):
            raise BudgetExceeded(
                f"{description} needs about {work:.2g} nominal seconds more, and "
                f"{max(remaining, 0):.2g} remain of the budget."
            )

    def spend(self, work: float, description: str) -> None:
        """Charge `work` before it is done, or raise `BudgetExceeded`."""
        self.require(work, description)
        budget: Budget | None = self
        while budget is not None:
            budget.spent += work
            budget = budget.parent

    def restrict(self, limit: float) -> Budget:
        """A budget of at most `limit` within this one."""
        return Budget(limit, self.target_error, self)


_active_budget: ContextVar[Budget] = ContextVar("budget")


def get_budget() -> Budget:
    """The budget of the innermost `use_budget` in this thread, or else an unlimited one."""
    return _active_budget.get(None) or Budget()


@contextmanager
def use_budget(budget: Budget) -> Iterator[Budget]:
    with _active_budget.set(budget):
        yield budget
