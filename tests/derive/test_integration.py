"""Numerically integrated elements, against brute-force integration and published results."""

import math

import numpy as np
import pandas as pd
import posteriordb_models as posteriordb
import pymc as pm
import pytensor.tensor as pt
import pytest
from derive.brute import (
    GridPosterior,
    assert_draws_agree,
    assert_moments,
    build_nodes,
    build_states,
)
from pytensor.compile.ops import wrap_py
from scipy import special, stats

import truepost as tp
from truepost import derive
from truepost.api import find_reference

rng = np.random.default_rng(8)
Y = rng.normal(1.2, 1.5, 14)
DAYS = np.arange(40)
COUNTS = rng.poisson(np.where(DAYS < 24, 3.0, 1.2))


@pytest.mark.parametrize(
    "name", [name for name in posteriordb.REPRESENTATIVE_NAMES if "garch" not in name]
)
def test_posteriordb(published_data_directory, name):
    posterior = tp.exact(posteriordb.build_model(name, published_data_directory / "posteriordb"))
    errors = dict(
        posteriordb.compute_z_scores(name, posterior, published_data_directory / "posteriordb")
    )
    assert max(map(abs, errors.values())) < 4, errors


def test_garch_by_importance_sampling(published_data_directory):
    name, directory = "garch-garch11", published_data_directory / "posteriordb"
    posterior = derive.importance(posteriordb.build_model(name, directory), seed=1)
    assert posterior.method == "importance sampling"
    assert (
        max(abs(error) for _, error in posteriordb.compute_z_scores(name, posterior, directory)) < 4
    )


def test_rat_tumours(published_data_directory):
    table = pd.read_csv(published_data_directory / "bda3" / "rat_tumours.csv").to_numpy()
    y, n = table.min(axis=1), table.max(axis=1)
    with pm.Model() as model:
        a, b = pm.HalfFlat("a"), pm.HalfFlat("b")
        pm.Potential("hyperprior", -2.5 * pt.log(a + b))
        pm.Binomial("y", n, pm.Beta("theta", a, b, shape=len(y)), observed=y)
    posterior = tp.exact(model)

    def compute_log_density(odds, size):
        a, b = (size * x / (1 + odds) for x in (odds, 1))
        fits = special.betaln(a[:, None] + y, b[:, None] + n - y) - special.betaln(a, b)[:, None]
        return fits.sum(1) - 1.5 * np.log(size) - 2 * np.log1p(odds)

    grid = GridPosterior(
        compute_log_density,
        odds=build_nodes(0.06, 0.45, 50, True),
        size=build_nodes(1, 1e7, 150, True),
    )
    odds, size = (x[:, None] for x in grid.points.values())
    mean = (size * odds / (1 + odds) + y) / (size + n)
    assert_moments(
        posterior, "theta", *grid.compute_moments(mean, mean * (1 - mean) / (size + n + 1)), 1e-4
    )
    assert posterior.mean("a") == np.inf
    assert posterior.log_evidence is None


def test_bioassay():
    dose, deaths = np.array([-0.86, -0.3, -0.05, 0.73]), np.array([0, 1, 3, 5])
    with pm.Model() as model:
        pm.Binomial("y", 5, pm.math.invlogit(pm.Flat("a") + pm.Flat("b") * dose), observed=deaths)

    def compute_log_density(a, b):
        logit = a[:, None] + b[:, None] * dose
        return (deaths * logit - 5 * np.logaddexp(0, logit)).sum(1)

    grid = GridPosterior(compute_log_density, a=build_nodes(-12, 25), b=build_nodes(-10, 130))
    grid.assert_matches(tp.exact(model), 1e-5, evidence=False)


