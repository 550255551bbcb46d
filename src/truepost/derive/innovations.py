"""Change variables from the innovations of a recursion to its states.

In a non-centered random walk, each state depends on all earlier innovations. In terms of the
states, each innovation depends on two, so the density is sparse. The map is a bijection if each
state has its own innovation, whose coefficient is not zero. Its Jacobian is then triangular.
"""

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import toposort

from truepost.core.types import Array
from truepost.derive.symbolic import linear_combination as linear
from truepost.derive.symbolic.algebra import Algebra
from truepost.derive.symbolic.basis_functions import ONE
from truepost.derive.symbolic.linear_combination import UnsupportedExpression
from truepost.errors import NoExactPosterior
from truepost.graph.model_graph import LatentVariable, ModelGraph, ParameterizedGraph
from truepost.graph.recursions import Recursion, Substitution, build_recursion


def parameterize_by_states(
    model_graph: ModelGraph, eliminated: Collection[Variable], transformed: Collection[Variable]
) -> ParameterizedGraph:
    """The graph of the model, with the states of its recursions as leaves wherever possible."""
    parameterized = ParameterizedGraph(model_graph, eliminated, transformed)
    if not any(step.name in ("CumOp", "Scan") for step in parameterized.graph.steps.values()):
        return parameterized
    terms = [term for owner, term in model_graph.terms.items() if owner not in eliminated]
    for node in toposort(terms, blockers=[*model_graph.values, *model_graph.values.values()]):
        graph = parameterized.graph
        if node.outputs[0] not in graph.steps:
            continue
        with np.errstate(all="ignore"), suppress(UnsupportedExpression, NoExactPosterior):
            recursion = build_recursion(node, graph.get_base_value)
            if recursion and (new := _find_substitution(parameterized, recursion, eliminated)):
                substitutions = [*parameterized.substitutions, new]
                parameterized = ParameterizedGraph(
                    model_graph, eliminated, transformed, substitutions
                )
    return parameterized


def _find_substitution(
    parameterized: ParameterizedGraph, recursion: Recursion, eliminated: Collection[Variable]
) -> Substitution | None:
    graph, latents, model_graph = (
        parameterized.graph,
        parameterized.latents,
        parameterized.model_graph,
    )
    update = recursion.update
    for substitution in parameterized.substitutions:
        aliases = _include_random_variables(model_graph, substitution.definitions)
        update = graph_replace(update, aliases | substitution.outputs, strict=False)
    graph.add_leaf(recursion.states, recursion.base_states)
    resolved = graph.add_expression(update)
    inputs = {rv: x for rv, x in latents.items() if x.leaf in graph.leaves[resolved]}
    # Replacing a parent of another input would also change that input's distribution.
    parents = model_graph.select_prior([x for rv in inputs for x in model_graph.parents[rv]]).free
    substituted = {rv for x in parameterized.substitutions for rv in x.leaves}
    candidates = [
        rv
        for rv, x in inputs.items()
        if (rv in substituted or x.leaf is model_graph.values[rv])
        and x.leaf.type.dtype == "float64"
        and not hasattr(x.leaf.type, "dims")
        and not np.isfinite([np.max(x.low), np.min(x.high)]).any()
        and rv not in eliminated
        and rv not in parents
    ]
    if not candidates:
        return None
    # A later entry takes precedence: the largest variable that does not already hold states.
    candidates.sort(key=lambda rv: (rv not in substituted, latents[rv].size))
    states = LatentVariable("states", recursion.states, recursion.base_states)
    others = [x for rv, x in inputs.items() if rv not in candidates]
    algebra = Algebra(graph, [states, *others, *[latents[rv] for rv in candidates]])
    first_candidate = 1 + states.size + sum(x.size for x in others)
    if (match := _match_innovations(algebra, resolved, first_candidate)) is None:
        return None
    innovations, signs = match
    indices = {}
    for rv in candidates:
        elements = algebra.elements[latents[rv]].ravel()
        if len(rows := np.flatnonzero(np.isin(innovations, elements))):
            indices[rv] = rows, innovations[rows] - elements[0]
    return _build_substitution(parameterized, recursion, update, indices, signs)


