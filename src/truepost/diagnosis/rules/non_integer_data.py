"""`non-integer-data`: PyMC truncates fractional observations of a discrete distribution."""

from collections.abc import Iterator

import numpy as np

from truepost.core.findings import Finding
from truepost.diagnosis.factors import (
    FactorGraph,
    format_items,
    get_family,
    is_continuous,
    skip_unsupported,
)

# Truncation that moves a value by less than this only removes a rounding error.
ROUNDING_TOLERANCE = 1e-6


def find_non_integer_data(graph: FactorGraph) -> Iterator[Finding]:
    """Report observations that the cast to an integer dtype changes."""
    for rv in graph.observed:
        with skip_unsupported():
            values = graph.data_point.evaluate(graph.get_observations(rv)).astype(float)
            fractions = values[np.abs(values - np.trunc(values)) > ROUNDING_TOLERANCE]
            if fractions.size and not is_continuous(rv):
                message = (
                    f"{rv.name} is discrete ({get_family(rv)}), but {fractions.size} of its "
                    f"{values.size} observations are not integers: {format_items(fractions)} are "
                    f"truncated to {format_items(np.trunc(fractions))}. Round them if they are "
                    "counts, or use a continuous likelihood."
                )
                yield Finding("non-integer-data", rv.name, "error", message)
