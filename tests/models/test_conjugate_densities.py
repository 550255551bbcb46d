"""The conjugate models against SciPy's densities, with no sampling."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import special, stats

import truepost as tp
from truepost import models
from truepost.graph import evaluate
from truepost.graph.lowering import find_shared_generators

normal = stats.norm.logpdf
COV = np.array([[2, 0.6, -0.3], [0.6, 1.5, 0.2], [-0.3, 0.2, 0.8]])
ROWS = np.random.default_rng(0).normal(size=(7, 3)) * [1, 2, 3] + [0.5, -2, 1]
X, Y, W = ROWS.T
NOISE = {"prior_df": 5, "prior_noise_var": 0.7}


def compute_noise_prior(variance, noise_var=0.7):
    return stats.invgamma.logpdf(variance, 2.5, scale=2.5 * noise_var)


def make_dirichlet_case(alpha):
    return (
        models.Dirichlet(alpha),
        {"a": 4, "b": 0, "c": 9},
        lambda theta: (stats.dirichlet.logpdf(theta, alpha), np.log(theta) @ [4, 0, 9]),
    )


# A model, its data, and the log prior and log likelihood by SciPy.
CASES = {
    "beta-bernoulli": (
        models.BetaBernoulli(2, 3.5),
        [1, 0, 1],
        lambda theta: (stats.beta.logpdf(theta, 2, 3.5), stats.bernoulli.logpmf([1, 0, 1], theta)),
    ),
    "beta-bernoulli, skewed": (
        models.BetaBernoulli(2, 0.4),
        [1, 1],
        lambda theta: (stats.beta.logpdf(theta, 2, 0.4), 2 * np.log(theta)),
    ),
    "gaussian-mean": (
        models.GaussianMean(0.4, 9, 0.25),
        X,
        lambda theta: (normal(theta, 0.4, 3), normal(X, theta, 0.5)),
    ),
    "gaussian": (
        models.Gaussian(0.4, 9, **NOISE),
        X,
        lambda mu, sigma: (
            compute_noise_prior(sigma**2) + np.log(sigma) + normal(mu, 0.4, sigma / 3),
            normal(X, mu, sigma),
        ),
    ),
    "gaussian, improper": (
        models.Gaussian(prior_count=0, prior_df=0),
        X,
        lambda mu, sigma: (-np.log(sigma), normal(X, mu, sigma)),
    ),
    "dirichlet": make_dirichlet_case((2, 3.5, 3)),
    "dirichlet, sparse": make_dirichlet_case((2, 0.3, 3)),
    "u-squared": (
        models.USquared((1, 2, 3), (4, 9, 16), **NOISE),
        ROWS[:, :2],
        lambda coefficients, r: (
            compute_noise_prior(r)
            + normal(coefficients, [1, 2, 3], np.sqrt(r / np.array([4, 9, 16]))).sum(),
            normal(Y, np.polyval(coefficients[::-1], X), np.sqrt(r)),
        ),
    ),
    "linear-pair": (
        models.LinearPair(0.4, 9, **NOISE),
        ROWS[:, :2],
        lambda a, R: (
            compute_noise_prior(R) + normal(a, 0.4, np.sqrt(R) / 3),
            normal(Y, a * X, np.sqrt(R)),
        ),
    ),
    "polynomial": (
        models.Polynomial(8, 9, 0.25),
        ROWS[:, :2],
        lambda weights: (normal(weights, 0, 3), normal(Y, np.polyval(weights[::-1], X), 0.5)),
    ),
    "noisy-ellipse-angles": (
        models.NoisyEllipseAngles((1, 2), (3, 4), 9, 5, (0.7, 2)),
        ROWS,
        lambda mu, s, sigma: (
            compute_noise_prior(sigma**2, np.array([0.7, 2]))
            + np.log(sigma)
            + normal([mu, s], [[1, 2], [3, 4]], sigma / 3).sum(axis=0),
            normal(ROWS[:, :2], mu + s * np.column_stack([np.cos(W), np.sin(W)]), sigma),
        ),
    ),
    "pca-latent": (
        models.PcaLatent(COV[:, :2], 0.25, (1, 2, 3)),
        ROWS,
        lambda h: (normal(h), normal(ROWS - [1, 2, 3], h @ COV[:2], 0.5)),
    ),
    "correlated-beliefs": (
        models.CorrelatedBeliefs((1, 2, 3), COV, (4, 9, 16)),
        ([2, 0, 2], X[:3]),
        lambda theta: (
            stats.multivariate_normal.logpdf(theta, [1, 2, 3], COV),
            normal(X[:3], theta[[2, 0, 2]], [4, 2, 4]),
        ),
    ),
    "covariance": (
        models.Covariance(None, (1, 2, 3), 0.4, 9.5, COV),
        ROWS,
        lambda mu, cov: (
            stats.invwishart.logpdf(cov, 9.5, COV)
            + stats.multivariate_normal.logpdf(mu, [1, 2, 3], cov / 0.4),
            stats.multivariate_normal.logpdf(ROWS, mu, cov),
        ),
    ),
    "covariance, known mean": (
        models.Covariance((1, 2, 3), prior_df=9.5, prior_scale=COV),
        ROWS,
        lambda cov: (
            stats.invwishart.logpdf(cov, 9.5, COV),
            stats.multivariate_normal.logpdf(ROWS, [1, 2, 3], cov),
        ),
    ),
}
NAMES = [name for name in models.NAMES if name in CASES]


def get_free_elements(name, value):
    """Return the elements with respect to which a variable's density is defined."""
    if name == "cov":
        return value[np.tril_indices(len(value))]
    is_simplex = value.ndim == 1 and np.isclose(value.sum(), 1)
    return value[:-1] if is_simplex else value.ravel()


