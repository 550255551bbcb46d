"""A discrete variable as the integer part of a continuous one, which NUTS can sample.

The continuous variable is the discrete one plus a uniform fraction. Its transform maps a standard
normal through the inverse CDF of its conditional posterior. On the unconstrained space the log
density is therefore the marginal one, with the discrete variable summed out, plus that of
independent standard normals. The generative model is unchanged, so predictive sampling and
pointwise log likelihoods need no special handling, and any sampler recovers the discrete draws.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable, _support_point, support_point
from pymc.logprob.abstract import _logprob
from pymc.logprob.transforms import Transform
from pytensor.compile.builders import OpFromGraph
from pytensor.gradient import disconnected_grad
from pytensor.graph.basic import Variable

from truepost.reparameterization.conditionals import Conditional

# Keeps a fraction below 1 when it is added to a state, and a normal quantile finite.
FRACTION_MARGIN, PROBABILITY_MARGIN = 1e-10, 1e-15
# The inputs of a DequantizedRV before those that only its transform reads.
OWN_INPUT_COUNT = 3


class DequantizedRV(SymbolicRandomVariable):
    """`discrete - low + fraction`. Any further inputs are there for the transform to receive."""

    name = "dequantized"
    _print_name = ("Dequantized", "\\operatorname{Dequantized}")


def create_dequantized(rv: Variable, low: int, dependencies: Sequence[Variable]) -> Variable:
    """A continuous distribution whose integer part plus `low` has the distribution of `rv`."""
    discrete = rv.owner.clone().outputs[rv.index]
    discrete.name = None
    fraction = pm.Uniform.dist(0, 1 - FRACTION_MARGIN, shape=tuple(discrete.shape))
    inputs = [discrete, pt.constant(low, dtype="int64"), fraction, *dependencies]
    inner = [x.type() for x in inputs]
    output = pt.specify_shape((inner[0] - inner[1]).astype("float64") + inner[2], rv.type.shape)
    return DequantizedRV(inner, [output], ndim_supp=0)(*inputs)


@_logprob.register(DequantizedRV)
def _compute_log_density(
    op: DequantizedRV,
    values: Sequence[Variable],
    discrete: Variable,
    low: Variable,
    *_: Any,
    **__: Any,
) -> Variable:
    return pm.logp(discrete, quantize(values[0], low), warn_rvs=False)


@_support_point.register(DequantizedRV)
def _get_support_point(
    op: DequantizedRV, rv: Variable, discrete: Variable, low: Variable, *_: Any
) -> Variable:
    return support_point(discrete) - low + 0.5


def quantize(value: Variable, low: Variable | int) -> Variable:
    return pt.floor(value).astype("int64") + low


class InverseCdfTransform(Transform):
    """Maps standard normals to a DequantizedRV of `value_type` that follows `conditional`.

    `conditional` is a function of `placeholders`, which stand for the variable's dependencies.
    """

    name = "quantile"
    ndim_supp = 0

    def __init__(
        self, conditional: Conditional, placeholders: Sequence[Variable], value_type: pt.TensorType
    ) -> None:
        value = value_type()
        flat = value.ravel()

        states = quantize(flat, 0)
        lower, width = _find_intervals(conditional.compute_log_probabilities(states), states)
        uniforms = pt.clip(
            lower + (flat - states) * width, PROBABILITY_MARGIN, 1 - PROBABILITY_MARGIN
        )
        normals = _restore_shape(-np.sqrt(2) * pt.erfcinv(2 * uniforms), value)
        self._forward = _create_op([value, *placeholders], [normals])

        uniforms = pt.erfc(-flat / np.sqrt(2)) / 2
        states = disconnected_grad(conditional.draw_states(uniforms))
        rows = conditional.compute_log_probabilities(states)
        lower, width = _find_intervals(rows, states)
        fractions = pt.clip((uniforms - lower) / width, 0, 1 - FRACTION_MARGIN)
        # Only the integer part is used, and its gradient is zero.
        dequantized = disconnected_grad(states + fractions)
        log_jacobian = -(flat**2 + np.log(2 * np.pi)) / 2 - _select_states(rows, states)
        # PyMC calls `backward` several times. As one op, the table is computed once for them all.
        outputs = [_restore_shape(x, value) for x in (dequantized, log_jacobian)]
        self._backward = _create_op([value, *placeholders], outputs)

    def forward(self, value: Variable, *inputs: Variable) -> Variable:
        return self._forward(pt.as_tensor(value), *inputs[OWN_INPUT_COUNT:])

    def backward(self, value: Variable, *inputs: Variable) -> Variable:
        return self._backward(value, *inputs[OWN_INPUT_COUNT:])[0]

    def log_jac_det(self, value: Variable, *inputs: Variable) -> Variable:
        return self._backward(value, *inputs[OWN_INPUT_COUNT:])[1]


def _create_op(inputs: Sequence[Variable], outputs: Sequence[Variable]) -> OpFromGraph:
    return OpFromGraph(list(inputs), list(outputs), inline=True, on_unused_input="ignore")


def _select_states(rows: Variable, states: Variable) -> Variable:
    """`rows[i, states[i]]`. A mask is safe for any state, where compiled code checks no index."""
    return pt.where(pt.eq(pt.arange(rows.shape[1]), states[:, None]), rows, 0).sum(axis=1)


def _find_intervals(rows: Variable, states: Variable) -> tuple[Variable, Variable]:
    """The probability below each of `states`, and its own. `rows` are log probabilities."""
    probabilities = pt.exp(rows)
    lower = (probabilities * (pt.arange(rows.shape[1]) < states[:, None])).sum(axis=1)
    return lower, _select_states(probabilities, states)


def _restore_shape(flat: Variable, value: Variable) -> Variable:
    return pt.specify_shape(flat.reshape(value.shape, ndim=value.ndim), value.type.shape)
