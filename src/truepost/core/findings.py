"""A defect of a model, found in its graph or in its draws."""

from dataclasses import dataclass
from typing import Literal

from truepost.core.types import Array


@dataclass(frozen=True)
class Finding:
    """One defect. Programs branch on `code`; `message` names the values and the change to make.

    The severity "error" means that the model is evidently not the one meant.
    """

    code: str
    variable: str | None
    severity: Literal["error", "warning"]
    message: str


@dataclass(frozen=True, eq=False)
class FigureAxis:
    """A scalar function of the variables, along one axis of a `CauseFigure`.

    Attributes:
        draws: Its values at the draws, shaped (chain, draw).
        reference: Its values at independent draws of the reference, shaped (draw,), if any.
        marked: Its values at the marked points, shaped (point,), if any.
    """

    label: str
    draws: Array
    reference: Array | None = None
    marked: Array | None = None


@dataclass(frozen=True, eq=False)
class CauseFigure:
    """The data of the figure that shows a finding. Without `x`, it shows the traces of `y`."""

    title: str
    x: FigureAxis | None
    y: FigureAxis
    marker_label: str = ""
