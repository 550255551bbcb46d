"""Linear regression under the conjugate normal-inverse-gamma prior."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from truepost import analytic
from truepost.core.types import Array, Values
from truepost.errors import InputError, NoExactPosterior
from truepost.textbook import drawing, hyper
from truepost.textbook.base import TabularTextbook, Textbook
from truepost.textbook.table import MAX_MAGNITUDE
from truepost.textbook.types import Figure, PymcModel

# The prior sample size of a data-dependent prior: small enough to leave the data dominant.
WEAK_PRIOR_COUNT = 0.01
# Bounds the memory of the residuals, which are shaped (batch, row).
_BLOCK_ROWS = 1024


@dataclass(frozen=True)
class NormalInverseGamma:
    """The conjugate prior, with `mean` and `count` shaped (coefficient,)."""

    mean: Array
    count: Array
    df: float
    noise_var: float

    @classmethod
    def from_data(cls, design: Array, y: Array, df: float) -> Self:
        """Center a weak prior on the least-squares fit. An undetermined value is nan."""
        fit = analytic.LeastSquares.fit_rows(design, y)
        if not fit.is_determined:
            return cls(fit.solution, fit.solution, df, np.nan)
        count = WEAK_PRIOR_COUNT / (len(y) * np.sum(fit.inverse_factor**2, axis=1))
        residual_df = len(y) - design.shape[1]
        if residual_df < 1 or fit.is_exact:
            return cls(fit.solution, count, df, np.nan if df else 0.0)
        return cls(fit.solution, count, df, fit.rss / residual_df)

    def draw_parameters(self, rng: np.random.Generator) -> tuple[Array, float]:
        """Draw the coefficients and the noise variance."""
        if not (self.df and self.count.all()):
            raise InputError(
                "An improper prior cannot be simulated. Make prior_df and prior_count positive."
            )
        noise_var = draw_variance(self.df, self.noise_var, rng)
        return rng.normal(self.mean, np.sqrt(noise_var / self.count)), noise_var


@dataclass(frozen=True)
class Regression(TabularTextbook):
    """A linear model with unknown noise variance, whose response is the table's last column.

        noise variance ~ InverseGamma(prior_df / 2, prior_df * prior_noise_var / 2)
        each coefficient ~ N(prior_mean, noise variance / prior_count)

    A single coefficient is a scalar variable, and several have the dimension `power`.
    """

    # The names of the variables for the coefficients and the noise.
    coefficient_name: ClassVar[str]
    noise_name: ClassVar[str]
    # Whether the noise variable is the sd, rather than the variance.
    is_noise_sd: ClassVar[bool] = False

    prior_mean: hyper.Numbers | None = None
    prior_count: hyper.Numbers | None = None
    prior_df: float = 2.0
    prior_noise_var: float | None = None

    def __post_init__(self) -> None:
        hyper.require_finite(self, "prior_mean", ndim=1)
        hyper.require_non_negative(self, "prior_count", ndim=1)
        validate_noise_prior(self)
        if np.any(self.prior_count) != np.all(self.prior_count):
            raise InputError(f"prior_count must be all positive or all 0, got {self.prior_count}.")

    @abstractmethod
    def build_design(self, x: Array) -> Array:
        """Return the design matrix, shaped (row, coefficient), for the table's first column."""

    def scaled_to(self, data: Any = None) -> Self:
        if not hyper.list_unset(self):
            return self
        prior = NormalInverseGamma.from_data(*self._split_data(data), self.prior_df)
        mean, count = prior.mean.squeeze(), prior.count.squeeze()
        return hyper.fill(self, prior_mean=mean, prior_count=count, prior_noise_var=prior.noise_var)

    def build(self, data: Any = None) -> PymcModel:
        import pymc as pm

        from truepost.textbook import priors

        design, y = self._split_data(data)
        prior, likelihood = self._get_prior(data, design), priors.LinearLikelihood(design, y)
        whitening = likelihood.build_whitening(prior.mean, prior.count)
        options: dict[str, Any]
        if is_scalar := len(prior.mean) == 1:
            mean, count = prior.mean[0], prior.count[0]
            options = {"default_transform": priors.build_elementwise_transform([whitening], 0)}
        else:
            mean, count = prior.mean, prior.count
            initval = likelihood.choose_initval(mean, whitening.center)
            options = {"default_transform": whitening, "dims": "power", "initval": initval}
        with pm.Model(coords={} if is_scalar else {"power": range(len(mean))}) as model:
            declare_noise = priors.declare_sd if self.is_noise_sd else priors.declare_variance
            noise = declare_noise(self.noise_name, prior.df, prior.noise_var)
            sd = noise if self.is_noise_sd else pm.math.sqrt(noise)
            beta = priors.declare_normal(self.coefficient_name, mean, count, sd, **options)
            likelihood.declare_observed(
                self.column_roles[-1], beta[None] if is_scalar else beta, sd
            )
        return model

    def posterior(self, data: Any = None) -> analytic.ClosedForm:
        (design, y), prior = self._split_data(data), self.scaled_to(data).hyperparameters
        size = design.shape[1]
        posterior = analytic.linear_model_unknown_noise(
            design if size > 1 else design[:, 0], y, **prior
        ).select(**{self.coefficient_name: "beta", self.noise_name: "noise_var"})
        labels = {self.coefficient_name: ["power"]}, {"power": range(size)}
        return posterior.labelled(*labels) if size > 1 else posterior

    def draw_from_prior(self, data: Any, rng: np.random.Generator) -> tuple[Values, Any]:
        rows = self.parse_data(data).values.copy()
        design = self.build_design(rows[:, 0])
        beta, noise_var = self._get_prior(data, design).draw_parameters(rng)
        rows[:, -1] = rng.normal(design @ beta, np.sqrt(noise_var))
        noise = np.sqrt(noise_var) if self.is_noise_sd else noise_var
        return {self.coefficient_name: beta.squeeze(), self.noise_name: np.array(noise)}, rows

    def log_likelihood(self, values: Values, data: Any) -> Array:
        beta, noise = values[self.coefficient_name], values[self.noise_name]
        noise_var = noise**2 if self.is_noise_sd else noise
        return compute_log_likelihood(*self._split_data(data), beta, noise_var)

    def plot_fit(self, figure: Figure, data: Any, draws: Values) -> None:
        beta = np.column_stack([draws[self.coefficient_name]])
        drawing.plot_regression_fit(figure, self.parse_data(data), beta, self.build_design)

    def _split_data(self, data: Any) -> tuple[Array, Array]:
        """Return the design matrix and the response."""
        rows = self.parse_data(data).values
        return self.build_design(rows[:, 0]), rows[:, -1]

    def _get_prior(self, data: Any, design: Array) -> NormalInverseGamma:
        scaled: Any = self.scaled_to(data)
        if not (self.prior_df and np.all(scaled.prior_count)):
            require_posterior(scaled, data)
        mean = hyper.get_vector(scaled, "prior_mean", design.shape[1])
        count = hyper.get_vector(scaled, "prior_count", design.shape[1])
        return NormalInverseGamma(mean, count, self.prior_df, scaled.prior_noise_var)


