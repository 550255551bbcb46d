"""The predictor means by which Bambi shifts its intercepts.

The backend model holds only the centered design matrix. The means are read from the Bambi object
that built it, or, where that no longer exists, solved for from the sampler's log density.
"""

import gc
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import scipy.optimize
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.replace import clone_replace, vectorize_graph
from pytensor.graph.traversal import ancestors
from pytensor.scalar import Add
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Dot

from truepost.errors import InputError
from truepost.graph import evaluate

# Draws by variable name, each shaped (draw, ...).
type Draws = dict[str, np.ndarray]

# Rounding leaves a centered column with a mean far below this fraction of its largest value.
CENTERING_TOLERANCE = 1e-4
# Draws evaluated at once, which bounds the memory of intermediate (draw, observation) arrays.
BATCH_SIZE = 128
# Equations used for each unknown mean: enough to overdetermine the solution many times.
DRAWS_PER_UNKNOWN = 12
MIN_DRAW_COUNT = 64
# Solved means must reproduce `lp` to this absolute error, about 1e-5 sd of an intercept.
LOG_DENSITY_TOLERANCE = 1e-5
MAX_ITERATIONS = 100


@dataclass(frozen=True)
class CenteredPredictor:
    """A linear predictor `intercept + (X - mean(X)) @ coefficients`."""

    intercept: Variable
    coefficients: Variable  # Shape (column, response level), with one level if univariate.
    column_count: int


def find_named_ancestors(outputs: Sequence[Variable], model: pm.Model) -> list[Variable]:
    """Return the nearest named variables of `model` that `outputs` depend on."""
    named = set(model.named_vars.values())
    return [x for x in ancestors(outputs, blockers=named) if x in named]


def find_centered_predictors(model: pm.Model) -> list[CenteredPredictor]:
    """Return the centered linear predictors, at most one for each distributional parameter."""
    predictors = []
    for total in ancestors(model.deterministics):
        if not (total.owner and isinstance(getattr(total.owner.op, "scalar_op", None), Add)):
            continue
        *addends, product = total.owner.inputs
        while product.owner and isinstance(product.owner.op, DimShuffle):
            product = product.owner.inputs[0]
        if not (product.owner and isinstance(product.owner.op, Dot)):
            continue
        design, coefficients = product.owner.inputs
        intercepts = find_named_ancestors(addends, model)
        if isinstance(design, Constant) and len(intercepts) == 1:
            tolerance = CENTERING_TOLERANCE * np.abs(design.data).max(axis=0)
            # Centering a constant column leaves a constant rounding error.
            is_constant = np.ptp(design.data, axis=0) == 0
            if np.all(is_constant | (np.abs(design.data.mean(axis=0)) <= tolerance)):
                predictors.append(
                    CenteredPredictor(intercepts[0], coefficients, design.data.shape[1])
                )
    return predictors


def vectorize_over_draws(
    outputs: Sequence[Variable], model: pm.Model, draws: Draws
) -> Callable[[Draws], list[np.ndarray]]:
    """Return a function from arrays named like `draws` to `outputs`, shaped (draw, ...)."""
    inputs = {name: model[name].type() for name in draws}
    batched = {
        name: pt.tensor(dtype=x.dtype, shape=(None, *x.type.shape)) for name, x in inputs.items()
    }
    outputs = clone_replace(list(outputs), {model[name]: x for name, x in inputs.items()})
    outputs = vectorize_graph(outputs, {inputs[name]: x for name, x in batched.items()})

    def evaluate_draws(values: Draws) -> list[np.ndarray]:
        draw_count = len(next(iter(values.values())))
        batches = [
            evaluate(outputs, {x: values[name][start:][:BATCH_SIZE] for name, x in batched.items()})
            for start in range(0, draw_count, BATCH_SIZE)
        ]
        return [np.concatenate(arrays) for arrays in zip(*batches, strict=True)]

    return evaluate_draws


def get_predictor_means(model: pm.Model, predictors: list[CenteredPredictor]) -> list[np.ndarray]:
    """Return the column means that Bambi subtracted from each predictor's design matrix.

    Raises:
        InputError: If the Bambi object that built `model` no longer exists.
    """
    module = sys.modules.get("bambi.backend.pymc")
    # The backend refers to the PyMC model, but nothing refers back.
    for backend in gc.get_objects() if module else ():
        if module and type(backend) is module.PyMCModel and backend.model is model:
            means = {
                (term := part.component.intercept_term).alias or term.name: design.mean(axis=0)
                for part in backend.distributional_components.values()
                if (design := part.design_matrix_without_intercept) is not None
            }
            return [means.get(p.intercept.name, np.zeros(p.column_count)) for p in predictors]
    raise InputError(
        f"Bambi shifts {', '.join(p.intercept.name for p in predictors)} by the means of the "
        "predictors, which its backend model does not hold and sample_stats.lp does not "
        "determine. Pass the bambi.Model in place of its backend.model."
    )


