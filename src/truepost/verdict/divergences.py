"""The one rule by which divergences enter a verdict, in `compare` and in `calibrate`."""

from dataclasses import dataclass, field

import numpy as np

from truepost.core.draws import Chains
from truepost.core.types import Array
from truepost.verdict.probe import Probe

# Unbiased NUTS runs on non-centered models diverge in about 0.1% of their transitions, and runs
# that cannot enter the neck of a funnel in 2% or more.
MAX_DIVERGENT_FRACTION = 0.01


@dataclass(frozen=True)
class Divergences:
    """The fraction of a run's transitions that diverged, and that which hard boundaries explain.

    NUTS records a divergence whenever a trajectory crosses a boundary beyond which the log
    density is -inf. It rejects that part of the trajectory, which leaves the draws unbiased.
    """

    fraction: float
    boundary_fraction: float = 0.0
    # As `Probe.find_boundary` returns them.
    crossings: Array | None = field(default=None, compare=False)

    @property
    def is_excessive(self) -> bool:
        """Whether the divergences that no boundary explains rule out a pass."""
        return self.fraction - self.boundary_fraction > MAX_DIVERGENT_FRACTION

    @property
    def is_due_to_boundary(self) -> bool:
        """Whether the divergences would be excessive without the model's boundaries."""
        return self.fraction > MAX_DIVERGENT_FRACTION and not self.is_excessive


def measure_divergences(chains: Chains, probe: Probe | None) -> Divergences:
    """The model is probed only if that can change the decision. No model means no boundary."""
    divergences = Divergences(float(np.mean(chains.stats.get("diverging", 0) != 0)))
    if probe is None or not divergences.is_excessive:
        return divergences
    return Divergences(divergences.fraction, *probe.find_boundary(chains))
