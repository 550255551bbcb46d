"""The precision of the closed forms on NIST's Statistical Reference Datasets."""

import json

import numpy as np
import pytest

from truepost import analytic
from truepost.errors import ImproperPosterior

REGRESSIONS = {"Norris": 9, "Pontius": 9, "NoInt1": 9, "NoInt2": 9, "Longley": 9, "Filip": 6}
REGRESSIONS |= {"Wampler3": 7, "Wampler4": 5, "Wampler5": 5}
SAMPLES = ["Lew", "Lottery", "Mavro", "Michelso", "NumAcc1", "NumAcc2", "NumAcc3", "NumAcc4"]


def load_dataset(published_data_directory, name):
    certified = json.loads((published_data_directory / "nist/certified.json").read_text())[name]
    path = published_data_directory / f"nist/{name}.csv"
    return np.loadtxt(path, delimiter=",", skiprows=1), certified


def load_regression(published_data_directory, name):
    rows, certified = load_dataset(published_data_directory, name)
    y, x = rows[:, 0], rows[:, 1:]
    if name == "Longley":
        x = np.column_stack([np.ones(len(y)), x])
    elif not name.startswith("NoInt"):
        x = x ** np.arange(len(certified["estimate"]))
    return x, y, certified


def assert_digits(result, certified, digits):
    np.testing.assert_allclose(result, np.array(certified, dtype=float), rtol=10.0**-digits)


@pytest.mark.parametrize(("name", "digits"), REGRESSIONS.items())
def test_regression_matches_certified_values(published_data_directory, name, digits):
    design, y, certified = load_regression(published_data_directory, name)
    posterior = analytic.linear_model_unknown_noise(design, y)
    assert_digits(posterior.mean("beta"), certified["estimate"], digits)
    assert_digits(posterior.parameters["scale"], certified["sd_of_estimate"], digits)
    assert posterior.parameters["df"] == certified["residual_df"]
    assert posterior.log_evidence is None


@pytest.mark.parametrize("name", ["Wampler1", "Wampler2"])
def test_zero_residual_fit_requires_known_noise_variance(published_data_directory, name):
    design, y, certified = load_regression(published_data_directory, name)
    with pytest.raises(ImproperPosterior, match="no residual"):
        analytic.linear_model_unknown_noise(design, y)
    known = analytic.linear_model(design, y, noise_var=0.3)
    assert_digits(known.mean("beta"), certified["estimate"], 9)


@pytest.mark.parametrize("name", SAMPLES)
def test_univariate_moments_match_certified_values(published_data_directory, name):
    x, certified = load_dataset(published_data_directory, name)
    posterior = analytic.normal_inverse_gamma(x)
    assert_digits(posterior.mean("mu"), certified["mean"], 9)
    assert_digits(np.sqrt(posterior.parameters["noise_var"]), certified["sd"], 7)
    assert np.isfinite(posterior.sd("mu")) == (name != "NumAcc1")
