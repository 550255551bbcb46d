"""The interface of a draw test: draws in; p-values, effects and reasons to withhold a pass out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from truepost.core.draws import Chains
from truepost.core.types import Array
from truepost.distributions.posterior import Posterior
from truepost.verdict.compared_variable import ComparedVariable
from truepost.verdict.divergences import Divergences, measure_divergences
from truepost.verdict.findings import DrawFinding, FindingKind
from truepost.verdict.mean_test import compute_degrees_of_freedom
from truepost.verdict.probe import Probe
from truepost.verdict.variable_summary import Variable

# One slow element makes the others' errors less certain, down to this many degrees of freedom.
MIN_SHARED_DEGREES_OF_FREEDOM = 12


@dataclass(frozen=True)
class Run:
    """One set of draws, and what is known of its posterior: a reference, a model, or both."""

    chains: Chains
    variables: Sequence[Variable]
    reference: Posterior | None = None
    probe: Probe | None = None

    @cached_property
    def element_count(self) -> int:
        return sum(len(variable.elements) for variable in self.variables)

    @cached_property
    def compared_variables(self) -> list[ComparedVariable]:
        """The variables that have a marginal in the reference."""
        return [variable for variable in self.variables if isinstance(variable, ComparedVariable)]

    @cached_property
    def divergences(self) -> Divergences:
        return measure_divergences(self.chains, self.probe)

    @cached_property
    def max_degrees_of_freedom(self) -> int:
        """The degrees of freedom that the slowest element allows any test."""
        ess = min(x.get_ess("bulk")[~x.is_constant].min(initial=np.inf) for x in self.variables)
        return max(int(compute_degrees_of_freedom(np.array(ess))), MIN_SHARED_DEGREES_OF_FREEDOM)


@dataclass(frozen=True)
class Hypotheses:
    """A table of null hypotheses. Each array is shaped (row,).

    Attributes:
        elements: The element that a rejection blames, as in `Variable.indices`.
        p_values: Adjusted for all hypotheses of the draw test, so comparable with its `alpha`.
        explain: Returns the findings of a row. It is called only for a rejected one.
        partners: The second element of a hypothesis on a pair.
        is_exact: Whether the p-values hold for any chain, so that no second run can overturn them.
    """

    elements: Array
    p_values: Array
    explain: Callable[[int], list[DrawFinding]]
    partners: Array | None = None
    is_exact: bool = False

    @classmethod
    def create_certain(cls, findings: Sequence[DrawFinding], is_exact: bool) -> Hypotheses:
        """A row with the p-value 0 for each of `findings`."""
        elements = np.array([finding.index for finding in findings], dtype=int)
        return cls(elements, np.zeros(len(findings)), lambda row: [findings[row]], None, is_exact)


@dataclass(frozen=True)
class Effect:
    """An estimate that is 0 for correct draws. `variable` and `index` are as in a finding."""

    variable: str
    index: int | None
    value: float
    standard_error: float
    is_significant: bool


# The keys belong to one draw test, and identify the same effect in two runs.
type Effects = dict[tuple[Any, ...], Effect]


@dataclass
class DrawTestResult:
    """The output of one draw test.

    Attributes:
        withheld: The reasons to withhold a pass.
        effects: The significant effects, and those that the test was asked to estimate again.
        detectable: By variable, the shift in sds and the relative change of scale that would be
            denied a pass with 98% power, shaped (element, 2).
        detectable_correlation: The same for the error of a correlation.
        pass_kind: States the bound of a pass, from `shift`, `stretch` and `scope`.
    """

    hypotheses: list[Hypotheses] = field(default_factory=list)
    withheld: list[DrawFinding] = field(default_factory=list)
    effects: Effects = field(default_factory=dict)
    detectable: dict[str, Array] = field(default_factory=dict)
    detectable_correlation: float = 0.0
    pass_kind: FindingKind | None = None
    notes: list[DrawFinding] = field(default_factory=list)


class DrawTest(Protocol):
    """A hypothesis test on draws. A module with these two functions implements it."""

    def get_alpha_weight(self, run: Run) -> float:
        """The test's part of alpha, relative to the other tests'. 0 if it does not apply."""

    def run_test(self, run: Run, alpha: float, retested: Effects) -> DrawTestResult:
        """Test at level `alpha`. `retested` has the significant effects of an earlier run."""
