"""The rules on identification: each detection beside correct models that resemble it."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pymc.distributions.transforms import ordered

pytestmark = pytest.mark.filterwarnings("ignore")
RNG = np.random.default_rng(0)
X, W, Y = RNG.normal(size=(3, 40))
GROUP = np.arange(40) % 8
MATRIX = RNG.normal(size=(15, 4))


def declare_mixture(mu, count):
    sigma = pm.HalfNormal("sigma", 2, shape=count)
    pm.NormalMixture("y", pm.Dirichlet("w", np.ones(count)), mu, sigma, observed=Y)


def declare_latent_labels(mu, count):
    z = pm.Categorical("z", pm.Dirichlet("w", np.ones(count)), shape=40)
    pm.Normal("y", mu[z], pm.HalfNormal("sigma", 2), observed=Y)


def declare_log_sum_exp(mu, count):
    terms = pm.logp(pm.Normal.dist(mu, 0.7), Y[:, None])
    pm.Potential("y", pt.logsumexp(pt.log(pm.Dirichlet("w", np.ones(count))) + terms, axis=1))


def declare_regression_mixture(mu, count):
    beta = pm.Normal("beta", shape=count)  # Shared by the components, though of the same length.
    mean = mu + (np.vander(X, count + 1)[:, :-1] @ beta)[:, None]
    pm.NormalMixture("y", pm.Dirichlet("w", np.ones(count)), mean, 0.7, observed=Y)


def declare_hidden_markov(mu, count):
    emission = pm.logp(pm.Normal.dist(mu, 0.7), Y[:10, None])
    forward = pytensor.scan(
        lambda current, previous, log_p: current + pt.logsumexp(previous[:, None] + log_p, axis=0),
        sequences=[emission[1:]],
        outputs_info=[emission[0]],
        non_sequences=[pt.log(pm.Dirichlet("p", np.ones((count, count))))],
        return_updates=False,
    )
    pm.Potential("y", pt.logsumexp(forward[-1]))


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize(
    "declare",
    [
        declare_mixture,
        declare_latent_labels,
        declare_log_sum_exp,
        declare_regression_mixture,
        declare_hidden_markov,
    ],
)
def test_exchangeable_components(declare, count, assert_finding, lint_strictly):
    def build_model(mean=0, **options):
        with pm.Model() as model:
            declare(pm.Normal("mu", mean, 3, shape=count, **options), count)
        return model

    assert_finding(build_model(), "label-switching", "mu", "warning", "ordered")
    assert lint_strictly(build_model(transform=ordered)) == []
    assert lint_strictly(build_model(mean=np.arange(count))) == []


@pytest.mark.parametrize("second_count", [2, 5])
def test_components_as_separate_variables(second_count, lint_strictly):
    with pm.Model() as model:
        weight = pm.Beta("weight", 2, second_count)
        components = [
            pm.Normal.dist(pm.Normal(f"mu{k}", 0, 3), pm.HalfNormal(f"sigma{k}")) for k in (1, 2)
        ]
        pm.Mixture("y", [weight, 1 - weight], components, observed=Y)
    expected = [("label-switching", "mu1")] if second_count == 2 else []
    assert [(x.code, x.variable) for x in lint_strictly(model)] == expected


def test_components_that_are_identified_in_other_ways(lint_strictly):
    with pm.Model() as constrained:
        mu = pm.Normal("mu", 0, 3, shape=2)
        pm.Potential("order", pt.switch(mu[0] < mu[1], 0, -np.inf))
        declare_mixture(mu, 2)
    with pm.Model() as sorted_means:
        declare_mixture(pt.sort(pm.Normal("mu", 0, 3, shape=2)), 2)
    with pm.Model() as fixed_weights:
        pm.NormalMixture("y", [0.2, 0.8], pm.Normal("mu", 0, 3, shape=2), 1, observed=Y)
    with pm.Model() as empty_groups:
        rate = pm.Gamma("rate", 2, 1, shape=4)
        pm.ZeroInflatedPoisson("y", 0.7, rate[[2, 3]], observed=[4, 4])
    for model in (constrained, sorted_means, fixed_weights, empty_groups):
        assert lint_strictly(model) == []


def build_regression(design, prior=lambda name, **shape: pm.Normal(name, 0, 2, **shape)):
    with pm.Model() as model:
        mu = prior("intercept") + design @ prior("beta", shape=design.shape[1])
        pm.Normal("y", mu, pm.HalfNormal("sigma"), observed=Y[: len(design)])
    return model


def test_collinear_columns_are_named(assert_finding):
    design = np.column_stack([X, W, 1.8 * X + 32])
    phrase = "intercept, beta[0], beta[2] are collinear"
    assert_finding(build_regression(design), "non-identified", "beta", "warning", phrase)
    model = build_regression(design, pm.Flat)
    assert_finding(model, "non-identified", "beta", "error", phrase, "improper")


def test_collinear_scalar_coefficients_under_a_link(assert_finding):
    with pm.Model() as model:
        eta = pm.Normal("a") * X + pm.Normal("b") * W + pm.Normal("c") * pm.Data("x2", 2 * X)
        pm.Bernoulli("y", logit_p=eta, observed=Y > 0)
    assert_finding(model, "non-identified", "c", "warning", "a, c are collinear")


def test_dummy_variable_trap(assert_finding, lint_strictly):
    indicators = np.eye(4)[GROUP % 4]
    assert_finding(build_regression(indicators), "non-identified", "beta", "warning")
    assert lint_strictly(build_regression(indicators[:, 1:], pm.Flat)) == []


def test_group_effects_beside_an_intercept(assert_finding, lint_strictly):
    def build_model(declare_effect):
        with pm.Model() as model:
            pm.Normal("y", pm.Normal("intercept", 0, 10) + declare_effect()[GROUP], observed=Y)
        return model

    vague = build_model(lambda: pm.Normal("effect", 0, 10, shape=8))
    assert_finding(vague, "non-identified", "effect", "warning", "ZeroSumNormal")
    for declare_effect in (
        lambda: pm.Normal("effect", 0, 1, shape=8),
        lambda: pm.Normal("effect", 0, pm.HalfNormal("tau", 10), shape=8),
        lambda: pm.Normal("z", 0, 10, shape=8) * pm.HalfNormal("tau"),
        lambda: pm.ZeroSumNormal("effect", 10, shape=8),
    ):
        assert lint_strictly(build_model(declare_effect)) == []


def test_identified_designs(lint_strictly):
    correlated = np.column_stack([X, X + 1e-4 * W, np.zeros(40)])
    for design in (correlated, *(np.vander(X + 50, k)[:, :-1] for k in (4, 8, 12))):
        assert lint_strictly(build_regression(design, pm.Flat)) == []
    assert lint_strictly(build_regression(MATRIX.T)) == []
    with build_regression(np.column_stack([X, X]), pm.Flat) as penalized:
        pm.Potential("ridge", -(penalized["beta"] ** 2).sum())
    assert lint_strictly(penalized) == []
    with pm.Model() as nonlinear:
        a, b = pm.Flat("a"), pm.Flat("b")
        pm.Normal("y", (a + b) * X + pt.exp(a) * W, observed=Y)
    assert lint_strictly(nonlinear) == []
    with pm.Model() as summed_hyperparameters:
        pm.Normal("y", pm.Normal("mu", pm.Normal("a") + pm.Normal("b")), observed=Y)
    assert lint_strictly(summed_hyperparameters) == []


def test_sign_symmetry(assert_finding, lint_strictly):
    def build_model(declare_slope):
        with pm.Model() as model:
            difficulty = pm.Normal("b", pm.Normal("mu_b"), 1, shape=4)
            eta = declare_slope("a", shape=4) * (pm.Normal("theta", shape=(15, 1)) - difficulty)
            pm.Bernoulli("y", logit_p=eta, observed=MATRIX > 0)
        return model

    phrase = "Negating mu_b and b and a and theta"
    assert_finding(build_model(pm.Normal), "non-identified", "mu_b", "warning", phrase)
    assert lint_strictly(build_model(pm.HalfNormal)) == []
    assert lint_strictly(build_model(lambda name, shape: pm.Normal(name, 1, shape=shape))) == []


def test_even_function_of_a_variable(assert_finding, lint_strictly):
    with pm.Model() as squared:
        pm.Normal("y", pm.Normal("root", 0, 2) ** 2, observed=Y)
    assert_finding(squared, "non-identified", "root", "warning", "Negating root")
    with pm.Model() as symmetric_data:
        pm.Normal("y", pm.Normal("mu"), observed=[-1, 1])
        pm.Potential("prior", -(pm.Flat("x") ** 2))
    assert lint_strictly(symmetric_data) == []


def test_rotation_symmetry(assert_finding, lint_strictly):
    with pm.Model() as latent:
        loadings = pm.Normal("loadings", shape=(4, 2))
        pm.Normal("y", pm.Normal("factors", shape=(15, 2)) @ loadings.T, 0.5, observed=MATRIX)
    assert_finding(latent, "non-identified", "loadings", "warning", "Rotating loadings and factors")

    def build_marginal(declare_loadings):
        with pm.Model() as model:
            loadings = declare_loadings()
            pm.MvNormal("y", np.zeros(4), loadings @ loadings.T + np.eye(4), observed=MATRIX)
        return model

    free = build_marginal(lambda: pm.Normal("loadings", shape=(4, 2)))
    assert_finding(free, "non-identified", "loadings", "warning", "Rotating", "lower triangular")
    triangular = build_marginal(
        lambda: (
            np.tri(4, 2, -1) * pm.Normal("lower", shape=(4, 2))
            + np.eye(4, 2) * pm.HalfNormal("diagonal", shape=2)
        )
    )
    assert lint_strictly(triangular) == []


def build_tied_mixture(declare_scale, tie_count=8, kind="mixture"):
    data = np.concatenate([np.full(tie_count, 2.5), Y[tie_count:]])
    with pm.Model() as model:
        mu, sigma = pm.Normal("mu", [0, 1], 3, transform=ordered), declare_scale()
        if kind == "mixture":
            pm.NormalMixture("y", [0.4, 0.6], mu, sigma, observed=data)
        elif kind == "labels":
            z = pm.Bernoulli("z", 0.4, shape=40)
            pm.Normal("y", mu[z], sigma[z], observed=data)
        else:
            pm.Potential("y", pt.logsumexp(pm.logp(pm.Normal.dist(mu, sigma), data[:, None]), 1))
    return model


@pytest.mark.parametrize("kind", ["mixture", "labels", "potential"])
def test_scale_that_collapses_on_ties(kind, assert_finding):
    model = build_tied_mixture(lambda: pm.HalfNormal("sigma", 2, shape=2), kind=kind)
    severity = "warning" if kind == "potential" else "error"
    assert_finding(model, "degenerate-likelihood", "sigma", severity, "8 of the 40", "tied at 2.5")


@pytest.mark.parametrize(
    ("declare_scale", "tie_count", "severities"),
    [
        (lambda: pm.HalfNormal("sigma", 2, shape=2), 1, []),
        (lambda: pm.HalfNormal("sigma", 2, shape=2), 2, ["warning"]),
        # s^(a - 1) s^-(m - 1) is integrable at 0 only if a > m - 1.
        (lambda: pm.Gamma("sigma", 7, 3, shape=2), 8, ["error"]),
        (lambda: pm.Gamma("sigma", 7.1, 3, shape=2), 8, []),
        (lambda: pt.sqrt(pm.Gamma("variance", 3.5, 3, shape=2)), 8, ["error"]),
        (lambda: pt.sqrt(pm.Gamma("variance", 3.6, 3, shape=2)), 8, []),
        (lambda: pm.HalfCauchy("precision", 2, shape=2) ** -0.5, 8, ["error"]),
        (lambda: pm.Gamma("precision", 1, 1, shape=2) ** -0.5, 8, []),
        (lambda: pm.LogNormal("sigma", 0, 10, shape=2), 8, []),
        (lambda: pm.InverseGamma("sigma", 2, 1, shape=2), 8, []),
        (lambda: pm.Uniform("sigma", 0.1, 5, shape=2), 8, []),
        (lambda: 0.05 + pm.HalfNormal("sigma", 2, shape=2), 8, []),
        (lambda: pm.HalfNormal("sigma", 2), 8, []),
    ],
)
def test_prior_decides_whether_ties_are_degenerate(
    declare_scale, tie_count, severities, lint_strictly
):
    findings = lint_strictly(build_tied_mixture(declare_scale, tie_count))
    assert [finding.severity for finding in findings] == severities


def test_ties_are_harmless_where_no_component_can_isolate_them(lint_strictly):
    data = np.where(GROUP < 2, 2.5, Y)
    with pm.Model() as change_point:
        regime = (np.arange(40) > pm.DiscreteUniform("change", 5, 35)).astype(int)
        mu, sigma = pm.Normal("mu", [0, 1]), pm.HalfNormal("sigma", shape=2)
        pm.Normal("y", mu[regime], sigma[regime], observed=data)
    with build_tied_mixture(lambda: pm.HalfNormal("sigma", 2, shape=2)) as calibrated:
        pm.Normal("calibration", 0, calibrated["sigma"], observed=[0.4, -0.9])
    with pm.Model() as fixed_locations:
        pm.NormalMixture("y", [0.4, 0.6], [0, 1], pm.HalfNormal("sigma", shape=2), observed=data)
    for model in (change_point, calibrated, fixed_locations):
        assert lint_strictly(model) == []
