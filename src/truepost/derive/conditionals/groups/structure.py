"""Find the elements that fall into small groups with no common term."""

import numpy as np

from truepost.core.types import Array
from truepost.derive.conditionals.base import SymbolicDensity
from truepost.derive.symbolic.algebra import Algebra
from truepost.derive.symbolic.factor_graph import build_incidence, label_components
from truepost.derive.symbolic.log_density import Terms

# A tensor-product rule in more dimensions has too many nodes.
MAX_GROUP_SIZE = 3
# A continuous variable with fewer elements is cheaper to integrate with the other scalars.
MIN_GROUP_COUNT = 4


def find_group_elements(density: SymbolicDensity) -> list[int]:
    """Unbounded counts, then continuous variables from the largest, while the groups stay small."""
    algebra, elements = density.algebra, density.numerical_elements
    properties = algebra.basis.properties[elements]
    is_count = ~properties["is_analytic"] & np.isfinite(properties["low"])
    is_count &= np.isinf(properties["high"])
    is_real = properties["is_analytic"] & (algebra.simplex[elements, 1] == 0)
    by_size = sorted(algebra.elements.values(), key=lambda ids: -ids.size)
    counts = [x for ids in by_size if len(x := np.intersect1d(ids, elements[is_count]))]
    reals = [np.intersect1d(ids, elements[is_real]) for ids in by_size]
    if not (variables := counts + [x for x in reals if len(x) >= MIN_GROUP_COUNT]):
        return []
    incidence = build_incidence(algebra, density.terms)[0]
    # A count fills its group.
    load = np.where(algebra.basis.properties["is_analytic"], 1, MAX_GROUP_SIZE)
    selected = np.zeros(0, int)
    for members in variables:
        extended = np.append(selected, members)
        labels = label_components(incidence[extended])
        is_small = np.bincount(labels, load[extended])[labels[len(selected) :]] <= MAX_GROUP_SIZE
        # A coefficient that happens to enter few groups would only raise their dimension.
        if is_small.mean() >= 1 / 2:
            selected = np.append(selected, members[is_small])
    return selected.tolist()


def split_groups(algebra: Algebra, terms: Terms, elements: Array) -> list[Array]:
    """The sorted `elements` as arrays shaped (dimension, group), one for each kind of group."""
    labels = label_components(build_incidence(algebra, terms)[0][elements])
    order = np.argsort(labels, kind="stable")
    kinds = np.where(
        algebra.basis.properties["is_analytic"][elements], np.bincount(labels)[labels], 0
    )
    return [
        elements[order][kinds[order] == kind].reshape(-1, max(kind, 1)).T
        for kind in np.unique(kinds)
    ]


def find_term_groups(algebra: Algebra, basis_ids: Array, members: Array) -> Array:
    """The column of `members` that each basis function depends on, or -1."""
    basis = algebra.basis
    group_of = {x: group for row in members.tolist() for group, x in enumerate(row)}
    set_ids, inverse = np.unique(basis.properties["dependencies"][basis_ids], return_inverse=True)
    groups = [next((group_of[x] for x in basis.sets[i] if x in group_of), -1) for i in set_ids]
    return np.array(groups, int)[inverse]
