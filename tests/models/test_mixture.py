from dataclasses import replace
from itertools import permutations, product

import numpy as np
import pandas as pd
import pytest
from model_helpers import assert_passes, evaluate_deterministics, evaluate_log_density
from scipy import special, stats

import truepost as tp
from truepost.models import Mixture
from truepost.models._mixture.em import bin_points

PRIOR = {"alpha": 1.6, "prior_mean": 0.5, "prior_count": 0.3, "prior_df": 7, "prior_noise_var": 0.8}


def compute_scipy_log_density(values, x, labels=None):
    """Return the joint log density and the log likelihood, by SciPy."""
    weights, axes = values["weights"], x.shape[1]
    covs = values["cov"] if axes == 2 else values["sigma"] ** 2
    total, logs = stats.dirichlet.logpdf(weights, np.full(len(weights), 1.6)), []
    for weight, mu, cov in zip(weights, values["mu"], covs, strict=True):
        total += stats.invwishart.logpdf(cov, 7, 5.6 * np.eye(axes))
        total += stats.multivariate_normal.logpdf(mu, np.full(axes, 0.5), cov / 0.3)
        logs.append(np.log(weight) + stats.multivariate_normal.logpdf(x, mu, cov))
    terms = special.logsumexp(logs, axis=0) if labels is None else np.choose(labels, logs)
    return total + terms.sum(), terms.sum()


def flatten_parameters(values):
    covs = values["cov"][:, [0, 0, 1], [0, 1, 1]] if "cov" in values else values["sigma"] ** 2
    return np.r_[values["weights"][1:], values["mu"].ravel(), covs.ravel()]


@pytest.mark.parametrize(("axes", "labelled"), list(product([1, 2], [False, True])))
def test_pymc_log_density_matches_scipy(axes, labelled):
    model = Mixture(3, axes, **PRIOR)
    data = model.simulate(90, seed=0, labels=labelled)
    x, labels = data.iloc[:, :axes].to_numpy(), data.get("label")
    pymc_model = model.build(data)

    for z in np.random.default_rng(1).normal(size=(2, 9 * axes - 1)):
        values = evaluate_deterministics(pymc_model, z)
        joint, likelihood = compute_scipy_log_density(values, x, labels)
        # Without labels, one order of the components holds the mass of all six.
        expected = joint + (0 if labelled else np.log(6))
        assert evaluate_log_density(pymc_model, z, flatten_parameters) == pytest.approx(
            expected, abs=2e-3
        )
        batch = {name: value[None] for name, value in values.items()}
        assert model.log_likelihood(batch, data)[0] == pytest.approx(likelihood)


def test_order_factors_sum_to_one_over_permutations():
    rng = np.random.default_rng(2)
    transform = Mixture(4, **PRIOR)._build_density(rng.normal(size=(12, 2))).transform
    rows = (transform.center + 2 * transform.scales * rng.normal(size=23))[:20].reshape(4, 5)
    points = np.array(
        [np.r_[order.ravel(), 0, 0, 0] for order in map(np.array, permutations(rows))]
    )
    factors = np.exp(
        transform.compute_log_order_factor((points - transform.center) / transform.scales)
    )
    assert factors.sum() == pytest.approx(1)
    assert factors.max() < 0.99


@pytest.mark.parametrize("axes", [1, 2])
def test_reference_matches_enumeration_of_labels(axes):
    x = np.array([[-1.9, 0.3], [-1.2, -0.8], [-0.4, 0.1], [1.1, 1.9], [2.6, 1.2], [3.0, 2.4]])
    model, data = Mixture(2, **PRIOR), pd.DataFrame(x[:, :axes])
    conditionals = [
        model.posterior(data.assign(label=pd.Categorical(labels, [0, 1])))
        for labels in product([0, 1], repeat=len(x))
    ]
    log_evidences = [distribution.log_evidence for distribution in conditionals]
    rng, n = np.random.default_rng(3), 100_000
    counts = rng.multinomial(n, special.softmax(log_evidences))
    samples = [
        distribution.sample(count, rng)
        for distribution, count in zip(conditionals, counts, strict=True)
        if count
    ]
    exact = {name: np.concatenate([part[name] for part in samples]) for name in samples[0]}
    order = np.argsort(exact["mu"].reshape(n, 2, -1)[..., 0])

    posterior = model.posterior(data)
    error = np.sqrt(1 / n + 1 / posterior.effective_size)
    assert posterior.log_evidence == pytest.approx(special.logsumexp(log_evidences), abs=5 * error)
    for name, values in exact.items():
        ordered = values[np.arange(n)[:, None], order]
        for probability in (0.1, 0.5, 0.9):
            actual = posterior.cdf(name, np.quantile(ordered, probability, axis=0))
            np.testing.assert_allclose(actual, probability, atol=2.5 * error)