@pytest.mark.parametrize("formulation", ["switch", "index"])
def test_switch_point_is_summed_exactly(formulation):
    with pm.Model() as model:
        day, rate = pm.DiscreteUniform("day", 0, 39), pm.Gamma("rate", 2, 0.8, shape=2)
        if formulation == "switch":
            pm.Poisson("y", pm.math.switch(day >= DAYS, rate[0], rate[1]), observed=COUNTS)
        else:
            pm.Poisson("y", rate[(day < DAYS).astype(int)], observed=COUNTS)
    posterior, before = tp.exact(model), DAYS[:, None] >= DAYS
    shape = 2 + np.c_[before @ COUNTS, ~before @ COUNTS]
    rate = 0.8 + np.c_[before.sum(1), (~before).sum(1)]
    constant = 4 * np.log(0.8) - np.log(40) - special.gammaln(COUNTS + 1).sum()
    grid = GridPosterior(
        lambda day: constant + (special.gammaln(shape) - shape * np.log(rate)).sum(1),
        day=build_states(DAYS),
    )
    assert posterior.method == "closed form"
    grid.assert_matches(posterior)
    assert_moments(posterior, "rate", *grid.compute_moments(shape / rate, shape / rate**2))
    assert_draws_agree(posterior)


def test_latent_labels_are_enumerated_elementwise():
    with pm.Model() as model:
        fraction, shift = pm.Beta("fraction", 2, 3), pm.Normal("shift", 2, 0.8)
        pm.Normal("y", shift * pm.Bernoulli("z", fraction, shape=len(Y)), 1.1, observed=Y)

    def options(fraction, shift):
        return np.array(
            [
                (1 - fraction[:, None]) * stats.norm.pdf(Y, 0, 1.1),
                fraction[:, None] * stats.norm.pdf(Y, shift[:, None], 1.1),
            ]
        )

    def compute_log_density(fraction, shift):
        prior = stats.beta.logpdf(fraction, 2, 3) + stats.norm.logpdf(shift, 2, 0.8)
        return prior + np.log(options(fraction, shift).sum(0)).sum(1)

    posterior, grid = (
        tp.exact(model),
        GridPosterior(
            compute_log_density, fraction=build_nodes(0, 1, 60), shift=build_nodes(-4, 8)
        ),
    )
    grid.assert_matches(posterior, 1e-5)
    probability = options(**grid.points)[1] / options(**grid.points).sum(0)
    assert_moments(
        posterior, "z", *grid.compute_moments(probability, probability * (1 - probability)), 1e-5
    )


def test_truncated_priors_and_censored_data():
    y = Y.clip(0, 2.5)
    with pm.Model() as model:
        mu = pm.TruncatedNormal("mu", 0, 2, lower=1)
        sigma = pm.Truncated("sigma", pm.Gamma.dist(2, 0.7), upper=3)
        pm.Censored("y", pm.Normal.dist(mu, sigma), lower=0, upper=2.5, observed=y)

    def compute_log_density(mu, sigma):
        distribution, gamma = stats.norm(mu[:, None], sigma[:, None]), stats.gamma(2, 0, 1 / 0.7)
        each = np.where(
            y == 0,
            distribution.logcdf(0),
            np.where(y == 2.5, distribution.logsf(2.5), distribution.logpdf(y)),
        )
        prior = (
            stats.truncnorm.logpdf(mu, 0.5, np.inf, 0, 2) + gamma.logpdf(sigma) - gamma.logcdf(3)
        )
        return prior + each.sum(1)

    GridPosterior(
        compute_log_density, mu=build_nodes(1, 9, 100), sigma=build_nodes(0.2, 3, 100)
    ).assert_matches(tp.exact(model), 1e-5)


def test_bound_depends_on_another_variable():
    with pm.Model() as model:
        a = pm.Beta("a", 2, 3)
        pm.Normal("y", a + 2 * pm.Uniform("b", 0, 1 - a), 1.5, observed=Y)

    def compute_log_density(a, fraction):
        mean = a + 2 * fraction * (1 - a)
        return stats.beta.logpdf(a, 2, 3) + stats.norm.logpdf(Y, mean[:, None], 1.5).sum(1)

    posterior, grid = (
        tp.exact(model),
        GridPosterior(compute_log_density, a=build_nodes(0, 1, 60), fraction=build_nodes(0, 1, 60)),
    )
    assert_moments(
        posterior,
        "b",
        *grid.compute_moments(grid.points["fraction"] * (1 - grid.points["a"])),
        1e-5,
    )
    assert posterior.log_evidence == pytest.approx(grid.log_evidence, abs=1e-5)


