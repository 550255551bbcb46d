"""Convert draws to `Chains`, and align them with a reference by name and coordinate label."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from truepost.core.draws import Chains
from truepost.core.labels import Labels, format_names, is_index_sequence
from truepost.core.types import Array, Values
from truepost.distributions.posterior import Posterior
from truepost.errors import InputError

# PyMC's ZarrTrace prefixes each statistic with the index of its step method.
_STEP_METHOD_PREFIX = re.compile(r"^sampler_\d+__")
_DIVERGENCE_NAMES = ("diverging", "divergent", "divergent__", "numerical_error")
_WEIGHT_NAME = re.compile(r"\.?(?:importance_|log_?)?weights?")
# Normalized weights sum to 1 up to the rounding of a text file.
_WEIGHT_SUM_TOLERANCE = 1e-4


def as_chains(draws: Any) -> Chains:
    """Convert a DataTree, a Dataset, or a dict of arrays shaped (chain, draw, ...)."""
    if isinstance(draws, Chains):
        chains = draws
    elif hasattr(draws, "data_vars"):
        chains = _convert_xarray(draws)
    elif not isinstance(draws, Mapping):
        raise InputError(
            "Draws are an ArviZ DataTree, or a dict from names to arrays shaped "
            f"(chain, draw, ...), but these are a {type(draws).__name__}."
        )
    elif draws and all(hasattr(array, "coords") for array in draws.values()):
        from xarray import Dataset

        chains = _convert_xarray(Dataset(draws))
    else:
        chains = Chains({str(name): _convert_array(name, array) for name, array in draws.items()})
    _validate_shapes(chains)
    return _remove_uniform_weights(chains)


def _convert_array(name: str, values: Any) -> Array:
    try:
        return np.asarray(values)
    except ValueError as error:
        raise InputError(f"The chains of {name} differ in length or shape.") from error


def _convert_xarray(tree: Any) -> Chains:
    groups = getattr(tree, "children", {})
    if groups and "posterior" not in groups:
        raise InputError(f"The draws have no posterior group. They have {', '.join(groups)}.")
    posterior = groups.get("posterior", tree)
    values, dims = {}, {}
    for name, array in posterior.data_vars.items():
        if not {"chain", "draw"} <= set(array.dims):
            raise InputError(f"{name} needs the dimensions chain and draw, but has {array.dims}.")
        ordered = array.variable.transpose("chain", "draw", ...)
        values[str(name)], dims[str(name)] = ordered.values, tuple(map(str, ordered.dims[2:]))
    coords = {str(dim): index.tolist() for dim, index in posterior.indexes.items()}
    data: dict[str, Mapping[str, Any]] = {name: group.data_vars for name, group in groups.items()}
    return Chains(
        values,
        _convert_statistics(data.get("sample_stats", {})),
        Labels(dims, {dim: coords[dim] for dim in coords if dim not in ("chain", "draw")}),
        {name: array.values for name, array in data.get("observed_data", {}).items()},
        {name: array.values for name, array in data.get("constant_data", {}).items()},
        _describe_sampler({**getattr(groups.get("sample_stats"), "attrs", {}), **posterior.attrs}),
    )


def _describe_sampler(attributes: Mapping[str, Any]) -> str:
    """The software that ArviZ's attributes name, as in "bambi 0.22.0 (nutpie 0.16.11)"."""
    interface, library = (
        f"{attributes.get(key, '')} {attributes.get(f'{key}_version', '')}".strip()
        for key in ("modeling_interface", "inference_library")
    )
    return f"{interface} ({library})" if interface and library else interface or library


def _convert_statistics(variables: Mapping[str, Any]) -> Values:
    """Return the numeric statistics shaped (chain, draw), under ArviZ's names.

    With several step methods, a draw is divergent if any of them diverged. Any other statistic
    that several of them report is dropped.
    """
    by_name = defaultdict(list)
    for stored_name, array in variables.items():
        if {"chain", "draw"} <= set(array.dims) and array.dtype.kind in "biuf":
            name = _STEP_METHOD_PREFIX.sub("", str(stored_name))
            values = array.variable.transpose("chain", "draw", ...).values
            by_name["diverging" if name in _DIVERGENCE_NAMES else name].append(values)
    statistics = {
        name: arrays[0] for name, arrays in by_name.items() if [x.ndim for x in arrays] == [2]
    }
    if flags := [(x > 0).any(axis=tuple(range(2, x.ndim))) for x in by_name["diverging"]]:
        statistics["diverging"] = np.any(flags, axis=0)
    return statistics


def _validate_shapes(chains: Chains) -> None:
    if not chains.values:
        raise InputError("The draws hold no variable.")
    first_name, first_array = next(iter(chains.values.items()))
    for name, array in chains.values.items():
        if array.dtype.kind not in "biuf":
            raise InputError(f"The draws of {name} must be real numbers, but are {array.dtype}.")
        if array.ndim < 2 or 0 in array.shape[:2]:
            raise InputError(
                f"The draws of {name} must be shaped (chain, draw, ...), but are {array.shape}. "
                "For a single chain, add an axis in front. In NumPyro, pass group_by_chain=True."
            )
        if array.shape[:2] != first_array.shape[:2]:
            raise InputError(
                f"Every variable needs the same chains and draws, but {first_name} has "
                f"{first_array.shape[:2]} and {name} has {array.shape[:2]}."
            )