def _match_innovations(
    algebra: Algebra, update: Variable, first_candidate: int
) -> tuple[Array, Array] | None:
    """For each state, the element that is its innovation, and the sign of its coefficient.

    An innovation enters one term of all the updates, linearly. A state has none, marked by ONE,
    only if it depends on no state.
    """
    basis, element_count = algebra.basis, len(algebra.variable_of)
    combination = linear.fold_squares(basis, algebra.to_combination(update)).merge_terms()
    weights, basis_ids = combination.get_dense_rows()
    row, term = np.nonzero(weights)
    distinct, inverse, counts = np.unique(
        basis_ids[row, term], return_inverse=True, return_counts=True
    )
    use_counts, reads_state = [0] * element_count, []
    for basis_id, count in zip(distinct.tolist(), counts.tolist(), strict=True):
        dependencies = basis.get_dependencies(basis_id)
        reads_state.append(min(dependencies, default=element_count) <= combination.size)
        for x in dependencies:
            use_counts[x] += count

    def find_innovation(basis_id: int) -> int:
        for x, power in basis.get_factors(basis_id):
            if first_candidate <= x < element_count and power == 1 and use_counts[x] == 1:
                factor = basis.remove_factor(basis_id, x)
                # A positive analytic coefficient is zero with probability 0.
                is_nonzero = basis.properties["is_analytic"][factor]
                others = basis.get_dependencies(factor)
                is_independent = x not in others and min(others, default=x) > combination.size
                if is_nonzero and is_independent and basis.has_positive_factors(factor):
                    return x
        return ONE

    elements = np.array([*map(find_innovation, distinct.tolist())], int)[inverse]
    innovations, signs = np.zeros(combination.size, int), np.ones(combination.size)
    np.maximum.at(innovations, row, elements)
    is_selected = (elements == innovations[row]) & (elements != ONE)
    signs[row[is_selected]] = np.sign(weights[row, term][is_selected])
    is_recurrent = np.array(reads_state, bool)[inverse]
    if not innovations.any() or not innovations[row[is_recurrent]].all():
        return None
    return innovations, signs


def _build_substitution(
    parameterized: ParameterizedGraph,
    recursion: Recursion,
    update: Variable,
    indices: dict[Variable, tuple[Array, Array]],
    signs: Array,
) -> Substitution:
    """`indices` pairs the rows of the states with flat indices of their innovations."""
    latents, leaves = parameterized.latents, {}
    for rv, (rows, index) in indices.items():
        initial_value = latents[rv].initial_value.copy()
        initial_value.flat[index] = np.nan_to_num(recursion.base_states[rows], posinf=0, neginf=0)
        leaves[rv] = latents[rv].leaf.type(name=rv.name), initial_value

    def set_innovations(rv: Variable, array: Any, values: Any) -> Variable:
        flat = pt.as_tensor(array).ravel()
        return pt.set_subtensor(flat[indices[rv][1]], values).reshape(latents[rv].shape)

    def evaluate_update(states: Variable, innovation: float) -> Variable:
        values = {
            latents[rv].leaf: set_innovations(rv, leaves[rv][0], innovation) for rv in indices
        }
        aliases = _include_random_variables(parameterized.model_graph, values)
        return graph_replace(update, aliases | {recursion.states: states}, strict=False)

    zeros = pt.as_tensor(np.zeros(len(signs)))
    states = offset = evaluate_update(zeros, 0.0)
    for rv, (rows, index) in indices.items():
        states = pt.set_subtensor(states[rows], leaves[rv][0].ravel()[index])
    residuals = states - evaluate_update(states, 0.0)
    coefficients = evaluate_update(zeros, 1.0) - offset
    definitions = {
        # As a ratio, so that its square is a scale times the square of a sparse expression.
        latents[rv].leaf: set_innovations(rv, leaves[rv][0], residuals[rows])
        / set_innovations(rv, np.ones(latents[rv].shape), coefficients[rows])
        for rv, (rows, _) in indices.items()
    }
    outputs: Sequence[Variable] = graph_replace(
        list(recursion.outputs.values()), {recursion.states: states}, strict=False
    )
    rows = np.concatenate([rows for rows, _ in indices.values()])
    log_jacobian = -pt.log(signs[rows] * coefficients[rows]).sum()
    return Substitution(
        leaves, definitions, dict(zip(recursion.outputs, outputs, strict=True)), log_jacobian
    )


def _include_random_variables(
    model_graph: ModelGraph, values: dict[Variable, Variable]
) -> dict[Variable, Variable]:
    """A graph may refer to a free variable by its value or by the random variable itself."""
    return values | {rv: values[x] for rv, x in model_graph.values.items() if x in values}
