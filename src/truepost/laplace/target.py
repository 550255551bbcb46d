"""The compiled log density, as a function of hyperparameters and a latent field."""

import numpy as np
import pymc as pm

from truepost.compilation.log_density import LogDensity
from truepost.core.budget import get_budget
from truepost.core.types import Array
from truepost.errors import InputError, NoExactPosterior
from truepost.graph.evaluation import PointwiseFunction
from truepost.graph.model_graph import ModelGraph
from truepost.laplace.graph import DensityGraph
from truepost.laplace.structure import find_multimodal_term

METHOD_NAME = "Importance sampling from a Laplace approximation"
# Nominal seconds of the array work around one gradient, for each coordinate.
COORDINATE_WORK = 3e-8
# The compiled code reorders sums and may round to float32. An error of this size in the log
# density, plus this fraction of it, is far below the Monte Carlo error.
ABSOLUTE_TOLERANCE, RELATIVE_TOLERANCE = 1e-3, 1e-7


class LaplaceFailure(NoExactPosterior):
    """The method does not apply, or failed a diagnostic."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"{METHOD_NAME} failed: {reason}.")

    def __reduce__(self) -> tuple[type, tuple[str, ...]]:
        return NoExactPosterior, self.args


class ApproximationFailure(LaplaceFailure):
    """The proposal is too coarse, and a better one may succeed."""


class FitFailure(ApproximationFailure):
    """No approximation was found, so nothing shows that the posterior is proper."""


class Target:
    """The log density on the unconstrained space.

    Attributes:
        hyperparameters: Their coordinates.
        field: The other coordinates.
        names: The name of each coordinate's variable.
        is_constrained: A mask of the coordinates that are logarithms or log odds.
        may_diverge: A mask of the coordinates in whose tails no proper prior bounds the mass.
        gradient_work: The nominal seconds of one row of `evaluate`.
    """

    def __init__(self, model: pm.Model) -> None:
        self.model_graph = model_graph = ModelGraph(model)
        if model.discrete_value_vars:
            raise LaplaceFailure(f"{model.discrete_value_vars[0].name} is discrete")
        transforms = [getattr(model.rvs_to_transforms[x], "name", None) for x in model.free_RVs]
        if "circular" in transforms:
            raise LaplaceFailure(f"{model.free_RVs[transforms.index('circular')].name} is an angle")
        if description := find_multimodal_term(model_graph):
            raise LaplaceFailure(f"{description}, so the posterior may be multimodal")
        try:
            density = LogDensity(model)
        except InputError as error:
            raise LaplaceFailure("the log density is stochastic") from error
        self.graph = DensityGraph(model, density)
        sizes = [len(x) for x in self.graph.coordinates.values()]
        self.names = np.repeat([rv.name for rv in model.free_RVs], sizes)
        self.is_constrained = np.repeat([x not in (None, "zerosum") for x in transforms], sizes)
        in_potentials = set().union(*(model_graph.parents[x] for x in model.potentials))
        self.may_diverge = np.repeat(
            [x in in_potentials or not model_graph.has_proper_prior(x) for x in model.free_RVs],
            sizes,
        )
        self.size = density.size
        self.hyperparameters = self.graph.select_hyperparameters(self.is_constrained)
        self.field = np.setdiff1d(np.arange(self.size), self.hyperparameters)
        self.gradient_work = self.graph.estimate_gradient_work() + COORDINATE_WORK * self.size
        density.recover_from_overflow(self.graph.start)
        if density.value_and_gradient is None:
            raise LaplaceFailure("the log density has no gradient")
        self._function = density.value_and_gradient

    def join_points(self, hyperparameters: Array, fields: Array) -> Array:
        """Points (n, coordinate) from `hyperparameters` (n or 1, h) and `fields` (n, d)."""
        points = np.empty((len(fields), self.size))
        points[:, self.hyperparameters], points[:, self.field] = hyperparameters, fields
        return points

    def evaluate(self, hyperparameters: Array, fields: Array) -> tuple[Array, Array]:
        """The log density (n,) and its gradient in the field (n, d). The caller charges the work.

        A point at which either is not finite has a log density of -inf and a gradient of 0.
        """
        results = self._function(self.join_points(hyperparameters, fields))
        values, gradients = results[:, 0].copy(), results.take(1 + self.field, axis=1)
        is_invalid = ~np.isfinite(values + gradients.sum(axis=1))
        values[is_invalid], gradients[is_invalid] = -np.inf, 0
        return values, gradients

    def charge_work(self, gradient_count: float, other_work: float = 0.0) -> None:
        get_budget().spend(gradient_count * self.gradient_work + other_work, METHOD_NAME)

    def verify_log_density(self, points: Array) -> None:
        """Raise unless the compiled values at `points` (n, coordinate) equal PyTensor's own."""
        reference = PointwiseFunction(self.graph.inputs, [self.graph.log_density], {})
        for point, value in zip(points, self._function(points)[:, 0], strict=True):
            evaluations = reference.iterate_evaluations([*self.graph.split_points(point).values()])
            if not any(
                np.isclose(value, expected, RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE)
                for (expected,), _ in evaluations
            ):
                raise LaplaceFailure(
                    f"the compiled log density, {value:.10g}, differs from PyTensor's evaluation"
                )
