"""Conditionals with heavy tails, plateaus or cancellation, and their effect on the posterior."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from derive.brute import build_nodes
from scipy import special, stats

import truepost as tp
from truepost import derive
from truepost.derive.conditionals.groups.conditional import Grouped
from truepost.derive.derivation import Derivation
from truepost.derive.solvers.quadrature import QuadratureSolver
from truepost.graph.model_graph import ModelGraph


def has_finite_moment(posterior, variable, name):
    return np.isfinite(posterior.marginal(variable).get_moment(name).filled(np.nan))


def test_a_positive_effect_with_a_cauchy_tail_has_no_mean():
    y = np.array([1, 0, 1, 1, 0, 1])
    with pm.Model() as model:
        odds = pm.HalfCauchy("odds", pm.LogNormal("scale", 0.2, 0.3), shape=6)
        pm.Bernoulli("y", odds / (1 + odds), observed=y)
    posterior = tp.exact(model)
    # A failure multiplies the tail by 1 / odds, which leaves a mean but no variance.
    np.testing.assert_array_equal(has_finite_moment(posterior, "odds", "mean"), y == 0)
    assert not has_finite_moment(posterior, "odds", "sd").any()
    (scale, scale_weights), (x, weights) = build_nodes(0.1, 10, 60), build_nodes(-25, 25, 600)
    prior = stats.halfcauchy.pdf(np.exp(x), 0, scale[:, None]) * np.exp(x) * weights
    success, failure = prior @ special.expit(x), prior @ special.expit(-x)
    outer = stats.lognorm.pdf(scale, 0.3, 0, np.exp(0.2)) * scale_weights * success**4 * failure**2
    mean = posterior.marginal("odds").get_moment("mean")[1]
    assert mean == pytest.approx(np.average(success / failure, weights=outer), abs=5e-4)


def test_rare_degrees_of_freedom_remove_the_moments_of_a_separated_group():
    with pm.Model() as model:
        effect = pm.StudentT("effect", nu=pm.Gamma("nu", 20, 2), sigma=0.7, shape=4)
        pm.Binomial("y", 5, logit_p=effect, observed=[5, 0, 2, 3])
    is_finite = has_finite_moment(tp.exact(model), "effect", "sd")
    np.testing.assert_array_equal(is_finite, [False, False, True, True])


@pytest.mark.parametrize("is_centered", [True, False])
def test_separated_groups_keep_their_mass_at_a_large_scale(is_centered):
    with pm.Model() as model:
        scale = pm.HalfFlat("scale")
        effect = pm.Normal("x", 0, scale if is_centered else 1, shape=6)
        effect = effect if is_centered else scale * effect
        pm.Binomial("y", 3, logit_p=effect, observed=[3, 0, 3, 1, 2, 1])
    derivation = Derivation(ModelGraph(model), is_greedy=True)
    [part] = derivation.partition.iterate_parts(derivation.messages)
    log_scales = np.array([6.0, 12.0, 20.0])
    # A separated group tends to 1 / 2, and any other to 3 B(1, 2) times the prior density at 0.
    expected = log_scales + 3 * np.log(0.5) + 3 * (np.log(1.5) + stats.norm.logpdf(0) - log_scales)
    actual = QuadratureSolver(part).compute_log_target(log_scales[:, None]) + derivation.constant
    np.testing.assert_allclose(actual, expected, atol=1)
    if is_centered:
        assert not has_finite_moment(tp.exact(model), "scale", "sd")


def test_a_flat_prior_on_a_separated_group_is_improper():
    successes = [[5, 5], [1, 2], [2, 3], [1, 4], [2, 2]]
    with pm.Model() as model:
        predictor = pm.Flat("effect", shape=5)[:, None] + pm.Normal("slope") * np.array([-1, 1])
        pm.Binomial("y", 5, logit_p=predictor, observed=successes)
    with pytest.raises(tp.ImproperPosterior, match=r"effect\[0\] rises"):
        tp.find_reference(model, seed=1)


def test_groups_within_a_sum_over_a_change_point_are_audited(monkeypatch):
    rng = np.random.default_rng(1)
    time = np.arange(5)
    y = rng.binomial(1, special.expit(rng.normal(0, 4, (8, 1)) + 2 * (time >= 2)))
    with pm.Model() as model:
        jump = pm.Normal("jump", 0, 2) * (time >= pm.DiscreteUniform("change", 1, 3))
        pm.Bernoulli("y", logit_p=pm.Normal("u", 0, 8, shape=8)[:, None] + jump, observed=y)
    errors, measure_error = [], Grouped.measure_error

    def record_error(*arguments):
        errors.append(measure_error(*arguments))
        return errors[-1]

    monkeypatch.setattr(Grouped, "measure_error", record_error)
    posterior = derive.importance(model, seed=1)
    assert 0 < errors[-1] < posterior.log_evidence_error < 0.02
    (jumps, jump_weights), (u, weights) = build_nodes(-9, 10, 40), build_nodes(-50, 50, 300)
    offsets = jumps[:, None, None] * (time >= np.arange(1, 4)[:, None])
    signs = (2 * y - 1)[:, None, None, None]
    likelihood = special.expit(signs * (u[:, None, None, None] + offsets)).prod(axis=-1)
    masses = np.einsum("gujk,u->gjk", likelihood, weights * stats.norm.pdf(u, 0, 8))
    evidence = jump_weights * stats.norm.pdf(jumps, 0, 2) @ masses.prod(axis=0).mean(axis=1)
    assert abs(posterior.log_evidence - np.log(evidence)) < 4 * posterior.log_evidence_error


@pytest.mark.parametrize(
    ("build_scale", "prior", "nodes"),
    [
        (lambda: pm.HalfNormal("scale", 0.1), stats.halfnorm(0, 0.1), build_nodes(0, 0.6, 80)),
        (
            lambda: pm.LogNormal("scale", -16, 4),
            stats.lognorm(4, 0, np.exp(-16)),
            build_nodes(1e-19, 1, 200, log=True),
        ),
    ],
    ids=["mass near zero", "tiny scale"],
)
def test_innovations_of_a_random_walk_with_drift(build_scale, prior, nodes):
    time = np.arange(1.0, 71)
    y = np.random.default_rng(2).normal(5 * time, 0.8)
    with pm.Model() as model:
        steps = build_scale() * pm.Normal("z", shape=70) + pm.Normal("drift", 0, 2)
        pm.Normal("y", pt.cumsum(steps), 0.8, observed=y)
    loadings = nodes[0][:, None, None] * np.tri(70)
    covariance = loadings @ loadings.mT + 4 * np.outer(time, time) + 0.64 * np.eye(70)
    precision = np.linalg.inv(covariance)
    log_likelihood = -(np.linalg.slogdet(covariance)[1] + precision @ y @ y) / 2
    weights = special.softmax(log_likelihood + prior.logpdf(nodes[0]) + np.log(nodes[1]))
    gain = loadings.mT @ precision
    mean = weights @ (gain @ y)
    second_moment = weights @ (1 - np.einsum("nij,nji->ni", gain, loadings) + (gain @ y) ** 2)
    posterior = tp.exact(model)
    np.testing.assert_allclose(posterior.mean("z"), mean, atol=1e-4)
    np.testing.assert_allclose(posterior.sd("z"), np.sqrt(second_moment - mean**2), atol=1e-4)
