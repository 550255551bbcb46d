"""The `truepost` command."""

from truepost.cli.entry_point import main

__all__ = ["main"]
