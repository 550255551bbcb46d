import numpy as np
import pytest
from model_helpers import assert_passes, evaluate_deterministics, evaluate_log_density
from scipy import special, stats

import truepost as tp
from truepost.models import Pca

PRIOR = {"loading_prior_var": 1.7, "prior_df": 6, "prior_noise_var": 0.6}
LOADINGS = np.array([[1.5, 0.2], [-0.7, 1.1], [0.3, -0.9], [0.8, 0.4]])


def compute_stacked_log_likelihood(x, cov, mean, count):
    """Treat all rows as one normal vector. The shared unknown mean correlates them."""
    between_rows = np.eye(len(x)) + 1 / count
    return stats.multivariate_normal.logpdf((x - mean).ravel(), cov=np.kron(between_rows, cov))


@pytest.mark.parametrize(
    ("mean", "count"),
    [({"prior_mean": 0.4, "prior_count": 0.3}, 0.3), ({"known_mean": 0.4}, np.inf)],
)
def test_pymc_log_density_matches_scipy(mean, count):
    model = Pca(factors=2, **mean, **PRIOR)
    x = Pca().simulate(7, seed=0, loadings=LOADINGS).to_numpy() + 1
    pymc_model = model.build(x)

    def flatten_parameters(values):
        return np.r_[values["r"], values["AAt"][:, :2][np.tril_indices(4, 0, 2)]]

    for z in np.random.default_rng(1).normal(size=(3, 8)):
        values = evaluate_deterministics(pymc_model, z)
        r, outer = values["r"], values["AAt"]
        # For normal A, the top block of A Aᵀ is Wishart, and the rows below are normal given it.
        top = outer[:2, :2]
        prior = (
            stats.wishart.logpdf(top, 2, 1.7 * np.eye(2))
            + stats.multivariate_normal.logpdf(outer[2:, :2], cov=1.7 * top).sum()
            + stats.invgamma.logpdf(r, 3, scale=1.8)
        )
        likelihood = compute_stacked_log_likelihood(x, outer + r * np.eye(4), 0.4, count)
        assert evaluate_log_density(pymc_model, z, flatten_parameters) == pytest.approx(
            prior + likelihood, abs=1e-4
        )
        batch = {"r": r[None], "AAt": outer[None]}
        assert model.log_likelihood(batch, x)[0] == pytest.approx(likelihood)


@pytest.mark.parametrize(
    ("columns", "factors", "method"), [(2, 1, "quadrature"), (3, 2, "importance sampling")]
)
def test_reference_matches_importance_sampling_from_prior(columns, factors, method):
    x = Pca().simulate(4, seed=2, loadings=LOADINGS[:columns, :factors], r=0.5).to_numpy()
    posterior = Pca(factors, known_mean=0, **PRIOR).posterior(x)

    rng, n = np.random.default_rng(3), 300_000
    a, r = rng.normal(0, 1.7**0.5, (n, columns, factors)), 3.6 / rng.chisquare(6, n)
    cov = a @ a.mT + r[:, None, None] * np.eye(columns)
    mahalanobis = np.einsum("nij,ij->n", np.linalg.inv(cov), x.T @ x)
    logs = -(len(x) * np.linalg.slogdet(2 * np.pi * cov)[1] + mahalanobis) / 2
    weights = special.softmax(logs)
    error = np.sqrt(weights @ weights + 1 / posterior.effective_size)

    assert posterior.method == method
    assert posterior.log_evidence == pytest.approx(special.logsumexp(logs, b=1 / n), abs=5 * error)
    for name, values in {"r": r, "AAt": a @ a.mT}.items():
        difference = np.tensordot(weights, values, 1) - posterior.mean(name)
        assert np.abs(difference / posterior.sd(name)).max() < 5 * error


def test_mean_and_factors_follow_joint_conditional():
    model = Pca(factors=2, prior_mean=-1, prior_count=0.8, **PRIOR)
    x, r, n = Pca().simulate(2, seed=4, loadings=LOADINGS).to_numpy(), 0.4, 100_000
    draws = {"A": np.broadcast_to(LOADINGS, (1, n, 4, 2)), "r": np.full((1, n), r)}
    added = model.complete(draws, x, np.random.default_rng(5))
    actual = np.hstack([added["mu"][0], added["h"].reshape(n, -1)])

    prior = np.eye(8)
    prior[:4, :4] = (LOADINGS @ LOADINGS.T + r * np.eye(4)) / 0.8
    design = np.hstack([np.tile(np.eye(4), (2, 1)), np.kron(np.eye(2), LOADINGS)])
    cov = np.linalg.inv(np.linalg.inv(prior) + design.T @ design / r)
    mean = np.r_[[-1] * 4, [0] * 4] + cov @ design.T @ (x + 1).ravel() / r
    whitened = np.linalg.solve(np.linalg.cholesky(cov), (actual - mean).T)
    np.testing.assert_allclose(whitened.mean(axis=1), 0, atol=5 / n**0.5)
    np.testing.assert_allclose(np.cov(whitened), np.eye(8), atol=7 / n**0.5)


def test_simulator_moments():
    data = Pca().simulate(400_000, seed=0)
    np.testing.assert_allclose(data.cov(), [[9.1, -3], [-3, 1.1]], rtol=0.012)


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e-6, 0), (1, 1e6)])
def test_check_passes_on_rescaled_example(scale, shift):
    report = tp.check(Pca(), Pca().example() * scale + shift, seed=1)
    assert_passes(report)
    assert (
        report.reference.quantile("r", 0.01) < 0.1 * scale**2 < report.reference.quantile("r", 0.99)
    )
    assert report.draws.posterior["h"].shape[2:] == (30, 1)


def test_draws_under_another_prior_fail():
    draws = tp.sample(Pca(prior_df=30, prior_noise_var=0.3), seed=1)
    assert tp.compare(draws, Pca().posterior()).verdict == "fail"


def test_large_model_builds_but_has_no_reference():
    model, x = Pca(factors=4), np.random.default_rng(0).normal(size=(20, 60))
    assert evaluate_deterministics(model.build(x), np.zeros(235))["A"].shape == (60, 4)
    with pytest.raises(tp.NoExactPosterior, match="got 60 and 235"):
        model.posterior(x)


def test_data_that_cannot_determine_prior_raise():
    with pytest.raises(tp.InputError, match="Set prior_noise_var"):
        Pca().scaled_to(np.outer([1.0, 2.5, 4, 7], [1, 3]))
    with pytest.raises(tp.InputError, match="fewer than the 2 columns"):
        Pca(factors=2).build(Pca().example())
