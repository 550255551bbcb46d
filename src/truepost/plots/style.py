"""The style of every figure, applied without touching matplotlib's global settings."""

import io
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import matplotlib
from matplotlib import font_manager, rcsetup, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from truepost.core.text import escape_controls

# Okabe and Ito's palette, which is distinguishable under common color vision deficiencies.
PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#8c8c8c")
DRAWS_COLOR, ALERT_COLOR, REFERENCE_COLOR, BAND_COLOR = PALETTE[0], PALETTE[1], "#111111", "#dddddd"
# For glyphs that matplotlib's default font lacks.
FALLBACK_FONTS = ("Noto Sans CJK JP", "Arial Unicode MS", "Microsoft YaHei", "Noto Sans")
PANEL_SIZE = (3.2, 2.3)  # inches


@cache
def _get_rc_params() -> dict[Any, Any]:
    installed = set(font_manager.get_font_names())
    return {
        "axes.prop_cycle": rcsetup.cycler(color=PALETTE),
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.titlesize": 10,
        "axes.formatter.limits": (-4, 6),
        "axes.formatter.use_mathtext": False,
        "figure.titlesize": 11,
        "font.family": ["DejaVu Sans", *(font for font in FALLBACK_FONTS if font in installed)],
        "font.size": 9,
        "legend.frameon": False,
        # A name such as `$x_1$` is shown as it was typed.
        "text.parse_math": False,
        "text.usetex": False,
    }


@contextmanager
def apply_style() -> Iterator[None]:
    """The style, as a context or a decorator. Draw on a `StyledFigure` inside it."""
    with matplotlib.rc_context(_get_rc_params()), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        # ArviZ would compute this ESS on thinned traces. The report states the unthinned ESS.
        warnings.filterwarnings("ignore", "At least one parameter has an ESS")
        yield


class StyledFigure(Figure):
    """A Figure that keeps the style when it is rendered later, and shows itself in a notebook.

    Matplotlib creates tick labels, and resolves colors such as C0, only at render time.
    """

    def __init__(self, width: float = 7.0, height: float = 4.2) -> None:
        super().__init__((width, height), dpi=100, layout="constrained")

    def draw(self, renderer: Any) -> None:
        for axes in self.axes:
            _disable_mathtext_ticks(axes)
        with apply_style():
            super().draw(renderer)

    def get_tightbbox(self, *args: Any, **kwargs: Any) -> Any:
        with apply_style():
            return super().get_tightbbox(*args, **kwargs)

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


def _disable_mathtext_ticks(axes: Axes) -> None:
    """Matplotlib writes the ticks of a log axis as formulas, which the style turns off."""
    for axis in (axes.xaxis, axes.yaxis):
        if isinstance(axis.get_major_formatter(), ticker.LogFormatterMathtext):
            axis.set_major_formatter("{x:g}")
        if isinstance(axis.get_minor_formatter(), ticker.LogFormatterMathtext):
            axis.set_minor_formatter(ticker.LogFormatter())


def create_grid(count: int, title: str, columns: int = 4) -> tuple[StyledFigure, list[Axes]]:
    """A titled figure of `count` panels, in rows of nearly equal length."""
    rows = math.ceil(count / columns)
    columns = math.ceil(count / rows)
    figure = StyledFigure(max(PANEL_SIZE[0] * columns, 6), max(PANEL_SIZE[1] * rows + 0.9, 3.8))
    figure.suptitle(title)
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def add_legend(figure: Figure, column_width: float = 1.2) -> None:
    """One legend under all the panels, with each label once. `column_width` is in inches."""
    entries: dict[str, Any] = {}
    for axes in figure.axes:
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True):
            entries.setdefault(label, handle)
    if entries:
        labels = sorted(entries, key=lambda label: not label.startswith("chain"))
        columns = min(len(labels), int(figure.get_figwidth() / column_width))
        handles = [entries[label] for label in labels]
        figure.legend(handles, labels, loc="outside lower center", ncols=columns)


def shorten_label(name: str, max_length: int = 30) -> str:
    """Escape a name, and elide its middle to fit a panel."""
    name = escape_controls(name)
    half = max_length // 2
    return name if len(name) <= max_length else f"{name[:half]}…{name[1 - half :]}"
