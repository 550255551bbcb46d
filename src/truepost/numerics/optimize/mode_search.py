"""Multistart search for every mode of a density."""

from functools import partial
from itertools import combinations

import numpy as np

from truepost.core.grouping import rank_within
from truepost.core.types import Array
from truepost.errors import NoExactPosterior, UnresolvedMass
from truepost.numerics.optimize.newton import LocalMaxima, build_initial_factors, maximize_newton
from truepost.numerics.optimize.quasi_newton import ascend_bfgs
from truepost.numerics.target import (
    MAX_ROUNDING_NOISE,
    Target,
    estimate_rounding_noise,
    is_near_exp_overflow,
    replace_nan_with_neg_inf,
)

# A mode whose log mass is this far below the largest is dropped.
_MAX_LOG_MASS_DEFICIT = 30
_MAX_ROUNDS = 6
# An axis scan with this many peaks may have skipped a higher one.
_MIN_PEAKS_FOR_GRID = 8
_MAX_GRID_SIZE = 100_000
# Spikes in d coordinates combine into 2^d modes. A spike is this many times narrower than another
# mode, and the search gives up past this many modes.
_SPIKE_WIDTH_RATIO, _MAX_SPIKE_MODES = 10, 100
# The search restarts only from modes whose log mass is within this of the largest.
_MAX_RESTART_DEFICIT = 16
# A maximum with more rounding error than this in its log density is an artifact.
_MAX_MODE_NOISE = 0.01
# Restarts from this many of a problem's new modes are enough in one round.
_MAX_RESTARTS = 3
# Random candidates per coordinate: for a start outside the support, and around a mode (capped).
_SUPPORT_SAMPLES_PER_AXIS, _SAMPLES_PER_AXIS, _MAX_SAMPLES = 100, 5, 12
# The candidates per problem that are maximized, from reflections, a grid and the axis scans.
_MAX_REFLECTIONS, _MAX_GRID_PEAKS, _MAX_SCAN_PEAKS = 8, 30, 100
# A reflection is skipped if its log density is this much lower, or it moves by fewer sds.
_MAX_REFLECTION_DEFICIT, _MIN_REFLECTION_DISTANCE = 100, 4
# A point belongs to a known mode if it is within this many sds, and at most this much higher.
_MAX_MODE_DISTANCE, _MAX_LOG_DENSITY_EXCESS = 1.5, 0.5
# Two maxima are separated if the log density drops by this much at one of these fractions of
# the segment between them. The fractions are irregular, so they miss evenly spaced modes.
_MIN_SEPARATING_DROP, _SEGMENT_FRACTIONS = 2, np.array([0.21, 0.47, 0.73])[:, None]
# Floats do not resolve a smaller sd relative to |x|, or singular value of the correlation factor.
_MIN_RELATIVE_SCALE, _MIN_SINGULAR_VALUE = 1e-14, 1e-12
# On a log or logit scale, no digits cancel below the first value. They do from the second, and
# all are lost at the third.
_MAX_ACCURATE_LOG, _CANCELLATION_START, _CANCELLATION_END = 20, 25, 45
_CANCELLATION_PROBES = np.arange(26, 40, 3)
# The steps on each side of an axis scan: a total over all centers and axes, within bounds.
# The upper bound is divided by d².
_TOTAL_SCAN_STEPS, _MIN_SCAN_STEPS, _MAX_SCAN_STEPS = 20_000, 20, 150
# A scan is dense to 2 sinh(5) = 150 sds, and ends at 2 sinh(22) = 4e9 sds.
_DENSE_SCAN_END, _SCAN_END = 5, 22
# A grid or a breakpoint scan may use one in this many of the target's evaluations.
_EVALUATIONS_PER_SCAN_POINT = 20
# A grid that is coarser than this, in sds, would skip modes.
_MAX_GRID_SPACING = 20
# From this dimension, BFGS takes fewer evaluations than Newton's method to reach a mode.
_MIN_BFGS_DIMENSION = 5
# The longest BFGS step, as a fraction of the start's distance from the main mode. Longer steps
# jump out of other basins.
_MAX_BFGS_STEP = 0.1