@pytest.mark.parametrize("axes", [1, 2])
def test_closed_form_matches_its_draws_and_keeps_labels(axes):
    model = Mixture(3, axes)
    data = model.simulate(60, seed=4, labels=True)
    data["label"] = np.array(["c", "a", "b"])[data["label"]]
    posterior = model.posterior(data)
    means = data.groupby("label").mean().to_numpy().squeeze()

    assert posterior.method == "closed form"
    assert posterior.labels.format_element_names("weights", (3,)) == [
        "weights[a]",
        "weights[b]",
        "weights[c]",
    ]
    np.testing.assert_allclose(posterior.mean("mu"), means, atol=0.01)
    draws = {
        name: x.reshape(4, 1000, *x.shape[1:]) for name, x in posterior.sample(4000, 5).items()
    }
    assert tp.compare(draws, posterior, alpha=1e-4).verdict == "pass"


def test_binning_preserves_likelihood():
    x = Mixture().example().to_numpy()
    points, counts = bin_points(x, min_sd=1.3)

    def compute_log_density(x):
        return np.log(stats.norm.pdf(x, [0.5, 8], [1.2, 3.3]) @ [0.4, 0.6])

    assert len(points) < len(x) / 10
    expected = compute_log_density(x).sum()
    assert compute_log_density(points) @ counts == pytest.approx(expected, abs=1e-3)


def test_simulator_moments():
    line = Mixture().simulate(400_000, seed=0)["x"]
    assert (line.mean(), line.var()) == pytest.approx((5, 16 + (1.3**2 + 9) / 2), rel=0.008)
    plane = Mixture(dimensions=2).simulate(300_000, seed=0)
    np.testing.assert_allclose(plane.mean(), [0, -5 / 3], atol=0.01)
    np.testing.assert_allclose(plane.cov(), np.diag([1 + 50 / 3, 1 + 200 / 9]), atol=0.1)


def test_component_count_defaults_to_cluster_count():
    assert Mixture().scaled_to().components == 2
    assert Mixture().scaled_to(Mixture(5, 2).example()).components == 5


@pytest.mark.parametrize(("scale", "shift"), [(1e-6, 0), (1, 1e6)])
def test_check_passes_on_rescaled_example(scale, shift):
    report = tp.check(Mixture(), Mixture().example() * scale + shift, seed=1)
    assert_passes(report)
    np.testing.assert_allclose((report.reference.mean("mu") - shift) / scale, [1, 9], atol=0.2)
    np.testing.assert_allclose(report.reference.mean("sigma") / scale, [1.3, 3], atol=0.15)


def test_old_faithful_matches_published_fit(published_data_directory):
    waiting = pd.read_csv(published_data_directory / "other" / "old_faithful.csv")["waiting"]
    report = tp.check(Mixture(), waiting, seed=1)
    assert_passes(report)
    fit = {"weights": [0.3609, 0.6391], "mu": [54.615, 80.091], "sigma": [5.871, 5.868]}
    for name, value in fit.items():
        assert np.abs((report.reference.mean(name) - value) / report.reference.sd(name)).max() < 0.1

    other = replace(Mixture().scaled_to(waiting), alpha=40)
    assert tp.compare(report.draws, other.posterior(waiting)).verdict == "fail"


def test_row_with_missing_label_is_dropped_and_counted():
    data = Mixture().simulate(30, seed=0, labels=True).astype({"label": object})
    data.loc[3, "label"] = None
    assert "left out 1 of 30" in Mixture().notes(data)[0]
    assert Mixture().posterior(data).log_evidence == Mixture().posterior(data.dropna()).log_evidence


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (Mixture(), [1.0, 2.5, 1.0], "Set prior_mean, prior_count, prior_noise_var"),
        (Mixture(), np.random.default_rng(0).normal(size=(9, 3)), "at most 2"),
        (Mixture(3), {"x": [1.0, 2.5], "label": ["a", "b"]}, "has 2 labels"),
    ],
)
def test_invalid_data_raise(model, data, message):
    with pytest.raises(tp.InputError, match=message):
        model.build(data)
