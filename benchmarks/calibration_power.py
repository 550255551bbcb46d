"""The power and the false positive rate of calibration on eight schools.

The data always come from the correct model, and the fit uses a density that may be misspecified.
Full runs are expensive, so false positives are also counted on simulated uniform ranks.
"""

import argparse

import numpy as np
import pymc as pm

import truepost as tp
from truepost.calibration.uniformity import run_rank_tests

SIGMA = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
ALPHA = 0.01
LOG_DENSITIES = {
    "correct": lambda y, theta: pm.logp(pm.Normal.dist(theta, SIGMA), y),
    "sd 30% too small": lambda y, theta: pm.logp(pm.Normal.dist(theta, 0.7 * SIGMA), y),
    "ignores the data": lambda y, theta: 0 * theta,
}


def build_eight_schools(logp):
    def random(theta, rng=None, size=None):
        return rng.normal(theta, SIGMA, size)

    with pm.Model() as model:
        mu, tau = pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5)
        theta = pm.Deterministic("theta", mu + tau * pm.Normal("z", shape=8))
        pm.CustomDist("y", theta, random=random, logp=logp, observed=np.zeros(8))
    return model


def is_false_positive(simulations, quantities, rng):
    ranks, summaries = rng.random((simulations, quantities)), rng.random((simulations, 10))
    return any(x.failure_types for x in run_rank_tests(ranks, [""] * quantities, ALPHA, summaries))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--simulations", type=int, default=500)
    parser.add_argument("--cores", type=int)
    parser.add_argument("--figure", help="where to save the figure of a run with too small an sd")
    options = parser.parse_args()
    rng, size = np.random.default_rng(0), options.simulations
    print("| Likelihood | Runs that fail | Largest adjusted p |\n|---|---|---|")
    for name, logp in LOG_DENSITIES.items():
        reports = [
            tp.calibrate(
                build_eight_schools(logp), simulations=size, seed=seed, cores=options.cores
            )
            for seed in range(options.runs)
        ]
        if options.figure and name.startswith("sd"):
            reports[0].plot().savefig(options.figure)
        failures = sum(report.verdict == "fail" for report in reports)
        max_p_value = max(report.table.p_value.min() for report in reports)
        print(f"| {name} | {failures} of {options.runs} | {max_p_value:.1g} |", flush=True)
    for quantities in (1, 20):
        rate = np.mean([is_false_positive(size, quantities, rng) for _ in range(5000)])
        print(f"Uniform ranks of {quantities} quantities fail in {rate:.2%} of 5,000 runs.")