def find_modes(
    target: Target, starts: Array, problem_index: Array, search: bool = True
) -> tuple[LocalMaxima, bool]:
    """The modes of each problem, sorted by problem index and then by decreasing mass.

    `starts` is shaped (n, d) and sorted by problem index. Candidates come from axis scans, random
    points and reflections, around the starts and then around each new mode. A problem with no mode,
    such as a funnel with an unbounded density, gets its best start instead. A problem with no
    finite density is omitted. Without `search`, only the starts are maximized.

    Also returns whether the search terminated with no unexplored mode.
    """
    rng = np.random.default_rng(0)
    dimension = starts.shape[1]
    cov_factors, log_densities = build_initial_factors(starts), target(starts, problem_index)
    is_converged = np.ones(len(problem_index), bool)
    initial = LocalMaxima(starts, cov_factors, log_densities, problem_index, is_converged)
    evaluated = initial + _scan_axes(target, initial) if search else initial
    finite_problems = evaluated.problem_index[np.isfinite(evaluated.log_densities)]
    is_outside_support = ~np.isin(problem_index, finite_problems)
    if is_outside_support.any() and dimension > 1:
        sample_size = _SUPPORT_SAMPLES_PER_AXIS * dimension
        evaluated += _sample_candidates(target, initial[is_outside_support], sample_size, rng)
    is_user_start = np.arange(len(evaluated)) < len(initial)
    evaluated = evaluated[np.lexsort((-evaluated.log_densities, ~is_user_start))]
    evaluated = evaluated[np.isfinite(evaluated.log_densities)]
    if not len(evaluated):
        raise NoExactPosterior(f"No value of {target.label} with a finite density was found.")
    origins = starts[np.searchsorted(problem_index, np.arange(problem_index[-1] + 1))]
    modes = _maximize_in_stages(target, evaluated, origins)
    new_modes = modes + _select_fallbacks(evaluated, modes)
    for round_index in range(_MAX_ROUNDS if search else 0):
        if not len(new_modes):
            break
        new_modes = new_modes[rank_within(new_modes.problem_index) < _MAX_RESTARTS]
        refine_on_grid = not round_index or _is_near(modes[:1], new_modes)[0]
        candidates = _scan_axes(target, new_modes, refine_on_grid)
        if dimension > 1:
            sample_size = min(_SAMPLES_PER_AXIS * dimension, _MAX_SAMPLES)
            candidates += _sample_candidates(target, new_modes, sample_size, rng)
            candidates += _reflect_candidates(target, new_modes)
        known = modes
        modes = deduplicate_modes(known + _maximize_candidates(target, candidates, known, origins))
        new_modes = _select_new_modes(modes, known)
        if dimension > 1 and round_index >= 2:
            new_modes = new_modes[_is_separated(target, new_modes, known)]
    if search and dimension > 1 and _has_spikes(target, modes):
        modes, new_modes = _combine_spikes(target, modes, origins)
    fallbacks = _select_fallbacks(evaluated, modes)
    fallbacks.is_converged[:] = False
    modes = modes + fallbacks
    # In one dimension, quadrature also covers the intervals between the modes.
    is_complete = dimension == 1 or not (search and len(new_modes))
    return modes[np.argsort(modes.problem_index, kind="stable")], is_complete


def _select_fallbacks(evaluated: LocalMaxima, modes: LocalMaxima) -> LocalMaxima:
    """The first evaluated point of each problem that has no mode."""
    is_first = rank_within(evaluated.problem_index) == 0
    return evaluated[is_first & ~np.isin(evaluated.problem_index, modes.problem_index)]


def _select_new_modes(modes: LocalMaxima, known: LocalMaxima) -> LocalMaxima:
    """The modes that are not yet known, and have enough mass to restart the search from."""
    is_significant = modes.log_masses > _get_max_log_masses(modes) - _MAX_RESTART_DEFICIT
    return modes[is_significant & ~_is_near(modes, known)]


