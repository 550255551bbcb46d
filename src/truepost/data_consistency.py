"""Read the data of a model, and detect draws that were fitted to other data."""

from typing import Any

import numpy as np
import pymc as pm
from pymc.backends.arviz import find_constants
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from truepost.core.draws import Chains
from truepost.core.types import Array, Values
from truepost.errors import InputError
from truepost.graph import evaluate
from truepost.graph.lowering import find_shared_generators, lower_graph

# JAX samplers and text files keep about seven digits of the data.
DATA_RELATIVE_TOLERANCE = 1e-5
# These record `pm.Data` as the model held it. Stan's data may code the same predictors otherwise.
PYMC_SAMPLERS = ("pymc", "nutpie", "truepost")


def read_model_data(model: pm.Model) -> tuple[Values, Values]:
    """Copies of the arrays of ArviZ's `observed_data` and `constant_data`."""
    observed = {rv.name: _evaluate_data(model.rvs_to_values[rv]) for rv in model.observed_RVs}
    observed, constant = (
        {name: x.copy() for name, x in group.items() if isinstance(x, np.ndarray)}
        for group in (observed, find_constants(model))
    )
    return observed, constant


def validate_draws_data(chains: Chains, model: pm.Model) -> None:
    """Raise InputError if `observed_data` or `constant_data` differ from the model's data.

    A `pm.Data` that the log density does not use, such as a prediction grid, is not compared.
    """
    observations = {rv.name: model.rvs_to_values[rv] for rv in model.observed_RVs}
    groups = {"observed_data": (chains.observed, observations)}
    if chains.constant_data and chains.sampler.startswith(PYMC_SAMPLERS):
        inputs = set(ancestors([*model.basic_RVs, *model.potentials]))
        predictors = {x.name: x for x in model.data_vars if x in inputs}
        groups["constant_data"] = (chains.constant_data, predictors)
    for group, (recorded, variables) in groups.items():
        for name in filter(recorded.__contains__, variables):
            if difference := _describe_difference(recorded[name], _evaluate_data(variables[name])):
                raise InputError(
                    f"The draws were fitted to other data than the model now holds: {name} has "
                    f"{difference}. Restore the data, as with pm.set_data, or sample again. If "
                    f"the data are only coded differently, remove the {group} group."
                )


def _evaluate_data(variable: Variable) -> Any:
    """The value of `variable`, or None for observed values that depend on free variables."""
    outputs = lower_graph([], [variable])[1]
    return None if find_shared_generators(outputs) else evaluate(outputs, {})[0]


def _describe_difference(recorded: Array, current: Any) -> str:
    """The first difference between two arrays, or "" if there is none."""
    if recorded.dtype.kind not in "biuf" or not isinstance(current, np.ndarray):
        return ""
    if recorded.size != current.size:
        return f"shape {recorded.shape} in the draws and {current.shape} in the model"
    # PyMC casts data to the dtype of the distribution, but records a `pm.Data` before the cast.
    expected, actual = current.ravel(), recorded.ravel()
    tolerance = DATA_RELATIVE_TOLERANCE * (expected.dtype.kind == "f")
    with np.errstate(invalid="ignore"):
        actual = actual.astype(expected.dtype)
    is_equal = np.isclose(actual, expected, rtol=tolerance, atol=0, equal_nan=True)
    if is_equal.all():
        return ""
    index = is_equal.argmin()
    return (
        f"{actual[index]:.7g} in the draws and {expected[index]:.7g} in the model at index {index} "
        f"({np.count_nonzero(~is_equal):,} of {is_equal.size:,} values differ)"
    )
