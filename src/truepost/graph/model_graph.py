"""A PyMC model as latent arrays, and the terms of its log density as functions of them."""

import copy
import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
from pymc.distributions.custom import CustomDistRV
from pymc.distributions.distribution import SymbolicRandomVariable, support_point
from pymc.distributions.transforms import _default_transform
from pymc.logprob.basic import conditional_logp
from pymc.model.core import BaseModel
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.random.op import RandomVariable

from truepost.core.types import Array
from truepost.errors import InputError, NoExactPosterior
from truepost.graph.interpreter import BatchedGraph
from truepost.graph.recursions import Substitution
from truepost.graph.structured_densities import build_structured_density
from truepost.graph.transforms import SupportPreservingTransform

# Each element has its own Python objects in the symbolic derivation.
MAX_ELEMENTS = 200_000
SUPPORTS = {
    "NoneType": (-np.inf, np.inf),
    "LogTransform": (0.0, np.inf),
    "LogExpM1": (0.0, np.inf),
    "LogOddsTransform": (0.0, 1.0),
    "CircularTransform": (-np.pi, np.pi),
    "SimplexTransform": (0.0, 1.0),
}
FLAT_PRIOR_OPS = ("FlatRV", "HalfFlatRV", "ICARRV", "CARRV")
POINT_MASS_OPS = ("CensoredRV", "DimCensoredRV", "_HurdleRV", "DiracDeltaRV")
# The log densities in these modules use their parameters as they are, with no rewriting.
SELF_CONTAINED_MODULES = (
    "pytensor.tensor.random",
    "pymc.distributions.continuous",
    "pymc.distributions.discrete",
    "pymc.distributions.multivariate",
)


@dataclass(eq=False)
class LatentVariable:
    """An array whose elements lie between constant bounds, and may also sum to one.

    It is a free variable itself, or the unconstrained value of one with any other support.
    """

    name: str
    leaf: Variable
    initial_value: Array
    low: Array | float = -np.inf
    high: Array | float = np.inf
    is_discrete: bool = False
    is_simplex: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.initial_value.shape

    @property
    def size(self) -> int:
        return self.initial_value.size