def _get_max_log_masses(modes: LocalMaxima) -> Array:
    """The largest log mass in each mode's problem, for modes that are sorted by both."""
    return modes.log_masses[np.searchsorted(modes.problem_index, modes.problem_index)]


def _has_spikes(target: Target, modes: LocalMaxima) -> bool:
    """Whether some mode lies on a breakpoint, and is far narrower there than another mode."""
    if target.breakpoints is None or len(modes) < 2:
        return False
    distances = np.abs(target.breakpoints[0] - modes.points[..., None])
    is_on_breakpoint = (distances < modes.scales[..., None]).any(axis=2)
    is_narrow = _SPIKE_WIDTH_RATIO * modes.scales < modes.scales.max(axis=0)
    return bool((is_on_breakpoint & is_narrow).any())


def _combine_spikes(
    target: Target, modes: LocalMaxima, origins: Array
) -> tuple[LocalMaxima, LocalMaxima]:
    """Scan the axes from every mode, until none is new. Also returns the modes left unscanned."""
    pending = modes
    while len(pending) and len(modes) <= _MAX_SPIKE_MODES * len(origins):
        known = modes
        for index in range(len(pending)):
            candidates = _scan_axes(target, pending[index : index + 1])
            if len(candidates := candidates[~_is_near(candidates, modes)]):
                maxima = _maximize_candidates(target, candidates, modes, origins)
                modes = deduplicate_modes(modes + maxima)
        pending = _select_new_modes(modes, known)
    return modes, pending


def _is_separated(target: Target, maxima: LocalMaxima, known: LocalMaxima) -> Array:
    """Whether the density dips between each maximum and all known ones, unlike on a ridge."""
    item_index, known_index = pair_by_problem(maxima.problem_index, known)
    if not len(item_index):
        return np.ones(len(maxima), bool)
    first, second = maxima[item_index], known[known_index]
    between = _SEGMENT_FRACTIONS * first.points[:, None]
    between += (1 - _SEGMENT_FRACTIONS) * second.points[:, None]
    threshold = np.minimum(first.log_densities, second.log_densities) - _MIN_SEPARATING_DROP
    is_connected = target(between, first.problem_index).min(axis=1) > threshold
    return np.bincount(item_index, is_connected, minlength=len(maxima)) == 0


def _maximize_in_stages(target: Target, starts: LocalMaxima, origins: Array) -> LocalMaxima:
    """The modes from `starts`. In many dimensions, that of the highest start guides the others."""
    known = starts[:0]
    if _uses_bfgs(starts):
        is_highest = np.arange(len(starts)) == starts.log_densities.argmax()
        known = _maximize_candidates(target, starts[is_highest], known, origins)
        starts = starts[~is_highest]
    return deduplicate_modes(known + _maximize_candidates(target, starts, known, origins))


def _uses_bfgs(starts: LocalMaxima) -> bool:
    return starts.points.shape[1] >= _MIN_BFGS_DIMENSION and not starts.problem_index.any()


def _drop_known_basins(target: Target, starts: LocalMaxima, known: LocalMaxima) -> LocalMaxima:
    """The starts after a BFGS ascent, except for those that it takes to a known mode."""
    factor = known.cov_factors[0]
    distances = np.linalg.norm(np.linalg.solve(factor, (starts.points - known.points[0]).T), axis=0)
    ends = ascend_bfgs(
        target, starts, factor, _MAX_BFGS_STEP * distances, partial(_is_near, known=known)
    )
    return ends[~_is_near(ends, known)]


