"""What `reparameterize` gains on models that sample badly, and what it costs on the applied ones.

python -m benchmarks.reparameterization [--study hard|applied] [--models NAME ...] [--seed N]

Efficiency is the least bulk or tail ESS of the original's free variables, per CPU second of a
default `tp.sample` on one core, with compiled code already cached.
"""

import argparse
import time

import arviz as az
import numpy as np

import truepost as tp
from truepost.problem import create_problem
from truepost.runner import ChainRunner

from . import applied, hard_geometry

CAUSE_CODES = ("funnel", "ridge", "discrete-mixing")
# Enough that every model gets a reference where one can be found.
WORK_BUDGET = 100


def measure_efficiency(model, names, seed):
    runner = ChainRunner(create_problem(model), None, cores=1, progress=False)
    runner.run(seed, draws=1, tune=1, chains=1)  # Compiles the model.
    start = time.process_time()
    chains = runner.run(seed)
    seconds = time.process_time() - start
    draws = chains.to_datatree()
    ess = [az.ess(draws, var_names=names, method=x).to_dataset() for x in ("bulk", "tail")]
    return np.nanmin([x[name].min() for x in ess for name in names]) / seconds, draws


def reparameterize_timed(model):
    start = time.process_time()
    return tp.reparameterize(model, verbose=False), time.process_time() - start


def describe_changes(fixed):
    return ", ".join(f"{x.variable} {x.form}" for x in fixed.reparameterization.changes) or "none"


def run_hard_study(names, seed):
    print("| Model | As written | Finding | Changes | Seconds | Repaired | Method | ESS/s | Gain |")
    print("|---|---|---|---|---|---|---|---|---|")
    gains, pass_count = [], 0
    for name in names or hard_geometry.MODELS:
        model = hard_geometry.MODELS[name]()
        fixed, seconds = reparameterize_timed(model)
        variables = [rv.name for rv in model.free_RVs]
        (before, draws), (after, fixed_draws) = (
            measure_efficiency(x, variables, seed) for x in (model, fixed)
        )
        repaired = tp.compare(fixed_draws, model, work_budget=WORK_BUDGET)
        written = tp.compare(draws, model, reference=repaired.reference)
        causes = [f"{x.code}: {x.variable}" for x in written.findings if x.code in CAUSE_CODES]
        gains.append(after / before)
        pass_count += repaired.verdict == "pass"
        print(
            f"| {name} | {written.verdict} | {', '.join(causes)} | {describe_changes(fixed)} "
            f"| {seconds:.1f} | {repaired.verdict} | {repaired.method} "
            f"| {before:,.0f}, {after:,.0f} | {gains[-1]:,.1f} |",
            flush=True,
        )
    print(f"\n{pass_count} of {len(gains)} pass. The median gain is {np.median(gains):.1f}.\n")


def run_applied_study(names, seed):
    print("| Model | Changes | Seconds | Gain |\n|---|---|---|---|")
    gains = []
    for name in names or applied.MODELS:
        model = create_problem(applied.MODELS[name]()).pymc_model
        fixed, seconds = reparameterize_timed(model)
        gain = 1.0
        if fixed.reparameterization.changes:
            variables = [rv.name for rv in model.free_RVs]
            before, after = (measure_efficiency(x, variables, seed)[0] for x in (model, fixed))
            gains.append(gain := after / before)
        print(f"| {name} | {describe_changes(fixed)} | {seconds:.1f} | {gain:.2f} |", flush=True)
    print(f"\n{len(gains)} models changed. The least gain is {min(gains, default=1):.2f}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--study", choices=["hard", "applied"])
    parser.add_argument("--models", nargs="+", metavar="NAME")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    if arguments.study != "applied":
        run_hard_study(arguments.models, arguments.seed)
    if arguments.study != "hard":
        run_applied_study(arguments.models, arguments.seed)


if __name__ == "__main__":
    main()
