"""The latent factors of probabilistic PCA, given the loadings."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import scipy

from truepost import analytic
from truepost.core.types import Array, Seed, Values
from truepost.errors import InputError
from truepost.textbook import TabularTextbook, drawing, hyper, table
from truepost.textbook.predictive_checks import PredictiveCheck, subsample_rows
from truepost.textbook.types import DataFrame, Figure, PymcModel


@dataclass(frozen=True)
class PcaLatent(TabularTextbook):
    """The latent factors h of probabilistic PCA, with A and r known.

        each h ~ N(0, I)
        its x ~ N(mean + A h, r I),  where A is `loadings` and r is `noise_var`

    Each h has the posterior N(M⁻¹Aᵀ(x - mean), r M⁻¹), where M = AᵀA + r I.
    """

    loadings: hyper.Numbers = (3.0, -1.0)
    noise_var: float = 0.1
    mean: hyper.Numbers = 0.0

    layout = "one column for each row of the loadings"
    # The maximum of many R-hats needs longer chains to stay below 1.01.
    sampler_options: ClassVar[dict[str, Any]] = {"draws": 2000}

    def __post_init__(self) -> None:
        hyper.require_finite(self, "loadings", ndim=2)
        hyper.positive(self, "noise_var")
        hyper.require_finite(self, "mean", ndim=1)

    def simulate(self, n: int = 30, seed: Seed = None) -> DataFrame:
        x = self._draw_joint(n, np.random.default_rng(seed))[1]
        return table.make_frame(x, [f"x{i}" for i in range(x.shape[1])])

    def build(self, data: Any = None) -> PymcModel:
        import pymc as pm

        from truepost.graph.transforms import matvec

        x = self.parse_data(data).values
        if not len(x):
            raise InputError("pca-latent requires at least 1 row to sample h, got 0.")
        # The projection of x onto the span of the loadings is sufficient for h.
        basis, loadings = np.linalg.qr(self._loadings)
        with pm.Model(coords=self._make_coords(len(x))) as model:
            h = pm.Normal("h", 0, 1, dims=("row", "factor"))
            projected = pm.Data("projected", (x - self._mean) @ basis)
            pm.Normal("x", matvec(loadings, h), np.sqrt(self.noise_var), observed=projected)
        return model

    def posterior(self, data: Any = None) -> analytic.ClosedForm:
        x = self.parse_data(data).values
        posterior = analytic.pca_latent(x, self._loadings, self.noise_var, self._mean)
        return posterior.labelled({"h": ["row", "factor"]}, self._make_coords(len(x)))

    def parse_data(self, data: Any = None) -> table.Table:
        return table.select_numeric(self.given(data), len(self._loadings), len(self._loadings))

    def compute_predictive_checks(self, data: Any = None) -> list[PredictiveCheck]:
        x = subsample_rows(self.parse_data(data).values) - self._mean
        basis, singular_values, _ = np.linalg.svd(self._loadings)
        variances = np.full(len(basis), self.noise_var)
        variances[: len(singular_values)] += singular_values**2
        distance = np.sum((x @ basis) ** 2 / variances)
        names = ("loadings", "noise_var", "mean")
        quantity = "their Mahalanobis distance from the mean"
        return [PredictiveCheck(quantity, names, distance, x.size, is_two_sided=True)]

    def draw_from_prior(self, data: Any, rng: np.random.Generator) -> tuple[Values, Any]:
        h, x = self._draw_joint(len(self.parse_data(data)), rng)
        return {"h": h}, x

    def log_likelihood(self, values: Values, data: Any) -> Array:
        means = self._mean + values["h"] @ self._loadings.T
        x = self.parse_data(data).values
        return scipy.stats.norm.logpdf(x, means, np.sqrt(self.noise_var)).sum(axis=(-2, -1))

    def plot_fit(self, figure: Figure, data: Any, draws: Values) -> None:
        parsed, axes = self.parse_data(data), figure.subplots()
        x, fitted = parsed.values, self._mean + draws["h"].mean(axis=0) @ self._loadings.T
        names = parsed.names[:2]
        if len(names) == 1:
            rows = np.arange(len(x), dtype=float)
            x, fitted = np.column_stack([rows, x]), np.column_stack([rows, fitted])
            names = ("row", *names)
        segments = drawing.thin_rows(np.stack([x[:, :2], fitted[:, :2]], axis=1))
        axes.plot(*segments.T, color=drawing.FIT_COLOR, linewidth=0.6)
        axes.plot(*segments[:, 1].T, "+", color=drawing.FIT_COLOR, label="posterior mean of A h")
        drawing.plot_points(axes, *x.T[:2])
        drawing.label_axes(axes, *names)

    def _draw_joint(self, n: int, rng: np.random.Generator) -> tuple[Array, Array]:
        h = rng.standard_normal((n, self._loadings.shape[1]))
        return h, rng.normal(self._mean + h @ self._loadings.T, np.sqrt(self.noise_var))

    def _make_coords(self, n: int) -> dict[str, range]:
        return {"row": range(n), "factor": range(self._loadings.shape[1])}

    @property
    def _loadings(self) -> Array:
        loadings = np.atleast_1d(self.loadings)
        return loadings.reshape(len(loadings), -1)

    @property
    def _mean(self) -> Array:
        return hyper.get_vector(self, "mean", len(self._loadings))
