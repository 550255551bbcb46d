"""The names that `truepost.analytic` exports from `truepost.distributions`."""

from truepost.distributions.base import Marginal, Standard
from truepost.distributions.composite import Stacked
from truepost.distributions.empirical import Empirical
from truepost.distributions.expectations import Expectation, entropy, kl_divergence
from truepost.distributions.generalized_gamma import SquareRoot
from truepost.distributions.posterior import Posterior

__all__ = [
    "Empirical",
    "Expectation",
    "Marginal",
    "Posterior",
    "SquareRoot",
    "Stacked",
    "Standard",
    "entropy",
    "kl_divergence",
]
