"""An ellipse, from points whose angles are latent."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import scipy
from numpy.typing import ArrayLike

from truepost import analytic
from truepost.core.labels import Labels
from truepost.core.types import Array, Seed, Values
from truepost.textbook import TabularTextbook, hyper, table
from truepost.textbook.types import DataFrame, Figure, PymcModel

from ._batching import map_batches
from ._ellipse.likelihood import compute_log_density
from ._ellipse.plotting import plot_ellipse_fit
from ._ellipse.transform import EllipseTransform

# The noise floor of data that are not rounded, as a fraction of `radius_prior_sd`.
_MIN_RELATIVE_NOISE = 1e-6
# The prior sd of log sigma, whose central 95% interval then spans four orders of magnitude.
LOG_NOISE_PRIOR_SD = 2.5
# Fewer points do not determine a general ellipse, so they cannot set the prior.
_MIN_POINT_COUNT = 5
# Values are on a grid if their differences are within this many steps of a multiple of the step.
_GRID_TOLERANCE = 1e-3
# The candidate steps are the smallest difference divided by each of these.
_STEP_DIVISORS = np.arange(1, 21)


@dataclass(frozen=True)
class NoisyEllipse(TabularTextbook):
    """The center, radii and noise of an ellipse, from points at latent angles.

    On each axis:

        mu ~ N(prior_mean, prior_var)
        s ~ HalfNormal(radius_prior_sd)
        sigma ~ noise_floor_sd + LogNormal(log prior_noise_sd, 2.5)

    and for each point:

        w ~ Uniform(0, 2π)
        (x, y) = mu + (s₁ cos w, s₂ sin w) + (sigma₁ ε₁, sigma₂ ε₂),  ε ~ N(0, I)

    Each angle is marginalized. The noise floor defaults to the data's rounding error.
    """

    layout = "two columns, x and y"
    column_roles = ("x", "y")
    # Every point needs an integral in every evaluation of the likelihood.
    min_rows, max_rows = 1, 10_000
    sampler_options: ClassVar[dict[str, Any]] = {"draws": 2000, "target_accept": 0.95}

    prior_mean: hyper.Numbers | None = None
    prior_var: hyper.Numbers | None = None
    radius_prior_sd: hyper.Numbers | None = None
    prior_noise_sd: hyper.Numbers | None = None
    noise_floor_sd: hyper.Numbers | None = None

    def __post_init__(self) -> None:
        hyper.require_finite(self, "prior_mean", ndim=1)
        hyper.positive(
            self, "prior_var", "radius_prior_sd", "prior_noise_sd", "noise_floor_sd", ndim=1
        )

    def simulate(
        self,
        n: int = 100,
        seed: Seed = None,
        *,
        mu: ArrayLike = (5, 5),
        s: ArrayLike = (1, 3),
        sigma: ArrayLike = (0.1, 0),
    ) -> DataFrame:
        points = _draw_points(mu, s, sigma, n, np.random.default_rng(seed))
        return table.make_frame(points, ["x", "y"])

    def example(self) -> DataFrame:
        import pandas as pd

        return pd.read_csv(Path(__file__).parent / "data" / "ellipse.csv")

    def scaled_to(self, data: Any = None) -> Self:
        points = self.parse_data(data).values
        has_enough = len(points) >= _MIN_POINT_COUNT
        sd = np.where(has_enough & (np.ptp(points, axis=0) > 0), points.std(axis=0), np.nan)
        model = hyper.fill(
            self,
            prior_mean=np.where(has_enough, points.mean(axis=0), np.nan),
            prior_var=(2 * sd) ** 2,
            radius_prior_sd=2 * sd,
            prior_noise_sd=sd / 100,
        )
        rounding = [_estimate_rounding_sd(column) if has_enough else 0 for column in points.T]
        min_floor = _MIN_RELATIVE_NOISE * hyper.get_vector(model, "radius_prior_sd", 2)
        return hyper.fill(model, noise_floor_sd=np.maximum(rounding, min_floor))

    def build(self, data: Any = None) -> PymcModel:
        import pymc as pm
        import pytensor.tensor as pt

        from truepost.textbook import priors

        from ._ellipse.likelihood_op import EllipseLogDensity

        def logp(points: Any, mu: Any, s: Any, sigma: Any) -> Any:
            mu, s, sigma = (pt.flatten(parameter) for parameter in (mu, s, sigma))
            return EllipseLogDensity()((points - mu) / sigma, s / sigma) - pt.log(sigma).sum()

        parsed = self.parse_data(data)
        mean, var, radius_sd, noise_sd, floor = self._get_prior(data)
        transform = EllipseTransform.from_points(parsed.values, floor, noise_sd)
        with pm.Model(coords={"axis": parsed.names}) as model:
            mu, s, sigma, log_jacobian = transform.constrain(priors.declare_unconstrained(6), pt)
            for name, value in {"mu": mu, "s": s, "sigma": sigma}.items():
                pm.Deterministic(name, value, dims="axis")
            prior = (
                pm.logp(pm.Normal.dist(mean, np.sqrt(var)), mu)
                + pm.logp(pm.HalfNormal.dist(radius_sd), s)
                + pm.logp(pm.LogNormal.dist(np.log(noise_sd), LOG_NOISE_PRIOR_SD), sigma - floor)
            )
            pm.Potential("prior", prior.sum() + log_jacobian)
            points = pm.Data("data", parsed.values)
            pm.CustomDist(
                "points", mu, s, sigma, logp=logp, signature="(a),(a),(a)->(a)", observed=points
            )
        return model

    def posterior(self, data: Any = None) -> analytic.Posterior:
        parsed = self.parse_data(data)
        mean, var, radius_sd, noise_sd, floor = self._get_prior(data)
        transform = EllipseTransform.from_points(parsed.values, floor, noise_sd)

        def compute_variables(z: Array) -> Values:
            return dict(zip(("mu", "s", "sigma"), transform.constrain(z), strict=False))

        def log_density(z: Array) -> Array:
            mu, s, sigma, log_jacobian = transform.constrain(z)
            prior = (
                scipy.stats.norm.logpdf(mu, mean, np.sqrt(var))
                + scipy.stats.halfnorm.logpdf(s, scale=radius_sd)
                + scipy.stats.lognorm.logpdf(sigma, LOG_NOISE_PRIOR_SD, floor, noise_sd)
            )
            likelihood = _compute_log_likelihood(parsed.values, mu, s, sigma)
            return prior.sum(axis=1) + log_jacobian + likelihood

        posterior = analytic.importance_sample(
            log_density, np.zeros(6), compute_variables, seed=0, effective_size=10_000
        )
        return replace(
            posterior,
            explanation=["Each point's angle is marginalized.", *posterior.explanation],
            labels=Labels(dict.fromkeys(posterior.names, ("axis",)), {"axis": parsed.names}),
        )

    def draw_from_prior(self, data: Any, rng: np.random.Generator) -> tuple[Values, Any]:
        parsed = self.parse_data(data)
        mean, var, radius_sd, noise_sd, floor = self._get_prior(data)
        mu, s = rng.normal(mean, np.sqrt(var)), np.abs(rng.normal(0, radius_sd))
        sigma = floor + rng.lognormal(np.log(noise_sd), LOG_NOISE_PRIOR_SD)
        points = _draw_points(mu, s, sigma, len(parsed), rng)
        return {"mu": mu, "s": s, "sigma": sigma}, table.make_frame(points, parsed.names)

    def log_likelihood(self, values: Values, data: Any) -> Array:
        points = self.parse_data(data).values
        return _compute_log_likelihood(points, values["mu"], values["s"], values["sigma"])

    def plot_fit(self, figure: Figure, data: Any, draws: Values) -> None:
        plot_ellipse_fit(figure, self.parse_data(data), draws)

    def _get_prior(self, data: Any) -> list[Array]:
        """Return the hyperparameters in field order, each shaped (axis,)."""
        model = self.scaled_to(data) if hyper.list_unset(self) else self
        return [hyper.get_vector(model, name, 2) for name in model.hyperparameters]


def _estimate_rounding_sd(column: Array) -> float:
    """Return the sd of the rounding error if the values lie on a grid, and otherwise 0."""
    # Large differences are excluded, since they would magnify the error in the step.
    differences = np.sort(np.diff(np.unique(column)))[:100]
    if not len(differences):
        return 0.0
    steps = differences[0] / _STEP_DIVISORS
    multiples = differences / steps[:, None]
    is_grid = (np.abs(multiples - multiples.round()) < _GRID_TOLERANCE).all(axis=1)
    return float(steps[is_grid][0] / np.sqrt(12)) if is_grid.any() else 0.0


def _draw_points(mu: Any, s: Any, sigma: Any, n: int, rng: np.random.Generator) -> Array:
    w = rng.uniform(0, 2 * np.pi, n)
    return mu + s * np.column_stack([np.cos(w), np.sin(w)]) + sigma * rng.standard_normal((n, 2))


def _compute_log_likelihood(points: Array, mu: Array, s: Array, sigma: Array) -> Array:
    def compute_batch(mu: Array, s: Array, sigma: Array) -> Array:
        terms = compute_log_density((points - mu[:, None]) / sigma[:, None], (s / sigma)[:, None])
        return terms.sum(axis=1) - len(points) * np.log(sigma).sum(axis=1)

    return map_batches(compute_batch, 4 * len(points), mu, s, sigma)
