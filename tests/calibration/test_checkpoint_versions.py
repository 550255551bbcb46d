import importlib
import json
import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pymc as pm
import pytensor
import pytest
from calibration.cases import conjugate, custom_normal, normal_mean

import truepost as tp
from truepost.calibration.sampler_versions import get_sampler_versions

FORMAT_1 = Path(__file__).parents[1] / "files" / "format_1"
OPTIONS = {"seed": 5, "draws": 100, "cores": 1}


def edit_header(directory, **changes):
    path = directory / "simulations.jsonl"
    header, _, records = path.read_text().partition("\n")
    path.write_text(f"{json.dumps(json.loads(header) | changes)}\n{records}")


@pytest.mark.parametrize("header_changes", [{}, {"model": "digest from another PyMC"}])
def test_format_1_checkpoint_resumes(tmp_path, header_changes):
    directory = shutil.copytree(FORMAT_1 / "checkpoint", tmp_path / "run")
    edit_header(directory, **header_changes)
    records = (directory / "simulations.jsonl").read_text().splitlines()[1:]
    saved_ranks = [json.loads(record)["ranks"]["mu"] for record in records]

    report = tp.calibrate(normal_mean(), simulations=20, out=directory, **OPTIONS)

    assert report.ranks[:10, 0].tolist() == saved_ranks
    assert np.isfinite(report.ranks).all()
    assert (directory / "simulations.jsonl").read_text().count("\n") == 20


@pytest.mark.parametrize("model", [normal_mean(prior_sd=2.001), custom_normal(logp_sd=2.0)])
def test_format_1_checkpoint_rejects_another_model(tmp_path, model):
    directory = shutil.copytree(FORMAT_1 / "checkpoint", tmp_path / "run")
    with pytest.raises(tp.InputError, match="different model"):
        tp.calibrate(model, simulations=20, out=directory, **OPTIONS)


def simulate(rng):
    mu = rng.normal(1.5, 2.0)
    return {"mu": mu, "y": rng.normal(mu, 3.0, 6)}


def compute_residual(parameters, data):
    return data["y"].mean() - parameters["mu"]


USER_FUNCTIONS = {
    "simulator": simulate,
    "sampler": conjugate(),
    "quantities": {"r": compute_residual},
}


@pytest.mark.parametrize(
    ("name", "model", "other_model", "options"),
    [
        ("custom_dist", custom_normal(), custom_normal(logp_sd=2.9), {}),
        ("simulator", normal_mean(), normal_mean(prior_sd=2.1), USER_FUNCTIONS),
        ("noisy_ellipse", tp.models.NoisyEllipse(), tp.models.NoisyEllipse(prior_var=3.0), {}),
    ],
)
def test_released_checkpoint_resumes_only_with_its_model(
    tmp_path, name, model, other_model, options
):
    directory = shutil.copytree(Path(__file__).parent / "format_1" / name, tmp_path / "run")
    saved = (directory / "simulations.jsonl").read_text()
    options = OPTIONS | options | {"simulations": 3, "out": directory}
    assert np.isfinite(tp.calibrate(model, **options).ranks).all()
    with pytest.raises(tp.InputError, match="different model"):
        tp.calibrate(other_model, **options)
    assert (directory / "simulations.jsonl").read_text() == saved


def test_format_1_textbook_checkpoint_with_simulator_is_verified_by_refitting(tmp_path):
    def simulate_textbook(rng):
        return tp.models.GaussianMean().scaled_to().draw_from_prior(None, rng)

    options = OPTIONS | {"simulator": simulate_textbook, "simulations": 2, "out": tmp_path}
    expected = tp.calibrate(tp.models.GaussianMean(), **options).ranks
    edit_header(tmp_path, format="truepost simulations 1", model="digest from another release")
    assert np.array_equal(tp.calibrate(tp.models.GaussianMean(), **options).ranks, expected)
    with pytest.raises(tp.InputError, match="different model"):
        tp.calibrate(tp.models.GaussianMean(prior_var=0.41), **options)


def calibrate_inner_graph_model(directory):
    """Save or resume a run whose ops have inner graphs, and a buffer that scan leaves unset."""
    with pm.Model() as model:
        mu = pm.Truncated("mu", pm.StudentT.dist(5, mu=1.5, sigma=2), lower=-30)
        means = pytensor.scan(lambda x: 0.5 * x, outputs_info=[mu], n_steps=6, return_updates=False)
        pm.Normal("y", means, 3, observed=np.zeros(6))
    options = {"simulator": simulate, "sampler": lambda model: 1 / 0, "out": directory}
    return tp.calibrate(model, simulations=2, **OPTIONS, **options)


def test_model_digest_is_the_same_in_another_process(tmp_path):
    calibrate_inner_graph_model(tmp_path)
    script = (
        "from calibration.test_checkpoint_versions import calibrate_inner_graph_model\n"
        f"calibrate_inner_graph_model({str(tmp_path)!r})"
    )
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[1], check=True)


def test_upgrade_of_nutpie_prevents_resuming(tmp_path):
    tp.calibrate(normal_mean(), simulations=2, out=tmp_path, **OPTIONS)
    edit_header(tmp_path, **{"sampler versions": {"nutpie": "0.16.0"}})
    with pytest.raises(tp.InputError, match=r"different version of nutpie \(0.16.0, now "):
        tp.calibrate(normal_mean(), simulations=4, out=tmp_path, **OPTIONS)


def test_edit_of_a_local_sampler_module_prevents_resuming(tmp_path, monkeypatch):
    source = tmp_path / "local_sampler.py"
    source.write_text("SCALE = 1.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("local_sampler")
    monkeypatch.setitem(sys.modules, "local_sampler", module)

    def sample(model, seed):
        return conjugate(scale=module.SCALE)(model, seed, 2, 100)

    options = OPTIONS | {"sampler": sample, "out": tmp_path / "run"}
    tp.calibrate(normal_mean(), simulations=2, **options)
    assert tp.calibrate(normal_mean(), simulations=3, **options).simulations == 3
    source.write_text("SCALE = 0.5\n")
    with pytest.raises(tp.InputError, match="different version of local_sampler"):
        tp.calibrate(normal_mean(), simulations=4, **options)


def test_versions_cover_library_functions_and_local_imports():
    def sample(model):
        import scipy.stats

        return scipy.stats.norm.rvs(size=(2, 10))

    assert get_sampler_versions(sample) == {"scipy": version("scipy")}
    assert get_sampler_versions(pm.sample)["nutpie"] == version("nutpie")


def test_dask_task_that_kills_every_worker_says_how_to_resume():
    from distributed import Client, LocalCluster

    def exit_process(model):
        os._exit(1)

    scheduler = {"dashboard_address": "127.0.0.1:0", "dashboard": False, "allowed_failures": 0}
    loopback = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": scheduler}
    with (
        LocalCluster(n_workers=1, threads_per_worker=1, **loopback) as cluster,
        Client(cluster) as client,
        pytest.raises(tp.SamplingError, match=r"KilledWorker.*out=.*resumes"),
    ):
        tp.calibrate(normal_mean(), sampler=exit_process, simulations=1, executor=client)
