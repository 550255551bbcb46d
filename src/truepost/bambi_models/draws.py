"""Undo Bambi's post-processing of draws."""

from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from truepost.bambi_models.centering import (
    Draws,
    build_log_density,
    find_centered_predictors,
    find_named_ancestors,
    get_predictor_means,
    solve_predictor_means,
    vectorize_over_draws,
)
from truepost.bambi_models.model import CENTERED_SUFFIX, is_pointwise
from truepost.core.draws import Chains
from truepost.core.labels import Labels
from truepost.errors import InputError

SAMPLE_DIMS = ("chain", "draw")
OFFSET_SUFFIX = "_offset"
# An intercept in the wrong parameterization lowers the log density of nearly every draw.
COMPARED_DRAW_COUNT = 32


def convert_to_backend(chains: Chains, backend: pm.Model) -> Chains:
    """Draws as values of the variables of `backend`, whether or not Bambi post-processed them.

    Pointwise Deterministics are dropped, since `bambi.Model.predict` overwrites them.
    """
    names = [x.name for x in backend.unobserved_RVs if not is_pointwise(x.name, backend)]
    draws = _extract_draws(chains.to_datatree()["posterior"].to_dataset(), backend, names)
    for offset, effect in _find_offsets(backend).items():
        if offset.name not in draws:
            draws[offset.name] = _recover_offset(offset, effect, backend, draws)
    _require_variables(backend.free_RVs, draws)
    draws |= _center_intercepts(backend, draws, chains)
    sample_shape = next(iter(chains.values.values())).shape[:2]
    values = {name: x.reshape(*sample_shape, *x.shape[1:]) for name, x in draws.items()}
    return replace(chains, values=values, labels=Labels.from_model(backend))


def convert_to_reported(chains: Chains, backend: pm.Model, reported: pm.Model) -> Chains:
    """Draws as values of the variables of `reported`, which is `build_reported_model(backend)`."""
    chains = convert_to_backend(chains, backend)
    values = {
        name + CENTERED_SUFFIX * (name + CENTERED_SUFFIX in reported.named_vars): array
        for name, array in chains.values.items()
    }
    if intercepts := [name for name in chains.values if name not in values]:
        draws = {rv.name: np.concatenate(values[rv.name]) for rv in reported.free_RVs}
        function = vectorize_over_draws([reported[name] for name in intercepts], reported, draws)
        for name, array in zip(intercepts, function(draws), strict=True):
            values[name] = array.reshape(chains.values[name].shape)
    return replace(chains, values=values, labels=Labels.from_model(reported))


def _center_intercepts(model: pm.Model, draws: Draws, chains: Chains) -> Draws:
    """Each intercept plus `mean(X) @ coefficients`, or {} if the draws are already centered.

    For draws that do not name Bambi as their source, the higher log density decides.
    """
    if not (predictors := find_centered_predictors(model)):
        return {}
    _require_variables([predictor.intercept for predictor in predictors], draws)
    is_from_bambi = "bambi" in chains.sampler.lower()
    coefficients = vectorize_over_draws([p.coefficients for p in predictors], model, draws)(draws)
    means: list[np.ndarray] | None
    try:
        means = get_predictor_means(model, predictors)
    except InputError:
        if chains.sampler and not is_from_bambi:
            return {}
        log_density = chains.stats.get("lp", chains.stats.get("logp"))
        means = solve_predictor_means(model, predictors, draws, coefficients, log_density)
        if means is None:
            raise
    centered = {}
    for predictor, mean, values in zip(predictors, means, coefficients, strict=True):
        intercept = draws[predictor.intercept.name]
        centered[predictor.intercept.name] = intercept + (mean @ values).reshape(intercept.shape)
    if is_from_bambi:
        return centered
    step = -(-len(coefficients[0]) // COMPARED_DRAW_COUNT)
    subset = {rv.name: draws[rv.name][::step] for rv in model.free_RVs}
    shifted = subset | {name: x[::step] for name, x in centered.items() if name in subset}
    function = vectorize_over_draws([build_log_density(model)], model, subset)
    return centered if np.median(function(shifted)[0] - function(subset)[0]) > 0 else {}


def _find_offsets(model: pm.Model) -> dict[Any, Any]:
    """Map each standard normal offset to its group effect, which is `offset * sigma`."""
    effects = {effect.name + OFFSET_SUFFIX: effect for effect in model.deterministics}
    return {rv: effects[rv.name] for rv in model.free_RVs if rv.name in effects}


def _recover_offset(offset: Any, effect: Any, model: pm.Model, draws: Draws) -> np.ndarray:
    scales = [x for x in find_named_ancestors(effect.owner.inputs, model) if x is not offset]
    _require_variables([effect, *scales], draws)
    inputs = {scale.name: draws[scale.name] for scale in scales}
    inputs[offset.name] = np.ones_like(draws[effect.name])
    (sigma,) = vectorize_over_draws([effect], model, inputs)(inputs)
    if np.any(sigma == 0):
        raise InputError(
            f"Cannot recover {offset.name}: the scale of {effect.name} is 0 in some draws. "
            "Fit with omit_offsets=False"
        )
    return draws[effect.name] / sigma


def _require_variables(variables: list[Any], draws: Draws) -> None:
    if missing := [variable.name for variable in variables if variable.name not in draws]:
        raise InputError(
            f"Cannot convert the draws of a Bambi model: the posterior lacks {', '.join(missing)}"
        )


def _extract_draws(posterior: xr.Dataset, model: pm.Model, names: list[str]) -> Draws:
    """Return arrays shaped (chain * draw, ...), in the model's order of dimensions and labels."""
    draws = {}
    for name in filter(posterior.__contains__, names):
        array, dims = posterior[name], model.named_vars_to_dims.get(name, ())
        if set(dims) <= set(array.dims):
            array = array.transpose(*SAMPLE_DIMS, *dims, ...)
            for dim in filter(array.indexes.__contains__, dims):
                labels = array.indexes[dim].astype(str)
                order = labels.get_indexer([str(label) for label in model.coords[dim]])
                if (order >= 0).all():
                    array = array.isel({dim: order})
        values = array.transpose(*SAMPLE_DIMS, ...).to_numpy()
        expected_shape = tuple(len(model.coords[dim]) for dim in dims)
        if dims and values.shape[2:] != expected_shape:
            raise InputError(
                f"A draw of {name} must have shape {expected_shape}, got {values.shape[2:]}"
            )
        draws[name] = values.reshape(-1, *values.shape[2:]).astype(model[name].dtype)
    return draws
