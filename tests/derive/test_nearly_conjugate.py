"""Models that look conjugate and are not give a correct posterior or `NoExactPosterior`."""

from dataclasses import replace

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from derive.brute import GridPosterior, assert_moments, build_nodes, build_states
from pymc.distributions import transforms
from scipy import stats

import truepost as tp
from truepost import derive
from truepost.derive.symbolic import elementwise
from truepost.errors import ImproperPosterior

Y = np.array([0.3, -0.9, 1.2, 0.4, -0.2])
REAL_AXIS, POSITIVE_AXIS = build_nodes(-14, 14, 600), build_nodes(0, 14, 300)


def compute_normal_log_likelihood(mean, sd=1.5):
    return stats.norm.logpdf(Y, mean, sd).sum(1)


def declare_likelihood(mean, sd=1.5):
    pm.Normal("y", mean, sd, observed=Y)


# Options of the prior N(0.5, 2), the rest of the model, its log density, and where that is smooth.
NEARLY_CONJUGATE = {
    "almost linear": (
        {},
        lambda x: declare_likelihood(x + 1e-3 * x**2),
        lambda x: compute_normal_log_likelihood(x + 1e-3 * x**2),
        REAL_AXIS,
    ),
    "almost normal": (
        {},
        lambda x: pm.StudentT("y", 300, mu=x, observed=Y),
        lambda x: stats.t.logpdf(Y, 300, x).sum(1),
        REAL_AXIS,
    ),
    "in mean and scale": (
        {},
        lambda x: declare_likelihood(x, pt.exp(x / 3)),
        lambda x: compute_normal_log_likelihood(x, np.exp(x / 3)),
        REAL_AXIS,
    ),
    "a scale with no bound": (
        {},
        lambda x: declare_likelihood(0, x),
        lambda x: compute_normal_log_likelihood(0, x),
        POSITIVE_AXIS,
    ),
    "a potential that truncates": (
        {},
        lambda x: (declare_likelihood(x), pm.Potential("cut", pt.switch(x > 0, 0, -np.inf))),
        compute_normal_log_likelihood,
        POSITIVE_AXIS,
    ),
    "a potential that truncates by a log": (
        {},
        lambda x: (declare_likelihood(x), pm.Potential("cut", pt.log(x > 0))),
        compute_normal_log_likelihood,
        POSITIVE_AXIS,
    ),
    "a potential that tilts": (
        {},
        lambda x: (declare_likelihood(x), pm.Potential("tilt", 2 * x)),
        lambda x: compute_normal_log_likelihood(x) + 2 * x[:, 0],
        REAL_AXIS,
    ),
    "a potential that widens": (
        {},
        lambda x: (declare_likelihood(x), pm.Potential("wide", x**2 / 2)),
        lambda x: compute_normal_log_likelihood(x) + x[:, 0] ** 2 / 2,
        REAL_AXIS,
    ),
    "a transform that truncates": (
        {"transform": transforms.log},
        declare_likelihood,
        compute_normal_log_likelihood,
        POSITIVE_AXIS,
    ),
    "an interval that truncates": (
        {"transform": transforms.Interval(-0.2, 1)},
        declare_likelihood,
        compute_normal_log_likelihood,
        build_nodes(-0.2, 1),
    ),
    "a rescaled likelihood": (
        {},
        lambda x: pm.Normal("y", x, 1.5, observed=Y, total_size=40),
        lambda x: 8 * compute_normal_log_likelihood(x),
        REAL_AXIS,
    ),
}


@pytest.mark.parametrize("name", NEARLY_CONJUGATE)
def test_nearly_conjugate_normal_mean(name):
    options, declare, log_likelihood, axis = NEARLY_CONJUGATE[name]
    with pm.Model() as model:
        declare(pm.Normal("x", 0.5, 2, **options))
    prior = stats.norm(0.5, 2)
    supports = {"a transform that truncates": (0, np.inf), "an interval that truncates": (-0.2, 1)}
    log_mass = np.log(np.diff(prior.cdf(supports.get(name, (-np.inf, np.inf)))))
    grid = GridPosterior(lambda x: prior.logpdf(x) - log_mass + log_likelihood(x[:, None]), x=axis)
    grid.assert_matches(tp.exact(model), 1e-5)


@pytest.mark.parametrize(
    ("link", "upper"),
    [
        (lambda p: p / 2, 1),
        (lambda p: 2 * p, 0.5),
        (lambda p: 0.1 + 0.8 * p, 1),
        (lambda p: 1 - p**2, 1),
    ],
)
def test_nearly_conjugate_beta(link, upper):
    with pm.Model() as model:
        pm.Binomial("y", 9, link(pm.Beta("x", 2, 5)), observed=6)
    grid = GridPosterior(
        lambda x: stats.beta.logpdf(x, 2, 5) + stats.binom.logpmf(6, 9, link(x)),
        x=build_nodes(0, upper),
    )
    grid.assert_matches(tp.exact(model), 1e-5)


def test_prior_only_variable_keeps_transform_support():
    with pm.Model() as model:
        pm.Gamma("x", 3, 2, default_transform=transforms.Interval(1, 2))
    prior = stats.gamma(3, scale=0.5)
    log_mass = np.log(prior.cdf(2) - prior.cdf(1))
    GridPosterior(lambda x: prior.logpdf(x) - log_mass, x=build_nodes(1, 2)).assert_matches(
        tp.exact(model)
    )


def test_ordered_transform_couples_elements():
    with pm.Model() as model:
        pm.Normal("x", 1, 2, shape=2, transform=transforms.ordered, initval=[0, 1])
    mean, sd = 1 + np.array([-2, 2]) / np.sqrt(np.pi), np.full(2, 2 * np.sqrt(1 - 1 / np.pi))
    assert_moments(tp.exact(model), "x", mean, sd, 1e-5)


