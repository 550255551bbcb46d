"""The PyMC lines with which a user would sum out a discrete variable.

They give the marginal model alone, which does not recover the draws of that variable.
"""

from collections.abc import Sequence
from math import prod

import numpy as np
import pymc as pm

from truepost.core.types import Values
from truepost.graph import evaluate
from truepost.reparameterization.changes import Change
from truepost.reparameterization.conditionals import Joint, MarkovChain
from truepost.reparameterization.editing import infer_shape
from truepost.reparameterization.enumeration import Enumeration
from truepost.reparameterization.source import format_identifier
from truepost.reparameterization.sparsity import NO_INPUT

JOINT_LINES = "total = pt.logsumexp(table.sum(axis=1))"
ALIGNED_LINES = "total = pt.logsumexp(table.reshape(({count}, -1, {size})).sum(axis=1), axis=0)"
INDEPENDENT_LINES = """owners = arrays[{key!r}]  # the element of {name} in each term, or -1
sums = pt.zeros(({size} + 1, {count}))[owners].inc(table.T)[:-1]
total = pt.logsumexp(sums, axis=1)"""
CHAIN_LINES = """owners = arrays[{key!r}]  # the pair of neighbors in each term, or -1
pairs = pt.zeros(({size}, {count}**2))[owners].inc(table.T)[:-1].reshape((-1, {count}, {count}))
pairs = pairs[1::2].set(pairs[1::2].transpose(0, 2, 1))
forward = pytensor.scan(
    lambda pair, previous: pt.logsumexp(previous[:, None] + pair, axis=0),
    sequences=[pairs],
    outputs_info=[pt.zeros({count})],
    return_updates=False,
)
total = pt.logsumexp(forward[-1])"""


def describe_marginalization(
    model: pm.Model,
    name: str,
    support: range,
    factor_names: Sequence[str],
    enumeration: Enumeration,
) -> Change:
    identifier, owners = format_identifier(name), enumeration.owners
    shape = tuple(int(size) for size in evaluate(infer_shape(model[name]), {}))
    size, count, values = prod(shape), len(support), f"np.arange({support.start}, {support.stop})"
    if enumeration.conditional_type is MarkovChain:
        states = f"np.indices(({count}, {count})).reshape(2, -1).T[:, np.arange({size}) % 2]"
        states = f"{support.start} + {states}.reshape(-1, *{shape})"
        template, reason = CHAIN_LINES, "It is a Markov chain, summed by the forward algorithm."
    elif enumeration.conditional_type is Joint or size == 1:
        states = f"np.stack(np.meshgrid(*[{values}] * {size}), axis=-1).reshape(-1, *{shape})"
        states = states if shape else values
        template, reason = JOINT_LINES, f"It is summed over its {count**size:,} states."
    else:
        states = f"np.multiply.outer({values}, np.ones({shape}, int))"
        is_aligned = (
            np.array_equal(owners, np.arange(len(owners)) % size) and not len(owners) % size
        )
        template = ALIGNED_LINES if is_aligned else INDEPENDENT_LINES
        reason = f"Each element is summed over its {count:,} states."
    key = f"{identifier}_owners"
    arrays: Values = {key: owners} if "owners" in template else {}
    comments, terms = zip(*(_format_term(model, name, x) for x in factor_names), strict=True)
    total = "total"
    if (owners == NO_INPUT).any():
        total = "pt.concatenate([total.ravel(), table[0, owners < 0]])"
    lines = [
        *comments,
        f"terms = pt.concatenate([x.ravel() for x in [{', '.join(terms)}]])",
        f"states = {states}",
        f"table = pytensor.graph.vectorize_graph(terms, {{{identifier}: pt.as_tensor(states)}})",
        template.format(key=key, name=identifier, size=size, count=count),
        f"{identifier}_marginal = pm.Potential({name + '_marginal'!r}, {total})",
    ]
    reason += " The returned model also draws it, from its exact conditional."
    return Change(name, "marginalized", reason, "\n".join(lines), arrays)


def _format_term(model: pm.Model, summed_name: str, name: str) -> tuple[str, str]:
    """A comment on what to change in the declaration of a factor, and its log density."""
    x = format_identifier(name)
    if name == summed_name:
        return (
            f"# Declare {x} with .dist(), which does not add it to the model.",
            f"pm.logp({x}, {x})",
        )
    if name not in model.named_vars or model[name] in model.potentials:
        return f"# Keep {x} as an expression, without pm.Potential.", x
    if model[name] in model.observed_RVs:
        comment = f"# Declare {x} with .dist(). {x}_data is its observed data."
        return comment, f"pm.logp({x}, {x}_data)"
    comment = f"# Give {x} a flat prior. {x}_prior is its present prior, from .dist()."
    return comment, f"pm.logp({x}_prior, {x})"
