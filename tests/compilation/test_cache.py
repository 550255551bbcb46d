import os
import subprocess
import sys

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import stats

from truepost.compilation import (
    GraphCompiler,
    LogDensity,
    cache,
    compiler,
    kernel,
    numba_backend,
    numba_function,
)

Y = np.array([2.9, 4.4, 1.7, 3.8, 5.1])
DENSITY_SCRIPT = """
import numpy as np, pymc as pm
from truepost.compilation import LogDensity
with pm.Model() as model:
    mu = pm.Normal("mu", 0.7, 2.5)
    pm.Normal("y", mu {operator} 3.5, 1.5, observed=[2.9, 4.4])
    # This is 0, and only Numba compiles it.
    pm.Potential("zero", pm.math.stack([mu + 1, mu]).argmax().astype("float64"))
print(LogDensity(model).value_and_gradient(np.array([1.3]))[0, 0])
"""
SAMPLING_SCRIPT = """
import numpy as np, pymc as pm, truepost as tp
with pm.Model() as model:
    pm.Normal("y", pm.Normal("mu", 1.5, 2), 3, observed=np.linspace(-1, 4, 6))
print(float(tp.sample(model, seed=1).posterior["mu"].sum()))
"""


def compute_log_density(y=Y, prior=pm.Normal, scale=2.5):
    with pm.Model() as model:
        pm.Normal("y", prior("mu", 0.7, scale), 1.5, observed=y)
    return LogDensity(model).value_and_gradient(np.array([1.3]))[0, 0]


def compute_expected(y=Y, prior=stats.norm, scale=2.5):
    return pytest.approx(prior.logpdf(1.3, 0.7, scale) + stats.norm.logpdf(y, 1.3, 1.5).sum())


@pytest.fixture(params=["kernel", "numba"])
def compilations(request, tmp_path, monkeypatch):
    """An empty cache, and a list that grows each time that a model is compiled."""
    monkeypatch.setenv("TRUEPOST_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(numba_backend, "_loaded_functions", {})
    monkeypatch.setattr(kernel, "_entries", {})
    module, name = kernel, "_build_kernel"
    if request.param == "numba":
        monkeypatch.setattr(compiler, "bind_kernel", lambda *args: None)
        module, name = numba_function, "_generate_source"
    calls, generate = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: calls.append(args) or generate(*args))
    return calls


def test_new_data_reuse_code_and_new_structure_recompiles(compilations):
    assert compute_log_density() == compute_expected()
    assert compute_log_density(3 * Y) == compute_expected(3 * Y)
    assert compute_log_density(scale=7.5) == compute_expected(scale=7.5)
    assert len(compilations) == 1
    assert compute_log_density(Y[:3]) == compute_expected(Y[:3])
    assert compute_log_density(prior=pm.Laplace) == compute_expected(prior=stats.laplace)
    assert len(compilations) == 3


def test_disk_cache_misses_only_after_corruption_or_library_upgrade(compilations, monkeypatch):
    def count_compilations_after_restart():
        numba_backend._loaded_functions.clear()
        kernel._entries.clear()
        assert compute_log_density() == compute_expected()
        return len(compilations)

    assert [count_compilations_after_restart(), count_compilations_after_restart()] == [1, 1]
    for path in cache.get_directory().iterdir():
        path.write_bytes(path.read_bytes()[:-100])
    assert [count_compilations_after_restart(), count_compilations_after_restart()] == [2, 2]

    monkeypatch.setattr(pm, "__version__", "6.99.0")
    monkeypatch.setattr(
        numba_backend, "_describe_toolchain", numba_backend._describe_toolchain.__wrapped__
    )
    assert count_compilations_after_restart() == 3


def test_unwritable_cache_directory_is_ignored(compilations, tmp_path):
    # Permissions do not bind root, but nobody can create a directory under a file.
    (tmp_path / "cache").write_text("not a directory")
    assert compute_log_density() == compute_expected()
    assert (tmp_path / "cache").read_text() == "not a directory"


def test_least_recently_used_entries_are_evicted(compilations, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 2500)
    for age, key in enumerate(["old", "older"], start=1):
        cache.write_entry(key, b"x" * 1000)
        os.utime(cache.get_directory() / key, (1e6 / age, 1e6 / age))
    assert cache.read_entry("older") == b"x" * 1000
    cache.write_entry("new", b"y" * 1000)
    assert sorted(path.name for path in cache.get_directory().iterdir()) == ["new", "older"]


@pytest.fixture
def environment(tmp_path):
    """For processes whose disk caches start empty."""
    return os.environ | {
        "TRUEPOST_CACHE": str(tmp_path / "truepost"),
        "PYTENSOR_FLAGS": f"base_compiledir={tmp_path / 'pytensor'}",
    }


def test_seed_gives_same_draws_from_fresh_and_cached_code(environment):
    command = [sys.executable, "-c", SAMPLING_SCRIPT]
    fresh, stored = (subprocess.check_output(command, env=environment) for _ in range(2))
    assert np.isfinite(float(fresh))
    assert fresh == stored


def test_concurrent_processes_then_edited_model_over_corrupt_cache(tmp_path, environment):
    script = tmp_path / "model.py"

    def run_script(operator, mean, process_count):
        script.write_text(DENSITY_SCRIPT.format(operator=operator))
        expected = stats.norm.logpdf([1.3, 2.9, 4.4], [0.7, mean, mean], [2.5, 1.5, 1.5]).sum()
        children = [
            subprocess.Popen([sys.executable, script], env=environment, stdout=subprocess.PIPE)
            for _ in range(process_count)
        ]
        for process in children:
            assert float(process.communicate()[0]) == pytest.approx(expected)

    run_script("+", 1.3 + 3.5, process_count=2)
    run_script("+", 1.3 + 3.5, process_count=1)
    for path in tmp_path.glob("pytensor/numba/*"):
        path.write_bytes(path.read_bytes()[:200])
    run_script("*", 1.3 * 3.5, process_count=1)


def test_opaque_op_is_not_written_to_disk(compilations):
    compute_log_density()
    entries = set(cache.get_directory().iterdir())
    x, double = (
        pt.dscalar(),
        pytensor.wrap_py([pt.dscalar], [pt.dscalar])(lambda y: np.asarray(2 * y)),
    )
    assert GraphCompiler([x], [double(x)]).bind({}, [()], 1)(np.array([1.7]))[0, 0] == 3.4
    assert set(cache.get_directory().iterdir()) == entries
