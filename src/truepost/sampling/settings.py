"""The options of one MCMC run."""

import os
from dataclasses import dataclass

from truepost.core.draws import MAX_STORED_VALUES
from truepost.core.validation import validate_integer, validate_probability
from truepost.errors import InputError

# nutpie allocates a sampler and a trace for each chain, however short the chains are.
MAX_CHAINS = 1024
# About this many sampler statistics are stored with each draw.
_STATISTIC_COUNT = 20


@dataclass(frozen=True)
class Settings:
    draws: int = 1000
    chains: int = 4
    tune: int | None = None
    cores: int | None = None
    target_accept: float = 0.8
    progress: bool = False

    def __post_init__(self) -> None:
        validate_integer("draws", self.draws, 1)
        validate_integer("chains", self.chains, 1, MAX_CHAINS)
        validate_probability("target_accept", self.target_accept)
        for name in ("tune", "cores"):
            if (value := getattr(self, name)) is not None:
                validate_integer(name, value, 1)

    @property
    def thread_count(self) -> int:
        return min(self.chains, self.cores or os.process_cpu_count() or 1)

    def validate_trace_size(self, values_per_draw: int) -> None:
        length = self.draws + (self.tune or 0)
        if self.chains * length * (values_per_draw + _STATISTIC_COUNT) > MAX_STORED_VALUES:
            raise InputError(
                f"{self.chains} chains of {length:,} iterations with {values_per_draw:,} values "
                f"each exceed the limit of {MAX_STORED_VALUES:,} stored values. Reduce draws, or "
                "keep fewer Deterministics."
            )
