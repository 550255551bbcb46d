"""The result of testing draws against a posterior."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from truepost.core.draws import Chains
from truepost.core.findings import CauseFigure, Finding
from truepost.core.report import BaseReport, Summary, Verdict, create_table
from truepost.core.types import Values
from truepost.distributions.posterior import Posterior
from truepost.verdict.messages import format_number

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame
    from xarray import DataTree

SCORE_TEST = "score test"


@dataclass(frozen=True)
class Quantity:
    """The statistics of one element of one variable. A number that is unavailable is nan.

    Attributes:
        name: The element's ArviZ label, such as `theta[Bush]`.
        index: Its index in the reference's variable, flattened in C order.
        exact_mean: The reference's mean, which is an estimate under importance sampling.
        p_value: Its smallest p-value, adjusted for every test in the report.
        finding: The message for a verdict other than a pass.
        partner: The other quantity, if the message is about their dependence.
        has_unknown_moment: Whether a nan in `exact_mean` or `exact_sd` stands for a moment that
            could not be computed. Otherwise it stands for one that does not exist.
        effect_size: The size of a rejected discrepancy or of missing mass, as an approximate total
            variation distance from the posterior. 0 if there is neither.
    """

    name: str
    variable: str
    index: int
    exact_mean: float
    exact_sd: float
    mean: float
    sd: float
    mcse_mean: float
    mcse_sd: float
    ess_bulk: float
    ess_tail: float
    r_hat: float
    p_value: float = math.nan
    verdict: Verdict = "inconclusive"
    finding: str = ""
    partner: str = ""
    has_unknown_moment: bool = False
    effect_size: float = 0.0


@dataclass(frozen=True, eq=False, repr=False)
class Report(BaseReport):
    """A verdict on MCMC draws, with its test statistics.

    Attributes:
        reason: The explanation of the verdict. For a pass, it states the detectable effect size.
        suspicious: Whether a confirmation run could resolve or confirm the verdict.
        quantities: The statistics of each element that was tested.
        method: The reference's method, "score test", or None if no test applied.
        p_value: The smallest adjusted p-value. The verdict is a fail if it is below `alpha`.
        divergences: The number of divergent transitions, or None if they were not recorded.
        unjudged: The variables of the draws that were not tested.
        model: The model's name.
        description: The model's specification, as text.
        fit: Plots the data and the fit on an empty figure, from draws shaped (draw, ...).
        detectable_bias: For a pass, the shift of the normal scores that it rules out.
        detectable_spread: For a pass, the relative error of their scale that it rules out.
        sampler: The software that produced the draws; by default `chains.sampler`.
        findings: Defects of the model, and the causes of a run that does not pass or diverges.
        cause_figure: The data of `plot("cause")`.
        label_invariant: Under label switching, the report on the draws with sorted components.
    """

    kind = "comparison"
    _json_attributes = (
        *("model", "method", "sampler", "alpha", "p_value", "divergences", "seed"),
        *("detectable_bias", "detectable_spread", "findings", "quantities", "unjudged"),
        "label_invariant",
    )

    verdict: Verdict
    reason: str
    chains: Chains
    reference: Posterior | None = None
    quantities: tuple[Quantity, ...] = ()
    suspicious: bool = False
    alpha: float = 0.01
    method: str | None = None
    p_value: float = math.nan
    divergences: int | None = None
    unjudged: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    model: str = ""
    description: str = ""
    hyperparameters: dict[str, Any] = field(default_factory=dict)
    seed: int | None = None
    fit: Callable[[Figure, Values], None] | None = None
    detectable_bias: float = math.nan
    detectable_spread: float = math.nan
    sampler: str = ""
    findings: list[Finding] = field(default_factory=list)
    cause_figure: CauseFigure | None = None
    label_invariant: Report | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "sampler", self.sampler or self.chains.sampler)

    @cached_property
    def draws(self) -> DataTree:
        """The tested draws, for ArviZ."""
        return self.chains.to_datatree()

    @cached_property
    def table(self) -> DataFrame:
        """One row for each quantity."""
        omitted = ["variable", "index"]
        if self.method == SCORE_TEST:
            omitted += ["exact_mean", "exact_sd", "has_unknown_moment"]
        return create_table(Quantity, self.quantities).drop(columns=omitted)

    @property
    def is_reference_estimated(self) -> bool:
        return self.method == "importance sampling"

    @property
    def caveat(self) -> str:
        """The method, and what a pass by that method does not establish."""
        if self.method is None:
            return "Reference: none. R-hat and ESS can be acceptable although the draws are biased."
        if self.method == SCORE_TEST:
            return (
                "Reference: none. A score test checks the draws against the gradient of the log "
                "density where they are, and learns little of regions that they never visit."
            )
        method = self.method + ", a Monte Carlo estimate" * self.is_reference_estimated
        if self.reference and self.reference.error:
            method += f", with an error of about {self.reference.error:.1g} sd"
        return (
            f"Reference: {method}. The verdict is on whether the draws follow it, not on whether "
            "the model is the one you intended or fits the data."
        )

    @property
    def sampling_summary(self) -> str:
        """The sampler, the size of the run and its worst diagnostics, in one line."""
        parts = [f"Sampler: {self.sampler}"] if self.sampler else []
        if self.chains.values:
            chain_count, draw_count = next(iter(self.chains.values.values())).shape[:2]
            parts.append(f"{chain_count} chain{'s' * (chain_count != 1)} of {draw_count:,} draws")
        for column, select, template in (
            ("r_hat", max, "largest R-hat {:.3f}"),
            ("ess_bulk", min, "smallest bulk ESS {:,.0f}"),
            ("ess_tail", min, "smallest tail ESS {:,.0f}"),
        ):
            values = [getattr(quantity, column) for quantity in self.quantities]
            if known := [value for value in values if not math.isnan(value)]:
                parts.append(template.format(select(known)))
        if self.divergences is None:
            parts.append("divergences not recorded")
        else:
            parts.append(f"{self.divergences:,} divergence{'s' * (self.divergences != 1)}")
        return "; ".join(parts) + "."

    def select_worst(self, count: int) -> list[Quantity]:
        """The `count` worst quantities: by effect size, then failures before the rest."""

        def get_sort_key(quantity: Quantity) -> tuple[float, int, float, float]:
            rank = ("fail", "inconclusive", "pass").index(quantity.verdict)
            # Inconclusive quantities are ordered by ESS alone, with nan first.
            p_value = 0.0 if quantity.verdict == "inconclusive" else quantity.p_value
            ess = -1.0 if math.isnan(quantity.ess_bulk) else quantity.ess_bulk
            return -quantity.effect_size, rank, p_value, ess

        return sorted(self.quantities, key=get_sort_key)[:count]

    def summarize(self, max_rows: int) -> Summary:
        label = "ref. {} (est.)" if self.is_reference_estimated else "exact {}"
        header = ["", label.format("mean"), "mean", "MCSE", label.format("sd"), "sd"]
        header += ["bulk ESS", "tail ESS", "R-hat", ""]
        total = len(self.quantities)
        shown = self.quantities if total <= max_rows else self.select_worst(max_rows)
        rows = [header, *map(_format_row, shown)]
        if self.reference is None:
            for row in rows:
                del row[4], row[1]  # The reference's sd and mean.
        details = [self.sampling_summary, self.caveat]
        return Summary(self.model, rows[0], rows[1:], total, details, self.findings)


def _format_row(quantity: Quantity) -> list[str]:
    """The cells of one row. The sd determines the precision of the means."""
    scale = quantity.exact_sd if 0 < quantity.exact_sd < math.inf else quantity.sd
    exact_mean, exact_sd = (
        "unknown" if quantity.has_unknown_moment and cell == "nan" else cell
        for cell in (format_number(quantity.exact_mean, scale), format_number(quantity.exact_sd))
    )
    cells = [
        exact_mean,
        format_number(quantity.mean, scale),
        format_number(quantity.mcse_mean, 10 * quantity.mcse_mean),
        exact_sd,
        format_number(quantity.sd),
        f"{quantity.ess_bulk:,.0f}",
        f"{quantity.ess_tail:,.0f}",
        f"{quantity.r_hat:.3f}",
    ]
    return [quantity.name, *("-" if cell == "nan" else cell for cell in cells), quantity.verdict]
