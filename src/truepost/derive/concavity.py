"""Recognize the models for which a Laplace proposal is as safe as the derivation, and cheaper.

Given its scales, the posterior of such a model is log-concave, so it has one mode and light tails.
Any other mode lies along a scale, where the Laplace solver scans for it.
"""

import numpy as np

from truepost.core.types import Array
from truepost.derive.conditionals.base import SymbolicDensity
from truepost.derive.conditionals.groups.affine_terms import OFFSET, AffineMatcher, AffineTerms
from truepost.derive.conditionals.groups.structure import find_term_groups
from truepost.derive.symbolic.algebra import Algebra
from truepost.errors import NoExactPosterior

# The Laplace solver scans each scale alone and exchanges pairs, which suffices for this many.
MAX_SCALES = 2
# Its scan spans 12 log units. That reaches from a mode at the prior to one at a predictor of order
# one, if the log of each initial scale is within the first, and no slope is below the second.
MAX_LOG_SCALE, MIN_SLOPE = 7.0, 0.05
# One of its draws costs this many link terms for each element. It reaches a target error within
# its preferred work if that cost, divided by the squared error, is at most the second number.
ELEMENT_COST, MAX_SAMPLE_COST = 10, 5.5e7


class DerivationDeferred(NoExactPosterior):
    """The derivation did not start, since a Laplace proposal is predicted to be cheaper."""


def prefers_laplace(density: SymbolicDensity, target_error: float) -> bool:
    """Whether `density` is log-concave given few scales, and small enough for `target_error`."""
    algebra, terms = density.algebra, density.terms
    properties = algebra.basis.properties[density.elements]
    is_field = np.isinf(properties["low"]) & np.isinf(properties["high"])
    field, scales = density.elements[is_field], density.elements[~is_field]
    max_cost = MAX_SAMPLE_COST * target_error**2 - ELEMENT_COST * len(field)
    if len(scales) > MAX_SCALES or max_cost < 0 or not properties["is_analytic"].all():
        return False
    if properties["low"][~is_field].any() or np.any(
        np.abs(np.log(algebra.initial_point[scales])) > MAX_LOG_SCALE
    ):
        return False
    # The whole field is matched as one group.
    members = field[:, None]
    is_own = find_term_groups(algebra, terms.basis_id, members) >= 0
    if not algebra.basis.properties["is_analytic"][terms.basis_id[~is_own]].all():
        return False
    main, *switched = AffineMatcher(algebra, members).split_branches(terms.select(is_own))
    if switched or len(main.others.weight) or not all(_is_concave(algebra, x) for x in main.affine):
        return False
    links = [x for x in main.affine if x.function in ("Exp", "Softplus")]
    slopes = np.zeros(len(field))
    for x in links:
        is_slope = x.slot != OFFSET
        np.maximum.at(slopes, x.slot[is_slope], np.abs(x.coefficient[is_slope]))
    link_count = sum(len(x.group) for x in links)
    return 0 < link_count <= max_cost and not np.any((slopes > 0) & (slopes < MIN_SLOPE))


def _is_concave(algebra: Algebra, terms: AffineTerms) -> bool:
    """Whether `terms` are concave in the field, with coefficients that are powers of the scales."""
    has_sign = terms.function == "Identity" or bool(np.all(terms.weight < 0))
    return has_sign and _are_monomials(algebra, np.union1d(terms.scale, terms.basis_id))


def _are_monomials(algebra: Algebra, basis_ids: Array) -> bool:
    factors = (x for basis_id in basis_ids.tolist() for x in algebra.basis.get_factors(basis_id))
    return all(base < len(algebra.variable_of) for base, _ in factors)
