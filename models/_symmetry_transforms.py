"""PyMC transforms for posteriors with two symmetric modes, between which NUTS cannot move.

PyMC starts at the prior's center, which is the point of symmetry, so each transform displaces that
one point. An `initval` would too, but SMC would then start every particle there.
"""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.logprob.transforms import Transform

from truepost.core.types import Array


class MagnitudeSignTransform(Transform):
    """A number in (-1, 1) as the logit of its magnitude, and an auxiliary normal for its sign.

    Where the posterior is symmetric about 0, the density does not change as the normal crosses 0,
    so a chain passes freely between the modes.
    """

    name = "folded"

    def __init__(self, initial_magnitude: Array) -> None:
        self.initial_magnitude = initial_magnitude

    def forward(self, value: Any, *inputs: Any) -> Any:
        magnitude = pt.switch(pt.eq(value, 0), self.initial_magnitude, pt.abs(value))
        return pt.stack([pt.log(magnitude) - pt.log1p(-magnitude), pt.sign(value)], axis=-1)

    def backward(self, value: Any, *inputs: Any) -> Any:
        return pt.switch(value[..., 1] < 0, -1.0, 1.0) * pt.sigmoid(value[..., 0])

    def log_jac_det(self, value: Any, *inputs: Any) -> Any:
        magnitude, sign = value[..., 0], value[..., 1]
        half_normal = np.log(2 / np.pi) / 2 - sign**2 / 2
        return half_normal - pt.softplus(magnitude) - pt.softplus(-magnitude)


class HalfPlaneTransform(Transform):
    """A 2-vector whose sign is not identified, reported with a positive projection on `positive`.

    It is parameterized by the log of its component along `axis`, and the orthogonal one / `scale`.
    """

    name = "folded"
    ndim_supp = 1

    def __init__(self, axis: Array, length: float, positive: Array, scale: float) -> None:
        self.along, self.across = axis, np.array([-axis[1], axis[0]])
        self.length, self.positive, self.scale = length, positive, scale

    def forward(self, value: Any, *inputs: Any) -> Any:
        along, across = (value * self.along).sum(-1), (value * self.across).sum(-1)
        along = pt.switch(pt.eq(along, 0), self.length, along)
        return pt.stack([pt.log(pt.abs(along)), pt.sign(along) * across / self.scale], axis=-1)

    def backward(self, value: Any, *inputs: Any) -> Any:
        vector = pt.exp(value[..., :1]) * self.along + self.scale * value[..., 1:] * self.across
        return pt.switch((vector * self.positive).sum(-1, keepdims=True) < 0, -vector, vector)

    def log_jac_det(self, value: Any, *inputs: Any) -> Any:
        # The factor of 2 accounts for the negated vector.
        return value[..., 0] + np.log(2 * self.scale)
