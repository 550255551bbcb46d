"""The translation of each op. Importing a module registers its rules."""

from truepost.compilation.codegen.rules import (
    arithmetic,
    control_flow,
    indexing,
    linalg,
    shapes,
    sparse,
)

__all__ = ["arithmetic", "control_flow", "indexing", "linalg", "shapes", "sparse"]
