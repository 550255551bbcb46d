"""The registries of conditionals: closed forms for some latent variables, given the others.

Earlier entries take precedence. To add a conditional, subclass one of the base classes in a new
module and list it here.
"""

from truepost.derive.conditionals.base import Conditional, VariableConditional
from truepost.derive.conditionals.conjugate import Conjugate
from truepost.derive.conditionals.enumerated import Enumerated
from truepost.derive.conditionals.gaussian import Gaussian
from truepost.derive.conditionals.groups.conditional import Grouped
from truepost.derive.conditionals.markov import MarkovNetwork
from truepost.derive.conditionals.prior_only import PriorOnly
from truepost.derive.conditionals.wishart import NormalWishart

# These eliminate whole variables from the model graph, before the symbolic rewrite.
VARIABLE_CONDITIONALS: list[type[VariableConditional]] = [NormalWishart, PriorOnly]
# These eliminate elements from the symbolic log density.
CONDITIONALS: list[type[Conditional]] = [Gaussian, Conjugate, Enumerated, MarkovNetwork, Grouped]
