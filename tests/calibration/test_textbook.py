from dataclasses import dataclass, replace

import pytest
from calibration.cases import conjugate, normal_mean

import truepost as tp

GaussianMean = tp.models.GaussianMean
OPTIONS = {"simulations": 60, "seed": 1, "cores": 1, "draws": 100, "tune": 100}


def test_textbook_model_matches_its_generative_process():
    report = tp.calibrate(GaussianMean(), **OPTIONS)
    assert (report.verdict, report.model) == ("pass", "gaussian-mean")
    assert list(report.table.index) == ["theta", "log_likelihood"]


def test_build_that_differs_from_generative_process_fails():
    @dataclass(frozen=True)
    class WrongNoiseVariance(GaussianMean):
        def build(self, data=None):
            return GaussianMean(noise_var=self.noise_var**2).build(data)

    assert "theta is too narrow" in tp.calibrate(WrongNoiseVariance(), **OPTIONS).reason


def test_model_without_draw_from_prior_is_simulated_by_pymc():
    class WithoutSimulator(tp.Textbook):
        simulate = posterior = example = lambda self: None

        def build(self, data=None):
            return normal_mean()

    assert tp.calibrate(WithoutSimulator(), sampler=conjugate(), **OPTIONS).verdict == "pass"


def test_run_is_not_resumed_with_other_hyperparameters(tmp_path):
    run = {"simulations": 2, "out": tmp_path}
    first = tp.calibrate(GaussianMean(), **run)
    assert (tp.calibrate(GaussianMean(), **run).ranks == first.ranks).all()
    with pytest.raises(tp.InputError, match="different model"):
        tp.calibrate(replace(GaussianMean(), prior_var=0.4), **run)