def _maximize_candidates(
    target: Target, starts: LocalMaxima, known: LocalMaxima, origins: Array
) -> LocalMaxima:
    """Maximize from the starts, and drop divergences and artifacts of rounding or overflow."""
    if len(known) and _uses_bfgs(starts):
        starts = _drop_known_basins(target, starts, known)
    step_size = min(0.5, 2 / starts.points.shape[1])
    should_stop = partial(_is_near, known=known) if len(known) else None
    arguments = starts.points, starts.cov_factors, starts.problem_index
    maxima = maximize_newton(target, *arguments, step_size=step_size, should_stop=should_stop)
    maxima = maxima[maxima.is_converged & np.isfinite(maxima.log_masses)]
    widths = np.linalg.svd(maxima.cov_factors / maxima.scales[..., None], compute_uv=False)
    is_resolved = (maxima.scales > _MIN_RELATIVE_SCALE * np.abs(maxima.points)).all(axis=1)
    maxima = maxima[is_resolved & (widths[:, -1] > _MIN_SINGULAR_VALUE)]
    # A maximization that ends at overflow, or where a probability rounds to 1, is not at a mode.
    sizes, signs = np.abs(maxima.points), np.sign(maxima.points)
    overflow_steps = signs * is_near_exp_overflow(maxima.points) * np.maximum(maxima.scales, 2)
    past_overflow = maxima.points + overflow_steps
    is_cancelling = (sizes > _CANCELLATION_START) & (sizes < _CANCELLATION_END)
    past_rounding = np.where(is_cancelling, _CANCELLATION_END * signs, maxima.points)
    values = target(np.stack([past_overflow, past_rounding], axis=1), maxima.problem_index)
    has_overflowed = ~np.isfinite(values[:, 0]) | np.isnan(values[:, 1])
    maxima = maxima[~has_overflowed & _is_accurate(target, maxima)]
    return maxima[~_crosses_rounding_noise(target, maxima, origins[maxima.problem_index])]


def _is_accurate(target: Target, maxima: LocalMaxima) -> Array:
    """Whether the log density at each maximum has negligible rounding error."""
    noise = estimate_rounding_noise(target, maxima.points, maxima.scales, maxima.problem_index)
    return noise < _MAX_MODE_NOISE


def _crosses_rounding_noise(target: Target, maxima: LocalMaxima, origins: Array) -> Array:
    """Whether rounding error dominates the density between the origin and each maximum.

    On a log scale, digits cancel between about 25 and 40. Past that, a small term is lost
    altogether, and the density can be smooth again but incorrect.
    """
    is_remote = np.abs(maxima.points) > _CANCELLATION_START
    row, axis = np.nonzero((np.abs(origins) < _MAX_ACCURATE_LOG) & is_remote)
    origin, end = origins[row, axis, None], maxima.points[row, axis, None]
    fractions = np.minimum((np.sign(end) * _CANCELLATION_PROBES - origin) / (end - origin), 1)
    row = np.repeat(row, fractions.shape[1])
    points = origins[row] + fractions.reshape(-1, 1) * (maxima.points - origins)[row]
    problem_index = maxima.problem_index[row]
    noise = estimate_rounding_noise(target, points, np.ones(points.shape), problem_index)
    is_noisy = noise > MAX_ROUNDING_NOISE + 1e-9 * np.abs(target(points, problem_index))
    return np.bincount(row, is_noisy, minlength=len(maxima)) > 0


def deduplicate_modes(maxima: LocalMaxima) -> LocalMaxima:
    """One maximum for each non-negligible mode, sorted by problem and by decreasing mass."""
    remaining = maxima[np.lexsort((-maxima.log_densities, maxima.problem_index))]
    kept = remaining[np.zeros(len(remaining), bool)]
    while len(remaining):
        is_first = np.diff(remaining.problem_index, prepend=-1) != 0
        kept += remaining[is_first]
        remaining = remaining[~is_first & ~_is_near(remaining, remaining[is_first])]
    kept = kept[np.lexsort((-kept.log_masses, kept.problem_index))]
    return kept[kept.log_masses >= _get_max_log_masses(kept) - _MAX_LOG_MASS_DEFICIT]


