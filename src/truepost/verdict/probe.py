"""What the verdict can ask of a model, without importing PyMC."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from truepost.core.draws import Chains
from truepost.core.labels import Labels
from truepost.core.types import Array, Values
from truepost.distributions.posterior import Posterior
from truepost.verdict.score_result import ScoreResult


class Probe(Protocol):
    """Queries on the log density of a model. `truepost.probing` implements them for PyMC."""

    @property
    def free_names(self) -> Sequence[str]:
        """The names of the free variables."""

    @property
    def free_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each free variable."""

    @property
    def labels(self) -> Labels:
        """The model's dimensions and coordinates."""

    def run_score_test(
        self, values: Values, names: Sequence[str], rng: np.random.Generator
    ) -> ScoreResult:
        """Test the free variables `names`. `values` has all, shaped (chain, draw, ...)."""

    def is_reproduced(self, values: Values, name: str) -> bool:
        """Whether the model computes the draws of `name` from those of the free variables."""

    def find_boundary(self, chains: Chains) -> tuple[float, Array | None]:
        """The largest fraction of divergent transitions that hard boundaries can account for.

        Unless that is 0, also returns pairs of unconstrained points inside and outside a boundary,
        shaped (pair, 2, coordinate).
        """

    def is_in_support(self, point: Values) -> bool:
        """False if the log density is not finite at these values of the free variables."""


@dataclass(eq=False, repr=False)
class ModelPosterior(Posterior):
    """A derived posterior that carries the probe of its model to `compare`."""

    probe: Probe | None = None
