"""Whether a second run rules out the significant effects of a first."""

import numpy as np

from truepost.verdict.draw_test import Effect, Effects
from truepost.verdict.findings import DrawFinding, FindingKind, Priority
from truepost.verdict.mean_test import POWER_Z

# A second run that deviates this many standard errors in the same direction replicates an effect.
# Chance does so once in 200 runs.
REPLICATION_Z = 2.6

NOT_RULED_OUT = FindingKind(
    "The second run does not rule out the discrepancy that the first showed in {variable}; take "
    "more draws",
    Priority.NOT_RULED_OUT,
)


def find_persistent_effects(first: Effects, second: Effects) -> list[DrawFinding]:
    """A finding for each effect in `first` that the same test's `second` does not rule out."""
    return [
        NOT_RULED_OUT.create_finding(effect.variable, effect.index)
        for key, effect in second.items()
        if key in first and _is_persistent(first[key], effect)
    ]


def _is_persistent(first: Effect, second: Effect) -> bool:
    """Whether `second` replicates `first`, or fails to reject its size with 98% power."""
    value, error = np.sign(first.value) * second.value, second.standard_error
    return bool(value + POWER_Z * error > abs(first.value) or value > REPLICATION_Z * error)
