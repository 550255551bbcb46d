"""Panels that compare one quantity's draws with its reference marginal."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from scipy import stats

from truepost.core.types import Array
from truepost.plots.data import PlotVariable, compute_plot_ranges, evaluate_marginals
from truepost.plots.style import BAND_COLOR, DRAWS_COLOR, REFERENCE_COLOR

BIN_COUNT = 45
CURVE_POINTS = 150
# The effective number of comparisons, which converts a pointwise band to a simultaneous one.
INDEPENDENT_POINTS = 60


def draw_densities(panels: Sequence[Axes], variables: Sequence[PlotVariable]) -> None:
    """A histogram of the draws, with the reference's density or probability mass function."""
    ranges = compute_plot_ranges(variables)
    for is_discrete in (True, False):
        indices = [i for i, variable in enumerate(variables) if variable.discrete == is_discrete]
        subset = [variables[i] for i in indices]
        edges = [_compute_bin_edges(variables[i], *ranges[i]) for i in indices]
        points = edges if is_discrete else list(map(_compute_curve_points, edges))
        curves = evaluate_marginals(subset, "cdf" if is_discrete else "density", points)
        draw_panel = _draw_mass_function if is_discrete else _draw_density
        for index, bins, curve in zip(indices, edges, curves, strict=True):
            axes, variable = panels[index], variables[index]
            fractions = np.histogram(variable.sorted_draws, bins)[0] / variable.draws.size
            draw_panel(axes, bins, fractions, curve, variable.reference_label)
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=is_discrete, steps=[1, 2, 5, 10]))
            axes.set(xlabel=variable.label, ylabel="probability" if is_discrete else "density")


def _draw_mass_function(
    axes: Axes, bins: Array, fractions: Array, cdf: Array | None, label: str
) -> None:
    centers, widths = (bins[1:] + bins[:-1]) / 2, 0.8 * np.diff(bins)
    axes.bar(centers, fractions, widths, color=DRAWS_COLOR, alpha=0.55, label="draws")
    if cdf is not None:
        axes.plot(centers, np.diff(cdf), "o", color=REFERENCE_COLOR, markersize=3.5, label=label)


def _draw_density(
    axes: Axes, bins: Array, fractions: Array, density: Array | None, label: str
) -> None:
    histogram = fractions / np.diff(bins)
    axes.stairs(histogram, bins, fill=True, color=DRAWS_COLOR, alpha=0.55, label="draws")
    if density is not None and np.isfinite(density).any():
        points = _compute_curve_points(bins)
        axes.plot(points, density, color=REFERENCE_COLOR, linewidth=1.4, label=label)
        # A high quantile replaces the maximum, since the density may be unbounded at an edge.
        peak = np.quantile(density[np.isfinite(density)], 0.98)
        axes.set_ylim(0, 1.12 * max(histogram.max(), peak) or None)


def _compute_curve_points(bins: Array) -> Array:
    """Evenly spaced points that exclude the ends of the range."""
    return np.linspace(bins[0], bins[-1], 2 * CURVE_POINTS + 1)[1::2]


def _compute_bin_edges(variable: PlotVariable, low: float, high: float) -> Array:
    """Bin edges, aligned with the lattice of the draws if they are integers or rounded."""
    values = np.unique(variable.sorted_draws)
    if variable.discrete and np.all(values == np.round(values)):
        step, origin = 1.0, values[0]
    elif len(values) > 1 and (high - low) < 20 * BIN_COUNT * np.diff(values).min():
        step, origin = np.diff(values).min(), values[0]
    else:
        return np.unique(np.linspace(low, high, BIN_COUNT + 1))
    first, last = np.floor((low - origin) / step), np.ceil((high - origin) / step)
    width = np.ceil((last - first + 1) / BIN_COUNT)
    return origin + step * (np.arange(first, last + width + 1, width) - 0.5)


def draw_ecdfs(panels: Sequence[Axes], variables: Sequence[PlotVariable], alpha: float) -> None:
    """The ECDF minus the reference's CDF, in a band at the significance level `alpha`."""
    cuts = [_compute_cut_points(variable.sorted_draws) for variable in variables]
    cdfs = evaluate_marginals(variables, "cdf", cuts)
    for axes, variable, cut, cdf in zip(panels, variables, cuts, cdfs, strict=True):
        assert cdf is not None and variable.marginal is not None
        ess = 1 / (1 / get_ess(variable) + 1 / variable.marginal.effective_size)
        draw_band(axes, *compute_band(ess, alpha))
        difference = np.pad(variable.compute_ecdf(cut) - cdf, 1)
        axes.plot([0, *cdf, 1], difference, color=DRAWS_COLOR, linewidth=1.4, label="draws")
        label = f"{variable.reference_label} CDF"
        axes.set(xlabel=f"{label} of {variable.label}", ylabel=f"ECDF − {label}")


def _compute_cut_points(sorted_draws: Array) -> Array:
    """Points midway between draws, where neither ties nor rounding can distort an ECDF."""
    values = np.unique(sorted_draws)
    spacings = np.diff(values) if len(values) > 1 else np.abs(values) * 1e-9 + 1e-300
    midpoints = values + np.append(spacings, spacings[-1])[: len(values)] / 2
    midpoints = np.append(values[0] - spacings[0] / 2, midpoints)
    ranks = np.searchsorted(values, sorted_draws[:: max(1, len(sorted_draws) // CURVE_POINTS)])
    return midpoints[np.unique([*ranks, len(values)])]


def get_ess(variable: PlotVariable) -> float:
    """The effective sample size for a confidence band."""
    quantity = variable.quantity
    return float(np.fmin.reduce([quantity.ess_bulk, quantity.ess_tail, variable.sorted_draws.size]))


def compute_band(size: float, alpha: float) -> tuple[Array, Array, Array]:
    """Probabilities, and simultaneous bounds on the ECDF of `size` draws minus them."""
    probabilities = (1 - np.cos(np.linspace(0.03, np.pi - 0.03, 80))) / 2
    pointwise = 1 - alpha / INDEPENDENT_POINTS
    count = max(int(size), 1)
    low, high = np.divide(stats.binom.interval(pointwise, count, probabilities), count)
    low, high = np.nan_to_num(low), np.nan_to_num(high, nan=1)
    return probabilities, low - probabilities, high - probabilities


def draw_band(axes: Axes, x: Array, low: Array, high: Array) -> None:
    """A confidence band around 0, over probabilities x."""
    axes.fill_between(x, low, high, color=BAND_COLOR, linewidth=0, label="confidence band")
    axes.axhline(0, color=REFERENCE_COLOR, linewidth=0.6)
    axes.set_xlim(0, 1)
