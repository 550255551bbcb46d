"""Moments that diverge only in a tail of a scale parameter, beyond every node and draw."""

import numpy as np
import pymc as pm
import pytest

import truepost as tp
from truepost import derive
from truepost.core.budget import Budget, use_budget
from truepost.derive import partition
from truepost.derive.conditionals.groups.conditional import Grouped
from truepost.numerics.importance.scaling_rays import trace_scaling_rays


def get_moments(posterior, name):
    """The mean and sd, with nan where they are unknown."""
    return np.array([posterior.marginal(name).get_moment(x).filled(np.nan) for x in ("mean", "sd")])


def test_only_the_unobserved_group_has_an_infinite_rate():
    with pm.Model() as model:
        scale = pm.Exponential("scale", 3)
        effect = pm.Normal("effect", 0, scale, shape=4)
        pm.Normal("y", effect[:3], 0.5, observed=[0.3, -0.8, 1.0])
        pm.Deterministic("rate", pm.math.exp(effect))
        pm.Deterministic("scaled", 3 * pm.math.exp(effect[3]))
        pm.Deterministic("shifted", pm.math.exp(effect[3] + pm.Normal("offset", 0, 0.3)))
        pm.Deterministic("noncentered", pm.math.exp(0.2 * scale * pm.Normal("z")))
    with use_budget(Budget(target_error=0.02)):
        posterior = derive.find_posterior(model, seed=1)
    moments = get_moments(posterior, "rate")
    assert np.isfinite(moments[:, :3]).all()
    assert np.isposinf(moments[:, 3]).all()
    for name in ("scaled", "shifted", "noncentered"):
        assert not np.isfinite(get_moments(posterior, name)).any(), name


@pytest.mark.parametrize("prior_sd", [0.3, 0.7, 1.3])
def test_rate_under_a_half_normal_scale(prior_sd):
    with pm.Model() as model:
        effect = pm.Normal("effect", 0, pm.HalfNormal("scale", prior_sd))
        pm.Deterministic("rate", pm.math.exp(effect))
    # E exp(p effect) = (1 - (p prior_sd)²)^(-1/2), if p prior_sd < 1.
    first, second = ((1 - x**2) ** -0.5 if x < 1 else np.inf for x in (prior_sd, 2 * prior_sd))
    expected = [first, np.sqrt(second - first**2) if second < np.inf else np.inf]
    np.testing.assert_allclose(get_moments(tp.exact(model), "rate"), expected, rtol=2e-3)


@pytest.mark.parametrize("is_centered", [True, False])
@pytest.mark.parametrize("mixed_count", [0, 1, 2])
def test_scaling_rays_measure_the_tail_of_a_half_cauchy_scale(is_centered, mixed_count):
    failures = (np.arange(10) < mixed_count).astype(int)

    def compute_log_density(points):
        log_scale, scale = points[:, 0], np.exp(points[:, :1])
        effect = points[:, 1:] * (1 if is_centered else scale)
        terms = -np.logaddexp(0, -effect) - failures * np.logaddexp(0, effect)
        terms -= (effect / scale) ** 2 / 2 + is_centered * points[:, :1]
        return terms.sum(axis=1) + log_scale - np.log1p((scale[:, 0] / 5) ** 2)

    draws = np.random.default_rng(0).uniform(0.2, 1.5, (20, 11))
    rays = trace_scaling_rays(compute_log_density, draws, np.array([0]))
    # The prior has moments below order 1. Each group with both outcomes adds 1 to that order.
    is_divergent = rays.find_divergent_moments(np.exp(rays.points[..., :1]))
    assert is_divergent[:, 0].tolist() == [mixed_count < 1, mixed_count < 2]


def test_joint_sampling_gives_a_half_cauchy_scale_no_mean(monkeypatch):
    conditionals = [x for x in partition.CONDITIONALS if x is not Grouped]
    monkeypatch.setattr(partition, "CONDITIONALS", conditionals)
    with pm.Model() as model:
        effect = pm.HalfCauchy("scale", 5) * pm.Normal("z", shape=10)
        pm.Bernoulli("y", logit_p=effect, observed=[1, 0] * 5)
    # With this seed, the tail of the sample is light enough to give a finite mean.
    with use_budget(Budget(target_error=0.03)):
        posterior = derive.importance(model, seed=6)
    assert "scale, z: by importance sampling." in posterior.explanation
    assert not np.isfinite(get_moments(posterior, "scale")).any()
    assert np.isfinite(get_moments(posterior, "z")).all()
