"""The proposal: heavy-tailed hyperparameters, and a Gaussian field that follows them."""

from dataclasses import dataclass

import numpy as np
import scipy

from truepost.core.types import Array
from truepost.laplace.conditional import Approximations, Approximator
from truepost.laplace.factor import Factors
from truepost.laplace.marginal import PROFILE_DROP, MarginalMode, Profile
from truepost.numerics.importance.proposal import Proposal

# The knots of a score map within each step of a profile, and the largest score of a knot.
KNOTS_PER_STEP, MAX_KNOT_SCORE = 12, 5.0
# Anchors for each hyperparameter, drawn this much wider than the posterior.
ANCHORS_PER_HYPERPARAMETER, ANCHOR_INFLATION = 16, 1.4
# Keeps the interpolant from oscillating between anchors that nearly coincide.
SMOOTHING = 1e-3
# The weight of the radial kernel beside the additive ones. Most entries follow one hyperparameter.
RADIAL_WEIGHT = 0.2
# A Newton step from an interpolated mean is checked only if its squared length is above this.
MAX_UNCHECKED_DECREMENT, MAX_NEWTON_STEPS = 2.0, 4
# A draw beyond this score gets its own fit, of so many Hessians, if its log weight is within this
# of the mean and the error of its interpolated factor is this much above that of a typical draw.
MIN_REFIT_SCORE, REFIT_HESSIANS, MAX_REFIT_DEFICIT, MAX_FACTOR_ERROR = 1.7, 4, 6.0, 3.0
TYPICAL_DRAW_COUNT = 9
# The shift of the mean is linear in the normal scores up to this, and constant beyond.
MAX_REGRESSION_SCORE = 2.5
# A few draws far in the tails must not dominate the regression of the residual gradients.
REGRESSION_QUANTILE = 0.95
# One correction changes a precision within these factors. Smaller estimates than this are shrunk.
PRECISION_LIMITS, SIGNIFICANT_Z_SCORE = (0.5, 4.0), 4.0
# Widening adds twice the square of the first number to a log weight variance of 1.
WIDENING, MAX_WIDENING = 0.35, 0.15
# The mixture is refitted from this ESS, and has a component for each multiple of the second and h.
MIN_REFIT_ESS, ESS_PER_COMPONENT, MAX_COMPONENTS = 20, 60, 6
MAX_GROWTH_EFFICIENCY, GROWTH_EM_STEPS, ADDED_WEIGHT = 0.6, 5, 0.25
# Nominal seconds for each multiplication of the interpolation, and each value that it writes.
MULTIPLICATION_WORK, VALUE_WORK = 6e-11, 2e-9


class ScoreMap:
    """A piecewise linear map from a normal score to the quantile of a hyperparameter's profile."""

    def __init__(self, lower: Profile, upper: Profile) -> None:
        positions = np.r_[lower.positions[:0:-1], upper.positions]
        values = np.r_[lower.path.log_marginals[:0:-1], upper.path.log_marginals]
        indices = np.arange((len(positions) - 1) * KNOTS_PER_STEP + 1) / KNOTS_PER_STEP
        grid = np.interp(indices, np.arange(len(positions)), positions)
        log_densities = scipy.interpolate.pchip_interpolate(positions, values - values.max(), grid)
        # The floor keeps the map continuous across a deep valley.
        densities = np.exp(log_densities.clip(-PROFILE_DROP))
        masses = scipy.integrate.cumulative_trapezoid(densities, grid, initial=0)
        scores = scipy.special.ndtri(masses / masses[-1])
        is_kept = np.abs(scores) < MAX_KNOT_SCORE
        self._scores, self._values = scores[is_kept], grid[is_kept]
        self._slopes = np.diff(self._values) / np.diff(self._scores)

    def convert_scores(self, scores: Array) -> tuple[Array, Array]:
        """The values at `scores`, and the logarithms of their derivatives."""
        index = np.searchsorted(self._scores[1:-1], scores)
        slopes = self._slopes[index]
        return self._values[index] + slopes * (scores - self._scores[index]), np.log(slopes)

    def compute_scores(self, values: Array) -> Array:
        index = np.searchsorted(self._values[1:-1], values)
        return self._scores[index] + (values - self._values[index]) / self._slopes[index]


