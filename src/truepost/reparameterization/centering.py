"""Center, non-center or partially center an effect, element by element.

The partial form standardizes the effect by its approximate conditional posterior, as in Kleppe
(2019), "Dynamically rescaled Hamiltonian Monte Carlo for Bayesian hierarchical models". It is the
non-centered form where the scale is small and the centered form where it is large, so it suits
both ends of a funnel. Every form is an affine map, which is exact for any coefficients.
"""

from collections.abc import Collection, Sequence

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable
from pytensor.tensor.elemwise import DimShuffle

from truepost.core.types import Array, Values
from truepost.reparameterization.candidates import (
    LOCATION_SCALE_FAMILIES,
    Effect,
    get_family,
    get_op,
    get_parameters,
)
from truepost.reparameterization.changes import Form
from truepost.reparameterization.curvature import Likelihood, LikelihoodFitter, OffsetTerm
from truepost.reparameterization.editing import Declaration, Rewrite
from truepost.reparameterization.points import unconstrain
from truepost.reparameterization.source import Source

# A hyperparameter's autocorrelation time grows about in proportion to 1 + dependence.
MIN_DEPENDENCE = 1.0
# The simpler forms serve if the prior's share of the precision is always this near 1, or 0.
MAX_POOLING_ERROR = 0.05
# The cost of a partial form, in observations: for the effect, for each element, and for each
# entry of a matrix.
FIXED_WORK, ELEMENT_WORK, MATRIX_WORK = 50, 1.5, 0.02


def choose_centering(
    model: pm.Model, effect: Effect, points: Sequence[Values], excluded_names: Collection[str]
) -> Rewrite | None:
    """The rewrite that suits `effect` at posterior `points`, or None if it is well as written."""
    likelihood = LikelihoodFitter(model, effect, points).fit(excluded_names)
    builder = _Builder(model, effect, points[0][model.rvs_to_values[effect.rv].name].shape)
    if not likelihood.is_separable:
        return builder.build_non_centered("Its scale is random.") if effect.is_centered else None
    if not likelihood.dependence > MIN_DEPENDENCE:
        return None
    pooling = likelihood.pooling
    if pooling.min() > 1 - MAX_POOLING_ERROR:
        if effect.multiplier is not None and not effect.is_centered:
            return None
        return builder.build_non_centered("The data say little about it, next to its prior.")
    # A negative multiplier would reflect the distribution.
    is_symmetric = get_family(effect.rv) != "gumbel"
    is_informed = pooling.max() < MAX_POOLING_ERROR and likelihood.basis is None
    if is_informed and is_symmetric and (effect.multiplier is not None or likelihood.offset_terms):
        return builder.build_centered(likelihood)
    return builder.build_partial(likelihood)


