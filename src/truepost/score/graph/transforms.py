"""Map constrained draws to the unconstrained space on which the model's log density is defined."""

from dataclasses import dataclass
from math import prod

import numpy as np
import pymc as pm
from pymc.initial_point import make_initial_point_expression
from pytensor.graph.basic import Variable

from truepost.core.types import Array, Values
from truepost.graph import evaluate
from truepost.graph.lowering import find_shared_generators, lower_graph
from truepost.score.graph.batching import DrawFunction
from truepost.score.rounding import estimate_rounding_steps
from truepost.score.sample import Layout
from truepost.verdict.score_result import Reason

# Fractions of the distance to the mean by which a draw on or beyond a bound may be moved inward.
# If none suffices, it moves by half its rounding step.
INWARD_FRACTIONS = (1e-12, 1e-7, 1e-5, 1e-3)
# How far a draw may be from a constraint such as a zero sum: in sds, and relative to its size.
CONSTRAINT_TOLERANCE_SD, CONSTRAINT_TOLERANCE_RELATIVE = 0.05, 1e-4
# Above this size, coordinates are matched to elements by position instead of by correlation.
MAX_MATCHED_SIZE = 500
# More draws than this on the edge of a simplex would bias the statistics.
MAX_UNDERFLOW_FRACTION = 0.01


@dataclass(frozen=True)
class UnconstrainedDraws:
    """`points` and `is_censored` are shaped (draw, coordinate). Any reason prevents testing."""

    points: Array
    is_censored: Array
    reasons: list[Reason]


def evaluate_free_shapes(model: pm.Model) -> dict[str, tuple[int, ...]]:
    """The constrained shape of each free variable, with nothing compiled."""
    point = make_initial_point_expression(
        free_rvs=model.free_RVs,
        rvs_to_transforms=model.rvs_to_transforms,
        initval_strategies=model.rvs_to_initial_values,
    )
    outputs = lower_graph([], point)[1]
    generators = {source: np.random.default_rng(0) for source in find_shared_generators(outputs)}
    values = evaluate(outputs, generators)
    return {rv.name: value.shape for rv, value in zip(model.free_RVs, values, strict=True)}


def apply_forward(model: pm.Model, rv: Variable, value: Variable) -> Variable:
    """The unconstrained form of `value`, under the transform of the free variable `rv`."""
    transform = model.rvs_to_transforms[rv]
    return value if transform is None else transform.forward(value, *rv.owner.inputs)


def is_ordered(transform: object) -> bool:
    """Whether `transform` is `ordered`, or a chain that contains it."""
    parts = getattr(transform, "transform_list", [transform])
    return any(getattr(part, "name", None) == "ordered" for part in parts)


