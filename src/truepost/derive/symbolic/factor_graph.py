"""The factor graph of a density. Terms that depend on the same set of elements are one factor."""

import numpy as np
import scipy

from truepost.core.types import Array
from truepost.derive.symbolic.algebra import Algebra
from truepost.derive.symbolic.log_density import Terms


def build_incidence(algebra: Algebra, terms: Terms) -> tuple[scipy.sparse.csr_array, Array]:
    """The incidence matrix, shaped (element, factor), and the factor of each term."""
    basis = algebra.basis
    set_ids, factor_of_term = np.unique(
        basis.properties["dependencies"][terms.basis_id], return_inverse=True
    )
    sets = [basis.sets[i] for i in set_ids]
    indices = np.fromiter((x for members in sets for x in members), int)
    pointers = np.cumsum([0, *map(len, sets)])
    shape = len(algebra.variable_of), len(sets)
    incidence = scipy.sparse.csc_array((np.ones(len(indices)), indices, pointers), shape)
    return incidence.tocsr(), factor_of_term


def label_components(incidence: scipy.sparse.csr_array) -> Array:
    """The connected component of each row, numbered from 0. Rows are linked by common columns."""
    graph = scipy.sparse.block_array([[None, incidence], [incidence.T, None]])
    return scipy.sparse.csgraph.connected_components(graph, directed=False)[1][: incidence.shape[0]]
