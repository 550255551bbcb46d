"""A PyMC model whose variables have the names and the meaning that Bambi reports."""

from typing import Any

import pymc as pm

from truepost.bambi_models.centering import find_centered_predictors, get_predictor_means
from truepost.errors import InputError
from truepost.graph.model_copies import copy_model

# The dimension of the rows of the data. Only Bambi uses this name.
OBSERVATION_DIM = "__obs__"
CENTERED_SUFFIX = "_centered"


def get_backend_model(bambi_model: Any) -> pm.Model:
    """The PyMC model that Bambi samples, which is built if it does not exist."""
    if not bambi_model.built:
        # Inside another model's context, the backend would be nested in that model.
        if pm.Model.get_context(error_if_none=False) is not None:
            raise InputError("A Bambi model cannot be built inside a `with pm.Model()` block.")
        bambi_model.build()
    return bambi_model.backend.model


def is_pointwise(name: str, model: pm.Model) -> bool:
    """Whether the variable has one element for each row of the data."""
    return OBSERVATION_DIM in model.named_vars_to_dims.get(name, ())


def build_reported_model(backend: pm.Model) -> pm.Model:
    """A copy of `backend` with the same log density, and without pointwise Deterministics.

    Each intercept of centered predictors is renamed `NAME_centered`. `NAME` becomes a
    Deterministic: the intercept of the original predictors, as `bambi.Model.fit` returns it.
    """
    means = get_predictor_means(backend, find_centered_predictors(backend))
    model = copy_model(backend)
    for predictor, mean in zip(find_centered_predictors(model), means, strict=True):
        intercept, name = predictor.intercept, predictor.intercept.name
        dims = model.named_vars_to_dims.pop(name, None)
        del model.named_vars[name]
        intercept.name = name + CENTERED_SUFFIX
        if (value := model.rvs_to_values.get(intercept)) is not None:
            value.name = intercept.name + value.name.removeprefix(name)
        model.add_named_variable(intercept, dims)
        shift = mean @ predictor.coefficients
        pm.Deterministic(name, intercept - (shift if intercept.ndim else shift[0]), model, dims)
    for variable in [x for x in model.deterministics if is_pointwise(x.name, model)]:
        model.deterministics.remove(variable)
        del model.named_vars[variable.name], model.named_vars_to_dims[variable.name]
    return model
