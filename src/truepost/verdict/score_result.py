"""The output of the score test, as plain data. The caller allocates alpha and decides."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

import numpy as np

from truepost.core.types import Array
from truepost.verdict.mean_test import Estimate


@dataclass(frozen=True)
class Reason:
    """A condition that forbids a pass (`"inconclusive"`) or forces a failure (`"fail"`).

    For mass that the draws miss, `effect_size` is its probability and `direction` its side.
    For a missed mode, `point` is a point in it on the unconstrained space, shaped (coordinate,).
    """

    code: str
    variable: str | None
    message: str
    verdict: Literal["inconclusive", "fail"] = "inconclusive"
    direction: str = ""
    effect_size: float = 0.0
    point: Array | None = field(default=None, compare=False)


@dataclass(frozen=True)
class HypothesisTests:
    """Hypothesis tests as columns, each shaped (test,).

    Attributes:
        variable: The free variable that the test blames.
        element: The flat index, in C order, in that variable. -1 means the whole variable.
        kind: "mean", "sd", "tail", "conditional", "dependence", "funnel" or "mode".
        direction: How the draws differ from the posterior, as a predicate: "too high".
        effect_size: The estimated discrepancy. It is the ratio of the draws' sd to the posterior's
            for "sd", a correlation for "dependence", a probability for "funnel" and "mode", and a
            non-negative number of posterior sds otherwise.
        p_value: Not corrected for multiplicity.
        statistic: The absolute test statistic, which orders p-values that underflow to 0.
    """

    variable: Array
    element: Array
    kind: Array
    direction: Array
    effect_size: Array
    p_value: Array
    statistic: Array

    @classmethod
    def from_columns(cls, *columns: Any) -> HypothesisTests:
        """Build the table from columns in the order of the attributes. Scalars are broadcast."""
        return cls(*(np.array(column).ravel() for column in np.broadcast_arrays(*columns)))

    @classmethod
    def concatenate(cls, tables: Sequence[HypothesisTests]) -> HypothesisTests:
        return cls(*(np.concatenate([getattr(t, f.name) for t in tables]) for f in fields(cls)))

    def select_rows(self, mask: Array) -> HypothesisTests:
        return replace(self, **{f.name: getattr(self, f.name)[mask] for f in fields(self)})

    def __len__(self) -> int:
        return len(self.p_value)


@dataclass(frozen=True)
class Family:
    """Tests that share `alpha_fraction` of alpha by Bonferroni's bound.

    If `is_marginal`, each rejection is about its own element. Otherwise one biased element also
    causes rejections in the elements that depend on it: blame only the largest `statistic`, and
    only if no marginal family rejects.
    """

    name: str
    alpha_fraction: float
    is_marginal: bool
    tests: HypothesisTests

    def compute_level(self, alpha: float) -> float:
        """The significance level of each test, when the whole score test has level `alpha`."""
        return alpha * self.alpha_fraction / max(len(self.tests), 1)


@dataclass(frozen=True)
class StandardErrors:
    """The precision of the tests on one variable. Each array is shaped (element,).

    Attributes:
        mean: Of the bias of the mean, in posterior sds. Infinite where no test is valid.
        log_sd: Of the logarithm of the ratio of the sds. Infinite where no test is valid.
        degrees_of_freedom: Of both.
    """

    mean: Array
    log_sd: Array
    degrees_of_freedom: Array

    def compute_detectable_bias(self, mean_level: float, sd_level: float) -> tuple[Array, Array]:
        """The shift in sds, and the relative error of the sd, that are rejected with 98% power."""
        shift, log_ratio = (
            Estimate(np.zeros_like(error), error, self.degrees_of_freedom).compute_detectable_value(
                level
            )
            for error, level in ((self.mean, mean_level), (self.log_sd, sd_level))
        )
        with np.errstate(over="ignore"):
            return shift, np.expm1(log_ratio)


@dataclass(frozen=True)
class ScoreResult:
    """The families, whose `alpha_fraction`s sum to 1, and the precision by free variable."""

    families: tuple[Family, ...]
    standard_errors: dict[str, StandardErrors]
    reasons: tuple[Reason, ...]

    def compute_detectable_bias(self, alpha: float) -> dict[str, tuple[Array, Array]]:
        """For each variable, `StandardErrors.compute_detectable_bias` at the suggested levels."""
        levels = {family.name: family.compute_level(alpha) for family in self.families}
        default = min(levels.values(), default=alpha)
        return {
            name: errors.compute_detectable_bias(
                levels.get("mean", default), levels.get("sd", default)
            )
            for name, errors in self.standard_errors.items()
        }
