import arviz as az
import numpy as np
import pytest
from scipy import stats
from verdict.synthetic import autoregressive, simulate_lazy_chains, through

import truepost as tp
from truepost.verdict import compute_bulk_ess, compute_r_hat, report_diagnostics

COLUMNS = ["mean", "sd", "mcse_mean", "mcse_sd", "ess_bulk", "ess_tail", "r_hat"]


@pytest.mark.parametrize("chains, draws", [(4, 1000), (3, 101), (2, 9), (3, 4)])
def test_diagnostics_equal_those_of_arviz(chains, draws):
    size = {"chains": chains, "draws": draws}
    values = {
        "moderate": 1e6 + autoregressive(1, shape=(2, 3), **size),
        "antithetic": autoregressive(2, -0.9, **size),
        "autocorrelated": autoregressive(3, 0.99, **size),
        "separated": autoregressive(4, **size) + np.arange(chains)[:, None],
        "heavy": through(stats.cauchy(), autoregressive(5, **size)),
        "tied": simulate_lazy_chains(6, stats.poisson(2.5), 0.5, **size),
    }
    expected = az.summary(az.from_dict({"posterior": values}), round_to="none")
    table = report_diagnostics(values, "").table
    assert list(table.index) == list(expected.index)
    np.testing.assert_allclose(table[COLUMNS], expected[COLUMNS].astype(float), rtol=1e-6)


def test_batches_of_any_shape_match_one_at_a_time():
    draws = np.moveaxis(autoregressive(1, 0.7, shape=(7, 9)), (0, 1), (2, 3))
    draws[2, 3, 0, 5] = np.nan
    for compute, compute_in_arviz in ((compute_bulk_ess, az.ess), (compute_r_hat, az.rhat)):
        actual = compute(draws)
        assert actual.shape == (7, 9)
        assert np.isnan(actual[2, 3]) and np.isnan(actual).sum() == 1
        assert actual[6, 8] == pytest.approx(float(compute_in_arviz(draws[6, 8])))


def test_one_chain_gets_an_r_hat_from_its_halves():
    drifting = autoregressive(1, chains=1, draws=4000) + np.linspace(-0.6, 0.6, 4000)
    report = tp.compare({"x": drifting}, {"x": stats.norm(0, 1.06)})
    assert report.quantities[0].r_hat > 1.02
    assert report.verdict == "inconclusive"
