"""Assess draws by the score test, which needs the model and no reference."""

import warnings
from dataclasses import replace
from functools import cached_property
from math import prod

import numpy as np

from truepost.core.draws import Chains
from truepost.core.types import Array
from truepost.errors import InputError
from truepost.verdict.comparison import UNTESTABLE, assess_diagnostics
from truepost.verdict.decision import Assessment, Request, create_quantities, decide_verdict
from truepost.verdict.draw_test import Run
from truepost.verdict.draws import align_elements
from truepost.verdict.findings import FindingKind
from truepost.verdict.messages import format_findings
from truepost.verdict.probe import Probe
from truepost.verdict.report import SCORE_TEST
from truepost.verdict.selection import select_variables
from truepost.verdict.variable_summary import Variable, flatten_elements, summarize_variables

SCORE_ERROR = replace(UNTESTABLE, template="The score test raised {error_type}: {error}")
NOT_REPRODUCED = replace(
    UNTESTABLE,
    template="The model does not compute the draws of {names:names} from those of its free "
    "variables, which are all that the score test covers",
)
NOT_FREE = FindingKind(
    "The score test covers free variables only, so it did not test the values of {names:names}"
)


class FreeVariable(Variable):
    """A variable under the score test, which itself rejects an element that ought to move."""

    @cached_property
    def is_constant(self) -> Array:
        return self.is_frozen


def assess_by_score(chains: Chains, request: Request) -> Assessment:
    """Test `chains`, which have every free variable, against the model of `request.probe`."""
    assert request.probe is not None
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            return _assess_free_variables(chains, request, request.probe)
    except InputError:
        raise
    except Exception as error:
        finding = SCORE_ERROR.create_finding(error_type=type(error).__name__, error=error)
        return assess_diagnostics(chains, request, finding)


def _assess_free_variables(chains: Chains, request: Request, probe: Probe) -> Assessment:
    selected, shapes = select_variables(chains, request.selection), probe.free_shapes
    untested = [name for name in selected if name not in shapes]
    # The draws may order their axes and coordinates differently from the model.
    values, flat, orders = {}, {}, {}
    for name, shape in shapes.items():
        draws = chains.values[name]
        indices = np.arange(prod(draws.shape[2:])).reshape(1, 1, *draws.shape[2:])
        index_chains = replace(chains, values={name: indices})
        order, elements = align_elements(index_chains, name, shape, probe.labels)
        array, orders[name] = flatten_elements(chains, name)[0], order.ravel()
        if (orders[name] != indices.ravel()).any():
            array = array[..., orders[name]]
        values[name] = array.reshape(*array.shape[:2], *shape)
        # Any other variable may depend on all of the free ones.
        if elements and (untested or request.selection is None or name in selected):
            flat[name] = array, elements

    variables = [FreeVariable(**vars(variable)) for variable in summarize_variables(flat)]
    run = Run(replace(chains, values={**chains.values, **values}), variables, None, probe)
    if request.selection is not None and (
        names := [name for name in untested if not probe.is_reproduced(run.chains.values, name)]
    ):
        findings = [*request.findings, NOT_REPRODUCED.create_finding(names=names)]
        request = replace(request, findings=findings)
    assessment = decide_verdict(run, request, untested)
    rows = [
        replace(row, index=int(orders[row.variable][row.index]))
        for row in assessment.report.quantities
    ]
    notes = [NOT_FREE.create_finding(names=untested)] if untested else []
    if request.selection is not None:
        shown = summarize_variables({name: flatten_elements(chains, name) for name in untested})
        finding = format_findings(notes)
        rows += [replace(row, finding=finding) for x in shown for row in create_quantities(x)]
    return assessment.update_report(notes, chains=chains, quantities=tuple(rows), method=SCORE_TEST)
