"""Sum out a model's discrete variables, by variable elimination in reverse order of declaration."""

from collections.abc import Callable

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.logprob.abstract import MeasurableOp
from pymc.logprob.basic import conditional_logp
from pymc.logprob.transforms import LogTransform
from pymc.logprob.utils import replace_rvs_by_values
from pymc.pytensorf import rewrite_pregrad
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Variable
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import ancestors
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.sharedvar import TensorSharedVariable

from truepost.core.types import Values
from truepost.errors import InputError
from truepost.graph import evaluate
from truepost.graph.lowering import find_shared_generators, lower_graph
from truepost.reparameterization.candidates import (
    find_parents,
    find_support_bounds,
    get_op,
    is_discrete,
)
from truepost.reparameterization.changes import Change
from truepost.reparameterization.conditionals import Joint
from truepost.reparameterization.dequantization import (
    InverseCdfTransform,
    create_dequantized,
    quantize,
)
from truepost.reparameterization.editing import (
    Declaration,
    Rewrite,
    apply_rewrite,
    choose_name,
    infer_shape,
    rebuild_model,
    substitute_variables,
)
from truepost.reparameterization.enumeration import Enumeration, Enumerator, NotSummableError
from truepost.reparameterization.marginal_source import describe_marginalization
from truepost.reparameterization.points import (
    build_model_function,
    can_be_negative,
    generate_initial_points,
)
from truepost.reparameterization.source import format_identifier
from truepost.reparameterization.sparsity import NO_INPUT

# Each has its own random states, so that one state does not mask the dependence on another.
PROBE_POINT_COUNT = 3
# A bisection with this many steps finds any integer within 2 ** (BISECTION_STEPS - 1) of 0.
BISECTION_STEPS = 40


def marginalize(model: pm.Model) -> tuple[pm.Model, list[Change]]:
    """A model with no discrete free variable, in which each of them is a Deterministic.

    Raises:
        NotSummableError: Naming the variable and the cause.
    """
    changes = []
    for name in [rv.name for rv in reversed(model.free_RVs) if is_discrete(rv)]:
        if find_support_bounds(model, model[name]) is None:
            rewrite = _rewrite_unbounded(model, model[name])
            model = apply_rewrite(model, rewrite)
            changes.append(rewrite.change)
    eliminator = _Eliminator(model)
    for name in [rv.name for rv in reversed(model.free_RVs) if is_discrete(rv)]:
        try:
            changes.append(eliminator.eliminate(name))
        except NotSummableError as error:
            raise NotSummableError(f"{name} cannot be summed out: {error}.") from None
    return eliminator.model, changes


