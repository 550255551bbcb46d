"""The two runs of `check`: a first one, and a confirmation run if that does not pass."""

from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from truepost.comparison import TESTING_ACTIVITY, annotate_report, assess_chains, resolve_reference
from truepost.core.progress import show_activity
from truepost.references import create_verdict_budget
from truepost.runner import ChainRunner, accepts_option
from truepost.verdict import Report
from truepost.verdict.adequacy import MIN_DRAW_COUNT
from truepost.verdict.comparison import UNTESTABLE
from truepost.verdict.decision import Request
from truepost.verdict.duplicates import repeats_run
from truepost.verdict.selection import VarNames, validate_var_names

# Every failure comes from a test at this level, so a test suite can run `check` often.
CONFIRMATION_ALPHA = 1e-4
# Four times the draws halve the standard errors, which keeps the power at the lower level.
MIN_LENGTH_FACTOR = 4
# Slow chains are lengthened further, up to a factor and a number of values that bound the cost.
TARGET_ESS, MAX_LENGTH_FACTOR, MAX_STORED_VALUES = 1600, 16, 20_000_000
# Chains that cannot reach this ESS at the greatest length are not lengthened for it.
MIN_USEFUL_ESS = 400
# PyMC's default, in case a short warm-up caused the discrepancy.
CONFIRMATION_TUNE = 1000

REPEATED_RUN = replace(
    UNTESTABLE,
    template="The confirmation run repeated draws of the first, so it cannot clear it; the sampler "
    "must use the seed that it receives",
)


def check_problem(
    runner: ChainRunner,
    user_reference: Any,
    alpha: float,
    seed: int,
    var_names: VarNames = None,
    work_budget: float | None = None,
) -> Report:
    """The report of `check`."""
    problem, probe = runner.problem, runner.problem.probe
    reference_seed, first_seed, second_seed = np.random.SeedSequence(seed).spawn(3)
    if problem.has_derived_reference and runner.user_sampler is None:
        var_names = validate_var_names(var_names, problem.pymc_model.named_vars)  # before any work
    progress = runner.options["progress"]
    budget = create_verdict_budget(runner.options["chains"] * runner.options["draws"], work_budget)
    get_reference = cache(
        lambda: resolve_reference(problem, user_reference, reference_seed, budget, progress)
    )
    # The reference is found while the chains run, unless that would delay an error in the user's
    # reference, exceed a limit on the cores, or let a user's sampler change the model first.
    if user_reference is not None or runner.user_sampler is not None or "cores" in runner.options:
        get_reference()
    chains, reference = runner.run(first_seed, get_reference), get_reference()
    request = Request(
        alpha, validate_var_names(var_names, [*chains.values, *probe.free_names]), probe
    )
    with show_activity(TESTING_ACTIVITY, progress):
        assessment = assess_chains(chains, problem, reference, request)
    first, alpha = assessment.report, min(alpha, CONFIRMATION_ALPHA)
    if not first.suspicious or assessment.exact_p_value < alpha:
        return annotate_report(assessment, problem, seed)

    overrides = {"draws": _choose_length_factor(first) * runner.options["draws"]}
    if runner.user_sampler is None:
        overrides["tune"] = max(runner.options.get("tune", 0), CONFIRMATION_TUNE)
    chains = runner.run(second_seed, **overrides)
    is_repeated = repeats_run(first.chains, chains)
    findings = [REPEATED_RUN.create_finding()] if is_repeated else []
    request = replace(request, alpha=alpha, findings=findings, first=assessment)
    with show_activity(TESTING_ACTIVITY, progress):
        assessment = assess_chains(chains, problem, reference, request)
    is_longer = accepts_option(runner.user_sampler, "draws")
    note = (
        f"The first run did not pass: {first.reason} This verdict comes from "
        f"{'repeated' if is_repeated else 'fresh'}{', longer' * is_longer} chains, "
        f"tested at alpha {alpha:g}."
    )
    return annotate_report(assessment, problem, seed, note)


def _choose_length_factor(first: Report) -> int:
    """The length of the confirmation run, as a multiple of the first run's."""
    arrays, draw_count = first.chains.values.values(), first.chains.draw_count
    ess = np.fmin.reduce([(row.ess_bulk, row.ess_tail) for row in first.quantities], axis=None)
    # The ESS of a short run is unreliable, and chains that never mix would only waste the time.
    can_mix = ess * MAX_LENGTH_FACTOR > MIN_USEFUL_ESS
    if first.verdict == "fail" or draw_count < MIN_DRAW_COUNT or not can_mix:
        return MIN_LENGTH_FACTOR
    capacity = MAX_STORED_VALUES / sum(array.size for array in arrays)
    return int(max(min(np.ceil(TARGET_ESS / ess), MAX_LENGTH_FACTOR, capacity), MIN_LENGTH_FACTOR))
