"""Multivariate polynomials of bounded total degree."""

from math import comb

import numpy as np

from truepost.core.types import Array


def find_max_degree(dimension: int, max_term_count: int) -> int:
    """The highest total degree whose polynomials have at most `max_term_count` terms."""
    degree = 0
    while comb(dimension + degree + 1, dimension) <= max_term_count:
        degree += 1
    return degree


def build_monomials(z: Array, degree: int) -> Array:
    """All monomials of `z`, shaped (n, d), up to a total `degree`. Shaped (term, n)."""
    columns, dimension = np.ascontiguousarray(z.T), z.shape[1]
    terms = np.ones((comb(dimension + degree, degree), len(z)))
    # The terms of the last degree are terms[firsts[0]:end]. From firsts[i], none has an axis < i.
    firsts, end = [0] * dimension, 1
    for _ in range(degree):
        position = end
        for axis, first in enumerate(firsts):
            stop = position + end - first
            np.multiply(terms[first:end], columns[axis], out=terms[position:stop])
            firsts[axis], position = position, stop
        end = position
    return terms