def validate_noise_prior(model: Any, ndim: int = 0) -> None:
    hyper.require_non_negative(model, "prior_df")
    validate = hyper.positive if model.prior_df else hyper.require_non_negative
    validate(model, "prior_noise_var", ndim=ndim)


def require_posterior(model: Textbook, data: Any) -> None:
    """Raise InputError if the posterior is improper, or ill-conditioned in double precision."""
    try:
        model.posterior(data)
    except NoExactPosterior as error:
        raise InputError(str(error)) from error


def draw_variance(df: float, noise_var: float, rng: np.random.Generator) -> float:
    """Draw from InverseGamma(df / 2, df * noise_var / 2)."""
    return df * noise_var / rng.chisquare(df)


def build_vandermonde(x: Any, degree: int) -> Array:
    """Return the powers of x from 0 to `degree`, shaped (row, degree + 1)."""
    x = np.asarray(x, dtype=float)
    if degree and np.abs(x).max(initial=0) > MAX_MAGNITUDE ** (1 / degree):
        raise InputError(f"{np.abs(x).max():g} to the power {degree} is too large. Rescale it.")
    return np.polynomial.polynomial.polyvander(x, degree)


def compute_log_likelihood(design: Array, y: Array, coefficients: Array, noise_var: Any) -> Array:
    """Sum the log likelihood over the rows, for `coefficients` shaped (batch, ...)."""
    batch = np.reshape(coefficients, (len(coefficients), -1))
    sum_of_squares = np.zeros(len(batch))
    for start in range(0, len(y), _BLOCK_ROWS):
        rows = slice(start, start + _BLOCK_ROWS)
        sum_of_squares += np.sum((y[rows] - batch @ design[rows].T) ** 2, axis=1)
    return -(len(y) * np.log(2 * np.pi * noise_var) + sum_of_squares / noise_var) / 2