def _remove_uniform_weights(chains: Chains) -> Chains:
    """Drop importance weights that are all equal, and raise InputError for any others.

    Weights are a sampler statistic, R's reserved `.log_weight`, or a variable such as `weight`
    that is normalized over the draws, which a model's own variable is not.
    """
    variables = {
        name: array
        for name, array in chains.values.items()
        if _WEIGHT_NAME.fullmatch(name) and (name.startswith(".") or _is_normalized(name, array))
    }
    statistics = {name: x for name, x in chains.stats.items() if _WEIGHT_NAME.fullmatch(name)}
    for name, weights in (variables | statistics).items():
        if not (weights == weights.flat[0]).all():
            raise InputError(
                f"The draws have unequal importance weights ({name}), but the tests require "
                "unweighted draws. Resample them first, for example with "
                "posterior::resample_draws in R."
            )
    if not variables:
        return chains
    return replace(chains, values={n: x for n, x in chains.values.items() if n not in variables})


def _is_normalized(name: str, array: Array) -> bool:
    if array.ndim != 2:
        return False
    with np.errstate(over="ignore"):
        sums = (np.exp(array) if "log" in name else array).sum(axis=1)
    return bool(min(np.abs(sums - 1).max(), abs(sums.sum() - 1)) < _WEIGHT_SUM_TOLERANCE)


def align_draws(chains: Chains, reference: Posterior, name: str) -> tuple[Array, list[str]]:
    """Return draws shaped (chain, draw, element) in the reference's order, and element names."""
    return align_elements(chains, name, tuple(reference.marginal(name).shape), reference.labels)


def align_elements(
    chains: Chains, name: str, shape: tuple[int, ...], reference_labels: Labels
) -> tuple[Array, list[str]]:
    """As `aligned`, for a variable that has this `shape` and these labels."""
    values = chains.values[name]
    draw_axes = chains.labels.get_axis_labels(name, values.shape[2:])
    reference_axes = reference_labels.get_axis_labels(name, shape)
    if set(draw_axes) == set(reference_axes):
        values = values.transpose(0, 1, *(2 + list(draw_axes).index(d) for d in reference_axes))
        draw_axes = {dim: draw_axes[dim] for dim in reference_axes}
    draw_dims, reference_dims = list(draw_axes), list(reference_axes)
    if values.shape[2:] != shape:
        draw_dims = [dim for dim in draw_dims if len(draw_axes[dim]) != 1]
        reference_dims = [dim for dim in reference_dims if len(reference_axes[dim]) != 1]
    if [len(draw_axes[d]) for d in draw_dims] != [len(reference_axes[d]) for d in reference_dims]:
        raise InputError(
            f"Each draw of {name} has shape {values.shape[2:]}, but its reference has shape "
            f"{shape}. Draws are shaped (chain, draw, ...)."
        )
    for draw_dim, reference_dim in zip(draw_dims, reference_dims, strict=True):
        labels = draw_axes[draw_dim]
        if not _has_labels(chains.labels, name, draw_dim, labels):
            continue
        if _has_labels(reference_labels, name, reference_dim, reference_axes[reference_dim]):
            order = _match_labels(name, draw_dim, labels, reference_axes[reference_dim])
            if order is not None:
                values = values.take(order, axis=2 + list(draw_axes).index(draw_dim))
        elif not (
            draw_dim.startswith((f"{name}_dim_", f"{name}_label_")) and is_index_sequence(labels)
        ):
            reference_axes[reference_dim] = labels
    names = Labels({name: list(reference_axes)}, reference_axes).format_element_names(name, shape)
    return values.reshape(*values.shape[:2], len(names)), names


def _has_labels(labels: Labels, name: str, dim: str, coordinates: Sequence[Any]) -> bool:
    """Whether an axis has explicit coordinates, as opposed to ArviZ's default 0, ..., n - 1."""
    is_default = dim.startswith(f"{name}_dim_") and list(coordinates) == [*range(len(coordinates))]
    return dim in labels.coords and not is_default


def _match_labels(
    name: str, draw_dim: str, draw_labels: Sequence[Any], reference_labels: Sequence[Any]
) -> list[int] | None:
    """Return the position in the draws of each reference label, or None to match by position."""
    actual, expected = ([*map(_normalize_label, side)] for side in (draw_labels, reference_labels))
    if actual == expected:
        return None
    if set(actual) == set(expected) and len(set(actual)) == len(actual):
        if draw_dim.startswith(f"{name}_dim_") and is_index_sequence(actual):
            raise InputError(
                f"The indices 1 to {len(actual)} of {name} in the draws are ambiguous: they may "
                "be positions, as Stan, R and Turing write them, or the model's coordinate "
                f"labels, which are in the order {format_names(expected)}. To match by label, "
                "sort the model's coordinates. To match by position, give it non-integer labels."
            )
        positions = {label: position for position, label in enumerate(actual)}
        return [positions[label] for label in expected]
    if is_index_sequence(actual) or (
        is_index_sequence(expected) and {*actual}.isdisjoint(expected)
    ):
        return None
    raise InputError(
        f"The labels of {name} do not match: the draws have {format_names(actual)}, and the "
        f"reference has {format_names(expected)}."
    )


def _normalize_label(label: Any) -> str:
    """Convert a label to a string, so that 2, 2.0 and "2" are equal, as are the date types."""
    if isinstance(label, np.datetime64):
        label = label.astype("datetime64[us]").item()
    return str(label).removesuffix(".0").removesuffix(" 00:00:00")
