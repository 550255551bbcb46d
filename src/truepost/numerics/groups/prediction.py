"""Predict each group's frame from the outer point, which saves Newton's method in the bulk."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from truepost.core.types import Array
from truepost.numerics.groups.centering import Frame

# A point is near within this many sds beyond the typical distance from the center, and remote
# beyond this multiple of that radius.
NEAR_MARGIN, REMOTE_FACTOR = 3.5, 4.0
# The points of a regression, for each of its coefficients.
POINTS_PER_COEFFICIENT = 2


@dataclass
class FramePredictor:
    """A regression of the frames on the standardized outer coordinates and their squares."""

    unconstrain: Callable[[Array], Array]
    mean: Array
    sd: Array
    whitening: Array
    coefficients: Array
    shape: tuple[int, ...]

    @classmethod
    def fit(
        cls, unconstrain: Callable[[Array], Array], points: Array, frame: Frame
    ) -> FramePredictor | None:
        """None if `points`, shaped (n, d), are too few or degenerate."""
        dimension, u = len(frame.center), unconstrain(points)
        diagonal = np.einsum("ii...->i...", frame.factor)
        ratios = (frame.factor / diagonal)[np.tril_indices(dimension, -1)]
        targets = np.concatenate([frame.center, np.log(diagonal), ratios]).reshape(-1, len(u)).T
        is_finite = np.isfinite(targets).all(axis=1) & np.isfinite(u).all(axis=1)
        u, targets = u[is_finite], targets[is_finite]
        if len(u) < POINTS_PER_COEFFICIENT * (2 * u.shape[1] + 1) or not np.ptp(u, axis=0).all():
            return None
        mean, sd = u.mean(axis=0), u.std(axis=0)
        z = (u - mean) / sd
        _, singular_values, axes = np.linalg.svd(z / np.sqrt(len(z)), full_matrices=False)
        coefficients = np.linalg.lstsq(_build_features(z), targets)[0].T
        shape = frame.center.shape[:2]
        return cls(unconstrain, mean, sd, axes.T / singular_values, coefficients, shape)

    def predict_frames(self, points: Array) -> tuple[Frame, Array, Array]:
        """The frames, and which points are near and which are remote. It does not extrapolate."""
        z = (self.unconstrain(points) - self.mean) / self.sd
        distance = np.linalg.norm(z @ self.whitening, axis=1) / (z.shape[1] ** 0.5 + NEAR_MARGIN)
        features = _build_features(np.nan_to_num(z / np.maximum(distance, 1)[:, None]))
        dimension, group_count = self.shape
        values = (self.coefficients @ features.T).reshape(-1, group_count, len(points))
        center, log_diagonal, ratios = np.split(values, [dimension, 2 * dimension])
        factor = np.zeros((dimension, *center.shape))
        factor[np.diag_indices(dimension)], factor[np.tril_indices(dimension, -1)] = 1, ratios
        return (
            Frame(center, factor * np.exp(log_diagonal)),
            distance < 1,
            ~(distance < REMOTE_FACTOR),
        )


def _build_features(z: Array) -> Array:
    return np.column_stack([np.ones(len(z)), z, z**2])
