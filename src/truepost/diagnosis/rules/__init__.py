"""The lint rules. A rule is a function from a `FactorGraph` to its findings."""

from collections.abc import Callable, Iterable

from truepost.core.findings import Finding
from truepost.diagnosis.factors import FactorGraph
from truepost.diagnosis.rules.broadcast import find_broadcasts
from truepost.diagnosis.rules.collinearity import find_collinear_predictors
from truepost.diagnosis.rules.degenerate_likelihood import find_collapsing_scales
from truepost.diagnosis.rules.label_switching import find_label_switching
from truepost.diagnosis.rules.missing_data import find_missing_data
from truepost.diagnosis.rules.non_integer_data import find_non_integer_data
from truepost.diagnosis.rules.out_of_support import find_data_out_of_support
from truepost.diagnosis.rules.symmetry import find_orthogonal_symmetries

RULES: list[Callable[[FactorGraph], Iterable[Finding]]] = [
    find_broadcasts,
    find_non_integer_data,
    find_data_out_of_support,
    find_missing_data,
    find_label_switching,
    find_collinear_predictors,
    find_orthogonal_symmetries,
    find_collapsing_scales,
]
