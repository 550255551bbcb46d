"""Conversion of real Bambi fits, verified against the log density that the sampler recorded."""

import functools
import subprocess
import sys

import bambi
import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytest

import truepost as tp
from truepost.bambi_models.draws import convert_to_backend
from truepost.errors import InputError
from truepost.graph import evaluate
from truepost.problem import create_problem
from truepost.verdict import as_chains

pytestmark = pytest.mark.filterwarnings("ignore")
# Short runs of PyMC's NUTS, not compiled: the conversion is exact whether or not they converge.
SAMPLER_OPTIONS = {"chains": 1, "cores": 1, "progressbar": False, "random_seed": 1}
SAMPLER_OPTIONS |= {"compute_convergence_checks": False, "init": "adapt_diag"}
PYTHON_MODE = pytensor.compile.mode.Mode(linker="py", optimizer=None)


def simulate_frame():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(7, 2, 40), "w": rng.uniform(-3, 1, 40)})
    frame["y"] = rng.normal(1 + 0.8 * frame.x - frame.w, 0.7)
    frame["count"] = rng.poisson(np.exp(0.25 * frame.x))
    for name, levels in {"c": "abc", "g": "pqrst", "choice": "klmn"}.items():
        frame[name] = rng.choice(list(levels), 40)
    frame["rating"] = pd.Categorical(frame["choice"], ordered=True)
    return frame


def build_aliased(frame):
    model = bambi.Model("y ~ x + (1 | g)", frame)
    model.set_alias({"Intercept": "a", "x": "b", "1|g": "u", "sigma": "s"})
    return model


HSGP_PRIORS = {name: bambi.Prior("Gamma", alpha=4, beta=4) for name in ("sigma", "ell")}
BUILDERS = {
    "slopes": lambda frame: bambi.Model("y ~ x + c + (x + c | g)", frame),
    "distributional": lambda frame: bambi.Model(bambi.Formula("y ~ x + c", "sigma ~ w"), frame),
    "categorical": lambda frame: bambi.Model("choice ~ x + c + (1|g)", frame, family="categorical"),
    "ordinal": lambda frame: bambi.Model("rating ~ w + (1 | g)", frame, family="cumulative"),
    "hsgp": lambda frame: bambi.Model(
        "y ~ w + hsgp(x, m=4, c=1.5)", frame, priors={"hsgp(x, m=4, c=1.5)": HSGP_PRIORS}
    ),
    "offset": lambda frame: bambi.Model("count ~ x + offset(w)", frame, family="poisson"),
    "horseshoe": lambda frame: bambi.Model("y ~ x", frame, priors={"x": bambi.Prior("Horseshoe")}),
    "uncentered": lambda frame: bambi.Model("y ~ x", frame, center_predictors=False),
    "no intercept": lambda frame: bambi.Model("y ~ 0 + center(x) + (1 | g)", frame),
    "aliased": build_aliased,
}


@pytest.fixture(autouse=True)
def accept_drop_first(monkeypatch):
    """Bambi 0.22 passes `drop_first=False` to `pm.gp.HSGP`, which PyMC 6.5 does not accept."""
    hsgp = pm.gp.HSGP
    monkeypatch.setattr(pm.gp, "HSGP", lambda drop_first, **options: hsgp(**options))


@functools.cache
def fit_model(name, draws=6, tune=15, max_treedepth=1):
    model = BUILDERS[name](simulate_frame())
    options = {"nuts": {"max_treedepth": max_treedepth, "early_max_treedepth": max_treedepth}}
    with pytensor.config.change_flags(mode=PYTHON_MODE, cxx=""):
        return model, model.fit(draws=draws, tune=tune, **options, **SAMPLER_OPTIONS)


def compute_log_density(chains, model, draw_count=6):
    graph, densities = model.logp(), []
    for index in range(draw_count):
        point = {rv: chains.values[rv.name][0, index] for rv in model.free_RVs}
        values = {}
        for rv, transform in ((rv, model.rvs_to_transforms[rv]) for rv in model.free_RVs):
            forward = transform.forward(rv, *rv.owner.inputs) if transform else rv
            values[model.rvs_to_values[rv]] = evaluate([forward], point)[0]
        densities.append(evaluate([graph], values)[0])
    return np.array(densities)


def convert_draws(draws, backend):
    return convert_to_backend(as_chains(draws), backend)


def assert_same_draws(actual, expected, **tolerances):
    assert actual.values.keys() == expected.values.keys()
    for name, array in expected.values.items():
        np.testing.assert_allclose(actual.values[name], array, **tolerances)