class ModelGraph:
    """The terms of `model.logp()` on the constrained scale, by random variable or Potential."""

    def __init__(self, model: pm.Model) -> None:
        if not isinstance(model, BaseModel):
            raise InputError(f"model must be a PyMC model, got {type(model).__name__}.")
        if not model.free_RVs:
            raise InputError("The model has no free variables, so it has no posterior.")
        self.model = model
        self.free: list[Variable] = list(model.free_RVs)
        for rv in self.free:
            if _has_point_mass(rv, model):
                raise NoExactPosterior(
                    f"{rv.name} is unobserved and continuous, but its distribution has a point "
                    "mass. PyMC's log density omits that mass, and so does every sampler."
                )
        self.values = {rv: rv.type(name=rv.name) for rv in self.free}
        self.values |= {rv: model.rvs_to_values[rv] for rv in model.observed_RVs}
        self.placeholders: dict[Variable, Variable] = {}
        self.terms = self._build_log_densities() | {term: term for term in model.potentials}
        definition = {x: rv for rv in self.free for x in (rv, self.values[rv])}
        blockers = [*definition, *model.observed_RVs]
        self.parents: dict[Variable, set[Variable]] = {}
        for owner, term in self.terms.items():
            roots = [term, *(owner.owner.inputs if owner in self.values else [])]
            parents = {
                definition[x] for x in ancestors(roots, blockers=blockers) if x in definition
            }
            self.parents[owner] = parents - {owner}

    def _build_log_densities(self) -> dict[Variable, Variable]:
        try:
            if all(_is_self_contained(rv.owner.op) for rv in self.values):
                # The same graphs as below, without the rewrites that take most of the time.
                return {rv: pm.logp(rv, x, warn_rvs=False) for rv, x in self.values.items()}
            unique = {rv: x if rv in self.free else x.type() for rv, x in self.values.items()}
            terms = conditional_logp(unique, warn_rvs=False)
        except (NotImplementedError, RuntimeError) as error:
            raise NoExactPosterior(f"PyMC has no log density for this model: {error}") from error
        self.placeholders = {unique[rv]: x for rv, x in self.values.items() if rv not in self.free}
        return {rv: terms[x] for rv, x in unique.items()}

    def select_prior(self, variables: Collection[Variable]) -> ModelGraph:
        """The joint prior of some free variables and their ancestors."""
        selected, pending = set(), list(variables)
        while pending:
            if (rv := pending.pop()) not in selected:
                selected.add(rv)
                pending.extend(self.parents[rv])
        prior = copy.copy(self)
        prior.free = [rv for rv in self.free if rv in selected]
        prior.terms = {rv: self.terms[rv] for rv in prior.free}
        prior.parents = {rv: self.parents[rv] for rv in prior.free}
        return prior

    def get_children(self, rv: Variable) -> list[Variable]:
        return [owner for owner, parents in self.parents.items() if rv in parents]

    def get_transforms(self, rv: Variable) -> tuple[Any, Any]:
        """A free variable's transform, and the one that PyMC gives its distribution."""
        with warnings.catch_warnings(action="ignore"):
            default = _default_transform(rv.owner.op, rv)
        selected = self.model.rvs_to_transforms.get(rv)
        # A CustomDist has no default, so its transform alone may define its support.
        keeps_support = selected is None or (
            isinstance(selected, SupportPreservingTransform) and not is_custom(rv)
        )
        return (default if keeps_support else selected), default

    def has_full_support(self, rv: Variable) -> bool:
        """Whether the variable's transform covers the full support of its distribution."""
        return self.is_same_transform(*self.get_transforms(rv))

    @staticmethod
    def is_same_transform(a: Any, b: Any) -> bool:
        """Whether two transforms of one variable have the same type and the same bounds."""
        if type(a) is not type(b):
            return False
        code = [getattr(getattr(x, "args_fn", None), "__code__", None) for x in (a, b)]
        return code[0] is code[1]

    def has_flat_prior(self) -> bool:
        ops = {type(x.owner.op).__name__ for x in ancestors(self.free) if x.owner}
        return not ops.isdisjoint(FLAT_PRIOR_OPS)

    def has_proper_prior(self, rv: Variable) -> bool:
        """Whether `rv` and all its ancestors have built-in, normalized distributions."""
        prior = self.select_prior([rv])
        return not prior.has_flat_prior() and not any(map(is_custom, prior.free))

    def has_unnormalized_term(self) -> bool:
        """Whether the model has a flat prior, a Potential or a user-defined log density."""
        return bool(
            self.has_flat_prior()
            or self.model.potentials
            or any(map(is_custom, self.model.basic_RVs))
        )

    def may_be_improper(self) -> bool:
        """False if the priors are proper and the data discrete, which bounds the likelihood."""
        return self.has_unnormalized_term() or any(
            np.dtype(x.dtype).kind == "f" for x in self.model.observed_RVs
        )


