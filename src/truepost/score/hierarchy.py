"""The scale dependencies of a model, as arrays over its unconstrained coordinates."""

from dataclasses import dataclass

from truepost.core.types import Array


@dataclass(frozen=True)
class Funnel:
    """Adding t to `coordinate` multiplies the residuals of `members` by exp(`powers` t).

    For a centered variable this keeps the standardized effects fixed. For a non-centered one the
    power is -1, which keeps the product of the scale and the variable fixed.
    """

    coordinate: int
    members: Array
    powers: Array
    is_centered: bool = True


@dataclass(frozen=True)
class Hierarchy:
    """The group effects of a model, and the scales on which they depend.

    Attributes:
        is_group_effect: Shaped (coordinate,). The variable has a random prior parameter, or is
            multiplied by a random scale.
        locations: Shaped (draw, coordinate). The prior location of each group effect given its
            parents, which does not depend on the effect itself.
        scale_coordinates: The coordinates of the small variables that may act as scales.
    """

    is_group_effect: Array
    locations: Array
    scale_coordinates: list[int]
    funnels: list[Funnel]
