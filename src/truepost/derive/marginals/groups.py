"""The marginals of elements that a numerical conditional integrates."""

from collections.abc import Callable
from functools import partial

import numpy as np
from pytensor.graph.basic import Variable

from truepost.core.types import Array
from truepost.derive.conditionals.base import NumericalConditional
from truepost.derive.joint import JointPosterior
from truepost.derive.solvers.base import match_elements
from truepost.distributions.base import Marginal, MomentCarrier
from truepost.distributions.composite import Pieces, SampledCdfMarginal

type Strategy = Callable[[Variable, Array], Pieces]


def _build_moments(conditional: NumericalConditional, columns: Array, points: Array) -> Marginal:
    return MomentCarrier(*(x[:, columns] for x in conditional.compute_moments(points)))


def find_group_elements(
    joint: JointPosterior, sample_expression: Strategy, variable: Variable, indices: Array
) -> Pieces:
    """Where the integrated elements have a quadrature rule, it also gives the moments."""
    latent = next((x for x in joint.algebra.elements if x.leaf is variable), None)
    if latent is None:
        return
    elements = joint.algebra.elements[latent].ravel()[indices]
    for solver in (x for x in joint.solvers if x.effective_size == np.inf):
        for conditional in (x for x in solver.conditionals if isinstance(x, NumericalConditional)):
            subset, columns = match_elements(elements, conditional.elements)
            build_moments = partial(_build_moments, conditional, columns)
            if len(subset) and (mixture := solver.build_mixture(build_moments)):
                sample = partial(sample_expression, variable, indices[subset])
                yield subset, SampledCdfMarginal(mixture, sample, latent.is_discrete)