class Interpolant:
    """A cubic spline through `anchors`, which is linear far from them."""

    def __init__(self, anchors: Approximations, sds: Array) -> None:
        self.anchors, self._sds = anchors, sds
        basis = self._build_basis(anchors.hyperparameters)
        count, polynomials = len(anchors), basis[:, len(anchors) :]
        system = np.r_[basis, np.c_[polynomials.T, np.zeros((len(sds) + 1,) * 2)]]
        system[range(count), range(count)] += SMOOTHING
        self._coefficients = np.linalg.pinv(system, hermitian=True)[:, :count]

    def _build_basis(self, points: Array) -> Array:
        differences = np.abs(points[:, None] - self.anchors.hyperparameters) / self._sds
        squares = np.square(differences)
        kernel = (squares * differences).sum(axis=2) + RADIAL_WEIGHT * squares.sum(axis=2) ** 1.5
        linear = (points - self.anchors.hyperparameters[0]) / self._sds
        return np.c_[kernel, np.ones(len(points)), linear]

    def compute_weights(self, points: Array) -> Array:
        """The weight of each anchor at hyperparameters `points` (n, h), shaped (n, anchor)."""
        return self._build_basis(points) @ self._coefficients

    def interpolate(self, points: Array) -> Approximations:
        weights, anchors = self.compute_weights(points), self.anchors
        parameters = (anchors.parameters.T @ weights.T).T
        means = weights @ anchors.means
        return Approximations(points, means, parameters, weights @ anchors.log_marginals)


@dataclass(frozen=True)
class Conditionals:
    """The proposal's Gaussians at n hyperparameters: field = `means` + A (`scales` z).

    Attributes:
        log_volumes: The log determinant of that map, shaped (n,).
        log_laplace: The Laplace approximation of the log integral, up to a constant, shaped (n,).
    """

    hyperparameters: Array
    means: Array
    factors: Factors
    scales: Array
    log_volumes: Array
    log_laplace: Array