def test_parameter_used_as_an_index():
    with pm.Model() as model:
        z = pm.Categorical("z", [0.2, 0.5, 0.3])
        declare_likelihood(pm.Normal("mu", [-1, 0.5, 3], 0.8)[z])
    fits = [
        stats.multivariate_normal(np.full(5, m), 2.25 * np.eye(5) + 0.64).logpdf(Y)
        for m in (-1, 0.5, 3)
    ]
    posterior, grid = (
        tp.exact(model),
        GridPosterior(lambda z: np.log([0.2, 0.5, 0.3]) + fits, z=build_states(range(3))),
    )
    grid.assert_matches(posterior)
    prior, variance = np.array([-1, 0.5, 3]), 1 / (1 / 0.64 + 5 / 2.25)
    means = np.where(np.eye(3), variance * (prior / 0.64 + Y.sum() / 2.25), prior)
    assert_moments(
        posterior, "mu", *grid.compute_moments(means, np.where(np.eye(3), variance, 0.64))
    )


def test_product_of_two_normals_is_gaussian_in_only_one():
    with pm.Model() as model:
        declare_likelihood(pm.Normal("a", 1, 0.7) * pm.Normal("b", -0.5, 1.2))

    def compute_log_density(a, b):
        return (
            stats.norm.logpdf(a, 1, 0.7)
            + stats.norm.logpdf(b, -0.5, 1.2)
            + compute_normal_log_likelihood((a * b)[:, None])
        )

    GridPosterior(compute_log_density, a=build_nodes(-4, 6), b=build_nodes(-9, 8)).assert_matches(
        tp.exact(model), 1e-5
    )


def declare_collapsing_hierarchy():
    tau = pm.HalfFlat("tau")
    pm.Potential("prior", -pt.log(tau))
    declare_likelihood(pm.Normal("theta", pm.Flat("mu"), tau, shape=5))


IMPROPER = {
    "unused": lambda: (pm.Flat("lonely"), declare_likelihood(pm.Normal("mu"))),
    "collinear": lambda: declare_likelihood(pm.Flat("a") + pm.Flat("b"), pm.HalfNormal("sigma")),
    "one point": lambda: pm.Normal("y", pm.Flat("mu"), pm.HalfFlat("sigma"), observed=[1.2]),
    "separated": lambda: pm.Bernoulli("y", logit_p=pm.Flat("b") * Y, observed=Y > 0),
    "no successes": lambda: pm.Potential("prior", -pt.log(pm.Uniform("p", 0, 1))),
    "shrinking groups": declare_collapsing_hierarchy,
    "plateau": lambda: pm.StudentT("y", nu=pm.HalfFlat("nu"), sigma=0.8, observed=Y),
}


@pytest.mark.parametrize("name", IMPROPER)
def test_improper_posterior_raises(name):
    with pm.Model() as model:
        IMPROPER[name]()
    with pytest.raises(ImproperPosterior, match="improper"):
        tp.exact(model)


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (
            lambda: pm.Normal(
                "y", pm.Normal("mu"), observed=pm.Minibatch(Y, batch_size=2), total_size=5
            ),
            "y is stochastic",
        ),
        (lambda: pm.Exponential("y", pm.Gamma("rate", 2, 1), observed=Y), "density of y is zero"),
        (lambda: pm.Uniform("y", -1, pm.Uniform("top", 0, 1), observed=Y), "density of y is zero"),
        (lambda: pm.Uniform("y", a := pm.Normal("a"), a + 2, observed=Y), "No value of a"),
        (
            lambda: pm.Binomial("y", pm.Poisson("n", 9, shape=2).sum(), 0.4, observed=3),
            "too many values of n",
        ),
        (
            lambda: pm.Censored(
                "y", pm.Normal.dist(pm.Normal("mu")), 0, None, observed=[0, 1.2, np.nan]
            ),
            "y_unobserved .* has a point mass",
        ),
        (lambda: pm.HurdleGamma("new", 0.3, alpha=2, beta=3, default_transform=None), "point mass"),
        (
            lambda: pm.Poisson("y", pt.exp(pm.Normal("b", shape=6).sum()), observed=3),
            r"b enters through `exp\(sum\(b\)\)` in the density of y",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:Data in y contains missing values")
def test_error_message_names_the_cause(declare, message):
    with pm.Model() as model:
        declare()
    with pytest.raises(tp.NoExactPosterior, match=message):
        tp.exact(model)


def test_model_without_free_variables_raises_input_error():
    with pytest.raises(tp.InputError, match="no free variables"):
        derive.exact(pm.Model())


def test_verification_rejects_incorrect_family(monkeypatch):
    beta, *others = derive.FAMILIES
    swapped = replace(beta, law=lambda k: beta.law(replace(k, a=k.b, b=k.a)))
    monkeypatch.setattr("truepost.derive.conditionals.conjugate.FAMILIES", [swapped, *others])
    with pm.Model() as model:
        pm.Binomial("y", 9, pm.Beta("x", 2, 5), observed=5)
    with pytest.raises(tp.NoExactPosterior, match="failed verification"):
        tp.exact(model)


def test_verification_rejects_rule_that_is_incorrect_in_the_tail(monkeypatch):
    monkeypatch.setitem(elementwise.RULES, "Clip", lambda basis, x, low, high: x)
    with pm.Model() as model:
        declare_likelihood(pt.clip(pm.Normal("x", 0.5, 2), -6, 6))
    with pytest.raises(tp.NoExactPosterior, match="failed verification"):
        tp.exact(model)
