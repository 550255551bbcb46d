"""The solvers of one independent part of a model, from the most accurate to the least."""

from collections.abc import Sequence

from truepost.derive.partition import Part
from truepost.derive.solvers.base import Solver
from truepost.derive.solvers.closed_form import ClosedFormSolver
from truepost.derive.solvers.importance import ImportanceSolver
from truepost.derive.solvers.normal_gamma import NormalGammaSolver
from truepost.derive.solvers.quadrature import (
    BatchedQuadratureSolver,
    FiniteSumSolver,
    QuadratureSolver,
)

SOLVERS: list[type[Solver]] = [
    ClosedFormSolver,
    NormalGammaSolver,
    FiniteSumSolver,
    BatchedQuadratureSolver,
    QuadratureSolver,
    ImportanceSolver,
]


def select_solver(part: Part, solvers: Sequence[type[Solver]]) -> Solver:
    """The first of `solvers` that accepts `part`.

    Raises:
        NoExactPosterior: None accepts it. The message has the reason of the last one.
    """
    reason = "No solver is registered."
    for solver in solvers:
        if not isinstance(result := solver.accept(part), str):
            return result
        reason = result
    raise part.build_error(reason)
