"""The quantities that a figure shows, with their draws and their reference marginals."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from truepost.core.types import Array
from truepost.distributions.base import Marginal
from truepost.plots.style import shorten_label
from truepost.verdict import Quantity, Report
from truepost.verdict.draws import align_draws

# The quantiles that determine the range of a panel.
RANGE_PROBABILITIES = np.array([0.001, 0.1, 0.9, 0.999])


@dataclass(frozen=True, eq=False)
class PlotVariable:
    """One quantity, with draws shaped (chain, draw). `reference_label` names `marginal`."""

    quantity: Quantity
    draws: Array
    marginal: Marginal | None
    reference_label: str

    @property
    def label(self) -> str:
        return shorten_label(self.quantity.name)

    @property
    def discrete(self) -> bool:
        return self.marginal.discrete if self.marginal else self.draws.dtype.kind in "biu"

    @cached_property
    def sorted_draws(self) -> Array:
        """The finite draws, sorted."""
        return np.sort(self.draws[np.isfinite(self.draws)].astype(float))

    def compute_ecdf(self, points: Array) -> Array:
        """The empirical CDF of the pooled chains."""
        return np.searchsorted(self.sorted_draws, points, side="right") / self.sorted_draws.size


def select_variables(report: Report, max_count: int) -> list[PlotVariable]:
    """The worst quantities, without constants that pass and those with no finite draw."""
    selected: list[PlotVariable] = []
    values: dict[str, Array] = {}
    reference_label = "estimated" if report.is_reference_estimated else "exact"
    for quantity in report.select_worst(len(report.quantities)):
        if quantity.exact_sd == 0 and quantity.verdict == "pass":
            continue
        name, reference = quantity.variable, report.reference
        marginal = reference.marginals.get(name) if reference else None
        if name not in values:
            draws = report.chains.values[name]
            values[name] = draws.reshape(*draws.shape[:2], -1)
            if reference and marginal:
                values[name] = align_draws(report.chains, reference, name)[0]
        element_draws = values[name][..., quantity.index]
        variable = PlotVariable(quantity, element_draws, marginal, reference_label)
        if variable.sorted_draws.size:
            selected.append(variable)
        if len(selected) == max_count:
            break
    return selected


def evaluate_marginals(
    variables: Sequence[PlotVariable], method: str, points: Sequence[Array]
) -> list[Array | None]:
    """Evaluate `method` of each marginal at its `points`, in one call per model variable."""
    results: list[Array | None] = [None] * len(variables)
    for name in dict.fromkeys(variable.quantity.variable for variable in variables):
        indices = [i for i, variable in enumerate(variables) if variable.quantity.variable == name]
        marginal = variables[indices[0]].marginal
        if marginal is None:
            continue
        rows = max(len(points[index]) for index in indices)
        grid = np.full((rows, int(np.prod(marginal.shape))), 0.5)
        for index in indices:
            grid[: len(points[index]), variables[index].quantity.index] = points[index]
        with np.errstate(all="ignore"):
            values = getattr(marginal, method)(grid.reshape(rows, *marginal.shape))
        for index in indices:
            column = np.reshape(values, grid.shape)[:, variables[index].quantity.index]
            results[index] = column[: len(points[index])]
    return results


def compute_plot_ranges(variables: Sequence[PlotVariable]) -> list[tuple[float, float]]:
    """For each variable, a range that covers the bulk of its draws and its marginal."""
    references = evaluate_marginals(variables, "quantile", [RANGE_PROBABILITIES] * len(variables))
    samples = (np.quantile(variable.sorted_draws, RANGE_PROBABILITIES) for variable in variables)
    return [
        compute_plot_range([sample] if reference is None else [sample, reference])
        for sample, reference in zip(samples, references, strict=True)
    ]


def compute_plot_range(quantile_sets: Sequence[Array]) -> tuple[float, float]:
    """The range of sets of quantiles at RANGE_PROBABILITIES, with heavy tails truncated."""
    ends = []
    for lowest, low, high, highest in quantile_sets:
        max_tail_length = 1.5 * (high - low) or np.inf
        ends += [max(lowest, low - max_tail_length), min(highest, high + max_tail_length)]
    finite = [end for end in ends if np.isfinite(end)]
    start, stop = min(finite), max(finite)
    if stop - start <= 1e-13 * abs(start):
        margin = abs(start) / 100 or 0.5
        return start - margin, stop + margin
    return start, stop
