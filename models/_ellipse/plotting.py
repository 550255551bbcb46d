"""The figure of both ellipse models."""

import numpy as np

from truepost.core.types import Values
from truepost.textbook import drawing, table
from truepost.textbook.types import Figure


def plot_ellipse_fit(figure: Figure, parsed: table.Table, draws: Values) -> None:
    axes = figure.subplots()
    mu, s = (drawing.thin_rows(draws[name], 40) for name in ("mu", "s"))
    drawing.plot_ellipse_draws(axes, mu, s[..., None] ** 2 * np.eye(2), 1, "posterior draws")
    drawing.plot_points(axes, *parsed.values.T[:2])
    drawing.label_axes(axes, *parsed.names[:2])
