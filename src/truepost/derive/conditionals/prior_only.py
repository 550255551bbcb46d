"""Variables with no observed descendants, which keep their prior given their parents."""

from collections.abc import Callable, Collection
from typing import Any, Self

import numpy as np
from pytensor.graph.basic import Variable
from scipy import stats

from truepost.core.types import Array
from truepost.derive.conditionals.base import (
    ElementwisePrior,
    LeafValues,
    VariableConditional,
    draw_inflated,
)
from truepost.derive.conditionals.constraints import build_parameter_barriers
from truepost.derive.symbolic.algebra import Algebra
from truepost.distributions.base import Standard
from truepost.distributions.generalized_gamma import PowerGamma
from truepost.graph.model_graph import ModelGraph, ParameterizedGraph

# By op name. The arguments are PyTensor's, which are scales where PyMC takes rates.
DISTRIBUTIONS: dict[str, Callable[..., Standard]] = {
    "bernoulli": lambda p: Standard(stats.bernoulli, p),
    "beta": lambda a, b: Standard(stats.beta, a, b),
    "beta_binomial": lambda n, a, b: Standard(stats.betabinom, n, a, b),
    "binomial": lambda n, p: Standard(stats.binom, n, p),
    "cauchy": lambda loc, scale: Standard(stats.cauchy, loc, scale),
    "exponential": lambda scale: Standard(stats.expon, 0, scale),
    "gamma": lambda shape, scale: PowerGamma(shape, 1 / scale, 1),
    "geometric": lambda p: Standard(stats.geom, p),
    "gumbel": lambda loc, scale: Standard(stats.gumbel_r, loc, scale),
    "halfcauchy": lambda scale: Standard(stats.halfcauchy, 0, scale),
    "halfnormal": lambda loc, scale: Standard(stats.halfnorm, loc, scale),
    "invgamma": lambda shape, scale: PowerGamma(shape, scale, -1),
    "laplace": lambda loc, scale: Standard(stats.laplace, loc, scale),
    "logistic": lambda loc, scale: Standard(stats.logistic, loc, scale),
    "lognormal": lambda mu, sigma: Standard(stats.lognorm, sigma, 0, np.exp(mu)),
    "negative_binomial": lambda n, p: Standard(stats.nbinom, n, p),
    "normal": lambda loc, scale: Standard(stats.norm, loc, scale),
    "pareto": lambda shape, scale: Standard(stats.pareto, shape, 0, scale),
    "poisson": lambda mean: Standard(stats.poisson, mean),
    "t": lambda df, loc, scale: Standard(stats.t, df, loc, scale),
    "uniform": lambda low, high: Standard(stats.uniform, low, high - low),
    "weibull": lambda shape, scale: Standard(stats.weibull_min, shape, 0, scale),
}

DISCRETE_SUPPORTS = {
    **dict.fromkeys(["beta_binomial", "binomial", "negative_binomial", "poisson"], (0.0, np.inf)),
    "bernoulli": (0.0, 1.0),
    "geometric": (1.0, np.inf),
}


class PriorOnly(VariableConditional):
    prior: ElementwisePrior

    def __init__(self, parameterized: ParameterizedGraph, rv: Variable) -> None:
        self.parameterized, self.latent = parameterized, parameterized.latents[rv]
        self.variables = self.replaces = [rv]
        name, parameters = _get_distribution_name(rv), parameterized.get_parameters(rv)
        self.prior = ElementwisePrior(
            parameterized.graph, self.latent, parameters, DISTRIBUTIONS[name]
        )
        self.explanation = f"{rv.name}: it has no observed descendants, so it keeps its prior."
        if support := DISCRETE_SUPPORTS.get(name):
            self.latent.low, self.latent.high = support

    @classmethod
    def find_candidates(
        cls, model_graph: ModelGraph, excluded: Collection[Variable], is_greedy: bool
    ) -> list[Variable]:
        """A normal variable is more accurate in a Gaussian block, unless that breaks conjugacy."""
        candidates: dict[Variable, None] = {}
        for rv in reversed(model_graph.free):
            name = _get_distribution_name(rv)
            if (
                name in DISTRIBUTIONS
                and (is_greedy or name != "normal")
                and rv not in excluded
                and all(child in candidates for child in model_graph.get_children(rv))
                and model_graph.has_full_support(rv)
            ):
                candidates[rv] = None
        return list(reversed(candidates))

    @classmethod
    def build(
        cls, parameterized: ParameterizedGraph, rv: Variable, drawn_later: Collection[Variable]
    ) -> Self:
        return cls(parameterized, rv)

    def build_constraints(self, algebra: Algebra) -> list[Variable]:
        [rv] = self.variables
        return build_parameter_barriers(self.parameterized, algebra, rv, self.prior.parameters)

    def draw(
        self, values: LeafValues, n: int, rng: np.random.Generator, tail_inflation: float
    ) -> LeafValues:
        distribution, shape = self.prior.condition_on(values), (n, *self.latent.shape)
        x = draw_inflated(distribution, shape, rng, tail_inflation)
        return {self.latent.leaf: np.nan_to_num(x).astype(self.latent.initial_value.dtype)}

    def compute_log_density(self, values: LeafValues) -> Array:
        x = values[self.latent.leaf]
        return self.prior.condition_on(values).log_density(x).reshape(len(x), -1).sum(axis=1)


def _get_distribution_name(rv: Variable) -> Any:
    op = getattr(rv.owner.op, "core_op", rv.owner.op)
    is_builtin = type(op).__module__.startswith(
        ("pytensor.", "pymc.distributions.continuous", "pymc.distributions.discrete")
    )
    return getattr(op, "name", None) if is_builtin else None
