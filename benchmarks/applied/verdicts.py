"""Verdicts of `compare` on NUTS chains of the applied models, correct and with one element biased.

python -m benchmarks.applied.verdicts --output-directory fits --seeds 301 302 [--models NAME ...]

The first seed's chains are also tested with one mean off by 0.2 sd, and one sd off by 15%. For
that, they are truncated until the ESS of that element's mean, or of its sd, is about 1,000.
"""

import time
from collections import Counter
from unittest.mock import patch

import arviz as az
import numpy as np

import truepost as tp
from truepost.comparison import resolve_reference
from truepost.problem import create_problem
from truepost.references import create_verdict_budget

from . import ALL_MODELS
from .fit import load_fit, parse_arguments

SHIFT, SD_ERROR, TARGET_ESS = 0.2, 0.15, 1000


def find_reference(model):
    """The reference of `compare` for four chains of 1,000 draws, or the reason for none."""
    return resolve_reference(
        create_problem(model), None, 0, create_verdict_budget(4000, None), False
    )


def compare_draws(draws, model, reference):
    """`tp.compare(draws, model)`, without repeating the search for a reference."""
    with patch("truepost.comparison.resolve_reference", return_value=reference):
        return tp.compare(draws, model)


def generate_biased_draws(idata, model, rng):
    """Yield a case name and its draws, if an untransformed element reaches the target ESS."""
    model, posterior = create_problem(model).pymc_model, idata["posterior"].to_dataset()
    names = [rv.name for rv in model.free_RVs if rv.dtype.startswith("float")]
    names = [name for name in names if model.rvs_to_transforms[model[name]] is None]
    for case in ("mean", "sd") if names else ():
        ess = az.ess(posterior[names], method=case)
        elements = [(x, index) for x in names for index in np.ndindex(ess[x].shape)]
        if not (elements := [(x, index) for x, index in elements if ess[x][index] >= TARGET_ESS]):
            continue
        name, index = elements[rng.integers(len(elements))]
        draws = posterior[[rv.name for rv in model.free_RVs]].copy(deep=True)
        values, sign = draws[name].values[:, :, *index], rng.choice([-1, 1])
        offsets = SHIFT * values.std() if case == "mean" else SD_ERROR * (values - values.mean())
        values += sign * offsets
        # An antithetic chain's ESS exceeds its length, which the tests do not rely on.
        draw_count = values.shape[1] * TARGET_ESS / min(float(ess[name][index]), values.size)
        yield case, draws.isel(draw=slice(int(draw_count)))


def main():
    arguments, counts = parse_arguments(__doc__), Counter()
    print("| Model | Method | Seconds: reference, verdict | Correct | Mean | Sd | First reason |")
    print("|---|---|---|---|---|---|---|")
    for name in arguments.models:
        model, start = ALL_MODELS[name](), time.process_time()
        reference = find_reference(model)
        reference_seconds = time.process_time() - start
        fits = [load_fit(name, seed, arguments.output_directory) for seed in arguments.seeds]
        start = time.process_time()
        reports = [compare_draws(idata, model, reference) for idata in fits]
        seconds = (time.process_time() - start) / len(fits)
        rng = np.random.default_rng([arguments.seeds[0], *name.encode()])
        biased = {
            case: compare_draws(draws, model, reference).verdict
            for case, draws in generate_biased_draws(fits[0], model, rng)
        }
        counts.update([*(("correct", report.verdict) for report in reports), *biased.items()])
        reason = next((report.reason for report in reports if report.verdict != "pass"), "")
        print(
            f"| {name} | {reports[0].method} | {reference_seconds:.1f}, {seconds:.1f} "
            f"| {' '.join(report.verdict for report in reports)} "
            f"| {biased.get('mean', '')} | {biased.get('sd', '')} | {reason} |",
            flush=True,
        )
    print(*(f"\n{case}, {verdict}: {count}" for (case, verdict), count in sorted(counts.items())))


if __name__ == "__main__":
    main()
