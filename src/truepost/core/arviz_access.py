"""The parts of ArviZ that a verdict needs, imported on first use."""

import sys
from typing import Any

import numpy as np
import scipy


def get_array_stats() -> Any:
    """ArviZ's statistics on NumPy arrays."""
    _prevent_jax_import()
    from arviz_stats.base import array_stats

    return array_stats


def get_interval_probability() -> float:
    """ArviZ's setting `stats.ci_prob`."""
    _prevent_jax_import()
    from arviz_base import rcParams

    return float(rcParams["stats.ci_prob"])


def _prevent_jax_import() -> None:
    """Let SciPy cache that NumPy's types are not JAX's, before ArviZ registers JAX lazily.

    Afterwards, the type tests of these functions would import JAX, which takes 0.7 s and 150 MB.
    """
    if "jax" not in sys.modules and "arviz_base" not in sys.modules:
        from scipy.optimize.elementwise import find_root

        scipy.special.logsumexp(np.zeros(2))
        find_root(np.sin, (np.full(2, -1.0), np.full(2, 2.0)))
