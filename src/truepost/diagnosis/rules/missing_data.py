"""`missing-data`: NaN in the data makes the log density undefined."""

from collections.abc import Iterator

import numpy as np

from truepost.core.findings import Finding
from truepost.diagnosis.factors import (
    FactorGraph,
    format_items,
    is_continuous,
    is_data,
    skip_unsupported,
)


def find_missing_data(graph: FactorGraph) -> Iterator[Finding]:
    """Report NaN in observations or predictors, unless the model masks or imputes it."""
    for factor in graph.free + graph.likelihoods:
        with skip_unsupported():
            observations = [graph.get_observations(factor)] if factor in graph.observed else []
            sources = graph.find_ancestors([*observations, *graph.get_parameters(factor)])
            arrays = {
                x: graph.data_point.evaluate(x) for x in sources if is_data(x) and is_continuous(x)
            }
            # Graphs use an anonymous scalar NaN as the result for invalid parameters.
            incomplete = {
                x: array
                for x, array in arrays.items()
                if np.isnan(array).any() and (array.size > 1 or x.name or x in observations)
            }
            if not incomplete:
                continue
            # NaN is the cause if filling it in makes more of the log density finite.
            log_density = graph.get_log_density(factor)
            filled = graph.point.replace({x: _fill_nan(array) for x, array in incomplete.items()})
            finite_count = np.isfinite(graph.point.evaluate(log_density)).sum()
            if np.isfinite(filled.evaluate(log_density)).sum() <= finite_count:
                continue
            for source, array in incomplete.items():
                is_response = source in graph.find_ancestors(observations)
                label = "data" if is_response else f"input {source.name or 'array'}"
                rows = np.unique(np.nonzero(np.isnan(np.atleast_1d(array)))[0])
                if array.ndim > 1 and len(array) == 1:
                    rows = np.flatnonzero(np.isnan(array))
                message = (
                    f"{factor.name} has no log density, since {np.isnan(array).sum()} of the "
                    f"{array.size} values of its {label} are NaN (index {format_items(rows)}). "
                    "Drop those rows, or pass the NumPy array as observed= of a distribution, "
                    "which imputes them."
                )
                yield Finding("missing-data", factor.name, "error", message)


def _fill_nan(array: np.ndarray) -> np.ndarray:
    """Replace NaN with the first finite value, which is presumably valid, or with 1."""
    replacement = np.append(array[np.isfinite(array)], 1)[0]
    return np.where(np.isnan(array), replacement, array).astype(array.dtype)