def build_log_density(model: pm.Model) -> Variable:
    """Return the log density on the unconstrained space, as a function of the free variables."""
    values = {}
    for rv in model.free_RVs:
        transform = model.rvs_to_transforms[rv]
        value = transform.forward(rv, *rv.owner.inputs) if transform else rv
        values[model.rvs_to_values[rv]] = value
    return vectorize_graph(model.logp(), values)


@np.errstate(all="ignore")
def solve_predictor_means(
    model: pm.Model,
    predictors: list[CenteredPredictor],
    draws: Draws,
    coefficients: list[np.ndarray],
    log_density: np.ndarray | None,
) -> list[np.ndarray] | None:
    """Return the means under which the draws have the recorded log density, or None.

    `coefficients` are shaped (draw, column, level), and `log_density` is the sampler's `lp`.
    """
    intercepts = [predictor.intercept for predictor in predictors]
    if log_density is None or not set(intercepts) <= set(model.free_RVs):
        return None
    log_density, column_counts = log_density.ravel(), [p.column_count for p in predictors]
    is_recorded = np.isfinite(log_density)
    if is_recorded.sum() < DRAWS_PER_UNKNOWN * sum(column_counts):
        return None
    count = min(is_recorded.sum(), max(MIN_DRAW_COUNT, DRAWS_PER_UNKNOWN * sum(column_counts)))
    indices = np.flatnonzero(is_recorded)[np.linspace(0, is_recorded.sum() - 1, count, dtype=int)]
    subset = {rv.name: draws[rv.name][indices] for rv in model.free_RVs}

    # A centered intercept is nearly uncorrelated with the coefficients, so a regression gives the
    # initial means. Steps are preconditioned to move the intercept by about one posterior sd.
    initial_means, preconditioners = [], []
    for intercept, values in zip(intercepts, coefficients, strict=True):
        by_level = draws[intercept.name].reshape(len(values), -1)
        response = (by_level - by_level.mean(axis=0)).ravel()
        design = (values - values.mean(axis=0)).mT.reshape(response.size, -1)
        initial_means.append(-np.linalg.lstsq(design, response)[0])
        rows = values.mT.reshape(response.size, -1)
        residual_norm = np.linalg.norm(response + design @ initial_means[-1])
        preconditioners.append(residual_norm * np.linalg.pinv(np.linalg.qr(rows, mode="r")))

    def compute_means(step: np.ndarray) -> list[np.ndarray]:
        parts = np.split(step, np.cumsum(column_counts)[:-1])
        return [m + p @ x for m, p, x in zip(initial_means, preconditioners, parts, strict=True)]

    graph = build_log_density(model)
    function = vectorize_over_draws([graph, *pt.grad(graph, intercepts)], model, subset)

    def compute_residuals(step: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the errors in log density (draw,) and their Jacobian (draw, unknown)."""
        shifted = dict(subset)
        for x, mean, values in zip(intercepts, compute_means(step), coefficients, strict=True):
            shift = (mean @ values[indices]).reshape(subset[x.name].shape)
            shifted[x.name] = subset[x.name] + shift
        density, *gradients = function(shifted)
        jacobian = [
            np.einsum("dcl,dl->dc", values[indices], gradient.reshape(count, -1)) @ preconditioner
            for values, gradient, preconditioner in zip(
                coefficients, gradients, preconditioners, strict=True
            )
        ]
        return density - log_density[indices], np.hstack(jacobian)

    def compute_loss(step: np.ndarray) -> tuple[float, np.ndarray]:
        residuals, jacobian = compute_residuals(step)
        return -residuals.mean(), -jacobian.mean(axis=0)

    # Each equation has a root on either side of the mode, so first move the draws to the mode.
    options = {"maxiter": MAX_ITERATIONS, "gtol": 1e-2}
    start = np.zeros(sum(column_counts))
    step = scipy.optimize.minimize(compute_loss, start, jac=True, options=options).x
    for _ in range(MAX_ITERATIONS):
        residuals, jacobian = compute_residuals(step)
        if not (np.isfinite(residuals).all() and np.isfinite(jacobian).all()):
            break
        step = step - np.linalg.lstsq(jacobian, residuals)[0]
        if np.abs(residuals).max() <= LOG_DENSITY_TOLERANCE:
            return compute_means(step)
    return None
