"""The view of a PyMC model that lint rules share: its factors, dependencies and a test point."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import numpy as np
import pymc as pm
from pymc.distributions.distribution import SymbolicRandomVariable, support_point
from pytensor.compile.ops import ViewOp
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors
from pytensor.scalar import Cast, Identity
from pytensor.tensor import TensorType
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.shape import Shape, Shape_i, SpecifyShape

from truepost.diagnosis.evaluation import Point, get_op, is_random_variable

logger = logging.getLogger(__name__)

# The test point is this far from the support point on the unconstrained space: far enough to
# break accidental ties, near enough that link functions do not saturate.
JITTER_SD = 0.3
# Relative error that rounding may leave between two evaluations of an invariant quantity.
INVARIANCE_TOLERANCE = 1e-10
# Values and names listed in a message.
MAX_LISTED_ITEMS = 5


@contextmanager
def skip_unsupported() -> Iterator[None]:
    """Abandon an analysis that raises. A user's graph may hold any op, which may raise anything."""
    try:
        yield
    except Exception:
        logger.debug("Skipped a graph that cannot be analysed", exc_info=True)


class FactorGraph:
    """A model's factors: its free variables, its observed variables and its Potentials."""

    def __init__(self, model: pm.Model) -> None:
        self.model = model
        self.free: list[Variable] = list(model.free_RVs)
        self.observed: list[Variable] = list(model.observed_RVs)
        self.potentials: list[Variable] = list(model.potentials)
        self.likelihoods = self.observed + self.potentials
        self._random = {*self.free, *self.observed}
        self._free_by_name = {rv.name: rv for rv in self.free}
        self._log_densities: dict[Variable, Variable] = {x: x for x in self.potentials}
        self._dependencies: dict[Variable, frozenset[Variable]] = dict.fromkeys(
            self.observed, frozenset()
        )

    def get_observations(self, rv: Variable) -> Variable:
        """Return the data of an observed variable, before PyMC's cast to its dtype."""
        value = self.model.rvs_to_values[rv]
        while isinstance(get_op(value), Cast | SpecifyShape):
            value = value.owner.inputs[0]
        return value

    def get_parameters(self, factor: Variable) -> list[Variable]:
        """Return the parameters of a distribution and its components, or the Potential itself."""
        if not is_random_variable(factor):
            return [factor]
        parameters = []
        for x in factor.owner.inputs:
            if is_random_variable(x) and x not in self._random:
                parameters += self.get_parameters(x)
            elif isinstance(x.type, TensorType):
                parameters.append(x)
        return parameters

    def get_log_density(self, factor: Variable) -> Variable:
        """Return the elementwise log density of a factor, on the constrained space."""
        if factor not in self._log_densities:
            value = self.model.rvs_to_values[factor] if factor in self.observed else factor
            if isinstance(factor.owner.op, SymbolicRandomVariable):
                self._log_densities[factor] = self._derive_log_density(factor, value)
            else:
                self._log_densities[factor] = pm.logp(factor, value, warn_rvs=False)
        return self._log_densities[factor]

    def _derive_log_density(self, factor: Variable, value: Variable) -> Variable:
        """PyMC rewrites the graph, which would clone and rename the random variables in it."""
        inputs = {
            x: x.type() for x in self.find_ancestors(factor.owner.inputs) if x in self._random
        }
        log_density = pm.logp(graph_replace(factor, inputs), placeholder := value.type())
        originals = {y: x for x, y in inputs.items()} | {placeholder: value}
        return graph_replace(log_density, originals, strict=False)

    def find_ancestors(self, outputs: Sequence[Variable]) -> list[Variable]:
        """Return the variables between `outputs` and the model's random variables, inclusive."""
        return list(ancestors(outputs, blockers=self._random))

    def find_dependencies(self, output: Variable) -> frozenset[Variable]:
        """Return the free variables that the value of `output` is a direct function of."""
        known, stack = self._dependencies, [output]
        while stack:
            variable = stack[-1]
            if variable in known:
                stack.pop()
            elif is_random_variable(variable):
                # An unregistered random variable is as unknown as a free one.
                known[variable] = frozenset([self._free_by_name.get(variable.name, variable)])
            elif variable.owner is None or isinstance(variable.owner.op, Shape | Shape_i):
                known[variable] = frozenset()
            elif pending := [x for x in variable.owner.inputs if x not in known]:
                stack.extend(pending)
            else:
                known[variable] = frozenset().union(*(known[x] for x in variable.owner.inputs))
        return known[output]

    def find_parents(self, factor: Variable) -> frozenset[Variable]:
        """Return the free variables that the parameters of `factor` depend on."""
        return frozenset().union(*map(self.find_dependencies, self.get_parameters(factor)))

    def add_ancestral_variables(self, variables: frozenset[Variable]) -> list[Variable]:
        """Return `variables` and the free variables that their priors depend on, in model order."""
        for rv in reversed(self.free):
            if rv in variables:
                variables |= self.find_parents(rv)
        return [rv for rv in self.free if rv in variables]

    @cached_property
    def data_point(self) -> Point:
        """A point that has values for the observed variables only."""
        values = {}
        for rv in self.observed:
            with skip_unsupported():
                values[rv] = Point({}).evaluate(self.model.rvs_to_values[rv])
        return Point(values)

    @cached_property
    def point(self) -> Point:
        """A reproducible point inside the priors' support, with no accidental symmetry."""
        rng, point = np.random.default_rng(0), self.data_point
        for rv in self.free:
            with skip_unsupported():
                point = point.replace({rv: self._choose_value(rv, point, rng)})
        return point

    def _choose_value(self, rv: Variable, point: Point, rng: np.random.Generator) -> np.ndarray:
        if None not in rv.type.shape:
            # Some support points read the variable's shape, which must not require a draw.
            point = point.replace({rv: np.zeros(rv.type.shape, rv.dtype)})
        value = point.evaluate(support_point(rv))
        if not is_continuous(rv):
            if get_family(rv) == "categorical":
                return rng.integers(point.evaluate(rv.owner.inputs[-1]).shape[-1], size=value.shape)
            return rng.integers(2, size=value.shape) if get_family(rv) == "bernoulli" else value
        if (transform := self.model.rvs_to_transforms[rv]) is None:
            return (value + rng.normal(0, JITTER_SD, value.shape)).astype(rv.dtype)
        unconstrained = transform.forward(rv, *rv.owner.inputs)
        center = point.replace({rv: value}).evaluate(unconstrained)
        # The support point ignores transforms such as `ordered`, and may be on their boundary.
        center = np.nan_to_num(center, posinf=0, neginf=0)
        jittered = (center + rng.normal(0, JITTER_SD, center.shape)).astype(unconstrained.dtype)
        constrained = transform.backward(unconstrained, *rv.owner.inputs)
        return point.replace({unconstrained: jittered}).evaluate(constrained)

    def is_invariant(self, outputs: Sequence[Variable], other: Point) -> bool:
        """Return whether `outputs` have the same values at `other` as at the test point."""
        varying = filter(self.find_dependencies, outputs)
        return all(_is_close(self.point.evaluate(x), other.evaluate(x)) for x in varying)

    def is_density_invariant(self, factors: Sequence[Variable], other: Point) -> bool:
        """Return whether the total log density of `factors` is the same at `other`."""
        terms = [self.get_log_density(factor) for factor in factors]
        return _is_close(*(sum(p.evaluate(x).sum() for x in terms) for p in (self.point, other)))

    def is_prior_invariant(self, changed: Sequence[Variable], other: Point) -> bool:
        """Return whether the prior density is the same at `other`, which differs in `changed`."""
        affected = [x for x in self.free if not {x, *self.find_parents(x)}.isdisjoint(changed)]
        return self.is_density_invariant(affected, other)


