import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from model_helpers import assert_passes, evaluate_deterministics, evaluate_log_density
from scipy import special, stats

import truepost as tp
from truepost.models import NoisyEllipse
from truepost.models._ellipse.likelihood import compute_log_density
from truepost.models._ellipse.likelihood_op import _integrate_angles


def integrate_on_grid(offsets, radii, angles):
    """Compute the log density by brute force, on evenly spaced angles that cover the mass."""
    curve = radii * np.column_stack([np.cos(angles), np.sin(angles)])
    squares = ((offsets - curve) ** 2).sum(axis=1)
    step = (angles[-1] - angles[0]) / (len(angles) - 1)
    return special.logsumexp(-squares / 2, b=step / (2 * np.pi) ** 2)


def make_angles(n):
    return np.arange(n) * 2 * np.pi / n


def compute_numpy_and_numba(offsets, radii):
    return compute_log_density(offsets, radii), _integrate_angles(offsets[None], radii)[0][0]


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    st.tuples(st.floats(-2, 3.5), st.floats(-2, 3.5)),
    st.integers(0, 3),
    st.floats(-4, 0.2),
    st.tuples(st.floats(-8, 8), st.floats(-8, 8)),
)
def test_marginalized_angle_matches_brute_force(log_radii, quadrant, log_angle, noise):
    radii, w = 10 ** np.array(log_radii), quadrant * np.pi / 2 + 10**log_angle
    offsets = radii * [np.cos(w), np.sin(w)] + noise
    expected = integrate_on_grid(offsets, radii, make_angles(30_000))
    np.testing.assert_allclose(compute_numpy_and_numba(offsets, radii), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("radii", [(10, 1e7), (3e3, 1e7), (1e7, 1e7), (1e7, 2e6)])
@pytest.mark.parametrize("inside", [-3, 0, 2, 6, 14, 40])
def test_density_is_accurate_at_vertex_unlike_fixed_grid(radii, inside):
    radii = np.array(radii)
    offsets = np.array([1.5, radii[1] - inside])
    expected = integrate_on_grid(offsets, radii, np.pi / 2 + np.linspace(-0.004, 0.004, 160_000))
    np.testing.assert_allclose(compute_numpy_and_numba(offsets, radii), expected, atol=1e-5, rtol=0)
    assert abs(integrate_on_grid(offsets, radii, make_angles(256)) - expected) > 1


@pytest.mark.parametrize("radii", [(0.7, 2.0), (300.0, 9.0)])
def test_gradient_matches_finite_differences(radii):
    rng, radii, step = np.random.default_rng(0), np.array(radii), 1e-3
    w = rng.uniform(0, 2 * np.pi, 40)
    offsets = radii * np.column_stack([np.cos(w), np.sin(w)]) + rng.normal(size=(40, 2))
    _, d_offset, d_radius = _integrate_angles(offsets, radii)
    for axis, delta in enumerate(step * np.eye(2)):
        difference = (
            _integrate_angles(offsets + delta, radii)[0]
            - _integrate_angles(offsets - delta, radii)[0]
        )
        np.testing.assert_allclose(d_offset[:, axis], difference / (2 * step), atol=1e-3)
        difference = (
            _integrate_angles(offsets, radii + delta)[0]
            - _integrate_angles(offsets, radii - delta)[0]
        )
        np.testing.assert_allclose(d_radius[:, axis], difference / (2 * step), atol=1e-3)


@pytest.mark.parametrize("sigma", [(0.1, 0.02), (2.0, 5.0)])
def test_pymc_log_density_matches_scipy(sigma):
    model = NoisyEllipse((4, 6), (2, 7), (1.5, 4), (0.05, 0.2), (0.003, 0.004))
    data = model.simulate(12, seed=1, sigma=sigma)
    pymc_model = model.build(data)

    for z in np.random.default_rng(2).normal(size=(3, 6)):
        values = evaluate_deterministics(pymc_model, z)
        mu, s, sd = values["mu"], values["s"], values["sigma"]
        terms = [
            integrate_on_grid((x - mu) / sd, s / sd, make_angles(5000)) for x in data.to_numpy()
        ]
        likelihood = sum(terms) - len(data) * np.log(sd).sum()
        prior = (
            stats.norm.logpdf(mu, (4, 6), np.sqrt([2, 7]))
            + stats.halfnorm.logpdf(s, scale=(1.5, 4))
            + stats.lognorm.logpdf(sd, 2.5, (0.003, 0.004), (0.05, 0.2))
        )
        actual = evaluate_log_density(pymc_model, z, lambda v: np.r_[v["mu"], v["s"], v["sigma"]])
        assert actual == pytest.approx(prior.sum() + likelihood, abs=1e-3)
        batch = {name: value[None] for name, value in values.items()}
        assert model.log_likelihood(batch, data)[0] == pytest.approx(likelihood, abs=1e-3)


def test_simulator_moments():
    data = NoisyEllipse().simulate(200_000, seed=0, sigma=(0.4, 0.9))
    np.testing.assert_allclose(data.mean(), 5, atol=0.025)
    np.testing.assert_allclose(data.var(), [1 / 2 + 0.16, 9 / 2 + 0.81], rtol=0.012)


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e-6, 0), (1, 1e6), (2.54, 0.0007)])
def test_noise_floor_equals_rounding_sd(scale, shift):
    floor = NoisyEllipse().scaled_to(NoisyEllipse().example() * scale + shift).noise_floor_sd
    np.testing.assert_allclose(floor, 0.001 * scale / np.sqrt(12), rtol=1e-4)


def test_unrounded_data_get_small_noise_floor():
    model = NoisyEllipse()
    assert max(model.scaled_to(model.simulate(8, seed=0)).noise_floor_sd) < 1e-5


def test_example_passes_and_recovers_published_ellipse():
    report = tp.check(NoisyEllipse(), seed=1)
    assert_passes(report)
    np.testing.assert_allclose(report.reference.mean("mu"), [5, 5], atol=0.03)
    np.testing.assert_allclose(report.reference.mean("s"), [1, 3], atol=0.03)
    np.testing.assert_allclose(report.reference.mean("sigma"), [0.1, 0], atol=0.02)

    # The same reference tests the same points in other units, once the draws are mapped back.
    shifted = tp.sample(
        NoisyEllipse(), NoisyEllipse().example() + 1e6, draws=1000, seed=2
    ).posterior
    draws = {name: shifted[name].to_numpy() for name in ("s", "sigma")}
    draws["mu"] = shifted["mu"].to_numpy() - 1e6
    assert tp.compare(draws, report.reference, alpha=1e-4).verdict == "pass"
    assert tp.compare(draws | {"s": draws["s"] * 1.01}, report.reference).verdict == "fail"


def test_row_count_out_of_range_raises():
    with pytest.raises(tp.InputError, match="Set prior_mean, prior_var, radius_prior_sd"):
        NoisyEllipse().scaled_to([[1.0, 2.0]])
    with pytest.raises(tp.InputError, match="10,000 rows"):
        NoisyEllipse().build(np.ones((10_001, 2)))
