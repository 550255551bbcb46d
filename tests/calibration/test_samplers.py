"""The scorecard and the assertions, on samplers that are correct or deliberately biased."""

import numpy as np
import pytensor.tensor as pt
import pytest
import scipy.stats
from calibration.cases import conjugate, normal_mean

import truepost as tp
from truepost.testing import assert_calibrated, assert_draws, assert_posterior


def create_independence_sampler(hastings=True, jacobian=True):
    """Metropolis-Hastings on one unconstrained scalar, proposing from a normal fitted on a grid."""

    def sampler(model, seed, draws, chains):
        (rv,), (value,) = model.free_RVs, model.value_vars
        logp = model.compile_logp(jacobian=jacobian, mode="FAST_COMPILE")
        # The log density is interpolated on a grid, so the chains need no PyTensor call.
        grid = np.linspace(-8, 8, 801)
        log_densities = np.array([logp({value.name: x}) for x in grid])
        weights = scipy.special.softmax(log_densities)
        mean = weights @ grid
        proposal = scipy.stats.norm(mean, 1.4 * np.sqrt(weights @ (grid - mean) ** 2))
        rng = np.random.default_rng(seed)
        x = proposal.rvs((draws, chains), random_state=rng)
        log_ratio = np.interp(x, grid, log_densities) - hastings * proposal.logpdf(x)
        for i in range(1, draws):
            is_rejected = np.log(rng.random(chains)) > log_ratio[i] - log_ratio[i - 1]
            x[i, is_rejected], log_ratio[i, is_rejected] = (
                x[i - 1, is_rejected],
                log_ratio[i - 1, is_rejected],
            )
        transform = model.rvs_to_transforms[rv]
        if transform:
            x = transform.backward(pt.as_tensor(x), *rv.owner.inputs).eval(mode="FAST_COMPILE")
        return {rv.name: x.T}

    return sampler


MODELS = ["beta-bernoulli", "gaussian-mean"]


def test_correct_sampler_passes():
    scorecard = tp.scorecard(create_independence_sampler(), MODELS, seed=1)
    assert scorecard.verdict == "pass"
    assert list(scorecard.table.index) == MODELS


def test_missing_hastings_correction_fails_every_model():
    scorecard = tp.scorecard(create_independence_sampler(hastings=False), MODELS, seed=1)
    assert scorecard.verdicts == dict.fromkeys(MODELS, "fail")
    assert scorecard.results["gaussian-mean"].reason in scorecard.table.reason["gaussian-mean"]


def test_missing_jacobian_fails_on_transformed_variable():
    coin, flips = tp.models.BetaBernoulli(a=2, b=3), [1, 1, 0, 1]
    assert_posterior(coin, flips, sampler=create_independence_sampler())
    with pytest.raises(AssertionError, match=r"FAIL.*theta"):
        assert_posterior(coin, flips, sampler=create_independence_sampler(jacobian=False))


def test_error_on_one_model_is_recorded_and_prevents_a_pass(tmp_path):
    scorecard = tp.scorecard(create_independence_sampler(), ["gaussian", "gaussian-mean"], seed=1)
    assert scorecard.verdicts == {"gaussian": "error", "gaussian-mean": "pass"}
    assert scorecard.verdict == "inconclusive"
    assert "gaussian: ValueError" in str(scorecard)
    assert "gaussian: ValueError" in scorecard._repr_html_()
    assert scorecard.to_dict()["scores"][0]["ess_bulk"] is None
    assert "gaussian: ValueError" in scorecard.save(tmp_path).read_text(encoding="utf-8")
    assert tp.load(tmp_path / "gaussian-mean").verdict == "pass"


@pytest.mark.parametrize("models", [[], ["no-such-model"], ["gaussian", "gaussian"]])
def test_invalid_model_list_is_rejected(models):
    with pytest.raises(tp.InputError):
        tp.scorecard(create_independence_sampler(), models)


def test_assert_draws_accepts_only_a_pass():
    distribution = {"x": scipy.stats.gamma(3, scale=0.5)}
    draws = np.random.default_rng(1).gamma(3, 0.5, (4, 1000))
    assert assert_draws({"x": draws}, distribution).alpha == 1e-4
    with pytest.raises(AssertionError, match="FAIL"):
        assert_draws({"x": 1.2 * draws}, distribution)
    with pytest.raises(AssertionError, match="INCONCLUSIVE"):
        assert_draws({"x": draws[:, :20]}, distribution)


def test_assert_calibrated_raises_with_report_text():
    options = {"simulations": 80, "draws": 100, "cores": 1}
    assert_calibrated(normal_mean(), sampler=conjugate(), **options)
    with pytest.raises(AssertionError, match="mu is too narrow"):
        assert_calibrated(normal_mean(), sampler=conjugate(scale=0.4), **options)
