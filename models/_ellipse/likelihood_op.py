"""The density of `likelihood` and its gradient, as one PyTensor Op compiled by Numba."""

import hashlib
import inspect
import math
import sys
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.link.numba.dispatch.basic import register_funcify_and_cache_key

from truepost.core.types import Array

from . import likelihood
from .likelihood import LOG_CUTOFF, NODE_COUNT

_find_arc = numba.njit(
    likelihood.find_arc, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True
)


class EllipseLogDensity(Op):
    """Map offsets (n, 2) and radii (2,) to the log density (n,) and both gradients (n, 2)."""

    __props__ = ()
    default_output = 0

    def make_node(self, offsets: Any, radii: Any) -> Apply:
        inputs = [pt.as_tensor(offsets).astype("float64"), pt.as_tensor(radii).astype("float64")]
        return Apply(self, inputs, [pt.dvector(), pt.dmatrix(), pt.dmatrix()])

    def perform(self, node: Apply, inputs: Sequence[Array], storage: list[list[Any]]) -> None:
        for cell, result in zip(storage, _integrate_angles(*inputs), strict=True):
            cell[0] = result

    def pullback(
        self, inputs: Sequence[Variable], outputs: Sequence[Variable], cotangents: Sequence[Any]
    ) -> list[Variable]:
        if not all(isinstance(x.type, DisconnectedType) for x in cotangents[1:]):
            raise NotImplementedError("The ellipse's density has no second derivative.")
        weights = cotangents[0][:, None]
        return [weights * outputs[1], (weights * outputs[2]).sum(axis=0)]


@register_funcify_and_cache_key(EllipseLogDensity)
def _create_numba_function(op: EllipseLogDensity, **_: Any) -> tuple[Any, str]:
    source = inspect.getsource(likelihood) + inspect.getsource(sys.modules[__name__])
    return _integrate_angles, hashlib.sha256(source.encode()).hexdigest()


@numba.njit(error_model="numpy", fastmath={"contract", "arcp"})
def _integrate_angles(offsets: Array, radii: Array) -> tuple[Array, Array, Array]:
    n = len(offsets)
    log_density, d_offset, d_radius = np.empty(n), np.empty((n, 2)), np.empty((n, 2))
    minor, major = (1, 0) if radii[0] > radii[1] else (0, 1)
    a, b = radii[minor], radii[major]
    sines, cosines, squares = np.empty(NODE_COUNT), np.empty(NODE_COUNT), np.empty(NODE_COUNT)
    for i in range(n):
        p, q = abs(offsets[i, minor]), abs(offsets[i, major])
        first, last = _find_arc(p, q, a, b)
        step = (last - first) / NODE_COUNT
        sin, cos = math.sin(first + step / 2), math.cos(first + step / 2)
        sin_step, cos_step = math.sin(step), math.cos(step)
        minimum = math.inf
        for j in range(NODE_COUNT):
            sines[j], cosines[j] = sin, cos
            squares[j] = (p - a * sin) ** 2 + (q - b * cos) ** 2
            minimum = min(minimum, squares[j])
            sin, cos = sin * cos_step + cos * sin_step, cos * cos_step - sin * sin_step

        # Each derivative is an average over the angle, weighted by the integrand.
        total = d_p = d_q = d_a = d_b = 0.0
        for j in range(NODE_COUNT):
            exponent = (squares[j] - minimum) / 2
            for sin in (sines[j], -sines[j]):
                if exponent > LOG_CUTOFF:
                    break
                weight = math.exp(-exponent)
                term_p, term_q = weight * (a * sin - p), weight * (b * cosines[j] - q)
                total += weight
                d_p += term_p
                d_q += term_q
                d_a -= term_p * sin
                d_b -= term_q * cosines[j]
                exponent += 2 * p * a * sin
        log_density[i] = math.log(total * step / (2 * math.pi) ** 2) - minimum / 2
        d_offset[i, minor] = math.copysign(1, offsets[i, minor]) * d_p / total
        d_offset[i, major] = math.copysign(1, offsets[i, major]) * d_q / total
        d_radius[i, minor], d_radius[i, major] = d_a / total, d_b / total
    return log_density, d_offset, d_radius
