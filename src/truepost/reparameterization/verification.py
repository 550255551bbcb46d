"""Verify a rewrite against PyMC's log densities of the old and the new model.

Nothing here uses a rewrite's own Jacobian or inverse. The map between the two models is read from
the Deterministics of the new one.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import pymc as pm
from scipy import stats

from truepost.core.types import Array, Values
from truepost.reparameterization.candidates import is_discrete
from truepost.reparameterization.dequantization import DequantizedRV
from truepost.reparameterization.points import (
    build_model_function,
    build_term_function,
    generate_initial_points,
    unconstrain,
)

# Distances of the points from the center of the posterior draws, as multiples of a draw's own.
TAIL_FACTORS = (1, 1, 1, 1, 2, 2, 3, 4)
# Distances from the initial point on the unconstrained space, where no draws exist yet.
INITIAL_RADII = (0.01, 0.1, 0.3, 0.5, 1, 1, 2, 2)
# Points at which a term overflows are skipped, and this many must remain.
MIN_VERIFIED_POINTS = 2
# So are those over 1,000 prior sds away, where rounding error can dominate the log density.
MAX_PRIOR_MAGNITUDE = 1e6
# Relative to the magnitude of the terms. A float32 model rounds its Deterministics.
TOLERANCE, SINGLE_PRECISION_TOLERANCE = 1e-7, 1e-3
# The step of a central difference of a dequantized variable, and the error of its log.
JACOBIAN_STEP, JACOBIAN_TOLERANCE = 1e-5, 1e-5
# Beyond this, a normal CDF is too near 1 for a finite difference.
MAX_NOISE = 3


class VerificationError(Exception):
    """The new model's log density is not shown to equal the old one's."""


def verify_affine_rewrite(old: pm.Model, new: pm.Model, points: Sequence[Values]) -> None:
    """Verify that one variable of `old` is an affine function of new ones, with the same density.

    Given the other variables, the new priors must be a constant multiple of the old one along a
    line through each point, and all other terms must be equal. Both priors integrate to 1, so that
    constant is the Jacobian determinant, which need not be computed. `points` belong to `new`.
    """
    removed, added = _list_missing(old, new), _list_missing(new, old)
    convert_point, rng = _PointConverter(old, new), np.random.default_rng(0)
    old_terms, new_terms = build_term_function(old), build_term_function(new)
    tolerance, verified_count = _choose_tolerance(old), 0
    for factor in TAIL_FACTORS:
        point, other = (points[i] for i in rng.choice(len(points), 2, replace=False))
        point = {name: _inflate_deviation(points, name, x, factor) for name, x in point.items()}
        steps = {name: other[name] - point[name] for name in added.values()}
        # Stuck chains give equal points, which would make the test vacuous.
        steps = {name: x if x.any() else rng.normal(size=x.shape) for name, x in steps.items()}
        line = [
            point | {name: point[name] + t * x for name, x in steps.items()} for t in (-1, 0, 1)
        ]
        old_line = list(map(convert_point, line))
        values = [np.concatenate([x[name] for name in removed.values()], None) for x in old_line]
        if values[0].size != sum(x.size for x in steps.values()):
            raise VerificationError("the old and the new variables differ in size")
        before, after = list(map(old_terms, old_line)), list(map(new_terms, line))
        if not np.isfinite([list(terms.values()) for terms in before]).all():
            continue
        if np.abs([[x[name] for name in removed] for x in before]).max() > (
            MAX_PRIOR_MAGNITUDE * values[0].size
        ):
            continue
        magnitude = np.abs(values).max(axis=0)
        if not (np.abs(values[0] - 2 * values[1] + values[2]) <= tolerance * (1 + magnitude)).all():
            raise VerificationError("the map between the variables is not affine")
        differences = []
        for first, second in zip(before, after, strict=True):
            log_priors = [
                sum(terms.pop(x) for x in names)
                for terms, names in ((first, removed), (second, added))
            ]
            _require_equal(first.values(), second.values(), tolerance)
            differences.append((log_priors[0], -log_priors[1]))
        for difference in differences[1:]:
            _require_equal(differences[0], difference, tolerance)
        verified_count += 1
    _require_points(verified_count)


def verify_marginalization(old: pm.Model, new: pm.Model) -> None:
    """Verify that `new` has the density of `old` times the Jacobian, found by finite differences.

    Its new variables must also be independent standard normals on the unconstrained space. Then
    the density of the others is the sum over the discrete variables of `old`.
    """
    dequantized = [rv for rv in new.free_RVs if isinstance(rv.owner.op, DequantizedRV)]
    noise_names = list(_list_missing(new, old).values())
    # A count that no density depends on is drawn by its inverse CDF, and has no term in `new`.
    unbounded = [rv.name for rv in old.free_RVs if is_discrete(rv)]
    unbounded = [
        x
        for x in unbounded
        if not any(rv.name.startswith(f"{x}_dequantized") for rv in dequantized)
    ]
    convert_point, rng = _PointConverter(old, new), np.random.default_rng(0)
    old_terms, new_terms = build_term_function(old), build_term_function(new)
    dequantize, tolerance, verified_count = (
        build_model_function(new, dequantized),
        _choose_tolerance(old),
        0,
    )
    jacobian_names = [new.rvs_to_values[rv].name for rv in dequantized]
    for point in generate_initial_points(new, INITIAL_RADII):
        marginals, is_verified = [], False
        for _ in range(2):
            noise = {
                x: rng.normal(size=point[x].shape).clip(-MAX_NOISE, MAX_NOISE) for x in noise_names
            }
            current = {**point, **noise}
            before, after = old_terms(convert_point(current)), list(new_terms(current).values())
            if not np.isfinite(list(before.values())).all():
                break
            densities = {name: stats.norm.logpdf(x).sum() for name, x in noise.items()}
            marginals.append([*after, -sum(densities.values())])
            low, high = (
                np.concatenate(
                    [
                        [],
                        *map(
                            np.ravel,
                            dequantize(current | {x: noise[x] + step for x in jacobian_names}),
                        ),
                    ]
                )
                for step in (-JACOBIAN_STEP, JACOBIAN_STEP)
            )
            if (np.floor(low) != np.floor(high)).any():
                continue
            log_jacobian = np.log((high - low) / (2 * JACOBIAN_STEP)).sum()
            expected = [x for name, x in before.items() if name not in unbounded]
            expected += [x for name, x in densities.items() if name not in jacobian_names]
            _require_equal(
                [*expected, log_jacobian], after, tolerance, JACOBIAN_TOLERANCE * low.size
            )
            is_verified = True
        else:
            _require_equal(marginals[0], marginals[1], tolerance)
            verified_count += is_verified
    _require_points(verified_count)


class _PointConverter:
    """Maps a point of `new` to the point of `old` at which their named variables agree."""

    def __init__(self, old: pm.Model, new: pm.Model) -> None:
        self._names = _list_missing(old, new)
        outputs = [unconstrain(old, old[name], new[name]) for name in self._names]
        self._function = build_model_function(new, outputs)

    def __call__(self, point: Values) -> Values:
        return dict(point) | dict(zip(self._names.values(), self._function(point), strict=True))


def _list_missing(model: pm.Model, other: pm.Model) -> dict[str, str]:
    """The free variables that `model` has and `other` lacks, with their value variables."""
    names = {rv.name for rv in other.free_RVs}
    return {rv.name: model.rvs_to_values[rv].name for rv in model.free_RVs if rv.name not in names}


def _inflate_deviation(points: Sequence[Values], name: str, value: Array, factor: float) -> Array:
    center = np.median([point[name] for point in points], axis=0)
    return center + factor * (value - center)


def _choose_tolerance(model: pm.Model) -> float:
    is_single = any(rv.dtype == "float32" for rv in model.free_RVs)
    return SINGLE_PRECISION_TOLERANCE if is_single else TOLERANCE


def _require_equal(
    expected: Iterable[float], actual: Iterable[float], relative: float, absolute: float = 0
) -> None:
    """Raise VerificationError unless two sums of log densities agree."""
    first, second = list(expected), list(actual)
    error = abs(sum(first) - sum(second))
    if not error <= absolute + relative * (1 + np.abs(first).sum()):
        raise VerificationError(f"the log densities differ by {error:.3g}")


def _require_points(count: int) -> None:
    if count < MIN_VERIFIED_POINTS:
        raise VerificationError(f"the log density is finite at only {count} of the test points")