def test_non_conjugate_simplex():
    with pm.Model() as model:
        theta = pm.Dirichlet("theta", [2.0, 3.0, 4.0])
        pm.Binomial("y", 20, theta[0] + theta[1] / 2, observed=7)

    def compute_log_density(first, fraction):
        prior = stats.beta.logpdf(first, 2, 7) + stats.beta.logpdf(fraction, 3, 4)
        return prior + stats.binom.logpmf(7, 20, first + fraction * (1 - first) / 2)

    posterior = tp.exact(model)
    grid = GridPosterior(
        compute_log_density, first=build_nodes(0, 1, 60), fraction=build_nodes(0, 1, 60)
    )
    first, fraction = grid.points.values()
    parts = np.c_[first, fraction * (1 - first), (1 - fraction) * (1 - first)]
    assert_moments(posterior, "theta", *grid.compute_moments(parts), 1e-5)
    assert posterior.log_evidence == pytest.approx(grid.log_evidence, abs=1e-5)


def test_batched_quadrature_covers_all_modes():
    x = np.array([0.7, -0.1, 0.3, 0.05, 0.95, 0.5])
    with pm.Model() as model:
        pm.Normal("x", pm.Uniform("u", -1, 1, shape=6) ** 2, 0.1, observed=x)
    posterior = tp.exact(model)
    each = [
        GridPosterior(
            lambda u, x=x: stats.norm.logpdf(x, u**2, 0.1) - np.log(2), u=build_nodes(-1, 1)
        )
        for x in x
    ]
    assert_moments(posterior, "u", *np.array([b.compute_moments(b.points["u"]) for b in each]).T)
    np.testing.assert_allclose(posterior.cdf("u", 0), 0.5, atol=1e-6)
    assert posterior.log_evidence == pytest.approx(sum(b.log_evidence for b in each))


def test_wide_logistic_regression_needs_importance_sampling():
    design = rng.normal(size=(150, 15))
    y = rng.random(150) < special.expit(design @ rng.normal(0, 0.4, 15))
    with pm.Model() as model:
        b = pm.Normal("b", 0, 1.5, shape=15)
        pm.Deterministic("odds", pt.exp(b[0]))
        pm.Bernoulli("y", logit_p=design @ b, observed=y)
    with pytest.raises(tp.NoExactPosterior, match=r"b enters through `softplus.*density of y"):
        tp.exact(model)
    posterior = derive.importance(model, seed=1)
    # Under the true posterior the score has mean 0, and its product with b has mean -1.
    b = posterior.sample(8000, seed=2)["b"]
    score = (y - special.expit(b @ design.T)) @ design - b / 2.25
    np.testing.assert_allclose(score.mean(0) / score.std(0), 0, atol=0.07)
    np.testing.assert_allclose((score * (b - b.mean(0))).mean(0), -1, atol=0.12)
    assert posterior.marginal("odds").effective_size < posterior.effective_size < np.inf
    assert derive.importance(model, seed=1).log_evidence == posterior.log_evidence


def test_latent_count_bounds_another_count():
    with pm.Model() as model:
        pm.Binomial("y", pm.Binomial("k", pm.DiscreteUniform("n", 2, 25), 0.7), 0.4, observed=3)

    def compute_log_density(n, k):
        return stats.binom.logpmf(k, n, 0.7) + stats.binom.logpmf(3, k, 0.4) - np.log(24)

    GridPosterior(
        compute_log_density, n=build_states(range(2, 26)), k=build_states(range(3, 26))
    ).assert_matches(tp.exact(model))


def test_positive_variable_on_log_scale():
    with pm.Model() as model:
        pm.Poisson("y", pt.exp(pm.Exponential("u", 1.5)), observed=COUNTS[:3])

    def compute_log_density(u):
        fit = stats.poisson.logpmf(COUNTS[:3], np.exp(u)[:, None]).sum(1)
        return fit + stats.expon.logpdf(u, 0, 1 / 1.5)

    GridPosterior(compute_log_density, u=build_nodes(0, 5)).assert_matches(tp.exact(model))


def test_indicator_gives_coefficient_a_point_mass_at_zero():
    with pm.Model() as model:
        effect = pm.Deterministic("effect", pm.Bernoulli("on", 0.3) * pm.Normal("b", 0, 2))
        pm.Normal("y", effect, 3, observed=Y)
    posterior = tp.exact(model)
    distribution = posterior.marginal("effect")
    assert distribution.has_atoms and not posterior.marginal("b").has_atoms
    on, off = stats.norm.pdf(Y.mean(), 0, np.sqrt(9 / len(Y) + np.array([4, 0]))) * [0.3, 0.7]
    atom = distribution.cdf(0) - distribution.cdf_below(0)
    assert atom == pytest.approx(off / (on + off), abs=2.3 / np.sqrt(distribution.effective_size))


