"""An inverse problem with a bimodal posterior."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import scipy

from truepost import analytic
from truepost.core.labels import Labels
from truepost.core.types import Array, Seed, Values
from truepost.textbook import TabularTextbook, drawing, hyper, table
from truepost.textbook.predictive_checks import PredictiveCheck, subsample_rows
from truepost.textbook.types import DataFrame, Figure, PymcModel

# Warm-up from |u| = 0.5 adapts badly once the log density is this steep near |u| = 1.
_STEEP_GRADIENT = 1e3


@dataclass(frozen=True)
class USquaredInverse(TabularTextbook):
    """Each latent u, from a single observation x ~ N(u², r).

        each u ~ Uniform(-1, 1)
        its x ~ N(offset + gain u², noise_var)

    The posterior of each u is symmetric about 0, with two modes where x is above the offset.
    The sampler works on the magnitude and sign of u, so that every chain visits both.
    """

    noise_var: float = 0.01
    gain: float = 1.0
    offset: float = 0.0

    layout = "one column, x"
    # There is one latent variable per row.
    min_rows, max_rows = 1, 2_000
    sampler_options: ClassVar[dict[str, Any]] = {"draws": 2000, "target_accept": 0.9}

    def __post_init__(self) -> None:
        hyper.positive(self, "noise_var", "gain")
        hyper.require_finite(self, "offset")

    def simulate(self, n: int = 100, seed: Seed = None) -> DataFrame:
        return table.make_frame({"x": self._draw_joint(n, np.random.default_rng(seed))[1]})

    def build(self, data: Any = None) -> PymcModel:
        import pymc as pm

        from ._symmetry_transforms import MagnitudeSignTransform

        clipped, excess = self._split_data(data)
        variance = self.noise_var / self.gain**2
        gradient = (2 * excess / variance).clip(1, 1 / np.finfo(float).eps)
        initial_magnitude = np.where(gradient > _STEEP_GRADIENT, 1 - 1 / gradient, 0.5)
        transform = MagnitudeSignTransform(initial_magnitude)
        with pm.Model(coords={"row": range(len(clipped))}) as model:
            u = pm.Uniform("u", -1, 1, dims="row", default_transform=transform)
            observed = pm.Data("clipped", clipped)
            pm.Normal("x", u**2, np.sqrt(variance), observed=observed)
            pm.Potential("excess_term", pm.Data("excess", excess) * (u**2 - observed) / variance)
        return model

    def posterior(self, data: Any = None) -> analytic.Posterior:
        clipped, excess = self._split_data(data)
        variance = self.noise_var / self.gain**2

        def log_density(v: Array, row: Array) -> Array:
            """The density of v, where u = tanh v."""
            log_jacobian = 2 * (np.log(2) - np.logaddexp(v, -v))
            residual = np.tanh(v) ** 2 - clipped[row]
            residual = np.where(clipped[row] == 1, -np.exp(log_jacobian), residual)
            return log_jacobian + residual * (excess[row] - residual / 2) / variance

        integrals = analytic.integrate_each(log_density, np.zeros(len(clipped)), name="each u")
        constant = scipy.stats.norm.logpdf(self.gain * excess, 0, np.sqrt(self.noise_var))
        return analytic.Posterior(
            {"u": integrals.marginal(np.tanh, np.arctanh)},
            lambda n, rng: {"u": np.tanh(integrals.draw(n, rng))},
            "quadrature",
            log_evidence=float((integrals.log_mass + constant - np.log(2)).sum()),
            error=integrals.error,
            explanation=[integrals.explanation],
            labels=Labels({"u": ["row"]}, {"row": range(len(clipped))}),
        )

    def compute_predictive_checks(self, data: Any = None) -> list[PredictiveCheck]:
        # The distance from the range of the curve is at most the noise.
        excess = subsample_rows(self._split_data(data)[1]) * self.gain
        names = ("offset", "gain", "noise_var")
        quantity = "their distance from [offset, offset + gain]"
        sum_of_squares = float(excess @ excess) / self.noise_var
        return [PredictiveCheck(quantity, names, sum_of_squares, len(excess))]

    def draw_from_prior(self, data: Any, rng: np.random.Generator) -> tuple[Values, Any]:
        u, x = self._draw_joint(len(self.parse_data(data)), rng)
        return {"u": u}, x

    def log_likelihood(self, values: Values, data: Any) -> Array:
        x, means = self.parse_data(data).values[:, 0], self._compute_mean(values["u"])
        return scipy.stats.norm.logpdf(x, means, np.sqrt(self.noise_var)).sum(axis=-1)

    def plot_fit(self, figure: Figure, data: Any, draws: Values) -> None:
        parsed, axes = self.parse_data(data), figure.subplots()
        u = drawing.thin_rows(drawing.thin_rows(draws["u"], 30).T, 200)
        x = np.broadcast_to(drawing.thin_rows(parsed.values, 200), u.shape)
        label = "draws of u given each x"
        axes.scatter(u, x, s=4, color=drawing.FIT_COLOR, alpha=0.4, linewidths=0, label=label)
        grid = np.linspace(-1, 1, 200)
        axes.plot(grid, self._compute_mean(grid), color=drawing.ACCENT_COLOR, label="E[x | u]")
        drawing.label_axes(axes, "u", parsed.names[0])

    def _compute_mean(self, u: Array) -> Array:
        return self.offset + self.gain * u**2

    def _draw_joint(self, n: int, rng: np.random.Generator) -> tuple[Array, Array]:
        u = 2 * rng.random(n) - 1
        return u, rng.normal(self._compute_mean(u), np.sqrt(self.noise_var))

    def _split_data(self, data: Any) -> tuple[Array, Array]:
        """Split each x, on the scale of u², into its value clipped to [0, 1] and the excess.

        The square of the excess is a constant, and a large one would cause cancellation.
        """
        x = (self.parse_data(data).values[:, 0] - self.offset) / self.gain
        return x.clip(0, 1), x - x.clip(0, 1)
