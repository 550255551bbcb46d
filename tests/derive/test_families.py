"""Each conjugate pair, in several formulations, against integration of SciPy's densities."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from derive.brute import GridPosterior, assert_draws_agree, assert_moments, build_nodes
from scipy import special, stats

import truepost as tp

rng = np.random.default_rng(3)
FLIPS = np.array([1, 0, 0, 1, 0, 0, 0, 1, 0])
COUNTS = np.array([3, 0, 5, 2, 7, 1, 4, 2, 6])
SIZES = rng.gamma(3, 0.6, 9) + 0.3
REALS = rng.normal(0.4, 1.7, 9)
EXPOSURE = np.array([1.0, 0.0, 2.5, 0.7, 3.0, 1.2, 2.0, 0.4, 1.9])

PROBABILITY_PRIORS = {
    "beta": (lambda: pm.Beta("x", 2.5, 4), stats.beta(2.5, 4).logpdf),
    "uniform": (lambda: pm.Uniform("x", 0, 1), np.zeros_like),
    "untransformed": (lambda: pm.Beta("x", 3, 1, default_transform=None), stats.beta(3, 1).logpdf),
}
POSITIVE_PRIORS = {
    "gamma": (lambda: pm.Gamma("x", 3, 0.7), stats.gamma(3, scale=1 / 0.7).logpdf),
    "gamma by moments": (lambda: pm.Gamma("x", mu=2, sigma=0.5), stats.gamma(16, 0, 1 / 8).logpdf),
    "exponential": (lambda: pm.Exponential("x", 0.3), stats.expon(scale=1 / 0.3).logpdf),
    "chi-squared": (lambda: pm.ChiSquared("x", 5), stats.chi2(5).logpdf),
    "half-flat": (lambda: pm.HalfFlat("x"), np.zeros_like),
}
INVERSE = (lambda: pm.InverseGamma("x", 3, 2.2), stats.invgamma(3, scale=2.2).logpdf)
# The class, its parameters given x, the data, and the same distribution in SciPy.
PROBABILITY_LIKELIHOODS = {
    "bernoulli": (pm.Bernoulli, lambda p: {"p": p}, FLIPS, stats.bernoulli.logpmf),
    "binomial": (
        pm.Binomial,
        lambda p: {"n": 9, "p": p},
        COUNTS,
        lambda y, p: stats.binom.logpmf(y, 9, p),
    ),
    "geometric": (pm.Geometric, lambda p: {"p": p}, COUNTS + 1, stats.geom.logpmf),
    "negative binomial": (
        pm.NegativeBinomial,
        lambda p: {"n": 3, "p": p},
        COUNTS,
        lambda y, p: stats.nbinom.logpmf(y, 3, p),
    ),
    "categorical": (
        pm.Categorical,
        lambda p: {"p": pt.stack([1 - p, p])},
        FLIPS,
        stats.bernoulli.logpmf,
    ),
}
RATE_LIKELIHOODS = {
    "poisson": (
        pm.Poisson,
        lambda r: {"mu": r * EXPOSURE},
        COUNTS,
        lambda y, r: stats.poisson.logpmf(y, r * EXPOSURE),
    ),
    "exponential": (
        pm.Exponential,
        lambda r: {"lam": r},
        SIZES,
        lambda y, r: stats.expon.logpdf(y, 0, 1 / r),
    ),
    "exponential scale": (
        pm.Exponential,
        lambda r: {"scale": 2 / r},
        SIZES,
        lambda y, r: stats.expon.logpdf(y, 0, 2 / r),
    ),
    "gamma": (
        pm.Gamma,
        lambda r: {"alpha": 2.5, "beta": r},
        SIZES,
        lambda y, r: stats.gamma.logpdf(y, 2.5, 0, 1 / r),
    ),
    "inverse-gamma": (
        pm.InverseGamma,
        lambda r: {"alpha": 2.5, "beta": r},
        SIZES,
        lambda y, r: stats.invgamma.logpdf(y, 2.5, 0, r),
    ),
    "normal tau": (
        pm.Normal,
        lambda r: {"mu": 0.3, "tau": 3 * r},
        REALS,
        lambda y, r: stats.norm.logpdf(y, 0.3, (3 * r) ** -0.5),
    ),
    "normal sigma": (
        pm.Normal,
        lambda r: {"mu": 0.3, "sigma": SIZES / pt.sqrt(r)},
        REALS,
        lambda y, r: stats.norm.logpdf(y, 0.3, SIZES / r**0.5),
    ),
    "mvnormal": (
        pm.MvNormal,
        lambda r: {"mu": np.ones(9), "tau": r * np.diag(SIZES)},
        REALS,
        lambda y, r: stats.norm.logpdf(y, 1, (r * SIZES) ** -0.5),
    ),
    "half-normal": (
        pm.HalfNormal,
        lambda r: {"tau": r},
        SIZES,
        lambda y, r: stats.halfnorm.logpdf(y, 0, r**-0.5),
    ),
    "log-normal": (
        pm.LogNormal,
        lambda r: {"mu": 0.2, "tau": r},
        SIZES,
        lambda y, r: stats.lognorm.logpdf(y, r**-0.5, 0, np.exp(0.2)),
    ),
    "laplace": (
        pm.Laplace,
        lambda r: {"mu": 0.3, "b": 1 / r},
        REALS,
        lambda y, r: stats.laplace.logpdf(y, 0.3, 1 / r),
    ),
    "pareto": (
        pm.Pareto,
        lambda r: {"alpha": r, "m": 0.25},
        SIZES,
        lambda y, r: stats.pareto.logpdf(y, r, 0, 0.25),
    ),
    "weibull": (
        pm.Weibull,
        lambda r: {"alpha": 1.7, "beta": r ** (-1 / 1.7)},
        SIZES,
        lambda y, r: stats.weibull_min.logpdf(y, 1.7, 0, r ** (-1 / 1.7)),
    ),
}
POSITIVE = build_nodes(1e-5, 1e5, 1200, log=True)


def assert_conjugate_pair(prior, likelihood, link, axis):
    (declare, log_prior), (family, parameters, y, log_likelihood) = prior, likelihood
    with pm.Model() as model:
        family("y", **parameters(link(declare())), observed=y)
    posterior = tp.exact(model)
    grid = GridPosterior(
        lambda x: log_prior(x) + log_likelihood(y, link(x[:, None])).sum(1), x=axis
    )
    assert posterior.method == "closed form"
    is_flat = prior is POSITIVE_PRIORS["half-flat"]
    assert (posterior.log_evidence is None) == is_flat
    grid.assert_matches(posterior, evidence=not is_flat)


@pytest.mark.parametrize("likelihood", PROBABILITY_LIKELIHOODS)
@pytest.mark.parametrize("link", [lambda p: p, lambda p: 1 - p], ids=["p", "1-p"])
def test_beta_pairs(likelihood, link):
    assert_conjugate_pair(
        PROBABILITY_PRIORS["beta"], PROBABILITY_LIKELIHOODS[likelihood], link, build_nodes(0, 1)
    )


@pytest.mark.parametrize("prior", PROBABILITY_PRIORS)
def test_priors_on_a_probability(prior):
    assert_conjugate_pair(
        PROBABILITY_PRIORS[prior],
        PROBABILITY_LIKELIHOODS["binomial"],
        lambda p: p,
        build_nodes(0, 1),
    )


@pytest.mark.parametrize("likelihood", RATE_LIKELIHOODS)
def test_gamma_rates_and_inverse_gamma_scales(likelihood):
    assert_conjugate_pair(
        POSITIVE_PRIORS["gamma"], RATE_LIKELIHOODS[likelihood], lambda x: x, POSITIVE
    )
    assert_conjugate_pair(INVERSE, RATE_LIKELIHOODS[likelihood], lambda x: 1 / x, POSITIVE)


@pytest.mark.parametrize("prior", POSITIVE_PRIORS)
def test_priors_on_a_rate(prior):
    assert_conjugate_pair(
        POSITIVE_PRIORS[prior], RATE_LIKELIHOODS["poisson"], lambda x: x, POSITIVE
    )


def test_gamma_prior_on_a_scale_is_not_conjugate():
    with pm.Model() as model:
        pm.Exponential("y", scale=pm.Gamma("x", 3, 0.7), observed=SIZES)
    posterior = tp.exact(model)
    prior = POSITIVE_PRIORS["gamma"][1]
    assert posterior.method == "quadrature"
    GridPosterior(
        lambda x: prior(x) + stats.expon.logpdf(SIZES, 0, x[:, None]).sum(1), x=POSITIVE
    ).assert_matches(posterior)


@pytest.mark.parametrize("lower_bound", [0.5, 9.0])
def test_pareto_uniform(lower_bound):
    with pm.Model() as model:
        pm.Uniform("y", 0, pm.Pareto("x", 3, lower_bound), observed=SIZES)
    posterior, start = tp.exact(model), max(lower_bound, SIZES.max())
    assert posterior.method == "closed form"
    axis = build_nodes(start, 1e4, log=True)
    GridPosterior(
        lambda x: stats.pareto.logpdf(x, 3, 0, lower_bound) - 9 * np.log(x), x=axis
    ).assert_matches(posterior)


def test_dirichlet_with_grouped_labels_and_counts():
    alpha, group = np.array([0.5, 2.0, 3.5]), FLIPS
    labels, extra = COUNTS % 3, np.array([4, 0, 1])
    with pm.Model() as model:
        theta = pm.Dirichlet("theta", alpha, shape=(2, 3))
        pm.Categorical("labels", theta[group], observed=labels)
        pm.Multinomial("counts", 5, theta[1], observed=extra)
        pm.Deterministic("lead", theta[0, 0] - theta[0, 2])
    posterior = tp.exact(model)
    counts = [alpha + np.bincount(labels[group == g], minlength=3) + g * extra for g in (0, 1)]
    distributions = [stats.dirichlet(c) for c in counts]
    assert posterior.method == "closed form"
    assert_moments(
        posterior,
        "theta",
        np.array([x.mean() for x in distributions]),
        np.sqrt([x.var() for x in distributions]),
    )
    contrast = np.array([1, 0, -1])
    assert_moments(
        posterior,
        "lead",
        contrast @ distributions[0].mean(),
        np.sqrt(contrast @ distributions[0].cov() @ contrast),
        1e-5,
    )

    def log_beta(a):
        return special.gammaln(a).sum() - special.gammaln(a.sum())

    evidence = np.log(5) + sum(log_beta(c) - log_beta(alpha) for c in counts)
    assert posterior.log_evidence == pytest.approx(evidence)
    assert_draws_agree(posterior)


def test_moment_that_does_not_exist_is_infinite():
    with pm.Model() as model:
        variance = pm.InverseGamma("variance", 0.4, 2)
        pm.Normal("y", 0, pm.Deterministic("sd", pt.sqrt(variance)), observed=[1.5])
    posterior = tp.exact(model)
    assert posterior.mean("variance") == posterior.sd("sd") == np.inf
    assert posterior.mean("sd") == pytest.approx(
        3.125**0.5 * special.gamma(0.4) / special.gamma(0.9)
    )


ROWS = rng.normal(size=(12, 3)) @ np.triu(np.ones((3, 3))) + 2
SCALE = np.array([[0.5, 0.1, 0.0], [0.1, 0.3, -0.1], [0.0, -0.1, 0.8]])


@pytest.mark.parametrize(
    "formulation",
    [
        lambda w: {"tau": 2.5 * w},
        lambda w: {"cov": pt.linalg.inv(w) / 2.5},
        lambda w: {"chol": pt.linalg.cholesky(pt.linalg.inv(w)) / np.sqrt(2.5)},
    ],
    ids=["tau", "cov", "chol"],
)
def test_scaled_wishart(formulation):
    with pm.Model() as model:
        w = pm.Wishart("w", nu=6, V=SCALE)
        pm.Deterministic("cov", pt.linalg.inv(w))
        pm.MvNormal("y", np.ones(3), **formulation(w), observed=ROWS)
    posterior, scatter = tp.exact(model), np.linalg.inv(SCALE) + 2.5 * (ROWS - 1).T @ (ROWS - 1)
    distribution, inverse = stats.wishart(18, np.linalg.inv(scatter)), stats.invwishart(18, scatter)
    assert posterior.method == "closed form"
    assert_moments(posterior, "w", distribution.mean(), np.sqrt(distribution.var()))
    assert_moments(posterior, "cov", inverse.mean(), np.sqrt(inverse.var()))
    # Bayes' rule at any one point gives the evidence.
    likelihood = (
        stats.multivariate_normal(np.ones(3), np.linalg.inv(2.5 * SCALE)).logpdf(ROWS).sum()
    )
    evidence = stats.wishart(6, SCALE).logpdf(SCALE) + likelihood - distribution.logpdf(SCALE)
    assert posterior.log_evidence == pytest.approx(evidence)


def test_wishart_with_an_independent_prior_on_the_mean():
    y, scale = ROWS[:, :2], SCALE[:2, :2]
    with pm.Model() as model:
        mean = pt.stack([pm.Normal("a", 0, 3), pm.Normal("b", 1, 2)])
        pm.MvNormal("y", mean, tau=pm.Wishart("w", nu=4, V=scale), observed=y)
    posterior = tp.exact(model)

    def scatter(a, b):
        residuals = y - np.c_[a, b][:, None]
        return np.linalg.inv(scale) + residuals.mT @ residuals

    def compute_log_density(a, b):
        prior = stats.norm.logpdf(a, 0, 3) + stats.norm.logpdf(b, 1, 2)
        return prior - 8 * np.linalg.slogdet(scatter(a, b))[1]

    grid = GridPosterior(compute_log_density, a=build_nodes(-8, 12), b=build_nodes(-8, 12))
    grid.assert_matches(posterior, 1e-5, evidence=False)
    expected = np.tensordot(grid.weights, 16 * np.linalg.inv(scatter(**grid.points)), 1)
    np.testing.assert_allclose((posterior.mean("w") - expected) / posterior.sd("w"), 0, atol=0.01)
