"""Helpers for tests of Deterministics."""

import numpy as np
import pymc as pm
from numpy.testing import assert_allclose

import truepost as tp


def derive_posterior(build_expressions):
    with pm.Model() as model:
        for name, expression in build_expressions().items():
            pm.Deterministic(name, expression)
    return tp.exact(model)


def assert_moments(posterior, name, mean, sd, rtol=1e-4):
    assert_allclose(posterior.mean(name), mean, rtol=rtol, err_msg=name)
    assert_allclose(posterior.sd(name), sd, rtol=rtol, err_msg=name)


def declare_beta(name, a, b):
    """A variable whose posterior is Beta(a, b), for a > 1."""
    p = pm.Beta(name, np.subtract(a, 1), b)
    pm.Bernoulli(f"{name}_data", p, observed=np.ones(np.shape(a)))
    return p
