"""`exact` against `pm.sample` on posteriordb's models, and `exact` alone on large ones.

Usage: exact_speed.py [posteriordb] [large] [--models NAME...]. Run it on an idle machine.

Each time comes from a new process, and excludes the imports and building the model. truepost's
includes the mean and sd of every variable, and importance sampling where `check` would use it.
The baseline is `pm.sample` with four chains and its defaults. Its time includes compilation with
the existing disk cache, so a first run overstates the ratios. Publish those of a second run.
"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from statistics import median

import numpy as np
import peers
import posteriordb_models as posteriordb
import pymc as pm
from measurement import get_peak_megabytes, print_header, print_row, time_call

import truepost.derive  # noqa: F401  (loaded lazily otherwise, inside the timed call)
from truepost import find_reference


def build_random_intercepts(group_count=2_000, row_count=20_000):
    rng = np.random.default_rng(0)
    group, x = rng.integers(group_count, size=row_count), rng.normal(size=row_count)
    y = rng.normal(rng.normal(3, 1.5, group_count)[group] + 0.4 * x, 0.7)
    with pm.Model() as model:
        intercepts = pm.Normal(
            "a", pm.Normal("mu", 0, 5), pm.HalfNormal("tau", 3), shape=group_count
        )
        mean = intercepts[group] + pm.Normal("b", 0, 5) * x
        pm.Normal("y", mean, pm.HalfNormal("sigma", 2), observed=y)
    return model


LARGE_MODELS = {
    "Regression, 1,000,000 × 20": partial(
        peers.build_regression, row_count=1_000_000, column_count=20
    ),
    "2,000 intercepts, 20,000 rows": build_random_intercepts,
}


def compute_reference_moments(model):
    posterior = find_reference(model, seed=1)
    for name in posterior.names:
        posterior.mean(name), posterior.sd(name)
    return posterior.method


def sample_model(model):
    pm.sample(model=model, chains=4, random_seed=1, progressbar=False, quiet=True)


def measure_job(job, name):
    """Return the seconds, the result of `job`, and the peak memory before and after it."""
    model = LARGE_MODELS[name]() if name in LARGE_MODELS else posteriordb.build_model(name)
    initial_peak = get_peak_megabytes()
    return *time_call(job, model), initial_peak, get_peak_megabytes()


def measure_in_new_process(job, name):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure_job, job, name).result()


def compare_with_sampling(names):
    print_header("Posterior", "Method", "exact", "pm.sample", "Ratio")
    ratios = []
    for name in names:
        exact_seconds, method, *_ = measure_in_new_process(compute_reference_moments, name)
        sampling_seconds, *_ = measure_in_new_process(sample_model, name)
        ratios.append(sampling_seconds / exact_seconds)
        print_row(
            name,
            method,
            f"{exact_seconds:.3f} s",
            f"{sampling_seconds:.1f} s",
            f"{ratios[-1]:.0f}×",
        )
    print(f"\nMedian ratio: {median(ratios):.0f}×\n")


def measure_large_models():
    print_header("Model", "exact", "Peak memory before", "Peak memory after")
    for name in LARGE_MODELS:
        seconds, _, initial_peak, final_peak = measure_in_new_process(
            compute_reference_moments, name
        )
        print_row(name, f"{seconds:.2f} s", f"{initial_peak:,.0f} MB", f"{final_peak:,.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", choices=["posteriordb", "large"])
    parser.add_argument("--models", nargs="+", default=posteriordb.REPRESENTATIVE_NAMES)
    options = parser.parse_args()
    if "posteriordb" in options.studies or not options.studies:
        compare_with_sampling(options.models)
    if "large" in options.studies or not options.studies:
        measure_large_models()
