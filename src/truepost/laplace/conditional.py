"""Gaussian approximations of the field, given values of the hyperparameters.

The Laplace approximation uses the gradient and the Hessian at one point. Its variational form
(Opper and Archambeau 2009) averages both over a few draws of the approximation itself. That costs
more, and is needed where latent variables multiply each other: in a two-parameter item response
model, the marginal density of a scale is wrong by tens of nats when it is expanded at the mode.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

from truepost.core.types import Array
from truepost.laplace.factor import (
    SOLVE_ENTRY_WORK,
    Factors,
    estimate_factorization_work,
    factor_precision,
)
from truepost.laplace.sparsity import Sparsity
from truepost.laplace.target import Target
from truepost.score.lbfgs import maximize_lbfgs

# The step of a forward difference in conditional sds, and its lower limit relative to the value.
DIFFERENCE_STEP, MIN_RELATIVE_STEP = 1e-6, 1e-11
# The same for a difference along all axes at once, in whitened coordinates.
PROBE_STEP = 1e-4
# The antithetic pairs of random signs over which the variational form averages. With fewer, it
# overfits them. The Hessian, which costs far more, uses only the first pairs.
PAIR_COUNT, HESSIAN_PAIR_COUNT = 8, 2
# Squared Newton decrements: at which L-BFGS stops, and at which a new Hessian confirms the result.
LBFGS_TOLERANCE, DECREMENT_TOLERANCE = 0.003, 0.05
# At a kink, as under a Laplace prior, the decrement stays large. A change below this ends a fit.
# A decrement above this for each coordinate is no kink, but a failure.
MIN_CHANGE, MAX_KINK_DECREMENT = 0.02, 2.0
# The L-BFGS evaluations between two Hessians, and the Hessians of a fit from a nearby start.
MAX_LBFGS_EVALUATIONS, MAX_HESSIAN_COUNT = 12, 10
# An update of a factor that lowers the variational bound by this is cut by these in turn.
MAX_BOUND_LOSS, BACKTRACKING_FRACTIONS = 0.5, (0.3, 0.0)
# Nominal seconds of one iteration of L-BFGS, and of its history for each coordinate.
ITERATION_WORK, HISTORY_WORK = 3e-4, 6e-8


@dataclass
class Approximations:
    """Gaussian approximations of the field, at n values of the hyperparameters.

    Attributes:
        hyperparameters: Shaped (n, h).
        means: Shaped (n, d).
        parameters: Those of `Factors`, shaped (n, parameter).
        log_marginals: The approximate log integral over the field, shaped (n,). It is -inf where
            the fit failed.
    """

    hyperparameters: Array
    means: Array
    parameters: Array
    log_marginals: Array

    def __len__(self) -> int:
        return len(self.means)

    def __getitem__(self, rows: Any) -> Self:
        """A copy of some rows. An integer index gives a batch of one."""
        rows = np.atleast_1d(np.arange(len(self))[rows])
        return type(self)(*(getattr(self, x.name)[rows] for x in fields(self)))

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        return cls(*(np.concatenate([getattr(y, x.name) for y in batches]) for x in fields(cls)))

    def select_best(self) -> Self:
        return self[self.log_marginals.argmax()]


class Approximator:
    """Fits by L-BFGS, preconditioned with finite-difference Hessians.

    Attributes:
        solve_work: The nominal seconds of one triangular solve in each direction.
        step_work: The same with one gradient.
        hessian_work: The same for one Hessian and its factorization.
    """

    def __init__(
        self, target: Target, sparsity: Sparsity, rng: np.random.Generator, *, is_variational: bool
    ) -> None:
        self.target, self.sparsity, self.is_variational = target, sparsity, is_variational
        self.solve_work = 2 * SOLVE_ENTRY_WORK * sparsity.factor_pattern.nnz
        self.step_work = target.gradient_work + self.solve_work
        point_count = 2 * HESSIAN_PAIR_COUNT if is_variational else 1
        self.hessian_work = point_count * (sparsity.colour_count + 1) * target.gradient_work
        self.hessian_work += estimate_factorization_work(sparsity)
        # Every fit uses the same signs, so that it is a smooth function of the hyperparameters.
        self._signs = rng.choice([-1.0, 1.0], (PAIR_COUNT, 1, len(target.field)))

    def build_factors(self, approximations: Approximations) -> Factors:
        return Factors(self.sparsity, approximations.parameters.T)

    def create_starts(self, points: Array, like: Approximations | None = None) -> Approximations:
        """Starts at `points` (n, coordinate), with the precision of `like` or else the identity."""
        hyperparameters, means = (
            points[:, self.target.hyperparameters],
            points[:, self.target.field],
        )
        parameters = np.zeros((len(points), 2 * means.shape[1] + self.sparsity.factor_pattern.nnz))
        if like is not None:
            parameters[:] = like.parameters
        return Approximations(hyperparameters, means, parameters, np.zeros(len(points)))

    def fit_fields(
        self, hyperparameters: Array, starts: Approximations, max_hessians: int = MAX_HESSIAN_COUNT
    ) -> Approximations:
        """The approximations at `hyperparameters` (n, h), from n `starts` or from one."""
        fits = starts[np.arange(len(hyperparameters)) % len(starts)]
        fits.hyperparameters, fits.log_marginals[:] = hyperparameters, -np.inf
        pending, previous = np.arange(len(fits)), np.full(len(fits), -np.inf)
        max_decrement = MAX_KINK_DECREMENT * fits.means.shape[1]
        for _ in range(max_hessians):
            objective = self._build_objective(fits[pending])
            fits.means[pending], values = objective.maximize(MAX_LBFGS_EVALUATIONS)
            is_finite, values = values > -np.inf, values + objective.log_volumes
            offsets = objective.offsets[: 2 * HESSIAN_PAIR_COUNT].swapaxes(0, 1)[is_finite]
            if not len(pending := pending[is_finite]):
                break
            self.target.charge_work(0, len(pending) * self.hessian_work)
            pairs, old = zip(pending.tolist(), offsets, strict=True), fits.parameters[pending]
            is_valid = np.array([self._update_factor(fits, *pair) for pair in pairs])
            bounds = values[is_finite] - MAX_BOUND_LOSS
            values, decrements = self._build_objective(fits[pending]).evaluate_start()
            # The variational bound holds for any factor, and a noisy Hessian may lower it.
            for fraction in BACKTRACKING_FRACTIONS if self.is_variational else ():
                if len(rows := pending[is_worse := ~(values >= bounds)]):
                    fits.parameters[rows] += (1 - fraction) * (
                        old[is_worse] - fits.parameters[rows]
                    )
                    objective = self._build_objective(fits[rows])
                    values[is_worse], decrements[is_worse] = objective.evaluate_start()
            is_done = values - previous[pending] < MIN_CHANGE if self.is_variational else False
            is_done |= np.abs(values - previous[pending]) < MIN_CHANGE
            is_done |= decrements < DECREMENT_TOLERANCE
            is_valid = is_done & (self.is_variational | is_valid & (decrements < max_decrement))
            fits.log_marginals[pending[is_valid]] = values[is_valid]
            previous[pending] = values
            if not len(pending := pending[~is_done]):
                break
        return fits

    def maximize_fields(self, starts: Approximations, max_evaluations: int) -> tuple[Array, Array]:
        """The modes (n, d) and log densities (n,) that L-BFGS reaches from `starts`."""
        return _Objective(self, starts, None).maximize(max_evaluations)

    def estimate_mean_shifts(self, fits: Approximations) -> Array:
        """The squared whitened distance (n,) from each of `fits` to the variational mean."""
        return _Objective(self, fits, self._signs[:HESSIAN_PAIR_COUNT]).evaluate_start()[1]

    def estimate_factor_errors(self, fits: Approximations) -> Array:
        """The squared Frobenius distance (n,) of each whitened Hessian from the identity."""
        factors, signs = self.build_factors(fits), np.broadcast_to(self._signs[0], fits.means.shape)
        self.target.charge_work(2 * len(fits))
        before, after = (
            self.target.evaluate(fits.hyperparameters, x)[1]
            for x in (fits.means, fits.means + factors.unwhiten(PROBE_STEP * signs))
        )
        return np.square(factors.whiten_gradients(before - after) / PROBE_STEP - signs).sum(axis=1)

    def build_typical_points(self, fits: Approximations) -> Array:
        """One point (n, coordinate) for each of `fits`, about one sd from its mean on each axis."""
        offsets = _Objective(self, fits, self._signs[:1]).offsets[0]
        return self.target.join_points(fits.hyperparameters, fits.means + offsets)

    def _build_objective(self, fits: Approximations) -> _Objective:
        return _Objective(self, fits, self._signs if self.is_variational else None)

    def _update_factor(self, fits: Approximations, row: int, offsets: Array) -> bool:
        """Factor the mean Hessian at `offsets` (m, d) from a mean. False if it is indefinite."""
        sparsity, mean = self.sparsity, fits.means[row]
        sds, entries = np.exp(fits.parameters[row, : len(mean)]), np.zeros(len(sparsity.rows))
        for point in mean + offsets:
            moved = point + np.maximum(DIFFERENCE_STEP * sds, MIN_RELATIVE_STEP * np.abs(point))
            points = np.tile(point, (sparsity.colour_count + 1, 1))
            points[sparsity.colours, np.arange(len(mean))] = moved
            values, gradients = self.target.evaluate(fits.hyperparameters[row], points)
            if values.min() == -np.inf:
                return False
            differences = (gradients[-1] - gradients[:-1]).ravel()[sparsity.sources]
            entries += differences / (moved - point)[sparsity.perturbed] / len(offsets)
        fits.parameters[row], is_definite = factor_precision(sparsity, entries, sds)
        # A conditional sd near the rounding error of its mean cannot be measured.
        is_resolved = np.exp(fits.parameters[row, : len(mean)]) > MIN_RELATIVE_STEP * np.abs(mean)
        return is_definite and bool(is_resolved.all())


class _Objective:
    """The log density in the whitened coordinates of `fits`, averaged over ±`signs` if given.

    Attributes:
        offsets: From each mean to the points of the average, shaped (m, n, d).
        log_volumes: What the log marginals add to the values, shaped (n,).
    """

    def __init__(
        self, approximator: Approximator, fits: Approximations, signs: Array | None
    ) -> None:
        self._approximator, self._fits = approximator, fits
        self.factors, shape = approximator.build_factors(fits), fits.means.shape
        self.offsets = np.zeros((1, *shape))
        if signs is not None:
            offsets = np.array([self.factors.unwhiten(np.broadcast_to(x, shape)) for x in signs])
            self.offsets = np.stack([offsets, -offsets], axis=1).reshape(-1, *shape)
        constant = shape[1] * (np.log(2 * np.pi) + (signs is not None)) / 2
        self.log_volumes = self.factors.log_determinants + constant
        # The last coordinate has no gradient. It identifies the rows that L-BFGS still evaluates.
        self._origin = np.c_[np.zeros(shape), np.arange(len(fits))]

    def evaluate_start(self) -> tuple[Array, Array]:
        """The log marginals and the squared Newton decrements at the means, each shaped (n,)."""
        values, gradients = self._evaluate(self._origin)
        decrements = np.where(values > -np.inf, np.vecdot(gradients, gradients), np.inf)
        return values + self.log_volumes, decrements

    def maximize(self, max_evaluations: int) -> tuple[Array, Array]:
        def evaluate_to_tolerance(indexed: Array) -> tuple[Array, Array]:
            values, gradients = self._evaluate(indexed)
            gradients[np.vecdot(gradients, gradients) < LBFGS_TOLERANCE] = 0
            return values, gradients

        indexed, values = maximize_lbfgs(evaluate_to_tolerance, self._origin, max_evaluations)
        return self._fits.means + self.factors.unwhiten(indexed[:, :-1]), values

    def _evaluate(self, indexed: Array) -> tuple[Array, Array]:
        target, (offset_count, count, size) = self._approximator.target, self.offsets.shape
        rows, batch = indexed[:, -1].astype(int), np.zeros((count, size))
        array_work = count * (self._approximator.solve_work + HISTORY_WORK * size)
        target.charge_work(offset_count * len(rows), ITERATION_WORK + array_work)
        batch[rows] = indexed[:, :-1]
        points = (self._fits.means + self.factors.unwhiten(batch))[rows] + self.offsets[:, rows]
        hyperparameters = np.tile(self._fits.hyperparameters[rows], (offset_count, 1))
        values, gradients = target.evaluate(hyperparameters, points.reshape(-1, size))
        batch[rows] = gradients.reshape(points.shape).mean(axis=0)
        whitened = np.c_[self.factors.whiten_gradients(batch)[rows], np.zeros(len(rows))]
        return values.reshape(offset_count, -1).mean(axis=0), whitened
