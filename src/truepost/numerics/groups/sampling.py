"""Independent draws from each group's density: by inversion, or in several dimensions rejection."""

import numpy as np

from truepost.core.types import Array
from truepost.errors import NoExactPosterior
from truepost.numerics.groups.centering import Frame, Integrand
from truepost.numerics.groups.rules import Rule

# Along each axis the proposal is a Student-t with 2 degrees of freedom. This scale, in sds of the
# target, accepts about three quarters of the proposals for a normal one.
PROPOSAL_SCALE = 0.95
# By dimension, the points along each axis at which the density ratio is first maximized, and the
# half-width of their range in arcsinh(z).
ENVELOPE_GRIDS = {2: (7, 1.5), 3: (5, 1.2)}
# Added for each dimension to the largest log ratio seen, for a maximum between the points.
ENVELOPE_MARGIN = 0.1
# The most proposals held at once, the fewest per group in a round, and the most rounds.
MAX_PROPOSALS, MIN_PROPOSALS, MAX_ROUNDS = 2**18, 4, 100
# A round makes this many proposals for each missing draw, to the power of the dimension.
OVERSAMPLING = 1.6
# A density for which a smaller fraction of the proposals is accepted is refused.
MIN_ACCEPTANCE = 0.03


def invert_table(probabilities: Array, counts: Array, rng: np.random.Generator) -> Array:
    """`counts[g]` draws of a cell from `probabilities`, which is shaped (cell, group, point).

    The result is shaped (point, counts.sum()).
    """
    size, group_count, point_count = probabilities.shape
    # Offsetting each CDF by its index makes all of them one sorted array.
    line = np.arange(point_count * group_count).reshape(point_count, group_count)
    cdf = np.fmax(np.minimum(probabilities.T.cumsum(axis=2), 1), 0) + line[..., None]
    line = line.repeat(counts, axis=1)
    cell = np.searchsorted(cdf.ravel(), rng.random(line.shape) + line) - size * line
    return cell.clip(0, size - 1, out=cell)


def draw_from_table(
    probabilities: Array, counts: Array, rng: np.random.Generator, is_stratified: bool = False
) -> Array:
    """As `invert_table`, but positions under a smooth density with those values at the integers.

    If `is_stratified`, the draws of a group at a point come one from each of `counts[g]` intervals
    of equal probability, in increasing order.
    """
    from truepost.numerics.groups.table_inversion import apply_quantiles

    ends = counts.cumsum()
    p = rng.random((probabilities.shape[2], ends[-1]))
    if is_stratified:
        p += np.arange(ends[-1]) - (ends - counts).repeat(counts)
        p /= counts.repeat(counts)
    apply_quantiles(np.ascontiguousarray(probabilities), ends, p)
    return p


def compute_log_ratios(integrand: Integrand, frame: Frame, z: Array) -> tuple[Array, Array]:
    """The values at whitened `z`, and their log density over the proposal's, up to a constant."""
    x = frame.transform(z)
    z = z[..., None, None] if z.ndim == 2 else z
    return x, np.fmax(integrand(x) - _compute_log_proposal(z), -np.inf)


def draw_groups(
    integrand: Integrand, frame: Frame, counts: Array, rng: np.random.Generator
) -> Array:
    """`counts[g]` draws from group g at each point, shaped (dimension, counts.sum(), point).

    The envelope is the largest density ratio so far, as in Caffo, Booth and Davison (2002). When a
    proposal exceeds it, the earlier draws of that group and point are discarded.
    """
    dimension, group_count, point_count = frame.center.shape
    draws = np.full((dimension, counts.sum(), point_count), np.nan)
    size = max(ENVELOPE_GRIDS[dimension][0] ** dimension, counts.max())
    step = max(MAX_PROPOSALS // (group_count * size), 1)
    for start in range(0, point_count, step):
        chunk = slice(start, start + step)
        selected = integrand.select_points(chunk)
        envelope = _find_envelope(selected, frame[chunk])
        _fill_draws(selected, frame[chunk], envelope, counts, draws[..., chunk], rng)
    return draws


def measure_envelope_error(integrand: Integrand, frame: Frame, rule: Rule) -> Array:
    """The probability above the initial envelope, or 1 if few proposals would be accepted."""
    excess = compute_log_ratios(integrand, frame, rule.nodes)[1] - _find_envelope(integrand, frame)
    proposal = np.exp(rule.log_weights + _compute_log_proposal(rule.nodes))
    masses = (proposal / PROPOSAL_SCALE ** len(rule.nodes))[:, None, None] * np.exp(excess)
    acceptance = masses.sum(axis=0)
    error = (masses * -np.expm1(-np.maximum(excess, 0))).sum(axis=0) / acceptance
    return np.where(acceptance > MIN_ACCEPTANCE, error, 1)


def _compute_log_proposal(z: Array) -> Array:
    """The log density of z / `PROPOSAL_SCALE`, whose first axis is the dimension."""
    return -1.5 * np.log((2 + np.square(z / PROPOSAL_SCALE)).prod(axis=0))


def _find_envelope(integrand: Integrand, frame: Frame) -> Array:
    dimension = len(frame.center)
    size, half_width = ENVELOPE_GRIDS[dimension]
    axis = np.sinh(np.linspace(-half_width, half_width, size))
    grid = axis[np.indices((size,) * dimension).reshape(dimension, -1)]
    return compute_log_ratios(integrand, frame, grid)[1].max(axis=0) + ENVELOPE_MARGIN * dimension


def _fill_draws(
    integrand: Integrand,
    frame: Frame,
    envelope: Array,
    counts: Array,
    draws: Array,
    rng: np.random.Generator,
) -> None:
    """`envelope` is shaped (group, point). Draws stay nan where it is not finite."""
    dimension, offsets = len(draws), np.cumsum(counts) - counts
    active, filled = np.arange(envelope.shape[1]), np.zeros(envelope.shape, int)
    for round_index in range(MAX_ROUNDS):
        missing = np.where(np.isfinite(envelope), counts[:, None] - filled, 0).max(axis=0)
        if not len(pending := np.flatnonzero(missing > 0)):
            return
        if len(pending) < len(active):
            integrand, frame = integrand.select_points(pending), frame[pending]
            active, envelope, filled = active[pending], envelope[:, pending], filled[:, pending]
        size = max(missing.max(), MIN_PROPOSALS) * OVERSAMPLING ** (
            dimension - 1 + max(round_index, 1)
        )
        size = int(min(size, max(4 * MAX_PROPOSALS // envelope.size, 4 * counts.max())))
        p = rng.random((dimension, size, *envelope.shape))
        z = PROPOSAL_SCALE * np.sqrt(2) * (p - 0.5) / np.sqrt(p * (1 - p))
        x, log_ratios = compute_log_ratios(integrand, frame, z)
        is_exceeded = (largest := log_ratios.max(axis=0)) > envelope
        envelope = np.where(is_exceeded, largest + ENVELOPE_MARGIN, envelope)
        filled[is_exceeded] = 0
        is_accepted = log_ratios - envelope > -rng.standard_exponential(log_ratios.shape)
        rank = filled + np.cumsum(is_accepted, axis=0)
        node, group, point = np.nonzero(is_accepted & (rank <= counts[:, None]))
        rows = offsets[group] + rank[node, group, point] - 1
        draws[:, rows, active[point]] = x[:, node, group, point]
        filled = rank[-1]
    raise NoExactPosterior("Rejection sampling of the group effects accepted too few proposals.")
