"""The Laplace proposal does not answer where its search for modes is too weak."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest

import truepost as tp
from truepost import laplace
from truepost.graph.model_graph import ModelGraph
from truepost.laplace.structure import find_multimodal_term

TIMES = np.arange(8.0)


def compute_spike(x):
    return pm.logp(pm.Normal.dist(0.37, 1e-5), x)


def declare_recursion(x, step):
    states = pytensor.scan(
        step, outputs_info=[pt.zeros(())], non_sequences=[x], n_steps=8, return_updates=False
    )
    pm.Potential("y", states[-1])


MULTIMODAL_TERMS = {
    "frequency": lambda x: pm.Normal("y", pt.sin(x * TIMES), 0.3, observed=np.sin(2 * TIMES)),
    "phase in a scan": lambda x: declare_recursion(x, lambda state, x: pt.cos(state + x)),
    "spike and slab": lambda x: pm.NormalMixture("y", [0.3, 0.7], [0.37, x], [1e-5, 2]),
    "mixture likelihood": lambda x: pm.Mixture(
        "y", [0.3, 0.7], [pm.Normal.dist(x, 2), pm.Laplace.dist(0, 3)], observed=TIMES
    ),
    "logaddexp": lambda x: pm.Potential("y", pt.logaddexp(0, compute_spike(x))),
    "log of a sum": lambda x: pm.Potential("y", pt.log(1 + pt.exp(-1e8 * (x - 0.37) ** 2))),
    "logsumexp in a scan": lambda x: declare_recursion(
        compute_spike(x), lambda state, x: pt.logsumexp(pt.stack([state, x]))
    ),
    "custom density": lambda x: pm.CustomDist(
        "y", x, logp=lambda y, x: pt.logaddexp(compute_spike(y - x), -y), observed=TIMES
    ),
}
OTHER_TERMS = {
    "fixed frequency": lambda x: pm.Normal("y", x * pt.sin(TIMES), 0.3, observed=TIMES),
    "zero inflation": lambda x: pm.ZeroInflatedPoisson("y", 0.7, pt.exp(x), observed=TIMES),
    "hurdle": lambda x: pm.HurdlePoisson("y", 0.7, pt.exp(x), observed=TIMES),
    "weighted likelihood": lambda x: pm.Potential(
        "y", 0.4 * pm.logp(pm.NegativeBinomial.dist(pt.exp(x), 3), TIMES)
    ),
}


@pytest.mark.parametrize("name", MULTIMODAL_TERMS)
def test_multimodal_term_is_refused(name):
    with pm.Model() as model:
        MULTIMODAL_TERMS[name](pm.Normal("x", 2, 3))
    with pytest.raises(tp.NoExactPosterior, match=r"density of y is (a mixture|periodic)"):
        laplace.estimate_posterior(model, 1)


@pytest.mark.parametrize("name", OTHER_TERMS)
def test_other_term_is_accepted(name):
    with pm.Model() as model:
        OTHER_TERMS[name](pm.Normal("x", 2, 3))
    assert find_multimodal_term(ModelGraph(model)) is None


def test_unresolved_tail_prevents_the_fallback(monkeypatch):
    """About half of this prior lies below the smallest positive float."""
    monkeypatch.setattr(laplace, "estimate_posterior", lambda *_: pytest.fail("The fallback ran."))
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=pt.sqrt(pm.Gamma("x", 1e-3, 1e-3)), observed=[0, 1, 1])
    with pytest.raises(tp.NoExactPosterior, match="still has mass"):
        tp.find_reference(model, seed=1)


@pytest.mark.parametrize("has_competing_scale", [False, True])
def test_distant_mode_of_a_scale_is_refused(has_competing_scale):
    """The data's variance contradicts the priors. Quadrature finds the mode that has the mass."""
    y = np.random.default_rng(0).normal(size=100)
    with pm.Model() as model:
        if has_competing_scale:
            scale, noise_sd, sd = pm.LogNormal("x", -3, 0.5), pm.LogNormal("noise", -3, 0.5), 3
        else:
            scale, noise_sd, sd = pm.LogNormal("x", -8, 1), 1, 1.62
        pm.Normal("y", scale * pm.Normal("z", shape=y.size), noise_sd, observed=sd * y / y.std())
    assert tp.exact(model).quantile("x", 0.9) > 0.9
    with pytest.raises(tp.NoExactPosterior, match="multimodal"):
        laplace.estimate_posterior(model, 1)
