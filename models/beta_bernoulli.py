"""The beta-Bernoulli model."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy

from truepost import analytic
from truepost.core.types import Array, Seed, Values
from truepost.textbook import Textbook, drawing, hyper, table
from truepost.textbook.counts import BinomialCounts, parse_binomial
from truepost.textbook.types import DataFrame, Figure, PymcModel


@dataclass(frozen=True)
class BetaBernoulli(Textbook):
    """The success probability of binary outcomes, under a beta prior.

        theta ~ Beta(a, b)
        each outcome ~ Bernoulli(theta)

    The posterior is Beta(a + successes, b + failures).
    """

    a: float = 2.0
    b: float = 2.0

    layout = "0/1 or yes/no outcomes, or columns of successes and trials"

    def __post_init__(self) -> None:
        hyper.positive(self, "a", "b")

    def simulate(self, n: int = 100, seed: Seed = None, theta: float | None = None) -> DataFrame:
        """Simulate n outcomes. If `theta` is None, it is drawn from the prior."""
        rng = np.random.default_rng(seed)
        theta = rng.beta(self.a, self.b) if theta is None else theta
        return table.make_frame({"outcome": rng.binomial(1, theta, n)})

    def build(self, data: Any = None) -> PymcModel:
        import pymc as pm

        from truepost.textbook import priors

        counts = self.parse_data(data)
        k, n = np.int64(counts.successes.sum()), np.int64(counts.trials.sum())
        transform = priors.choose_beta_transform(np.array([self.a + k, self.b + (n - k)]))
        with pm.Model() as model:
            theta = pm.Beta("theta", self.a, self.b, default_transform=transform)
            pm.Binomial("k", pm.Data("trials", n), theta, observed=pm.Data("successes", k))
        return model

    def posterior(self, data: Any = None) -> analytic.ClosedForm:
        counts = self.parse_data(data)
        return analytic.beta_binomial(counts.successes, counts.trials, a=self.a, b=self.b)

    def parse_data(self, data: Any = None) -> BinomialCounts:
        return parse_binomial(self.given(data))

    def notes(self, data: Any = None) -> list[str]:
        return self.parse_data(data).notes

    def draw_from_prior(self, data: Any, rng: np.random.Generator) -> tuple[Values, Any]:
        trials = self.parse_data(data).trials.astype(int)
        theta = rng.beta(self.a, self.b)
        successes = rng.binomial(trials, theta)
        return {"theta": np.array(theta)}, {"successes": successes, "trials": trials}

    def log_likelihood(self, values: Values, data: Any) -> Array:
        counts, theta = self.parse_data(data), values["theta"]
        successes, failures = counts.successes.sum(), (counts.trials - counts.successes).sum()
        return scipy.special.xlogy(successes, theta) + scipy.special.xlog1py(failures, -theta)

    def plot_fit(self, figure: Figure, data: Any, draws: Values) -> None:
        counts, axes = self.parse_data(data), figure.subplots()
        trials = np.cumsum(counts.trials)
        fraction = np.cumsum(counts.successes)[trials > 0] / trials[trials > 0]
        path = np.column_stack([trials[trials > 0], fraction])
        path = drawing.thin_rows(path, drawing.MAX_POINTS)
        limits = np.array([0, max(counts.trials.sum(), 1)])
        drawing.plot_band(axes, limits, np.outer(draws["theta"], [1, 1]), "θ")
        axes.plot(*path.T, ".-", color=drawing.DATA_COLOR, linewidth=0.8, label="cumulative")
        drawing.label_axes(axes, "trials", f"fraction of successes ({counts.name})")
