import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import BrokenExecutor, Executor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from calibration.cases import conjugate, normal_mean

import truepost as tp
from truepost.errors import SamplingError

OPTIONS = {"simulations": 40, "seed": 5, "draws": 100}
TESTS_DIRECTORY = str(Path(__file__).parents[1])


@pytest.fixture(scope="module")
def expected_ranks():
    return tp.calibrate(normal_mean(), cores=1, **OPTIONS).ranks


def count_results(directory):
    checkpoint = directory / "simulations.jsonl"
    return checkpoint.read_text().count("\n") if checkpoint.exists() else 0


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_results_depend_only_on_seed(expected_ranks):
    with ThreadPoolExecutor(5) as threads:
        assert np.array_equal(
            tp.calibrate(normal_mean(), executor=threads, **OPTIONS).ranks, expected_ranks
        )
    other = tp.calibrate(normal_mean(), **OPTIONS | {"simulations": 3, "seed": 6})
    assert not np.isin(other.ranks, expected_ranks).any()


def test_run_resumes_after_truncated_line_and_can_be_extended(tmp_path, expected_ranks):
    tp.calibrate(normal_mean(), out=tmp_path, cores=1, **OPTIONS | {"simulations": 30})
    checkpoint = tmp_path / "simulations.jsonl"
    truncated = checkpoint.read_text()[:-25]
    checkpoint.write_text(truncated)
    resumed = tp.calibrate(normal_mean(), out=tmp_path, **OPTIONS | {"seed": None})
    assert np.array_equal(resumed.ranks, expected_ranks)
    assert checkpoint.read_text().removeprefix(truncated).count("\n") == 11


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("model", {"model": normal_mean(prior_sd=2.5)}),
        ("seed", {"seed": 6}),
        ("sampler", {"sampler": conjugate(scale=0.9)}),
        ("choice of options", {"draws": 120}),
        ("set of quantities", {"quantities": {"q": lambda parameters, data: parameters["mu"] + 2}}),
    ],
)
def test_different_run_is_not_resumed(tmp_path, part, change):
    run = OPTIONS | {
        "model": normal_mean(),
        "simulations": 2,
        "out": tmp_path,
        "sampler": conjugate(),
    }
    run["quantities"] = {"q": lambda parameters, data: parameters["mu"] + 1}
    tp.calibrate(**run)
    tp.calibrate(**run | {"model": normal_mean(), "sampler": conjugate(), "alpha": 0.05})
    with pytest.raises(tp.InputError, match=f"different {part},"):
        tp.calibrate(**run | change)
    assert count_results(tmp_path) == 2


def test_unrelated_file_is_not_overwritten(tmp_path):
    (tmp_path / "simulations.jsonl").write_text("unrelated")
    with pytest.raises(tp.InputError, match="not a checkpoint"):
        tp.calibrate(normal_mean(), out=tmp_path)
    assert (tmp_path / "simulations.jsonl").read_text() == "unrelated"


def test_broken_executor_error_explains_resuming():
    class FailingExecutor(Executor):
        def submit(self, *args):
            raise BrokenExecutor

    with pytest.raises(SamplingError, match="resumes"):
        tp.calibrate(normal_mean(), executor=FailingExecutor())


def test_unpicklable_function_runs_in_process_with_note(monkeypatch):
    monkeypatch.setattr("truepost.calibration.executors._MIN_SECONDS_PER_PROCESS", 1e-9)
    lock = threading.Lock()

    def sample_with_lock(model, seed):
        with lock:
            time.sleep(0.1)
            return conjugate()(model, seed, 2, 100)

    report = tp.calibrate(normal_mean(), sampler=sample_with_lock, simulations=10, cores=2)
    assert report.failed == 0
    assert "Only one core was used" in report.notes[0]


# It has no __main__ guard, and is long enough to start processes. The first of them to take a
# simulation dies, and the ones that replace it create a marker file.
SCRIPT = """
import os, signal, time
from pathlib import Path
from calibration.cases import custom_normal
import truepost as tp

os.environ.setdefault("PARENT", str(os.getpid()))

def double_mu(parameters, data):
    if os.environ["PARENT"] == str(os.getpid()):
        time.sleep(0.004)
    elif not Path("died").exists():
        Path("died").write_text(str(os.getpid()))
        os.kill(os.getpid(), signal.SIGKILL)
    else:
        Path("working").touch()
    return 2 * parameters["mu"]

tp.calibrate(
    custom_normal(), simulations=5000, seed=5, draws=100, cores=3, out="out",
    quantities={"doubled": double_mu},
)
"""


def test_script_survives_lost_worker_and_resumes_after_sigkill(tmp_path, monkeypatch):
    (tmp_path / "script.py").write_text(SCRIPT)
    monkeypatch.chdir(tmp_path)
    run = subprocess.Popen(
        [sys.executable, "script.py"], env=os.environ | {"PYTHONPATH": TESTS_DIRECTORY}
    )
    try:
        wait_until(lambda: Path("working").exists() or run.poll() is not None)
        before = count_results(tmp_path / "out")
        wait_until(lambda: count_results(tmp_path / "out") > before + 10 or run.poll() is not None)
        workers = psutil.Process(run.pid).children()
    finally:
        run.send_signal(signal.SIGKILL)
    assert run.wait() == -signal.SIGKILL
    wait_until(lambda: not any(map(is_alive, workers)))

    # The same script, with fewer simulations, from the checkpoint and without it.
    saved = count_results(tmp_path / "out")
    script = SCRIPT.replace("5000", str(saved + 20)).replace("cores=3", "cores=1")
    script = script.replace("tp.calibrate(", "report = tp.calibrate(")
    monkeypatch.setenv("PARENT", "none")
    exec(script, resumed := {})
    exec(script.replace('"out"', "None"), fresh := {})
    assert np.array_equal(resumed["report"].ranks, fresh["report"].ranks)
    assert resumed["report"].failed == 0
    assert count_results(tmp_path / "out") == saved + 20


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_dask_cluster_that_loses_worker_gives_same_ranks(tmp_path, expected_ranks):
    from distributed import Client, LocalCluster

    loopback = {"host": "127.0.0.1", "dashboard_address": None}
    http = {"scheduler_kwargs": {"dashboard_address": "127.0.0.1:0", "dashboard": False}}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **loopback, **http) as cluster,
        Client(cluster) as client,
        ThreadPoolExecutor(1) as background,
    ):
        worker_pid = next(iter(client.run(os.getpid).values()))
        run = background.submit(
            tp.calibrate, normal_mean(), executor=client, out=tmp_path, **OPTIONS
        )
        wait_until(lambda: count_results(tmp_path) or run.done())
        os.kill(worker_pid, signal.SIGKILL)
        assert count_results(tmp_path) < OPTIONS["simulations"]
        assert np.array_equal(run.result().ranks, expected_ranks)
    assert count_results(tmp_path) == OPTIONS["simulations"]
