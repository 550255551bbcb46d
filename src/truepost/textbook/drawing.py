"""Plotting helpers for `Textbook.plot_fit`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy

from truepost.core.types import Array
from truepost.textbook.table import Table
from truepost.textbook.types import Axes, Figure

DATA_COLOR, FIT_COLOR, ACCENT_COLOR = "0.35", "C0", "C1"
MAX_POINTS, MAX_TICKS = 3000, 30
# The half-width of a normal's 95% interval, in sds.
Z_95 = 1.96
_QUANTILES = [0.025, 0.5, 0.975]
_LEGEND_ABOVE: Any = {"loc": "lower left", "bbox_to_anchor": (0, 1), "borderaxespad": 0.2}


def label_axes(axes: Axes, x_label: str, y_label: str, *, legend: bool = True) -> None:
    """Label both axes, and add the legend. A `$` in a column name is not parsed as math."""
    axes.set_xlabel(x_label, parse_math=False)
    axes.set_ylabel(y_label, parse_math=False)
    if legend and axes.get_legend_handles_labels()[0]:
        position: Any = {} if axes.get_title() else {**_LEGEND_ABOVE, "ncols": 3}
        axes.legend(frameon=False, fontsize="small", **position)


def thin_rows(values: Array, max_rows: int = 400) -> Array:
    return values[:: max(1, -(-len(values) // max_rows))]


def make_grid(x: Array, margin: float = 0.0) -> Array:
    """Return a grid over the range of `x` and a margin, or around 0 if `x` is empty."""
    low, high = (x.min() - margin, x.max() + margin) if len(x) else (0.0, 0.0)
    return np.linspace(low, high, 200) if high > low else np.linspace(low - 1, high + 1, 200)


def make_draw_style(index: int, label: str) -> dict[str, Any]:
    """Return the line style of one of many draws. Only index 0 has a legend entry."""
    return {"color": FIT_COLOR, "alpha": 0.3, "linewidth": 0.8, "label": None if index else label}


def plot_points(axes: Axes, x: Array, y: Array) -> None:
    points = thin_rows(np.column_stack([x, y]), MAX_POINTS)
    label = "data" if len(points) == len(x) else f"data ({len(points):,} of {len(x):,})"
    size = 7 if len(x) < 300 else 2
    axes.plot(*points.T, ".", markersize=size, color=DATA_COLOR, zorder=1.5, label=label)


def plot_histogram(axes: Axes, x: Array) -> None:
    """Plot the data as a density histogram, or as a rug if they are few."""
    if len(x) >= 30:
        bin_count = min(60, int(2 * np.sqrt(len(x))))
        axes.hist(x, bin_count, density=True, color=DATA_COLOR, alpha=0.35, label="data")
    else:
        axes.plot(x, 0 * x, "|", color=DATA_COLOR, markersize=16, clip_on=False, label="data")


def plot_band(axes: Axes, x: Array, curves: Array, label: str = "fit") -> None:
    """Plot the median and the pointwise 95% band of `curves`, shaped (draw, len(x))."""
    low, median, high = np.quantile(curves, _QUANTILES, axis=0)
    axes.fill_between(x, low, high, color=FIT_COLOR, alpha=0.25, linewidth=0)
    axes.plot(x, median, color=FIT_COLOR, label=f"{label}, with its 95% band")


def plot_ellipse(axes: Axes, center: Array, cov: Array, radius: float = 3, **style: Any) -> None:
    """Plot the contour of a bivariate Gaussian at Mahalanobis distance `radius`."""
    variances, directions = np.linalg.eigh(cov)
    angle = np.linspace(0, 2 * np.pi, 100)
    circle = np.column_stack([np.cos(angle), np.sin(angle)])
    axes.plot(*(center + radius * (circle * np.sqrt(variances.clip(0))) @ directions.T).T, **style)


def plot_ellipse_draws(axes: Axes, centers: Array, covs: Array, radius: float, label: str) -> None:
    """Plot a contour for each of `covs`, shaped (draw, 2, 2). `centers` is broadcast."""
    for i, center in enumerate(np.broadcast_to(centers, (len(covs), 2))):
        plot_ellipse(axes, center, covs[i], radius, zorder=0, **make_draw_style(i, label))


def plot_intervals(axes: Axes, names: Sequence[str], draws: Array, label: str) -> None:
    """Plot the median and the 95% interval of `draws`, shaped (draw, name), at each name."""
    low, median, high = np.quantile(draws, _QUANTILES, axis=0)
    positions, label = np.arange(len(names)), f"{label}, with its 95% interval"
    errors = [median - low, high - median]
    axes.errorbar(positions, median, errors, fmt="o", color=FIT_COLOR, label=label)
    ticks = thin_rows(positions, MAX_TICKS)
    text = [names[i][:20] for i in ticks]
    axes.set_xticks(ticks, text, rotation=90 * (len("".join(text)) > 50), parse_math=False)


def plot_gaussian_fit(figure: Figure, table: Table, mean: Array, sd: Any) -> None:
    """Plot one column of data under the Gaussian densities of draws of `mean` and `sd`."""
    axes, x = figure.subplots(), table.values[:, 0]
    mean, sd = thin_rows(np.column_stack(np.broadcast_arrays(mean, sd))).T[..., None]
    grid = make_grid(np.append(x, np.median(mean) + np.median(sd) * np.array([-3, 3])))
    plot_histogram(axes, x)
    plot_band(axes, grid, scipy.stats.norm.pdf(grid, mean, sd), "fitted density")
    label_axes(axes, table.names[0], "density")


def plot_regression_fit(
    figure: Figure, table: Table, coefficients: Array, build_design: Callable, noise_sd: float = 0.0
) -> None:
    """Plot two columns of data with the curves of `coefficients`, shaped (draw, coefficient).

    A positive `noise_sd` adds the posterior predictive interval.
    """
    axes, grid = figure.subplots(), make_grid(table.values[:, 0])
    curves = thin_rows(coefficients) @ build_design(grid).T
    plot_points(axes, *table.values.T)
    plot_band(axes, grid, curves)
    if noise_sd:
        half_width = Z_95 * np.hypot(curves.std(axis=0), noise_sd)
        bounds = curves.mean(axis=0)[:, None] + np.outer(half_width, [-1, 1])
        axes.plot(grid, bounds, ":", color=FIT_COLOR, label=["95% of new points", None])
    label_axes(axes, *table.names)
