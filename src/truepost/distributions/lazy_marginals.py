"""The marginals of a posterior that computes each one on request."""

from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from truepost.distributions.base import Marginal
from truepost.errors import NoExactPosterior


class LazyMarginals(Mapping[str, Marginal]):
    """Marginals by name.

    An omitted Deterministic is not iterated over, but is a member, so that requesting it raises
    `NoExactPosterior` with the reason in `omitted`.
    """

    def __init__(self, names: Collection[str], omitted: dict[str, str]) -> None:
        self._names, self.omitted = names, omitted

    @abstractmethod
    def compute_marginal(self, name: str) -> Marginal: ...

    def __contains__(self, name: object) -> bool:
        return name in self.omitted or name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, name: str) -> Marginal:
        if name in self.omitted:
            raise NoExactPosterior(f"The Deterministic {name} is omitted. {self.omitted[name]}")
        return self.compute_marginal(name)

    def get(self, name: str, default: Any = None) -> Any:
        return default if name in self.omitted else super().get(name, default)
