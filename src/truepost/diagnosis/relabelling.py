"""Find the exchanges of mixture components that leave a model's posterior density unchanged."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import combinations, islice, product

import numpy as np
from pymc.distributions.mixture import MixtureRV
from pymc.logprob import transforms
from pytensor import scalar as ps
from pytensor.graph.basic import Variable
from pytensor.scan.op import Scan
from pytensor.tensor.sort import ArgSortOp, SortOp
from pytensor.tensor.special import LogAddExp, LogSumExp

from truepost.core.types import Array, Values
from truepost.diagnosis.evaluation import get_op
from truepost.diagnosis.factors import FactorGraph, is_continuous

# Maps a value to its relabelled value. Leading axes, such as draws, are kept.
type Operation = Callable[[Array], Array]
# Each changed variable's new value is an operation on the value of a source variable.
type Change = dict[Variable, tuple[Variable, Operation]]

# Transforms that map each element on its own, and increase.
ELEMENTWISE_TRANSFORMS = (
    type(None),
    transforms.LogTransform,
    transforms.LogOddsTransform,
    transforms.IntervalTransform,
)
# Transforms whose range is closed under permutation. `ordered` is not among them.
EXCHANGEABLE_TRANSFORMS = (
    *ELEMENTWISE_TRANSFORMS,
    transforms.SimplexTransform,
    transforms.CircularTransform,
)
# Longer axes index observations or groups, not components.
MAX_COMPONENT_COUNT = 50
# More variables than this of one family and shape are coefficients, not components.
MAX_SEPARATE_COUNT = 5
# Bounds on the search: each candidate costs one evaluation of the likelihood.
MAX_CANDIDATES_PER_SWAP = 24
MAX_FAILED_SWAPS_PER_SIZE = 3


@dataclass(frozen=True)
class Relabelling:
    """An exchange of components `index` and `index + 1`, which is its own inverse.

    Attributes:
        variables: The continuous variables whose exchanged elements the likelihood depends on.
        key: The one of them by which to order the components.
    """

    change: Change
    index: int
    variables: list[Variable]
    key: Variable

    def apply(self, values: Values) -> Values:
        """Return the new values of the changed variables, by name."""
        return {rv.name: apply(values[x.name]) for rv, (x, apply) in self.change.items()}


def find_relabellings(graph: FactorGraph) -> Iterator[Relabelling]:
    """Yield the exchanges that preserve the prior and every term of the likelihood."""
    parents = frozenset().union(*map(graph.find_parents, graph.likelihoods))
    relevant = graph.add_ancestral_variables(parents)
    if not _has_latent_classes(graph, relevant):
        return
    variables = [
        rv
        for rv in relevant
        if isinstance(graph.model.rvs_to_transforms[rv], EXCHANGEABLE_TRANSFORMS)
    ]
    likelihood = [graph.get_log_density(factor) for factor in graph.likelihoods]
    sizes = {2}.union(*(graph.point.evaluate(rv).shape for rv in variables if is_continuous(rv)))
    for size in sorted(size for size in sizes if 2 <= size <= MAX_COMPONENT_COUNT):
        last_index = -1
        for index in range(size - 1):
            if index - last_index > MAX_FAILED_SWAPS_PER_SIZE:
                break
            candidates = _generate_changes(graph, variables, size, index)
            for change in islice(candidates, MAX_CANDIDATES_PER_SWAP):
                values = _apply_change(graph, change)
                other = graph.point.replace(values)
                if (
                    graph.is_invariant(likelihood, other)
                    and graph.is_prior_invariant(list(change), other)
                    and (affected := _find_effective_variables(graph, values, likelihood))
                ):
                    last_index = index
                    yield Relabelling(change, index, affected, _select_key(graph, affected))


def _has_latent_classes(graph: FactorGraph, variables: list[Variable]) -> bool:
    """Return whether the model has a mixture, a discrete label, or a sum over classes."""
    factors = variables + graph.likelihoods
    parameters = [x for factor in factors for x in graph.get_parameters(factor)]
    if any(isinstance(get_op(x), SortOp | ArgSortOp) for x in graph.find_ancestors(parameters)):
        return False  # Sorted components are identified.
    if not all(map(is_continuous, variables)):
        return True
    if any(isinstance(factor.owner.op, MixtureRV) for factor in factors):
        return True
    terms = graph.find_ancestors([graph.get_log_density(x) for x in graph.likelihoods])
    return any(
        isinstance(get_op(x), LogSumExp | LogAddExp)
        or (isinstance(get_op(x), Scan) and graph.potentials)
        or (
            isinstance(get_op(x), ps.Exp)
            and any(isinstance(get_op(y), ps.Switch | ps.Pow) for y in graph.find_ancestors([x]))
        )
        for x in terms
    )


def _generate_changes(
    graph: FactorGraph, variables: list[Variable], size: int, index: int
) -> Iterator[Change]:
    """Yield ways to exchange components `index` and `index + 1` of `size`, the fullest first."""
    order = np.arange(size)
    order[[index, index + 1]] = index + 1, index
    choices: list[list[Change]] = []
    for rv in variables:
        changes = [{rv: (rv, operation)} for operation in _list_operations(graph, rv, order)]
        choices.append([change for change in changes if _may_preserve_prior(graph, change)])
    # Components may also be separate variables, such as mu1 and mu2.
    groups = defaultdict(list)
    for rv in filter(is_continuous, variables):
        groups[type(rv.owner.op), graph.point.evaluate(rv).shape].append(rv)
    for group in (group for group in groups.values() if len(group) <= MAX_SEPARATE_COUNT):
        for first, second in combinations(group, 2):
            operations = [[np.asarray, *_list_operations(graph, x, order)] for x in (first, second)]
            changes = [
                {first: (second, b), second: (first, a)} for a, b in zip(*operations, strict=False)
            ]
            choices.append([change for change in changes if _may_preserve_prior(graph, change)])
    choices = [changes for changes in choices if changes]
    subsets = (
        subset for count in range(len(choices), 0, -1) for subset in combinations(choices, count)
    )
    # Subsets that change one variable twice cost no evaluation, but their count is exponential.
    for subset in islice(subsets, MAX_CANDIDATES_PER_SWAP**3):
        for selection in product(*subset):
            merged = {rv: source for change in selection for rv, source in change.items()}
            if len(merged) == sum(map(len, selection)):
                yield merged


def _list_operations(graph: FactorGraph, rv: Variable, order: Array) -> list[Operation]:
    """Return the ways in which `rv` could change when the components are put in `order`."""
    value = graph.point.evaluate(rv)
    if not is_continuous(rv):
        return [lambda labels: order[labels.astype(int)]] if np.isin(value, order).all() else []
    axes = [axis - value.ndim for axis, length in enumerate(value.shape) if length == order.size]
    operations: list[Operation] = [partial(np.take, indices=order, axis=axis) for axis in axes]
    if len(axes) > 1:
        # A transition matrix.
        operations.insert(0, lambda matrix: matrix.take(order, axes[0]).take(order, axes[1]))
    transform = graph.model.rvs_to_transforms[rv]
    is_bounded = isinstance(transform, transforms.LogOddsTransform | transforms.IntervalTransform)
    if order.size == 2 and value.size == 1 and is_bounded and 0 < value.item() < 1:
        operations.append(lambda weight: 1 - weight)  # The weight of one of two components.
    return operations


def _apply_change(graph: FactorGraph, change: Change) -> dict[Variable, Array]:
    """Return the changed values of the test point."""
    return {rv: apply(graph.point.evaluate(source)) for rv, (source, apply) in change.items()}


def _may_preserve_prior(graph: FactorGraph, change: Change) -> bool:
    """Return False if `change` alters the density of variables whose priors are fixed."""
    if any(map(graph.find_parents, change)):
        return True
    other = graph.point.replace(_apply_change(graph, change))
    return graph.is_density_invariant(list(change), other)


def _find_effective_variables(
    graph: FactorGraph, values: dict[Variable, Array], likelihood: list[Variable]
) -> list[Variable]:
    """Return the continuous variables whose exchanged elements the likelihood depends on."""
    affected = []
    for rv in filter(is_continuous, values):
        value = graph.point.evaluate(rv)
        perturbed = np.where(values[rv] == value, value, 0.9 * value)
        if not graph.is_invariant(likelihood, graph.point.replace({rv: perturbed})):
            affected.append(rv)
    return affected


def _select_key(graph: FactorGraph, variables: list[Variable]) -> Variable:
    # A location is the best variable to order, and has no transform.
    is_transformed = {rv: graph.model.rvs_to_transforms[rv] is not None for rv in variables}
    is_weight = {rv: rv.owner.op.ndim_supp > 0 or rv.ndim == 0 for rv in variables}
    return min(variables, key=lambda rv: (is_transformed[rv], is_weight[rv]))