@pytest.mark.parametrize("shape", [(), (4,)])
def test_mode_search_finds_narrow_prior_component(shape):
    centres, sds, y = np.array([1.37, 0]), np.array([1e-4, 3]), Y[: max(shape, default=1)]
    with pm.Model() as model:
        b = pm.NormalMixture("b", [0.3, 0.7], centres, sds, shape=shape)
        pm.Normal("y", b, 0.8, observed=y)
    odds = stats.norm.pdf(y[:, None], centres, np.hypot(sds, 0.8)) * [0.3, 0.7]
    shrink = sds**2 / (sds**2 + 0.64)
    means, weights = centres + shrink * (y[:, None] - centres), odds / odds.sum(1, keepdims=True)
    mean = (weights * means).sum(1)
    sd = np.sqrt((weights * (0.64 * shrink + (means - mean[:, None]) ** 2)).sum(1))
    assert_moments(tp.exact(model), "b", mean.reshape(shape), sd.reshape(shape))


@pytest.mark.parametrize("frequency", [2.1, 9.4, 18.7])
def test_frequency_posterior_resolves_aliases(frequency):
    rng = np.random.default_rng(6)
    nights = rng.choice(400, 60) + rng.normal(0, 0.04, 60)
    y = rng.normal(np.sin(frequency * nights), 0.3)
    with pm.Model() as model:
        pm.Normal("y", pt.sin(pm.Uniform("w", 0.1, 20) * nights), 0.3, observed=y)

    def compute_log_density(w):
        return stats.norm.logpdf(y, np.sin(w[:, None] * nights), 0.3).sum(1) - np.log(19.9)

    peaks = [
        build_nodes(w - 3e-3, w + 3e-3) for w in frequency % (2 * np.pi) + 2 * np.pi * np.arange(3)
    ]
    GridPosterior(compute_log_density, w=np.hstack(peaks)).assert_matches(tp.exact(model), 1e-4)


@pytest.mark.parametrize("columns", [0, 9, 20])
def test_flat_overdispersion_prior_is_improper_at_any_plateau_depth(columns):
    rng = np.random.default_rng(3)
    design, y = rng.normal(0, 0.3, (200, columns)), rng.negative_binomial(1.5, 0.35, 200)
    with pm.Model() as model:
        slopes = design @ pm.Normal("b", 0, 0.5, shape=columns) if columns else 0
        mu = pm.Gamma("base", 2, 0.7) * pt.exp(slopes)
        pm.NegativeBinomial("y", mu=mu, alpha=pm.HalfFlat("alpha"), observed=y)
    with pytest.raises(tp.ImproperPosterior, match="as alpha rises"):
        find_reference(model, seed=1)


def test_user_op_may_raise_in_the_tails():
    @wrap_py(itypes=[pt.dscalar], otypes=[pt.dscalar])
    def growth(rate):
        return np.array(math.exp(rate))

    with pm.Model() as model:
        pm.Poisson("y", growth(pm.Normal("u", 0.5, 2)), observed=COUNTS[:3])

    def compute_log_density(u):
        fit = stats.poisson.logpmf(COUNTS[:3], np.exp(u)[:, None]).sum(1)
        return fit + stats.norm.logpdf(u, 0.5, 2)

    GridPosterior(compute_log_density, u=build_nodes(-5, 5)).assert_matches(tp.exact(model))


@pytest.mark.parametrize("columns", [6, 10])
def test_separated_coefficient_keeps_cauchy_tail(columns):
    rng = np.random.default_rng(1)
    design, y = rng.normal(size=(80, columns)), rng.random(80) < 0.5
    design[:, -1], y[:3] = np.arange(80) < 3, True
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=design @ pm.Cauchy("b", 0, 2.5, shape=columns), observed=y)
    posterior = derive.importance(model, seed=1)
    assert posterior.mean("b")[-1] == np.inf
    assert np.isfinite(posterior.sd("b")[:-1]).all()
