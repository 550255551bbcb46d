"""A normal approximation to what the rest of a model says about one effect.

The effect is e = multiplier * rv. The log density of all other factors is approximated by
-precision * (e + offset - estimate) ** 2 / 2 for each element, where the offset is linear in other
variables, such as an intercept. Its derivatives are averaged over posterior draws, which is the
fixed point of a normal variational approximation (Opper and Archambeau 2009). An error in it makes
sampling slower, and leaves the posterior unchanged.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import ancestors

from truepost.compilation.function import append_gradient
from truepost.core.types import Array, Values
from truepost.graph.lowering import lower_graph
from truepost.reparameterization.candidates import (
    Effect,
    find_effects,
    find_parents,
    get_family,
    get_parameters,
)
from truepost.reparameterization.points import (
    build_function,
    derive_terms,
    evaluate_broadcast,
    unconstrain,
)
from truepost.reparameterization.sparsity import NO_INPUT, find_sole_inputs

# The step of a finite difference, in posterior sds, and in absolute terms if the chains are stuck.
RELATIVE_STEP, MIN_STEP = 1e-3, 1e-9
# The points at which whole Hessians and cross derivatives are computed.
DENSE_POINT_COUNT = 3
# Dense matrices cost one gradient for each column here, and a product in each leapfrog step.
MAX_DENSE_COLUMNS, MAX_DENSE_SIZE = 400, 160_000
# The elements are coupled if the squared partial correlations sum to more than this, in all and
# for each element. A small matrix is rotated for the first reason alone, since that costs little.
MIN_TOTAL_COUPLING, MIN_ELEMENT_COUPLING, SMALL_SIZE = 0.5, 0.2, 64
# A variable enters the offset if it adds this much to the variance of the conditional means, in
# conditional variances summed over the elements.
MIN_OFFSET_VARIANCE = 0.2
# Precisions and coefficients are rounded, so that the printed lines are the model.
SIGNIFICANT_DIGITS = 3
# Estimates are rounded to this fraction of the smallest posterior sd.
ESTIMATE_RESOLUTION = 0.02


@dataclass(frozen=True)
class OffsetTerm:
    """`coefficients @ feature`, or `coefficients * feature[indices]`, for the flattened feature.

    The feature is `rv`, or its log if it is a LogNormal, times `multiplier` if there is one.
    `values` are shaped (point, element).
    """

    rv: Variable
    multiplier: Variable | None
    coefficients: Array
    indices: Array | None
    values: Array


@dataclass(frozen=True)
class Likelihood:
    """The approximation. Its arrays are flat, and in the coordinates of `basis` if there is one.

    Attributes:
        basis: The eigenvectors of the Hessian as columns, if the elements are coupled.
        is_separable: False if the elements are coupled and no basis could be used.
        pooling: The prior's share of the conditional precision, shaped (point, element).
        dependence: How much the conditional mean and log sd of `rv` vary with the other
            variables, as the Fisher information that `rv` has on them, in posterior precisions.
    """

    precision: Array
    estimate: Array
    offset_terms: Sequence[OffsetTerm]
    basis: Array | None
    is_separable: bool
    pooling: Array
    dependence: float


class LikelihoodFitter:
    """Fits a `Likelihood` by finite differences of the gradient at posterior `points`."""

    def __init__(self, model: pm.Model, effect: Effect, points: Sequence[Values]) -> None:
        self.model, self.effect, self.points = model, effect, points
        rv, self._rng = effect.rv, np.random.default_rng(0)
        value = model.rvs_to_values[rv]
        self._name, self._shape = value.name, points[0][value.name].shape
        terms = [x.sum() for name, x in derive_terms(model).items() if name != rv.name]
        # A copy, since differentiation rewrites the graph in place.
        log_density = clone_replace(pt.add(0.0, *lower_graph([], terms)[1]))
        self._gradient = build_function(model.value_vars, append_gradient(log_density, [value])[1:])
        multiplier = 1.0 if effect.multiplier is None else effect.multiplier
        outputs = [unconstrain(model, rv, rv), *get_parameters(rv)[-2:], multiplier]
        x, location, scale, self._multipliers = evaluate_broadcast(model, outputs, points)
        self._effects, self._locations = self._multipliers * x, self._multipliers * location
        self._variances = (self._multipliers * scale) ** 2
        self._steps = RELATIVE_STEP * self._effects.std(axis=0) + MIN_STEP
        self._slopes = np.array([self._compute_slope(i, {}) for i in range(len(points))])

    @np.errstate(divide="ignore", invalid="ignore")
    def fit(self, excluded_names: Collection[str]) -> Likelihood:
        """The variables in `excluded_names` do not enter the offset."""
        size, count = len(self._steps), min(DENSE_POINT_COUNT, len(self.points))
        curvatures = np.array([self._probe_diagonal(i) for i in range(len(self.points))])
        precision, local_precision = _average_finite(curvatures), curvatures[:count].mean(axis=0)
        coupling = self._measure_coupling(precision)
        is_coupled = coupling > max(MIN_TOTAL_COUPLING, MIN_ELEMENT_COUPLING * size)
        basis = None
        if self._can_rotate() and (
            is_coupled or (coupling > MIN_TOTAL_COUPLING and size <= SMALL_SIZE)
        ):
            precision, basis = np.linalg.eigh(self._compute_hessian(count))
            local_precision = precision
        variance = np.median(self._variances, axis=0)
        precision = _round_significant(np.where(precision * variance > 1e-6, precision, 0))
        effects, locations, slopes = (
            x if basis is None else x @ basis
            for x in (self._effects, self._locations, self._slopes)
        )
        inverse = np.where((precision > 0) & (local_precision > 0), 1 / local_precision, 0)
        pooling = 1 / (1 + precision * self._variances)
        typical_pooling = np.median(pooling, axis=0)
        conditional_variance = variance * typical_pooling
        weights = (1 - typical_pooling) ** 2 / conditional_variance
        terms = [
            term
            for rv, multiplier in self._list_features(excluded_names)
            if (term := self._fit_offset_term(rv, multiplier, inverse, basis, count))
            and weights @ term.values.var(axis=0) > MIN_OFFSET_VARIANCE
        ]
        offsets = sum(term.values for term in terms)
        estimates = np.where(precision > 0, effects + offsets + slopes / precision, 0)
        resolution = ESTIMATE_RESOLUTION * np.sqrt(conditional_variance.min())
        estimate = _average_finite(estimates).round(int(np.ceil(-np.log10(resolution))))
        means = pooling * locations + (1 - pooling) * (estimate - offsets)
        variances = pooling * self._variances / self._multipliers**2
        shifts = (means / self._multipliers).var(axis=0) / variances.mean(axis=0)
        dependence = np.nansum(shifts + np.log(variances).var(axis=0) / 2)
        if basis is not None:
            dependence += coupling
        is_separable = basis is not None or not is_coupled
        return Likelihood(precision, estimate, terms, basis, is_separable, pooling, dependence)

    def _can_rotate(self) -> bool:
        """A rotation preserves the prior only of a vector of normals with one variance."""
        return (
            get_family(self.effect.rv) == "normal"
            and len(self._shape) == 1
            and self._shape[0] <= MAX_DENSE_COLUMNS
            and all((x == x[:, :1]).all() for x in (self._variances, self._multipliers))
        )

    def _compute_slope(self, index: int, shifts: Values) -> Array:
        """The gradient (element,) in the effect, at a point whose values are shifted."""
        point = self.points[index]
        shifted = {name: point[name] + x.reshape(point[name].shape) for name, x in shifts.items()}
        return self._gradient({**point, **shifted})[0].ravel() / self._multipliers[index]

    def _multiply_hessian(self, index: int, step: Array) -> Array:
        """The negative Hessian at one point, times a small `step` of the effect."""
        shifts = {self._name: step / self._multipliers[index]}
        return self._slopes[index] - self._compute_slope(index, shifts)

    def _probe_diagonal(self, index: int) -> Array:
        """Hutchinson's estimate of the negative Hessian's diagonal, exact if that is all of it."""
        step = self._steps * self._rng.choice([-1, 1], len(self._steps))
        return self._multiply_hessian(index, step) / step

    def _measure_coupling(self, precision: Array) -> float:
        """The sum of squared partial correlations, from one random half's effect on the other."""
        prior_precision = 1 / np.median(self._variances, axis=0)
        sds, sums = (np.maximum(precision, 0) + prior_precision) ** -0.5, []
        for index in range(0, len(self.points), 4):
            is_moved, signs = self._rng.integers(2, size=(2, len(sds)))
            step = RELATIVE_STEP * sds * is_moved * (2 * signs - 1)
            response = self._multiply_hessian(index, step) * sds / RELATIVE_STEP
            sums.append(4 * np.sum(response[is_moved == 0] ** 2))
        return float(_average_finite(np.array(sums)))

    def _compute_hessian(self, count: int) -> Array:
        steps = np.diag(self._steps)
        products = [[self._multiply_hessian(i, step) for step in steps] for i in range(count)]
        hessian = _average_finite(np.array(products)) / self._steps[:, None]
        return (hessian + hessian.T) / 2

    def _list_features(self, excluded: Collection[str]) -> list[tuple[Variable, Variable | None]]:
        """The variables that may enter the offset, each with its own multiplier."""
        model, effect = self.model, self.effect
        multipliers = {x.rv: x.multiplier for x in find_effects(model)}
        scales = [] if effect.multiplier is None else find_parents(model, [effect.multiplier])
        return [
            (rv, multipliers.get(rv))
            for rv in model.free_RVs
            if (model.rvs_to_transforms[rv] is None or (rv in multipliers and rv.ndim))
            and isinstance(rv, pt.TensorVariable)
            and rv.name not in excluded
            and rv not in scales
            and effect.rv not in ancestors([x for x in (rv, multipliers.get(rv)) if x is not None])
        ]

    def _fit_offset_term(
        self,
        rv: Variable,
        multiplier: Variable | None,
        inverse: Array,
        basis: Array | None,
        count: int,
    ) -> OffsetTerm | None:
        """`inverse` (element,) is the reciprocal of the precision at the first `count` points."""
        name = self.model.rvs_to_values[rv].name
        outputs = [unconstrain(self.model, rv, rv), 1.0 if multiplier is None else multiplier]
        values, factors = evaluate_broadcast(self.model, outputs, self.points)
        features = values * factors
        size, steps = features.shape[1], RELATIVE_STEP * features.std(axis=0) + MIN_STEP

        def compute_response(mask: Array, count: int = count) -> Array:
            """The mean decrease of the gradient when the features in `mask` take one step."""
            shifts = [{name: mask * steps / factors[i]} for i in range(count)]
            slopes = [self._compute_slope(i, shift) for i, shift in enumerate(shifts)]
            return np.mean(self._slopes[:count] - slopes, axis=0)

        if not size or not (response := compute_response(np.ones(size))).any():
            return None
        if basis is None and size > 1:
            indices = find_sole_inputs(lambda mask: compute_response(mask, 1) != 0, size)
            if indices is not None:
                slopes = (indices != NO_INPUT) * response / steps[indices]
                coefficients, indices = _round_coefficients(inverse * slopes), indices.clip(0)
                offsets = coefficients * features[:, indices]
                return OffsetTerm(rv, multiplier, coefficients, indices, offsets)
        if size > MAX_DENSE_COLUMNS or size * len(inverse) > MAX_DENSE_SIZE:
            return None
        slopes = np.array([compute_response(mask) for mask in np.eye(size)]) / steps[:, None]
        coefficients = _round_coefficients(inverse * (slopes if basis is None else slopes @ basis))
        return OffsetTerm(rv, multiplier, coefficients.T, None, features @ coefficients)


def _average_finite(rows: Array) -> Array:
    """The mean of the finite values along the first axis, or 0 if there are none."""
    is_finite = np.isfinite(rows)
    return np.where(is_finite, rows, 0).sum(axis=0) / np.maximum(is_finite.sum(axis=0), 1)


def _round_coefficients(x: Array) -> Array:
    return _round_significant(np.where(np.isfinite(x), x, 0))


def _round_significant(x: Array) -> Array:
    rounded = [float(f"{value:.{SIGNIFICANT_DIGITS}g}") for value in x.ravel().tolist()]
    return np.reshape(rounded, x.shape)
