"""Figures. None is registered with pyplot, so none needs closing."""

from truepost.plots.registry import create_figure, figures
from truepost.plots.sequential import belief

__all__ = ["belief", "create_figure", "figures"]
