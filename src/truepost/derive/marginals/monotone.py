"""Decompose an expression into strictly monotone elementwise steps and an inner expression."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from scipy import special

from truepost.core.types import Array
from truepost.graph.interpreter import BatchedGraph
from truepost.numerics.bijectors import IntervalBijector

type Map = Callable[[Array], Array]


def _clip_negative(y: Array) -> Array:
    return np.maximum(y, 0)


# Each function with its inverse, which clips a value that is out of range.
FUNCTIONS: dict[str, tuple[Map, Map]] = {
    "Exp": (np.exp, lambda y: np.log(_clip_negative(y))),
    "Expm1": (np.expm1, lambda y: np.log(_clip_negative(y + 1))),
    "Log": (np.log, np.exp),
    "Log10": (np.log10, lambda y: 10**y),
    "Log1p": (np.log1p, np.expm1),
    "Neg": (np.negative, np.negative),
    "Sigmoid": (special.expit, lambda y: special.logit(y.clip(0, 1))),
    "Softplus": (lambda x: np.logaddexp(0, x), lambda y: y + np.log(-np.expm1(-_clip_negative(y)))),
    "Tanh": (np.tanh, lambda y: np.arctanh(y.clip(-1, 1))),
    "Erf": (special.erf, lambda y: special.erfinv(y.clip(-1, 1))),
}
POWERS = {"Sqrt": 0.5, "Sqr": 2.0, "Reciprocal": -1.0}


@dataclass
class MonotoneChain:
    """The expression forward(inner), flattened. Each of `positive` must map `inner` above zero."""

    inner: Variable
    forward: Map = np.asarray
    inverse: Map = np.asarray
    positive: tuple[Map, ...] = ()

    def append_step(
        self, forward: Map, inverse: Map, needs_positive: bool = False
    ) -> MonotoneChain:
        return MonotoneChain(
            self.inner,
            lambda x: forward(self.forward(x)),
            lambda y: self.inverse(inverse(np.asarray(y))),
            self.positive + (self.forward,) * needs_positive,
        )

    def is_monotone_on(self, bijector: IntervalBijector) -> bool:
        return all(
            np.all(f(bound) >= 0) for f in self.positive for bound in (bijector.low, bijector.high)
        )

    def append_affine(self, offset: Array | float, slope: Array | float) -> MonotoneChain:
        return self.append_step(lambda x: offset + slope * x, lambda y: (y - offset) / slope)

    def append_power(self, exponent: Array | float) -> MonotoneChain:
        return self.append_step(
            lambda x: x**exponent, lambda y: _clip_negative(y) ** (1 / exponent), True
        )


def _match_probability(graph: BatchedGraph, variable: Variable) -> MonotoneChain | None:
    """1 - p, log(1 - p) or erfcinv(2p), as a function of logit p. That is exact where p is 1."""

    def match_operand(x: Variable, name: str, constant: float) -> Variable | None:
        match graph.match_inputs(x, name):
            case [c, p] if not graph.leaves[c] and np.all(graph.base_values[c] == constant):
                return p
        return None

    if (p := match_operand(variable, "Sub", 1)) is not None:
        maps: tuple[Map, Map] = lambda u: special.expit(-u), lambda y: -special.logit(y.clip(0, 1))
    elif (x := graph.match_inputs(variable, "Log1p")) and (x := graph.match_inputs(x[0], "Neg")):
        p, maps = x[0], (lambda u: special.log_expit(-u), lambda y: FUNCTIONS["Softplus"][1](-y))
    elif x := graph.match_inputs(variable, "Erfcinv"):
        p, maps = (
            match_operand(x[0], "Mul", 2),
            (_convert_logit_to_erfcinv, _convert_erfcinv_to_logit),
        )
    if p is None or graph.base_values[p].shape != graph.base_values[variable].shape:
        return None
    return MonotoneChain(graph.apply_function(lambda p: pt.log(p) - pt.log1p(-p), p), *maps)


def _convert_logit_to_erfcinv(u: Array) -> Array:
    return np.sign(u) * special.ndtri_exp(special.log_expit(-np.abs(u))) / np.sqrt(2)


def _convert_erfcinv_to_logit(y: Array) -> Array:
    return special.log_ndtr(-np.sqrt(2) * y) - special.log_ndtr(np.sqrt(2) * y)


def decompose_monotone(
    graph: BatchedGraph, variable: Variable, is_logit_scale: bool = False
) -> MonotoneChain:
    """With `is_logit_scale`, the inner expression of a link function of p is logit p."""
    if is_logit_scale and (link := _match_probability(graph, variable)):
        return link
    step, shape = graph.steps.get(variable), graph.base_values[variable].shape
    varying = [x for x in step.inputs if graph.leaves[x]] if step else []
    if step is None or len(varying) != 1 or graph.base_values[varying[0]].shape != shape:
        return MonotoneChain(variable)
    if step.name not in (*FUNCTIONS, *POWERS, "Add", "Sub", "Mul", "TrueDiv", "Pow"):
        return MonotoneChain(variable)
    chain = decompose_monotone(graph, varying[0], is_logit_scale)
    is_first = varying[0] is step.inputs[0]
    if step.name in FUNCTIONS:
        return chain.append_step(
            *FUNCTIONS[step.name], needs_positive=step.name in ("Log", "Log10")
        )
    if step.name in POWERS:
        return chain.append_power(POWERS[step.name])
    constants = [
        np.broadcast_to(graph.base_values[x], shape).ravel()
        for x in step.inputs
        if not graph.leaves[x]
    ]
    c = (np.sum if step.name == "Add" else np.prod)(constants, axis=0, dtype=float)
    c = c[0] if len(c) == 1 else c
    match step.name:
        case "Add":
            return chain.append_affine(c, 1.0)
        case "Sub":
            return chain.append_affine(-c, 1.0) if is_first else chain.append_affine(c, -1.0)
        case "Mul" if c.all():
            return chain.append_affine(0.0, c)
        case "TrueDiv" if c.all():
            return (
                chain.append_affine(0.0, 1 / c)
                if is_first
                else chain.append_power(-1.0).append_affine(0.0, c)
            )
        case "Pow" if is_first and c.all():
            return chain.append_power(c)
    return MonotoneChain(variable)