class _Eliminator:
    """The remaining factors, as functions of an input for each free variable and each pm.Data."""

    def __init__(self, model: pm.Model) -> None:
        self.model = model
        self.inputs = {rv.name: rv.type(name=rv.name) for rv in model.free_RVs}
        values = {rv: self.inputs[rv.name] for rv in model.free_RVs}
        observed = {rv: model.rvs_to_values[rv] for rv in model.observed_RVs}
        # Two variables may be observed at the same data, and PyMC needs distinct values.
        unique = values | {rv: rv.type() for rv in observed}
        terms = conditional_logp(unique, warn_rvs=False)
        data = {unique[rv]: x for rv, x in observed.items()}
        densities = substitute_variables(list(terms.values()), data)
        factors = [densities[terms[x]] for x in unique.values()]
        factors += replace_rvs_by_values(model.potentials, rvs_to_values=values | observed)
        # A parameter check covers a whole array. The model's own terms still apply it.
        factors = lower_graph([], factors, checked=False, drop_shape_only_draws=True)[1]
        names = [x.name for x in (*unique, *model.potentials)]
        self.factors = list(zip(names, factors, strict=True))
        self.supports = {rv.name: _find_support(model, rv) for rv in values if is_discrete(rv)}
        self.points = self._generate_points()

    def eliminate(self, name: str) -> Change:
        value, support = self.inputs[name], self.supports[name]
        related = [(key, x) for key, x in self.factors if value in ancestors([x])]
        self.factors = [pair for pair in self.factors if pair not in related]
        factors, inputs = [x for _, x in related], list(self.inputs.values())
        lengths = set(self.model.dim_lengths.values())

        def enumerate_states() -> Enumeration:
            enumerator = Enumerator(value, support, factors, inputs, self.points, lengths)
            return enumerator.enumerate_states()

        enumeration = enumerate_states()
        marginal = enumeration.conditional_type(enumeration.table).log_mass.ravel()
        if (is_constant := enumeration.owners == NO_INPUT).any():
            terms = pt.concatenate([x.ravel() for x in factors])[is_constant]
            constant = value.type.filter_variable(pt.constant(self.points[0][name]))
            terms = substitute_variables([terms], {value: constant})[terms]
            marginal = pt.concatenate([marginal, terms])
        self.factors.append((f"{name}_marginal", marginal))
        factor_names = [key for key, _ in related]
        change = describe_marginalization(self.model, name, support, factor_names, enumeration)

        table = _assert_bounds(self.model, self.model[name], support, enumeration.table)
        if self.points[0][name].size > 1 and enumeration.conditional_type is not Joint:
            for x in ancestors(factors):
                if _determines_owners(x, enumeration, enumerate_states):
                    table = _assert_unchanged(x, name, table)
        if find_shared_generators([table]):
            raise NotSummableError("a log density that depends on it is random")
        roots = list(ancestors([table]))
        leaves = [x for x in inputs if x in roots]
        for x in leaves:
            if self.model[name] in ancestors([self.model[x.name]]):
                self.model = _detach_prior(self.model, self.model[x.name])
        data = [x for x in roots if isinstance(x, SharedVariable)]
        placeholders = {x: x.type() for x in (*leaves, *data)}
        conditional = enumeration.conditional_type(
            rewrite_pregrad(clone_replace(table, placeholders))
        )
        rv = self.model[name]
        dependencies = [*(self.model[x.name] for x in leaves), *data]
        dequantized = create_dequantized(rv, support.start, dependencies)
        dequantized.name = choose_name(self.model, f"{name}_dequantized")
        transform = InverseCdfTransform(conditional, [*placeholders.values()], dequantized.type)
        dims = self.model.named_vars_to_dims.get(name)
        declaration = Declaration(dequantized, rv - support.start + 0.5, dims, transform)
        rewrite = Rewrite(rv, quantize(dequantized, support.start), [declaration], change)
        self.model = apply_rewrite(self.model, rewrite)
        return change

    def _generate_points(self) -> list[Values]:
        """Values of the inputs, near the initial point but with random states."""
        rng, model = np.random.default_rng(0), self.model
        function = build_model_function(model, model.free_RVs)
        points: list[Values] = []
        for point in generate_initial_points(model, [0.3] * PROBE_POINT_COUNT):
            values = dict(zip(self.inputs, function(point), strict=True))
            for name, support in self.supports.items():
                values[name] = rng.integers(support.start, support.stop, values[name].shape)
            points.append(values)
        return points


def _lower_bounds(model: pm.Model, rv: Variable) -> list[Variable]:
    """The bounds of the support, as expressions of data alone."""
    return lower_graph([], find_support_bounds(model, rv) or [], drop_shape_only_draws=True)[1]


def _find_support(model: pm.Model, rv: Variable) -> range:
    low, high = evaluate(_lower_bounds(model, rv), {})
    return range(int(low.min()), int(high.max()) + 1)


def _assert_bounds(model: pm.Model, rv: Variable, support: range, table: Variable) -> Variable:
    """Make `table` raise an error if `pm.set_data` widens the support beyond its states."""
    low, high = _lower_bounds(model, rv)
    if not any(isinstance(x, SharedVariable) for x in ancestors([low, high])):
        return table
    message = f"The bounds of {rv.name} have changed. Reparameterize the original model again."
    is_inside = pt.all(low >= support.start) & pt.all(high < support.stop)
    return CheckAndRaise(InputError, message)(table, is_inside)


def _determines_owners(
    data: Variable, enumeration: Enumeration, enumerate_states: Callable[[], Enumeration]
) -> bool:
    """Whether `data` is a pm.Data, such as a group index, that assigns the terms to elements."""
    if not (isinstance(data, TensorSharedVariable) and data.ndim):
        return False
    values = data.get_value()
    data.set_value(np.roll(values, 1))
    try:
        rolled = enumerate_states()
    except NotSummableError:
        return True
    finally:
        data.set_value(values)
    if rolled.conditional_type is not enumeration.conditional_type:
        return True
    if rolled.owners.shape != enumeration.owners.shape:
        return True
    # A term that the rolled values make impossible has no owner.
    return bool(((rolled.owners != enumeration.owners) & (rolled.owners != NO_INPUT)).any())


