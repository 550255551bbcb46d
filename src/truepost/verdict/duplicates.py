"""Detect draws that repeat other draws: duplicated chains, or a run that repeats an earlier one."""

import numpy as np

from truepost.core.draws import Chains
from truepost.core.types import Array

# A window of consecutive draws that changes value this often has over 10^9 likely patterns, even
# for a binary variable, so it practically never recurs by chance.
WINDOW_LENGTH, MIN_MOVES = 100, 12
# One duplicated pair among 32 chains exceeds this fraction of the windows.
MAX_REPEATED_FRACTION = 0.02
MAX_HASHED_ELEMENTS = 16

_WEIGHTS = np.random.default_rng(0).integers(2**64, size=WINDOW_LENGTH, dtype=np.uint64)


def has_duplicates(draws: Array) -> bool:
    """Whether sequences recur in draws shaped (chain, draw, ...), in any chain and at any lag."""
    hashes = _hash_windows(_hash_draws(draws), min(WINDOW_LENGTH, draws.shape[1]))
    return len(hashes) - len(np.unique(hashes)) > MAX_REPEATED_FRACTION * len(hashes)


def repeats_run(first: Chains, second: Chains) -> bool:
    """Whether `second` contains sequences of `first`, or is a permutation of it."""
    is_permutation = True
    for name in first.values.keys() & second.values.keys():
        old, new = _hash_draws(first.values[name]), _hash_draws(second.values[name])
        length = min(WINDOW_LENGTH, old.shape[1], new.shape[1])
        hashes = _hash_windows(old, length)
        if np.isin(hashes, _hash_windows(new, length)).sum() > MAX_REPEATED_FRACTION * len(hashes):
            return True
        is_permutation &= np.array_equal(np.sort(old, None), np.sort(new, None))
    return is_permutation


def _hash_draws(draws: Array) -> Array:
    """A 64-bit hash of each draw, shaped (chain, draw)."""
    flat = draws.reshape(*draws.shape[:2], -1)
    stride = max(1, flat.shape[2] // MAX_HASHED_ELEMENTS)
    bits = flat[..., ::stride][..., :MAX_HASHED_ELEMENTS].astype(float).view(np.uint64)
    # Integers differ only in their high bits, which a product would shift out.
    return (bits ^ (bits >> 32) ^ (bits >> 52)) @ _WEIGHTS[: bits.shape[2]]


def _hash_windows(values: Array, length: int) -> Array:
    """A hash of every window of `length` values that is too irregular to recur by chance."""
    moved = np.diff(values, prepend=values[:, :1]) != 0
    moves = np.cumsum(moved, axis=1)
    move_counts = moves[:, length - 1 :] - moves[:, : values.shape[1] - length + 1]
    is_irregular = move_counts >= MIN_MOVES
    if np.isin(values, [values.min(), values.max()]).all():
        # A binary variable that alternates is as regular as one that stays.
        is_irregular &= move_counts <= length - MIN_MOVES
    windows = np.lib.stride_tricks.sliding_window_view(values, length, axis=1)
    return (windows @ _WEIGHTS[::-1][:length])[is_irregular]
