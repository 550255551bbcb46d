"""Quadrature by group and sums over unbounded counts, against sums on fixed grids."""

import numpy as np
import pymc as pm
import pytest
from derive.brute import GridPosterior, assert_moments, build_nodes
from scipy import special, stats

import truepost as tp
from truepost import derive
from truepost.derive.conditionals.groups import kernels
from truepost.derive.conditionals.groups.conditional import Grouped
from truepost.derive.derivation import Derivation
from truepost.graph.model_graph import ModelGraph

GROUP = np.repeat(np.arange(7), [1, 2, 2, 3, 5, 8, 20])
X = np.random.default_rng(1).normal(size=GROUP.size)
BINARY = np.random.default_rng(2).binomial(1, special.expit(0.9 * GROUP % 3 - 1 + X))
COUNTS = np.random.default_rng(3).poisson(np.exp(0.8 * (GROUP % 3) + 0.3 * X))


class GroupGrid:
    """The posterior of one outer scalar and of one effect in each group, on a product grid.

    `log_terms(outer, effect, group)` takes arrays shaped (outer node, 1) and (effect node,).
    """

    def __init__(self, log_prior, log_terms, group_count, outer, effect):
        self.values = effect[0]
        with np.errstate(all="ignore"):
            logs = [log_terms(outer[0][:, None], effect[0], g) for g in range(group_count)]
        logs = np.array(logs) + np.log(effect[1])
        log_mass = special.logsumexp(logs, axis=2).sum(axis=0)
        self.outer = GridPosterior(lambda outer: log_prior(outer) + log_mass, outer=outer)
        self.probabilities = self.outer.weights @ special.softmax(logs, axis=2)

    def assert_matches(self, posterior, outer_name, effect_name):
        assert posterior.method == "quadrature" and posterior.error < 5e-4
        difference = abs(posterior.log_evidence - self.outer.log_evidence)
        assert difference < 2 * posterior.log_evidence_error + 1e-5
        moments = self.outer.compute_moments(self.outer.points["outer"])
        assert_moments(posterior, outer_name, *moments, 5e-4)
        mean = self.probabilities @ self.values
        sd = np.sqrt(self.probabilities @ self.values**2 - mean**2)
        assert_moments(posterior, effect_name, mean, sd, 5e-4)

    def assert_draws_match(self, draws, is_discrete=False):
        """Each CDF is within 2.6 / sqrt(n). By the DKW bound, 3e-6 of correct ones are not."""
        cdf = self.probabilities.cumsum(axis=1) - (not is_discrete) * self.probabilities / 2
        empirical = [np.searchsorted(np.sort(x), self.values, "right") for x in draws.T]
        np.testing.assert_allclose(
            np.divide(empirical, len(draws)), cdf, atol=2.6 / len(draws) ** 0.5
        )


def find_grouped(model):
    derivation = Derivation(ModelGraph(model), is_greedy=True)
    parts = derivation.partition.iterate_parts(derivation.messages)
    return [x for part in parts for x in part.conditionals if isinstance(x, Grouped)]


def sum_rows(log_likelihood, offset, y, group):
    """For each element of `offset`, the sum over one group's rows of the log likelihood."""
    rows = group == GROUP
    return log_likelihood(y[rows], offset[..., None] + 0.7 * X[rows]).sum(axis=-1)


def compute_logistic(y, eta):
    return special.log_expit((2 * y - 1) * eta)


def build_logistic(y, scale, z=lambda: pm.Normal("z", shape=7)):
    with pm.Model() as model:
        effect = pm.HalfNormal("sigma", scale) * z()
        pm.Bernoulli("y", logit_p=effect[GROUP] + 0.7 * X, observed=y)
    return model


@pytest.mark.parametrize(
    ("y", "scale"),
    [(BINARY, 1.5), (BINARY, 1e-4), (GROUP % 2, 8.0)],
    ids=["typical", "scale near zero", "separated groups"],
)
def test_logistic_intercepts(y, scale):
    grid = GroupGrid(
        lambda sigma: stats.halfnorm.logpdf(sigma, 0, scale),
        lambda sigma, z, g: stats.norm.logpdf(z) + sum_rows(compute_logistic, sigma * z, y, g),
        7,
        build_nodes(0, 7 * scale, 60),
        build_nodes(-7.5, 7.5, 1500),
    )
    posterior = tp.exact(build_logistic(y, scale))
    grid.assert_matches(posterior, "sigma", "z")
    grid.assert_draws_match(posterior.sample(10_000, seed=1)["z"])
    assert "z: quadrature over 7 groups of 1" in posterior.explain()


