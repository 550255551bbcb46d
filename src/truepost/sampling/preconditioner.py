"""Choose a mass matrix and initial points from the Laplace approximation at a mode.

NUTS runs on z, where x = center + basis @ z. That is a fixed mass matrix, on top of which nutpie
adapts a diagonal one. The target distribution is unchanged, so a poor choice only costs time.
`density` is `LogDensity.value_and_gradient` throughout.
"""

from dataclasses import dataclass

import numpy as np

from truepost.compilation import CompiledFunction
from truepost.core.types import Array

# Each Newton step evaluates two gradients per coordinate, which limits the dimension.
_MAX_DIMENSION = 1000
# No mode search is made if a dense basis would slow each gradient by more than this factor.
_MAX_DENSE_OVERHEAD = 12
# Above this dimension the step budget shrinks, since a search that finds no mode uses all of it.
_FULL_BUDGET_DIMENSION, _MIN_NEWTON_STEPS, _EXTRA_NEWTON_STEPS = 128, 3, 60
# The line search tries these multiples of the Newton step in one batch.
_STEP_LENGTHS = 2.0 ** np.array([3, 1.5, 0, -1, -2, -4, -6, -9, -13, -18, -24])
# The step of the Hessian's central differences, in sds of the current approximation.
_DIFFERENCE_STEP = 1e-3
# Eigenvalue floors: relative for rounding error, and absolute to widen an sd at most 100-fold.
_RELATIVE_CURVATURE_FLOOR, _CURVATURE_FLOOR = 1e-10, 1e-4
# Convergence: within 0.1 sd of the mode, with the curvature within a factor of 2 of the last one.
_MAX_SQUARED_GRADIENT, _MAX_CURVATURE_RATIO = 0.01, 2
# Draws from the approximation that compare the bases; at least half must have a finite gradient.
_PROBE_COUNT, _MIN_FINITE_FRACTION = 64, 0.5
# A dense basis must shorten trajectories by this factor, since the approximation may be poor.
_MIN_DENSE_GAIN = 1.5
# nutpie's warm-up handles initial points this many sds from the mode, and sds this large.
_MAX_WARMUP_SCALE = 1e3
# Chains start within this many sds of a mode, so that R-hat compares dispersed starts.
_INITIAL_RADIUS = 2


@dataclass(frozen=True)
class Preconditioner:
    """`center` is shaped (size,), and `basis` (size, size), or (size, 1) for a diagonal.

    With `seeks_mode`, each chain starts near a mode, since warm-up might not reach one.
    """

    center: Array
    basis: Array
    seeks_mode: bool = True

    def to_model_space(self, z: Array) -> Array:
        """Map z (..., size) to x."""
        return self.center + (z * self.basis[:, 0] if self.is_diagonal else z @ self.basis.T)

    def initialize(self, density: CompiledFunction, x: Array, rng: np.random.Generator) -> Array:
        """The initial z of a chain from `x`. Each chain seeks a mode, so they may find several."""
        if self.seeks_mode:
            basis = np.diag(self.basis[:, 0]) if self.is_diagonal else self.basis
            if approximation := _fit_laplace(density, x, basis):
                mode, factor = approximation
                x = mode + factor @ rng.uniform(-_INITIAL_RADIUS, _INITIAL_RADIUS, len(x))
        offset = x - self.center
        return (
            offset / self.basis[:, 0] if self.is_diagonal else np.linalg.solve(self.basis, offset)
        )

    @property
    def is_diagonal(self) -> bool:
        return self.basis.shape[1] == 1


