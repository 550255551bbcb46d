"""`non-identified`: a combination of coefficients has no effect on any linear predictor.

The design matrix is the Jacobian of every maximal subgraph that is affine in the coefficients. A
vector in its null space leaves each factor but the coefficients' own priors exactly unchanged.
"""

from collections.abc import Iterator

import numpy as np
from pymc.distributions.transforms import Ordered
from pymc.logprob.transforms import IntervalTransform, LogTransform
from pytensor import scalar as ps
from pytensor.compile.ops import ViewOp
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor.basic import Alloc, Join, MakeVector
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from truepost.core.findings import Finding
from truepost.diagnosis.evaluation import get_op
from truepost.diagnosis.factors import FactorGraph, format_items, get_family

LINEAR_OPS = (
    *(ps.Add, ps.Sub, ps.Neg, ps.Identity, ViewOp, DimShuffle, Sum, Join, MakeVector),
    *(Alloc, Reshape, SpecifyShape, Subtensor, AdvancedSubtensor),
)
# Priors whose last parameter is a scale.
SCALE_FAMILIES = ("normal", "t", "cauchy", "laplace", "logistic", "halfnormal")
FLAT_FAMILIES = ("flat", "half_flat")
# Bounds on the design matrix, which keep its construction and factorization near 0.3 s.
MAX_COLUMN_COUNT = 200
MAX_DESIGN_SIZE = 5_000_000
# A finite difference of an affine function is exact, and a large step hides rounding in offsets.
STEP = 2.0**40
# Exact collinearity leaves singular values at rounding level, below a clear gap. Ill-conditioned
# designs, such as high-order polynomials, have no gap and are identified.
MAX_NULL_SINGULAR_VALUE = 1e-13
MIN_REGULAR_SINGULAR_VALUE = 1e-7
# Fraction of a coefficient's prior variance in the null space that marks a redundancy among at
# most about ten columns. A redundancy among more, as in a spline basis, is resolved by the priors.
MIN_LEVERAGE = 0.1
# A flat prior counts as this wide in the leverage.
FLAT_PRIOR_SCALE = 1e8


def find_collinear_predictors(graph: FactorGraph) -> Iterator[Finding]:
    """Report exactly collinear columns, unless informative priors resolve the redundancy."""
    sizes = {rv: graph.point.evaluate(rv).size for rv in graph.free if _is_coefficient(graph, rv)}
    # Holding the largest variables fixed loses findings, and never adds one.
    variables = sorted(sizes, key=sizes.__getitem__)
    while (column_count := sum(sizes[rv] for rv in variables)) > 1:
        predictors, indexed = _find_linear_predictors(graph, variables)
        # A variable that is used as it is, such as a hyperparameter, is identified by that use.
        if not set(variables).isdisjoint(predictors):
            variables = [rv for rv in variables if rv not in predictors]
            continue
        row_count = sum(graph.point.evaluate(x).size for x in predictors)
        if column_count <= MAX_COLUMN_COUNT and row_count * column_count <= MAX_DESIGN_SIZE:
            responses = [x for x in graph.observed if graph.find_parents(x).intersection(variables)]
            data_size = sum(graph.data_point.evaluate(rv).size for rv in responses)
            # With more coefficients than observations, the priors are meant to regularize.
            if predictors and max(row_count, data_size) > column_count:
                variables.sort(key=graph.free.index)
                yield from _check_design(graph, variables, predictors, indexed)
            return
        variables.pop()


def _is_coefficient(graph: FactorGraph, rv: Variable) -> bool:
    transform = graph.model.rvs_to_transforms[rv]
    return (
        get_family(rv) in (*SCALE_FAMILIES, *FLAT_FAMILIES, "uniform")
        and isinstance(transform, Ordered | LogTransform | IntervalTransform | None)
        and not graph.find_parents(rv)
    )


def _find_linear_predictors(
    graph: FactorGraph, variables: list[Variable]
) -> tuple[list[Variable], set[Variable]]:
    """Return the maximal affine functions of `variables`, and the variables indexed by group."""
    outputs = [x for factor in graph.free + graph.likelihoods for x in graph.get_parameters(factor)]
    affine, predictors, indexed = set(variables), [], set[Variable]()
    for node in toposort(outputs, blockers=graph.model.basic_RVs):
        operands = [x for x in node.inputs if x in affine]
        if not operands or isinstance(node.op, Shape | Shape_i):
            continue
        if _is_affine(graph, node, operands):
            affine.update(node.outputs)
            if isinstance(node.op, AdvancedSubtensor):
                indexed |= graph.find_dependencies(node.inputs[0])
        else:
            predictors += operands
    return list(dict.fromkeys(predictors + [x for x in outputs if x in affine])), indexed


def _is_affine(graph: FactorGraph, node: Apply, operands: list[Variable]) -> bool:
    op = getattr(node.op, "core_op", get_op(node.outputs[0]))
    varying = [x for x in node.inputs if graph.find_dependencies(x)]
    if isinstance(op, ps.Mul | Dot):
        return len(varying) == 1
    if isinstance(op, ps.TrueDiv | Subtensor | AdvancedSubtensor):
        return varying == node.inputs[:1]
    return isinstance(op, LINEAR_OPS)