class Unconstrainer:
    """The transforms of a model. `values` holds the draws, each shaped (draw, ...)."""

    def __init__(self, model: pm.Model, values: Values) -> None:
        self.model, self._values = model, values
        self._forward = {
            rv.name: DrawFunction(model, apply_forward(model, rv, rv))
            for rv in model.free_RVs
            if model.rvs_to_transforms[rv] is not None
        }
        # An angle's density is periodic. Its period is centered on the draws' mean direction.
        self.circular_centers = {
            rv.name: np.angle(np.exp(1j * values[rv.name]).mean(axis=0))
            for rv in model.free_RVs
            if getattr(model.rvs_to_transforms[rv], "name", None) == "circular"
        }
        self.shapes: dict[str, tuple[int, ...]] = {}

    def transform_values(self, values: Values) -> Array:
        """Points (draw, coordinate) for `values`. They are not finite outside the support."""
        parts = [self._transform_variable(rv.name, values) for rv in self.model.free_RVs]
        return np.concatenate([part.reshape(len(part), -1) for part in parts], axis=1, dtype=float)

    def transform_draws(self) -> UnconstrainedDraws:
        """The draws as points, with those that were rounded onto a bound moved inside."""
        parts, masks, reasons = [], [], []
        for rv in self.model.free_RVs:
            part = self._transform_variable(rv.name, self._values).astype(float)
            self.shapes[rv.name] = part.shape[1:]
            raw, is_censored = part.copy(), ~np.isfinite(part)
            if is_censored.any():
                part = self._move_inside(rv.name, part)
            is_invalid = ~np.isfinite(part.reshape(len(part), -1)).all(axis=1)
            if not is_invalid.any():
                is_invalid = self._find_violations(rv)
            if is_invalid.any():
                message = (
                    f"{rv.name} is outside its support in {is_invalid.sum():,} of "
                    f"{len(part):,} draws."
                )
                reasons.append(Reason("outside_support", rv.name, message, "fail"))
            elif part.shape == self._values[rv.name].shape:
                part = _move_to_extremes(part, is_censored, np.where(np.isinf(raw), raw, part))
            else:
                # One zero in a simplex affects every coordinate, so none can be imputed.
                if (fraction := is_censored.mean(axis=0).max(initial=0)) > MAX_UNDERFLOW_FRACTION:
                    message = f"{rv.name} is on the edge of its support in {fraction:.0%} of draws."
                    reasons.append(Reason("underflow", rv.name, message))
                is_censored[:] = False
            parts.append(part.reshape(len(part), -1))
            masks.append(is_censored.reshape(len(part), -1))
        return UnconstrainedDraws(np.hstack(parts), np.hstack(masks), reasons)

    def build_layout(self, points: Array) -> Layout:
        """Match each coordinate of `points`, from `transform_draws`, to a constrained element."""
        columns, start = [], 0
        for rv in self.model.free_RVs:
            size = prod(self.shapes[rv.name])
            constrained = self._values[rv.name].reshape(len(points), -1)
            element, sign = np.arange(size), np.ones(size)
            if rv.name in self._forward:
                free, constrained = map(
                    _normalize_columns, (points[:, start : start + size], constrained)
                )
                if size < constrained.shape[1] <= MAX_MATCHED_SIZE:
                    element = np.abs(free.T @ constrained).argmax(axis=1)
                sign = np.where((free * constrained[:, element]).sum(axis=0) < 0, -1.0, 1.0)
            is_discrete = np.dtype(rv.dtype).kind != "f"
            columns.append((np.full(size, rv.name), element, sign, np.full(size, is_discrete)))
            start += size
        return Layout(*(np.concatenate(column) for column in zip(*columns, strict=True)))

    def find_gap_elements(self) -> dict[str, Array]:
        """By ordered variable, the elements whose coordinate is the gap to the previous one."""
        return {
            rv.name: np.flatnonzero(np.indices(self.shapes[rv.name])[-1])
            for rv, transform in self.model.rvs_to_transforms.items()
            if is_ordered(transform) and self.shapes[rv.name]
        }

    def _transform_variable(self, name: str, values: Values) -> Array:
        if name in self.circular_centers:
            center = self.circular_centers[name]
            return center + np.angle(np.exp(1j * (values[name] - center)))
        return self._forward[name].evaluate_draws(values) if name in self._forward else values[name]

    def _move_inside(self, name: str, part: Array) -> Array:
        """Replace the non-finite entries of `part` that are within rounding of the support."""
        mean = self._values[name].mean(axis=0)
        for fraction in (*INWARD_FRACTIONS, None):
            rows = np.flatnonzero(~np.isfinite(part.reshape(len(part), -1)).all(axis=1))
            if not rows.size:
                break
            values = {key: array[rows] for key, array in self._values.items()}
            inward = mean - values[name]
            if fraction is None:
                steps = estimate_rounding_steps(self._values[name])[rows]
                values[name] = values[name] + np.sign(inward) * steps / 2
            else:
                values[name] = values[name] + fraction * inward
            moved = self._transform_variable(name, values)
            part[rows] = np.where(np.isfinite(part[rows]), part[rows], moved)
        return part

    @np.errstate(invalid="ignore")
    def _find_violations(self, rv: Variable) -> Array:
        """The draws that break a constraint which the forward transform does not check."""
        values = self._values[rv.name]
        axes = tuple(range(1, values.ndim))
        if np.dtype(rv.dtype).kind != "f":
            return (values != np.round(values)).any(axis=axes)
        if self.shapes[rv.name] == values.shape[1:]:
            return np.zeros(len(values), dtype=bool)
        round_trip = self.model.rvs_to_transforms[rv].backward(
            apply_forward(self.model, rv, rv), *rv.owner.inputs
        )
        error = np.abs(DrawFunction(self.model, round_trip).evaluate_draws(self._values) - values)
        sd, size = values.std(axis=0).max(), np.abs(values).max(axis=axes, keepdims=True)
        tolerance = CONSTRAINT_TOLERANCE_SD * sd + CONSTRAINT_TOLERANCE_RELATIVE * size
        return (error > tolerance).any(axis=axes)


def _move_to_extremes(part: Array, is_censored: Array, positions: Array) -> Array:
    """Put censored entries at the uncensored extreme that is nearer to their `positions`.

    That extreme is the limit of the draws' resolution.
    """
    low = part.min(axis=0, where=~is_censored, initial=np.inf)
    high = part.max(axis=0, where=~is_censored, initial=-np.inf)
    extremes = np.where(positions < (low + high) / 2, low, high)
    return np.where(is_censored & np.isfinite(extremes), extremes, part)


def _normalize_columns(columns: Array) -> Array:
    centered = columns - columns.mean(axis=0)
    return centered / np.maximum(np.linalg.norm(centered, axis=0), np.finfo(float).tiny)
