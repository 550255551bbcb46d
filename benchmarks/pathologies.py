"""Models that NUTS or Metropolis samples badly as written, each with its cause.

python -m benchmarks.pathologies [--seeds 11 12] [--models NAME ...]

`CASES[name]` holds the builder, the expected `Finding.code`, and the acceptable variables.
"""

import argparse
from itertools import product

import bambi
import numpy as np
import pandas as pd
import pymc as pm

import truepost as tp
from benchmarks import hard_geometry
from benchmarks.applied.datasets import create_rng

CASES = {}


def register_case(code, *variables):
    def register(builder):
        CASES[builder.__name__.removeprefix("build_")] = builder, code, variables
        return builder

    return register


register_case("funnel", "tau")(hard_geometry.build_eight_schools)
register_case("funnel", "v")(hard_geometry.build_funnel)
register_case("funnel", "chol")(hard_geometry.build_radon_lkj)
register_case("funnel", "sigma_b")(hard_geometry.build_radon_slopes)
register_case("funnel", "tau")(hard_geometry.build_seeds)
register_case("funnel", "sigma_a", "sigma_theta")(hard_geometry.build_irt_2pl)
register_case("funnel", "step_sd")(hard_geometry.build_random_walk)


@register_case("funnel", "variance")
def build_variance_funnel():
    y = create_rng("variance_funnel").normal(40, 6, 12)
    with pm.Model() as model:
        sd = pm.math.sqrt(pm.Exponential("variance", 0.05))
        pm.Normal("y", pm.Normal("effect", pm.Normal("mu", 30, 20), sd, shape=12), 7, observed=y)
    return model


@register_case("funnel", "concentration")
def build_beta_binomial():
    counts = create_rng("beta_binomial").binomial(20, 0.3, 15)
    with pm.Model() as model:
        mean, concentration = pm.Beta("mean", 2, 2), pm.Pareto("concentration", 0.5, 2)
        p = pm.Beta("p", mean * concentration, (1 - mean) * concentration, shape=15)
        pm.Binomial("y", 20, p, observed=counts)
    return model


@register_case("funnel", "tau")
def build_informative_groups():
    means = create_rng("informative_groups").normal(4, 3, 14)
    with pm.Model() as model:
        effect = pm.Normal("mu", 0, 10) + pm.HalfNormal("tau", 5) * pm.Normal("z", shape=14)
        pm.Normal("y", effect, 0.03, observed=means)
    return model


def simulate_groups(name, group_sd, row_count):
    rng, group = create_rng(name), np.repeat(np.arange(10), row_count)
    x = rng.normal(2, 1, group.size)
    y = rng.normal(3 + 0.7 * x + rng.normal(0, group_sd, 10)[group], 1.3)
    return pd.DataFrame({"y": y, "x": x, "site": group.astype(str)})


@register_case("funnel", "1|site_sigma")
def build_bambi_centered():
    frame = simulate_groups("bambi_centered", 0.1, 5)
    return bambi.Model("y ~ x + (1 | site)", frame, noncentered=False)


@register_case("funnel", "1|site_sigma")
def build_bambi_non_centered():
    return bambi.Model("y ~ x + (1 | site)", simulate_groups("bambi_non_centered", 8, 60))


@register_case("discrete-mixing", "switchpoint")
def build_change_point():
    year = np.arange(1900, 2020)
    counts = create_rng("weak_change_point").poisson(np.where(year < 1950, 2.2, 1.4))
    with pm.Model() as model:
        switchpoint = pm.DiscreteUniform("switchpoint", year[0], year[-1])
        early, late = pm.Exponential("early", 0.5), pm.Exponential("late", 0.5)
        pm.Poisson("y", pm.math.switch(year < switchpoint, early, late), observed=counts)
    return model


@register_case("missed-mode", "u")
def build_bimodal():
    with pm.Model() as model:
        u = pm.Normal("u", 1, 4, initval=3)
        pm.Normal("y", u**2 + pm.Normal("offset", 0, 0.3), 0.5, observed=9)
    return model


@register_case("label-switching", "mu")
def build_mixture():
    rng = create_rng("mixture")
    y = rng.normal(rng.choice([-4, 1, 7], 150, p=[0.2, 0.5, 0.3]), 0.8)
    with pm.Model() as model:
        mu, sigma = pm.Normal("mu", 0, 6, shape=3), pm.LogNormal("sigma", 0, 0.3, shape=3)
        pm.NormalMixture("y", pm.Dirichlet("w", np.full(3, 4.0)), mu, sigma, observed=y)
    return model


@register_case("ridge", "intercept", "effect")
def build_redundant_intercept():
    rng, group = create_rng("redundant_intercept"), np.repeat(np.arange(40), 30)
    counts = rng.poisson(np.exp(4 + rng.normal(0, 0.8, 40))[group])
    with pm.Model() as model:
        log_rate = pm.Normal("intercept", 0, 5) + pm.Normal("effect", 0, 1.5, shape=40)[group]
        pm.Poisson("y", pm.math.exp(log_rate), observed=counts)
    return model


@register_case("ridge", "gain", "rate")
def build_product():
    x = np.linspace(1, 5, 40)
    with pm.Model() as model:
        slope = pm.HalfNormal("gain", 3) * pm.Normal("rate", 4, 2)
        y = create_rng("product").normal(6 * x, 0.5)
        pm.Normal("y", slope * x, pm.HalfNormal("sigma", 2), observed=y)
    return model


@register_case("hard-boundary", "upper")
def build_uniform_bound():
    with pm.Model() as model:
        pm.Uniform("y", 0, pm.HalfNormal("upper", 10, initval=8), observed=[1.2, 4.4, 3.1, 0.6])
        pm.Normal("other", 2, 3)
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[11])
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    arguments = parser.parse_args()
    print("| Model | Seed | Method | Verdict | Findings | Expected cause named |\n" + "|---" * 6)
    for name, seed in product(arguments.models, arguments.seeds):
        builder, code, variables = CASES[name]
        model = builder()
        report = tp.compare(tp.sample(model, seed=seed, progress=False), model)
        findings = ", ".join(f"{x.code} ({x.variable})" for x in report.findings)
        is_named = any(x.code == code and x.variable in variables for x in report.findings)
        cells = name, seed, report.method, report.verdict, findings, is_named
        print("", *cells, "", sep=" | ", flush=True)


if __name__ == "__main__":
    main()
