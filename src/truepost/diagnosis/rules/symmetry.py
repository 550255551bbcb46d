"""`non-identified`: a rotation or a change of sign leaves the posterior density unchanged."""

from collections.abc import Iterator
from itertools import islice, product

import numpy as np
from pymc.distributions.transforms import ZeroSumTransform
from pymc.logprob.transforms import IntervalTransform
from pytensor import scalar as ps
from pytensor.graph.basic import Variable
from pytensor.tensor.math import Dot

from truepost.core.findings import Finding
from truepost.diagnosis.evaluation import get_op
from truepost.diagnosis.factors import FactorGraph, is_continuous, skip_unsupported

type Change = dict[Variable, np.ndarray]

# Each candidate set of variables costs a few evaluations of the likelihood's parameters.
MAX_CANDIDATE_COUNT = 24
# Any angle that is not a rational multiple of pi.
ROTATION_ANGLE = 0.7
REPAIRS = {
    "Rotating": "Make the loading matrix lower triangular with a positive diagonal, or report "
    "only quantities that rotation preserves.",
    "Negating": "Constrain one element to be positive, for example with a HalfNormal prior.",
}


def find_orthogonal_symmetries(graph: FactorGraph) -> Iterator[Finding]:
    """Report variables that the likelihood sees only through products, squares or norms."""
    parameters = [x for factor in graph.likelihoods for x in graph.get_parameters(factor)]
    reported: set[Variable] = set()
    for variables in islice(_find_candidates(graph, parameters), MAX_CANDIDATE_COUNT):
        with skip_unsupported():
            if not reported.isdisjoint(variables):
                continue
            for operation, change in _generate_changes(graph, variables):
                other = graph.point.replace(change)
                if (
                    graph.is_invariant(parameters, other)
                    and not _is_unused(graph, change, parameters)
                    and graph.is_prior_invariant(variables, other)
                ):
                    reported.update(variables)
                    message = (
                        f"{operation} {' and '.join(rv.name for rv in variables)} leaves the "
                        "posterior density unchanged, so the data cannot identify the values and "
                        f"the posterior mean is 0. {REPAIRS[operation]}"
                    )
                    yield Finding("non-identified", variables[0].name, "warning", message)
                    break


def _find_candidates(graph: FactorGraph, parameters: list[Variable]) -> list[list[Variable]]:
    """Return the sets of unconstrained variables that meet in a product or an even function."""
    signed = frozenset(rv for rv in graph.free if _can_change_sign(graph, rv))
    # A Potential that is even in one variable is usually a prior, and its mode is then at 0.
    observed_parents = frozenset().union(*map(graph.find_parents, graph.observed))
    groups: list[frozenset[Variable]] = []
    for x in graph.find_ancestors(parameters):
        op = getattr(get_op(x), "core_op", get_op(x))
        if x.owner is None or x in graph.free:
            continue
        operands = [found for y in x.owner.inputs if (found := graph.find_dependencies(y) & signed)]
        if isinstance(op, ps.Mul | ps.TrueDiv | Dot) and len(operands) > 1:
            groups += [frozenset(pair) for pair in product(operands[0], operands[1])]
            groups += [operands[0] | {rv} for rv in operands[1]]
            groups += [operands[1] | {rv} for rv in operands[0]]
            groups.append(frozenset().union(*operands))
        elif isinstance(op, ps.Pow | ps.Sqr | ps.Abs | ps.Cos | ps.Cosh) and operands:
            even = operands[0] & observed_parents
            groups += [*(frozenset([rv]) for rv in even), even]
    groups = [group for group in groups if len(group) > 1 or group & observed_parents]
    # A hierarchical mean must change sign with its children.
    groups += [signed.intersection(graph.add_ancestral_variables(group)) for group in groups]
    indices = {tuple(sorted(map(graph.free.index, group))) for group in groups}
    return [[graph.free[i] for i in group] for group in sorted(indices, key=lambda x: (len(x), x))]


def _can_change_sign(graph: FactorGraph, rv: Variable) -> bool:
    """Return whether the prior covers both signs. A custom transform may resolve the symmetry."""
    transform = graph.model.rvs_to_transforms[rv]
    if isinstance(transform, IntervalTransform):
        negated = graph.point.replace({rv: -graph.point.evaluate(rv)})
        return bool(np.isfinite(negated.evaluate(graph.get_log_density(rv))).all())
    return is_continuous(rv) and isinstance(transform, ZeroSumTransform | None)


def _generate_changes(
    graph: FactorGraph, variables: list[Variable]
) -> Iterator[tuple[str, Change]]:
    values = [graph.point.evaluate(rv) for rv in variables]
    cosine, sine = np.cos(ROTATION_ANGLE), np.sin(ROTATION_ANGLE)
    for axes in product(*(range(value.ndim) for value in values)):
        lengths = {value.shape[axis] for value, axis in zip(values, axes, strict=True)}
        if len(lengths) == 1 and min(lengths) > 1:
            change = {rv: value.copy() for rv, value in zip(variables, values, strict=True)}
            for value, axis in zip(change.values(), axes, strict=True):
                plane = np.moveaxis(value, axis, -1)[..., :2]
                plane[...] = plane @ [[cosine, -sine], [sine, cosine]]
            yield "Rotating", change
    yield "Negating", {rv: -value for rv, value in zip(variables, values, strict=True)}


def _is_unused(graph: FactorGraph, change: Change, parameters: list[Variable]) -> bool:
    """Return whether the invariance is trivial, because the changed elements have no effect."""
    perturbed = {}
    for rv, changed in change.items():
        value = graph.point.evaluate(rv)
        perturbed[rv] = np.where(changed == value, value, 0.9 * value + 0.01)
    return graph.is_invariant(parameters, graph.point.replace(perturbed))
