"""Aliases for annotations. They are evaluated lazily, so listing the models is fast."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import matplotlib.axes
    import matplotlib.figure
    import pandas as pd
    import pymc as pm

type Axes = matplotlib.axes.Axes
type Figure = matplotlib.figure.Figure
type DataFrame = pd.DataFrame
type Series = pd.Series
type PymcModel = pm.Model