@pytest.mark.parametrize("case", CASES)
def test_pymc_log_density_matches_scipy(case):
    """With a Jacobian by finite differences, so that the transforms are tested too."""
    model, data, compute_expected = CASES[case]
    pymc_model, rng = model.build(data), np.random.default_rng(1)
    names = [rv.name for rv in pymc_model.free_RVs]
    logp, variables = pymc_model.logp(), pymc_model.replace_rvs_by_values(pymc_model.free_RVs)
    posterior = model.posterior(data)
    typical = {pymc_model[name]: x[0] for name, x in posterior.sample(1, seed=0).items()}
    forward = [
        rv
        if (transform := pymc_model.rvs_to_transforms[rv]) is None
        else transform.forward(rv, *rv.owner.inputs)
        for rv in pymc_model.free_RVs
    ]
    start = evaluate(forward, typical)

    def evaluate_at(z, outputs):
        parts = np.split(z, np.cumsum([x.size for x in start])[:-1])
        shaped = [part.reshape(x.shape) for part, x in zip(parts, start, strict=True)]
        return evaluate(outputs, dict(zip(pymc_model.value_vars, shaped, strict=True)))

    def flatten(z):
        return np.concatenate(
            list(map(get_free_elements, names, evaluate_at(z, variables), strict=True))
        )

    origin = np.concatenate([x.ravel() for x in start])
    for rv, value in zip(pymc_model.free_RVs, evaluate_at(origin, variables), strict=True):
        np.testing.assert_allclose(value, typical[rv])
    differences = []
    for z in origin + rng.normal(size=(4, len(origin))):
        values = dict(zip(names, evaluate_at(z, variables), strict=True))
        prior, likelihood = map(np.sum, compute_expected(**values))
        jacobian = [
            (flatten(z + step) - flatten(z - step)) / 2e-4 for step in 1e-4 * np.eye(len(z))
        ]
        differences.append(
            evaluate_at(z, [logp])[0] - prior - likelihood - np.linalg.slogdet(jacobian)[1]
        )
        batch = {name: value[None] for name, value in values.items()}
        assert model.log_likelihood(batch, data) == pytest.approx([likelihood])
    assert np.ptp(differences) < 1e-5


@pytest.mark.parametrize("case", [case for case in CASES if "improper" not in case])
def test_reference_pit_is_uniform_under_prior(case):
    model, data, _ = CASES[case]
    rng, pit_values = np.random.default_rng(2), []
    for _ in range(20 if case.startswith("covariance") else 80):
        truth, simulated = model.draw_from_prior(data, rng)
        posterior = model.posterior(simulated)
        pit_values.append(np.hstack([posterior.cdf(name, x).ravel() for name, x in truth.items()]))
    assert stats.kstest(pit_values, "uniform").pvalue.min() > 1e-6


