"""Weigh the modes that the search found against the fraction of the draws in each.

A hyperplane between two modes splits the space. Mapping the draws across it gives an importance
sampling estimate of the other side's mass. That estimate is rarely too high, so a spike of density
that holds no mass cannot count as a mode.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy

from truepost.core.types import Array
from truepost.score.mode_search import ModeMap
from truepost.score.sample import Sample, split_into_blocks
from truepost.score.skewed_mean import estimate_variance_of_mean, run_mean_test
from truepost.verdict.score_result import HypothesisTests, Reason

# A mode with fewer draws than this is unvisited, and its mass comes from this many mapped draws.
MIN_VISIT_COUNT, MAPPED_DRAW_COUNT = 10, 200
# An unvisited mode matters if it holds this mass, and UNDERSAMPLING_FACTOR times its draws' share.
MIN_MISSED_MASS, UNDERSAMPLING_FACTOR = 0.01, 4
# A mode matters to a variable whose mean it would move by this many scales.
MIN_RELEVANT_SHIFT = 0.02
# Limits the influence of one importance weight, and avoids overflow.
MAX_LOG_WEIGHT = 20
# The sum of both acceptance rates is 1 for a perfect map. Below this, it cannot compare weights.
MIN_ACCEPTANCE = 0.05
# A mode this many scales away has too few draws to widen the scale, so the standard errors of the
# Stein tests ignore it.
MIN_REMOTE_SHIFT = 8
# Draws occupy a mode if their median is within this fraction of the distance between the modes.
MAX_OCCUPIED_OFFSET = 0.2
# Among very many modes, that of the most outlying draw has little mass, as each of them has. Its
# log density ratio is discounted by this many sds of the log density, which bound that selection.
OUTLIER_DISCOUNT = 6


@dataclass(frozen=True)
class VisitedPair:
    """Two visited modes.

    Attributes:
        is_target: Shaped (draw,). Whether the draw is on the target's side.
        weight_error: The standard error of the target's weight.
        test: The test of that weight.
    """

    is_target: Array
    weight_error: float
    test: HypothesisTests


@dataclass(frozen=True)
class Partition:
    """The two sides of the hyperplane halfway between the source and the target of `mode`."""

    sample: Sample
    mode: ModeMap

    @cached_property
    def shift(self) -> Array:
        """From the source to the target, in scales."""
        return (self.mode.target - self.mode.source) / self.sample.scale

    @cached_property
    def is_target(self) -> Array:
        return self._compute_distances(self.sample.points) > 0

    def is_remote_cluster(self) -> bool:
        """Whether the draws on the target's side lie around it, far from the source."""
        distances = self._compute_distances(self.sample.points[self.is_target])
        offset = np.median(distances) / (self.shift @ self.shift) - 0.5
        return bool(abs(self.shift).max() > MIN_REMOTE_SHIFT and abs(offset) < MAX_OCCUPIED_OFFSET)

    def compute_log_ratios(self, rows: Array, side: int) -> Array:
        """The log density ratio of each image to its draw, or -inf if it does not change sides.

        `side` is 1 to map the source's draws, and -1 to map the target's.
        """
        sample, ratios = self.sample, np.full(len(rows), -np.inf)
        for block in split_into_blocks(len(rows), len(self.shift)):
            images = (self.mode.forward if side > 0 else self.mode.backward)(rows[block])
            has_crossed = side * self._compute_distances(images) > 0
            gain = sample.log_density(images[has_crossed])[0] + side * self.mode.log_determinant
            gain -= sample.log_densities[rows[block][has_crossed]]
            ratios[block][has_crossed] = gain
        return ratios

    def _compute_distances(self, points: Array) -> Array:
        normal = self.shift / self.sample.scale
        return points @ normal - (self.mode.source + self.mode.target) @ normal / 2


