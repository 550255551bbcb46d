"""The mean and sd of a marginal, for display. No hypothesis test depends on them."""

import numpy as np

from truepost.core.types import Array
from truepost.distributions.base import Marginal


def compute_moments(marginal: Marginal) -> tuple[Array, Array, tuple[str, ...]]:
    """The mean and the sd, with nan where unknown, and which of the two has such an element."""
    moments = {name: marginal.get_moment(name).astype(float) for name in ("mean", "sd")}
    unknown_names = tuple(name for name, moment in moments.items() if np.ma.is_masked(moment))
    mean, sd = (np.ma.filled(moment, np.nan) for moment in moments.values())
    return mean, sd, unknown_names
