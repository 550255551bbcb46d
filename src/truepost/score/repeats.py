"""Make the copies of a resampled draw adjacent, so that the ESS accounts for them.

Importance resampling, as in Pathfinder, scatters copies of a draw along the chain. They show no
autocorrelation there, and every standard error would be too small.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from truepost.core.draws import Chains
from truepost.core.types import Array
from truepost.score.rounding import PROBE_DRAW_COUNT, estimate_rounding_steps
from truepost.score.sample import estimate_location_and_scale
from truepost.verdict.duplicates import has_duplicates

# Draws are compared in at most this many elements of each variable.
MAX_COMPARED_COUNT = 8
# Fewer scattered copies than this fraction of the draws change a standard error by under 2%.
MIN_REPEATED_FRACTION = 0.02


def group_repeated_draws(chains: Chains, free_names: Sequence[str]) -> Chains:
    """`chains`, reordered if draws of the free variables recur more than rounding explains."""
    arrays = [x for name in free_names if (x := chains.values.get(name)) is not None and x.size]
    if not arrays:
        return chains
    shape = arrays[0].shape[:2]
    parts = [array.reshape(*shape, -1) for array in arrays]
    keys = np.concatenate([x[..., :: -(-x.shape[2] // MAX_COMPARED_COUNT)] for x in parts], axis=2)
    flat = keys.reshape(-1, keys.shape[2]).astype(float)
    # A rejected proposal repeats a draw too, but next to the original.
    run_count = 1 + np.count_nonzero((flat[1:] != flat[:-1]).any(axis=1))
    max_distinct_count = run_count - MIN_REPEATED_FRACTION * len(flat)
    if not np.isfinite(flat).all() or len(np.unique(flat[:, 0])) > max_distinct_count:
        return chains
    distinct, labels = np.unique(flat, axis=0, return_inverse=True)
    if len(distinct) > max_distinct_count or _can_tie_by_chance(flat) or has_duplicates(keys):
        return chains
    # Copies move to a random one of their positions. The first would put frequent draws early.
    shuffled = np.random.default_rng(0).permutation(len(flat))
    positions = shuffled[np.unique(labels[shuffled], return_index=True)[1]]
    order = np.argsort(positions[labels], kind="stable")
    values, stats = (
        {name: np.concatenate(x)[order].reshape(x.shape) for name, x in group.items()}
        for group in (chains.values, chains.stats)
    )
    return replace(chains, values=values, stats=stats)


def _can_tie_by_chance(draws: Array) -> bool:
    """Whether independent `draws` (draw, element) would often tie, being rounded or discrete."""
    probed = draws[:: -(-len(draws) // PROBE_DRAW_COUNT)]
    steps = np.array([np.mean(estimate_rounding_steps(column)) for column in probed.T])
    # Two normal draws round to one value with about this probability.
    probabilities = steps / (2 * np.sqrt(np.pi) * estimate_location_and_scale(draws)[1])
    # Integers may be concentrated on a few of the values in their range.
    probabilities[(np.ptp(draws, axis=0) == 0) | (draws % 1 == 0).all(axis=0)] = 1
    # Only the two finest elements count, since many elements may be strongly dependent.
    return bool(len(draws) * np.sort(probabilities)[:2].prod() > MIN_REPEATED_FRACTION)