def test_centered_effects_with_a_bounded_prior_and_any_likelihood():
    with pm.Model() as model:
        rate = pm.Gamma("rate", 6, 3)
        frailty = pm.Gamma("frailty", 2.5, rate, shape=7)
        pm.NegativeBinomial("y", mu=frailty[GROUP] * np.exp(0.7 * X), alpha=3.5, observed=COUNTS)

    def compute_log_likelihood(y, eta):
        return stats.nbinom.logpmf(y, 3.5, 3.5 / (3.5 + np.exp(eta)))

    grid = GroupGrid(
        lambda rate: stats.gamma.logpdf(rate, 6, scale=1 / 3),
        lambda rate, x, g: (
            stats.gamma.logpdf(x, 2.5, scale=1 / rate)
            + sum_rows(compute_log_likelihood, np.log(x), COUNTS, g)
        ),
        7,
        build_nodes(0.05, 8, 80),
        build_nodes(1e-5, 80, 900, log=True),
    )
    posterior = tp.exact(model)
    grid.assert_matches(posterior, "rate", "frailty")
    grid.assert_draws_match(posterior.sample(10_000, seed=1)["frailty"])


def test_both_sides_of_a_switch_on_an_integrated_scalar():
    with pm.Model() as model:
        alpha = pm.LogNormal("alpha", 1, 0.7)
        mu = pm.math.exp(pm.Normal("effect", 0.5, 0.8, shape=7)[GROUP] + 0.7 * X)
        pm.NegativeBinomial("y", mu=mu, alpha=alpha, observed=COUNTS)
    [grouped] = find_grouped(model)
    assert any(isinstance(x, kernels.BranchKernel) for x in grouped.blocks[0].density.kernels)

    def compute_log_terms(alpha, x, group):
        def compute_log_likelihood(y, eta):
            size = alpha[..., None]
            return stats.nbinom.logpmf(y, size, size / (size + np.exp(eta)))

        return stats.norm.logpdf(x, 0.5, 0.8) + sum_rows(compute_log_likelihood, x, COUNTS, group)

    grid = GroupGrid(
        lambda alpha: stats.lognorm.logpdf(alpha, 0.7, scale=np.e),
        compute_log_terms,
        7,
        build_nodes(0.2, 300, 50, log=True),
        build_nodes(-5, 6, 200),
    )
    grid.assert_matches(tp.exact(model), "alpha", "effect")
    # Above 1e10, PyMC's density is the Poisson one.
    x, weights = build_nodes(-5, 6, 200)
    poisson = [
        sum_rows(lambda y, eta: stats.poisson.logpmf(y, np.exp(eta)), x, COUNTS, g)
        for g in range(7)
    ]
    expected = np.log(np.exp(poisson - ((x - 0.5) / 0.8) ** 2 / 2) @ weights).sum()
    with np.errstate(all="ignore"):
        log_mass = grouped.compute_log_mass(np.array([[3.0], [1e11]]))[0]
    assert log_mass[1] == pytest.approx(expected, abs=1e-3)


def test_identical_groups_are_integrated_once_and_drawn_independently():
    y = np.repeat([0, 1, 2, 1], [40, 25, 15, 20])
    with pm.Model() as model:
        theta = pm.Normal("theta", pm.Normal("mu", 0.5, 2), 1.7, shape=100)
        pm.Binomial("y", 2, logit_p=theta, observed=y)
    [grouped] = find_grouped(model)
    assert sorted(grouped.blocks[0].multiplicity) == [15, 40, 45]
    grid = GroupGrid(
        lambda mu: stats.norm.logpdf(mu, 0.5, 2),
        lambda mu, x, g: (
            stats.norm.logpdf(x, mu, 1.7) + stats.binom.logpmf(y[g], 2, special.expit(x))
        ),
        100,
        build_nodes(-3, 1.5, 40),
        build_nodes(-14, 14, 700),
    )
    posterior = tp.exact(model)
    grid.assert_matches(posterior, "mu", "theta")
    draws = posterior.sample(4000, seed=1)
    grid.assert_draws_match(draws["theta"])
    # They share only `mu`, which gives a correlation under 0.01. Its standard error is 0.016.
    assert np.abs(np.corrcoef(draws["theta"].T)[0, 1:]).max() < 0.1


