"""Whether the draws of one quantity fall into clusters that are far apart."""

import numpy as np

from truepost.core.types import Array

# Neighbors among these quantiles of a normal are 0.1 sds apart at most.
GAP_PROBABILITIES, MAX_GAP = np.linspace(0.05, 0.95, 91), 1.0


def has_gap(draws: Array) -> bool:
    """Whether an interval of MAX_GAP sds in the bulk of `draws` holds under 1% of them."""
    return bool(np.diff(np.quantile(draws, GAP_PROBABILITIES)).max() > MAX_GAP * draws.std())
