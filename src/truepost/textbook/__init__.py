"""The base classes of the textbook models, and their shared helpers."""

from truepost.textbook import drawing, hyper, table
from truepost.textbook.base import TabularTextbook, Textbook

__all__ = ["TabularTextbook", "Textbook", "drawing", "hyper", "table"]
