from .marginal import Marginal as Marginal
from .posterior import Posterior as Posterior