class ParameterizedGraph:
    """A `ModelGraph` loaded into a `BatchedGraph` whose leaves are the latent variables.

    Args:
        untransformed: Variables that stay on the constrained scale, whatever their support.
        transformed: Simplexes to parameterize by their unconstrained values.
        substitutions: Changes of variables to apply, in order.

    Attributes:
        definitions: What each random variable and value variable equals, in terms of the leaves.
        jacobian_expressions: The transforms' log Jacobians, as PyMC builds them.
    """

    def __init__(
        self,
        model_graph: ModelGraph,
        untransformed: Collection[Variable],
        transformed: Collection[Variable],
        substitutions: Sequence[Substitution] = (),
    ) -> None:
        self.model_graph, self.graph = model_graph, BatchedGraph()
        self.latents: dict[Variable, LatentVariable] = {}
        self.jacobians: list[Variable] = []
        self.jacobian_expressions: list[Variable] = []
        self.definitions = model_graph.values | model_graph.placeholders
        self.substitutions = substitutions
        new_leaves: dict[Variable, tuple[Variable, Array]] = {}
        outputs: dict[Variable, Variable] = {}
        for substitution in substitutions:
            self.definitions |= substitution.definitions
            new_leaves |= substitution.leaves
            outputs |= substitution.outputs
        # The outputs are not definitions, so the verification runs each recursion as written.
        for variable, definition in (self.definitions | outputs).items():
            self.graph.add_alias(variable, definition)
        for rv in model_graph.free:
            initial_value = self._compute_initial_value(rv)
            if sum(u.size for u in self.latents.values()) + initial_value.size > MAX_ELEMENTS:
                raise NoExactPosterior(
                    f"With {rv.name}, there are over {MAX_ELEMENTS:,} latent scalars."
                )
            latent = self._build_bounded_latent(rv, initial_value, rv in untransformed)
            if rv in new_leaves:
                latent = LatentVariable(rv.name, *new_leaves[rv])
            if latent is None or rv in transformed:
                latent = self._build_transformed_latent(rv, initial_value)
            else:
                self.graph.add_leaf(latent.leaf, latent.initial_value)
            self.latents[rv] = latent
        self.jacobian_expressions += [x.log_jacobian for x in substitutions]
        self.jacobians += [self.graph.add_expression(x.log_jacobian) for x in substitutions]
        self.terms = {owner: self._add_term(owner) for owner in model_graph.terms}
        for owner, term in self.terms.items():
            if term in self.graph.stochastic:
                raise NoExactPosterior(
                    f"The density of {owner.name} is stochastic, as it is with pm.Minibatch."
                )

    def get_parameters(self, rv: Variable) -> list[Variable]:
        node = self.get_tensor_rv(rv).owner
        return [self.graph.add_expression(x) for x in node.op.dist_params(node)]

    def has_restricted_support(self, rv: Variable) -> bool:
        """Whether the variable's transform may exclude part of its distribution's support."""
        if type(rv.owner.op).__name__ == "_LKJCholeskyCovRV":
            # PyMC restricts `sd_dist` to positive values, and does not normalize it over them.
            sd = rv.owner.inputs[-1]
            support = self._get_support(sd, _default_transform(sd.owner.op, sd))
            if support is None or np.any(support[0] < 0):
                return True
        if self.model_graph.has_full_support(rv) or not hasattr(rv.type, "dims"):
            return not self.model_graph.has_full_support(rv)
        # `pymc.dims` registers no default transforms, so look at the same draw without dims.
        tensor_rv = self.get_tensor_rv(_strip_transpose(rv))
        while isinstance(tensor_rv.owner.op, DimShuffle):
            tensor_rv = tensor_rv.owner.inputs[0]
        name = type(self.model_graph.get_transforms(rv)[0]).__name__
        default = _default_transform(tensor_rv.owner.op, tensor_rv)
        return name == "IntervalTransform" or name != type(default).__name__

    def get_tensor_rv(self, rv: Variable) -> Variable:
        """The random variable, as an ordinary one if it comes from `pymc.dims`."""
        return self.graph.lower_dims(rv.owner, [rv])[0] if hasattr(rv.type, "dims") else rv

    def is_flat(self, rv: Variable) -> bool:
        """Whether the variable's own distribution is improper or not normalized."""
        return type(self.get_tensor_rv(rv).owner.op).__name__ in FLAT_PRIOR_OPS

    def _add_term(self, owner: Variable) -> Variable:
        is_random = owner in self.model_graph.values
        term = build_structured_density(self.graph, owner) if is_random else None
        return self.graph.add_expression(self.model_graph.terms[owner]) if term is None else term

    def _compute_support_point(self, rv: Variable) -> Array:
        if (source := _strip_transpose(rv)) is not rv:
            order = [source.dims.index(dim) for dim in rv.dims]
            return self._compute_support_point(source).transpose(order)
        # A clone, since `rv` is an alias of a value that is not in the graph yet.
        tensor_rv = self.get_tensor_rv(rv)
        clone = tensor_rv.owner.clone().outputs[tensor_rv.index]
        try:
            return self.graph.get_base_value(support_point(clone))
        except NotImplementedError, NoExactPosterior:
            # The support point of a random Scan keeps its generator, and cannot be interpreted.
            return self.graph.get_base_value(clone)

    def _compute_initial_value(self, rv: Variable) -> Array:
        initial_value = self._compute_support_point(rv)
        selected = self.model_graph.model.rvs_to_initial_values.get(rv)
        if isinstance(selected, np.ndarray | float | int | list):
            initial_value = np.broadcast_to(selected, initial_value.shape).astype(
                initial_value.dtype
            )
        return np.array(np.nan_to_num(initial_value, posinf=0, neginf=0))

    def _build_bounded_latent(
        self, rv: Variable, initial_value: Array, is_untransformed: bool
    ) -> LatentVariable | None:
        """The variable on its constrained scale, if its support has constant bounds."""
        is_discrete = np.dtype(rv.dtype).kind != "f"
        latent = LatentVariable(
            rv.name, self.model_graph.values[rv], initial_value, is_discrete=is_discrete
        )
        for transform in self.model_graph.get_transforms(rv):
            if (support := self._get_support(rv, transform)) is None:
                return latent if is_untransformed else None
            latent.low = np.maximum(latent.low, support[0])
            latent.high = np.minimum(latent.high, support[1])
            latent.is_simplex |= type(transform).__name__ == "SimplexTransform"
        return latent

    def _get_support(self, rv: Variable, transform: Any) -> Sequence[Array | float] | None:
        if hasattr(transform, "core_dim") and transform.core_dim != rv.dims[-1]:
            return None
        if type(transform).__name__ not in ("Interval", "IntervalTransform"):
            return SUPPORTS.get(type(transform).__name__)
        if hasattr(transform, "args_fn"):
            bounds = transform.args_fn(*rv.owner.inputs)
        else:
            bounds = [
                x.expand_dims([dim for dim in rv.dims if dim not in x.dims]).transpose(*rv.dims)
                for x in (transform.lower, transform.upper)
            ]
        support: list[Array | float] = []
        for bound, default in zip(bounds, SUPPORTS["NoneType"], strict=True):
            if isinstance(bound, Variable) and self.graph.leaves[self.graph.add_expression(bound)]:
                return None
            value = self.graph.get_base_value(bound) if isinstance(bound, Variable) else bound
            support.append(default if value is None else np.asarray(value, float))
        return support

    def _build_transformed_latent(self, rv: Variable, initial_value: Array) -> LatentVariable:
        transform, inputs = self.model_graph.get_transforms(rv)[0], rv.owner.inputs
        constrained = rv.type()
        self.graph.add_leaf(constrained, initial_value)
        forward = transform.forward(constrained, *inputs)
        leaf = forward.type(name=rv.name)
        latent = LatentVariable(
            rv.name, leaf, np.nan_to_num(self.graph.get_base_value(forward), posinf=0, neginf=0)
        )
        self.graph.add_leaf(leaf, latent.initial_value)
        value = self.model_graph.values[rv]
        self.definitions[value] = transform.backward(leaf, *inputs)
        self.graph.add_alias(value, self.definitions[value])
        self.jacobian_expressions.append(transform.log_jac_det(leaf, *inputs))
        self.jacobians.append(self.graph.add_expression(self.jacobian_expressions[-1]))
        return latent


def is_custom(rv: Variable) -> bool:
    """Whether a variable's density is user-defined, and so need not be normalized."""
    return isinstance(rv.owner.op, CustomDistRV)


def _strip_transpose(rv: Variable) -> Variable:
    """The draw behind a `pymc.dims` variable whose dims were declared in another order."""
    return rv.owner.inputs[0] if type(rv.owner.op).__name__ == "Transpose" else rv


def _has_point_mass(rv: Variable, model: pm.Model) -> bool:
    others = set(model.basic_RVs) - {rv}
    parts = (x for x in ancestors([rv], others) if x.owner and x not in others)
    return np.dtype(rv.dtype).kind == "f" and any(
        type(x.owner.op).__name__ in POINT_MASS_OPS for x in parts
    )


def _is_self_contained(op: Any) -> bool:
    return (
        isinstance(op, RandomVariable | SymbolicRandomVariable)
        and type(op).__module__.startswith(SELF_CONTAINED_MODULES)
        and not getattr(op, "inline_logprob", False)
    )
