"""R-hat, ESS and MCSE for many quantities at once, from arrays shaped (..., chain, draw).

The definitions are those of Vehtari et al. (2021) as `arviz.summary` computes them, one element
at a time. The one difference is that a single chain gets an R-hat, from its two halves.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import batched, groupby
from typing import Literal

import numpy as np
import scipy

from truepost.core.arviz_access import get_interval_probability
from truepost.core.parallel import map_in_threads
from truepost.core.types import Array

MIN_CHAIN_LENGTH = 4
# The tests use a tail ESS at this fixed probability, so that no ArviZ setting changes a p-value.
DECILE_PROBABILITY = 0.11
BLOCK_SIZE = 2**17  # values processed at once, few enough to stay in the processor's cache
# Most autocorrelation sequences end within this many lags, for which dot products beat an FFT.
DIRECT_LAG_COUNT = 24
COLUMNS = ("mean", "sd", "mcse_mean", "mcse_sd", "ess_bulk", "ess_tail", "r_hat")
# The ESS of the distance from the median and at DECILE_PROBABILITY, and the mean lag of the slower
# autocorrelation.
INTERNAL_COLUMNS = ("ess_folded", "ess_decile", "mean_lag")


def compute_bulk_ess(draws: Array) -> Array:
    """The bulk effective sample size. It is nan where draws are too few or not finite."""
    return _map_blocks(
        lambda block: [_compute_ess(_normalize_ranks(_split_chains(block)))], draws, 1
    )[0]


def compute_r_hat(draws: Array) -> Array:
    """The rank-normalized split R-hat, or nan where draws are too few, constant or not finite."""
    return _map_blocks(
        lambda block: [_compute_r_hat(*_normalize_bulk_and_folded(block))], draws, 1
    )[0]


def compute_diagnostics(variables: Sequence[Array]) -> list[dict[str, Array]]:
    """Every one of COLUMNS and INTERNAL_COLUMNS, for variables shaped (chain, draw, element)."""
    names = COLUMNS + INTERNAL_COLUMNS
    summaries = []
    # Short arrays are processed together, since most of their cost is the calls to NumPy.
    for is_small, group in groupby(variables, key=lambda draws: draws.size <= BLOCK_SIZE):
        for batch in batched(group, 16 if is_small else 1, strict=False):
            rows = [np.moveaxis(draws, 2, 0) for draws in batch]
            table = _map_blocks(
                _summarize_block, np.concatenate(rows) if rows[1:] else rows[0], len(names)
            )
            for part in np.split(table, np.cumsum([len(row) for row in rows[:-1]], dtype=int), 1):
                summaries.append(dict(zip(names, part, strict=True)))
    return summaries


def _map_blocks(compute: Callable[[Array], list[Array]], draws: Array, output_count: int) -> Array:
    *batch, chains, length = draws.shape
    result = np.full((output_count, int(np.prod(batch))), np.nan)
    if length >= MIN_CHAIN_LENGTH:
        rows = draws.reshape(-1, chains, length)
        step = max(1, BLOCK_SIZE // (chains * length))

        def fill_block(start: int) -> None:
            block = np.ascontiguousarray(rows[start : start + step], dtype=float)
            finite = np.flatnonzero(np.isfinite(block).all(axis=(1, 2)))
            if finite.size:
                with np.errstate(all="ignore"):
                    result[:, start + finite] = compute(block[finite])

        map_in_threads(fill_block, range(0, len(rows), step))
    return result.reshape(output_count, *batch)


def _summarize_block(block: Array) -> list[Array]:
    flat = block.reshape(len(block), -1)
    mean, sd = flat.mean(axis=1), flat.std(axis=1, ddof=1)
    # Standardized, so that fourth powers cannot overflow.
    standard = (block - mean[:, None, None]) / np.where(sd > 0, sd, 1)[:, None, None]
    squares = standard**2
    mcse_mean = sd / np.sqrt(_compute_ess(_split_chains(standard)))
    relative = (
        squares.var(axis=(1, 2)) / squares.mean(axis=(1, 2)) / _compute_ess(_split_chains(squares))
    )
    ordered = np.sort(flat)
    tail = _compute_tail_ess(block, ordered, (1 - get_interval_probability()) / 2)
    decile = _compute_tail_ess(block, ordered, DECILE_PROBABILITY)
    bulk, folded = _normalize_bulk_and_folded(block)
    mcse_sd = sd * np.sqrt(relative) / 2
    (ess, lag), (folded_ess, folded_lag) = _compute_ess_and_lag(bulk), _compute_ess_and_lag(folded)
    rhat, lag = _compute_r_hat(bulk, folded), np.maximum(lag, folded_lag)
    return [mean, sd, mcse_mean, mcse_sd, ess, tail, rhat, folded_ess, decile, lag]


def _compute_tail_ess(block: Array, ordered: Array, probability: float) -> Array:
    """The smaller ESS of the quantiles with this tail `probability`. `ordered` has sorted rows."""
    # A draw is at most an interpolated quantile if it is at most the order statistic below it.
    ranks = (np.array([probability, 1 - probability]) * (ordered.shape[1] - 1)).astype(int)
    low, high = ordered.T[ranks, :, None, None]
    return np.minimum(
        _compute_ess(_split_chains(block <= low)), _compute_ess(_split_chains(block <= high))
    )


def _split_chains(block: Array) -> Array:
    half = block.shape[-1] // 2
    return np.concatenate([block[..., :half], block[..., -half:]], axis=1, dtype=float)


def _normalize_bulk_and_folded(block: Array) -> tuple[Array, Array]:
    halves = _split_chains(block)
    order, ordered = _sort_rows(halves)
    middle = ordered.shape[1] // 2
    distances = np.abs(ordered - (ordered[:, middle - 1, None] + ordered[:, middle, None]) / 2)
    # The distances are two sorted runs, which a stable sort merges in linear time.
    merged, distances = _sort_rows(distances, kind="stable")
    bulk, folded = _score_ranks(order, ordered), _score_ranks(order.ravel()[merged], distances)
    return bulk.reshape(halves.shape), folded.reshape(halves.shape)


def _normalize_ranks(block: Array) -> Array:
    """Normal scores of the ranks within each quantity, with ties sharing their mean rank."""
    return _score_ranks(*_sort_rows(block)).reshape(block.shape)


def _sort_rows(block: Array, kind: Literal["stable"] | None = None) -> tuple[Array, Array]:
    """The flat indices that sort each quantity, and its sorted values, shaped (quantity, rank)."""
    order = np.argsort(block.reshape(len(block), -1), kind=kind)
    order += block[0].size * np.arange(len(block))[:, None]
    return order, block.ravel()[order]


def _score_ranks(order: Array, ordered: Array) -> Array:
    """The flat normal scores, from the result of `_sort_rows`."""
    size = ordered.shape[1]
    table = _compute_normal_scores(size)
    by_rank = np.tile(table[::2], len(ordered))
    is_repeat = np.zeros(ordered.shape, dtype=bool)
    is_repeat[:, 1:] = ordered[:, 1:] == ordered[:, :-1]
    repeats = np.flatnonzero(is_repeat)
    run_starts = np.flatnonzero(np.diff(repeats, prepend=-1) > 1)
    first, counts = repeats[run_starts] - 1, np.diff(run_starts, append=len(repeats))
    by_rank[first] = table[2 * (first % size) + counts]
    by_rank[repeats] = np.repeat(by_rank[first], counts)
    scores = np.empty(order.size)
    scores[order.ravel()] = by_rank
    return scores


@lru_cache(maxsize=2)
def _compute_normal_scores(size: int) -> Array:
    """Blom's scores for the ranks 1, 1.5, 2, ..., size."""
    return scipy.special.ndtri((np.arange(2, 2 * size + 1) / 2 - 3 / 8) / (size + 1 / 4))


