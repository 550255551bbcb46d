"""Test that simulated parameters follow the model's prior density, which SBC assumes."""

from dataclasses import replace

import numpy as np
import pymc as pm
from pytensor.graph.traversal import ancestors

from truepost.calibration.experiments import PyMCExperiment, find_custom_op_types
from truepost.calibration.report import Calibration
from truepost.calibration.simulation import Job
from truepost.graph.model_copies import create_model_view
from truepost.verdict.tests.score import adjust_families

# Independent draws enough for the score test to detect a bias of 0.2 sd.
PRIOR_DRAW_COUNT = 1000
# A rejection overrides the reason of a failed calibration, so it must almost never be chance.
PRIOR_ALPHA = 1e-5


def attribute_failure(report: Calibration, job: Job) -> Calibration:
    """Attribute a failure to the generator, not the posterior, if it does not follow the prior.

    A user's generator or simulator is part of what calibration tests, so the verdict remains a
    failure. One of PyMC's own makes it inconclusive.
    """
    if report.verdict != "fail" or (name := _find_mismatched_variable(job)) is None:
        return report
    model = job.problem.pymc_model
    reason = (
        f"The simulated values of {name} do not follow its prior density in the model, so their "
        "ranks say nothing about the posterior."
    )
    if job.simulator or type(model[name].owner.op) in find_custom_op_types(model):
        return replace(report, reason=f"{reason} Correct the generator or the log density.")
    advice = "PyMC's generator disagrees with its log density: pass a simulator."
    return replace(report, verdict="inconclusive", reason=f"{reason} {advice}")


def _find_mismatched_variable(job: Job) -> str | None:
    """The free variable that the score test rejects most strongly, on draws from the prior."""
    from truepost.score.run import run_score_test

    model, rng = job.problem.pymc_model, np.random.default_rng(job.seed)
    if not isinstance(job.experiment, PyMCExperiment) or not _has_separate_prior(model):
        return None
    prior = create_model_view(model, observed_RVs=[], deterministics=[])
    try:
        simulations = [job.experiment.simulate(rng) for _ in range(PRIOR_DRAW_COUNT)]
        # A simulator may also replace a `pm.Data` on which the prior depends.
        if any(model[name] in ancestors(model.free_RVs) for name in simulations[0][1]):
            return None
        names = [rv.name for rv in model.free_RVs]
        values = {name: np.array([[draw[name] for draw, _ in simulations]]) for name in names}
        result = run_score_test(prior, values, seed=rng)
    except Exception:
        return None  # The calibration's own verdict stands.
    if not result.families:
        return None
    tests, p_values = adjust_families(result, PRIOR_ALPHA)
    rejected = tests.select_rows(p_values < PRIOR_ALPHA)
    return str(rejected.variable[rejected.statistic.argmax()]) if len(rejected) else None


def _has_separate_prior(model: pm.Model) -> bool:
    """Whether the free variables' own densities are the prior. A Potential may be either part."""
    return not model.potentials and set(model.observed_RVs).isdisjoint(ancestors(model.free_RVs))
