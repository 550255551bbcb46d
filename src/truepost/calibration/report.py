"""The result of simulation-based calibration (SBC)."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from truepost.calibration.uniformity import RankStatistics
from truepost.core.report import BaseReport, Summary, Verdict, create_table
from truepost.core.types import Array

if TYPE_CHECKING:
    from pandas import DataFrame

_HEADER = ("", "bias in sds", "sd ratio", "50% coverage", "90% coverage", "adjusted p", "")


@dataclass(frozen=True, eq=False, repr=False)
class Calibration(BaseReport):
    """One verdict on the uniformity of every quantity's ranks.

    Attributes:
        quantities: The rank statistics of each quantity.
        ranks: The fractional rank of the true value among the draws, in (0, 1), shaped
            (simulation, quantity). A failed fit has a row of nan.
        failed: The number of simulations without ranks.
        divergent: The number of fits with a divergence. Their ranks are included.
        unmixed: The number of fits with too low an ESS at the maximum length. So are theirs.
        kept_draws: The median number of draws in a fit after thinning.
        detectable_bias: The bias, in posterior sds, that is detected with a power of 90%.
        detectable_spread: The relative error of an sd that is detected with that power.
    """

    kind = "calibration"
    method = "simulation-based calibration"
    _json_attributes = (
        *("model", "method", "alpha", "seed", "simulations", "failed", "divergent", "unmixed"),
        *("kept_draws", "detectable_bias", "detectable_spread", "quantities"),
    )

    verdict: Verdict
    reason: str
    alpha: float
    simulations: int
    quantities: tuple[RankStatistics, ...]
    ranks: Array
    failed: int
    divergent: int
    unmixed: int
    kept_draws: int
    detectable_bias: float
    detectable_spread: float
    notes: tuple[str, ...] = ()
    seed: int | None = None
    model: str = ""
    description: str = ""
    hyperparameters: dict[str, Any] = field(default_factory=dict)

    @property
    def table(self) -> DataFrame:
        """One row for each quantity."""
        return create_table(RankStatistics, self.quantities)

    def select_worst_indices(self, count: int) -> list[int]:
        """The sorted indices of the `count` quantities with the smallest p-values."""
        p_values = [quantity.p_value for quantity in self.quantities]
        return sorted(np.argsort(p_values, kind="stable")[:count].tolist())

    def summarize(self, max_rows: int) -> Summary:
        rows = [_format_row(self.quantities[i]) for i in self.select_worst_indices(max_rows)]
        details = [
            f"Of {self.simulations:,} fits, {self.failed:,} failed, {self.unmixed:,} did not mix "
            f"and {self.divergent:,} had divergences. "
            f"The median fit kept {self.kept_draws} draws after thinning.",
            f"Seed {self.seed}, alpha {self.alpha:g}.",
        ]
        return Summary(self.model, _HEADER, rows, len(self.quantities), details)


def _format_row(quantity: RankStatistics) -> list[str]:
    return [
        quantity.name,
        f"{quantity.bias:+.2f}",
        f"{quantity.sd_ratio:.2f}",
        f"{quantity.coverage_50:.0%}",
        f"{quantity.coverage_90:.0%}",
        f"{quantity.p_value:.2g}",
        quantity.problem,
    ]