@pytest.mark.parametrize("dimension", [2, 3])
def test_random_slopes(dimension):
    design = np.c_[np.ones(GROUP.size), X, np.cos(3 * X)][:, :dimension]
    cholesky = np.array([[0.8, 0, 0], [0.3, 0.4, 0], [-0.2, 0.1, 0.3]])[:dimension, :dimension]
    with pm.Model() as model:
        effects = pm.Normal("z", shape=(7, dimension)) @ cholesky.T
        eta = pm.Normal("mu", 0.3, 0.6) + (effects[GROUP] * design).sum(axis=1)
        pm.Bernoulli("y", logit_p=eta, observed=BINARY)
    nodes, weights = special.roots_hermitenorm(16)
    indices = np.indices((16,) * dimension).reshape(dimension, -1)
    z, log_weights = nodes[indices], np.log(weights / weights.sum())[indices].sum(axis=0)
    mu = build_nodes(-3, 3, 32)
    rows = compute_logistic(BINARY[:, None], mu[0][:, None, None] + design @ cholesky @ z)
    logs = np.add.reduceat(rows, np.searchsorted(GROUP, range(7)), axis=1) + log_weights
    grid = GridPosterior(
        lambda mu: stats.norm.logpdf(mu, 0.3, 0.6) + special.logsumexp(logs, axis=2).sum(axis=1),
        mu=mu,
    )
    probabilities = np.tensordot(grid.weights, special.softmax(logs, axis=2), 1)
    mean = probabilities @ z.T
    sd = np.sqrt(probabilities @ z.T**2 - mean**2)
    posterior = tp.exact(model)
    grid.assert_matches(posterior, 1e-4)
    assert_moments(posterior, "z", mean, sd, 1e-3)
    draws = posterior.sample(2000, seed=1)["z"]
    np.testing.assert_allclose((draws.mean(axis=0) - mean) / sd, 0, atol=4.5 / 2000**0.5)
    np.testing.assert_allclose(draws.std(axis=0) / sd, 1, atol=4.5 / 4000**0.5)


def test_importance_sampling_states_the_error_of_the_marginal_likelihood():
    model = build_logistic(BINARY, 1.5)
    exact, sampled = tp.exact(model), derive.importance(model, seed=1)
    assert sampled.method == "importance sampling" and "groups of 1" in sampled.explain()
    assert 0 < sampled.log_evidence_error < 0.02
    assert abs(sampled.log_evidence - exact.log_evidence) < 4 * sampled.log_evidence_error
    assert_moments(sampled, "sigma", exact.mean("sigma"), exact.sd("sigma"), 4 * sampled.error)


def test_a_kink_takes_a_finer_rule():
    grid = GroupGrid(
        lambda sigma: stats.halfnorm.logpdf(sigma, 0, 1.5),
        lambda sigma, z, g: (
            stats.laplace.logpdf(z) + sum_rows(compute_logistic, sigma * z, BINARY, g)
        ),
        7,
        build_nodes(0, 10, 50),
        np.hstack([build_nodes(-20, 0, 300), build_nodes(0, 20, 300)]),
    )
    model = build_logistic(BINARY, 1.5, lambda: pm.Laplace("z", 0, 1, shape=7))
    posterior = derive.importance(model, seed=1)
    assert "groups of 1" in posterior.explain() and posterior.error < 0.02
    assert abs(posterior.log_evidence - grid.outer.log_evidence) < 4 * posterior.log_evidence_error
    grid.assert_draws_match(posterior.sample(4000, seed=1)["z"])


def build_student(nu):
    with pm.Model() as model:
        effect = pm.LogNormal("sigma", 0, 0.4) * pm.StudentT("z", nu=nu, shape=7)
        pm.Bernoulli("y", logit_p=effect[GROUP] + 0.7 * X, observed=BINARY)
    return model


def test_heavy_tailed_effects():
    t, weights = build_nodes(-16, 16, 800)
    grid = GroupGrid(
        lambda sigma: stats.lognorm.logpdf(sigma, 0.4),
        lambda sigma, z, g: stats.t.logpdf(z, 3) + sum_rows(compute_logistic, sigma * z, BINARY, g),
        7,
        build_nodes(0.1, 8, 40, log=True),
        (np.sinh(t), weights * np.cosh(t)),
    )
    grid.assert_matches(tp.exact(build_student(3)), "sigma", "z")
    # The first group has one observation, so one of its tails is the prior's.
    sd = tp.exact(build_student(2)).marginal("z").get_moment("sd")
    assert not np.isfinite(sd.filled(np.nan)[0]) and np.isfinite(sd[-1])
    with pytest.raises(tp.NoExactPosterior, match="group by group did not converge"):
        tp.exact(build_student(1))


def build_two_modes(noise):
    with pm.Model() as model:
        x = pm.Normal("x", 0.3, pm.LogNormal("scale", 0.5, 0.2), shape=6)
        pm.Normal("y", x**2, noise, observed=np.linspace(3, 5, 6))
    return model


def build_spike(width):
    with pm.Model() as model:
        mu = pm.Normal("mu", 0.4, 0.3)
        x = pm.NormalMixture("x", [0.3, 0.7], [mu + 0.37, mu], [width, 1.5], shape=7)
        pm.Bernoulli("y", logit_p=x[GROUP], observed=BINARY)
    return model


