"""`check`, end to end, against `pm.sample` and `az.summary`, as ratios measured in one run.

Usage: speed.py [STUDY...]. Run it on an idle machine. The baseline is the faster of nutpie and
NumPyro, except in the longest studies, whose rows name their baseline.
"""

import sys
import tempfile
from functools import partial
from statistics import median

import numpy as np
import peers
from measurement import get_min_ess, print_header, print_row, redirect_caches, run_python, time_call
from scipy import stats

import truepost as tp

SAMPLERS = ("nutpie", "numpyro")


def time_cold_process(*arguments):
    """Return the seconds of a Python process with empty disk caches."""
    with tempfile.TemporaryDirectory() as directory:
        return run_python(*arguments, env=redirect_caches(directory)).seconds


def time_warm_process(*arguments, repeat_count=3):
    """Return the median seconds of a Python process, after one run that fills the disk caches."""
    run_python(*arguments)
    return median(run_python(*arguments).seconds for _ in range(repeat_count))


def run_check(*arguments):
    """Return the minimum bulk ESS of `check`, which must pass."""
    report = tp.check(*arguments, seed=1)
    assert report.verdict == "pass", report
    return get_min_ess(report.quantities)


def print_comparison(label, seconds, baseline_seconds, ess=""):
    """`baseline_seconds` maps each baseline's name to its time. The ratio uses the fastest."""
    baselines = ", ".join(f"{name} {value:.3g} s" for name, value in baseline_seconds.items())
    ratio = min(baseline_seconds.values()) / seconds
    print_row(label, f"{seconds:.3g} s", baselines, f"{ratio:.1f}×", ess)


def print_medians(label, runs, baseline_runs):
    """`runs`, and each value of `baseline_runs`, is a list of (seconds, ESS)."""
    seconds, ess = np.median(runs, axis=0)
    baselines = {name: np.median(values, axis=0) for name, values in baseline_runs.items()}
    ess_values = [ess, *(medians[1] for medians in baselines.values())]
    baseline_seconds = {name: medians[0] for name, medians in baselines.items()}
    print_comparison(label, seconds, baseline_seconds, ", ".join(f"{x:.0f}" for x in ess_values))


def compare_processes(label, time_truepost, time_baseline):
    """Compare `truepost check` with the script peers.py, each in a new process."""
    baselines = {
        name: {sampler: time_baseline(peers.__file__, name, sampler) for sampler in SAMPLERS}
        for name in peers.USER_MODELS
    }
    cases = [("beta-bernoulli", "beta-bernoulli", "coin")] + [
        (f"FILE.py, {name}", f"{peers.__file__}:{build_model.__name__}", name)
        for name, build_model in peers.USER_MODELS.items()
    ]
    for case, model_argument, baseline_name in cases:
        seconds = time_truepost("-m", "truepost", "check", model_argument, "--seed", 1)
        print_comparison(f"{label}: {case}", seconds, baselines[baseline_name])


def measure_warm_cache():
    time_baseline = partial(time_warm_process, repeat_count=1)
    compare_processes("New process, warm caches", time_warm_process, time_baseline)


def measure_cold_cache():
    compare_processes("New process, empty caches", time_cold_process, time_cold_process)


def measure_new_data():
    """The first run of each side compiles the model, and is discarded."""
    for name, build_model in peers.USER_MODELS.items():
        runs = [time_call(run_check, build_model(seed)) for seed in range(8)][1:]
        baseline_runs = {
            sampler: [
                time_call(peers.run_baseline, build_model(seed), sampler) for seed in range(4)
            ][1:]
            for sampler in SAMPLERS
        }
        print_medians(f"New data: {name}", runs, baseline_runs)


def measure_million_rows():
    for name, build_baseline in peers.TEXTBOOK_BASELINES.items():
        model = tp.models.named(name)()
        warmup_data, data = model.simulate(100, seed=0), model.simulate(1_000_000, seed=1)
        run_check(model, warmup_data)
        peers.run_baseline(build_baseline(warmup_data.to_numpy()))
        runs = [time_call(run_check, model, data) for _ in range(3)]
        baseline_run = time_call(peers.run_baseline, build_baseline(data.to_numpy()))
        print_medians(f"1,000,000 points: {name}", runs, {"nutpie": [baseline_run]})


def measure_ill_conditioned():
    """Both sides include compilation. The baseline with default adaptation takes minutes."""
    runs = [time_call(run_check, peers.build_ill_conditioned())]
    for name, options in {"low-rank": {"adaptation": "low_rank"}, "default": {}}.items():
        baseline_run = time_call(peers.run_baseline, peers.build_ill_conditioned(), nuts=options)
        print_medians("Degree 9, 10,000 points", runs, {f"nutpie {name}": [baseline_run]})


def measure_many_variables():
    import arviz as az

    draws = {"x": np.random.default_rng(0).normal(2, 3, size=(4, 1000, 1000))}
    idata, reference = az.from_dict({"posterior": draws}), {"x": stats.norm(np.full(1000, 2), 3)}
    seconds = min(time_call(tp.compare, idata, reference)[0] for _ in range(2))
    baseline_seconds = min(time_call(az.summary, idata)[0] for _ in range(2))
    print_comparison("compare, 1,000 variables", seconds, {"az.summary": baseline_seconds})


def measure_startup():
    baseline_seconds = {"import pymc": time_warm_process("-c", "import pymc")}
    for command in ("--help", "list"):
        seconds = time_warm_process("-m", "truepost", command)
        print_comparison(f"truepost {command}", seconds, baseline_seconds)


STUDIES = {
    "warm-cache": measure_warm_cache,
    "cold-cache": measure_cold_cache,
    "new-data": measure_new_data,
    "million-rows": measure_million_rows,
    "ill-conditioned": measure_ill_conditioned,
    "many-variables": measure_many_variables,
    "startup": measure_startup,
}

if __name__ == "__main__":
    print_header("Job", "truepost", "Baseline", "Ratio", "Minimum ESS, truepost first")
    for study in sys.argv[1:] or STUDIES:
        STUDIES[study]()
