"""truepost leaves the process, the model and PyTensor's disk cache unchanged."""

import subprocess
import sys
import warnings

import numpy as np
import pymc as pm
import pytensor
from interleaving import run_process
from llvmlite.binding import Linkage
from threadpoolctl import threadpool_info

import truepost as tp
from truepost.compilation import LogDensity, compiler, numba_backend

Y = np.array([2.0, 4.0, 1.0, 3.0, 7.0])


def test_pymc_and_truepost_interleave_with_cold_and_warm_caches(tmp_path):
    # This model crashes the first process if the internal symbols of the two libraries collide.
    models = ["NegativeBinomial"]
    run_process(tmp_path, ["truepost", "nutpie", "pymc"], models)
    # PyMC runs first on the cache entries written above; then truepost's code comes from disk,
    # and PyMC compiles a new graph after it.
    run_process(tmp_path, ["pymc", "truepost"], [*models, "StudentT"])


def test_internal_functions_have_unique_symbol_names(tmp_path, monkeypatch):
    monkeypatch.setenv("TRUEPOST_CACHE", str(tmp_path))
    monkeypatch.setattr(numba_backend, "_loaded_functions", {})
    monkeypatch.setattr(compiler, "bind_kernel", lambda *args: None)
    with pm.Model() as model:
        pm.NegativeBinomial("y", mu=3.5, alpha=pm.Exponential("alpha", 0.5), observed=Y)
    assert LogDensity(model).value_and_gradient is not None
    names = [
        function.name
        for _, result in numba_backend._loaded_functions.values()
        for function in result.library.get_defined_functions()
        if function.linkage == Linkage.internal and function.name.startswith("_ZN")
    ]
    assert names
    assert all(".truepost." in name for name in names)


def test_sampling_changes_neither_the_model_nor_global_state():
    with pm.Model() as model:
        x, noise = pm.Data("x", Y / 3), pm.Normal.dist(0, 2)
        mu = pm.Normal("mu", 0.7, 2.5, initval="prior")
        pm.Deterministic("noisy", mu + noise)
        pm.Normal("y", mu * x, 1.5, observed=Y)

    def capture_state():
        generators = [rv.owner.inputs[0].get_value() for rv in (mu, noise)]
        return [
            pytensor.dprint([*model.basic_RVs, *model.deterministics], file="str"),
            dict(model.rvs_to_values),
            [x.get_value().tolist(), model.rvs_to_values[model["y"]].data.tolist()],
            [generator.bit_generator.state for generator in generators],
            np.random.get_state()[1].tolist(),  # noqa: NPY002
            [np.geterr(), list(warnings.filters), str(pytensor.config), threadpool_info()],
            pm.Model.get_context(error_if_none=False),
        ]

    # The first call imports modules, which register warning filters and load libraries.
    tp.sample(model, seed=1, draws=5, tune=5)
    expected = capture_state()
    tree = tp.sample(model, seed=2, draws=5, tune=5)
    tree.observed_data["y"].values[:] = tree.constant_data["x"].values[:] = 0
    assert capture_state() == expected


def test_nutpie_imports_after_its_extension_module_was_loaded_alone():
    script = (
        "from truepost.sampling.nuts import _load_extension\n"
        "extension = _load_extension()\n"
        "import nutpie._lib\n"
        "assert nutpie._lib is extension and nutpie.zarr_store is extension.store\n"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
