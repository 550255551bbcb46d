"""ESS per second of the four hardest textbook models, against their naive parameterizations.

Both sides have the same data, prior, sampler and sampler settings (the textbook model's), and the
times exclude compilation. ESS is the minimum bulk ESS of the quantities that `check` tests. The
naive mixture is `pm.NormalMixture`, with its components sorted after sampling, which mixes far
better than sampling 10,000 labels.

    python benchmarks/hard_models.py [--draws N] [NAME ...]
"""

import argparse

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from arviz_stats.base import array_stats
from measurement import print_header, print_row, time_call

import truepost as tp
from truepost.models.noisy_ellipse import LOG_NOISE_PRIOR_SD
from truepost.sampling import Sampler


def declare_ellipse(prior, x):
    mu = pm.Normal("mu", prior.prior_mean, np.sqrt(prior.prior_var))
    s = pm.HalfNormal("s", prior.radius_prior_sd)
    excess = pm.LogNormal("excess", np.log(prior.prior_noise_sd), LOG_NOISE_PRIOR_SD)
    sigma = pm.Deterministic("sigma", excess + np.array(prior.noise_floor_sd))
    w = pm.Uniform("w", 0, 2 * np.pi, shape=(len(x), 1))
    pm.Normal("x", mu + s * pt.concatenate([pt.cos(w), pt.sin(w)], axis=1), sigma, observed=x)


def declare_pca(prior, x):
    loadings = pm.Normal("A", 0, np.sqrt(prior.loading_prior_var), shape=2)
    r = pm.InverseGamma("r", prior.prior_df / 2, prior.prior_df * prior.prior_noise_var / 2)
    loading_product = pm.Deterministic("AAt", pt.outer(loadings, loadings))
    mu = pm.MvNormal("mu", prior.prior_mean, (loading_product + r * np.eye(2)) / prior.prior_count)
    h = pm.Normal("h", shape=(len(x), 1))
    pm.Normal("x", mu + h * loadings, pt.sqrt(r), observed=x)


def declare_u_squared_inverse(prior, x):
    u = pm.Uniform("u", -1, 1, shape=len(x))
    pm.Normal("x", u**2, np.sqrt(prior.noise_var), observed=x[:, 0])


def declare_mixture(prior, x):
    weights = pm.Dirichlet("w", np.full(2, prior.alpha))
    scale = prior.prior_df * prior.prior_noise_var / 2
    sigma = pt.sqrt(pm.InverseGamma("variance", prior.prior_df / 2, scale, shape=2))
    mu = pm.Normal("m", prior.prior_mean, sigma / np.sqrt(prior.prior_count), shape=2)
    pm.NormalMixture("x", weights, mu, sigma, observed=x[:, 0])
    for name, value in {"weights": weights, "mu": mu, "sigma": sigma}.items():
        pm.Deterministic(name, value[pt.argsort(mu)])


NAIVE_MODELS = {
    "noisy-ellipse": (declare_ellipse, ["mu", "s", "sigma"]),
    "pca": (declare_pca, ["r", "AAt"]),
    "u-squared-inverse": (declare_u_squared_inverse, ["u"]),
    "mixture": (declare_mixture, ["weights", "mu", "sigma"]),
}


def measure_sampling(model, variable_names, sampler_options):
    """Return the minimum bulk ESS, the maximum R-hat and the seconds of one run."""
    sampler = Sampler(model)
    sampler.run(draws=5, tune=5, chains=1, seed=0)  # Compiles the model.
    seconds, chains = time_call(sampler.run, seed=1, **sampler_options)
    draws = [np.moveaxis(chains.values[name], (0, 1), (-2, -1)) for name in variable_names]
    ess = np.min([np.min(array_stats.ess(values)) for values in draws])
    r_hat = np.max([np.max(array_stats.rhat(values)) for values in draws])
    return ess, r_hat, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(NAIVE_MODELS), metavar="NAME")
    parser.add_argument("--draws", type=int, help="per chain, on both sides (default: the model's)")
    options = parser.parse_args()
    overrides = {} if options.draws is None else {"draws": options.draws}
    print_header(
        "Model", "ESS", "R-hat", "Seconds", "Naive ESS", "Naive R-hat", "Naive seconds", "Ratio"
    )
    for name in options.names:
        declare_naive, variable_names = NAIVE_MODELS[name]
        textbook = tp.models.named(name)().scaled_to()
        with pm.Model() as naive_model:
            declare_naive(textbook, textbook.example().to_numpy())
        sampler_options = textbook.sampler_options | overrides
        cells, ess_per_second = [], []
        for model in (textbook.build(), naive_model):
            ess, r_hat, seconds = measure_sampling(model, variable_names, sampler_options)
            cells += [f"{ess:,.0f}", f"{r_hat:.3f}", f"{seconds:.2f}"]
            ess_per_second.append(ess / seconds)
        print_row(f"`{name}`", *cells, f"{ess_per_second[0] / ess_per_second[1]:,.1f}")


if __name__ == "__main__":
    main()