@pytest.mark.parametrize("name", BUILDERS)
def test_converted_draws_have_the_recorded_log_density(name):
    model, idata = fit_model(name)
    original, expected = idata.copy(deep=True), idata.sample_stats.lp[0]
    for problem in map(create_problem, (model, model.backend.model)):
        chains = problem.convert_draws(idata)
        problem.validate_data(chains)
        np.testing.assert_allclose(
            compute_log_density(chains, problem.pymc_model), expected, rtol=1e-9
        )
    assert idata.identical(original)


@pytest.mark.parametrize("name", BUILDERS)
def test_variables_of_a_bambi_model_have_the_values_that_fit_returns(name):
    model, idata = fit_model(name)
    values = create_problem(model).convert_draws(idata).values
    for variable, array in idata.posterior.data_vars.items():
        if "__obs__" not in array.dims:
            np.testing.assert_allclose(np.sort(values[variable], None), np.sort(array, None))


def test_unconverted_draws_do_not_have_the_recorded_log_density():
    model, idata = fit_model("distributional")
    densities = compute_log_density(as_chains(idata), model.backend.model)
    assert np.abs(densities - idata.sample_stats.lp[0].values).min() > 1


def test_means_are_solved_from_the_log_density_when_the_bambi_model_is_unavailable():
    model, idata = fit_model("distributional", draws=80, tune=120, max_treedepth=3)
    detached, expected = model.backend.model.copy(), convert_draws(idata, model.backend.model)
    assert_same_draws(convert_draws(idata, detached), expected, atol=1e-7)
    renamed = idata.copy()
    renamed["sample_stats"] = idata.sample_stats.to_dataset().rename(lp="logp")  # As in nutpie.
    assert_same_draws(convert_draws(renamed, detached), expected, atol=1e-7)
    with pytest.raises(InputError, match=r"Intercept.*Pass the bambi\.Model"):
        convert_draws(idata["posterior"], detached)
    altered = idata.copy(deep=True)
    altered.posterior["x"].values[:] += 0.01
    with pytest.raises(InputError, match="lp does not determine"):
        convert_draws(altered, detached)


def test_reordered_labels_and_dropped_attributes_give_the_same_conversion():
    model, idata = fit_model("distributional", draws=80, tune=120, max_treedepth=3)
    posterior = idata.posterior.to_dataset().isel(c_dim=[1, 0]).transpose().drop_attrs()
    backend = model.backend.model
    assert_same_draws(convert_draws(posterior, backend), convert_draws(idata, backend))


def test_missing_variables_and_wrong_shapes_raise():
    model, idata = fit_model("slopes")
    posterior = idata.posterior.to_dataset()
    with pytest.raises(InputError, match=r"lacks 1\|g_sigma"):
        tp.compare(posterior.drop_vars("1|g_sigma"), model)
    with pytest.raises(InputError, match=r"c must have shape \(2,\), got \(1,\)"):
        tp.compare(posterior.isel(c_dim=[0]), model)


def test_exact_intercept_is_that_of_the_original_predictors():
    frame = simulate_frame()
    flat = bambi.Prior("Flat")
    model = bambi.Model("y ~ x + w", frame, priors={"Intercept": flat, "x": flat, "w": flat})
    design = np.column_stack([np.ones(len(frame)), frame.x, frame.w])
    posterior = tp.exact(model)
    means = [posterior.mean(name) for name in ("Intercept", "x", "w")]
    np.testing.assert_allclose(means, np.linalg.lstsq(design, frame.y)[0], rtol=1e-6)
    assert posterior.mean("Intercept_centered") == pytest.approx(frame.y.mean())
    assert "Intercept_centered" not in model.backend.model.named_vars


def test_correct_draws_pass_in_every_parameterization_and_a_shifted_intercept_fails():
    model = bambi.Model("y ~ x + w", simulate_frame())
    idata = model.fit(chains=4, cores=1, random_seed=1, progressbar=False)
    backend = model.backend.model
    unlabeled = {name: array.values for name, array in idata.posterior.data_vars.items()}
    for draws in (idata, unlabeled, tp.sample(backend, seed=1), tp.sample(model, seed=1)):
        for argument in (model, backend):
            assert tp.compare(draws, argument, 1e-4).verdict == "pass"
    idata.posterior["Intercept"].values[:] += 0.4 * float(idata.posterior["Intercept"].std())
    report = tp.compare(idata, model)
    assert report.verdict == "fail" and report.reason.startswith("Intercept")
    assert tp.check(model, seed=1).verdict == "pass"
    assert tp.calibrate(model, simulations=60, seed=1, alpha=1e-4).verdict != "fail"


def test_a_pymc_model_does_not_import_bambi():
    code = (
        "import sys, pymc as pm, truepost as tp\n"
        "with pm.Model() as model: pm.Normal('x')\n"
        "tp.compare({'x': [[0.5, 1.5]]}, model)\n"
        "assert 'bambi' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