@pytest.mark.parametrize(
    ("model", "options", "mean", "cov"),
    [
        (models.BetaBernoulli(), {"theta": 0.3}, 0.3, 0.21),
        (models.GaussianMean(), {}, 0.8, 0.1),
        (models.Gaussian(), {}, 1.5, 0.49),
        (models.Dirichlet(), {"theta": [0.5, 0.2, 0.3]}, 0.8, 0.76),
        (models.CosUniform(), {}, [0.5, 0], np.diag([1 / 12, 1 / 2])),
        (models.USquared(), {}, [0, 1 / 3], np.diag([1 / 3, 4 / 45 + 0.01])),
        (models.LinearPair(), {}, 0, [[1, -0.8], [-0.8, 0.74]]),
        (models.Covariance(), {}, 0, [[1, -0.8], [-0.8, 0.74]]),
        (models.PcaLatent(), {}, 0, [[9.1, -3], [-3, 1.1]]),
        (models.Polynomial(), {}, [0.5, 0], [[1 / 12, -0.5 / np.pi], [-0.5 / np.pi, 0.5625]]),
        (
            models.NoisyEllipseAngles(),
            {},
            [5, 5, np.pi],
            [[0.51, 0, 0], [0, 4.51, -3], [0, -3, np.pi**2 / 3]],
        ),
        (
            models.CorrelatedBeliefs((1, 4), 1e-12, (2, 5)),
            {},
            [0.5, 2.5],
            [[0.25, 0.75], [0.75, 5.75]],
        ),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_simulator_moments(model, options, mean, cov):
    centered = model.simulate(200_000, seed=0, **options).to_numpy(dtype=float) - mean
    for terms in (centered, centered[:, :, None] * centered[:, None, :] - cov):
        assert np.all(np.abs(terms.mean(axis=0)) <= 5 * terms.std(axis=0) / np.sqrt(200_000) + 1e-9)


def test_simulated_successes_are_beta_binomial():
    rng = np.random.default_rng(0)
    heads = [models.BetaBernoulli(2, 5).simulate(4, rng).outcome.sum() for _ in range(1000)]
    expected = 1000 * stats.betabinom.pmf(range(5), 4, 2, 5)
    assert stats.chisquare(np.bincount(heads), expected).pvalue > 1e-5


@pytest.mark.parametrize("name", [*NAMES, "cos-uniform"])
def test_plot_fit_labels_axes_even_for_one_row(name):
    model = models.named(name)().scaled_to()
    for data in (None, model.simulate(1, seed=0)):
        figure = Figure()
        model.plot_fit(figure, data, model.posterior(data).sample(200, seed=0))
        assert (
            figure.axes[0].has_data()
            and figure.axes[0].get_xlabel()
            and figure.axes[0].get_ylabel()
        )


@pytest.mark.parametrize("name", NAMES)
def test_empty_data_have_zero_log_marginal_likelihood(name):
    model = models.named(name)().scaled_to()
    assert model.posterior(model.example()[:0]).log_evidence == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize("name", ["gaussian", "u-squared", "linear-pair", "covariance"])
def test_data_dependent_prior_is_idempotent_and_equivariant(name):
    model = models.named(name)()
    data, scaled = model.example(), model.scaled_to()
    assert scaled.scaled_to(data * 50) == scaled != model
    variable = model.posterior().names[-1]
    factor = 1e-6 if variable == "sigma" else 1e-12
    assert model.posterior(data * 1e-6).mean(variable) / factor == pytest.approx(
        model.posterior().mean(variable)
    )
    with pytest.raises(tp.InputError, match=r"too few.*Set .*prior_(noise_var|scale)"):
        model.posterior(data[:1])


def test_column_names_become_coords():
    model, data = models.Covariance(), pd.DataFrame({"width": X, "cost $": Y})
    assert (
        model.posterior(data).labels.format_element_names("cov", (2, 2))[1] == "cov[width, cost $]"
    )
    assert model.build(data).coords["column"] == ("width", "cost $")


@pytest.mark.parametrize(
    ("construct", "message"),
    [
        (lambda: models.BetaBernoulli(a=0), "a must be positive"),
        (lambda: models.BetaBernoulli(b="many"), "b must be a scalar"),
        (lambda: models.GaussianMean(prior_var=None), "prior_var must be a scalar"),
        (lambda: models.Gaussian(prior_mean=np.nan), "prior_mean must be finite"),
        (lambda: models.Polynomial(degree=2.5), "degree must be an integer"),
        (lambda: models.Dirichlet((1, 2)).posterior(list("abc")), "3 categories"),
        (lambda: models.CorrelatedBeliefs(prior_cov=np.ones((3, 3))), "positive definite"),
        (lambda: models.CorrelatedBeliefs().posterior([[3, 19]]), "Row 0.*from 0 to 2"),
        (lambda: models.Covariance(prior_df=0.5).build(), "prior_df must exceed 1"),
        (lambda: models.USquared(prior_mean=(1, 2)).build(), "a scalar or have length 3"),
    ],
)
def test_invalid_hyperparameters_raise(construct, message):
    with pytest.raises(tp.InputError, match=message):
        construct()


def test_correlated_beliefs_matches_published_update(monkeypatch):
    for inverse in ("inv", "pinv", "solve"):
        monkeypatch.delattr(np.linalg, inverse)
    belief = models.CorrelatedBeliefs().posterior().parameters
    np.testing.assert_allclose(belief["mean"], [19.625, 15.5, 20.125])
    expected = [[11.625, 5.5, 1.125], [5.5, 19 / 3, 1.5], [1.125, 1.5, 5.625]]
    np.testing.assert_allclose(belief["cov"], expected)


@pytest.mark.parametrize(
    ("degree", "fitted", "held_out", "log_evidence"),
    [
        (0, 0.6480, 0.9898, -52.9285),
        (1, 0.4249, 0.8610, -33.7075),
        (3, 0.1653, 0.2410, -14.7881),
        (9, 0, 32.19, -19.3022),
    ],
)
def test_polynomial_errors_and_marginal_likelihoods(degree, fitted, held_out, log_evidence):
    model = models.Polynomial(degree)
    data = model.example()
    errors = data.y - model.design(data.x) @ model.posterior(data[:10]).estimates("weights").mle
    assert np.sqrt(np.mean(errors[:10] ** 2)) == pytest.approx(fitted, abs=5e-5)
    assert np.sqrt(np.mean(errors[10:] ** 2)) == pytest.approx(held_out, rel=2.1e-4)
    assert model.posterior().log_evidence == pytest.approx(log_evidence, abs=5e-5)


@pytest.mark.parametrize(("prior_var", "best"), [(1000, 3), (200, 4)])
def test_marginal_likelihood_selects_degree(prior_var, best):
    model = models.Polynomial(prior_var=prior_var)
    fits = {degree: replace(model, degree=degree).posterior() for degree in range(10)}
    assert tp.compare_evidence(fits).probability.idxmax() == best


def test_marginal_likelihood_of_counts_includes_multinomial_coefficient():
    coin, die = models.BetaBernoulli(), models.Dirichlet()
    for model, counts, sequence in [
        (coin, (3, 5), [1, 0, 1, 1, 0]),
        (die, {"a": 3, "b": 2}, list("abaab")),
    ]:
        difference = model.posterior(counts).log_evidence - model.posterior(sequence).log_evidence
        assert difference == pytest.approx(np.log(special.comb(5, 3)))


def test_covariance_plot_has_bootstraps_and_posterior():
    """The bootstrap must vary, and the MLE ellipse must match the sample covariance."""
    model, figure = models.Covariance(), Figure()
    model.plot_fit(figure, None, model.posterior().sample(100, seed=0))
    assert [axes.get_title().split()[0] for axes in figure.axes] == [
        "parametric",
        "bootstrap",
        "posterior",
    ]
    *resampled, estimate, _ = (line.get_xydata() for line in figure.axes[1].lines)
    assert np.ptp([np.ptp(points[:, 0]) for points in resampled]) > 0.5
    data = model.example()
    offsets = estimate - data.mean().to_numpy()
    np.testing.assert_allclose(np.sum(offsets @ np.linalg.inv(data.cov(ddof=0)) * offsets, 1), 9)


@pytest.mark.parametrize("case", ["gaussian", "noisy-ellipse-angles", "covariance"])
def test_pymc_prior_draws_match_draw_from_prior(case):
    """Samplers such as SMC start from there."""
    model, data, _ = CASES[case]
    pymc_model, rng = model.build(data), np.random.default_rng(0)
    simulated = [model.draw_from_prior(data, rng)[0] for _ in range(150)]
    sources = find_shared_generators(pymc_model.free_RVs)
    pymc_draws = [
        evaluate(pymc_model.free_RVs, dict(zip(sources, rng.spawn(len(sources)), strict=True)))
        for _ in simulated
    ]
    for i, rv in enumerate(pymc_model.free_RVs):
        actual = stats.ks_2samp([x[rv.name] for x in simulated], [x[i] for x in pymc_draws])
        assert np.min(actual.pvalue) > 1e-6


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (models.Gaussian(prior_count=0, prior_df=0), [2.0, 2.0], "no residual"),
        (models.Polynomial(9), (1e6 + X, Y), "Centre and scale"),
    ],
)
def test_build_rejects_improper_or_ill_conditioned_posterior(model, data, message):
    with pytest.raises(tp.InputError, match=message):
        model.build(data)
