import numpy as np
import pymc as pm
from calibration.cases import NOISE_SD, PRIOR_MEAN, PRIOR_SD, conjugate, normal_mean

import truepost as tp


def test_car_generator_is_blamed_in_place_of_the_posterior():
    adjacency = np.eye(12, k=1) + np.eye(12, k=-1)
    with pm.Model() as model:
        field = pm.CAR("field", np.zeros(12), adjacency, alpha=0.8, tau=2.5)
        pm.Normal("y", field + pm.Normal("offset", 1, 2), 0.7, observed=np.zeros(12))
    report = tp.calibrate(model, simulations=100, seed=1)
    assert report.verdict == "inconclusive"
    assert report.reason.startswith("The simulated values of field do not follow its prior")


def test_simulator_with_another_prior_fails_for_that_reason():
    def simulate(rng):
        mu = rng.normal(PRIOR_MEAN, 3 * PRIOR_SD)
        return {"mu": mu, "y": rng.normal(mu, NOISE_SD, 6)}

    options = {"sampler": conjugate(), "simulations": 100, "seed": 1}
    report = tp.calibrate(normal_mean(), simulator=simulate, **options)
    assert report.verdict == "fail" and "simulated values of mu" in report.reason


def test_biased_sampler_is_still_blamed():
    report = tp.calibrate(normal_mean(), sampler=conjugate(shift=1), simulations=100, seed=1)
    assert report.verdict == "fail" and "posterior of mu" in report.reason
