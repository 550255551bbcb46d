"""The total mass of a model's prior, by which the marginal likelihood is normalized."""

import math

from pymc.distributions.transforms import Ordered
from pymc.logprob.transforms import ChainedTransform
from pytensor.graph.basic import Variable
from pytensor.tensor.random.op import RandomVariable

from truepost.derive.derivation import derive_exact
from truepost.derive.verification import Verifier
from truepost.errors import NoExactPosterior
from truepost.graph.model_graph import ModelGraph, ParameterizedGraph, is_custom

# A log mass within the tolerance of quadrature counts as zero.
LOG_MASS_TOLERANCE = 1e-4


def compute_log_prior_mass(parameterized: ParameterizedGraph) -> float | None:
    """The log prior probability of the support that the transforms allow.

    None if the prior is improper, a `CustomDist` is not normalized, or its integration fails.
    """
    model_graph = parameterized.model_graph
    if model_graph.has_flat_prior():
        return None
    custom = [rv for rv in model_graph.free if is_custom(rv)]
    restricted = [
        rv
        for rv in model_graph.free
        if rv not in custom and parameterized.has_restricted_support(rv)
    ]
    try:
        if custom and abs(_integrate_prior(model_graph, custom)) > LOG_MASS_TOLERANCE:
            return None
        # An exchangeable vector has each order with equal probability, whatever its parents are.
        others = [rv for rv in restricted if not _is_ordered_exchangeable(model_graph, rv)]
        integrated = model_graph.select_prior(others).free
        shapes = [parameterized.latents[rv].shape for rv in restricted if rv not in integrated]
        log_order_count = sum(math.prod(x[:-1]) * math.lgamma(x[-1] + 1) for x in shapes)
        return (_integrate_prior(model_graph, others) if others else 0.0) - log_order_count
    except NoExactPosterior:
        return None


def _integrate_prior(model_graph: ModelGraph, variables: list[Variable]) -> float:
    joint = derive_exact(model_graph.select_prior(variables))
    Verifier(joint)
    return joint.log_mass


def _is_ordered_exchangeable(model_graph: ModelGraph, rv: Variable) -> bool:
    """Whether `rv` is i.i.d. along its last axis, and its transform only sorts that axis."""
    op, (transform, default) = rv.owner.op, model_graph.get_transforms(rv)
    *first, last = transform.transform_list if type(transform) is ChainedTransform else [transform]
    return (
        type(last) is Ordered
        and not last.positive
        and len(first) <= 1
        and all(model_graph.is_same_transform(x, default) for x in first)
        and isinstance(op, RandomVariable)
        and op.ndim_supp == 0
        and all(x.ndim == 0 or x.type.broadcastable[-1] for x in op.dist_params(rv.owner))
    )