def _compute_r_hat(bulk: Array, folded: Array) -> Array:
    def compute_split_r_hat(halves: Array) -> Array:
        between = halves.mean(axis=2).var(axis=1, ddof=1)
        within = halves.var(axis=2, ddof=1).mean(axis=1)
        return np.sqrt(between / within + 1 - 1 / halves.shape[2])

    return np.fmax(compute_split_r_hat(bulk), compute_split_r_hat(folded))


def _compute_ess(halves: Array) -> Array:
    return _compute_ess_and_lag(halves)[0]


def _compute_ess_and_lag(halves: Array) -> tuple[Array, Array]:
    """The ESS and the mean lag, by Geyer's initial monotone sequence pooled over chains."""
    rows, chains, length = halves.shape
    size, pair_count = chains * length, max((length - 3) // 2, 0) + 1
    means = halves.mean(axis=2, keepdims=True)
    between = means.var(axis=1, ddof=1)
    # The zeros between the chains keep a lagged product within one chain.
    padded = np.zeros((rows, chains, length + DIRECT_LAG_COUNT))
    centered = np.subtract(halves, means, out=padded[..., :length])
    flat = padded.reshape(rows, -1)
    lagged = np.lib.stride_tricks.sliding_window_view(flat, flat.shape[1] - DIRECT_LAG_COUNT, 1)
    products = np.vecdot(lagged[:, : min(DIRECT_LAG_COUNT, 2 * pair_count)], lagged[:, :1])
    time, lag, is_ended = _sum_initial_sequence(products / size, between, length)
    is_constant = (halves == halves[:, :1, :1]).all(axis=(1, 2))
    if 2 * pair_count > DIRECT_LAG_COUNT and (is_slow := ~(is_ended | is_constant)).any():
        fft_size = scipy.fft.next_fast_len(2 * length, real=True)
        spectrum = scipy.fft.rfft(centered[is_slow], fft_size)
        power = (spectrum.real**2 + spectrum.imag**2).sum(axis=1)
        covariance = scipy.fft.irfft(power, fft_size)[:, : 2 * pair_count] / size
        time[is_slow], lag[is_slow], _ = _sum_initial_sequence(covariance, between[is_slow], length)
    ess = size / np.maximum(time, 1 / np.log10(size))
    return np.where(is_constant, size, ess), np.where(is_constant, 0, lag)


def _sum_initial_sequence(
    covariance: Array, between: Array, length: int
) -> tuple[Array, Array, Array]:
    """The autocorrelation time, the mean lag, and whether the sequence ended within `covariance`.

    Args:
        covariance: The mean autocovariance of chains of this `length`, shaped (quantity, lag).
        between: The variance of the chains' means, shaped (quantity, 1).
    """
    within = covariance[:, :1] * length / (length - 1)
    correlation = 1 - (within - covariance) / (covariance[:, :1] + between)
    correlation[:, 0] = 1
    pairs = correlation[:, ::2] + correlation[:, 1::2]
    is_ended, count = (pairs <= 0).any(axis=1), pairs.shape[1]
    row, last = np.arange(len(pairs)), np.where(is_ended, (pairs <= 0).argmax(axis=1), count - 1)
    monotone = np.where(np.arange(count) < last[:, None], np.minimum.accumulate(pairs, axis=1), 0)
    total = monotone.sum(axis=1)
    lag = monotone @ np.arange(0.0, 2 * count, 2) / np.maximum(total, 1)
    even = correlation[row, 2 * last]
    return 2 * total - 1 + np.where((even > 0) | (pairs[row, last] >= 0), even, 0), lag, is_ended
