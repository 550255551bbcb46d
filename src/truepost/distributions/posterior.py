"""The reference distribution that draws are tested against."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from truepost.core.draws import MAX_STORED_VALUES, Chains
from truepost.core.labels import Labels
from truepost.core.types import Array, Seed, Values
from truepost.core.validation import normalize_seed, validate_integer
from truepost.distributions.base import Marginal, require_moment
from truepost.errors import InputError

if TYPE_CHECKING:
    from xarray import DataTree

type Method = Literal["closed form", "quadrature", "importance sampling"]
type Draw = Callable[[int, np.random.Generator], Values]


@dataclass(eq=False, repr=False)
class Posterior:
    """A joint distribution over named variables: their marginals, and a joint sampler.

    Attributes:
        marginals: The marginal distribution of each variable.
        draw: Generates n joint, independent draws, as arrays shaped (n, ...).
        method: How the distribution was computed.
        log_evidence: The log marginal likelihood, or None under an improper prior.
        error: The estimated numerical error of means and sds, in posterior sds.
        effective_size: An upper bound on the effective sample size of the output of `draw`.
        explanation: Lines of text that describe the computation.
        labels: Names for the elements of array variables.
        joint: The groups of variables whose dependence is specified. None is one group of all.
        log_evidence_error: The standard error of `log_evidence`, or its estimated numerical error.
        load_data: Returns the model's observed values and its `pm.Data`, each by name.
    """

    marginals: Mapping[str, Marginal]
    draw: Draw
    method: Method = "closed form"
    log_evidence: float | None = None
    error: float = 0.0
    effective_size: float = np.inf
    explanation: Sequence[str] = ()
    labels: Labels = field(default_factory=Labels)
    joint: Sequence[Sequence[str]] | None = None
    log_evidence_error: float = 0.0
    load_data: Callable[[], tuple[Values, Values]] | None = None

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self.marginals)

    def marginal(self, name: str) -> Marginal:
        if name not in self.marginals:
            raise InputError(f"The posterior has no {name!r}. It has {', '.join(self.names)}.")
        return self.marginals[name]

    def mean(self, name: str) -> Array:
        return require_moment(self.marginal(name), "mean", name)[()]

    def sd(self, name: str) -> Array:
        return require_moment(self.marginal(name), "sd", name)[()]

    def cdf(self, name: str, x: ArrayLike) -> Array:
        """P(element ≤ x) for each element.

        An x that ends in the variable's shape, as draws do, is matched element by element. Any
        other holds points to evaluate at every element, and the result is shaped (*points, *shape).
        """
        marginal = self.marginal(name)
        return np.asarray(marginal.cdf(_align_points(x, marginal.shape)))[()]

    def quantile(self, name: str, q: ArrayLike) -> Array:
        """The q quantile of each element. A list of k probabilities gives the shape (k, *shape).

        A q with more axes is matched against the variable as x is in `cdf`.
        """
        marginal, probabilities = self.marginal(name), np.asarray(q, dtype=float)
        if not np.all((probabilities >= 0) & (probabilities <= 1)):
            raise InputError(f"q must be in [0, 1], got {probabilities}.")
        if probabilities.ndim == 1:
            probabilities = probabilities.reshape(-1, *[1] * len(marginal.shape))
        return np.asarray(marginal.quantile(_align_points(probabilities, marginal.shape)))[()]

    def density(self, name: str, x: ArrayLike) -> Array:
        """Each element's marginal density, or probability if it is discrete; x is as in `cdf`."""
        marginal = self.marginal(name)
        return np.asarray(marginal.density(_align_points(x, marginal.shape)))[()]

    def sample(self, n: int, seed: Seed = None) -> dict[str, Array]:
        """Joint, independent draws, as arrays shaped (n, ...)."""
        return dict(self.draw(n, np.random.default_rng(seed)))

    def to_datatree(self, draws: int = 1000, chains: int = 4, seed: Seed = None) -> DataTree:
        """Independent draws in ArviZ's layout, with the model's labels and data.

        A Monte Carlo reference resamples a finite set of points. If that limits the information
        in the draws, which no ESS of them can show, a warning says so.
        """
        validate_integer("draws", draws, 1)
        validate_integer("chains", chains, 1)
        count, width = chains * draws, sum(map(np.size, self.sample(1, 0).values()))
        if count * width > MAX_STORED_VALUES:
            raise InputError(
                f"{chains} chains of {draws:,} draws with {width:,} values each exceed the limit "
                f"of {MAX_STORED_VALUES:,} stored values. Reduce draws."
            )
        if count > self.effective_size:
            warnings.warn(
                f"The {count:,} draws come from a reference with an effective size of "
                f"{self.effective_size:,.0f}, so their ESS overstates their precision.",
                stacklevel=2,
            )
        values = {
            name: np.reshape(array, (chains, draws, *np.shape(array)[1:]))
            for name, array in self.sample(count, normalize_seed(seed)).items()
        }
        observed, constant_data = self.load_data() if self.load_data else ({}, {})
        sampler = f"truepost (independent draws, {self.method})"
        tree = Chains(values, {}, self.labels, observed, constant_data, sampler).to_datatree()
        tree["posterior"].attrs["reference_error"] = self.error
        return tree

    def labelled(
        self, dims: Mapping[str, Sequence[str]], coords: Mapping[str, Sequence[Any]]
    ) -> Self:
        """This posterior with names for its variables' axes, and labels along them."""
        return replace(self, labels=Labels(dims, coords))

    def explain(self) -> str:
        """A short description of how this posterior was computed."""
        error = f", error about {self.error:.1g} sd" if self.error else ""
        return "\n".join([f"Method: {self.method}{error}", *self.explanation])

    def __repr__(self) -> str:
        return f"Posterior of {', '.join(self.names)}\n{self.explain()}"


def format_log_evidence(value: float | None, error: float, method: Method) -> str:
    """A line of text for a log marginal likelihood. An estimate has its standard error."""
    if value is None:
        return "Log marginal likelihood: none."
    if method == "importance sampling":
        return f"Log marginal likelihood: {value:.3f}, with a standard error of {error:.2g}"
    return f"Log marginal likelihood: {value:.8g}"


def _align_points(x: ArrayLike, shape: tuple[int, ...]) -> Array:
    """Return x if its trailing axes broadcast to `shape`; otherwise append axes so they do."""
    x = np.asarray(x, dtype=float)
    trailing_sizes = zip(x.shape[::-1], shape[::-1], strict=False)
    if x.ndim >= len(shape) and all(size in (1, expected) for size, expected in trailing_sizes):
        return x
    return x.reshape(x.shape + (1,) * len(shape))
