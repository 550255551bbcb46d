"""Copies of a `pm.Model`. PyMC's own copy raises an error for a model with an initval."""

from typing import Any

import cloudpickle
import pymc as pm


def create_model_view(model: pm.Model, **attributes: Any) -> pm.Model:
    """A shallow copy with `attributes` replaced. It shares the graph and all other containers."""
    view = object.__new__(pm.Model)
    vars(view).update(vars(model), **attributes)
    return view


def copy_model(model: pm.Model) -> pm.Model:
    """A deep copy, which shares no variable and no `pm.Data` with `model`."""
    return cloudpickle.loads(cloudpickle.dumps(model))
