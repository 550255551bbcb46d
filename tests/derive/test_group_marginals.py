"""The marginals of group effects from clusters of draws, against sums on fixed grids."""

import numpy as np
import pymc as pm
import pytest
from derive.brute import build_nodes
from scipy import special, stats

import truepost as tp
from truepost.core.budget import Budget, use_budget
from truepost.derive.derivation import Derivation
from truepost.graph.model_graph import ModelGraph

# Groups 1 and 2 are identical, as are 4 and 5.
TRIALS, SUCCESSES = np.array([3, 9, 9, 40, 14, 14, 25]), np.array([0, 2, 2, 31, 9, 9, 4])
OFFSETS = np.linspace(-0.4, 0.8, 7)
EXPRESSIONS = {
    "z": lambda sigma, z, group: z + 0 * sigma,
    "p": lambda sigma, z, group: special.expit(sigma * z - 0.3),
    "shifted": lambda sigma, z, group: sigma * z + OFFSETS[group],
    "square": lambda sigma, z, group: (sigma * z) ** 2,
}
TARGET_ERROR = 0.0075


@pytest.fixture(scope="module")
def posterior():
    with pm.Model() as model:
        effect = pm.HalfNormal("sigma", 1.5) * pm.StudentT("z", 7, shape=7)
        pm.Deterministic("p", pm.math.invlogit(effect - 0.3))
        pm.Deterministic("shifted", effect + OFFSETS)
        pm.Deterministic("square", effect**2)
        pm.Deterministic("contrast", effect[1] - effect[2])
        pm.Binomial("y", n=TRIALS, logit_p=effect - 0.3, observed=SUCCESSES)
    with use_budget(Budget(target_error=TARGET_ERROR)):
        return tp.exact(model)


@pytest.fixture(scope="module")
def grid():
    """Sigma (node, 1), z (node,), and their joint probabilities (group, sigma node, z node)."""
    (sigma, sigma_weights), (t, t_weights) = build_nodes(0, 9, 150), build_nodes(-4, 4, 1500)
    sigma, z = sigma[:, None], np.sinh(t)
    p = special.expit(sigma * z - 0.3)
    masses = stats.binom.pmf(SUCCESSES[:, None, None], TRIALS[:, None, None], p)
    masses *= stats.t.pdf(z, 7) * np.cosh(t) * t_weights
    totals = masses.sum(axis=2, keepdims=True)
    outer = totals.prod(axis=0) * stats.halfnorm.pdf(sigma, 0, 1.5) * sigma_weights[:, None]
    return sigma, z, masses / totals * outer / outer.sum()


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_errors_agree_with_the_effective_size(posterior, grid, name):
    """With an honest size, a z-score exceeds 4.5 with probability under 7e-6."""
    (sigma, z, weights), marginal = grid, posterior.marginal(name)
    assert marginal.effective_size > 0.5 / TARGET_ERROR**2
    limit = 4.5 / marginal.effective_size**0.5
    levels = np.array([0.005, 0.1, 0.5, 0.9, 0.995])
    quantiles = marginal.quantile(levels[:, None])
    # The grid's own CDF is a step function in z, with steps of under this fraction of a tail's sd.
    tolerance = (limit + 0.008) * np.sqrt(levels * (1 - levels))
    for group, weight in enumerate(weights):
        values = EXPRESSIONS[name](sigma, z, group)
        cdf = np.array([weight[values <= x].sum() for x in quantiles[:, group]])
        assert (np.abs(cdf - levels) < tolerance).all()
        mean = (weight * values).sum()
        sd = np.sqrt((weight * (values - mean) ** 2).sum())
        assert abs(marginal.get_moment("mean")[group] - mean) < limit * sd


def test_the_marginals_give_a_verdict(posterior):
    draws = {
        name: x.reshape(4, 1000, *x.shape[1:]) for name, x in posterior.sample(4000, 1).items()
    }
    assert tp.compare(draws, posterior).verdict == "pass"
    draws["z"][..., 2] += 0.25 * draws["z"][..., 2].std()
    assert tp.compare(draws, posterior).verdict == "fail"


def test_a_contrast_of_identical_groups_has_independent_effects(posterior, grid):
    sigma, z, weights = grid
    outer = weights[1].sum(axis=1, keepdims=True)
    deviations = sigma * (z - (weights[1] * z).sum(axis=1, keepdims=True) / outer)
    expected = np.sqrt(2 * (weights[1] * deviations**2).sum())
    assert posterior.sd("contrast") == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize("is_gaussian", [False, True])
def test_repeated_zero_sum_effects_are_expanded_only_for_a_quadratic_form(is_gaussian):
    rng = np.random.default_rng(4)
    with pm.Model() as model:
        eta = pm.ZeroSumNormal("effect", 0.7, shape=120)[rng.integers(120, size=9000)]
        if is_gaussian:
            pm.Normal("y", eta, 1.3, observed=rng.normal(size=9000))
        else:
            pm.Bernoulli("y", logit_p=eta, observed=rng.integers(2, size=9000))
    derivation = Derivation(ModelGraph(model), is_greedy=True)
    assert derivation.partition.max_dimension == (0 if is_gaussian else 119)
    sizes = [x.weight.size for x in derivation.algebra.values.values() if hasattr(x, "weight")]
    assert (max(sizes) > 1e6) == is_gaussian
