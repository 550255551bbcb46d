"""Starts for a search for narrow modes, from the roots of differences such as `x - mu`."""

import numpy as np

from truepost.core.grouping import rank_within
from truepost.core.types import Array
from truepost.derive.conditionals.groups.affine_terms import (
    NONLINEAR,
    OFFSET,
    AffineMatcher,
    build_rows,
)
from truepost.derive.conditionals.groups.density import GroupDensity
from truepost.derive.conditionals.groups.structure import find_term_groups
from truepost.derive.symbolic.basis_functions import ONE
from truepost.derive.symbolic.evaluation import BasisSums

# Each root takes two searches of all groups. Further roots come from data rows.
MAX_ROOTS = 8


def find_root_starts(density: GroupDensity, points: Array, center: Array) -> Array:
    """The origin, and the nearest zero of each difference that is affine in a group.

    A mixture component peaks at such a zero. `center` is shaped (dimension, group, point), and the
    result (dimension, start, group, point). Both are in the coordinates of `density`.
    """
    algebra, members = density.algebra, density.members
    matcher, x = AffineMatcher(algebra, members), density.constrain(center[:, None])[:, 0]
    inputs = np.append(density.integrated, ONE)
    leaves = {algebra.variable_of[element].leaf for element in members.ravel().tolist()}
    groups, roots = [np.arange(members.shape[1])], [0 * x]
    for variable in list(algebra.values):
        if not algebra.graph.match_inputs(variable, "Sub") or leaves.isdisjoint(
            algebra.graph.leaves[variable]
        ):
            continue
        if (difference := algebra.to_combination(variable)).square.any():
            continue
        rows = build_rows(*difference.take(np.arange(difference.size)).get_dense_rows())
        group = np.full(rows.count, -1)
        np.maximum.at(group, rows.row, find_term_groups(algebra, rows.basis_id, members))
        terms = matcher.build_terms("Identity", rows, group, group, group)
        is_known = np.isin(terms.basis_id, inputs) | (terms.basis_id >= len(algebra.variable_of))
        group[terms.row[(terms.slot == NONLINEAR) | ~is_known]] = -1
        terms = terms.select_terms(np.flatnonzero((group >= 0) & (rank_within(group) < MAX_ROOTS)))
        if not (count := len(terms.group)):
            continue
        row, size = terms.row + count * (terms.slot - OFFSET), count * (len(members) + 1)
        sums = BasisSums(algebra, density.integrated, size, row, terms.basis_id, terms.coefficient)
        [offset], slopes = np.split(sums(points).reshape(-1, count, len(points)), [1])
        residual = offset + (slopes * x[:, terms.group]).sum(axis=0)
        groups.append(terms.group)
        roots.append(x[:, terms.group] - slopes * residual / np.square(slopes).sum(axis=0))
    group = np.concatenate(groups)
    is_kept = (rank := rank_within(group)) <= MAX_ROOTS
    starts = np.repeat(x[:, None], rank[is_kept].max() + 1, axis=1)
    starts[:, rank[is_kept], group[is_kept]] = np.hstack(roots)[:, is_kept]
    starts = density.unconstrain(starts)
    return np.where(np.isfinite(starts), starts, center[:, None])
