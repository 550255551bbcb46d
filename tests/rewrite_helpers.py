"""Models as source text, in which a test replaces a declaration by the lines of a change."""

import re

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt

from truepost.reparameterization.points import build_term_function
from truepost.reparameterization.source import format_identifier


def run_source(source, **names):
    """Execute `source` inside a new model, which has the dimension "group" of length 6."""
    with pm.Model(coords={"group": list("abcdef")}) as model:
        exec(source, {"np": np, "pm": pm, "pt": pt, "pytensor": pytensor} | names)
    return model


def apply_lines(source, changes):
    """Replace the one-line declaration of each changed variable by the change's code."""
    for change in changes:
        pattern = rf"^{format_identifier(change.variable)} = .*$"
        source, count = re.subn(pattern, lambda _, x=change.code: x, source, flags=re.MULTILINE)
        assert count == 1
    return source


def build_log_density(model):
    compute_terms = build_term_function(model)
    return lambda point: sum(compute_terms(point).values())
