"""A derived posterior: its solved parts, and the variables that are drawn after them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from pytensor.graph.basic import Variable

from truepost.core.budget import get_budget
from truepost.core.types import Array
from truepost.derive.conditionals.base import ElementwisePrior, LeafValues, VariableConditional
from truepost.derive.solvers.base import Solver, match_elements
from truepost.derive.symbolic.algebra import Algebra
from truepost.distributions.base import Marginal
from truepost.graph.model_graph import ParameterizedGraph


@dataclass
class JointPosterior:
    """The product of the solved parts and the variable conditionals.

    Attributes:
        constant: The sum of the log density's terms that depend on no element.
        target_error: The error, in sds, that suffices for a marginal. None for full accuracy.
    """

    parameterized: ParameterizedGraph
    algebra: Algebra
    solvers: Sequence[Solver]
    conditionals: Sequence[VariableConditional]
    constant: float
    target_error: float | None = field(default_factory=lambda: get_budget().target_error)

    @property
    def log_mass(self) -> float:
        return self.constant + sum(solver.log_mass for solver in self.solvers)

    @property
    def log_mass_error(self) -> float:
        """Monte Carlo errors are independent, whereas those of quadrature may add up."""
        errors = np.array([solver.log_mass_error for solver in self.solvers])
        is_sampled = np.array([solver.effective_size < np.inf for solver in self.solvers], bool)
        return float(np.hypot(np.linalg.norm(errors[is_sampled]), errors[~is_sampled].sum()))

    @property
    def effective_size(self) -> float:
        return min((solver.effective_size for solver in self.solvers), default=np.inf)

    @property
    def priors(self) -> dict[Variable, ElementwisePrior]:
        """By leaf, the variables that keep their prior."""
        return {x.prior.latent.leaf: x.prior for x in self.conditionals if x.prior}

    def find_variable_marginal(self, variable: Variable) -> Marginal | None:
        """The marginal of an expression from a variable conditional, such as a matrix inverse."""
        return next(filter(None, (x.find_marginal(variable) for x in self.conditionals)), None)

    def iterate_constant_priors(self, elements: Array) -> Iterator[tuple[Array, Marginal]]:
        """The marginals of those of `elements` that keep a prior with constant parameters."""
        for prior in self.priors.values():
            indices, columns = match_elements(elements, self.algebra.elements[prior.latent].ravel())
            if len(indices) and (marginal := prior.find_constant_marginal(columns)):
                yield indices, marginal

    @np.errstate(all="ignore")
    def draw(self, n: int, rng: np.random.Generator, tail_inflation: float = 1.0) -> LeafValues:
        """Draws of the leaves, `tail_inflation` times as far from the centre as true ones."""
        flat = np.zeros((n, len(self.algebra.variable_of)))
        for solver in self.solvers:
            flat[:, solver.elements] = solver.draw(n, rng, tail_inflation)
        return self.complete_draws(flat, rng, tail_inflation)

    def complete_draws(
        self, flat: Array, rng: np.random.Generator, tail_inflation: float = 1.0
    ) -> LeafValues:
        """Draws of the leaves, given those of the solvers' elements, shaped (n, element)."""
        values = {
            latent.leaf: flat[:, ids].astype(latent.initial_value.dtype, copy=False)
            for latent, ids in self.algebra.elements.items()
        }
        for conditional in self.conditionals:
            values.update(conditional.draw(values, len(flat), rng, tail_inflation))
        return values

    def compute_log_density(self, values: LeafValues) -> tuple[Array, Array]:
        """The unnormalized log density and its rounding error, each shaped (n,)."""
        columns = [values[x.leaf].reshape(len(values[x.leaf]), -1) for x in self.algebra.elements]
        flat = np.hstack([np.ones((len(columns[0]), 1)), *columns])
        total, rounding = np.full(len(flat), self.constant), np.zeros(len(flat))
        for solver in self.solvers:
            value, error = solver.compute_log_joint(flat[:, solver.elements])
            total, rounding = total + value, rounding + error
        return total + sum(x.compute_log_density(values) for x in self.conditionals), rounding
