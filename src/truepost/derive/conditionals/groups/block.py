"""The integrals of groups of one kind, with rules that are selected for each outer point."""

from dataclasses import dataclass

import numpy as np

from truepost.core.types import Array
from truepost.derive.conditionals.groups.density import BoundDensity, GroupDensity
from truepost.numerics.groups.centering import Frame, screen_plateaus, widen_frames
from truepost.numerics.groups.counts import CountIntegrator
from truepost.numerics.groups.integrator import MAX_RESOLVED_ERROR, Estimate, Integrator
from truepost.numerics.groups.prediction import FramePredictor
from truepost.numerics.groups.rules import HERMITE_SIZES

# The level of the first rule before calibration, and the nodes that Newton's method typically adds.
DEFAULT_LEVEL, CENTERING_NODE_FACTOR = 1, 1.5
# Where the outer density is negligible, at most this many further rules are tried.
MAX_TAIL_REFINEMENTS = 2
# With a smaller tolerance, a point gets at least the calibrated first rule.
MAX_FINE_TOLERANCE = 0.05
# A predicted frame whose rule has a larger error estimate is replaced by Newton's method.
MAX_PREDICTED_ERROR = 0.05


@dataclass
class Settings:
    """The result of calibration.

    Attributes:
        level: The first rule to try.
        error_scales: By level, the ratio of the true error to the embedded estimate.
    """

    level: int
    error_scales: Array
    predictor: FramePredictor | None = None


class Block:
    """Groups of one dimension, or counts. Identical groups are integrated once.

    Attributes:
        full: The density of all groups.
        density: That of the distinct groups, which the arrays of an `Estimate` refer to.
        distinct_index: For each group, its index among the distinct ones.
        multiplicity: For each distinct group, the number of groups that equal it.
    """

    def __init__(self, full: GroupDensity) -> None:
        self.full, self.members = full, full.members
        self.density, self.distinct_index = full.merge_groups()
        self.multiplicity = np.bincount(self.distinct_index)
        self.integrator = CountIntegrator() if full.is_count else Integrator(len(self.members))
        self.settings = Settings(DEFAULT_LEVEL, np.ones(self.integrator.level_count))

    @property
    def work(self) -> float:
        """The typical operation count for one point."""
        node_count = CENTERING_NODE_FACTOR * self.integrator.count_nodes(self.settings.level)
        return self.density.bind_work + node_count * self.density.node_work

    def find_frames(self, bound: BoundDensity, points: Array) -> tuple[Frame, Array, Array]:
        """The frames, which points have predicted ones, and which groups' searches failed."""
        if (predictor := self.settings.predictor) is None:
            frame, is_converged = self.integrator.find_frames(bound, bound.guess_frame())
            return frame, np.zeros(len(points), bool), ~is_converged
        frame, is_near, is_remote = predictor.predict_frames(points)
        has_failed = np.zeros(frame.center.shape[1:], bool)
        if len(far := np.flatnonzero(~is_near)):
            selected, start = bound.select_points(far), frame[far]
            # The guess is good at any point if it has seen all the terms.
            if (is_remote := is_remote | self.density.is_log_concave).any():
                start = start.replace_where(is_remote[far], selected.guess_frame())
            frame[far], is_converged = self.integrator.find_frames(selected, start)
            has_failed[:, far] = ~is_converged
        return frame, is_near, has_failed

    @property
    def coarse_level(self) -> int | None:
        """The level of a rule that locates the mass. None if that takes the refined rule."""
        is_smooth = self.settings.level < len(HERMITE_SIZES[self.integrator.dimension])
        is_smooth &= not self.full.is_count
        return min(self.settings.level, DEFAULT_LEVEL) if is_smooth else None

    def integrate_once(
        self, bound: BoundDensity, points: Array, level: int
    ) -> tuple[Estimate, Array]:
        """A first estimate, and which groups' frames did not converge.

        The rule is that at `level`, or a coarse one outside the bulk of the posterior.
        """
        integrator = self.integrator
        frame, is_predicted, has_failed = self.find_frames(bound, points)
        far_level = level if self.coarse_level is None else self.coarse_level
        estimate = integrator.integrate(bound, frame, np.where(is_predicted, level, far_level))
        is_mispredicted = is_predicted & ~(estimate.error.max(axis=0) < MAX_PREDICTED_ERROR)
        if len(lost := np.flatnonzero(is_mispredicted)):
            selected = bound.select_points(lost)
            frame, is_converged = integrator.find_frames(
                selected, integrator.recenter(estimate[lost])
            )
            estimate[lost], has_failed[:, lost] = (
                integrator.integrate(selected, frame, level),
                ~is_converged,
            )
        if not self.full.is_count:
            self._cover_plateaus(bound, estimate)
        return estimate, has_failed

    def _cover_plateaus(self, bound: BoundDensity, estimate: Estimate) -> None:
        """Otherwise the outer density would seem negligible there, and so never be refined."""
        points = np.flatnonzero((estimate.error > MAX_PREDICTED_ERROR).any(axis=0))
        if len(points):
            points = points[screen_plateaus(bound.select_points(points), estimate.frame[points])]
        if not len(points):
            return
        frame, is_changed = widen_frames(bound.select_points(points), estimate.frame[points])
        if len(changed := np.flatnonzero(is_changed.any(axis=0))):
            integrator, points = self.integrator, points[changed]
            selected, levels = bound.select_points(points), estimate.level[points]
            frame = integrator.recenter(integrator.integrate(selected, frame[changed], levels))
            estimate[points] = integrator.integrate(selected, frame, levels)

    def refine(
        self,
        bound: BoundDensity,
        estimate: Estimate,
        has_failed: Array,
        tolerance: Array,
        is_negligible: Array,
    ) -> None:
        """Update `estimate` until the errors of all groups sum to under `tolerance` at each point.

        The largest rule is reserved for measuring errors. A log integral becomes nan if its mass
        was not located.
        """
        integrator, settings = self.integrator, self.settings
        last_level = np.where(
            is_negligible, estimate.level + MAX_TAIL_REFINEMENTS, integrator.level_count
        ).clip(max=integrator.level_count - 2)
        min_level = np.where(tolerance < MAX_FINE_TOLERANCE, settings.level, 0)
        while True:
            error = settings.error_scales[estimate.level] * (self.multiplicity @ estimate.error)
            is_pending = (error > tolerance) & (estimate.level < last_level)
            if not len(pending := np.flatnonzero(is_pending | (estimate.level < min_level))):
                break
            frame = integrator.recenter(estimate[pending])
            levels = np.maximum(estimate.level + 1, min_level)[pending]
            estimate[pending] = integrator.integrate(bound.select_points(pending), frame, levels)
        estimate.log_mass[has_failed & ~(estimate.error < MAX_RESOLVED_ERROR)] = np.nan

    def expand_draws(self, draws: Array) -> Array:
        """From coordinates sorted by distinct group to values, each (dimension, group, point)."""
        rows = np.argsort(np.argsort(self.distinct_index, kind="stable"))
        return self.full.constrain(draws[:, None, rows])[:, 0]