def weigh_modes(
    sample: Sample, maps: list[ModeMap], is_selected: Array
) -> tuple[list[VisitedPair], list[HypothesisTests], list[Reason]]:
    """The pairs of visited modes, all tests, and the reasons to withhold a pass.

    `is_selected`, shaped (coordinate,), marks the coordinates that the verdict is about.
    """
    pairs, missed, unweighed, outlier_tests = [], [], [], []
    for mode in maps:
        partition = Partition(sample, mode)
        shifts = np.abs(partition.shift) * is_selected
        # A label that changes with a continuous variable is the less informative of the two.
        column = int((shifts * np.where(sample.layout.is_discrete, 1e-3, 1)).argmax())
        sources, fraction = np.flatnonzero(~partition.is_target), partition.is_target.mean()
        if len(sources) < MIN_VISIT_COUNT:
            continue
        if sample.draw_count - len(sources) >= MIN_VISIT_COUNT:
            if shifts[column] > 1 and (pair := _test_weight(partition, column)):
                pairs.append(pair)
            elif shifts[column] > 1 and partition.is_remote_cluster():
                unweighed.append((partition.is_target, str(sample.layout.variable[column])))
            continue
        if fraction and shifts[column] > 1 and partition.is_remote_cluster():
            outlier_tests.append(_test_outliers(partition, column))
        mapped = sources[:: -(-len(sources) // MAPPED_DRAW_COUNT)]
        odds = np.exp(np.minimum(partition.compute_log_ratios(mapped, 1), MAX_LOG_WEIGHT)).mean()
        mass = odds / (1 + odds)
        is_missed = mass > max(MIN_MISSED_MASS, UNDERSAMPLING_FACTOR * fraction)
        if is_missed and mass * shifts[column] > MIN_RELEVANT_SHIFT:
            missed.append((str(sample.layout.variable[column]), mass, mode.target))
    reasons = []
    if missed:
        reasons.append(create_missed_mode_reason(*max(missed, key=lambda mode: mode[1])))
    for is_target, name in unweighed:
        if not any(np.array_equal(is_target, pair.is_target) for pair in pairs):
            message = (
                f"{_format_percentage(is_target.mean())} of the draws lie in a distant mode of "
                f"{name}, whose posterior mass the score test could not estimate."
            )
            reasons.append(Reason("unweighed_mode", name, message))
            break
    pairs = _select_most_precise(pairs)
    return pairs, [pair.test for pair in pairs] + outlier_tests, reasons


def create_missed_mode_reason(name: str, mass: float, point: Array) -> Reason:
    mass = min(mass, 0.99)
    message = (
        f"The draws miss a mode with other values of {name}, which holds about {mass:.0%} of the "
        "posterior mass."
    )
    return Reason("unvisited_mode", name, message, effect_size=mass, point=point)


def _test_weight(partition: Partition, column: int) -> VisitedPair | None:
    """By detailed balance, Barker's rule accepts the map equally often in both directions."""
    sample, is_target = partition.sample, partition.is_target
    acceptance = np.zeros(sample.draw_count)
    for side, rows in ((1, np.flatnonzero(~is_target)), (-1, np.flatnonzero(is_target))):
        acceptance[rows] = scipy.special.expit(partition.compute_log_ratios(rows, side))
    outflow, inflow = acceptance[~is_target].mean(), acceptance[is_target].mean()
    if outflow + inflow < MIN_ACCEPTANCE:
        return None
    weight, fraction = outflow / (outflow + inflow), is_target.mean()
    variance = estimate_variance_of_mean(is_target[None].astype(float)) * (outflow + inflow) ** 2
    test = run_mean_test(np.where(is_target, -acceptance, acceptance)[None], variance)
    table = HypothesisTests.from_columns(
        sample.layout.variable[column],
        sample.layout.element[column],
        "mode",
        f"in one mode for {_format_percentage(fraction)} of the draws instead of "
        f"{_format_percentage(weight)}",
        abs(weight - fraction),
        test.p_value,
        test.statistic,
    )
    return VisitedPair(is_target, float(test.standard_error[0] / (outflow + inflow)), table)


def _test_outliers(partition: Partition, column: int) -> HypothesisTests:
    """Test a mode with few draws by Markov's inequality, which holds for any autocorrelation.

    The ratio of a draw's image to the draw has a mean of at most 1, the mass of the images.
    """
    sample, is_target = partition.sample, partition.is_target
    log_ratios = partition.compute_log_ratios(np.flatnonzero(is_target), -1)
    log_mean = scipy.special.logsumexp(log_ratios) - np.log(sample.draw_count)
    log_p_value = min(OUTLIER_DISCOUNT * sample.log_densities[~is_target].std() - log_mean, 0)
    return HypothesisTests.from_columns(
        sample.layout.variable[column],
        sample.layout.element[column],
        "mode",
        f"in a mode of negligible mass for {is_target.sum()} of the draws",
        is_target.mean(),
        np.exp(log_p_value),
        -scipy.special.ndtri_exp(log_p_value - np.log(2)),
    )


def _format_percentage(probability: float) -> str:
    """Never 0% or 100%, which a rare mode would round to."""
    if not 0.001 <= probability <= 0.999:
        return "under 0.1%" if probability < 0.5 else "over 99.9%"
    return f"{probability:.0%}" if 0.1 <= probability <= 0.9 else f"{probability:.1%}"


def _select_most_precise(pairs: list[VisitedPair]) -> list[VisitedPair]:
    """One pair for each way to split the draws, since several maps may join the same modes."""
    selected: list[VisitedPair] = []
    for pair in sorted(pairs, key=lambda pair: pair.weight_error):
        if all(0 < np.mean(pair.is_target == other.is_target) < 1 for other in selected):
            selected.append(pair)
    return selected
