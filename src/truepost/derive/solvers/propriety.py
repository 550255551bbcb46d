"""The elements along which a posterior may have infinite mass."""

from contextlib import suppress

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from truepost.core.types import Array
from truepost.derive.partition import Part
from truepost.derive.symbolic import linear_combination as linear
from truepost.derive.symbolic.linear_combination import UnsupportedExpression
from truepost.graph.model_graph import FLAT_PRIOR_OPS, is_custom


def find_unnormalized_elements(part: Part) -> Array | None:
    """Which integrated elements enter a term that is neither normalized nor bounded above.

    Where those are bounded, so are such terms, and the priors of the other elements integrate
    to one. So infinite mass would show in their tails. None if the model has no unnormalized term.
    """
    parameterized, algebra = part.messages.parameterized, part.algebra
    model_graph, variables = parameterized.model_graph, set()
    if not model_graph.has_unnormalized_term():
        return None
    for owner, parents in model_graph.parents.items():
        if owner not in model_graph.values:
            is_unnormalized = not _is_bounded_above(part, parameterized.terms[owner])
        else:
            nodes = ancestors([owner], blockers=model_graph.values.keys() - {owner})
            ops = {
                type(x.owner.op).__name__
                for x in nodes
                if x.owner and (x is owner or x not in model_graph.values)
            }
            is_unnormalized = is_custom(owner) or not ops.isdisjoint(FLAT_PRIOR_OPS)
        if is_unnormalized:
            variables |= {owner, *parents}
    latents = [latent for rv, latent in parameterized.latents.items() if rv in variables]
    elements = np.concatenate([[], *[algebra.elements[x].ravel() for x in latents]])
    # The integral over an eliminated element may be unbounded in any integrated one.
    is_eliminated = any(np.isin(x.elements, elements).any() for x in part.conditionals)
    return np.isin(part.integrated, elements) | is_eliminated


@np.errstate(all="ignore")
def _is_bounded_above(part: Part, term: Variable) -> bool:
    with suppress(UnsupportedExpression):
        bounds = linear.compute_bounds(part.algebra.basis, part.algebra.to_combination(term))
        return bool(np.all(bounds[1] < np.inf))
    return False
