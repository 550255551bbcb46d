"""The compiled log density and gradient are PyMC's, from the bulk to where they overflow."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.mode import Mode

from truepost.compilation import LogDensity
from truepost.compilation.kernel import KernelFunction

RNG = np.random.default_rng(0)
X, GROUP = RNG.normal(size=37), RNG.integers(3, size=37)
REAL, POSITIVE, COUNT = RNG.normal(1, 2, 37), RNG.gamma(2, 1.5, 37), RNG.poisson(2.5, 37)
# Each takes a linear predictor and a positive parameter.
LIKELIHOODS = {
    "Bernoulli": lambda eta, s: pm.Bernoulli("y", logit_p=eta * s, observed=COUNT > 2),
    "probit": lambda eta, s: pm.Binomial("y", 9, pm.math.invprobit(eta / s), observed=COUNT),
    "NegativeBinomial": lambda eta, s: pm.NegativeBinomial("y", pt.exp(eta), s, observed=COUNT),
    "ZeroInflatedPoisson": lambda eta, s: pm.ZeroInflatedPoisson(
        "y", s / (1 + s), pt.exp(eta), observed=COUNT
    ),
    "StudentT": lambda eta, s: pm.StudentT("y", s, mu=eta, sigma=2.5 * s, observed=REAL),
    "Gamma": lambda eta, s: pm.Gamma("y", pt.exp(eta), s, observed=POSITIVE),
    "censored Weibull": lambda eta, s: pm.Censored(
        "y", pm.Weibull.dist(s, pt.exp(eta)), None, 4, observed=np.minimum(POSITIVE, 4)
    ),
    "OrderedLogistic": lambda eta, s: pm.OrderedLogistic(
        "y", eta, pt.stack([-s, 2 * s]), observed=COUNT % 3, compute_p=False
    ),
    "NormalMixture": lambda eta, s: pm.NormalMixture(
        "y", [0.3, 0.7], mu=pt.stack([eta, -eta], axis=1), sigma=s, observed=REAL
    ),
    "invalid scale": lambda eta, s: pm.Laplace("y", 0.5, s + eta, observed=REAL),
}


@pytest.mark.parametrize("name", LIKELIHOODS)
@np.errstate(all="ignore")
@pytensor.config.change_flags(cxx="")
def test_value_and_gradient_match_pymc(name):
    with pm.Model() as model:
        beta = pm.Normal("beta", 0.5, 2.5, shape=4)
        LIKELIHOODS[name](beta[GROUP] + beta[3] * X, pm.Gamma("s", 2.5, 1.5))
    density = LogDensity(model)
    assert isinstance(density.value_and_gradient, KernelFunction)
    mode = Mode("py", "fast_run").excluding("fusion")
    evaluate_pymc = model.compile_fn([model.logp(), model.dlogp()], mode=mode)
    scales = np.repeat([0.3, 1, 3, 10, 40, 300, 1000], 4)[:, None]
    points = scales * np.random.default_rng(1).normal(size=(len(scales), density.size))
    expected = np.array([np.hstack(evaluate_pymc(density.split_point(x))) for x in points])
    actual = density.value_and_gradient(points)
    is_finite = np.isfinite(expected[:, 0])
    assert np.array_equal(np.isfinite(actual[:, 0]), is_finite)
    assert is_finite.sum() >= 3
    # A derivative is a sum of terms as large as the log density, which may cancel.
    for row, reference in zip(actual[is_finite], expected[is_finite], strict=True):
        np.testing.assert_allclose(row, reference, rtol=1e-8, atol=1e-12 * abs(reference[0]))
