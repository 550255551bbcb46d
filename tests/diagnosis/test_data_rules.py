"""The rules on data: each detection beside correct models that resemble it."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

from truepost.diagnosis import lint

pytestmark = pytest.mark.filterwarnings("ignore")
X = np.linspace(-1, 3, 12)
Y = 2.05 * X + np.sin(7 * X)
COUNTS = np.arange(12) % 4


def compute_normal_logp(mu, y):
    return pm.logp(pm.Normal.dist(mu, 0.7), y)


BROADCASTS = {
    "column data": lambda b: compute_normal_logp(b * X, Y[:, None]).sum(),
    "column Data": lambda b: compute_normal_logp(b * X, pm.Data("y", Y[:, None])),
    "column predictor": lambda b: compute_normal_logp(b * pm.Data("x", X[:, None]), Y).sum(),
    "matrix product": lambda b: -((Y - X[:, None] @ b.reshape((1, 1))) ** 2).sum() / 2,
    "squares": lambda b: -0.5 * pt.sum((Y[:, None] - b * X) ** 2) / 0.7**2 - 12 * pt.log(0.7),
    "mean": lambda b: -pt.mean((Y[:, None] - b * X) ** 2),
    "sum by axis": lambda b: compute_normal_logp(b * X, Y[:, None]).sum(axis=1),
    "poisson": lambda b: pm.logp(pm.Poisson.dist(pt.exp(b * X)), COUNTS[:, None]).sum(),
    "bernoulli": lambda b: pm.logp(pm.Bernoulli.dist(logit_p=b * X), COUNTS[:, None] % 2),
    "student": lambda b: pm.logp(pm.StudentT.dist(4, mu=b * X), Y[:, None]).sum(),
    "two means": lambda b: compute_normal_logp(b * X[:, None] + pm.Normal("c") * X**2, Y).sum(),
}
DELIBERATE_MATRICES = {
    "two columns": lambda b: compute_normal_logp(b * X[:, None], Y[:, None]).sum(),
    "scalar mean": lambda b: compute_normal_logp(b, Y[:, None]).sum(),
    "pairwise": lambda b: -(((Y - b * X)[:, None] - (Y - b * X)) ** 2).sum(),
    "ranking": lambda b: pt.log(pt.sigmoid(b * (X[:, None] - X) * np.sign(Y[:, None] - Y))).sum(),
    "kernel density": lambda b: pt.logsumexp(compute_normal_logp(b * X, Y[:, None]), axis=1),
    "square data": lambda b: compute_normal_logp(X[:, None] + b * X, np.outer(X, Y)).sum(),
    "masked": lambda b: (np.eye(12) * compute_normal_logp(b * X, Y[:, None])).sum(),
    "diagonal": lambda b: pt.diagonal(compute_normal_logp(b * X, Y[:, None])).sum(),
}


def build_potential(term):
    with pm.Model() as model:
        pm.Potential("fit", term(pm.Normal("slope", 1, 3)))
    return model


@pytest.mark.parametrize("name", BROADCASTS)
def test_broadcast_in_a_potential(name, assert_finding):
    model = build_potential(BROADCASTS[name])
    assert_finding(model, "broadcast", "fit", "error", "(12, 1)", "(12,)", "ravel")


@pytest.mark.parametrize("name", DELIBERATE_MATRICES)
def test_deliberate_matrices_are_not_broadcast_errors(name, lint_strictly):
    assert lint_strictly(build_potential(DELIBERATE_MATRICES[name])) == []


@pytest.mark.parametrize("wrap", [lambda name, values: values, pm.Data])
def test_broadcast_in_observed_data(wrap, assert_finding):
    with pm.Model() as model:
        mu = pm.Normal("slope") * pm.Data("x", X)
        pm.Normal("y", mu, 0.7, observed=wrap("response", Y[:, None]))
    assert_finding(model, "broadcast", "y", "error", "(12, 1)", "(12, 12)")


def test_custom_distribution_is_checked_by_its_log_density(assert_finding):
    def build_model(logp):
        with pm.Model() as model:
            mu = pm.Normal("slope") * pm.Data("x", X)
            pm.CustomDist("y", mu, logp=logp, observed=pm.Data("response", Y[:, None]))
        return model

    assert_finding(build_model(lambda y, mu: -((y - mu) ** 2)), "broadcast", "y", "error")
    assert lint(build_model(lambda y, mu: -((y - mu.T) ** 2))) == []


def test_broadcast_is_found_without_allocating_the_matrix(assert_finding):
    x = np.linspace(0, 1, 200_000)
    model = build_potential(lambda b: compute_normal_logp(b * x, x[:, None]).sum())
    assert_finding(model, "broadcast", "fit", "error", "(200000, 1)")


def build_poisson(counts):
    with pm.Model() as model:
        pm.Poisson("y", pm.Gamma("rate", 2, 1), observed=pm.Data("counts", np.array(counts)))
    return model


def test_fractional_counts(assert_finding, lint_strictly):
    phrase = "0.9, 1.9, 2.9 are truncated to 0, 1, 2"
    assert_finding(build_poisson([0.9, 1.9, 2.9, 4]), "non-integer-data", "y", "error", phrase)
    assert_finding(build_poisson([3 - 1e-12, 4]), "non-integer-data", "y", "error")
    assert lint_strictly(build_poisson([0.0, 3 + 1e-12, 4])) == []


def build_ordinal(labels):
    with pm.Model() as model:
        ordered = pm.distributions.transforms.ordered
        cutpoints = pm.Normal("cutpoints", 0, 2, shape=2, transform=ordered, initval=[-1, 1])
        pm.OrderedLogistic("y", pm.Normal("slope") * X, cutpoints, observed=labels)
    return model


def test_one_based_labels(assert_finding, lint_strictly):
    phrases = "must be 0 to 2, and are 1 to 3", "Subtract 1"
    assert_finding(build_ordinal(COUNTS % 3 + 1), "out-of-support", "y", "error", *phrases)
    assert lint_strictly(build_ordinal(COUNTS % 3)) == []


def compute_custom_logp(value, rate):
    return pt.switch(value > 2, -rate * value, -np.inf)


# Each likelihood of a positive parameter, with valid data and with one invalid value.
SUPPORTS = {
    "poisson": (lambda s, y: pm.Poisson("y", s, observed=y), [0, 3], -1),
    "binomial": (lambda s, y: pm.Binomial("y", 7, logit_p=s, observed=y), [0, 7], 8),
    "bernoulli": (lambda s, y: pm.Bernoulli("y", logit_p=s, observed=y), [0, 1], 2),
    "negative binomial": (lambda s, y: pm.NegativeBinomial("y", s, 2, observed=y), [0, 9], -3),
    "zero-inflated": (lambda s, y: pm.ZeroInflatedPoisson("y", 0.4, s, observed=y), [0, 3], -2),
    "lognormal": (lambda s, y: pm.LogNormal("y", 0, s, observed=y), [1e-9, 3], 0),
    "exponential": (lambda s, y: pm.Exponential("y", s, observed=y), [0, 3], -0.5),
    "gamma": (lambda s, y: pm.Gamma("y", s, 2, observed=y), [1e-9, 3], 0),
    "beta": (lambda s, y: pm.Beta("y", 2, s, observed=y), [0.01, 0.99], 1),
    "normal": (lambda s, y: pm.Normal("y", 0, s, observed=y), [-1e200, 3], np.inf),
    "free bound": (lambda s, y: pm.Uniform("y", 0, s, observed=y), [0.1, 500], -1),
    "truncated": (lambda s, y: pm.TruncatedNormal("y", s, 2, upper=4, observed=y), [-3, 4], 5),
    "censored": (lambda s, y: pm.Censored("y", pm.Normal.dist(s), None, 4, observed=y), [1, 4], 5),
    "custom": (lambda s, y: pm.CustomDist("y", s, logp=compute_custom_logp, observed=y), [3], 1.5),
}


@pytest.mark.parametrize("name", SUPPORTS)
def test_support_of_each_family(name, assert_finding, lint_strictly):
    declare, valid, invalid = SUPPORTS[name]
    with pm.Model() as correct:
        declare(pm.HalfNormal("s", 2), np.array(valid))
    with pm.Model() as defective:
        declare(pm.HalfNormal("s", 2), np.array([*valid, invalid]))
    assert lint_strictly(correct) == []
    assert_finding(defective, "out-of-support", "y", "error", f": {invalid}.")


def test_multinomial_rows_must_sum_to_n(assert_finding):
    with pm.Model() as model:
        pm.Multinomial("y", 6, pm.Dirichlet("p", np.ones(3)), observed=[[1, 2, 3], [1, 2, 4]])
    assert_finding(model, "out-of-support", "y", "error", "1 of the 2", "[1 2 4]")


def test_support_that_depends_on_a_parameter_is_not_an_error(lint_strictly):
    with pm.Model() as model:
        pm.Binomial("count", pm.Poisson("n", 3), 0.5, observed=[40, 2])
        pm.Pareto("size", 2, pm.HalfNormal("minimum", 50), observed=[0.001, 3])
        pm.Potential("constraint", pt.switch(pm.Normal("x") > 30, 0, -np.inf))
        pm.Bernoulli("saturated", pt.sigmoid(pm.Normal("b") * 1e6), observed=[0, 1])
    assert lint_strictly(model) == []


def test_potential_on_data_outside_the_support(assert_finding):
    model = build_potential(lambda b: pm.logp(pm.LogNormal.dist(b), Y).sum())
    assert_finding(model, "out-of-support", "fit", "error")


INCOMPLETE = np.where(np.isin(np.arange(12), [2, 7]), np.nan, Y)


@pytest.mark.parametrize("family", [pm.Normal, pm.Poisson])
def test_nan_through_observe(family, assert_finding):
    with pm.Model() as model:
        family("y", pm.HalfNormal("mu"), shape=12)
    data = pt.as_tensor(COUNTS + 0 * INCOMPLETE).astype(model["y"].dtype)
    assert_finding(pm.observe(model, {"y": data}), "missing-data", "y", "error", "2 of", "2, 7")


def test_nan_in_a_predictor_or_a_potential(assert_finding):
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=pm.Normal("slope") * INCOMPLETE, observed=COUNTS % 2)
    assert_finding(model, "missing-data", "y", "error", "index 2, 7")
    model = build_potential(lambda b: compute_normal_logp(b * X, INCOMPLETE).sum())
    assert_finding(model, "missing-data", "fit", "error", "index 2, 7")


def test_imputed_or_masked_nan_is_not_an_error(lint_strictly):
    with pm.Model() as model:
        slope, is_missing = pm.Normal("slope"), np.isnan(INCOMPLETE)
        pm.Normal("imputed", slope * X, observed=INCOMPLETE)
        pm.Potential("masked", pt.switch(is_missing, 0, compute_normal_logp(slope, INCOMPLETE)))
        pm.Normal("indexed", (slope * INCOMPLETE)[~is_missing], observed=Y[~is_missing])
    assert lint_strictly(model) == []


def test_independent_defects_are_all_reported():
    with build_poisson([0.5, 2]) as model:
        pm.LogNormal("z", model["rate"], observed=[-1, 2])
    assert [finding.code for finding in lint(model)] == ["non-integer-data", "out-of-support"]
