"""The three models whose references come from quadrature, against brute-force integration."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from model_helpers import assert_passes
from scipy import integrate, special, stats

import truepost as tp
from truepost.errors import InputError
from truepost.graph import evaluate
from truepost.models import RobustT, ScaledLine, USquaredInverse

# Shifted data conflict with the default noise_var of USquaredInverse, so it is set explicitly.
MODELS = [USquaredInverse(noise_var=0.012), RobustT(), ScaledLine()]
ROBUST = RobustT(0.5, 9, prior_df=3, prior_noise_var=2, nu_shape=4, nu_rate=0.5)
LINE = ScaledLine(prior_var=7, prior_df=5, prior_noise_var=0.5)


def get_name(model):
    return model.name


def evaluate_logp(model, *unconstrained):
    point = dict(zip(model.value_vars, map(np.asarray, unconstrained), strict=True))
    return evaluate([model.logp()], point)[0]


def compute_log_sigma_prior(sigma, df, noise_var):
    """Return the log density of log sigma."""
    return stats.invgamma.logpdf(sigma**2, df / 2, scale=df * noise_var / 2) + np.log(2 * sigma**2)


@pytest.mark.parametrize("model", MODELS, ids=get_name)
@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e-6, 0), (1, 1e6)])
def test_check_passes_on_rescaled_example(model, scale, shift):
    data = model.example() * scale + shift
    report = tp.check(model, data[:20] if model.name == "u-squared-inverse" else data, seed=1)
    assert_passes(report)
    assert report.reference.method == "quadrature"
    model.plot_fit(figure := Figure(), data[:20], report.reference.sample(100, seed=0))
    assert figure.axes[0].get_xlabel()


@pytest.mark.parametrize("model", [USquaredInverse(0.04, 3, -1), ROBUST, LINE], ids=get_name)
def test_expected_score_is_zero_under_prior_predictive(model):
    """The score of the true parameters has mean 0. This has a false positive rate of 1e-4."""
    rng, template, scores = np.random.default_rng(0), model.simulate(10, seed=0), []
    for _ in range(400):
        truth, data = model.draw_from_prior(template, rng)
        perturbations = np.array([1 - 1e-5, 1 + 1e-5])
        below, above = model.log_likelihood(
            {name: np.multiply.outer(perturbations, value) for name, value in truth.items()}, data
        )
        scores.append(above - below)
    assert stats.ttest_1samp(scores, 0).pvalue > 1e-4


def test_simulator_moments():
    n = 200_000
    x = USquaredInverse().simulate(n, seed=0)["x"]
    assert (x.mean(), x.var()) == pytest.approx((1 / 3, 4 / 45 + 0.01), abs=0.003)
    points = ScaledLine().simulate(n, seed=0).to_numpy()
    expected = (np.outer([3, -1], [3, -1]) + 0.64 * np.eye(2)) / 2
    np.testing.assert_allclose(points.T @ points / n, expected, atol=0.05)
    x = RobustT().simulate(23_000, seed=0)["x"] - np.repeat([0, 20], [20_000, 3_000])
    assert (x.mean(), x.std()) == pytest.approx((0, 1), abs=0.03)
    assert (RobustT().example()["x"] > 10).sum() == 3


def test_u_squared_inverse_matches_brute_force():
    model, x = USquaredInverse(noise_var=0.04, gain=3, offset=-1), np.array([-1.5, -0.8, 0.4, 2.3])
    u = np.linspace(-1, 1, 4001)
    joint = stats.norm.pdf(x[:, None], 3 * u**2 - 1, 0.2) / 2
    cdf = integrate.cumulative_simpson(joint, x=u, initial=0)
    posterior = model.posterior(x)
    assert posterior.log_evidence == pytest.approx(np.log(cdf[:, -1]).sum(), abs=1e-6)
    np.testing.assert_allclose(
        posterior.cdf("u", u[::50]), (cdf[:, ::50] / cdf[:, -1:]).T, atol=1e-6
    )

    z = np.random.default_rng(0).normal(size=(2, 4, 2))
    size = special.expit(z[..., 0])
    brute_force = stats.norm.logpdf(x, 3 * size**2 - 1, 0.2) + np.log(size * (1 - size))
    brute_force += stats.norm.logpdf(z[..., 1])
    actual = [evaluate_logp(model.build(x), each) for each in z]
    assert np.diff(actual) == pytest.approx(np.diff(brute_force.sum(axis=1)))


def test_chains_in_one_mode_fail():
    model = USquaredInverse()
    posterior = model.posterior([0.3, 0.8])
    u = posterior.sample(4000, seed=0)["u"].reshape(4, 1000, 2)
    assert tp.compare({"u": np.abs(u)}, posterior).verdict == "fail"


def test_robust_t_matches_brute_force():
    x = np.array([-0.4, 0.3, 0.3, 1.1, 2.0, 9.0])
    axes = np.linspace(-14, 16, 151), np.linspace(-2.5, 5, 51), np.linspace(-3, 5, 41)
    mu, log_sigma, log_nu = np.meshgrid(*axes, indexing="ij", sparse=True)
    sigma, nu = np.exp(log_sigma), np.exp(log_nu)
    log_joint = (
        stats.norm.logpdf(mu, 0.5, 3)
        + compute_log_sigma_prior(sigma, 3, 2)
        + stats.gamma.logpdf(nu, 4, scale=2)
        + log_nu
        + sum(stats.t.logpdf(each, nu, mu, sigma) for each in x)
    )
    weights, posterior = special.softmax(log_joint), ROBUST.posterior(x)
    log_evidence = special.logsumexp(log_joint, b=0.2 * 0.15 * 0.2)
    assert posterior.log_evidence == pytest.approx(log_evidence, abs=1e-5)
    for name, values in {"mu": mu, "sigma": sigma, "nu": nu}.items():
        mean = (weights * values).sum()
        sd = np.sqrt((weights * (values - mean) ** 2).sum())
        assert (posterior.mean(name), posterior.sd(name)) == pytest.approx(
            (mean, sd), abs=1e-4 * sd
        )


def test_robust_t_location_is_insensitive_to_outliers():
    data = RobustT().example()
    assert abs(RobustT().posterior(data).mean("mu")) < 0.5 < 2 < data["x"].mean()


def compute_line_likelihood(points, theta, sigma):
    """Marginalize w by the midpoint rule."""
    u = np.cos(np.pi * (np.arange(200_000) + 0.5) / 200_000)[:, None, None]
    terms = stats.norm.logpdf(points, theta * u, sigma * np.abs(u)).sum(axis=2)
    return (special.logsumexp(terms, axis=0) - np.log(len(u))).sum()


@pytest.mark.parametrize("sigma", [0.003, 0.1, 0.8, 9])
def test_scaled_line_likelihood_matches_brute_force(sigma):
    points = LINE.simulate(5, seed=1, sigma=sigma).to_numpy()
    model = LINE.build(points)
    transform = model.rvs_to_transforms[model["theta"]]
    for theta in np.array([[3, -1], [3 - 4 * sigma, -1 + sigma], [3 + 9 * sigma, -1]]):
        brute_force = compute_line_likelihood(points, theta, sigma)
        values = {"theta": theta[None], "sigma": np.array([sigma])}
        assert LINE.log_likelihood(values, points)[0] == pytest.approx(brute_force, abs=1e-4)

        along, across = theta @ transform.along, theta @ transform.across
        z = [np.log(abs(along)), np.sign(along) * across / transform.scale]
        prior = stats.norm.logpdf(theta, 0, np.sqrt(7)).sum() + compute_log_sigma_prior(
            sigma, 5, 0.5
        )
        expected = brute_force + prior + np.log(2 * abs(along) * transform.scale)
        assert evaluate_logp(model, z, np.log(sigma)) == pytest.approx(expected, abs=1e-4)


def test_scaled_line_marginal_likelihood_matches_monte_carlo():
    rng, point = np.random.default_rng(0), [[1.5, -0.4]]
    values = {
        "theta": rng.normal(0, np.sqrt(7), (200_000, 2)),
        "sigma": np.sqrt(2.5 / rng.chisquare(5, 200_000)),
    }
    likelihoods = np.exp(LINE.log_likelihood(values, point))
    marginal_likelihood = np.exp(LINE.posterior(point).log_evidence)
    assert marginal_likelihood == pytest.approx(likelihoods.mean(), abs=4 * stats.sem(likelihoods))


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (USquaredInverse(), np.zeros(2001), "1 to 2,000 rows"),
        (RobustT(), [4.0], "Set prior_mean, prior_var, prior_noise_var"),
        (ScaledLine(), [[1, 2], [2, 4], [-3, -6]], "Set prior_var, prior_noise_var"),
        (LINE, pd.DataFrame({"x": [1, 0], "y": [2, 0]}), "Row 1, column 'y'.*origin"),
    ],
)
def test_invalid_data_raise(model, data, message):
    with pytest.raises(InputError, match=message):
        model.posterior(data)
