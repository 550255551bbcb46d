"""Whether importance sampling states its errors honestly, against quadrature over many seeds.

Usage: python benchmarks/reference_calibration.py [first seed] [seed count]

Each error is divided by the stated one, so a calibrated estimate has a root mean square of 1.
"""

import sys
from collections.abc import Callable, Iterable

import numpy as np
import pymc as pm
from scipy import special

import truepost as tp
from truepost import derive
from truepost.core.budget import Budget, use_budget

TARGET_ERROR = 0.01
PROBABILITIES = np.array([0.05, 0.5, 0.95])


def build_logistic() -> pm.Model:
    """Costly and smooth, so a polynomial replaces the density."""
    rng = np.random.default_rng(0)
    design = rng.normal(0.5, [1, 3, 0.3], (700, 3))
    y = rng.random(700) < special.expit(design @ [1.5, -0.6, 2])
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=design @ pm.Normal("b", 0, 2.5, shape=3), observed=y)
    return model


def build_varying_slopes() -> pm.Model:
    """Three scales, with a Gaussian block whose marginals are mixtures."""
    rng = np.random.default_rng(1)
    group, x = np.repeat(np.arange(7), 6), rng.normal(size=42)
    y = rng.normal(rng.normal(3, 1.5, 7)[group] + rng.normal(0, 0.4, 7)[group] * x, 0.7)
    with pm.Model() as model:
        a = pm.Normal("a", pm.Normal("mu", 0, 5), pm.HalfNormal("sigma_a", 2), shape=7)
        b = pm.Deterministic("b", pm.HalfNormal("sigma_b", 0.8) * pm.Normal("z", shape=7))
        pm.Normal("y", a[group] + b[group] * x, pm.HalfNormal("sigma", 1.5), observed=y)
    return model


def build_robust() -> pm.Model:
    """Few data, so the scale and the degrees of freedom lie on a curved ridge."""
    y = 4 + 0.6 * np.random.default_rng(2).standard_t(3, 25)
    with pm.Model() as model:
        nu, sigma = pm.Gamma("nu", 2, 0.1), pm.HalfNormal("sigma", 2)
        pm.StudentT("y", nu=nu, mu=pm.Normal("mu", 0, 10), sigma=sigma, observed=y)
    return model


def build_bimodal() -> pm.Model:
    """The sign of `root` is not identified, and its prior favors one."""
    rng = np.random.default_rng(3)
    x = rng.uniform(-1, 2, 30)
    with pm.Model() as model:
        root, slope = pm.Normal("root", 0.4, 1.5), pm.Normal("slope", 0, 2)
        pm.Poisson("y", pm.math.exp(root**2 + slope * x), observed=rng.poisson(np.exp(1.4 + x / 3)))
    return model


def build_separated() -> pm.Model:
    """One coefficient is bounded on one side only, and keeps the tail of its prior."""
    rng = np.random.default_rng(4)
    design, y = np.c_[rng.normal(size=40), np.arange(40) < 3], rng.random(40) < 0.5
    y[:3] = True
    with pm.Model() as model:
        b = pm.StudentT("b", nu=5, sigma=2.5, shape=2)
        pm.Bernoulli("y", logit_p=design @ b, observed=y)
    return model


MODELS: dict[str, Callable[[], pm.Model]] = {
    "logistic": build_logistic,
    "varying slopes": build_varying_slopes,
    "robust": build_robust,
    "bimodal": build_bimodal,
    "separated": build_separated,
}


def compute_z_scores(model: pm.Model, seeds: Iterable[int]) -> dict[str, np.ndarray]:
    """The standardized errors of means, CDFs and the log evidence, each shaped (seed, quantity)."""
    exact = tp.exact(model)
    quantiles = {name: exact.quantile(name, PROBABILITIES) for name in exact.names}
    probabilities = PROBABILITIES[:, None]
    scores: dict[str, list[np.ndarray]] = {"mean": [], "cdf": [], "log evidence": []}
    for seed in seeds:
        with use_budget(Budget(target_error=TARGET_ERROR)):
            estimate = derive.importance(model, seed)
        means, cdfs = [], []
        for name in exact.names:
            # A verdict uses the larger of the two errors.
            error = max(estimate.error, estimate.marginal(name).effective_size ** -0.5)
            means.append((estimate.mean(name) - exact.mean(name)) / (exact.sd(name) * error))
            cdf = estimate.cdf(name, quantiles[name]).reshape(len(probabilities), -1)
            cdfs.append((cdf - probabilities) / (np.sqrt(probabilities - probabilities**2) * error))
        scores["mean"].append(np.concatenate(means, axis=None))
        scores["cdf"].append(np.concatenate(cdfs, axis=None))
        difference = estimate.log_evidence - exact.log_evidence
        scores["log evidence"].append(np.array([difference / estimate.log_evidence_error]))
    return {name: np.array(values) for name, values in scores.items()}


def main(first_seed: int = 1000, seed_count: int = 40) -> None:
    print("| Model | Means: rms, max | CDFs: rms, max | Log evidence: rms, max |")
    for name, build_model in MODELS.items():
        scores = compute_z_scores(build_model(), range(first_seed, first_seed + seed_count))
        cells = [f"{np.mean(z**2) ** 0.5:.2f}, {np.abs(z).max():.1f}" for z in scores.values()]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