class JointProposal:
    """A Student-t mixture for the hyperparameters' normal scores, and the field given them.

    Attributes:
        draw_work: The nominal seconds of the conditional at one draw.
        refit_work: What the separate fits of some draws added to that, in the last sample.
    """

    def __init__(
        self,
        approximator: Approximator,
        mode: MarginalMode,
        profiles: list[Profile],
        rng: np.random.Generator,
    ) -> None:
        self.approximator, self.mode, self.target = approximator, mode, approximator.target
        self.size, field_size = len(mode.sds), len(self.target.field)
        self._maps = list(map(ScoreMap, profiles[::2], profiles[1::2], strict=True))
        factor = np.linalg.cholesky(mode.correlation)
        self._mixture = Proposal(np.ones(1), np.zeros((1, self.size)), factor[None])
        self._shifts, self._scales = np.zeros((1 + self.size, field_size)), np.ones(field_size)
        self.draw_work, self.refit_work = approximator.solve_work, 0.0
        if not self.size:
            return
        anchors = self._drop_distant([mode.center, *(x.path[1:] for x in profiles)])
        sampler = scipy.stats.qmc.Halton(self.size, rng=rng)
        scores = scipy.special.ndtri(sampler.random(ANCHORS_PER_HYPERPARAMETER * self.size))
        points = self._convert_scores(ANCHOR_INFLATION * scores @ factor.T)[0]
        fits = approximator.fit_fields(points, Interpolant(anchors, mode.sds).interpolate(points))
        anchors = self._drop_distant([anchors, fits])
        self._interpolant = Interpolant(anchors, mode.sds)
        self.target.charge_work(len(anchors))
        gradients = self.target.evaluate(anchors.hyperparameters, anchors.means)[1]
        self._anchor_gradients = approximator.build_factors(anchors).whiten_gradients(gradients)
        typical = self._convert_scores(scores[:TYPICAL_DRAW_COUNT] @ factor.T)[0]
        errors = approximator.estimate_factor_errors(self._interpolant.interpolate(typical))
        self._max_error = MAX_FACTOR_ERROR + 2 * np.median(errors)
        value_work = VALUE_WORK + MULTIPLICATION_WORK * len(anchors)
        self.draw_work += 1.3 * approximator.step_work + value_work * anchors.parameters.shape[1]

    def draw_scores(self, count: int, rng: np.random.Generator) -> Array:
        return self._mixture.draw(count, rng) if self.size else np.empty((count, 0))

    def compute_scores(self, hyperparameters: Array) -> Array:
        """The normal scores (n, h) of `hyperparameters` (n, h)."""
        scores = [x.compute_scores(y) for x, y in zip(self._maps, hyperparameters.T, strict=True)]
        return np.reshape(scores, hyperparameters.T.shape).T

    def compute_log_density(self, scores: Array) -> Array:
        """The log density (n,) of the hyperparameters that have these `scores` (n, h)."""
        if not self.size:
            return np.zeros(len(scores))
        return self._mixture.log_density(scores) - self._convert_scores(scores)[1]

    def approximate_fields(self, hyperparameters: Array) -> Approximations:
        """The Laplace approximations at `hyperparameters` (n, h). With h = 0 there is only one."""
        return self._interpolant.interpolate(hyperparameters) if self.size else self.mode.center

    def build_conditionals(self, scores: Array) -> Conditionals:
        """A deterministic function of `scores` (n, h), row by row. `draw_work` is not charged."""
        hyperparameters = self._convert_scores(scores)[0]
        fits = self.approximate_fields(hyperparameters)
        factors = self.approximator.build_factors(fits)
        means, values = (
            self._refine_means(fits, factors) if self.size else (fits.means, np.zeros(1))
        )
        if self.size and not self.approximator.is_variational:
            fits.means = means
            if self._refit_outliers(scores, fits, values):
                means, factors = fits.means, self.approximator.build_factors(fits)
        means = means + factors.unwhiten(self._build_regressors(scores) @ self._shifts)
        log_volumes = factors.log_determinants + np.log(self._scales).sum()
        log_laplace = values + factors.log_determinants
        return Conditionals(hyperparameters, means, factors, self._scales, log_volumes, log_laplace)

    def correct_moments(self, scores: Array, whitened: Array, residuals: Array) -> None:
        """One variational Newton step for the field's means and scales, from a pilot.

        Args:
            whitened: Standard normal draws z, shaped (n, d).
            residuals: The gradient of the log weight with respect to each z, shaped (n, d).
        """
        norms = np.vecdot(residuals, residuals)
        is_typical = norms <= np.quantile(norms, REGRESSION_QUANTILE)
        regressors, residuals = self._build_regressors(scores[is_typical]), residuals[is_typical]
        projection = np.linalg.pinv(regressors)
        coefficients = projection @ residuals
        residuals -= regressors @ coefficients
        products = residuals * whitened[is_typical]
        coefficients = _shrink(coefficients, np.square(projection) @ np.square(residuals))
        slopes = _shrink(products.mean(axis=0), products.var(axis=0) / len(products))
        precisions = (1 - slopes).clip(*PRECISION_LIMITS)
        self._shifts = self._shifts + coefficients * self._scales / precisions.clip(1)
        self._scales = self._scales / np.sqrt(precisions)

    def widen_field(self, log_weight_variance: float) -> None:
        """Trade some variance of the log weights for a much lighter tail of the weights."""
        fraction = WIDENING * np.sqrt(min(log_weight_variance, 1) / len(self._scales))
        self._scales = self._scales * (1 + min(fraction, MAX_WIDENING))

    def refit_hyperparameters(self, scores: Array, weights: Array) -> None:
        """Fit the mixture to `scores` (n, h) with normalized `weights` (n,)."""
        effective_size, count = 1 / (weights @ weights), len(self._mixture.means)
        if not (self.size and effective_size > MIN_REFIT_ESS):
            return
        capacity = (
            min(int(effective_size / (ESS_PER_COMPONENT * self.size)), MAX_COMPONENTS) - count
        )
        # Even weights leave nothing for another component to fit.
        if is_growing := capacity > 0 and effective_size < MAX_GROWTH_EFFICIENCY * len(weights):
            added = self._mixture.build_nearby_components(scores[np.argsort(-weights)[:capacity]])
            self._mixture = self._mixture.mix(added, ADDED_WEIGHT)
        for _ in range(GROWTH_EM_STEPS if is_growing else 1):
            self._mixture = self._mixture.refit(scores, weights)

    def _drop_distant(self, batches: list[Approximations]) -> Approximations:
        fits = Approximations.concatenate(batches)
        return fits[fits.log_marginals > fits.log_marginals.max() - PROFILE_DROP]

    def _build_regressors(self, scores: Array) -> Array:
        return np.c_[np.ones(len(scores)), scores.clip(-MAX_REGRESSION_SCORE, MAX_REGRESSION_SCORE)]

    def _convert_scores(self, scores: Array) -> tuple[Array, Array]:
        values, log_jacobians = np.empty_like(scores), np.zeros(len(scores))
        for axis, score_map in enumerate(self._maps):
            values[:, axis], log_slopes = score_map.convert_scores(scores[:, axis])
            log_jacobians += log_slopes
        return values, log_jacobians

    def _refit_outliers(self, scores: Array, fits: Approximations, log_densities: Array) -> bool:
        """Fit in place where the interpolated factor is poor and the draw matters. True if any.

        Far from the center the anchors are sparse, and the Hessian is often ill-conditioned.
        """
        log_ratios = fits.log_marginals - self.compute_log_density(scores)
        is_relevant = log_ratios > self.mode.log_mass - MAX_REFIT_DEFICIT
        rows = np.flatnonzero(is_relevant & (np.abs(scores).max(axis=1) > MIN_REFIT_SCORE))
        if len(rows):
            rows = rows[~(self.approximator.estimate_factor_errors(fits[rows]) < self._max_error)]
        if not len(rows):
            return False
        refits = self.approximator.fit_fields(
            fits.hyperparameters[rows], fits[rows], REFIT_HESSIANS
        )
        is_valid = refits.log_marginals > -np.inf
        if not is_valid.any():
            return False
        rows, refits = rows[is_valid], refits[is_valid]
        fits.means[rows], fits.parameters[rows] = refits.means, refits.parameters
        self.target.charge_work(len(rows))
        log_densities[rows] = self.target.evaluate(refits.hyperparameters, refits.means)[0]
        return True

    def _refine_means(self, fits: Approximations, factors: Factors) -> tuple[Array, Array]:
        """Newton steps to the interpolated gradient, which varies far less than the mean does.

        Returns the means (n, d), and the approximate log densities there (n,).
        """
        expected = self._interpolant.compute_weights(fits.hyperparameters) @ self._anchor_gradients
        means, trials, rows = fits.means.copy(), fits.means.copy(), np.arange(len(fits))
        best, gradients = np.full(len(fits), np.inf), np.zeros_like(means)
        log_densities = np.zeros(len(fits))
        for _ in range(MAX_NEWTON_STEPS):
            values, gradients[rows] = self.target.evaluate(fits.hyperparameters[rows], trials[rows])
            steps = factors.whiten_gradients(gradients) - expected
            decrements = np.vecdot(steps, steps)
            is_better = (decrements[rows] < best[rows]) & (values > -np.inf)
            rows = rows[is_better]
            means[rows], best[rows] = trials[rows], decrements[rows]
            log_densities[rows] = values[is_better] + np.vecdot(steps, expected + steps / 2)[rows]
            trials = means + factors.unwhiten(steps)
            is_short = decrements[rows] < MAX_UNCHECKED_DECREMENT
            means[rows[is_short]], rows = trials[rows[is_short]], rows[~is_short]
            if not len(rows):
                break
        return means, log_densities


def _shrink(estimates: Array, variances: Array) -> Array:
    """James-Stein shrinkage of each row of `estimates`, except its significant elements."""
    noise_fraction = variances.sum(axis=-1) / (np.square(estimates).sum(axis=-1) + 1e-300)
    is_significant = np.square(estimates) > SIGNIFICANT_Z_SCORE**2 * variances
    return np.where(is_significant, estimates, estimates * (1 - noise_fraction[..., None]).clip(0))
