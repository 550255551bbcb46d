"""What is kept of one fit: the rank statistics of the true values, and summaries of its data."""

from collections.abc import Iterable, Sequence

import numpy as np

from truepost.core.types import Array
from truepost.verdict.diagnostics import compute_bulk_ess

# Values this close are tied, as the diagonal of a correlation matrix is with 1.
_TIE_TOLERANCE = 1e-13
# More draws than this improve the precision of a rank by less than 1%.
_MAX_KEPT_DRAWS = 200
# Replaces infinities, and leaves room to subtract two values.
_MAX_MAGNITUDE = 1e300
# Checkpoints store this many summaries of a data set, with up to this many elements of an array.
SUMMARY_COUNT, _ELEMENTS_PER_ARRAY = 24, 8


def compute_min_ess(variables: Sequence[Array], chain_count: int) -> float:
    """The minimum bulk or folded ESS over the elements of arrays shaped (chain * draw, ...)."""
    columns = np.hstack([array.reshape(len(array), -1) for array in variables], dtype=float)
    draws = np.clip(columns.T, -_MAX_MAGNITUDE, _MAX_MAGNITUDE)
    draws = draws.reshape(len(draws), chain_count, -1)
    # NUTS is often antithetic, which raises the ESS of the draws but not of the folded draws.
    folded = abs(draws - np.median(draws, axis=(1, 2), keepdims=True))
    return float(np.nan_to_num(compute_bulk_ess(np.stack([draws, folded])), nan=1).min())


def select_thinned_indices(draw_count: int, ess: float) -> Array:
    """Indices into the concatenated chains that are far enough apart to be independent."""
    # The autocorrelation is about 0.14 at one autocorrelation time, and 0.02 at two.
    kept_count = int(np.clip(ess // 2, 1, min(draw_count, _MAX_KEPT_DRAWS)))
    return np.arange(1, kept_count + 1) * draw_count // kept_count - 1


def compute_ranks(true_value: Array, draws: Array, rng: np.random.Generator) -> Array:
    """The normalized rank in (0, 1) of each element of `true_value` among `draws` (draw, ...).

    This is the randomized probability integral transform, which also breaks ties. If the true
    value and the draws are exchangeable it is exactly uniform, for any number of draws.
    """
    is_tied = np.isclose(draws, true_value, rtol=_TIE_TOLERANCE, atol=0)
    count_below = ((draws < true_value) & ~is_tied).sum(axis=0)
    jitter = rng.random(true_value.shape) * (is_tied.sum(axis=0) + 1)
    return np.asarray((count_below + jitter) / (len(draws) + 1))


@np.errstate(all="ignore")
def summarize_data(data: Iterable[Array]) -> Array:
    """SUMMARY_COUNT numbers: each array's mean and sd, then some of its elements, then zeros."""
    arrays = [np.ravel(array).astype(float) for array in data if np.size(array)]
    moments = [moment(array) for array in arrays for moment in (np.mean, np.std)]
    elements = [
        x[np.unique(np.linspace(0, len(x) - 1, _ELEMENTS_PER_ARRAY, dtype=int))] for x in arrays
    ]
    padded = np.concatenate([moments, *elements, np.zeros(SUMMARY_COUNT)])
    return np.nan_to_num(padded[:SUMMARY_COUNT])
