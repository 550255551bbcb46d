"""Express a multivariate prior by elementwise variables, which can then be partially centered."""

from collections.abc import Sequence

import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.distributions.multivariate import ZeroSumNormalRV
from pymc.distributions.timeseries import AutoRegressiveRV, RandomWalkRV
from pytensor.graph.basic import Variable
from pytensor.tensor.elemwise import DimShuffle

from truepost.reparameterization.candidates import (
    LOCATION_SCALE_FAMILIES,
    get_family,
    get_op,
    get_parameters,
)
from truepost.reparameterization.editing import Declaration, Rewrite
from truepost.reparameterization.source import Source

# An MvNormal with more columns is non-centered as a whole, since each column costs a fit.
MAX_SPLIT_COLUMNS = 4
# The cost of one step of a scan and its gradient, in observations.
SCAN_STEP_WORK = 30


def rewrite_multivariate(model: pm.Model, rv: Variable, shape: Sequence[int]) -> Rewrite:
    """The rewrite of a variable from `find_multivariate_effects`, whose value has this `shape`."""
    source, op = Source(model, rv), rv.owner.op
    if isinstance(op, ZeroSumNormalRV):
        return _non_center_zero_sum(source)
    if isinstance(op, RandomWalkRV):
        return _non_center_random_walk(source)
    if isinstance(op, AutoRegressiveRV):
        return _non_center_autoregression(source, shape[-1])
    if rv.ndim > 1 and shape[-1] <= MAX_SPLIT_COLUMNS:
        return _split_normal_columns(source, shape[-1])
    return _non_center_normal(source)


def _create_rewrite(
    source: Source, expression: Variable, declarations: Sequence[Declaration], work: float = 0
) -> Rewrite:
    source.add_deterministic(expression)
    change = source.create_change("non-centered", "Its scale is random, which makes a funnel.")
    return Rewrite(source.rv, expression, declarations, change, work)


def _non_center_zero_sum(source: Source) -> Rewrite:
    rv = source.rv
    scale = source.import_parameter("scale", rv.owner.inputs[2])
    options = {"sigma": source.standardize_scale(scale), "n_zerosum_axes": rv.owner.op.ndim_supp}
    raw = source.declare_variable("raw", pm.ZeroSumNormal, [], rv, **options)
    transform = source.model.rvs_to_transforms[rv]
    return _create_rewrite(
        source, scale * raw, [Declaration(raw, rv / scale, source.dims, transform)]
    )


def _import_normal_parameters(source: Source) -> tuple[Variable, Variable]:
    """The mean and the Cholesky factor. PyTensor cancels the factorization of `chol @ chol.T`."""
    mean, covariance = get_parameters(source.rv)
    if all(covariance.type.broadcastable[:-2]):
        covariance = covariance.squeeze(tuple(range(covariance.ndim - 2)))
    factor = source.import_parameter("cholesky_factor", pt.linalg.cholesky(covariance))
    return source.import_parameter("mean", mean), factor


def _non_center_normal(source: Source) -> Rewrite:
    rv, (mean, factor) = source.rv, _import_normal_parameters(source)
    raw = source.declare_variable("raw", pm.Normal, [0, 1], rv)
    product = source.describe_call(pt.matvec(factor, raw), "pt.matvec({}, {})", factor, raw)
    inverse = pt.linalg.solve_triangular(factor, rv - mean, lower=True, b_ndim=1)
    return _create_rewrite(source, mean + product, [Declaration(raw, inverse, source.dims)])


def _split_normal_columns(source: Source, column_count: int) -> Rewrite:
    """Declare each column as a normal, given the columns before it."""
    rv, (mean, factor) = source.rv, _import_normal_parameters(source)
    # The printed mean may omit its broadcast to one value for each column.
    ones = source.describe_call(pt.ones(column_count), f"pt.ones({column_count})")
    mean = source.assign("means", mean * ones)

    def select_entry(x: Variable, *index: int) -> Variable:
        return source.describe_call(x[..., *index], f"{{}}[..., {str(index)[1:-1].strip(',')}]", x)

    columns: list[Variable] = []
    residuals: list[Variable] = []
    for k in range(column_count):
        location, scale = select_entry(mean, k), select_entry(factor, k, k)
        for j, residual in enumerate(residuals):
            location = location + select_entry(factor, k, j) * residual
        location, scale = (
            source.assign(f"{k}_location", location),
            source.assign(f"{k}_scale", scale),
        )
        columns.append(source.declare_variable(str(k), pm.Normal, [location, scale], rv[..., k]))
        if k + 1 < column_count:
            residuals.append(source.assign(f"residual_{k}", (columns[k] - location) / scale))
    template = f"pt.stack([{', '.join(['{}'] * column_count)}], axis=-1)"
    expression = source.describe_call(pt.stack(columns, axis=-1), template, *columns)
    source.add_deterministic(expression)
    dims = source.dims and source.dims[:-1]
    declarations = [Declaration(x, rv[..., k], dims) for k, x in enumerate(columns)]
    reason = "Each column becomes a variable, so that it can have its own form."
    return Rewrite(rv, expression, declarations, source.create_change("split", reason))


