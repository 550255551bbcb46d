"""From the results of the simulations to one verdict."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from truepost.calibration.ranking import SUMMARY_COUNT
from truepost.calibration.report import Calibration
from truepost.calibration.uniformity import (
    FailureType,
    RankTestResult,
    compute_detectable_effects,
    run_rank_tests,
)
from truepost.core.labels import Labels
from truepost.core.report import Verdict
from truepost.core.types import Array, Values
from truepost.errors import InputError
from truepost.verdict.divergences import MAX_DIVERGENT_FRACTION, Divergences

# A fit with a lower ESS is unmixed: it keeps fewer than 20 draws.
_MIN_ESS = 40
# A pass requires that at most these fractions of the fits failed, or were unmixed or divergent.
_MAX_FAILED_FRACTION, _MAX_UNRELIABLE_FRACTION = 0.01, 0.05
# It also requires that a bias of this many posterior sds would have been detected.
_MAX_DETECTABLE_BIAS = 0.75
# 400 MB of ranks.
_MAX_RANK_COUNT = 50_000_000
# A report quotes this many kinds of failure, and this many error messages.
_MAX_LISTED = 3


@dataclass(frozen=True)
class SimulationResult:
    """All that is kept of one simulation. A failed one has an `error` and no ranks.

    Attributes:
        ranks: The rank statistics in (0, 1), by name, each with the shape of its quantity.
        data_summaries: Shaped (SUMMARY_COUNT,).
        kept: The number of draws after thinning.
    """

    index: int
    ranks: Values = field(default_factory=dict)
    data_summaries: Array = field(default_factory=lambda: np.zeros(SUMMARY_COUNT))
    ess: float = 0
    kept: int = 0
    divergence_rate: float = 0
    boundary_divergence_rate: float = 0
    error: str = ""


class ResultAccumulator:
    """Collects results in arrays shaped (simulation, ...), so their order does not matter."""

    def __init__(self, simulations: int) -> None:
        self.simulations, self.count = simulations, 0
        self.is_finished, self._is_too_divergent = np.zeros((2, simulations), dtype=bool)
        self._ranks: dict[str, Array] = {}
        self._errors: dict[int, str] = {}
        self._data_summaries = np.zeros((simulations, SUMMARY_COUNT))
        self._ess, self._kept_counts, self._divergence_rates = np.zeros((3, simulations))

    def add(self, result: SimulationResult) -> None:
        index = result.index
        self.count += not self.is_finished[index]
        self.is_finished[index] = True
        if result.error:
            self._errors[index] = result.error
            return
        self._ranks = self._ranks or self._allocate_ranks(result.ranks)
        if (shapes := {name: x.shape for name, x in result.ranks.items()}) != self._shapes:
            raise InputError(
                f"Every simulation must give the same quantities, got {self._shapes} and {shapes}."
            )
        for name, ranks in result.ranks.items():
            self._ranks[name][index] = ranks
        self._ess[index], self._kept_counts[index] = result.ess, result.kept
        self._data_summaries[index] = result.data_summaries
        self._divergence_rates[index] = result.divergence_rate
        divergences = Divergences(result.divergence_rate, result.boundary_divergence_rate)
        self._is_too_divergent[index] = divergences.is_excessive

    def create_report(self, labels: Labels, alpha: float) -> Calibration:
        names = [
            x
            for name, shape in self._shapes.items()
            for x in labels.format_element_names(name, shape)
        ]
        columns = [array.reshape(self.simulations, -1) for array in self._ranks.values()]
        ranks = np.hstack([np.empty((self.simulations, 0)), *columns])
        # Whether a fit fails depends on the data alone, so the other ranks stay uniform.
        is_fitted = self._kept_counts > 0
        fit_count = int(is_fitted.sum())
        kept_draws = int(np.median(self._kept_counts[is_fitted])) if fit_count else 0
        tests, bias, sd_error = [], np.inf, np.inf
        if fit_count >= 2:
            tests = run_rank_tests(ranks[is_fitted], names, alpha, self._data_summaries[is_fitted])
            bias, sd_error = compute_detectable_effects(fit_count, len(names), kept_draws, alpha)
        unmixed_count = int((self._ess[is_fitted] < _MIN_ESS).sum())
        errors = Counter(self._errors[i] for i in sorted(self._errors)).most_common(_MAX_LISTED)
        return Calibration(
            *self._decide_verdict(tests, unmixed_count, bias, sd_error),
            alpha,
            self.simulations,
            tuple(test.statistics for test in tests),
            ranks[:, : len(tests)],
            failed=len(self._errors),
            divergent=int(np.count_nonzero(self._divergence_rates)),
            unmixed=unmixed_count,
            kept_draws=kept_draws,
            detectable_bias=bias,
            detectable_spread=sd_error,
            notes=tuple(f"{count:,} failed with {error}" for error, count in errors),
        )

    @property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: array.shape[1:] for name, array in self._ranks.items()}

    def _allocate_ranks(self, ranks: Values) -> dict[str, Array]:
        quantity_count = sum(array.size for array in ranks.values())
        if quantity_count * self.simulations > _MAX_RANK_COUNT:
            raise InputError(
                f"{self.simulations:,} simulations of {quantity_count:,} quantities exceed the "
                f"limit of {_MAX_RANK_COUNT:,} ranks."
            )
        return {name: np.full((self.simulations, *x.shape), np.nan) for name, x in ranks.items()}

    def _decide_verdict(
        self, tests: Sequence[RankTestResult], unmixed_count: int, bias: float, sd_error: float
    ) -> tuple[Verdict, str]:
        if failures := [test for test in tests if test.failure_types]:
            return "fail", _describe_failures(failures)
        unmixed = f"had an ESS below {_MIN_ESS}. Increase draws."
        divergent = (
            f"diverged in over {MAX_DIVERGENT_FRACTION:.0%} of their draws, other than at a hard "
            "boundary. Raise target_accept, or reparameterize the model."
        )
        for count, max_fraction, message in [
            (len(self._errors), _MAX_FAILED_FRACTION, "failed, so data like theirs are untested."),
            (unmixed_count, _MAX_UNRELIABLE_FRACTION, unmixed),
            (int(self._is_too_divergent.sum()), _MAX_UNRELIABLE_FRACTION, divergent),
        ]:
            if count > max_fraction * self.simulations:
                return "inconclusive", f"{count:,} of {self.simulations:,} fits {message}"
        if bias > _MAX_DETECTABLE_BIAS:
            return "inconclusive", (
                f"Too few simulations ({self.simulations:,}) to reliably detect a bias of "
                f"{_MAX_DETECTABLE_BIAS} sd."
            )
        return "pass", (
            f"The ranks of every quantity are uniform over {self.simulations:,} simulations. "
            f"In a continuous quantity, the tests would have detected a bias of {bias:.2f} sd, or "
            f"an error of {sd_error:.0%} in the sd."
        )


def _describe_failures(failures: Sequence[RankTestResult]) -> str:
    """One sentence for the most significant quantity with each combination of failure types."""
    worst: dict[tuple[FailureType, ...], RankTestResult] = {}
    for failure in sorted(failures, key=lambda failure: failure.statistics.p_value):
        worst.setdefault(failure.failure_types, failure)
    sentences = list(map(_describe_failure, worst.values()))[:_MAX_LISTED]
    if len(failures) > len(sentences):
        sentences.append(f"In total, {len(failures):,} quantities fail.")
    return " ".join(sentences)


def _describe_failure(failure: RankTestResult) -> str:
    quantity, types, effects = failure.statistics, set(failure.failure_types), []
    if types & {FailureType.BIASED_HIGH, FailureType.BIASED_LOW}:
        effects.append(f"its bias is about {abs(quantity.bias):.2f} sd")
    if types & {FailureType.TOO_NARROW, FailureType.TOO_WIDE}:
        effects.append(f"its sd is about {quantity.sd_ratio:.0%} of the correct one")
    if FailureType.DATA_DEPENDENT in types:
        effects.append("the data predict its ranks, so the fits weight the data incorrectly")
    else:
        effects.append(f"its 90% intervals have a coverage of {quantity.coverage_90:.0%}")
    return f"The posterior of {quantity.name} is {quantity.problem}: {'; '.join(effects)}."
