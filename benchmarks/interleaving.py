"""Interleave truepost with PyMC in one process, and check every result against SciPy.

    python benchmarks/interleaving.py

For each order, one process starts with empty disk caches and a second reuses them. A conflict
between the two libraries' machine code shows as a crash or as a wrong log likelihood.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pymc as pm
from scipy import stats

import truepost as tp

# Each takes a positive location and a positive shape, in PyMC and in SciPy.
LIKELIHOODS = {
    "NegativeBinomial": (
        lambda m, s: {"mu": m, "alpha": s},
        lambda m, s: stats.nbinom(s, s / (s + m)),
    ),
    "StudentT": (lambda m, s: {"nu": s, "mu": m, "sigma": 1.7}, lambda m, s: stats.t(s, m, 1.7)),
    "Gamma": (lambda m, s: {"alpha": s, "beta": m}, lambda m, s: stats.gamma(s, scale=1 / m)),
    "Beta": (lambda m, s: {"alpha": m, "beta": s}, lambda m, s: stats.beta(m, s)),
    "Poisson": (lambda m, s: {"mu": m * s}, lambda m, s: stats.poisson(m * s)),
    "Weibull": (lambda m, s: {"alpha": s, "beta": m}, lambda m, s: stats.weibull_min(s, scale=m)),
    "LogNormal": (
        lambda m, s: {"mu": m, "sigma": s},
        lambda m, s: stats.lognorm(s, scale=np.exp(m)),
    ),
    "BetaBinomial": (
        lambda m, s: {"n": 9, "alpha": m, "beta": s},
        lambda m, s: stats.betabinom(9, m, s),
    ),
}
ORDERS = (("truepost", "nutpie", "pymc"), ("pymc", "nutpie", "truepost"))
PREDICTOR = np.linspace(-1.0, 1.5, 40)


def build_model(likelihoods: Sequence[str]) -> pm.Model:
    rng = np.random.default_rng(0)
    with pm.Model() as model:
        location = pm.math.exp(pm.Normal("slope", 0.3, 0.6) * pm.Data("x", PREDICTOR))
        shape = pm.LogNormal("shape", 1.0, 0.4)
        if "NegativeBinomial" in likelihoods:
            # This is 0. Only Numba compiles it, whose code is the one that could conflict.
            pm.Potential("zero", pm.math.stack([shape + 1, shape]).argmax().astype("float64"))
        for name in likelihoods:
            get_parameters, get_reference = LIKELIHOODS[name]
            observed = get_reference(np.exp(0.5 * PREDICTOR), 3.0).rvs(random_state=rng)
            getattr(pm, name)(name, **get_parameters(location, shape), observed=observed)
    return model


def check_sampler(sampler: str, likelihoods: Sequence[str]) -> None:
    """Sample, then run PyMC's log likelihood and posterior predictive sampler on the draws."""
    model, options = build_model(likelihoods), {"draws": 50, "tune": 150, "chains": 1}
    if sampler == "truepost":
        tree = tp.sample(model, seed=1, **options)
    else:
        tree = pm.sample(model=model, nuts_sampler=sampler, random_seed=1, quiet=True, **options)
    pm.compute_log_likelihood(tree, model=model, progressbar=False)
    predicted = pm.sample_posterior_predictive(tree, model, random_seed=1, progressbar=False)

    slope, shape = (tree.posterior[name].to_numpy()[..., None] for name in ("slope", "shape"))
    assert slope.std() > 0, f"{sampler} did not move"
    for name in likelihoods:
        reference = LIKELIHOODS[name][1](np.exp(slope * PREDICTOR), shape)
        compute_logp = getattr(reference, "logpdf", None) or reference.logpmf
        expected = compute_logp(tree.observed_data[name].to_numpy())
        np.testing.assert_allclose(tree.log_likelihood[name], expected, rtol=1e-6)
        assert np.isfinite(compute_logp(predicted.posterior_predictive[name].to_numpy())).all()


def run_process(cache_directory: Path, samplers: Sequence[str], models: Sequence[str]) -> None:
    """Run each sampler on each model in one process. A model is likelihood names joined by +."""
    environment = os.environ | {
        "TRUEPOST_CACHE": str(cache_directory / "truepost"),
        "PYTENSOR_FLAGS": f"base_compiledir={cache_directory / 'pytensor'}",
    }
    command = [sys.executable, __file__, ",".join(samplers), *models]
    subprocess.run(command, env=environment, check=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        for model_name in sys.argv[2:]:
            for sampler_name in sys.argv[1].split(","):
                check_sampler(sampler_name, model_name.split("+"))
    else:
        for order in ORDERS:
            with tempfile.TemporaryDirectory() as directory:
                for cache_state in ("cold", "warm"):
                    run_process(Path(directory), order, list(LIKELIHOODS))
                    print(f"{', '.join(order)} with {cache_state} caches: ok", flush=True)
