"""Whether the stated errors of the Laplace method are calibrated, over many seeds.

Run `python benchmarks/laplace_calibration.py [SEED_COUNT]`. A calibrated error gives z-scores with
a root mean square of 1. That of a mean may be lower: `error` is the worst over all variables.
"""

import sys
from contextlib import suppress

import numpy as np
from laplace_cases import (
    build_binomial_glmm,
    compute_z_scores,
    integrate_binomial_glmm,
    simulate_successes,
)
from measurement import print_header, print_row

from truepost import laplace
from truepost.core.budget import Budget, use_budget
from truepost.errors import NoExactPosterior

# The number of groups, their true sd, and whether the effects are centered.
CASES = [(12, 0.0, True), (25, 0.9, False), (60, 1.8, True)]
FIRST_SEED, TARGET_ERROR = 1000, 0.02


def main(seed_count):
    print_header(
        "Groups", "True sd", "Centered", "mu", "sigma", "Log evidence", "Largest z", "Refused"
    )
    for group_count, group_sd, is_centered in CASES:
        successes = simulate_successes(group_count, group_sd)
        model = build_binomial_glmm(successes, is_centered)
        known = integrate_binomial_glmm(successes)
        z_scores = []
        for seed in range(FIRST_SEED, FIRST_SEED + seed_count):
            with use_budget(Budget(target_error=TARGET_ERROR)), suppress(NoExactPosterior):
                z_scores.append(compute_z_scores(laplace.estimate_posterior(model, seed), known))
        figures = [*np.sqrt(np.mean(np.square(z_scores), axis=0)), np.abs(z_scores).max()]
        cells = (f"{x:.2f}" for x in figures)
        print_row(group_count, group_sd, is_centered, *cells, seed_count - len(z_scores))


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 200)
