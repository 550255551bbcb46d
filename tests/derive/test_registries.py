"""The selection of solvers and conditionals, and the messages when none applies."""

from dataclasses import replace

import numpy as np
import pymc as pm
import pytest

import truepost as tp
from truepost.derive.conditionals.gaussian import Gaussian


def test_long_expression_is_omitted_from_the_error_message():
    with pm.Model() as model:
        means = pm.Normal("means", 0, 3, shape=6)
        pm.NormalMixture("y", np.full(6, 1 / 6), means, 0.7, observed=[0.3, -1.2, 2.5])
    with pytest.raises(tp.NoExactPosterior, match=r"means .* in the density of y\.") as raised:
        tp.exact(model)
    assert "`" not in str(raised.value)
    assert "6 scalars" in str(raised.value)


@pytest.mark.parametrize(("cost", "method"), [(0.9, "closed form"), (1.1, "quadrature")])
def test_conditional_is_used_only_if_cheaper_than_quadrature(monkeypatch, cost, method):
    find_candidates = Gaussian.find_candidates
    monkeypatch.setattr(
        Gaussian, "find_candidates", lambda x: replace(find_candidates(x), cost=cost)
    )
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu", 0.5, 2), 1.5, observed=2.0)
    posterior = tp.exact(model)
    assert posterior.method == method
    assert posterior.mean("mu") == pytest.approx((0.5 / 4 + 2 / 2.25) / (1 / 4 + 1 / 2.25))