def pair_by_problem(problem_index: Array, known: LocalMaxima) -> tuple[Array, Array]:
    """Index pairs of each item with the known maxima of its problem. `known` is sorted."""
    first = np.searchsorted(known.problem_index, problem_index)
    counts = np.searchsorted(known.problem_index, problem_index, side="right") - first
    item_index = np.repeat(np.arange(len(problem_index)), counts)
    return item_index, first[item_index] + rank_within(item_index)


def _is_near(
    maxima: LocalMaxima, known: LocalMaxima, max_distance: float = _MAX_MODE_DISTANCE
) -> Array:
    """Whether each maximum is within `max_distance` sds of a known one, and not much higher."""
    item_index, known_index = pair_by_problem(maxima.problem_index, known)
    differences = maxima.points[item_index] - known.points[known_index]
    z = np.linalg.solve(known.cov_factors[known_index], differences[..., None])
    is_near = np.linalg.norm(z, axis=(1, 2)) < max_distance
    max_log_densities = known.log_densities[known_index] + _MAX_LOG_DENSITY_EXCESS
    is_near &= maxima.log_densities[item_index] <= max_log_densities
    return np.bincount(item_index, is_near, minlength=len(maxima)) > 0


def _sample_candidates(
    target: Target, centers: LocalMaxima, size: int, rng: np.random.Generator
) -> LocalMaxima:
    """Random points at a wide range of distances, relative both to the sds and to |x|."""
    count, dimension = centers.points.shape
    size = max(1, round(size / np.sqrt(count)))
    steps = rng.standard_normal((2, count, size, dimension))
    relative_to_scale = np.geomspace(200, 4, size)[:, None] * steps[0] @ centers.cov_factors.mT
    relative_to_magnitude = np.geomspace(5, 0.3, size)[:, None] * steps[1]
    relative_to_magnitude *= np.maximum(1, np.abs(centers.points) / 3)[:, None]
    offsets = np.hstack([relative_to_scale, relative_to_magnitude])
    return _copy_to_points(target, centers, centers.points[:, None] + offsets)


def _reflect_candidates(target: Target, centers: LocalMaxima) -> LocalMaxima:
    """The images of each point under one, two or all sign changes, or a coordinate swap."""
    axes = np.arange(centers.points.shape[1])
    flips = 1 - 2 * np.eye(len(axes))
    # A map is the source and the sign of each coordinate.
    maps = [(axes, -np.ones(len(axes))), *((axes, signs) for signs in flips)]
    for first, second in combinations(axes, 2):
        swapped = axes.copy()
        swapped[[first, second]] = second, first
        maps += [(axes, flips[first] * flips[second]), (swapped, np.ones(len(axes)))]
    sources, signs = map(np.array, zip(*maps, strict=True))
    images = _copy_to_points(target, centers, centers.points[:, sources] * signs)
    thresholds = np.repeat(centers.log_densities, len(maps)) - _MAX_REFLECTION_DEFICIT
    images = images[images.log_densities > thresholds]
    known = centers[np.argsort(centers.problem_index)]
    images = images[~_is_near(images, known, _MIN_REFLECTION_DISTANCE)]
    return _select_highest(images, _MAX_REFLECTIONS)


def _copy_to_points(target: Target, centers: LocalMaxima, points: Array) -> LocalMaxima:
    """Copies of each maximum at new points, shaped (maximum, copy, d)."""
    copies = centers[np.repeat(np.arange(len(centers)), points.shape[1])]
    copies.points = points.reshape(-1, points.shape[2])
    copies.log_densities = target(copies.points, copies.problem_index)
    return copies


