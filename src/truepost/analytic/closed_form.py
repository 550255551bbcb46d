"""A conjugate posterior, with its posterior predictive and sequential update."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from truepost.core.types import Array, Values
from truepost.distributions.posterior import Posterior


@dataclass(frozen=True)
class Estimates:
    """Three point estimates of one variable. One that is not unique, or does not exist, is nan."""

    mle: Array
    map: Array
    mean: Array


@dataclass(eq=False, repr=False, kw_only=True)
class ClosedForm(Posterior):
    """A posterior from a conjugate update.

    Attributes:
        parameters: Those of the posterior's family, such as a Beta's `a` and `b`.
        mle: The maximum-likelihood estimate of each variable.
        map: The joint mode of the posterior.
        update: Takes more data, in the same form, and returns the posterior of all the data.
        predictive: Returns the posterior predictive, as a frozen SciPy distribution.
    """

    parameters: Mapping[str, Any]
    mle: Mapping[str, Any]
    map: Mapping[str, Any]
    update: Callable[..., ClosedForm]
    predictive: Callable[..., Any]

    def estimates(self, name: str) -> Estimates:
        """The maximum-likelihood estimate, the MAP and the posterior mean, side by side."""
        mean = self.mean(name)
        return Estimates(np.asarray(self.mle[name])[()], np.asarray(self.map[name])[()], mean)

    def labelled(
        self, dims: Mapping[str, Sequence[str]], coords: Mapping[str, Sequence[Any]]
    ) -> Self:
        def update(*data: Any, **keywords: Any) -> ClosedForm:
            return self.update(*data, **keywords).labelled(dims, coords)

        return replace(super().labelled(dims, coords), update=update)

    def select(self, **names: str) -> ClosedForm:
        """Some of the variables, under new names: `select(slope="beta")`."""

        def rename(values: Mapping[str, Any]) -> Values:
            return {new: values[old] for new, old in names.items()}

        return replace(
            self,
            marginals={new: self.marginal(old) for new, old in names.items()},
            draw=lambda n, rng: rename(self.draw(n, rng)),
            mle=rename(self.mle),
            map=rename(self.map),
            update=lambda *data, **keywords: self.update(*data, **keywords).select(**names),
        )
