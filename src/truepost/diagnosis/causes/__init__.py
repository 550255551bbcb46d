"""The causes of a bad run. A rule is a function from `Evidence` to the causes that it shows."""

from collections.abc import Callable, Iterable

from truepost.diagnosis.causes.boundary import find_hard_boundaries
from truepost.diagnosis.causes.discrete import find_slow_discrete_variables
from truepost.diagnosis.causes.evidence import Cause, Evidence
from truepost.diagnosis.causes.funnel import find_funnels
from truepost.diagnosis.causes.modes import find_missed_modes, find_separated_chains
from truepost.diagnosis.causes.ridge import find_ridges
from truepost.diagnosis.factors import skip_unsupported

# An earlier cause explains the symptoms of its variables, so no later one is reported for them.
CAUSE_RULES: list[Callable[[Evidence], Iterable[Cause]]] = [
    find_separated_chains,
    find_funnels,
    find_missed_modes,
    find_slow_discrete_variables,
    find_hard_boundaries,
    find_ridges,
]


def find_causes(evidence: Evidence) -> list[Cause]:
    """Run every rule. One reports nothing on a graph that it cannot evaluate."""
    causes: list[Cause] = []
    for rule in CAUSE_RULES:
        explained = {name for cause in causes for name in cause.explained}
        with skip_unsupported():
            causes += [cause for cause in rule(evidence) if cause.variable not in explained]
    return causes