def test_a_second_mode_nearby_is_integrated():
    y = np.linspace(3, 5, 6)
    grid = GroupGrid(
        lambda scale: stats.lognorm.logpdf(scale, 0.2, scale=np.exp(0.5)),
        lambda scale, x, g: stats.norm.logpdf(x, 0.3, scale) + stats.norm.logpdf(y[g], x**2, 2.0),
        6,
        build_nodes(0.5, 6, 50),
        build_nodes(-5, 5, 900),
    )
    posterior = tp.exact(build_two_modes(2.0))
    grid.assert_matches(posterior, "scale", "x")
    grid.assert_draws_match(posterior.sample(10_000, seed=1)["x"])


@pytest.mark.parametrize(
    "build",
    [lambda: build_two_modes(0.03), lambda: build_two_modes(1e-4), lambda: build_spike(1e-5)],
    ids=["two modes", "two narrow modes", "spike"],
)
def test_multimodal_groups_are_refused(build):
    with pytest.raises(tp.NoExactPosterior, match="group by group did not converge"):
        tp.exact(build())


def test_a_flat_prior_under_separation_is_not_given_a_posterior():
    with pm.Model() as model:
        effect = pm.Normal("effect", 0, 0.8, shape=7)
        pm.Bernoulli("y", logit_p=pm.Flat("slope") * X + effect[GROUP], observed=X > 0)
    with pytest.raises(tp.NoExactPosterior):
        tp.find_reference(model, seed=1)


def test_a_wrong_kernel_fails_verification(monkeypatch):
    monkeypatch.setattr(kernels.SquareKernel, "_apply_function", lambda _, x, extra: 1.001 * x**2)
    with pytest.raises(tp.NoExactPosterior, match="failed verification"):
        tp.exact(build_logistic(BINARY, 1.5))


def test_closed_forms_and_small_integrals_take_precedence():
    with pm.Model() as conjugate:
        rate = pm.Gamma("rate", 2, pm.HalfNormal("b", 2), shape=7)
        pm.Poisson("y", rate[GROUP] * pm.math.exp(pm.Normal("slope") * X), observed=COUNTS)
    with pm.Model() as regression:
        design = np.vander(X, 6)
        pm.Bernoulli("y", logit_p=design @ pm.Normal("beta", shape=6), observed=BINARY)
    with pm.Model() as independent:
        pm.Bernoulli("y", logit_p=pm.Normal("x", 0, 2, shape=7)[GROUP], observed=BINARY)
    assert not any(map(find_grouped, [conjugate, regression, independent]))


@pytest.mark.parametrize(("mean", "seen"), [(12, 5), (0.01, 0), (40_000, 10_100)])
def test_a_thinned_poisson_count(mean, seen):
    with pm.Model() as model:
        pm.Binomial("seen", pm.Poisson("total", mean), 0.25, observed=seen)
    posterior, expected = tp.exact(model), stats.poisson(0.75 * mean, loc=seen)
    assert posterior.method == "quadrature"
    assert posterior.log_evidence == pytest.approx(stats.poisson.logpmf(seen, mean / 4), abs=1e-7)
    assert_moments(posterior, "total", expected.mean(), expected.std())
    x = expected.ppf([0.01, 0.4, 0.99])
    np.testing.assert_allclose(posterior.cdf("total", x), expected.cdf(x), atol=1e-7)
    draws = posterior.sample(10_000, seed=1)["total"]
    np.testing.assert_allclose((draws[:, None] <= x).mean(axis=0), expected.cdf(x), atol=0.026)


@pytest.mark.parametrize("is_inflated", [False, True])
def test_n_mixture(is_inflated):
    y = np.array([[0, 0, 0], [3, 1, 2], [9, 12, 7], [5, 5, 4], [0, 1, 0]])
    with pm.Model() as model:
        if is_inflated:
            abundance = pm.ZeroInflatedPoisson("abundance", 0.6, 14.0, shape=5)
        else:
            abundance = pm.NegativeBinomial("abundance", mu=14.0, alpha=1.5, shape=5)
        pm.Binomial("y", abundance[:, None], pm.Beta("detection", 2, 4), observed=y)

    def compute_log_terms(p, n, site):
        prior = 0.6 * stats.poisson.pmf(n, 14) + 0.4 * (n == 0)
        prior = prior if is_inflated else stats.nbinom.pmf(n, 1.5, 1.5 / 15.5)
        return np.log(prior) + sum(stats.binom.logpmf(count, n, p) for count in y[site])

    grid = GroupGrid(
        lambda p: stats.beta.logpdf(p, 2, 4),
        compute_log_terms,
        5,
        build_nodes(0, 1, 150),
        (np.arange(400), np.ones(400)),
    )
    posterior = tp.exact(model)
    grid.assert_matches(posterior, "detection", "abundance")
    grid.assert_draws_match(posterior.sample(10_000, seed=1)["abundance"], is_discrete=True)
