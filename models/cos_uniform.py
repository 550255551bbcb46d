"""A change of variable, with no data."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from truepost import analytic
from truepost.core.types import Seed, Values
from truepost.textbook import Textbook, drawing, table
from truepost.textbook.types import DataFrame, Figure, PymcModel


@dataclass(frozen=True)
class CosUniform(Textbook):
    """The cosine of a uniform angle, with no data.

        w ~ Uniform(0, 1)
        u = cos 2πw

    u follows the arcsine distribution on [-1, 1], with mean 0 and variance 1/2.
    """

    layout = "none"

    def simulate(self, n: int = 100, seed: Seed = None) -> DataFrame:
        w = np.random.default_rng(seed).random(n)
        return table.make_frame({"w": w, "u": np.cos(2 * np.pi * w)})

    def build(self, data: Any = None) -> PymcModel:
        import pymc as pm

        with pm.Model() as model:
            w = pm.Uniform("w", 0, 1)
            pm.Deterministic("u", pm.math.cos(2 * np.pi * w))
        return model

    def posterior(self, data: Any = None) -> analytic.Posterior:
        return analytic.arcsine()

    def example(self) -> None:
        return None

    def notes(self, data: Any = None) -> list[str]:
        return [] if data is None else ["This model has no likelihood, so the data were not used."]

    def draw_from_prior(self, data: Any, rng: np.random.Generator) -> tuple[Values, Any]:
        return {name: x.to_numpy()[0] for name, x in self.simulate(1, rng).items()}, None

    def plot_fit(self, figure: Figure, data: Any, draws: Values) -> None:
        scatter, density = figure.subplots(1, 2, sharey=True, width_ratios=[2, 1])
        points = drawing.thin_rows(np.column_stack([draws["w"], draws["u"]]), 150)
        scatter.plot(*points.T, ".", color=drawing.FIT_COLOR, label="draws")
        drawing.label_axes(scatter, "w", "u = cos 2πw")
        style: Any = {"orientation": "horizontal", "color": drawing.FIT_COLOR, "alpha": 0.5}
        density.hist(draws["u"], 30, density=True, **style)
        u = np.linspace(-0.99, 0.99, 200)
        pdf = self.posterior().density("u", u)
        density.plot(pdf, u, color=drawing.ACCENT_COLOR, label="arcsine distribution")
        drawing.label_axes(density, "density", "")