def _declare_initial(source: Source, distribution: Variable, value: Variable) -> Declaration:
    """The initial values of a time series as a free variable, whose old value is `value`."""
    family = get_family(distribution)
    if family not in LOCATION_SCALE_FAMILIES or family == "lognormal":
        return Declaration(source.declare_copy("initial", distribution, "init_dist"), value)
    parameters = source.import_location_scale(get_parameters(distribution), "initial_")
    initial = source.declare_variable(
        "initial", LOCATION_SCALE_FAMILIES[family], parameters, distribution
    )
    return Declaration(initial, value)


def _move_time_axis(source: Source, x: Variable, ndim: int) -> Variable:
    """Move the first of `ndim` axes, which `x` may lack, to the end."""
    if ndim == 1 or all(x.type.broadcastable):
        return x
    if x.ndim < ndim:
        return source.describe_call(x[..., None], "{}[..., None]", x)
    return source.describe_call(pt.moveaxis(x, 0, -1), "pt.moveaxis({}, 0, -1)", x)


def _strip_padding(x: Variable) -> Variable:
    while isinstance(op := get_op(x), DimShuffle) and op.is_left_expand_dims:
        x = x.owner.inputs[0]
    return x


def _non_center_random_walk(source: Source) -> Rewrite:
    # The inputs of PyMC's op have time as their first axis, and its output as the last.
    rv, (distribution, innovation, _) = source.rv, source.rv.owner.inputs
    parameters = source.import_location_scale([*map(_strip_padding, get_parameters(innovation))])
    *shape_parameters, drift, scale = (_move_time_axis(source, x, rv.ndim) for x in parameters)
    initial = _declare_initial(source, distribution, pt.moveaxis(rv[..., :1], -1, 0))
    family, steps = LOCATION_SCALE_FAMILIES[get_family(innovation)], rv[..., 1:] - rv[..., :-1]
    parameters = [*shape_parameters, 0, source.standardize_scale(scale)]
    raw = source.declare_variable("innovations", family, parameters, steps)
    parts = [_move_time_axis(source, initial.rv, rv.ndim), drift + scale * raw]
    path = pt.concatenate(parts, axis=-1).cumsum(axis=-1)
    source.describe_call(path, "pt.concatenate([{}, {}], axis=-1).cumsum(axis=-1)", *parts)
    return _create_rewrite(source, path, [initial, Declaration(raw, (steps - drift) / scale)])


def _non_center_autoregression(source: Source, length: int) -> Rewrite:
    rv, order, has_constant = (
        source.rv,
        source.rv.owner.op.ar_order,
        source.rv.owner.op.constant_term,
    )
    rho, scale, distribution = rv.owner.inputs[:3]
    rho, scale = source.import_parameter("rho", rho), source.import_parameter("scale", scale)
    # One coefficient is printed as a scalar.
    rho = source.assign("coefficients", source.describe_call(1 * rho, "pt.atleast_1d({})", rho))
    initial = _declare_initial(source, distribution, rv[..., :order])
    scale = _move_time_axis(source, scale, rv.ndim)
    parameters = [0, source.standardize_scale(scale)]
    raw = source.declare_variable("innovations", pm.Normal, parameters, rv[..., order:])
    shocks = scale * raw
    expected = sum(
        rho[..., has_constant + lag, None] * rv[..., order - lag - 1 : -lag - 1]
        for lag in range(order)
    )
    if has_constant:
        constant = source.describe_call(rho[..., :1], "{}[..., :1]", rho)
        shocks, expected = constant + shocks, constant + expected
    # A step receives the oldest value first.
    weights = rho[..., int(has_constant) :][..., ::-1]
    source.describe_call(weights, f"{{}}[..., {int(has_constant)}:][..., ::-1]", rho)
    states = pytensor.scan(
        lambda shock, *past: shock + (pt.stack(past[:-1], axis=-1) * past[-1]).sum(axis=-1),
        sequences=[pt.moveaxis(shocks, -1, 0)],
        outputs_info=[{"initial": pt.moveaxis(initial.rv, -1, 0), "taps": [*range(-order, 0)]}]
        if order > 1
        else [initial.rv[..., 0]],
        non_sequences=[weights],
        return_updates=False,
    )
    start = f'{{{{"initial": pt.moveaxis({{1}}, -1, 0), "taps": {[*range(-order, 0)]}}}}}'
    template = f"""pytensor.scan(
    lambda shock, *past: shock + (pt.stack(past[:-1], axis=-1) * past[-1]).sum(axis=-1),
    sequences=[pt.moveaxis({{0}}, -1, 0)],
    outputs_info=[{start if order > 1 else "{1}[..., 0]"}],
    non_sequences=[{{2}}],
    return_updates=False,
)"""
    source.assign("states", source.describe_call(states, template, shocks, initial.rv, weights))
    path = pt.concatenate([initial.rv, pt.moveaxis(states, 0, -1)], axis=-1)
    template = "pt.concatenate([{}, pt.moveaxis({}, 0, -1)], axis=-1)"
    source.describe_call(path, template, initial.rv, states)
    innovations = Declaration(raw, (rv[..., order:] - expected) / scale)
    return _create_rewrite(source, path, [initial, innovations], SCAN_STEP_WORK * length)
