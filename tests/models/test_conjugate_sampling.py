"""The conjugate models under NUTS. Each check has a nominal false positive rate of 1e-4."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import truepost as tp
from truepost import models

CONTINUOUS = ["gaussian-mean", "gaussian", "u-squared", "noisy-ellipse-angles", "pca-latent"]
CONTINUOUS += ["correlated-beliefs", "linear-pair", "covariance", "polynomial"]
# Rescaled data conflict with defaults that have fixed units, so these set them explicitly.
EXPLICIT = {
    "gaussian-mean": {"prior_var": 0.4, "noise_var": 0.2},
    "pca-latent": {"noise_var": 0.2},
    "correlated-beliefs": {"prior_mean": (21, 16, 22)},
    "polynomial": {"noise_var": 0.07},
}


def assert_passes(model, data=None):
    report = tp.check(model, data, seed=0)
    assert report.verdict == "pass", report.reason
    assert not report.unjudged
    assert max(quantity.r_hat for quantity in report.quantities) <= 1.01
    assert min(quantity.ess_bulk for quantity in report.quantities) >= 1000
    return report


@pytest.mark.parametrize("name", [*CONTINUOUS, "beta-bernoulli", "dirichlet", "cos-uniform"])
def test_check_passes_on_example_and_single_row(name):
    model = models.named(name)()
    assert_passes(model)
    assert_passes(model.scaled_to(), model.simulate(1, seed=0))


@pytest.mark.parametrize("name", CONTINUOUS)
@pytest.mark.parametrize(("factor", "shift"), [(1e-6, 0), (1, 1e6)])
def test_check_passes_on_rescaled_example(name, factor, shift):
    model = models.named(name)(**EXPLICIT.get(name, {}))
    data = model.example()
    continuous = data.columns.difference(["w", "component"])
    data[continuous] = data[continuous] * factor + shift
    assert_passes(model, data)


@pytest.mark.parametrize("weight", [1, 0.1])
def test_check_passes_with_no_failures(weight):
    assert_passes(models.BetaBernoulli(weight, weight), np.ones(1000))


def test_probability_that_rounds_to_one_raises():
    with pytest.raises(tp.InputError, match="too near 1"):
        tp.check(models.BetaBernoulli(b=0.001), np.ones(10))


def test_check_passes_under_prior_data_conflict():
    model = models.USquared().scaled_to()
    assert_passes(model, model.example() + 1e6)


@pytest.mark.parametrize("alpha", [1, 0.05])
def test_check_passes_with_empty_category(alpha):
    assert_passes(models.Dirichlet(alpha), {"a": 30, "b": 0, "c": 12})


@pytest.mark.parametrize("seed", range(4))
def test_polynomial_initializes_at_mode_if_prior_mean_is_remote(seed):
    model = models.Polynomial()
    assert tp.check(model, model.example() + 1e6, seed=seed, alpha=1e-4).verdict == "pass"


def test_degree_nine_on_ten_thousand_points():
    model = models.Polynomial(degree=9)
    assert_passes(model, model.simulate(10_000, seed=0))


def test_variance_used_as_sd_fails():
    model = models.GaussianMean()
    exact = model.posterior()
    biased = {"theta": stats.norm(exact.mean("theta"), exact.sd("theta") ** 2)}
    assert tp.check(model, reference=biased, seed=0).verdict == "fail"


@pytest.mark.parametrize(
    ("file", "model", "name", "distribution", "interval"),
    [
        (
            "bda3/placenta_previa",
            models.BetaBernoulli(1, 1),
            "theta",
            stats.beta(438, 544),
            [0.415065, 0.477200],
        ),
        (
            "bda3/newcomb",
            models.Gaussian(prior_count=0, prior_df=0),
            "mu",
            stats.t(65, 26.2121, 1.32266),
            [23.5706, 28.8537],
        ),
        (
            "other/midge",
            models.Gaussian(1.9, 1, 1, 0.01),
            "mu",
            stats.t(10, 1.814, np.sqrt(0.0015324)),
            [1.72678, 1.90122],
        ),
    ],
)
def test_published_intervals(published_data_directory, file, model, name, distribution, interval):
    data = pd.read_csv(published_data_directory / f"{file}.csv")
    report = assert_passes(model, data)
    np.testing.assert_allclose(report.reference.quantile(name, [0.025, 0.975]), interval, rtol=3e-6)
    assert tp.check(model, data, reference={name: distribution}, seed=1).verdict == "pass"


def test_published_poll_posterior(published_data_directory):
    report = assert_passes(
        models.Dirichlet(1), pd.read_csv(published_data_directory / "bda3/poll_1988.csv")
    )
    assert report.reference.parameters["alpha"].tolist() == [728, 584, 138]
    assert [q.name for q in report.quantities] == ["theta[Bush]", "theta[Dukakis]", "theta[other]"]
