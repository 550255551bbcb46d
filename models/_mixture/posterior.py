"""The posterior of a Gaussian mixture: in closed form given the labels, and numerically without."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import scipy

from truepost import analytic
from truepost.core.types import Array, Values
from truepost.errors import NoExactPosterior

from .._batching import map_batches
from .em import Fit, Prior, bin_points, compute_log_normal, log_sum_components, run_em, search_modes
from .transform import Components, MixtureTransform, compute_variables, pack_variables

# These bound the cost of the reference: points times components, and the modes that it covers.
MAX_TERMS = 100_000
_MAX_MODES = 6
# The tolerance on the log likelihood of the binned points, and the draws at which it is checked.
_BINNING_TOLERANCE, _PROBE_COUNT = 0.01, 30


@dataclass(frozen=True)
class MixtureDensity:
    """The unnormalized posterior, with a transform centered on its dominant mode.

    Weighted `points`, shaped (point, axis), replace the data. `counts` is shaped (point,), or
    (component, point) if the labels are observed.
    """

    prior: Prior
    points: Array
    counts: Array
    transform: MixtureTransform
    modes: Sequence[Fit] = ()

    @classmethod
    def from_labelled(cls, points: Array, labels: Array, components: int, prior: Prior) -> Self:
        """Replace each component's data by sigma points of equal count, mean and scatter."""
        axes = points.shape[1]
        sigma_points = np.tile(prior.mean, (components, 2 * axes, 1))
        for k in np.unique(labels):
            members = points[labels == k]
            sigma_points[k] = mean = members.mean(axis=0)
            cholesky = np.linalg.qr(members - mean, mode="r") * np.sqrt(axes / len(members))
            sigma_points[k, : 2 * len(cholesky)] += np.vstack([cholesky, -cholesky])
        sizes = np.bincount(labels, minlength=components)
        counts = np.repeat(np.diag(sizes / (2 * axes)), 2 * axes, axis=1)
        points = sigma_points.reshape(-1, axes)
        fit = Fit.maximize(points, counts, prior)
        return cls(prior, points, counts, MixtureTransform.from_fit(fit, prior))

    @classmethod
    def from_unlabelled(cls, points: Array, components: int, prior: Prior) -> Self:
        fits, log_likelihoods = search_modes(points, components, prior)
        distinct = np.unique(-log_likelihoods.round(), return_index=True)[1]
        fits = fits[distinct[:_MAX_MODES]]
        min_var = min(fits.covs[..., 0, 0].min(), prior.scatter[0, 0] / prior.df)
        points, counts = bin_points(points, np.sqrt(min_var))
        memberships = fits.assign_points(points, prior.alpha)[0] * counts
        fits, _ = run_em(points, counts, memberships, prior)
        # Log odds are taken against the first component, so that is the largest.
        modes = [fits[i][np.argsort(-sizes)] for i, sizes in enumerate(fits.sizes)]
        densities = [
            cls(prior, points, counts, MixtureTransform.from_fit(mode, prior), modes)
            for mode in modes
        ]
        origin = np.zeros((1, densities[0].transform.size))
        return max(densities, key=lambda density: density.compute_log_density(origin)[0])

    def compute_log_density(self, z: Array) -> Array:
        """Compute the joint density of the data and z (batch, size), with no order constraint."""
        mixture, log_jacobian = self.transform.constrain(z)
        mixtures = mixture.log_weights, mixture.means, _compute_whiteners(mixture)
        likelihood = _sum_log_likelihood(self.points, self.counts, *mixtures)
        return _compute_log_prior(mixture, self.prior) + log_jacobian + likelihood


def compute_log_likelihood(values: Values, points: Array, counts: Array) -> Array:
    """`values` are shaped (batch, ...), and `counts` is as in `MixtureDensity`."""
    if "cov" in values:
        means, choleskys = values["mu"], np.linalg.cholesky(values["cov"])
    else:
        means, choleskys = values["mu"][..., None], values["sigma"][..., None, None]
    log_weights, whiteners = np.log(values["weights"]), np.linalg.inv(choleskys)
    return _sum_log_likelihood(points, counts, log_weights, means, whiteners)


def _sum_log_likelihood(points: Array, counts: Array, *mixtures: Array) -> Array:
    def compute_batch(log_weights: Array, means: Array, whiteners: Array) -> Array:
        log_terms = log_weights[..., None] + compute_log_normal(points, means, whiteners)
        if counts.ndim == 1:
            return log_sum_components(log_terms) @ counts
        return (log_terms * counts).sum(axis=(1, 2))

    return map_batches(compute_batch, len(points) * mixtures[0].shape[1], *mixtures)


