"""An ellipse, from points whose angles are known."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import scipy

from truepost import analytic
from truepost.core.types import Array, Seed, Values
from truepost.textbook import TabularTextbook, hyper, regression, table
from truepost.textbook.types import DataFrame, Figure, PymcModel

from ._ellipse.plotting import plot_ellipse_fit


@dataclass(frozen=True)
class NoisyEllipseAngles(TabularTextbook):
    """The center, radii and noise of an ellipse, from points with observed angles w.

        each sigma² ~ InverseGamma(prior_df / 2, prior_df * prior_noise_var / 2)
        mu ~ N(prior_mu, sigma² / prior_count),  s ~ N(prior_s, sigma² / prior_count)
        each point ~ N(mu + (s₁ cos w, s₂ sin w), diag(sigma²))

    Each axis is then a linear regression, with a normal-inverse-gamma posterior.
    """

    prior_mu: hyper.Numbers | None = None
    prior_s: hyper.Numbers | None = None
    prior_count: float = regression.WEAK_PRIOR_COUNT
    prior_df: float = 2.0
    prior_noise_var: hyper.Numbers | None = None

    layout = "columns x, y and w, the angle in radians"
    column_roles = ("x", "y", "w|angle")

    def __post_init__(self) -> None:
        hyper.require_finite(self, "prior_mu", "prior_s", ndim=1)
        hyper.require_non_negative(self, "prior_count")
        regression.validate_noise_prior(self, ndim=1)

    def simulate(
        self,
        n: int = 100,
        seed: Seed = None,
        mu: Any = (5, 5),
        s: Any = (1, 3),
        sigma: Any = (0.1, 0.1),
    ) -> DataFrame:
        rng = np.random.default_rng(seed)
        w = rng.uniform(0, 2 * np.pi, n)
        x, y = rng.normal(mu + s * np.column_stack([np.cos(w), np.sin(w)]), sigma).T
        return table.make_frame({"x": x, "y": y, "w": w})

    def build(self, data: Any = None) -> PymcModel:
        import pymc as pm

        from truepost.textbook import priors

        if not (self.prior_df and self.prior_count):
            regression.require_posterior(self, data)
        parsed, axis_priors = self.parse_data(data), self._get_priors(data)
        likelihoods = [priors.LinearLikelihood(*axis) for axis in _split_axes(parsed)]
        whitenings = [
            likelihood.build_whitening(prior.mean, prior.count)
            for likelihood, prior in zip(likelihoods, axis_priors, strict=True)
        ]
        means = np.column_stack([prior.mean for prior in axis_priors])
        with pm.Model(coords={"axis": parsed.names[:2]}) as model:
            noise_vars = [prior.noise_var for prior in axis_priors]
            sigma = priors.declare_sd("sigma", self.prior_df, noise_vars, dims="axis")
            for i, name in enumerate(["mu", "s"]):
                transform = priors.build_elementwise_transform(whitenings, i)
                options = {"default_transform": transform, "dims": "axis"}
                priors.declare_normal(name, means[i], self.prior_count, sigma, **options)
            for i, name in enumerate("xy"):
                likelihoods[i].declare_observed(
                    name, pm.math.stack([model.mu[i], model.s[i]]), sigma[i]
                )
        return model

    def posterior(self, data: Any = None) -> analytic.Posterior:
        parsed = self.parse_data(data)
        axes = [
            analytic.linear_model_unknown_noise(
                *axis, **{f"prior_{name}": value for name, value in vars(prior).items()}
            )
            for axis, prior in zip(_split_axes(parsed), self._get_priors(data), strict=True)
        ]
        mean, scale, df, noise_var = (
            np.stack([axis.parameters[name] for axis in axes], axis=-1)
            for name in ("mean", "scale", "df", "noise_var")
        )

        def draw(n: int, rng: np.random.Generator) -> Values:
            draws = [axis.draw(n, rng) for axis in axes]
            beta, sigma = (np.stack([x[name] for x in draws], -1) for name in ("beta", "sigma"))
            return {"mu": beta[:, 0], "s": beta[:, 1], "sigma": sigma}

        first, second = (axis.log_evidence for axis in axes)
        return analytic.Posterior(
            {
                "mu": analytic.Standard(scipy.stats.t, df, mean[0], scale[0]),
                "s": analytic.Standard(scipy.stats.t, df, mean[1], scale[1]),
                "sigma": analytic.SquareRoot(df / 2, df * noise_var / 2),
            },
            draw,
            log_evidence=None if first is None or second is None else first + second,
            explanation=["Normal-inverse-gamma on each axis."],
        ).labelled(dict.fromkeys(["mu", "s", "sigma"], ("axis",)), {"axis": parsed.names[:2]})

    def scaled_to(self, data: Any = None) -> Self:
        if not hyper.list_unset(self):
            return self
        axes = _split_axes(self.parse_data(data))
        fits = [regression.NormalInverseGamma.from_data(*axis, self.prior_df) for axis in axes]
        mu, s = np.column_stack([fit.mean for fit in fits])
        return hyper.fill(self, prior_mu=mu, prior_s=s, prior_noise_var=[f.noise_var for f in fits])

    def draw_from_prior(self, data: Any, rng: np.random.Generator) -> tuple[Values, Any]:
        draws = [prior.draw_parameters(rng) for prior in self._get_priors(data)]
        coefficients, variances = zip(*draws, strict=True)
        (mu, s), sigma = np.column_stack(coefficients), np.sqrt(variances)
        points = self.simulate(len(self.parse_data(data)), rng, mu, s, sigma)
        return {"mu": mu, "s": s, "sigma": sigma}, points

    def log_likelihood(self, values: Values, data: Any) -> Array:
        coefficients = np.stack([values["mu"], values["s"]], axis=-1)
        x, y = (
            regression.compute_log_likelihood(*axis, coefficients[:, i], values["sigma"][:, i] ** 2)
            for i, axis in enumerate(_split_axes(self.parse_data(data)))
        )
        return x + y

    def plot_fit(self, figure: Figure, data: Any, draws: Values) -> None:
        plot_ellipse_fit(figure, self.parse_data(data), draws)

    def _get_priors(self, data: Any) -> list[regression.NormalInverseGamma]:
        scaled = self.scaled_to(data)
        names, count = ("prior_mu", "prior_s", "prior_noise_var"), np.full(2, self.prior_count)
        return [
            regression.NormalInverseGamma(row[:2], count, self.prior_df, row[2])
            for row in np.column_stack([hyper.get_vector(scaled, name, 2) for name in names])
        ]


def _split_axes(parsed: table.Table) -> list[tuple[Array, Array]]:
    """Return the design matrix and the response of each axis."""
    x, y, w = parsed.values.T
    return [(np.vander(np.cos(w), 2, True), x), (np.vander(np.sin(w), 2, True), y)]
