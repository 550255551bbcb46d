"""Panels on mixing: traces, ranks and energy."""

from collections.abc import Sequence
from typing import Any

import arviz_plots
import numpy as np
import xarray as xr
from arviz_stats.base import array_stats
from matplotlib.axes import Axes

from truepost.core.types import Array
from truepost.plots.data import PlotVariable
from truepost.plots.marginals import compute_band, draw_band, get_ess
from truepost.plots.style import ALERT_COLOR, DRAWS_COLOR, PALETTE, REFERENCE_COLOR

MAX_CHAINS = len(PALETTE)
MAX_TRACE_LENGTH = 1000
LOW_BFMI = 0.3


def draw_traces(
    panels: Sequence[Axes], variables: Sequence[PlotVariable], diverging: Array | None
) -> None:
    """ArviZ's traces of the first few chains, thinned to what a panel can resolve."""
    length = variables[0].draws.shape[1]
    step = -(-length // MAX_TRACE_LENGTH)
    values = np.stack([variable.draws[:MAX_CHAINS, ::step] for variable in variables], dtype=float)
    chains = range(values.shape[1])
    coords = {"panel": range(len(values)), "chain": chains, "draw": range(0, length, step)}
    data = xr.Dataset({"value": (tuple(coords), values)}, coords)
    targets = xr.Dataset(
        {
            "figure": np.array(panels[0].figure, dtype=object),
            "plot": ("panel", np.array(list(panels), dtype=object)),
        },
        {"panel": coords["panel"]},
    )
    collection = arviz_plots.PlotCollection(
        data,
        xr.DataTree(targets),
        aes={"color": ["chain"]},
        backend="matplotlib",
        color=PALETTE[: len(chains)],
    )
    hidden_visuals: dict[str, Any] = dict.fromkeys(["title", "xlabel", "ticklabels"], False)
    arviz_plots.plot_trace(
        xr.DataTree.from_dict({"posterior": data}),
        plot_collection=collection,
        sample_dims=["chain", "draw"],
        visuals={"trace": {"width": 0.5, "alpha": 0.7}} | hidden_visuals,
    )
    for axes, variable in zip(panels, variables, strict=True):
        if diverging is not None and diverging.any():
            x = np.flatnonzero(diverging.any(axis=0))
            y, transform = np.full(len(x), 0.03), axes.get_xaxis_transform()
            axes.plot(x, y, "|", color=REFERENCE_COLOR, transform=transform, label="divergence")
        axes.margins(x=0)
        axes.set(xlabel="draw" if step == 1 else f"draw (thinned by {step})", ylabel=variable.label)


def draw_ranks(axes: Axes, variable: PlotVariable, alpha: float) -> None:
    """Each chain's ECDF minus the pooled ECDF. Chains that mix stay inside the band."""
    chain_count = len(variable.draws)
    cuts = variable.sorted_draws[:: max(1, variable.sorted_draws.size // 100)]
    pooled = variable.compute_ecdf(cuts)
    draw_band(axes, *compute_band(get_ess(variable) / chain_count, alpha / chain_count))
    for chain, draws in enumerate(variable.draws[:MAX_CHAINS]):
        ecdf = np.searchsorted(np.sort(draws), cuts, side="right") / len(draws)
        difference = np.pad(ecdf - pooled, 1)
        axes.plot([0, *pooled, 1], difference, color=PALETTE[chain], label=f"chain {chain}")
    axes.set(xlabel=f"fractional rank of {variable.label}", ylabel="chain's ECDF − pooled")


def draw_energy(density_axes: Axes, bfmi_axes: Axes, energy: Array) -> None:
    """The marginal and transition distributions of the energy, and each chain's BFMI."""
    for values, label, color, line_style in (
        (energy - energy.mean(), "marginal energy", DRAWS_COLOR, "-"),
        (np.diff(energy), "energy transition", ALERT_COLOR, "--"),
    ):
        grid, density, _ = array_stats.kde(values.ravel())
        density_axes.plot(grid, density, line_style, color=color, label=label)
        density_axes.fill_between(grid, density, color=color, alpha=0.2, linewidth=0)
    density_axes.set(xlabel="centered energy", ylabel="density", ylim=(0, None))
    bfmi = array_stats.bfmi(energy)
    bfmi_axes.plot(range(len(bfmi)), bfmi, "o", color=DRAWS_COLOR)
    label = f"low-BFMI threshold ({LOW_BFMI})"
    bfmi_axes.axhline(LOW_BFMI, color=REFERENCE_COLOR, linestyle=":", label=label)
    bfmi_axes.locator_params(axis="x", integer=True)
    bfmi_axes.set(xlabel="chain", ylabel="BFMI", ylim=(0, 1.15 * max(bfmi.max(), 1)))
