import numpy as np
import pytest
from scipy import stats

import truepost as tp
from truepost import models
from truepost.textbook.predictive_checks import check_linear_model

RNG = np.random.default_rng(3)
HEIGHTS, X = RNG.normal(170, 8, 40), np.linspace(0, 1, 40)
FIXED_UNITS = ["gaussian-mean", "polynomial", "correlated-beliefs", "pca-latent"]
FIXED_UNITS += ["u-squared-inverse"]


@pytest.mark.parametrize(
    ("model", "data", "expected"),
    [
        (models.GaussianMean(), HEIGHTS, "Set prior_mean, prior_var, noise_var in"),
        (models.GaussianMean(), HEIGHTS - 170 - (HEIGHTS - 170).mean(), "Set noise_var in"),
        (models.GaussianMean(), HEIGHTS / 1e5, "Set noise_var in"),
        (models.GaussianMean(noise_var=64), HEIGHTS, "Set prior_mean, prior_var in"),
        (models.Polynomial(degree=1), (X, HEIGHTS), "noise_var"),
        (models.CorrelatedBeliefs(), [[0, 170.0]], "Set prior_mean, prior_cov in"),
        (models.PcaLatent(), (HEIGHTS, X), "Set loadings, noise_var, mean in"),
        (models.USquaredInverse(), HEIGHTS, "Set offset, gain, noise_var in"),
    ],
)
def test_implausible_data_name_the_hyperparameters(model, data, expected):
    for function in (tp.exact, tp.check, tp.sample):
        with pytest.raises(tp.InputError, match=f"implausible under the default.*{expected}"):
            function(model, data)


def test_explicit_hyperparameters_are_accepted():
    posterior = tp.exact(models.GaussianMean(prior_var=0.5, noise_var=0.2), HEIGHTS)
    assert posterior.mean("theta") == pytest.approx(HEIGHTS.sum() / 0.2 / (1 / 0.5 + 40 / 0.2))


@pytest.mark.parametrize("name", FIXED_UNITS)
def test_statistics_are_chi_squared_under_the_prior_predictive(name):
    """Each of the 8 Kolmogorov-Smirnov tests has a false positive rate of 1e-4."""
    model, rng = models.named(name)(), np.random.default_rng(11)
    template = model.simulate(12, seed=0)
    datasets = [model.draw_from_prior(template, rng)[1] for _ in range(200)]
    for checks in zip(*map(model.compute_predictive_checks, datasets), strict=True):
        assert not any(check.describe_conflict() for check in checks)
        distribution = stats.chi2(checks[0].degrees_of_freedom)
        alternative = "two-sided" if checks[0].is_two_sided else "less"
        values = [check.sum_of_squares for check in checks]
        assert stats.kstest(values, distribution.cdf, alternative=alternative).pvalue > 1e-4


def test_terms_sum_to_the_mahalanobis_distance():
    design, response = 3 * RNG.normal(size=(7, 2)), 5 * RNG.normal(size=7)
    expected = response @ np.linalg.solve(design @ design.T + np.eye(7), response)
    checks = check_linear_model(design, response, ())
    assert sum(check.sum_of_squares for check in checks) == pytest.approx(expected)


@pytest.mark.parametrize("degree", [0, 1, 9, 30])
def test_lack_of_fit_and_rounding_error_are_not_conflicts(degree):
    model = models.Polynomial(degree)
    wide = model.draw_from_prior((100 * X, X), np.random.default_rng(1))[1]
    for data in (None, model.simulate(5000, seed=1), wide, (X, 0 * X)):
        assert model.scaled_to(data) == model
