"""Error rates of the score test's Stein statistics, on chains with known distributions.

Run `python benchmarks/score_rates.py [SEED]`. It takes about a CPU minute.
"""

import sys

import numpy as np
import scipy
from score_synthetic import GaussianPosterior, run_statistics
from score_verdicts import assess_result, list_rejections

DRAW_COUNT = 4000
# An AR(1) chain with this autocorrelation has an ESS of DRAW_COUNT / 4.
AUTOCORRELATION = 0.6
BIASES = {"mean + 0.2 sd": (0.2, 1), "sd × 1.15": (0, 1.15), "sd × 0.85": (0, 0.85)}


def draw_normal_chain(size, rng):
    """A stationary chain (DRAW_COUNT, size) of standard normal vectors."""
    noise = rng.normal(size=(DRAW_COUNT, size))
    noise[1:] *= np.sqrt(1 - AUTOCORRELATION**2)
    return scipy.signal.lfilter([1], [1, -AUTOCORRELATION], noise, axis=0)


def compute_log_gamma_density(x):
    """The logarithm of Gamma(2) variables, whose score is skewed."""
    return (2 * x - np.exp(x)).sum(axis=1), 2 - np.exp(x)


def measure_correct_draws(label, log_density, transform, size, run_count, rng):
    verdicts, rejection_counts = [], 0
    for _ in range(run_count):
        result = run_statistics(log_density, transform(draw_normal_chain(size, rng)))
        verdicts.append(assess_result(result).verdict)
        rejection_counts += bool(list_rejections(result, alpha=0.1))
    print(
        f"{label}, {size} coordinates, {run_count} runs: {verdicts.count('pass')} pass, "
        f"{verdicts.count('fail')} fail; {rejection_counts} fail at alpha = 0.1"
    )


def measure_power(size, run_count, rng):
    """Bias every third coordinate in each way, and count the rejections that blame it."""
    posterior = GaussianPosterior(size, rng)
    shifts, ratios = np.resize(list(BIASES.values()), (size, 2)).T
    is_blamed = np.zeros((run_count, size), dtype=bool)
    for run in range(run_count):
        deviations = posterior.transform(draw_normal_chain(size, rng)) - posterior.mean
        result = run_statistics(
            posterior, posterior.mean + posterior.sd * shifts + ratios * deviations
        )
        marginal = [one for one in list_rejections(result) if one.family in ("mean", "sd", "tail")]
        is_blamed[run, [one.element for one in marginal]] = True
    for index, label in enumerate(BIASES):
        cases = is_blamed[:, index :: len(BIASES)]
        print(f"{label}, {size} coordinates: blamed in {cases.sum()} of {cases.size}")


def main(seed):
    rng = np.random.default_rng(seed)
    for size, run_count in ((9, 30), (99, 8)):
        measure_power(size, run_count, rng)
    for size, run_count in ((10, 300), (100, 40)):
        posterior = GaussianPosterior(size, rng)
        measure_correct_draws("Gaussian", posterior, posterior.transform, size, run_count, rng)
    grid = np.linspace(-7, 7, 2001)
    quantiles = np.log(scipy.stats.gamma(2).isf(scipy.special.ndtr(-grid)))
    measure_correct_draws(
        "Log-gamma",
        compute_log_gamma_density,
        lambda z: np.interp(z, grid, quantiles),
        10,
        300,
        rng,
    )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 0)
