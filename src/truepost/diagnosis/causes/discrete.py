"""`discrete-mixing`: the step method of a discrete variable mixes slowly."""

from collections.abc import Iterator

import numpy as np

from truepost.diagnosis.causes.evidence import Cause, Evidence, Feature
from truepost.verdict.diagnostics import compute_bulk_ess

# A discrete variable that mixes this many times faster than a continuous one only follows it.
MAX_RELATIVE_ESS = 3


def find_slow_discrete_variables(evidence: Evidence) -> Iterator[Cause]:
    """Yield a cause for each discrete variable that is among the slowest of a slow run."""
    if not (evidence.discrete and evidence.has_slow_quantity):
        return
    slowest = [np.fmin.reduce(evidence.get_ess_fraction(name)) for name in evidence.continuous]
    limit = min(evidence.slow_ess_fraction, MAX_RELATIVE_ESS * np.fmin.reduce(slowest, initial=1))
    rejected = {x.name for x in evidence.report.quantities if x.verdict == "fail"}
    for name in evidence.discrete:
        variable = evidence.get_variable(name)
        # An element that never moves may have all but a negligible part of its mass on one value.
        is_wrongly_frozen = variable.is_frozen & [x in rejected for x in variable.elements]
        fractions = np.where(is_wrongly_frozen, 0, evidence.get_ess_fraction(name))
        fraction = fractions[index := int(np.nanargmin(fractions))]
        element, draws = evidence.select_element(name, index), variable.draws[..., index]
        if not fraction < limit:
            # Labels that each move often may still change their counts slowly.
            element, draws = _select_sum(name), variable.draws.sum(axis=2)
            if not (fraction := compute_bulk_ess(draws) / draws.size) < limit:
                continue
        symptom = "never moves"
        if move_fraction := np.mean(draws[:, 1:] != draws[:, :-1]):
            symptom = (
                f"changes in {100 * move_fraction:.2g}% of the steps, and has a bulk ESS of "
                f"{fraction * draws.size:,.0f} in {draws.size:,} draws"
            )
        description = (
            f"{name} is discrete, so NUTS cannot update it, and its own step method mixes slowly: "
            f"{element.label} {symptom}."
        )
        figure = evidence.create_figure(f"The discrete {element.label} mixes slowly", None, element)
        advice = f"Sum {name} out of the model, or take many more draws."
        # The continuous variables inherit its autocorrelation.
        explained = [name, *evidence.continuous]
        yield Cause("discrete-mixing", name, description, advice, figure, explained, [name])


def _select_sum(name: str) -> Feature:
    return Feature(f"sum({name})", name, lambda x: x[name].reshape(len(x[name]), -1).sum(axis=1))
