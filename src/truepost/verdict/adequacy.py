"""The conditions for a pass that apply whichever tests ran."""

from collections.abc import Sequence

import numpy as np

from truepost.core.types import Array
from truepost.verdict.diagnostics import MIN_CHAIN_LENGTH
from truepost.verdict.divergences import MAX_DIVERGENT_FRACTION
from truepost.verdict.draw_test import Run
from truepost.verdict.findings import DrawFinding, FindingKind, Priority
from truepost.verdict.variable_summary import Variable

# With fewer draws or a lower ESS, the estimates of the standard errors are unreliable.
MIN_DRAW_COUNT, MIN_BULK_ESS, MIN_TAIL_ESS = 500, 250, 100
# Correct chains exceed the customary 1.01 too often at the minimum ESS.
MAX_R_HAT = 1.02
# The largest detectable shift and stretch in a pass: about what an ESS of 400 gives.
MAX_SHIFT, MAX_STRETCH = 0.35, 0.25

NOT_FINITE = FindingKind(
    "{variable} is NaN or infinite in {count:,} of its {draw_count:,} draws",
    Priority.UNTESTABLE,
    is_retryable=False,
)
DUPLICATED = FindingKind(
    "The chains are duplicated: sequences of draws of {name} recur exactly, so the ESS and R-hat "
    "are invalid; give each chain its own seed",
    Priority.UNTESTABLE,
    is_retryable=False,
)
TOO_FEW_DRAWS = FindingKind(
    "The chains are too short: {shape[0]:,} of length {shape[1]:,}, and a pass needs "
    f"{MIN_DRAW_COUNT} draws in all, in chains long enough to mix",
    Priority.TOO_FEW_DRAWS,
)
STUCK = FindingKind("{names:names} never {verb}", Priority.STUCK)
NOT_MIXED = FindingKind(
    "The chains have not mixed: {variable} has R-hat {effect_size:.3f}, and a pass needs "
    f"{MAX_R_HAT} or less",
    Priority.NOT_MIXED,
)
LOW_ESS = FindingKind(
    "The chains mix too slowly: {variable} has a {region} ESS of {ess:.0f}, and a pass needs "
    "{minimum}",
    Priority.LOW_ESS,
)
LOW_POWER = FindingKind(
    "The test has too little power: the quantiles of {variable} could be shifted by "
    "{shift:ceil .2f} sd or stretched by {stretch:ceil .0%} undetected, and a pass allows "
    f"{MAX_SHIFT} sd and {MAX_STRETCH:.0%}",
    Priority.LOW_POWER,
)
# A report that names the cause of the divergences omits this.
DIVERGENCE_ADVICE = "; raise target_accept or reparameterize the model"
DIVERGENT = FindingKind(
    "{effect_size:.1%} of the transitions diverged, and a pass allows "
    f"{MAX_DIVERGENT_FRACTION:.0%}{DIVERGENCE_ADVICE}",
    Priority.DIVERGENCES,
)
DIVERGENT_WITHOUT_MODEL = FindingKind(
    DIVERGENT.template + ", or pass the model to compare if it has a hard boundary",
    Priority.DIVERGENCES,
)


def check_mixing(variable: Variable) -> list[DrawFinding]:
    """The findings on each element's values, draw count, R-hat and ESS."""
    summary, count, findings = variable.summary, variable.draw_count, []
    if np.isnan(summary["mean"]).any():
        counts = (~np.isfinite(variable.draws)).sum(axis=(0, 1))
        findings += variable.flag_elements(NOT_FINITE, counts > 0, count=counts, draw_count=count)
    if variable.is_duplicated:
        return findings + variable.flag_elements(DUPLICATED, True, name=variable.name)
    if count < MIN_DRAW_COUNT or variable.draws.shape[1] < MIN_CHAIN_LENGTH:
        return findings + variable.flag_elements(TOO_FEW_DRAWS, True, shape=variable.draws.shape)
    is_varying, r_hat = ~variable.is_constant, summary["r_hat"]
    findings += variable.flag_elements(
        NOT_MIXED, is_varying & (r_hat > MAX_R_HAT), effect_size=r_hat
    )
    for region, minimum in (("bulk", MIN_BULK_ESS), ("tail", MIN_TAIL_ESS)):
        ess = summary[f"ess_{region}"]
        fields = {"effect_size": minimum / ess, "ess": np.floor(ess), "minimum": minimum}
        findings += variable.flag_elements(
            LOW_ESS, is_varying & (ess < minimum), region=region, **fields
        )
    return findings


def check_power(variable: Variable, detectable: Array) -> list[DrawFinding]:
    """A finding on each element whose `detectable` bias, shaped (element, 2), is too large."""
    excess = np.fmax.reduce(detectable / [MAX_SHIFT, MAX_STRETCH], axis=1)
    shift, stretch = detectable.T
    return variable.flag_elements(
        LOW_POWER, excess > 1, effect_size=excess, shift=shift, stretch=stretch
    )


def check_divergences(run: Run) -> list[DrawFinding]:
    if not run.divergences.is_excessive:
        return []
    kind = DIVERGENT if run.probe else DIVERGENT_WITHOUT_MODEL
    return [kind.create_finding(effect_size=run.divergences.fraction)]


def check_movement(
    run: Run, untested: Sequence[str], stuck_elements: list[str], can_pass: bool
) -> list[DrawFinding]:
    """One finding that names `stuck_elements` and the `untested` free variables that never move.

    Without a model, any variable may be a constant, so it is named only if the run cannot pass.
    """
    values, probe = run.chains.values, run.probe
    names = stuck_elements + [
        name
        for name in untested
        if values[name].size and (values[name] == values[name][:, :1]).all()
        # A discrete variable may have all but a negligible part of its mass on one value.
        if not can_pass or (probe and values[name].dtype.kind == "f")
        if probe is None or name in probe.free_names
    ]
    if not names or next(iter(values.values())).shape[1] < MIN_CHAIN_LENGTH:
        return []
    return [STUCK.create_finding(names=names, verb="moves" if len(names) == 1 else "move")]