def choose_preconditioner(
    density: CompiledFunction, x: Array, rng: np.random.Generator
) -> Preconditioner:
    """The identity, unless the posterior is strongly correlated, very wide, or far from `x`."""
    identity = Preconditioner(np.zeros(len(x)), np.ones((len(x), 1)), seeks_mode=False)
    overhead = _estimate_dense_overhead(density)
    if len(x) > _MAX_DIMENSION or overhead > _MAX_DENSE_OVERHEAD:
        return identity
    if (approximation := _fit_laplace(density, x, np.eye(len(x)))) is None:
        return identity
    center, basis = approximation
    z = rng.standard_normal((_PROBE_COUNT, len(x)))
    gradients = density(center + z @ basis.T)[:, 1:]
    is_finite = np.isfinite(gradients).all(axis=1)
    if is_finite.mean() < _MIN_FINITE_FRACTION:
        return identity
    z, gradients = z[is_finite], gradients[is_finite]
    diagonal = compute_stiffness(z @ basis.T, gradients)
    dense = compute_stiffness(z, gradients @ basis).mean()
    # A stiffness above 1 in the dense basis shows that the mode is not typical of the posterior, as
    # in a hierarchical model, so the gain that is required grows with it.
    if (
        diagonal.mean() > _MIN_DENSE_GAIN * max(dense, 1) * dense
        and diagonal.max() > overhead * dense
    ):
        return Preconditioner(center, basis)
    sds = np.linalg.norm(basis, axis=1, keepdims=True)
    if max(np.max((1 + np.abs(x - center)) / sds[:, 0]), sds.max()) > _MAX_WARMUP_SCALE:
        return Preconditioner(center, sds)
    return identity


def _estimate_dense_overhead(density: CompiledFunction) -> float:
    """The factor by which a dense basis slows a leapfrog step.

    The empirical costs are in units of one data value: 0.4 for an entry of the basis, 6 for a
    coordinate and 1,000 for the call. Measured times would make the draws irreproducible.
    """
    size, data_size = density.input_size, sum(array.size for array in density.data)
    return 1 + 0.4 * size**2 / (1000 + 6 * size + data_size)


def compute_stiffness(offsets: Array, gradients: Array) -> Array:
    """For each column of (probe, size): 1 if scaling alone gives a standard normal, else more."""
    return np.sqrt(np.mean(offsets**2, axis=0) * np.mean(gradients**2, axis=0))


@np.errstate(all="ignore")
def _fit_laplace(density: CompiledFunction, x: Array, basis: Array) -> tuple[Array, Array] | None:
    """A mode (size,) and a covariance factor (size, size) by Newton's method from `x`, or None.

    Each step takes finite differences in the basis from the previous step. That handles scales
    that differ by more than one finite difference could resolve.
    """
    size, current = len(x), density(x)[0]
    budget = min(_FULL_BUDGET_DIMENSION / size, 1) ** 2
    for _ in range(_MIN_NEWTON_STEPS + int(_EXTRA_NEWTON_STEPS * budget)):
        offsets = _DIFFERENCE_STEP * basis.T
        gradients = density(np.vstack([x + offsets, x - offsets]))[:, 1:] @ basis
        curvature = (gradients[size:] - gradients[:size]) / (2 * _DIFFERENCE_STEP)
        if not (np.isfinite(curvature).all() and np.isfinite(current).all()):
            return None
        values, vectors = np.linalg.eigh((curvature + curvature.T) / 2)
        floor = max(_RELATIVE_CURVATURE_FLOOR * np.abs(values).max(), _CURVATURE_FLOOR)
        basis = basis @ vectors / np.sqrt(np.maximum(np.abs(values), floor))
        gradient = current[1:] @ basis
        is_stable = values.min() > 1 / _MAX_CURVATURE_RATIO and values.max() < _MAX_CURVATURE_RATIO
        if gradient @ gradient < _MAX_SQUARED_GRADIENT and is_stable:
            return x, basis
        trials = x + np.outer(_STEP_LENGTHS, basis @ gradient)
        results = density(trials)
        log_densities = np.where(np.isfinite(results).all(axis=1), results[:, 0], -np.inf)
        if log_densities[best := np.argmax(log_densities)] > current[0]:
            x, current = trials[best], results[best]
    return None
