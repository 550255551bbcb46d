"""A mixture of Gaussians, in one or two dimensions."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import scipy

from truepost import analytic
from truepost.core.types import Array, Seed, Values
from truepost.errors import InputError
from truepost.textbook import Textbook, drawing, hyper, table
from truepost.textbook.types import DataFrame, Figure, PymcModel

from ._mixture.data import LABEL_COLUMN, MAX_COMPONENTS, MixtureData, parse_mixture_data
from ._mixture.em import Prior, fit_pilot
from ._mixture.posterior import (
    MixtureDensity,
    compute_log_likelihood,
    solve_labelled,
    solve_unlabelled,
)
from ._mixture.transform import Components, compute_variables, pack_variables


@dataclass(frozen=True)
class Mixture(Textbook):
    """The weights, means and covariances of a mixture of Gaussians, in one or two dimensions.

        weights ~ Dirichlet(alpha)

    For each component:

        cov ~ InverseWishart(prior_df, prior_df × prior_noise_var)
        mu ~ N(prior_mean, cov / prior_count)

    and for each point:

        k ~ Categorical(weights)
        x ~ N(mu[k], cov[k])

    In one dimension cov is sigma². Unless the data include each point's k, it is marginalized,
    and the components are reported in the order of their means on the first axis.
    """

    layout = "one or two columns of numbers, and optionally one called label"
    sampler_options: ClassVar[dict[str, Any]] = {"draws": 3000, "target_accept": 0.9}

    components: int | None = None
    dimensions: int | None = None
    alpha: float = 2
    prior_mean: hyper.Numbers | None = None
    prior_count: float | None = None
    prior_df: float = 5
    prior_noise_var: hyper.Numbers | None = None

    def __post_init__(self) -> None:
        hyper.require_integer(self, "components", 2, MAX_COMPONENTS)
        hyper.require_integer(self, "dimensions", 1, 2)
        hyper.require_finite(self, "prior_mean", ndim=1)
        hyper.positive(self, "alpha", "prior_count", "prior_df")
        hyper.positive(self, "prior_noise_var", ndim=1)
        if self.dimensions == 2 and self.prior_df <= 1:
            raise InputError(f"prior_df must exceed 1 in 2 dimensions, got {self.prior_df:g}.")

    def simulate(
        self, n: int | None = None, seed: Seed = None, *, labels: bool = False
    ) -> DataFrame:
        """Simulate with equal weights. Further components are shifted copies of the first ones."""
        rng = np.random.default_rng(seed)
        if self.dimensions == 2:
            k = np.arange(self.components or 3)
            mu = np.array([[-5, -5], [5, -5], [0, 5]])[k % 3] + np.outer(k // 3, [20, 0])
            values = {"mu": mu, "cov": np.tile(np.eye(2), (len(k), 1, 1))}
            indices = rng.permutation(np.resize(k, 100 * len(k) if n is None else n))
        else:
            k = np.arange(self.components or 2)
            mu = np.array([1, 9])[k % 2] + 20 * (k // 2)
            values = {"mu": mu, "sigma": np.array([1.3, 3])[k % 2]}
            indices = rng.choice(k, 10_000 if n is None else n)
        points = _draw_points(values, indices, rng)
        return _make_frame(points, ("x", "y")[: points.shape[1]], indices if labels else None)

    def scaled_to(self, data: Any = None) -> Self:
        """prior_noise_var is half the variance of the narrowest large component of an EM fit."""
        parsed = self.parse_data(data)
        points, components = parsed.points, len(parsed.groups) or self.components
        model = hyper.fill(self, dimensions=points.shape[1])
        if not hyper.list_unset(model):
            return model
        noise_var = total_var = np.full(points.shape[1], np.nan)
        distinct_count = min(len(np.unique(column[:100_000])) for column in points.T)
        if distinct_count >= 3 * (components or 2):
            max_components = min(distinct_count // 3, MAX_COMPONENTS)
            fit = fit_pilot(points, parsed.labels, components, max_components)
            large = fit.covs[fit.sizes >= fit.sizes.mean() / 2]
            noise_var = np.diagonal(large, axis1=1, axis2=2).min(axis=0) / 2
            components, total_var = len(fit.sizes), points.var(axis=0)
        model = hyper.fill(model, components=components or 2)
        return hyper.fill(
            model,
            prior_mean=np.squeeze(points.mean(axis=0) + 0 * total_var),
            prior_count=np.min(noise_var / total_var) / 10,
            prior_noise_var=np.squeeze(noise_var),
        )

    def build(self, data: Any = None) -> PymcModel:
        import pymc as pm
        import pytensor.tensor as pt

        from truepost.textbook import priors

        parsed, density = self.parse_data(data), self._build_density(data)
        transform, prior, is_latent = density.transform, density.prior, parsed.labels is None
        labels = parsed.make_labels(transform.components)
        with pm.Model(coords=labels.coords) as model:
            z = priors.declare_unconstrained(transform.size)
            mixture, log_jacobian = transform.constrain(z, pt)
            for name, value in compute_variables(mixture, pt, ordered=is_latent).items():
                pm.Deterministic(name, value, dims=labels.dims[name])
            pm.Potential("prior", _build_log_prior(mixture, prior) + log_jacobian)

            points, counts = pm.Data("points", density.points.T), pm.Data("counts", density.counts)
            terms = mixture.log_weights[:, None] + _build_log_normal(mixture, points, 1)
            if is_latent:
                terms = pt.logsumexp(terms, 0)
            pm.Potential("likelihood", (counts * terms).sum())
            if is_latent:
                log_factor = transform.compute_log_order_factor(z, pt)
                pm.Potential("order", log_factor + scipy.special.gammaln(transform.components + 1))
        return model

    def posterior(self, data: Any = None) -> analytic.Posterior:
        parsed, (components, prior) = self.parse_data(data), self._get_prior(data)
        if parsed.labels is None:
            posterior = solve_unlabelled(parsed.points, components, prior)
        else:
            posterior = solve_labelled(parsed.points, parsed.labels, components, prior)
        return replace(posterior, labels=parsed.make_labels(components))

    def notes(self, data: Any = None) -> list[str]:
        return self.parse_data(data).notes

    def draw_from_prior(self, data: Any, rng: np.random.Generator) -> tuple[Values, Any]:
        import pandas as pd

        parsed, (components, prior) = self.parse_data(data), self._get_prior(data)
        axes = len(prior.mean)
        cov = scipy.stats.invwishart.rvs(prior.df, prior.scatter, components, random_state=rng)
        cov = np.reshape(cov, (components, axes, axes))
        offsets = np.matvec(np.linalg.cholesky(cov), rng.standard_normal((components, axes)))
        mu = prior.mean + offsets / np.sqrt(prior.count)
        values = pack_variables(rng.dirichlet(np.full(components, prior.alpha)), mu, cov)
        indices = rng.choice(components, len(parsed.points), p=values["weights"])
        points = _draw_points(values, indices, rng)
        if parsed.labels is not None:
            labels = pd.Categorical.from_codes(indices, parsed.groups)
            return values, _make_frame(points, parsed.names, labels)
        order = np.argsort(mu[:, 0])
        values = {name: x[order] for name, x in values.items()}
        return values, _make_frame(points, parsed.names, None)

    def log_likelihood(self, values: Values, data: Any) -> Array:
        parsed = self.parse_data(data)
        counts = np.ones(len(parsed.points))
        if parsed.labels is not None:
            counts = parsed.labels == np.arange(len(parsed.groups))[:, None]
        return compute_log_likelihood(values, parsed.points, counts)

    def plot_fit(self, figure: Figure, data: Any, draws: Values) -> None:
        parsed, axes = self.parse_data(data), figure.subplots()
        if "cov" in draws:
            drawing.plot_points(axes, *parsed.points.T)
            mu, cov = (np.concatenate(drawing.thin_rows(draws[x], 25)) for x in ("mu", "cov"))
            drawing.plot_ellipse_draws(axes, mu, cov, 2, "posterior draws, at 2 sd")
            drawing.label_axes(axes, *parsed.names)
            return
        names = "weights", "mu", "sigma"
        weights, mu, sigma = (drawing.thin_rows(draws[name])[..., None] for name in names)
        x = drawing.make_grid(parsed.points[:, 0], margin=np.median(sigma))
        densities = weights * scipy.stats.norm.pdf(x, mu, sigma)
        drawing.plot_histogram(axes, parsed.points[:, 0])
        drawing.plot_band(axes, x, densities.sum(axis=1), "mixture")
        medians = np.median(densities, axis=0)
        lines = axes.plot(x, medians.T, "--", color=drawing.ACCENT_COLOR, linewidth=1)
        lines[0].set_label("components")
        drawing.label_axes(axes, parsed.names[0], "density")

    def parse_data(self, data: Any = None) -> MixtureData:
        return parse_mixture_data(self.given(data), self.components, self.dimensions)

    def _get_prior(self, data: Any) -> tuple[int, Prior]:
        """Return the number of components, and the prior."""
        model: Any = self.scaled_to(data)
        mean = hyper.get_vector(model, "prior_mean", model.dimensions)
        noise_var = hyper.get_vector(model, "prior_noise_var", model.dimensions)
        scale = np.diag(model.prior_df * noise_var)
        return model.components, Prior(model.alpha, mean, model.prior_count, model.prior_df, scale)

    def _build_density(self, data: Any) -> MixtureDensity:
        parsed = self.parse_data(data)
        if parsed.labels is None:
            return MixtureDensity.from_unlabelled(parsed.points, *self._get_prior(data))
        return MixtureDensity.from_labelled(parsed.points, parsed.labels, *self._get_prior(data))


def _build_log_normal(mixture: Components, points: Any, count: float) -> Any:
    """Build the log density, (component, point), of points (axis, point) ~ N(mu, cov / count)."""
    import pytensor.tensor as pt

    offset = points[0] - mixture.means[:, :1]
    squares, axes = (offset * pt.exp(-mixture.log_sds[:, 0, None])) ** 2, 1
    if mixture.slopes is not None:
        residual = points[1] - mixture.means[:, 1:] - mixture.slopes * offset
        squares, axes = squares + (residual * pt.exp(-mixture.log_sds[:, 1, None])) ** 2, 2
    constant = axes / 2 * np.log(count / (2 * np.pi)) - mixture.log_sds.sum(axis=1, keepdims=True)
    return constant - count * squares / 2


def _build_log_prior(mixture: Components, prior: Prior) -> Any:
    """The inverse-Wishart is factored into the two conditional variances and the slope."""
    import pymc as pm
    import pytensor.tensor as pt

    axes, scatter = len(prior.mean), np.diag(prior.scatter)
    alpha = np.full(mixture.log_weights.type.shape, prior.alpha)
    shapes = (prior.df + np.arange(1 - axes, 1)) / 2
    variances = pt.exp(2 * mixture.log_sds)
    terms = [
        pm.logp(pm.Dirichlet.dist(alpha), pt.exp(mixture.log_weights)),
        pm.logp(pm.InverseGamma.dist(shapes, scatter / 2), variances) + pt.log(2 * variances),
        _build_log_normal(mixture, prior.mean[:, None], prior.count),
    ]
    if mixture.slopes is not None:
        slope_sds = pt.exp(mixture.log_sds[:, 1:]) / np.sqrt(scatter[0])
        terms.append(pm.logp(pm.Normal.dist(0, slope_sds), mixture.slopes))
    return sum(term.sum() for term in terms)


def _draw_points(values: Values, indices: Array, rng: np.random.Generator) -> Array:
    """Draw a point from each component in `indices`. The result is shaped (point, axis)."""
    if "sigma" in values:
        return rng.normal(values["mu"][indices], values["sigma"][indices])[:, None]
    choleskys = np.linalg.cholesky(values["cov"])[indices]
    return values["mu"][indices] + np.matvec(choleskys, rng.standard_normal((len(indices), 2)))


def _make_frame(points: Array, names: tuple[str, ...], labels: Any) -> DataFrame:
    frame = table.make_frame(points, names)
    return frame if labels is None else frame.assign(**{LABEL_COLUMN: labels})
