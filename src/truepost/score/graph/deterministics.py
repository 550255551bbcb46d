"""Verify that the draws of a Deterministic are the model's function of the free variables."""

import numpy as np
import pymc as pm

from truepost.core.types import Values
from truepost.score.graph.batching import DrawFunction

VERIFIED_DRAW_COUNT = 16
# How far a recorded value may be from the recomputed one: in sds, and relative to its size. Both
# allow for free variables that were written with 6 digits.
TOLERANCE_SD, TOLERANCE_RELATIVE = 0.02, 1e-5


def is_reproduced(model: pm.Model, values: Values, name: str) -> bool:
    """Whether `model` recomputes the draws of `name`. `values` are shaped (chain, draw, ...)."""
    if name not in model.named_vars:
        return False
    function, recorded = DrawFunction(model, model[name]), values[name]
    tolerance = TOLERANCE_SD * np.nanmax(recorded.std(axis=(0, 1)), initial=0)
    rows = np.linspace(0, np.prod(recorded.shape[:2]) - 1, VERIFIED_DRAW_COUNT).astype(int)
    for index in zip(*np.unravel_index(rows, recorded.shape[:2]), strict=True):
        expected = function.evaluate_draw({key: values[key][index] for key in function.inputs})
        # Sorted, since the draws may order their axes and labels differently from the model.
        first, second = (np.sort(np.asarray(x, float), None) for x in (recorded[index], expected))
        if first.shape != second.shape or not np.allclose(
            first, second, TOLERANCE_RELATIVE, tolerance, equal_nan=True
        ):
            return False
    return True
