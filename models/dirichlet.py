"""The Dirichlet-categorical model."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy

from truepost import analytic
from truepost.core.labels import format_names
from truepost.core.types import Array, Seed, Values
from truepost.errors import InputError
from truepost.textbook import Textbook, drawing, hyper, table
from truepost.textbook.counts import CategoryCounts, format_category, parse_categorical
from truepost.textbook.types import DataFrame, Figure, PymcModel


@dataclass(frozen=True)
class Dirichlet(Textbook):
    """The probabilities of several categories, under a Dirichlet prior.

        theta ~ Dirichlet(alpha)
        each x ~ Categorical(theta)

    The posterior is Dirichlet(alpha + counts). `categories` is their names in order, or their
    number; by default they are those in the data.
    """

    alpha: hyper.Numbers = 1.0
    categories: tuple[str, ...] | int | None = None

    layout = "labels; columns category and count; or a column of counts (or 0/1) for each category"

    def __post_init__(self) -> None:
        hyper.positive(self, "alpha", ndim=1)
        if self.categories is None:
            return
        categories: Any = self.categories
        if np.ndim(categories) == 0:
            hyper.require_integer(self, "categories", 2, table.MAX_COLUMNS)
            return
        names = tuple(map(format_category, categories))
        if len(set(names)) < max(len(names), 2):
            raise InputError(f"categories must be 2 or more distinct names, got {categories!r}.")
        object.__setattr__(self, "categories", names)

    def simulate(self, n: int = 100, seed: Seed = None, theta: Any = None) -> DataFrame:
        """Simulate n labels. If `theta` is None, it is drawn from the prior."""
        import pandas as pd

        rng = np.random.default_rng(seed)
        size = self._size or (3 if theta is None else len(theta))
        theta = rng.dirichlet(hyper.get_vector(self, "alpha", size)) if theta is None else theta
        labels = pd.Categorical.from_codes(rng.choice(size, n, p=theta), self._names or range(size))
        return table.make_frame({"category": labels})

    def build(self, data: Any = None) -> PymcModel:
        import pymc as pm

        from truepost.textbook import priors

        parsed, alpha = self.parse_data(data)
        counts = parsed.counts.sum(axis=0).astype(np.int64)
        with pm.Model(coords={"category": parsed.categories}) as model:
            transform = priors.choose_dirichlet_transform(alpha + counts)
            theta = pm.Dirichlet("theta", alpha, dims="category", default_transform=transform)
            total = pm.Data("total", counts.sum())
            pm.Multinomial("x", total, theta, observed=pm.Data("counts", counts), dims="category")
        return model

    def posterior(self, data: Any = None) -> analytic.ClosedForm:
        parsed, alpha = self.parse_data(data)
        posterior = analytic.dirichlet(parsed.counts, alpha, ordered=parsed.ordered)
        return posterior.labelled({"theta": ["category"]}, {"category": parsed.categories})

    def parse_data(self, data: Any = None) -> tuple[CategoryCounts, Array]:
        """Return the counts, and alpha shaped (category,)."""
        parsed = parse_categorical(self.given(data), self._names, self._size)
        size = len(parsed.categories)
        if size < 2 or size != (self._size or size):
            raise InputError(
                f"The data have {size} categories ({format_names(parsed.categories)}), but the "
                f"model needs {self._size or 'two or more'}. Name them all in categories."
            )
        return parsed, hyper.get_vector(self, "alpha", size)

    def notes(self, data: Any = None) -> list[str]:
        return self.parse_data(data)[0].notes

    def draw_from_prior(self, data: Any, rng: np.random.Generator) -> tuple[Values, Any]:
        parsed, alpha = self.parse_data(data)
        theta = rng.dirichlet(alpha)
        counts = rng.multinomial(int(parsed.counts.sum()), theta)
        return {"theta": theta}, {"category": parsed.categories, "count": counts}

    def log_likelihood(self, values: Values, data: Any) -> Array:
        counts = self.parse_data(data)[0].counts.sum(axis=0)
        return scipy.special.xlogy(counts, values["theta"]).sum(axis=-1)

    def plot_fit(self, figure: Figure, data: Any, draws: Values) -> None:
        parsed, axes = self.parse_data(data)[0], figure.subplots()
        counts = parsed.counts.sum(axis=0)
        indices = np.sort(np.argsort(-counts, kind="stable")[: drawing.MAX_TICKS])
        fraction = counts[indices] / max(counts.sum(), 1)
        axes.bar(range(len(indices)), fraction, color=drawing.DATA_COLOR, alpha=0.35, label="data")
        names = [parsed.categories[i] for i in indices]
        drawing.plot_intervals(axes, names, draws["theta"][:, indices], "θ")
        suffix = "" if len(indices) == len(counts) else f" (the {len(indices)} most frequent)"
        drawing.label_axes(axes, f"category{suffix}", "fraction")

    @property
    def _names(self) -> tuple[str, ...] | None:
        return self.categories if isinstance(self.categories, tuple) else None

    @property
    def _size(self) -> int | None:
        if self.categories is not None:
            return len(self.categories) if isinstance(self.categories, tuple) else self.categories
        return len(self.alpha) if isinstance(self.alpha, tuple) else None
