"""Find, from the graph alone, the free variables for which a rewrite exists."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from math import prod
from typing import Any

import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.multivariate import ZeroSumNormalRV
from pymc.distributions.timeseries import AutoRegressiveRV, RandomWalkRV
from pymc.distributions.transforms import ZeroSumTransform
from pymc.logprob.transforms import LogTransform
from pytensor.compile.ops import ViewOp
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.scalar import Mul, TrueDiv
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.random.basic import MvNormalRV
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

# By op name. The last two parameters of each are its location and its scale, on the log scale
# for a LogNormal.
LOCATION_SCALE_FAMILIES = {
    "normal": pm.Normal,
    "lognormal": pm.Normal,
    "t": pm.StudentT,
    "cauchy": pm.Cauchy,
    "laplace": pm.Laplace,
    "logistic": pm.Logistic,
    "gumbel": pm.Gumbel,
}
# By op name: inclusive bounds on the support, from the parameters.
FINITE_SUPPORTS: dict[str, Callable[..., tuple[Any, Any]]] = {
    "bernoulli": lambda p: (0, 1),
    "categorical": lambda p: (0, p.shape[-1] - 1),
    "discrete_uniform": lambda lower, upper: (lower, upper),
    "binomial": lambda n, p: (0, n),
    "beta_binomial": lambda n, alpha, beta: (0, n),
    "hypergeometric": lambda good, bad, n: (0, n),
}
# With a fixed scale, only a ridge can be removed, and a shorter vector is no set of groups.
MIN_GROUP_COUNT = 5
VIEW_OPS = ViewOp | DimShuffle | Subtensor | AdvancedSubtensor

type Clients = Mapping[Variable, list[Apply]]


@dataclass(frozen=True)
class Effect:
    """A variable with an elementwise location-scale prior, such as the effects of groups.

    Attributes:
        multiplier: The random factor `sigma` of a non-centered `sigma * rv`, if there is one.
        is_centered: Whether the prior's scale is random.
    """

    rv: Variable
    multiplier: Variable | None
    is_centered: bool


def find_repairable_variables(model: pm.Model) -> set[str]:
    """The names of the free variables that `reparameterize` has a rewrite for.

    It reads the graph only, so a rewrite may still be rejected as no improvement.
    """
    finite = [rv for rv in model.free_RVs if find_support_bounds(model, rv)]
    effects = [effect.rv for effect in find_effects(model)]
    return {rv.name for rv in (*finite, *effects, *find_multivariate_effects(model))}


def find_effects(model: pm.Model) -> list[Effect]:
    """The location-scale variables that are hierarchical, or are indexed by group."""
    clients: dict[Variable, list[Apply]] = defaultdict(list)
    for node in toposort([*model.basic_RVs, *model.potentials]):
        for x in node.inputs:
            clients[x].append(node)
    effects = []
    for rv in model.free_RVs:
        expected = LogTransform if get_family(rv) == "lognormal" else type(None)
        if (
            get_family(rv) not in LOCATION_SCALE_FAMILIES
            or type(model.rvs_to_transforms[rv]) is not expected
        ):
            continue
        location, scale = (bool(find_parents(model, [x])) for x in get_parameters(rv)[-2:])
        multiplier = None if expected is LogTransform else _find_multiplier(model, rv, clients)
        is_indexed = any(isinstance(node.op, AdvancedSubtensor) for node in clients[rv])
        has_groups = None in rv.type.shape or prod(rv.type.shape) >= MIN_GROUP_COUNT
        if scale or multiplier is not None or (has_groups and (location or is_indexed)):
            effects.append(Effect(rv, multiplier, scale))
    return effects


def find_multivariate_effects(model: pm.Model) -> list[Variable]:
    """The MvNormal, ZeroSumNormal, random walk and AR variables whose scale is random."""
    scales = {rv: get_multivariate_scale(rv) for rv in model.free_RVs}
    return [
        rv
        for rv, scale in scales.items()
        if scale is not None
        and find_parents(model, [scale])
        and type(model.rvs_to_transforms[rv])
        is (ZeroSumTransform if isinstance(rv.owner.op, ZeroSumNormalRV) else type(None))
    ]


def get_multivariate_scale(rv: Variable) -> Variable | None:
    """The sd of the elements or the innovations of `rv`, or None for another distribution."""
    op, inputs = rv.owner.op, rv.owner.inputs
    if isinstance(op, MvNormalRV):
        return pt.sqrt(pt.diagonal(inputs[-1], axis1=-2, axis2=-1))
    if isinstance(op, ZeroSumNormalRV):
        return inputs[2]
    if isinstance(op, AutoRegressiveRV):
        return inputs[1][..., None]
    if isinstance(op, RandomWalkRV):
        family = get_family(inputs[1])
        if family in LOCATION_SCALE_FAMILIES and family != "lognormal":
            return pt.moveaxis(get_parameters(inputs[1])[-1][:1], 0, -1)
    return None


def find_support_bounds(model: pm.Model, rv: Variable) -> list[Variable] | None:
    """The lower and upper bounds of a discrete variable, if they are finite and not random."""
    if (get_bounds := FINITE_SUPPORTS.get(get_family(rv))) is None:
        return None
    bounds = [pt.as_tensor(x) for x in get_bounds(*get_parameters(rv))]
    return None if find_parents(model, bounds) else bounds


def find_parents(model: pm.Model, outputs: Iterable[Variable]) -> list[Variable]:
    """The free variables whose values, and not only shapes, `outputs` are direct functions of."""
    outputs = list(outputs)
    nodes = ancestors(outputs, blockers=model.basic_RVs)
    shapes = [x for x in nodes if isinstance(get_op(x), Shape | Shape_i)]
    reached = set(ancestors(outputs, blockers=[*model.basic_RVs, *shapes]))
    return [rv for rv in model.free_RVs if rv in reached]


def is_discrete(rv: Variable) -> bool:
    return not rv.dtype.startswith("float")


def get_op(variable: Variable) -> Any:
    return variable.owner.op if variable.owner else None


def get_family(rv: Variable) -> str:
    """The name of a `RandomVariable` op, such as "normal". Empty for any other op."""
    op = get_op(rv)
    return op.name if isinstance(op, RandomVariable) else ""


def get_parameters(rv: Variable) -> list[Variable]:
    return list(rv.owner.op.dist_params(rv.owner))


def _find_multiplier(model: pm.Model, rv: Variable, clients: Clients) -> Variable | None:
    """The product of the random factors that scale `rv`, directly or after it is indexed."""
    multiplier, current, is_aligned = None, rv, True
    while nodes := [x for x in clients[current] if isinstance(x.op, Elemwise | VIEW_OPS)]:
        node = nodes[0]
        scalar_op = getattr(node.op, "scalar_op", None)
        if isinstance(node.op, VIEW_OPS):
            is_aligned &= isinstance(node.op, ViewOp)
        elif isinstance(scalar_op, Mul | TrueDiv) and len(node.inputs) == 2:
            factor = node.inputs[node.inputs[0] is current]
            is_divisor = isinstance(scalar_op, TrueDiv)
            if all(factor.type.broadcastable):
                factor = factor.squeeze()
            elif not is_aligned or not _is_broadcastable_to(factor, rv):
                break
            if rv in ancestors([factor]) or (is_divisor and node.inputs[1] is current):
                break
            if find_parents(model, [factor]):
                # A prediction at new values of a predictor must keep `rv`, and not the product.
                roots = set(ancestors([factor], blockers=model.basic_RVs))
                if any(x.ndim and x in roots for x in model.data_vars):
                    break
                factor = 1 / factor if is_divisor else factor
                multiplier = factor if multiplier is None else multiplier * factor
        else:
            break
        current = node.outputs[0]
    # The product of two scalars is as likely to be any other term as a non-centered effect.
    return multiplier if rv.ndim else None


def _is_broadcastable_to(factor: Variable, rv: Variable) -> bool:
    return factor.ndim == rv.ndim and all(
        size == 1 or (target != 1 and (size == target or None in (size, target)))
        for size, target in zip(factor.type.shape, rv.type.shape, strict=True)
    )
