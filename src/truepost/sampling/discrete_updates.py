"""Choose the univariate updates of a model's discrete variables."""

from collections.abc import Sequence
from math import prod

import numpy as np
import pymc as pm
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from truepost.compilation.function import Shape
from truepost.core.types import Array
from truepost.graph.evaluation import Givens, evaluate
from truepost.sampling import univariate_updates as kinds

# An element gets a Gibbs update, which evaluates every state, if it has at most the first number
# of states, or its whole variable at most the second.
_MAX_GIBBS_STATES, _MAX_GIBBS_EVALUATIONS = 12, 256
# The jumps in each sweep, which reach a distant mode: for a scalar, and for an array.
_SCALAR_JUMP_COUNT, _ARRAY_JUMP_COUNT = 8, 2
# Evaluations of the log density in a typical slice update.
SLICE_EVALUATIONS = 6
# Any other unbounded prior may have distant modes, as a zero-inflated one does.
_UNIMODAL_COUNTS = pm.Poisson | pm.NegativeBinomial | pm.Geometric | pm.Binomial | pm.Multinomial


def list_discrete_updates(model: pm.Model, shapes: Sequence[Shape], point: Givens) -> Array:
    """Rows of `Updates.table`, for `value_vars` with the given `shapes`.

    `point` holds a valid value of each random variable, which resolves dynamic shapes.
    """
    rows, end = [], 0
    for rv, shape in zip(model.free_RVs, shapes, strict=True):
        start, end = end, end + prod(shape)
        if np.dtype(rv.dtype).kind == "f":
            continue
        lows, highs = (np.broadcast_to(x, shape).flat for x in _find_bounds(rv, point))
        # The missing cells of a multinomial have an `ndim_supp` of None.
        is_multivariate = getattr(rv.owner.op, "ndim_supp", None) != 0 and prod(shape[-1:]) > 1
        jump_count = _SCALAR_JUMP_COUNT if end - start == 1 else _ARRAY_JUMP_COUNT
        for index, low, high in zip(range(start, end), lows, highs, strict=True):
            count = high - low + 1
            if count <= _MAX_GIBBS_STATES or count * (end - start) <= _MAX_GIBBS_EVALUATIONS:
                rows.append((kinds.GIBBS, index, low, high))
                continue
            rows.append((kinds.INTEGER_SLICE, index, low, high))
            if np.isfinite(count):
                rows += [(kinds.UNIFORM_JUMP, index, low, high)] * jump_count
            elif not isinstance(rv.owner.op, _UNIMODAL_COUNTS):
                rows += [(kinds.LOG_UNIFORM_JUMP, index, low, high)] * jump_count
            if is_multivariate:
                # The counts of a multinomial cannot change one at a time.
                first = index - (index - start) % shape[-1]
                rows.append((kinds.INTEGER_TRANSFER, index, first, first + shape[-1] - 1))
    return np.reshape([(*row, kinds.MIN_INTEGER_WIDTH) for row in rows], (-1, 5))


def count_evaluations(table: Array) -> float:
    """The typical number of log densities that one sweep over `table` evaluates."""
    kind, _, low, high, _ = table.T
    conditions = [kind == kinds.GIBBS, np.isin(kind, [kinds.UNIFORM_JUMP, kinds.LOG_UNIFORM_JUMP])]
    return float(np.select(conditions, [high - low, 1], SLICE_EVALUATIONS).sum())


def _find_bounds(rv: Variable, point: Givens) -> tuple[Array | float, Array | float]:
    """Bounds that hold for all values of the random variables in `point`. They may be loose."""
    op = rv.owner.op

    def evaluate_bound(x: Variable, default: float) -> Array | float:
        is_constant = point.keys().isdisjoint(ancestors([x]))
        return evaluate([x], {})[0].astype(float) if is_constant else default

    if isinstance(op, pm.Bernoulli) or rv.dtype == "bool":
        return 0, 1
    if isinstance(op, pm.Categorical):
        probabilities = op.dist_params(rv.owner)[0]
        count = probabilities.type.shape[-1] or evaluate([probabilities], point)[0].shape[-1]
        return 0, count - 1
    if isinstance(op, pm.DiscreteUniform):
        low, high = op.dist_params(rv.owner)
        return evaluate_bound(low, -np.inf), evaluate_bound(high, np.inf)
    if isinstance(op, pm.Binomial | pm.BetaBinomial):
        return 0, evaluate_bound(op.dist_params(rv.owner)[0], np.inf)
    return -np.inf, np.inf
