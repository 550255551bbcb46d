"""Functions from truepost's own code generator, cached in memory and on disk."""

import ctypes
import hashlib
import logging
import pickle
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
import pymc
import pytensor
import scipy
from pytensor.graph.fg import FunctionGraph

from truepost.compilation import cache as disk_cache
from truepost.compilation.codegen.jit import LoadedObject, describe_code_generator
from truepost.compilation.codegen.memory import ConstantLayout
from truepost.compilation.codegen.views import UnsupportedGraphError
from truepost.compilation.function import NativeFunction, Shape, append_gradient, split_last_axis
from truepost.core.types import Array
from truepost.graph.evaluation import PointwiseFunction
from truepost.graph.hashing import GraphHasher
from truepost.graph.partial_evaluation import BoundGraph

_logger = logging.getLogger(__name__)

_SETUP_SIGNATURE = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)
# New code is tested at a point in this interval, where most constrained inputs are valid too.
_TEST_INTERVAL = (0.2, 0.8)
# Relative to an output's largest element. It allows for float32 and for poor conditioning.
_TEST_TOLERANCE = 1e-5


@dataclass(frozen=True)
class Kernel:
    """Object code with the functions of `emitter`, and the layout of its constants."""

    code: bytes
    layout: ConstantLayout

    @cached_property
    def loaded_object(self) -> LoadedObject:
        return LoadedObject(self.code)


class KernelFunction(NativeFunction):
    """A kernel with a copy of its data."""

    def __init__(
        self, kernel: Kernel, data: Sequence[Array], shapes: Sequence[Shape], output_size: int
    ) -> None:
        self._loaded_object, self.data = kernel.loaded_object, data
        self.input_size, self.output_size = sum(map(prod, shapes)), output_size
        self.address = self._loaded_object.get_address("main")
        self.argument_table = kernel.layout.create_region(data)
        run_setup = _SETUP_SIGNATURE(self._loaded_object.get_address("setup"))
        if not run_setup(0, 0, self.argument_table.ctypes.data):
            raise IndexError("An index in the model's data is out of bounds for the indexed array.")


# Under a graph's key: the indices of the data that its kernels fix, or None if it is unsupported.
# Under that key extended by those data: a kernel.
_entries: dict[str, Any] = {}
_lock = threading.RLock()


def bind_kernel(
    graph: BoundGraph, shapes: Sequence[Shape], output_size: int, gradient: bool
) -> KernelFunction | None:
    """The graph as a kernel, or None if the code generator does not support it."""
    if graph.opaque_objects:
        return None
    data = list(graph.data.values())
    all_shapes = [tuple(map(int, shape)) for shape in (*shapes, *(array.shape for array in data))]
    key = f"{graph.digest}{gradient}{all_shapes}{int(output_size)}{_describe_toolchain()}"

    def extend_key(indices: list[int]) -> str:
        return key + GraphHasher().hash_value([indices, [data[i] for i in indices]])

    with _lock:
        if (fixed_data := _read_entry(key, default=[])) is None:
            return None
        if (kernel := _read_entry(extend_key(fixed_data), default=None)) is None:
            try:
                kernel, fixed_data = _build_kernel(graph, shapes, output_size, gradient)
            except UnsupportedGraphError:
                _logger.debug("The code generator does not support the graph", exc_info=True)
                _write_entry(key, None)
                return None
            _write_entry(extend_key(fixed_data), kernel)
            _write_entry(key, fixed_data)
        return KernelFunction(kernel, data, shapes, output_size)


def _build_kernel(
    graph: BoundGraph, shapes: Sequence[Shape], output_size: int, gradient: bool
) -> tuple[Kernel, list[int]]:
    from truepost.compilation.codegen.build import generate_code
    from truepost.compilation.codegen.translation import rewrite_for_translation

    (inputs, outputs), data = graph.clone_graph(), list(graph.data.values())
    if gradient:
        outputs = append_gradient(outputs[0], inputs[: len(shapes)])
    with np.errstate(all="ignore"):
        rewritten = rewrite_for_translation(FunctionGraph(inputs, outputs))
        try:
            code, layout, fixed_data = generate_code(rewritten, shapes, data, output_size)
        except (ValueError, IndexError, RecursionError) as error:
            raise UnsupportedGraphError("An op failed on the shapes of its operands.") from error
        _verify_function(
            KernelFunction(Kernel(code, layout), data, shapes, output_size), rewritten, shapes
        )
    return Kernel(code, layout), fixed_data


def _verify_function(
    function: KernelFunction, graph: FunctionGraph, shapes: Sequence[Shape]
) -> None:
    """Compare with each op's Python implementation, wherever that is not NaN at a test point."""
    point = np.random.default_rng(0).uniform(*_TEST_INTERVAL, function.input_size)
    reference = PointwiseFunction(graph.inputs, graph.outputs, {})
    arguments = [*split_last_axis(point, shapes)[: len(shapes)], *function.data]
    outputs, _ = next(reference.iterate_evaluations(arguments))
    if sum(output.size for output in outputs) != function.output_size:
        return  # An op raised an exception at the test point.
    results = split_last_axis(function(point)[0], [output.shape for output in outputs])
    for actual, expected in zip(results, outputs, strict=True):
        scale = np.abs(expected[np.isfinite(expected)].astype(float)).max(initial=_TEST_TOLERANCE)
        is_close = np.isclose(actual, expected, rtol=0, atol=_TEST_TOLERANCE * scale)
        if not np.all(is_close | np.isnan(expected)):
            raise UnsupportedGraphError(f"The kernel gives {actual}, but PyTensor {expected}.")


def _read_entry(key: str, default: Any) -> Any:
    if key not in _entries:
        if (content := disk_cache.read_entry(_hash_key(key))) is None:
            return default
        _entries[key] = pickle.loads(content)
    return _entries[key]


def _write_entry(key: str, value: Any) -> None:
    disk_cache.write_entry(_hash_key(key), pickle.dumps(value))
    _entries[key] = value


def _hash_key(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


def _describe_toolchain() -> str:
    versions = [library.__version__ for library in (np, pymc, pytensor, scipy)]
    return f"{versions}{pytensor.config.floatX}{describe_code_generator()}"