def _scan_axes(target: Target, centers: LocalMaxima, refine_on_grid: bool = False) -> LocalMaxima:
    """The local maxima of sinh-spaced scans along each axis.

    With `refine_on_grid`, a multimodal scan from the first center is repeated on a uniform grid.
    """
    count, dimension = centers.points.shape
    max_size = max(_MAX_SCAN_STEPS // dimension**2, _MIN_SCAN_STEPS)
    size = int(np.clip(_TOTAL_SCAN_STEPS // (count * dimension), _MIN_SCAN_STEPS, max_size))
    sparse_steps = np.linspace(_DENSE_SCAN_END, _SCAN_END, size // 2)[1:]
    steps = np.sinh(np.concatenate([np.linspace(0, _DENSE_SCAN_END, size), sparse_steps]))
    offsets = 2 * np.concatenate([-steps[:0:-1], steps]) * centers.scales[..., None]
    candidates, source, axis = _find_peaks(target, centers, np.arange(dimension), offsets)
    is_accurate = _is_accurate(target, candidates)
    candidates, peak_axes = candidates[is_accurate], np.where(source == 0, axis, -1)[is_accurate]
    for grid_axis in range(dimension) if refine_on_grid else ():
        if len(peaks := candidates[np.flatnonzero(peak_axes == grid_axis)]) >= _MIN_PEAKS_FOR_GRID:
            candidates += _scan_grid(target, centers[:1], grid_axis, peaks)
    candidates = _select_highest(candidates, _MAX_SCAN_PEAKS)
    max_points = target.max_evaluations / _EVALUATIONS_PER_SCAN_POINT
    if target.breakpoints is not None and count * target.breakpoints[0].size < max_points:
        breakpoints = target.breakpoints[centers.problem_index % len(target.breakpoints)]
        breakpoints = breakpoints - centers.points[..., None]
        offsets = np.concatenate([offsets, np.nan_to_num(breakpoints, posinf=0, neginf=0)], axis=-1)
        spikes, source, axis = _find_peaks(target, centers, np.arange(dimension), np.sort(offsets))
        moves = (spikes.points - centers.points[source])[np.arange(len(axis)), axis]
        matches = np.isclose(breakpoints[source, axis], moves[:, None], rtol=1e-9, atol=0)
        candidates += _select_highest(spikes[matches.any(axis=1)], max(10, 2 * dimension))
    return candidates


def _scan_grid(target: Target, mode: LocalMaxima, axis: int, peaks: LocalMaxima) -> LocalMaxima:
    """The best peaks of an oscillating density, such as that of a frequency with aliases."""
    median = np.median(peaks.log_densities)
    peaks = peaks[peaks.log_densities > median - 2 * (peaks.log_densities.max() - median) - 15]
    # The scan is sparse far from the center, so peaks may lie beyond the last that it detected.
    radius = 2 * np.abs(peaks.points[:, axis] - mode.points[0, axis]).max()
    sds = 2 * radius / mode.scales[0, axis]
    max_points = target.max_evaluations / _EVALUATIONS_PER_SCAN_POINT
    size = int(min(sds / 2 + 3, _MAX_GRID_SIZE, max_points))
    if sds > _MAX_GRID_SPACING * size:
        raise UnresolvedMass(f"The density of {target.label} has too many modes to find all.")
    offsets = np.linspace(-radius, radius, size)[None, None]
    return _select_highest(_find_peaks(target, mode, np.array([axis]), offsets)[0], _MAX_GRID_PEAKS)


def _find_peaks(
    target: Target, centers: LocalMaxima, axes: Array, offsets: Array
) -> tuple[LocalMaxima, Array, Array]:
    """The local maxima at offsets shaped (center, axis, step), and the center and axis of each."""
    steps = offsets[..., None] * np.eye(centers.points.shape[1])[axes, None]
    points = centers.points[:, None, None] + steps
    values = replace_nan_with_neg_inf(target(points, centers.problem_index))
    middle = values[..., 1:-1]
    # Offset 0 is the center, which is already maximized.
    peaks = (middle > values[..., :-2]) & (middle >= values[..., 2:]) & (offsets[..., 1:-1] != 0)
    source, axis, step_index = np.nonzero(peaks)
    candidates = centers[source]
    candidates.points = points[source, axis, step_index + 1]
    candidates.log_densities = middle[peaks]
    return candidates, source, axis


def _select_highest(maxima: LocalMaxima, count: int) -> LocalMaxima:
    maxima = maxima[np.argsort(-maxima.log_densities)]
    return maxima[rank_within(maxima.problem_index) < count]
