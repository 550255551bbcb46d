"""Each closed form against Bayes' rule, written out with SciPy's densities."""

import mpmath
import numpy as np
import pytest
from scipy import integrate, stats

from truepost import analytic
from truepost.errors import ImproperPosterior, InputError, NoExactPosterior

RNG = np.random.default_rng(3)
X = RNG.normal(size=(9, 3)) * [1, 4, 0.3] + [0.5, -2, 1]
Y = X @ [0.7, -0.2, 2] + RNG.normal(0, 0.6, 9)
COV = np.array([[2, 0.6, -0.3], [0.6, 1.5, 0.2], [-0.3, 0.2, 0.8]])
MEAN = np.array([0.3, -1, 2])
NIG = {"prior_mean": 0.4, "prior_count": 2.5, "prior_df": 3, "prior_noise_var": 0.7}
NIW = {"prior_df": 5.5, "prior_scale": COV}
FLIPS = np.array([1, 0, 1, 1, 0, 1, 1, 1, 0])
COUNTS = RNG.integers(0, 6, (9, 3))
OBSERVATIONS = (RNG.integers(0, 3, 9), Y, RNG.uniform(0.5, 3, 9))

# Each closed form as a function of its data, with those data.
CLOSED_FORMS = {
    "bernoulli": (lambda k: analytic.beta_bernoulli(k, a=2, b=3.5), (FLIPS,)),
    "binomial": (lambda k, n: analytic.beta_binomial(k, n, a=2, b=3.5), (FLIPS, FLIPS + 3)),
    "dirichlet": (lambda counts: analytic.dirichlet(counts, [0.5, 2, 3]), (COUNTS,)),
    "mean": (lambda x: analytic.gaussian_mean(x, noise_var=0.3, prior_mean=2, prior_var=5), (Y,)),
    "gaussian": (lambda x: analytic.normal_inverse_gamma(x, **NIG), (Y,)),
    "linear": (
        lambda x, y: analytic.linear_model(x, y, noise_var=0.3, prior_mean=MEAN, prior_var=COV),
        (X, Y),
    ),
    "unknown noise": (lambda x, y: analytic.linear_model_unknown_noise(x, y, **NIG), (X, Y)),
    "covariance": (lambda x: analytic.inverse_wishart(x, MEAN, **NIW), (X,)),
    "mean and covariance": (
        lambda x: analytic.normal_inverse_wishart(x, prior_mean=MEAN, prior_count=0.4, **NIW),
        (X,),
    ),
    "kalman": (
        lambda *observations: analytic.correlated_beliefs(MEAN, COV).update(*observations),
        OBSERVATIONS,
    ),
    "latent": (lambda x: analytic.pca_latent(x, COV[:, :2], 0.3, MEAN), (X,)),
}


@pytest.mark.parametrize("form", CLOSED_FORMS)
def test_sequential_update_equals_batch_update(form):
    build, data = CLOSED_FORMS[form]
    batch, sequential = build(*data), build(*(part[:0] for part in data))
    assert sequential.log_evidence == pytest.approx(0, abs=1e-12)
    for row in zip(*data, strict=True):
        sequential = sequential.update(*row)
    assert sequential.log_evidence == pytest.approx(batch.log_evidence)
    for name in batch.names:
        np.testing.assert_allclose(sequential.mean(name), batch.mean(name))
        np.testing.assert_allclose(sequential.sd(name), batch.sd(name))
        np.testing.assert_allclose(sequential.estimates(name).mle, batch.estimates(name).mle)


@pytest.mark.parametrize("form", CLOSED_FORMS)
def test_predictive_density_equals_marginal_likelihood_ratio(form):
    build, data = CLOSED_FORMS[form]
    before, last = build(*(part[:-1] for part in data)), [part[-1] for part in data]
    arguments, new = {
        "binomial": (last[1:], last[0]),
        "dirichlet": ([np.sum(last[0])], last[0]),
        "linear": (last[:1], last[-1]),
        "unknown noise": (last[:1], last[-1]),
        "kalman": (last[::2], Y[-1]),
    }.get(form, ([], last[0]))
    distribution = before.predictive(*arguments)
    log_density = getattr(distribution, "logpmf", None) or distribution.logpdf
    assert build(*data).log_evidence - before.log_evidence == pytest.approx(log_density(new))


@pytest.mark.parametrize("form", CLOSED_FORMS)
def test_joint_draws_match_marginals(form):
    build, data = CLOSED_FORMS[form]
    posterior = build(*data)
    for name, draws in posterior.sample(20_000, seed=1).items():
        # About 80 elements in all, so correct draws fail here once in 10,000 seeds.
        assert np.all(stats.kstest(posterior.cdf(name, draws), "uniform").pvalue > 1e-6)
        sd = posterior.sd(name)
        assert np.all(np.abs(draws.mean(axis=0) - posterior.mean(name)) < 5 * sd / np.sqrt(20_000))
        np.testing.assert_allclose(draws.std(axis=0), sd, rtol=0.1)
        assert np.all(stats.kstest(posterior.cdf(name, draws + sd / 10), "uniform").pvalue < 1e-6)