def _build_design(
    graph: FactorGraph, variables: list[Variable], predictors: list[Variable]
) -> np.ndarray:
    """Return the Jacobian of `predictors`, shaped (row, coefficient)."""
    # Nonlinear inputs of the affine subgraph are held fixed: their own arguments are predictors.
    fixed = {
        x: graph.point.evaluate(x)
        for x in graph.find_ancestors(predictors)
        if x.owner and x not in graph.model.basic_RVs and _is_nonlinear(graph, x, predictors)
    }
    zeros = {rv: np.zeros_like(graph.point.evaluate(rv)) for rv in variables}
    origin = graph.point.replace(fixed | zeros)
    offset = np.concatenate([origin.evaluate(x).ravel() for x in predictors])
    columns = []
    for rv, zero in zeros.items():
        for step in STEP * np.eye(zero.size, dtype=zero.dtype):
            point = origin.replace({rv: step.reshape(zero.shape)})
            columns.append(np.concatenate([point.evaluate(x).ravel() for x in predictors]) - offset)
    return np.array(columns).T / STEP


def _is_nonlinear(graph: FactorGraph, variable: Variable, predictors: list[Variable]) -> bool:
    operands = [x for x in variable.owner.inputs if x in predictors]
    return bool(operands) and not _is_affine(graph, variable.owner, operands)


def _get_prior_scale(graph: FactorGraph, rv: Variable) -> np.ndarray:
    family = get_family(rv)
    parameters = [graph.point.evaluate(x) for x in rv.owner.op.dist_params(rv.owner)]
    if family == "uniform":
        scale = (parameters[1] - 1.0 * parameters[0]) / np.sqrt(12)
    else:
        scale = np.inf if family in FLAT_FAMILIES else 1.0 * parameters[-1]
    return np.broadcast_to(scale, graph.point.evaluate(rv).shape).ravel()


def _find_null_space(design: np.ndarray) -> np.ndarray:
    """Return an orthonormal basis (column, vector) for columns that have unit norm."""
    _, singular_values, basis = np.linalg.svd(np.linalg.qr(design, mode="r"))
    singular_values = singular_values / singular_values[0]
    rank = np.sum(singular_values > MAX_NULL_SINGULAR_VALUE)
    has_gap = singular_values[rank - 1] > MIN_REGULAR_SINGULAR_VALUE
    null_space = basis[rank if has_gap else len(basis) :].T
    return np.where(np.abs(null_space) > MIN_REGULAR_SINGULAR_VALUE, null_space, 0)


def _check_design(
    graph: FactorGraph,
    variables: list[Variable],
    predictors: list[Variable],
    indexed: set[Variable],
) -> Iterator[Finding]:
    design = _build_design(graph, variables, predictors)
    # A coefficient with a zero column, such as that of an empty group, just keeps its prior.
    used = np.flatnonzero(design.any(axis=0))
    design, norms = design[:, used], np.linalg.norm(design[:, used], axis=0)
    if used.size < 2 or not (null_space := _find_null_space(design / norms)).size:
        return
    elements = [
        (rv, index) for rv in variables for index in np.ndindex(graph.point.evaluate(rv).shape)
    ]
    elements = [elements[column] for column in used]
    scales = np.concatenate([_get_prior_scale(graph, rv) for rv in variables])[used]

    is_flat = np.isinf(scales)
    flat_null_space = np.zeros((used.size, 0))
    if is_flat.sum() > 1:
        vectors = _find_null_space((design / norms)[:, is_flat])
        flat_null_space = np.eye(used.size)[:, is_flat] @ vectors
    # Two HalfFlat coefficients with a fixed sum are bounded, so only Flat proves impropriety.
    is_improper = flat_null_space.size > 0 and all(
        get_family(elements[i][0]) == "flat" and not graph.model.rvs_to_transforms[elements[i][0]]
        for i in np.flatnonzero(flat_null_space.any(axis=1))
    )
    columns = np.flatnonzero((flat_null_space if is_improper else null_space).any(axis=1))
    if not is_improper:
        scales = np.minimum(scales, FLAT_PRIOR_SCALE)
        basis = np.linalg.qr(null_space / (norms * scales)[:, None]).Q
        leverage = (basis**2).sum(axis=1)
        # How far the priors let a term move along the ridge, in units of the linear predictor.
        ridge_length = np.sqrt(leverage) * scales * np.abs(design).max(axis=0)
        is_vague = ridge_length.max() > _get_response_scale(graph)
        is_grouped = any(elements[column][0] in indexed for column in columns)
        if not is_vague and (is_grouped or leverage.max() < MIN_LEVERAGE):
            return
    labels = [_format_element(graph, *elements[column]) for column in columns]
    consequence = (
        "Their priors are flat, so the posterior is improper."
        if is_improper
        else "Only the priors determine that combination, and the posterior is a ridge."
    )
    message = (
        f"The predictors of {format_items(labels)} are collinear: a combination of these "
        f"{len(labels)} coefficients has no effect on the likelihood. {consequence} Drop a "
        "redundant column or the intercept, or give group effects a pm.ZeroSumNormal prior."
    )
    name = elements[columns[-1]][0].name
    yield Finding("non-identified", name, "error" if is_improper else "warning", message)


def _get_response_scale(graph: FactorGraph) -> float:
    """Return the sd of a continuous response, or 2, a large effect on a log or logit scale."""
    responses = [graph.data_point.evaluate(rv) for rv in graph.observed]
    return max([x.std() for x in responses if x.dtype.kind == "f" and x.size > 1], default=2.0)


def _format_element(graph: FactorGraph, rv: Variable, index: tuple[int, ...]) -> str:
    dims = graph.model.named_vars_to_dims.get(rv.name) or (None,) * len(index)
    coords = [graph.model.coords.get(dim) for dim in dims]
    labels = [i if labels is None else labels[i] for i, labels in zip(index, coords, strict=True)]
    return f"{rv.name}[{', '.join(map(str, labels))}]" if index else rv.name
