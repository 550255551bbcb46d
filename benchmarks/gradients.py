"""CPU time of one gradient and of compilation, for a kernel and for PyTensor's Numba backend.

Usage: gradients.py [MODEL...]. Set TRUEPOST_CACHE to an empty directory to time the compilation.
"""

import sys
import time
from unittest import mock

import numpy as np
from applied import MODELS
from measurement import print_header, print_row

from truepost.compilation import LogDensity, compiler
from truepost.core.parallel import limit_cores
from truepost.problem import create_problem

POINT_COUNT, REPEAT_COUNT = 200, 7


def measure_backend(model):
    """Return the seconds to compile, the seconds for each gradient, and the results."""
    density, rng = LogDensity(model), np.random.default_rng(0)
    points = density.compute_initial_point({}, rng)
    points = points + rng.uniform(-0.3, 0.3, (POINT_COUNT, density.size))
    times = [time.process_time()]
    function = density.value_and_gradient
    times.append(time.process_time())
    for _ in range(REPEAT_COUNT):
        results = function(points)
        times.append(time.process_time())
    compile_seconds, *batch_seconds = np.diff(times)
    return compile_seconds, min(batch_seconds) / POINT_COUNT, results


def compare_backends(name):
    model = create_problem(MODELS[name]()).pymc_model
    if model.discrete_value_vars:
        return
    kernel_compilation, kernel_gradient, actual = measure_backend(model)
    with mock.patch.object(compiler, "bind_kernel", return_value=None):
        numba_compilation, numba_gradient, expected = measure_backend(model)
    is_finite = np.isfinite(expected[:, 0])
    actual, expected = actual[is_finite], expected[is_finite]
    print_row(
        name,
        *(f"{seconds * 1e6:.3g} µs" for seconds in (kernel_gradient, numba_gradient)),
        f"{numba_gradient / kernel_gradient:.1f}×",
        *(f"{seconds:.2g} s" for seconds in (kernel_compilation, numba_compilation)),
        f"{np.max(np.abs(actual - expected) / (1 + np.abs(expected))):.0e}",
    )


if __name__ == "__main__":
    print_header("Model", "Kernel", "Numba", "Ratio", "Compiling", "With Numba", "Difference")
    with limit_cores(1):
        for model_name in sys.argv[1:] or MODELS:
            compare_backends(model_name)
