"""Sequential updates of a posterior."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from truepost.distributions.posterior import Posterior
from truepost.errors import InputError
from truepost.plots.data import RANGE_PROBABILITIES, compute_plot_range
from truepost.plots.marginals import CURVE_POINTS
from truepost.plots.style import add_legend, apply_style, create_grid, shorten_label
from truepost.textbook import Textbook

MAX_PANELS = 12
DEFAULT_COUNTS = (0, 1, 2, 10)


def belief(
    model: Textbook | Callable[[Any], Posterior],
    data: Any = None,
    *,
    name: str | None = None,
    after: Sequence[int] | None = None,
) -> Figure:
    """The exact density of a variable after the first few observations, and after more.

    Args:
        model: A textbook model, or any function from data to their Posterior.
        data: The observations in order of arrival; by default a textbook model's example.
        name: The variable to show; by default the posterior's first.
        after: The numbers of observations; by default 0 (the prior), 1, 2, 10 and all.
    """
    if isinstance(model, Textbook):
        data = model.example() if data is None else data
        # The prior is fixed once, from all the data, so that each step updates the same one.
        model = model.scaled_to(data).posterior
    if not hasattr(data, "__len__") or isinstance(data, dict):
        raise InputError(f"data must be an array or a table, got {type(data).__name__}.")
    default_counts = {min(count, len(data)) for count in (*DEFAULT_COUNTS, len(data))}
    counts = sorted(default_counts if after is None else after)
    if not counts or counts[0] < 0 or counts[-1] > len(data):
        raise InputError(f"after must hold integers from 0 to {len(data)}, got {after}.")
    posteriors = [model(getattr(data, "iloc", data)[:count]) for count in counts]
    name = name or posteriors[-1].names[0]
    shape = posteriors[-1].marginal(name).shape
    elements = posteriors[-1].labels.format_element_names(name, shape)
    if any(posterior.marginal(name).shape != shape for posterior in posteriors):
        raise InputError(f"The shape of {name} depends on the number of observations.")
    with apply_style():
        return _plot_updates(posteriors, counts, name, elements)


def _plot_updates(
    posteriors: list[Posterior], counts: list[int], name: str, elements: list[str]
) -> Figure:
    shape, discrete = posteriors[0].marginal(name).shape, posteriors[0].marginal(name).discrete
    probabilities = RANGE_PROBABILITIES.reshape(-1, *[1] * len(shape))
    # Shaped (posterior, probability, element).
    quantile_sets = np.array([posterior.quantile(name, probabilities) for posterior in posteriors])
    quantile_sets = quantile_sets.reshape(len(posteriors), len(RANGE_PROBABILITIES), -1)
    by_element = np.moveaxis(quantile_sets, 2, 0)
    low, high = np.transpose([compute_plot_range(list(quantiles)) for quantiles in by_element])
    # A vague prior must not compress the last posterior into a line.
    margin = 6 * (quantile_sets[-1, -1] - quantile_sets[-1, 0])
    low = np.fmax(low, quantile_sets[-1, 0] - margin)
    high = np.fmin(high, quantile_sets[-1, -1] + margin)
    suffix = f": the first {MAX_PANELS} of {len(elements):,}" * (len(elements) > MAX_PANELS)
    title = f"Sequential updates of the posterior{suffix}"
    figure, panels = create_grid(min(len(elements), MAX_PANELS), title)
    colors = colormaps["viridis"](np.linspace(0.85, 0, len(counts)))
    updates = zip(posteriors, quantile_sets, counts, colors, strict=True)
    for posterior, quantiles, count, color in updates:
        # Half of the points follow this posterior, which may be far narrower than the panel.
        local_points = np.clip(np.linspace(quantiles[0], quantiles[-1], CURVE_POINTS), low, high)
        points = np.sort(np.vstack([np.linspace(low, high, CURVE_POINTS), local_points]), axis=0)
        points = np.round(points) if discrete else points
        density = posterior.density(name, points.reshape(-1, *shape)).reshape(points.shape)
        label = f"after {count:,}" if count else "prior"
        line_style = ("." if discrete else "") + ("-" if count else "--")
        for index, axes in enumerate(panels):
            axes.plot(points[:, index], density[:, index], line_style, color=color, label=label)
    for axes, element in zip(panels, elements, strict=False):
        axes.set(xlabel=shorten_label(element), ylabel="probability" if discrete else "density")
        axes.set_ylim(bottom=0)
    add_legend(figure)
    return figure