def _assert_unchanged(data: Variable, name: str, table: Variable) -> Variable:
    """Make `table` raise an error if `pm.set_data` changes `data`."""
    message = (
        f"{data.name} has changed, and the sum over {name} was derived from its values. "
        "Reparameterize the original model again."
    )
    is_equal = pt.allclose(data, data.get_value(), rtol=0, atol=0, equal_nan=True)
    return CheckAndRaise(InputError, message)(table, is_equal)


def _detach_prior(model: pm.Model, rv: Variable) -> pm.Model:
    """Give `rv` a flat prior, and its own as a Potential, so that it has no parents."""
    transform = model.rvs_to_transforms[rv]
    if not (transform is None or type(transform) is LogTransform):
        raise NotSummableError(f"the prior of {rv.name}, which has bounds, depends on it")
    flat = (pm.Flat if transform is None else pm.HalfFlat).dist(shape=infer_shape(rv))
    flat.name = rv.name
    prior = pm.logp(rv, flat, warn_rvs=False)
    prior.name = choose_name(model, f"{rv.name}_prior")
    declaration = Declaration(flat, rv, model.named_vars_to_dims.get(rv.name), transform)
    return rebuild_model(model, {rv: flat}, [declaration], [prior])


def _rewrite_unbounded(model: pm.Model, rv: Variable) -> Rewrite:
    """Draw a count that no density depends on, such as an imputed one, by its inverse CDF."""
    inputs = [x for other in model.basic_RVs for x in other.owner.inputs]
    if rv in find_parents(model, [*inputs, *model.potentials]):
        raise NotSummableError(f"{rv.name} cannot be summed out: it has no fixed, finite support.")
    if any(can_be_negative(model, x) for x in _list_real_parameters(model, rv)):
        raise NotSummableError(
            f"{rv.name} cannot be summed out: a parameter of it can be negative, so its density "
            "constrains the other variables."
        )
    noise = pm.Normal.dist(shape=infer_shape(rv))
    noise.name = choose_name(model, f"{rv.name}_noise")
    try:
        quantile = _find_count_quantile(rv, pm.logcdf(pm.Normal.dist(), noise))
    except NotImplementedError:
        raise NotSummableError(f"{rv.name} cannot be summed out: PyMC has no CDF for it.") from None
    reason = "No density depends on it, so it sums to 1, and is drawn after the other variables."
    code = f"# Omit {format_identifier(rv.name)}, and draw it with pm.sample_posterior_predictive."
    declaration = Declaration(noise, pt.zeros_like(noise), model.named_vars_to_dims.get(rv.name))
    return Rewrite(rv, quantile, [declaration], Change(rv.name, "marginalized", reason, code))


def _list_real_parameters(model: pm.Model, rv: Variable) -> list[Variable]:
    """The float parameters of `rv`, and of the distributions that it mixes or truncates."""
    parameters = []
    for x in (x for x in rv.owner.inputs if isinstance(x, pt.TensorVariable)):
        if isinstance(get_op(x), MeasurableOp) and x not in model.basic_RVs:
            parameters += _list_real_parameters(model, x)
        elif not is_discrete(x):
            parameters.append(x)
    return parameters


def _find_count_quantile(rv: Variable, log_probability: Variable) -> Variable:
    """The least integer at which the log CDF of `rv` reaches `log_probability`, by bisection."""
    parameters = [x for x in rv.owner.inputs if isinstance(x, pt.TensorVariable)]

    def refine_bound(
        step: Variable, below: Variable, target: Variable, *inner: Variable
    ) -> Variable:
        distribution = substitute_variables([rv], dict(zip(parameters, inner, strict=True)))[rv]
        is_below = pm.logcdf(distribution, below + step, warn_rvs=False) < target
        return below + step * is_below

    bounds = pytensor.scan(
        refine_bound,
        sequences=[pt.as_tensor(2 ** np.arange(BISECTION_STEPS)[::-1])],
        outputs_info=[pt.full_like(log_probability, -(2 ** (BISECTION_STEPS - 1)), dtype="int64")],
        non_sequences=[log_probability, *parameters],
        return_updates=False,
    )
    return bounds[-1] + 1
