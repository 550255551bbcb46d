"""Operations on flat arrays whose items are grouped by a non-negative integer label."""

import numpy as np

from truepost.core.types import Array


def find_run_starts(sorted_labels: Array) -> Array:
    """The index of the first item of each run of equal labels."""
    return np.flatnonzero(np.diff(sorted_labels, prepend=-1))


def rank_within(labels: Array) -> Array:
    """Number the items of each label 0, 1, 2, ... in their current order."""
    order = np.argsort(labels, kind="stable")
    rank = np.empty(len(labels), int)
    rank[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return rank
