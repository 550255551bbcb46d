"""A line through the origin, with latent positions and heteroscedastic noise."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import scipy
from numpy.typing import ArrayLike

from truepost import analytic
from truepost.core.types import Array, Seed, Values
from truepost.textbook import TabularTextbook, drawing, hyper, regression, table
from truepost.textbook.types import DataFrame, Figure, PymcModel

from ._batching import map_batches

# The integral over each u spans this many sds of its integrand, with these midpoint-rule nodes.
_HALF_WIDTH = 5.5
_MIDPOINTS = (np.arange(14) + 0.5) / 14
# exp is negligible beside 1 below this, and slow where it underflows.
_MIN_EXPONENT = -40
# Points whose relative scatter across their principal axis is smaller are collinear.
_MIN_RELATIVE_WIDTH = 1e-12


@dataclass(frozen=True)
class ScaledLine(TabularTextbook):
    """A line through the origin, from points at latent positions along it.

        theta ~ N(0, prior_var I)
        sigma² ~ InverseGamma(prior_df / 2, prior_df * prior_noise_var / 2)
        for each point, w ~ Uniform(0, 1) and u = cos 2πw
        x ~ N(theta u, (sigma u)² I)

    Each u is marginalized. The sign of theta is not identified, so theta is reported with a
    positive element for the column that has the larger mean square.
    """

    prior_var: float | None = None
    prior_df: float = 1.0
    prior_noise_var: float | None = None

    layout = "two columns, x and y"
    column_roles = ("x", "y")
    # Every point needs an integral in every evaluation of the likelihood.
    min_rows, max_rows = 1, 2_000

    def __post_init__(self) -> None:
        hyper.positive(self, "prior_var", "prior_df", "prior_noise_var")

    def simulate(
        self, n: int = 100, seed: Seed = None, *, theta: ArrayLike = (3, -1), sigma: float = 0.8
    ) -> DataFrame:
        points = _draw_points(np.asarray(theta), sigma, n, np.random.default_rng(seed))
        return table.make_frame(points, ["x", "y"])

    def scaled_to(self, data: Any = None) -> Self:
        if not hyper.list_unset(self):
            return self
        points = self.parse_data(data).values
        _, length, width = _estimate_geometry(points)
        is_determined = len(points) >= 3 and width > _MIN_RELATIVE_WIDTH * length
        return hyper.fill(
            self,
            prior_var=(3 * length) ** 2 if is_determined else np.nan,
            prior_noise_var=width**2 / 2 if is_determined else np.nan,
        )

    def build(self, data: Any = None) -> PymcModel:
        import pymc as pm

        from truepost.textbook import priors

        from ._symmetry_transforms import HalfPlaneTransform

        parsed, (prior_var, noise_var) = self.parse_data(data), self._get_prior(data)
        axis, length, width = _estimate_geometry(parsed.values)
        scale = max(width, np.sqrt(noise_var)) / np.sqrt(len(parsed))
        positive = np.eye(2)[_find_dominant_column(parsed.values)]
        transform = HalfPlaneTransform(axis, length, positive, scale)
        with pm.Model(coords={"axis": parsed.names}) as model:
            theta = pm.Normal(
                "theta", 0, np.sqrt(prior_var), dims="axis", default_transform=transform
            )
            sigma = priors.declare_sd("sigma", self.prior_df, noise_var)
            points = pm.Data("data", parsed.values)
            pm.CustomDist(
                "points", theta, sigma, logp=_build_logp, signature="(a),()->(a)", observed=points
            )
        return model

    def posterior(self, data: Any = None) -> analytic.Posterior:
        parsed, (prior_var, noise_var) = self.parse_data(data), self._get_prior(data)
        points, positive = parsed.values, _find_dominant_column(parsed.values)
        shape, scale = self.prior_df / 2, self.prior_df * noise_var / 2
        # One factor of 2 is for the mode at -theta, and one is the Jacobian of log sigma.
        constant = np.log(4 / (2 * np.pi * prior_var)) + shape * np.log(scale)
        constant -= scipy.special.gammaln(shape)
        axis, length, width = _estimate_geometry(points)
        softness = np.sqrt(width**2 + noise_var) / 4

        def softplus(z: Array) -> Array:
            """Map to positive numbers, linearly except near 0, so that ridges stay straight."""
            return softness * np.logaddexp(0, z / softness)

        def invert_softplus(x: Array) -> Array:
            return x + softness * np.log(-np.expm1(-x / softness))

        def constrain(z: Array) -> Values:
            theta = z[:, :2].copy()
            theta[:, positive] = softplus(z[:, positive])
            return {"theta": theta, "sigma": np.exp(z[:, 2])}

        def log_density(z: Array) -> Array:
            theta, sigma = constrain(z).values()
            prior = constant - (theta**2).sum(axis=1) / (2 * prior_var)
            prior -= 2 * shape * z[:, 2] + scale / sigma**2
            log_jacobian = scipy.special.log_expit(z[:, positive] / softness)
            return prior + log_jacobian + _compute_log_likelihood(points, theta, sigma)

        initial_point = [*length * axis * np.sign(axis[positive]), np.log(4 * softness)]
        names = ["theta[0]", "theta[1]", "sigma"]
        integral = analytic.integrate(log_density, initial_point, names=names)
        elements = [integral.marginal(0), integral.marginal(1)]
        elements[positive] = integral.marginal(positive, softplus, invert_softplus)
        marginals = {
            "theta": analytic.Stacked(elements),
            "sigma": integral.marginal(2, np.exp, np.log),
        }
        posterior = integral.posterior(marginals, lambda n, rng: constrain(integral.draw(n, rng)))
        posterior.explanation = ["Each point's u is marginalized.", *posterior.explanation]
        return posterior.labelled({"theta": ["axis"]}, {"axis": parsed.names})

    def parse_data(self, data: Any = None) -> table.Table:
        parsed = super().parse_data(data)
        expected = "valid where x is 0 too: the density is infinite at the origin"
        parsed.require(1, parsed.values.any(axis=1), expected)
        return parsed

    def draw_from_prior(self, data: Any, rng: np.random.Generator) -> tuple[Values, Any]:
        prior_var, noise_var = self._get_prior(data)
        theta = rng.normal(0, np.sqrt(prior_var), 2)
        sigma = np.sqrt(regression.draw_variance(self.prior_df, noise_var, rng))
        points = _draw_points(theta, sigma, len(self.parse_data(data)), rng)
        theta *= np.sign(theta[_find_dominant_column(points)])
        return {"theta": theta, "sigma": np.array(sigma)}, points

    def log_likelihood(self, values: Values, data: Any) -> Array:
        points = self.parse_data(data).values
        return _compute_log_likelihood(points, values["theta"], values["sigma"])

    def plot_fit(self, figure: Figure, data: Any, draws: Values) -> None:
        parsed, axes = self.parse_data(data), figure.subplots()
        drawing.plot_points(axes, *parsed.values.T)
        for i, theta in enumerate(drawing.thin_rows(draws["theta"], 40)):
            axes.plot(*np.outer(theta, [-1, 1]), **drawing.make_draw_style(i, "θ u, from draws"))
        theta, noise = draws["theta"].mean(axis=0), np.median(draws["sigma"]) ** 2 * np.eye(2)
        for u in (-1, -0.5, 0.5, 1):
            name = "2 sd of noise at u = ±0.5, ±1" if u == 1 else None
            style = {"color": drawing.ACCENT_COLOR, "linestyle": ":", "label": name}
            drawing.plot_ellipse(axes, u * theta, u**2 * noise, radius=2, **style)
        drawing.label_axes(axes, *parsed.names)

    def _get_prior(self, data: Any) -> list[float]:
        scaled = self.scaled_to(data).hyperparameters
        return [scaled["prior_var"], scaled["prior_noise_var"]]


def _draw_points(theta: Array, sigma: float, n: int, rng: np.random.Generator) -> Array:
    u = np.cos(2 * np.pi * rng.random((n, 1)))
    return rng.normal(theta * u, sigma * np.abs(u))


def _estimate_geometry(points: Array) -> tuple[Array, float, float]:
    """Return the principal axis, and moment estimates of |theta| and sigma."""
    axes = np.linalg.svd(np.linalg.qr(points, mode="r"))[2]
    along, across = axes @ points.T
    length = min(np.sqrt(2 * np.mean(along**2)), np.abs(along).max())
    return axes[0], float(length), float(np.sqrt(2 * np.mean(across**2)))


def _find_dominant_column(points: Array) -> int:
    return int((points**2).sum(axis=0).argmax())


def _compute_log_likelihood(points: Array, theta: Array, sigma: Array) -> Array:
    """Marginalize each u, for `theta` shaped (batch, 2) and `sigma` shaped (batch,).

    x / u ~ N(theta, sigma² I) lies on the line through x. In units of sigma, let x be at distance
    rho, and theta lie m along that line and p across it. With r = rho / |u| = hypot(rho, q),

        density = exp(-p² / 2) / (2π² sigma |x|) ∫ exp(-(r - m)² / 2) + exp(-(r + m)² / 2) dq

    over q > 0. The integrand is smooth and even in q, so the midpoint rule converges exponentially.
    """
    norms = np.hypot(*points.T)
    along = (points / norms[:, None]).T
    across = np.array([-along[1], along[0]])

    def compute_batch(theta: Array, sigma: Array) -> Array:
        scaled = theta / sigma[:, None]
        rho, m, p = norms / sigma[:, None], np.abs(scaled @ along), scaled @ across
        min_distance = np.maximum(rho - m, 0)
        limits = np.maximum(m - _HALF_WIDTH, rho), m + np.hypot(min_distance, _HALF_WIDTH)
        low, high = (np.sqrt((r - rho) * (r + rho)) for r in limits)
        width, rho_squared, exponent_rate, total = high - low, rho**2, -2 * m, np.zeros(rho.shape)
        for midpoint in _MIDPOINTS:
            r = np.sqrt((low + width * midpoint) ** 2 + rho_squared)
            mirror_factor = 1 + np.exp(np.maximum(exponent_rate * r, _MIN_EXPONENT))
            # Each term is relative to the largest, so that none underflows.
            total += np.exp((min_distance**2 - (r - m) ** 2) / 2) * mirror_factor
        return (np.log(total * width / len(_MIDPOINTS)) - (min_distance**2 + p**2) / 2).sum(axis=1)

    log_normalizer = len(points) * np.log(2 * np.pi**2 * sigma) + np.log(norms).sum()
    return map_batches(compute_batch, 4 * len(points), theta, sigma) - log_normalizer


def _build_logp(points: Any, theta: Any, sigma: Any) -> Any:
    """Build the same integral for PyMC. It is separate code, so that each tests the other."""
    import pytensor.tensor as pt
    from pytensor.gradient import disconnected_grad

    theta, sigma = pt.flatten(theta), pt.flatten(sigma)[0]
    x, y = points[:, 0], points[:, 1]
    norm = pt.sqrt(x**2 + y**2)
    rho = norm / sigma
    m = pt.abs(x * theta[0] + y * theta[1]) / (norm * sigma)
    p = (x * theta[1] - y * theta[0]) / (norm * sigma)
    # The integrand vanishes at the limits, so the gradient through them is 0.
    min_distance = disconnected_grad(pt.maximum(rho - m, 0))
    limits = pt.maximum(m - _HALF_WIDTH, rho), m + pt.sqrt(min_distance**2 + _HALF_WIDTH**2)
    # JAX differentiates the limits regardless, and a square root has no derivative at 0.
    squares = [(r - rho) * (r + rho) for r in limits]
    low, high = (disconnected_grad(pt.sqrt(pt.maximum(square, 1e-30))) for square in squares)
    r = pt.sqrt((low + (high - low) * _MIDPOINTS[:, None]) ** 2 + rho**2)
    terms = pt.exp((min_distance**2 - (r - m) ** 2) / 2) * (1 + pt.exp(-2 * r * m))
    integral = (high - low) * terms.mean(axis=0)
    return pt.log(integral / (2 * np.pi**2 * sigma * norm)) - (min_distance**2 + p**2) / 2
