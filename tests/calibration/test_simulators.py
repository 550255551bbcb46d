import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytest
import scipy.stats
from pymc.distributions import transforms

import truepost as tp
from truepost.calibration.simulators import PriorSimulator


def declare_autoregression():
    series = pm.Data("series", np.arange(5.0))
    pm.Normal("x", pm.Normal("slope") * series[:-1], observed=series[1:])


NON_GENERATIVE_MODELS = {
    "draw from x, which has a flat prior": lambda: pm.Flat("x"),
    "draw from x,": lambda: pm.Normal("z", 0, pm.HalfFlat("x")),
    "no `random`": lambda: pm.CustomDist("x", logp=lambda value: -(value**2)),
    "Potential x is not constant": lambda: pm.Potential("x", -(pm.Normal("z") ** 2)),
    "transform of x restricts": lambda: pm.Normal(
        "x", [-9, 9], transform=transforms.ordered, initval=[-9, 9]
    ),
    "of x restricts": lambda: pm.Normal("x", 1, 2, transform=transforms.log),
    "x restricts": lambda: pm.Uniform("x", 0, 4, default_transform=transforms.Interval(0, 3)),
    "restricts its": lambda: pm.Normal("x", shape=3, transform=transforms.ZeroSumTransform([-1])),
    "total_size": lambda: pm.Normal("x", pm.Normal("z"), observed=np.ones(3), total_size=30),
    "series also feed the parameters of x": declare_autoregression,
}


@pytest.mark.parametrize("reason", NON_GENERATIVE_MODELS)
def test_non_generative_model_is_rejected(reason):
    with pm.Model() as model:
        NON_GENERATIVE_MODELS[reason]()
        pm.Normal("y", pm.Normal("mu"), observed=[0.5])
    with pytest.raises(tp.InputError, match=f"{reason}.*simulator="):
        tp.calibrate(model, seed=1)


def test_draws_follow_priors_and_depend_only_on_generator():
    with pm.Model() as model:
        scale = pm.HalfCauchy("scale", 2.5)
        pm.Gamma("rate", 3, 0.5, default_transform=transforms.log_exp_m1)
        pm.Truncated("truncated", pm.Gamma.dist(3, 0.5), lower=4)
        pm.Dirichlet("weights", [0.01, 0.02, 3])
        pm.Deterministic("twice", 2 * scale)
        pm.Deterministic("fitted", scale * np.arange(1000))
        y = pm.Normal("y", 3, scale, observed=pm.Data("y_data", np.zeros(2)))
        pm.Deterministic("residual", y - scale)
    prior, rng = PriorSimulator(model), np.random.default_rng(1)
    draws = [prior(rng) for _ in range(400)]
    assert list(draws[0]) == ["scale", "rate", "truncated", "weights", "twice", "y"]
    gamma = scipy.stats.gamma(3, scale=2)
    pit_values = [
        [scipy.stats.halfcauchy.cdf(x["scale"], scale=2.5) for x in draws],
        [gamma.cdf(x["rate"]) for x in draws],
        [gamma.sf(x["truncated"]) / gamma.sf(4) for x in draws],
        [scipy.stats.norm.cdf(x["y"][1], 3, x["scale"]) for x in draws],
    ]
    assert min(scipy.stats.kstest(u, "uniform").pvalue for u in pit_values) > 1e-3
    np.testing.assert_equal(PriorSimulator(model)(np.random.default_rng(1)), draws[0])


def test_named_dimensions_are_simulated():
    with pm.Model(coords={"group": list("abc")}) as model:
        pmd.Normal("effect", 5, pmd.HalfNormal("sd", 1e-3), dims="group")
    assert PriorSimulator(model)(np.random.default_rng(1))["effect"] == pytest.approx(
        [5] * 3, abs=0.05
    )