def solve_unlabelled(points: Array, components: int, prior: Prior) -> analytic.Posterior:
    """Run importance sampling, with the components ordered by their mean on the first axis."""
    density = MixtureDensity.from_unlabelled(points, components, prior)
    transform = density.transform
    if len(density.points) * components > MAX_TERMS:
        raise NoExactPosterior(
            f"With {components} components and no labels, the reference takes at most "
            f"{MAX_TERMS // components:,} distinct points, got {len(density.points):,}."
        )

    def log_density(z: Array) -> Array:
        log_joint = density.compute_log_density(z) + transform.compute_log_order_factor(z)
        return log_joint + scipy.special.gammaln(components + 1)

    def constrain(z: Array) -> Values:
        return compute_variables(transform.constrain(z)[0], ordered=True)

    starts = [transform.unconstrain(mode, prior) for mode in density.modes]
    # EM has already searched for the modes, at a much lower cost.
    posterior = analytic.importance_sample(log_density, starts, constrain, seed=0, search=False)

    probes = posterior.sample(_PROBE_COUNT, seed=0)
    exact = compute_log_likelihood(probes, points, np.ones(len(points)))
    error = np.abs(compute_log_likelihood(probes, density.points, density.counts) - exact).max()
    if not error < _BINNING_TOLERANCE:
        raise NoExactPosterior(
            f"A component is too narrow: binning error {error:.2g} exceeds {_BINNING_TOLERANCE}."
        )
    method = "Each point's label is marginalized, and the components are ordered by their means."
    return replace(posterior, explanation=[method, *posterior.explanation])


def solve_labelled(
    points: Array, labels: Array, components: int, prior: Prior
) -> analytic.Posterior:
    """Compute Dirichlet weights, and an independent normal-inverse-Wishart for each component."""
    sizes = np.bincount(labels, minlength=components)
    weights = analytic.dirichlet(sizes, prior.alpha, ordered=True)
    parts = [
        analytic.normal_inverse_wishart(
            points[labels == k],
            prior_mean=prior.mean,
            prior_count=prior.count,
            prior_df=prior.df,
            prior_scale=prior.scatter,
        )
        for k in range(components)
    ]
    marginals = {"weights": weights.marginal("theta")}
    if points.shape[1] == 1:
        mean, count, df, scale = (
            np.ravel([part.parameters[name] for part in parts])
            for name in ("mean", "count", "df", "scale")
        )
        marginals["mu"] = analytic.Standard(scipy.stats.t, df, mean, np.sqrt(scale / (count * df)))
        marginals["sigma"] = analytic.SquareRoot(df / 2, scale / 2)
    else:
        for name in ("mu", "cov"):
            marginals[name] = analytic.Stacked([part.marginal(name) for part in parts])

    def draw(n: int, rng: np.random.Generator) -> Values:
        draws = [part.draw(n, rng) for part in parts]
        mu, cov = (np.stack([x[name] for x in draws], axis=1) for name in ("mu", "cov"))
        return pack_variables(weights.draw(n, rng)["theta"], mu, cov)

    return analytic.Posterior(
        marginals,
        draw,
        log_evidence=sum(part.log_evidence or 0 for part in (weights, *parts)),
        explanation=["Given the labels: Dirichlet weights, and normal-inverse-Wishart components."],
    )


def _compute_whiteners(mixture: Components) -> Array:
    """Return the inverse Cholesky factors, shaped (..., component, axis, axis)."""
    whiteners = np.exp(-mixture.log_sds)[..., None] * np.eye(mixture.means.shape[-1])
    if mixture.slopes is not None:
        whiteners[..., 1:, 0] = -mixture.slopes * np.exp(-mixture.log_sds[..., 1:])
    return whiteners


def _compute_log_prior(mixture: Components, prior: Prior) -> Array:
    components, axes = mixture.means.shape[-2:]
    whiteners, log_det = _compute_whiteners(mixture), 2 * mixture.log_sds.sum(axis=-1)
    dirichlet = (prior.alpha - 1) * mixture.log_weights - scipy.special.gammaln(prior.alpha)
    mean_whiteners = np.sqrt(prior.count) * whiteners
    normal = compute_log_normal(prior.mean[None], mixture.means, mean_whiteners)[..., 0]
    trace = (whiteners @ prior.scatter * whiteners).sum(axis=(-2, -1))
    inverse_wishart = (
        prior.df * np.linalg.slogdet(prior.scatter / 2)[1] - (prior.df + axes + 1) * log_det - trace
    ) / 2 - scipy.special.multigammaln(prior.df / 2, axes)
    # From the log sds and the slope to the covariance.
    log_jacobian = axes * np.log(2) + 2 * mixture.log_sds @ np.arange(axes, 0, -1)
    terms = dirichlet + normal + inverse_wishart + log_jacobian
    return terms.sum(axis=-1) + scipy.special.gammaln(components * prior.alpha)
