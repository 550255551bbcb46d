"""`label-switching`: exchanging two mixture components leaves the posterior density unchanged."""

from collections.abc import Iterator
from itertools import islice

from truepost.core.findings import Finding
from truepost.diagnosis.factors import FactorGraph, format_items
from truepost.diagnosis.relabelling import find_relabellings

CODE = "label-switching"


def find_label_switching(graph: FactorGraph) -> Iterator[Finding]:
    """Report the first relabelling that preserves the posterior density."""
    for relabelling in islice(find_relabellings(graph), 1):
        index, name = relabelling.index, relabelling.key.name
        message = (
            f"Exchanging components {index} and {index + 1} of "
            f"{format_items([rv.name for rv in relabelling.variables])} leaves the posterior "
            "density unchanged, so chains can disagree on the labels and summaries by component "
            f"are meaningless. Order the components: declare {name} as a vector with "
            "transform=pm.distributions.transforms.ordered and an increasing initval."
        )
        yield Finding(CODE, name, "warning", message)