class _Builder:
    """Builds one form of an effect, and its lines."""

    def __init__(self, model: pm.Model, effect: Effect, shape: tuple[int, ...]) -> None:
        self.rv, self.multiplier, self.shape = effect.rv, effect.multiplier, shape
        self.source = Source(model, effect.rv)
        self.family = LOCATION_SCALE_FAMILIES[get_family(self.rv)]
        self.value = unconstrain(model, self.rv, self.rv)
        parameters = self.source.import_location_scale(get_parameters(self.rv))
        *self.shape_parameters, self.location, self.scale = parameters

    def build_non_centered(self, reason: str) -> Rewrite:
        raw = self._declare_variable("raw", 0, self.source.standardize_scale(self.scale))
        value = _add_terms(self.location, _multiply_factors(self.scale, raw))
        inverse = (self.value - self.location) / self.scale
        return self._create_rewrite(raw, value, inverse, "non-centered", reason, 0)

    def build_centered(self, likelihood: Likelihood) -> Rewrite:
        multiplier, offset = self._import_multiplier(), self._build_offset(likelihood)
        location = _add_terms(offset, _multiply_factors(multiplier, self.location))
        scale = self.scale if multiplier is None else _multiply_factors(abs(multiplier), self.scale)
        centered = self._declare_variable("centered", 0 if location is None else location, scale)
        value = _subtract_term(centered, offset)
        value = value if multiplier is None else value / multiplier
        inverse = _add_terms(offset, _multiply_factors(multiplier, self.value))
        reason = "The data determine every element much more precisely than its prior does."
        return self._create_rewrite(
            centered, value, inverse, "centered", reason, _count_work(likelihood)
        )

    def build_partial(self, likelihood: Likelihood) -> Rewrite:
        source, multiplier = self.source, self._import_multiplier()
        precision = self._add_elements("precision", likelihood.precision)
        estimate = self._add_elements("estimate", likelihood.estimate)
        prior_mean = _multiply_factors(multiplier, self.location)
        sd: Variable = _multiply_factors(multiplier, self.scale)
        basis = None if likelihood.basis is None else source.add_array("basis", likelihood.basis)
        if basis is not None and prior_mean is not None:
            full = pt.full(self.shape, prior_mean)
            source.describe_call(full, f"pt.full({self.shape}, {{}})", prior_mean)
            prior_mean = self._multiply_matrix(full, basis)
        residual = _subtract_term(
            _subtract_term(estimate, self._build_offset(likelihood)), prior_mean
        )
        width = source.assign("width", 1 / pt.sqrt(1 + precision * sd**2))
        shift = source.assign("shift", precision * sd * width * residual)
        raw = self._declare_variable("raw", -shift, source.standardize_scale(self.scale) / width)
        standard, inverse = width * (shift + raw), (self.value - self.location) / self.scale
        if basis is not None:
            standard, inverse = self._multiply_matrix(basis, standard), pt.dot(inverse, basis)
        value = _add_terms(self.location, _multiply_factors(self.scale, standard))
        low, high = np.percentile(1 - np.median(likelihood.pooling, axis=0), [0, 100])
        reason = (
            f"The data supply {low:.0%} to {high:.0%} of the precision of its "
            f"{'elements' if basis is None else 'principal components'}."
        )
        if names := [term.rv.name for term in likelihood.offset_terms]:
            reason += f" They constrain its sum with {', '.join(names)}."
        work = FIXED_WORK + ELEMENT_WORK * likelihood.precision.size + _count_work(likelihood)
        return self._create_rewrite(
            raw, value, inverse / width - shift, "partially centered", reason, work
        )

    def _import_multiplier(self) -> Variable | None:
        if self.multiplier is None:
            return None
        description = f"the scale that multiplies {self.source.prefix}"
        return self.source.import_parameter("multiplier", self.multiplier, description)

    def _declare_variable(
        self, role: str, location: Variable | int, scale: Variable | int
    ) -> Variable:
        parameters = [*self.shape_parameters, location, scale]
        return self.source.declare_variable(role, self.family, parameters, self.rv)

    def _add_elements(self, role: str, array: Array) -> Variable:
        """A constant with the effect's shape, or a scalar if the flat `array` has one value."""
        is_uniform = (array == array[0]).all()
        return self.source.add_array(role, array[0] if is_uniform else array.reshape(self.shape))

    def _multiply_matrix(self, first: Variable, second: Variable) -> Variable:
        return self.source.describe_call(pt.dot(first, second), "pt.dot({}, {})", first, second)

    def _build_offset(self, likelihood: Likelihood) -> Variable | None:
        offset = None
        for term in likelihood.offset_terms:
            offset = _add_terms(offset, self._build_offset_term(term))
        return offset

    def _build_offset_term(self, term: OffsetTerm) -> Variable:
        source, feature, coefficients = self.source, term.rv, term.coefficients
        role = source.format_expression(feature)
        feature = unconstrain(source.model, feature, feature)
        if term.multiplier is not None:
            description = f"the scale that multiplies {role}"
            feature = (
                source.import_parameter(f"{role}_scale", term.multiplier, description) * feature
            )
        if feature.ndim > 1:
            feature = source.describe_call(feature.ravel(), "{}.ravel()", feature)
        if term.indices is None and feature.ndim:
            product = self._multiply_matrix(
                source.add_array(f"{role}_matrix", coefficients), feature
            )
            if len(self.shape) == 1:
                return product
            return source.describe_call(
                product.reshape(self.shape), f"{{}}.reshape({self.shape})", product
            )
        if term.indices is not None:
            indices = source.add_array(f"{role}_index", term.indices.reshape(self.shape))
            feature = source.describe_call(feature[indices], "{}[{}]", feature, indices)
        if (coefficients == 1).all():
            return feature
        return self._add_elements(f"{role}_slope", coefficients.ravel()) * feature

    def _create_rewrite(
        self,
        new: Variable,
        value: Variable,
        inverse: Variable,
        form: Form,
        reason: str,
        work: float,
    ) -> Rewrite:
        expression = pt.exp(value) if get_family(self.rv) == "lognormal" else value
        self.source.add_deterministic(expression)
        declarations = [Declaration(new, inverse, self.source.dims)]
        change = self.source.create_change(form, reason)
        return Rewrite(self.rv, expression, declarations, change, work)


def _count_work(likelihood: Likelihood) -> float:
    matrices = [term.coefficients for term in likelihood.offset_terms]
    matrices += [] if likelihood.basis is None else [likelihood.basis]
    return MATRIX_WORK * sum(matrix.size for matrix in matrices)


def _is_constant(x: Variable | None, value: float) -> bool:
    while x is not None and isinstance(get_op(x), DimShuffle):
        x = x.owner.inputs[0]
    return isinstance(x, Constant) and bool((x.data == value).all())


# These omit the neutral operands, which would clutter the lines. None is an absent term or factor.
def _add_terms(first: Variable | None, second: Variable | None) -> Variable | None:
    terms = [x for x in (first, second) if x is not None and not _is_constant(x, 0)]
    return pt.add(*terms) if len(terms) > 1 else next(iter(terms), None)


def _subtract_term(first: Variable, second: Variable | None) -> Variable:
    return first if second is None else first - second


def _multiply_factors(first: Variable | None, second: Variable) -> Variable | None:
    if _is_constant(second, 0):
        return None
    if first is None or _is_constant(first, 1):
        return second
    return first if _is_constant(second, 1) else first * second
