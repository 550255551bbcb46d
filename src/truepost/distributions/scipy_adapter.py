"""Conversion of a dict of SciPy distributions to a Posterior."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import scipy
from numpy.typing import ArrayLike

from truepost.core.types import Array, Values
from truepost.distributions.base import Marginal, Standard
from truepost.distributions.empirical import Empirical
from truepost.distributions.posterior import Posterior
from truepost.distributions.wishart import InverseWishart, Wishart
from truepost.errors import InputError

type Draw = Callable[[int, np.random.Generator], Array]

# The size, in floats, of the sample that represents a distribution with no known marginals.
_SIMULATED_VALUE_COUNT = 2_000_000
_MIN_SIMULATED_DRAWS, _MAX_SIMULATED_DRAWS = 5000, 100_000
# The methods that SciPy's random variables name differently from its frozen distributions.
_RANDOM_VARIABLE_METHODS = {"std": "standard_deviation", "ppf": "icdf"}


def as_posterior(reference: Any, shapes: Mapping[str, tuple[int, ...]] | None = None) -> Posterior:
    """Return a Posterior unchanged, or convert a dict of frozen SciPy distributions.

    A dict specifies no dependence between its variables, nor between the elements of a univariate
    distribution, which is broadcast to its variable's entry in `shapes` where possible.
    """
    if isinstance(reference, Posterior):
        return reference
    if not isinstance(reference, Mapping):
        raise InputError(
            "reference must be a Posterior or a dict from names to frozen SciPy distributions, "
            f"got a {type(reference).__name__}."
        )
    marginals: dict[str, Marginal] = {}
    samplers: dict[str, Draw] = {}
    joint = []
    for name, distribution in reference.items():
        if _is_multivariate(distribution):
            marginals[name], samplers[name] = _convert_multivariate(name, distribution)
            joint.append([name])
        else:
            univariate = _FrozenMarginal(name, distribution, (shapes or {}).get(name, ()))
            marginals[name], samplers[name] = univariate, univariate.draw

    def draw(n: int, rng: np.random.Generator) -> Values:
        return {name: draw_variable(n, rng) for name, draw_variable in samplers.items()}

    explanation = ["Given as SciPy distributions, which state no dependence between their names."]
    return Posterior(marginals, draw, explanation=explanation, joint=joint)


class _FrozenMarginal(Standard):
    """A frozen SciPy distribution, or a random variable such as `scipy.stats.Normal`.

    Either is a family with no free parameters, whose results are broadcast to `shape`.
    """

    # A user's distribution need not define `logpdf`.
    log_density = Marginal.log_density

    def __init__(self, name: str, distribution: Any, target_shape: tuple[int, ...]) -> None:
        super().__init__(distribution)
        self.is_frozen = hasattr(distribution, "ppf")
        is_unfrozen = getattr(distribution, "numargs", None) or isinstance(distribution, type)
        if is_unfrozen or not hasattr(distribution, "support"):
            raise InputError(
                f"The reference for {name} must be a frozen SciPy distribution, such as "
                f"scipy.stats.beta(3, 2), got a {type(distribution).__name__}."
            )
        with np.errstate(all="ignore"):
            lower_bound = distribution.support()[0]
        if np.isnan(lower_bound).any():
            raise InputError(f"The reference for {name} has parameters outside their range.")
        shape = np.shape(lower_bound)
        self.shape = target_shape if _is_broadcastable(shape, target_shape) else shape
        bases = type(getattr(distribution, "dist", distribution)).__mro__
        self.discrete = any(c.__name__ in ("rv_discrete", "DiscreteDistribution") for c in bases)

    def cdf(self, x: ArrayLike) -> Array:
        # SciPy's discrete random variables interpolate between the integers.
        return super().cdf(np.floor(x) if self.discrete and not self.is_frozen else x)

    def draw(self, n: int, rng: np.random.Generator) -> Array:
        if self.is_frozen:
            return super().draw(n, rng)
        return self.quantile(rng.random((n, *self.shape)))

    def _call_family(self, method: str, *points: ArrayLike) -> Array:
        method = method if self.is_frozen else _RANDOM_VARIABLE_METHODS.get(method, method)
        values = super()._call_family(method, *points)
        return np.broadcast_to(values, np.broadcast_shapes(np.shape(values), self.shape))


def _is_broadcastable(shape: tuple[int, ...], target_shape: tuple[int, ...]) -> bool:
    pairs = zip(shape[::-1], target_shape[::-1], strict=False)
    return len(shape) <= len(target_shape) and all(size in (1, target) for size, target in pairs)


def _is_multivariate(distribution: Any) -> bool:
    return any(cls.__name__ == "multi_rv_frozen" for cls in type(distribution).__mro__)


def _convert_multivariate(name: str, distribution: Any) -> tuple[Marginal, Draw]:
    family = type(distribution).__name__.removesuffix("_frozen")
    example: Any = distribution.rvs(size=2, random_state=0) if hasattr(distribution, "rvs") else ()
    if isinstance(example, tuple):
        raise InputError(f"The reference for {name}, {family}, does not draw one array at a time.")
    marginal = _build_exact_marginal(family, distribution)
    shape = marginal.shape if marginal else np.shape(example)[1:]

    def draw(n: int, rng: np.random.Generator) -> Array:
        size = (n, *shape[:-1]) if family == "multinomial" else n
        return np.reshape(distribution.rvs(size=size, random_state=rng), (n, *shape))

    if marginal is None:
        count = _SIMULATED_VALUE_COUNT // np.prod(shape)
        count = int(np.clip(count, _MIN_SIMULATED_DRAWS, _MAX_SIMULATED_DRAWS))
        marginal = Empirical(draw(count, np.random.default_rng(_SIMULATED_VALUE_COUNT)))
    return marginal, draw


def _build_exact_marginal(family: str, distribution: Any) -> Marginal | None:
    stats = scipy.stats
    match family:
        case "multivariate_normal":
            return Standard(stats.norm, distribution.mean, np.sqrt(np.diag(distribution.cov)))
        case "multivariate_t":
            scales = np.sqrt(np.diag(distribution.shape))
            return Standard(stats.t, distribution.df, distribution.loc, scales)
        case "matrix_normal":
            variance = np.outer(np.diag(distribution.rowcov), np.diag(distribution.colcov))
            return Standard(stats.norm, distribution.mean, np.sqrt(variance))
        case "wishart":
            return Wishart(distribution.df, distribution.scale)
        case "invwishart":
            return InverseWishart(distribution.df, distribution.scale)
        case "dirichlet":
            alpha = distribution.alpha
            return Standard(stats.beta, alpha, alpha.sum() - alpha)
        case "multinomial":
            trials = np.asarray(distribution.n)
            return Standard(stats.binom, trials[..., None], distribution.p)
    return None