def test_normal_inverse_gamma_matches_grid_integration():
    mu, log_sigma = np.meshgrid(np.linspace(-12, 16, 900), np.linspace(-2, 4, 500))
    sigma = np.exp(log_sigma)
    weight = stats.invgamma.pdf(sigma**2, 1.5, scale=1.05) * 2 * sigma**2
    weight *= stats.norm.pdf(mu, 0.4, sigma / np.sqrt(2.5))
    weight *= stats.norm.pdf(Y[:, None, None], mu, sigma).prod(axis=0)
    posterior = analytic.normal_inverse_gamma(Y, **NIG)
    assert posterior.log_evidence == pytest.approx(np.log(weight.sum() * 28 / 899 * 6 / 499))
    for name, x in {"mu": mu, "sigma": sigma, "noise_var": sigma**2}.items():
        mean = np.average(x, weights=weight)
        assert posterior.mean(name) == pytest.approx(mean)
        sd = np.sqrt(np.average((x - mean) ** 2, weights=weight))
        assert posterior.sd(name) == pytest.approx(sd, rel=1e-5)
    mode_index = np.argmax(weight / sigma**2)
    assert posterior.estimates("sigma").map == pytest.approx(sigma.flat[mode_index], rel=0.01)
    assert posterior.estimates("noise_var").mle == pytest.approx(Y.var(ddof=1) * 8 / 9)


def test_linear_models_match_gaussian_conditioning():
    known = CLOSED_FORMS["linear"][0](X, Y)
    marginal = X @ COV @ X.T + 0.3 * np.eye(9)
    gain = COV @ X.T @ np.linalg.inv(marginal)
    np.testing.assert_allclose(known.mean("beta"), MEAN + gain @ (Y - X @ MEAN))
    np.testing.assert_allclose(known.parameters["cov"], COV - gain @ X @ COV)
    assert known.log_evidence == pytest.approx(
        stats.multivariate_normal.logpdf(Y, X @ MEAN, marginal)
    )

    unknown = analytic.linear_model_unknown_noise(X, Y, **NIG | {"prior_count": COV})
    shape = 0.7 * (X @ np.linalg.inv(COV) @ X.T + np.eye(9))
    assert unknown.log_evidence == pytest.approx(
        stats.multivariate_t.logpdf(Y, 0.4 * X.sum(1), shape, 3)
    )


def test_normal_inverse_wishart_satisfies_bayes_rule():
    posterior = CLOSED_FORMS["mean and covariance"][0](X)
    parameters, normal_logpdf = posterior.parameters, stats.multivariate_normal.logpdf
    for mu, cov in zip(*posterior.sample(3, seed=0).values(), strict=True):
        joint = stats.invwishart.logpdf(cov, 5.5, COV) + normal_logpdf(mu, MEAN, cov / 0.4)
        joint += normal_logpdf(X, mu, cov).sum()
        density = stats.invwishart.logpdf(cov, parameters["df"], parameters["scale"])
        density += normal_logpdf(mu, parameters["mean"], cov / parameters["count"])
        assert joint - density == pytest.approx(posterior.log_evidence)
    np.testing.assert_allclose(posterior.estimates("cov").mle, np.cov(X.T, ddof=0))


def test_latent_factors_match_gaussian_conditioning():
    a, posterior = COV[:, :2], CLOSED_FORMS["latent"][0](X)
    gain = a.T @ np.linalg.inv(a @ a.T + 0.3 * np.eye(3))
    np.testing.assert_allclose(posterior.mean("h"), (X - MEAN) @ gain.T)
    np.testing.assert_allclose(posterior.parameters["cov"], np.eye(2) - gain @ a)


def test_pca_fit_is_local_maximum():
    def compute_log_likelihood(mean, loadings, noise_var):
        cov = loadings @ loadings.T + noise_var * np.eye(3)
        return stats.multivariate_normal.logpdf(X, mean, cov).sum()

    fit, rng = analytic.pca_fit(X, 1), np.random.default_rng(0)
    assert compute_log_likelihood(fit.mean, fit.loadings, fit.noise_var) == pytest.approx(
        fit.log_likelihood
    )
    for _ in range(30):
        perturbed = (
            x + rng.normal(0, 0.01, np.shape(x)) for x in (fit.mean, fit.loadings, fit.noise_var)
        )
        assert compute_log_likelihood(*perturbed) < fit.log_likelihood


def test_bernoulli_mle_map_and_mean():
    estimates = analytic.beta_bernoulli([1], a=3, b=5).estimates("theta")
    assert (estimates.mle, estimates.map) == pytest.approx((1, 3 / (3 + 5 - 1)))
    assert analytic.beta_bernoulli([1]).mean("theta") == pytest.approx(2 / 3)