def _is_close(expected: np.ndarray | float, actual: np.ndarray | float) -> bool:
    """Return whether the values are finite and equal up to rounding."""
    tolerance = INVARIANCE_TOLERANCE * (1 + np.abs(expected))
    return bool(np.all(np.abs(actual - 1.0 * expected) < tolerance))


def is_continuous(variable: Variable) -> bool:
    """Return whether `variable` has a floating-point dtype."""
    return variable.dtype.startswith("float")


def is_data(variable: Variable) -> bool:
    """Return whether `variable` is a constant array or a `pm.Data`."""
    return isinstance(variable, Constant | SharedVariable) and isinstance(variable.type, TensorType)


def get_family(rv: Variable) -> str:
    """Return the lower-case name of a distribution, such as "normal" or "mixture"."""
    name = getattr(rv.owner.op, "name", None) or type(rv.owner.op).__name__
    return name.strip("_").removesuffix("RV").lower()


def strip_views(variable: Variable) -> Variable:
    """Return the variable that `variable` renames, transposes or pads with axes of length 1."""
    while isinstance(get_op(variable), DimShuffle | Identity | SpecifyShape | ViewOp):
        variable = variable.owner.inputs[0]
    return variable


def format_items(items: Sequence[object] | np.ndarray) -> str:
    """Return the first few `items`, separated by commas."""
    listed = [f"{x:.15g}" if isinstance(x, float) else str(x) for x in items[:MAX_LISTED_ITEMS]]
    return ", ".join(listed) + (", ..." if len(items) > MAX_LISTED_ITEMS else "")
