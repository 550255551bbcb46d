"""Standard normal noise around an ellipse, with the angle marginalized.

A fixed grid of angles fails once the noise is finer than its spacing. Here each point has a
grid on the arc where its integrand is not negligible, so neither cost nor error depends on
the noise.

By symmetry a point lies at (p, q) ≥ 0, with the longer radius b along q and the shorter, a,
along p. Measure the angle t from the vertex, and add -t to t. On [0, π] the squared distance

    Q(t) = (p - a sin t)² + (q - b cos t)²

is convex in cos t, so it is small on one arc. The summed integrand is even about 0 and π and
negligible at any other end of that arc, which makes the midpoint rule converge exponentially.
"""

from typing import Any

import numpy as np

from truepost.core.types import Array

# The arc contains every angle at which the integrand is above exp(-LOG_CUTOFF) of its peak.
LOG_CUTOFF = 14.0
# With these, the log density is within 1e-5 of brute-force integration.
NODE_COUNT, _NEWTON_STEPS = 18, 5
# Avoids division by 0 for a point on an axis.
_EPSILON = 1e-30


def find_arc(p: Any, q: Any, a: Any, b: Any) -> tuple[Any, Any]:
    """Return the first and last angle of the arc. Takes arrays, or scalars under Numba.

    The nearest point on the ellipse has sine pa/λ and cosine qb/(λ + b² - a²), for the λ > 0
    that puts these on the unit circle. From there Q increases by exactly
    λ (change in sine)² + (λ + b² - a²) (change in cosine)².
    """
    pa, qb, focal2 = p * a + _EPSILON, q * b, (b - a) * (b + a)
    # Newton's method increases to λ from the largest of three lower bounds.
    ratio = focal2 / (4 * np.maximum(focal2 - qb, _EPSILON))
    vertex_bound = np.minimum(np.cbrt(pa**2 * focal2 / 4), pa * np.sqrt(ratio))
    lam = np.maximum(np.maximum(pa, qb - focal2), vertex_bound)
    for _ in range(_NEWTON_STEPS):
        sin2, cos2 = (pa / lam) ** 2, (qb / (lam + focal2)) ** 2
        derivative = sin2 / lam + cos2 / (lam + focal2)
        lam = lam + (np.sqrt(sin2 + cos2) - 1) * (sin2 + cos2) / derivative
    sin, cos = pa / lam, qb / (lam + focal2)

    # Both the chord and the change in cosine are bounded, and the tighter bound holds.
    versine = np.minimum(LOG_CUTOFF / lam, 2.0)
    cos_delta, sin_delta = 1 - versine, np.sqrt(versine * (2 - versine))
    crosses_0, crosses_pi = cos_delta < cos, cos_delta < -cos
    max_change = np.sqrt(2 * LOG_CUTOFF / (lam + focal2))
    first = np.minimum(cos * cos_delta + sin * sin_delta + 2 * crosses_0, cos + max_change)
    last = np.maximum(cos * cos_delta - sin * sin_delta - 2 * crosses_pi, cos - max_change)
    return np.arccos(np.minimum(first, 1.0)), np.arccos(np.maximum(last, -1.0))


def compute_log_density(offsets: Array, radii: Array) -> Array:
    """Return the log density at `offsets` from the center. Both arguments are shaped (..., 2)."""
    offsets, radii = np.broadcast_arrays(np.abs(offsets), radii)
    is_wide = radii[..., :1] > radii[..., 1:]
    p, q = np.where(is_wide, offsets[..., ::-1], offsets).reshape(-1, 2).T.copy()
    a, b = np.where(is_wide, radii[..., ::-1], radii).reshape(-1, 2).T.copy()
    return _integrate_midpoint(p, q, a, b).reshape(is_wide.shape[:-1])


def _integrate_midpoint(p: Array, q: Array, a: Array, b: Array) -> Array:
    first, last = find_arc(p, q, a, b)
    step = (last - first) / NODE_COUNT
    # Rotating a complex number is much cheaper than a sine and a cosine at each node.
    point, rotation = np.exp(1j * (first + step / 2)), np.exp(1j * step)
    baseline = (p - a * point.imag) ** 2 + (q - b * point.real) ** 2
    mirror_rate = -2 * p * a
    differences, mirror_terms = np.empty((2, NODE_COUNT, len(p)), np.float32)
    for node in range(NODE_COUNT):
        differences[node] = (p - a * point.imag) ** 2 + (q - b * point.real) ** 2 - baseline
        mirror_terms[node] = mirror_rate * point.imag
        point *= rotation
    # Single precision is enough for these differences, and its exp is several times as fast.
    minimum = differences.min(axis=0)
    weights = np.exp((minimum - differences) / 2)
    total = (weights + weights * np.exp(mirror_terms.clip(-2 * LOG_CUTOFF))).sum(axis=0)
    return np.log(total * step / (2 * np.pi) ** 2) - (baseline + minimum) / 2