def test_beta_density_and_variance():
    posterior, (a, b) = analytic.beta_bernoulli([1], a=2, b=4), (3, 4)
    density = mpmath.gamma(a + b) / (mpmath.gamma(a) * mpmath.gamma(b)) * 0.3**2 * 0.7**3
    assert posterior.density("theta", 0.3) == pytest.approx(float(density))
    assert posterior.sd("theta") ** 2 == pytest.approx(a * b / ((a + b) ** 2 * (a + b + 1)))


def test_gaussian_update_adds_precisions():
    posterior = analytic.gaussian_mean([0.8], noise_var=0.1, prior_var=0.3)
    assert posterior.sd("theta") ** -2 == pytest.approx(1 / 0.3 + 1 / 0.1)
    assert posterior.mean("theta") == pytest.approx(0.6)


def test_sequential_variance_is_stable_at_large_mean():
    x = 1e9 + np.random.default_rng(0).normal(0, 2, 50)
    sequential = analytic.normal_inverse_gamma(x[:2])
    for point in x[2:]:
        sequential = sequential.update(point)
    assert sequential.parameters["noise_var"] == pytest.approx(x.var(ddof=1), rel=1e-6)


def test_arcsine_distribution():
    distribution = analytic.arcsine()
    assert (distribution.mean("u"), distribution.sd("u") ** 2) == pytest.approx((0, 0.5))
    assert distribution.cdf("u", 0.5) == pytest.approx(2 / 3)


@pytest.mark.parametrize("shape", [1.2, 7, 199, 201, 5e5, 5e9])
def test_sd_moments_keep_precision(shape):
    with mpmath.workdps(60):
        a = mpmath.mpf(shape)
        mean = mpmath.sqrt(3) * mpmath.gamma(a - 0.5) / mpmath.gamma(a)
        expected = float(mean), float(mpmath.sqrt(3 / (a - 1) - mean**2))
    distribution = analytic.SquareRoot(shape, 3)
    np.testing.assert_allclose([distribution.mean(), distribution.sd()], expected, rtol=1e-9)


def test_undefined_moments_are_not_finite():
    posterior = analytic.normal_inverse_gamma([1.0, 2.5])
    assert not np.isfinite(
        [f(x) for f in (posterior.mean, posterior.sd) for x in posterior.names]
    ).any()
    half = integrate.quad(
        lambda x: posterior.density("sigma", x), 0, posterior.quantile("sigma", 0.5)
    )
    assert half[0] == pytest.approx(0.5)


def test_vector_quantile_and_cdf_broadcast():
    posterior = analytic.dirichlet([7, 2, 0])
    distribution = stats.beta([8, 3, 1], [4, 9, 11])
    for probabilities in ([0.1, 0.9], [0.1, 0.5, 0.9]):
        quantiles = posterior.quantile("theta", probabilities)
        np.testing.assert_allclose(quantiles, [distribution.ppf(q) for q in probabilities])
        np.testing.assert_allclose(
            posterior.cdf("theta", quantiles), np.outer(probabilities, [1, 1, 1])
        )
    np.testing.assert_allclose(
        posterior.cdf("theta", [0.2, 0.4]), [distribution.cdf(0.2), distribution.cdf(0.4)]
    )
    np.testing.assert_allclose(
        posterior.cdf("theta", distribution.mean()), distribution.cdf(distribution.mean())
    )


@pytest.mark.parametrize(
    "build",
    [
        lambda: analytic.beta_bernoulli([1, 1], a=0, b=0),
        lambda: analytic.normal_inverse_gamma([2.0]),
        lambda: analytic.normal_inverse_gamma([0.1] * 7),
        lambda: analytic.linear_model(X[:, [0, 1, 1]], Y, noise_var=2),
        lambda: analytic.linear_model_unknown_noise(X[:3], Y[:3]),
        lambda: analytic.normal_inverse_wishart(X[:3]),
        lambda: analytic.inverse_wishart(X[:, [0, 1, 1]]),
    ],
)
def test_improper_posterior_raises(build):
    with pytest.raises(ImproperPosterior):
        build()


def test_numerically_collinear_design_raises():
    design = np.vander(1e6 + np.linspace(0, 1, 30), 10)
    with pytest.raises(NoExactPosterior, match="collinear"):
        analytic.linear_model(design, np.ones(30), noise_var=0.1, prior_var=1000)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: analytic.beta_bernoulli([0, 2]), "more successes"),
        (lambda: analytic.dirichlet([1.7, 2]), "must be integers"),
        (lambda: analytic.gaussian_mean([np.nan], noise_var=1), "finite"),
        (lambda: analytic.gaussian_mean([1], noise_var=0), "noise_var must be positive"),
        (lambda: analytic.linear_model(X, Y[1:], noise_var=2), "shape"),
        (lambda: analytic.correlated_beliefs([0, 0], [[1, 2], [2, 1]]), "positive definite"),
        (lambda: analytic.correlated_beliefs(MEAN, COV).update(3, 1, 1), "from 0 to 2"),
    ],
)
def test_invalid_arguments_raise_input_error(build, message):
    with pytest.raises(InputError, match=message):
        build()
