"""Run a solver whose conditionals have numerical error: calibrate them first, and audit them after.

An error δ in the log density of the integrated elements shifts the log marginal likelihood by the
posterior mean of δ, and any posterior mean by at most the posterior sd of δ, in sds. So the root
mean square of δ over posterior draws bounds both.
"""

import numpy as np

from truepost.core.budget import get_budget
from truepost.core.types import Array, Seed
from truepost.derive.conditionals.base import EMPTY_POINT, NumericalConditional, Pilot
from truepost.derive.solvers.base import Solver
from truepost.derive.solvers.discrete_sum import JointSum
from truepost.derive.solvers.numerical import NumericalSolver
from truepost.derive.solvers.quadrature import QuadratureSolver
from truepost.errors import NoExactPosterior
from truepost.numerics.optimize.newton import build_initial_factors, maximize_newton

# By method, the error in the log density that is requested, and the largest that is accepted.
TOLERANCES = {
    "closed form": (1e-9, 2e-4),
    "quadrature": (2e-5, 2e-4),
    "importance sampling": (4e-3, 1e-2),
}
# A second attempt requests this fraction of the tolerance.
RETRY_TOLERANCE_FRACTION = 0.1
# An error of this multiple of the limit at the pilot points is refused before solving.
PILOT_REFUSAL_FACTOR = 5
# The pilot points: a base count, and a count for each coordinate.
PILOT_SIZE, PILOT_SIZE_PER_COORDINATE = 48, 8
# A pilot point is kept if its log density is within this, plus the dimension, of the mode's.
MAX_PILOT_DEFICIT = 4
# The audit also visits the extremes of this many draws along some coordinates.
EXTREME_DRAWS, MAX_EXTREME_FRACTION = 500, 0.25


def solve_and_audit(solver: Solver, seed: Seed) -> Solver:
    """The solved `solver`, or a new one, with the error of its conditionals added to its own.

    Raises:
        NoExactPosterior: The solver failed, or that error exceeds the limit of its method.
    """
    # Within a joint sum, a conditional also depends on the summed elements.
    joint_sum = next((x for x in solver.conditionals if isinstance(x, JointSum)), None)
    unsummed = QuadratureSolver(joint_sum.original_part) if joint_sum else solver
    numerical = [x for x in unsummed.conditionals if isinstance(x, NumericalConditional)]
    if not numerical:
        solver.solve(seed)
        return solver
    [conditional], (tolerance, limit) = numerical, TOLERANCES[solver.method]
    if len(points := _draw_pilot_points(unsummed)):
        conditional.calibrate(_build_pilot(unsummed, conditional, points), tolerance)
        points = points[: conditional.audit_size // 2]
        error = conditional.measure_error(points, np.full(len(points), 1 / len(points)))
        _require_accuracy(solver, conditional, error, PILOT_REFUSAL_FACTOR * limit)
        get_budget().require(solver.predict_work(), "Quadrature by group")
    for is_retry in (False, True):
        solver.solve(seed)
        rng = np.random.default_rng(0)
        draws = solver._draw_integrated(EXTREME_DRAWS, rng, 1.0)
        draws = joint_sum.draw_points(draws, len(draws), rng) if joint_sum else draws
        error = conditional.measure_error(*_select_audit_points(draws, conditional.audit_size))
        if error <= limit or is_retry:
            break
        pilot = _build_pilot(unsummed, conditional, draws[: _count_pilot_points(unsummed)])
        conditional.calibrate(pilot, RETRY_TOLERANCE_FRACTION * tolerance)
        retry = type(solver).accept(solver.part)
        if isinstance(retry, str):
            break
        solver = retry
    _require_accuracy(solver, conditional, error, limit)
    solver.error, solver.log_mass_error = solver.error + error, solver.log_mass_error + error
    if solver.method == "closed form":
        solver.method = "quadrature"
    return solver


def _require_accuracy(
    solver: Solver, conditional: NumericalConditional, error: float, limit: float
) -> None:
    if not error <= limit:
        names = solver.messages.format_names(conditional.elements)
        size = f" (error {error:.1g}, limit {limit:.1g})" if np.isfinite(error) else ""
        raise NoExactPosterior(
            f"Integrating {names} group by group did not converge{size}: the conditional "
            "distribution of some group has several modes, a kink or a heavy tail."
        )


def _count_pilot_points(solver: Solver) -> int:
    return PILOT_SIZE + PILOT_SIZE_PER_COORDINATE * len(solver.integrated)


@np.errstate(all="ignore")
def _draw_pilot_points(solver: Solver) -> Array:
    """Draws from a normal approximation at a mode, shaped (any, d). Empty if none is found."""
    if not isinstance(solver, NumericalSolver):
        return EMPTY_POINT
    count, initial = len(solver.continuous), solver.algebra.initial_point[solver.integrated]

    def append_states(u: Array) -> Array:
        return np.hstack([u, np.tile(initial[solver.discrete], (len(u), 1))])

    def compute_log_density(u: Array, _: Array) -> Array:
        return solver.compute_log_target(append_states(u.reshape(-1, count))).reshape(u.shape[:-1])

    if not count:
        return np.empty((0, len(initial)))
    start = solver.bijector.unconstrain_finite(initial[solver.continuous])[None]
    mode = maximize_newton(
        compute_log_density, start, build_initial_factors(start), np.zeros(1, int), min_gain=0.1
    )
    if not mode.is_converged[0]:
        return np.empty((0, len(initial)))
    noise = np.random.default_rng(0).standard_normal((_count_pilot_points(solver), count))
    u = mode.points + noise @ mode.cov_factors[0].T
    is_typical = compute_log_density(u, u) > mode.log_densities - MAX_PILOT_DEFICIT - count
    return solver.constrain(append_states(u[is_typical]))


@np.errstate(all="ignore")
def _build_pilot(solver: Solver, conditional: NumericalConditional, points: Array) -> Pilot:
    if not isinstance(solver, NumericalSolver):
        return Pilot(EMPTY_POINT, np.asarray, lambda x: np.full(len(x), -np.inf))
    others = [x for x in solver.conditionals if x is not conditional]

    def unconstrain(x: Array) -> Array:
        return solver.bijector.unconstrain(x[:, solver.continuous])

    def compute_rest(x: Array) -> Array:
        log_density = solver.part.remainder(x)[0] + sum(c.compute_log_mass(x)[0] for c in others)
        return log_density + solver.bijector.compute_log_jacobian(unconstrain(x)).sum(axis=1)

    peak = np.nanmax(compute_rest(points) + conditional.compute_log_mass(points)[0])
    return Pilot(points, unconstrain, lambda x: peak - compute_rest(x))


def _select_audit_points(draws: Array, size: int) -> tuple[Array, Array]:
    """`size` of the draws and some extreme ones, with weights that sum to one."""
    if not draws.shape[1]:
        return EMPTY_POINT, np.ones(1)
    # The most skewed coordinates are group scales, whose extremes are the hardest.
    deviations = np.abs(draws - np.median(draws, axis=0))
    scores = deviations.max(axis=0) / (np.median(deviations, axis=0) + np.finfo(float).tiny)
    columns = draws[:, np.argsort(-scores)[: max(int(MAX_EXTREME_FRACTION * size) // 2, 1)]]
    extremes = np.union1d(columns.argmin(axis=0), columns.argmax(axis=0))
    weights = np.append(np.full(size, 1 / size), np.full(len(extremes), 2 / len(draws)))
    return np.vstack([draws[:size], draws[extremes]]), weights / weights.sum()
