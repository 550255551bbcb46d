"""Machine code from Numba, cached in memory and on disk.

Numba's cache is keyed by a function's source file, and does not detect corruption. Caching under
a graph's digest requires the private `CompileResult`, which only this module uses.
"""

import hashlib
import pickle
import sys
import uuid
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
import pymc
import pytensor
import scipy
from llvmlite.binding import Linkage
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler, CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.serialize import dumps

from truepost.compilation import cache as disk_cache
from truepost.graph.hashing import hash_source_directory


@dataclass(frozen=True)
class FunctionSource:
    """A function to compile with a C signature; `is_portable` if other processes may load it."""

    function: Callable[..., int]
    signature: Any
    is_portable: bool = True


# Numba never unloads code, so evicting an entry would free nothing.
_loaded_functions: dict[str, tuple[int, object]] = {}
# Code with dynamic globals holds the addresses of large constants, which its source keeps alive.
_referenced_sources: list[FunctionSource] = []


def get_function_address(
    key: str, generate_source: Callable[[], FunctionSource], *, persistent: bool = True
) -> int:
    """The address of the C function cached under `key`. A miss compiles `generate_source()`.

    Unless `persistent`, the code is neither read from disk nor written to it.
    """
    settings = f"{pytensor.config.floatX}{pytensor.config.numba__fastmath}"
    key = hashlib.sha256(f"{key}{_describe_toolchain()}{settings}".encode()).hexdigest()
    if key not in _loaded_functions:
        with global_compiler_lock:
            if key not in _loaded_functions:
                result = _load_function(key) if persistent else None
                result = result or _compile_and_store(key, generate_source, persistent)
                name = result.fndesc.llvm_cfunc_wrapper_name
                _loaded_functions[key] = result.library.get_pointer_to_function(name), result
    return _loaded_functions[key][0]


@contextmanager
def compilation_context() -> Iterator[None]:
    """Load PyTensor's Numba backend, then compile one thread at a time, ignoring warnings.

    The import must come first. It installs warning filters, which leaving `catch_warnings` would
    discard, and it makes the names of the functions that Numba compiles unique across processes,
    which PyTensor's disk cache relies on.
    """
    import pytensor.link.numba.dispatch  # noqa: F401

    with global_compiler_lock, warnings.catch_warnings(action="ignore"):
        yield


def _load_function(key: str) -> CompileResult | None:
    if (content := disk_cache.read_entry(key)) is None:
        return None
    cpu_target.target_context.refresh()
    return CompileResult._rebuild(cpu_target.target_context, *pickle.loads(content))


def _compile_and_store(
    key: str, generate_source: Callable[[], FunctionSource], persistent: bool
) -> CompileResult:
    try:
        result = _compile_source(source := generate_source())
    except numba.NumbaError, OSError, EOFError, pickle.UnpicklingError:
        # PyTensor caches each op separately, and raises an error if that cache is corrupt.
        with pytensor.config.change_flags(numba__cache=False):
            result = _compile_source(source := generate_source())
    if result.library.has_dynamic_globals:
        _referenced_sources.append(source)
    elif source.is_portable and persistent:
        disk_cache.write_entry(key, dumps(result._reduce()))
    return result


class _IsolatedLibrary(JITCodeLibrary):
    """Code that calls a private copy of every function, under a name that no other code uses.

    Otherwise a call binds to whichever copy the process loaded first. Copies round differently,
    so one seed would give different draws once the code came from disk, or in another worker.

    The unique name is required for safety. LLVM changes the parameters and calling convention of
    an internal function, and the JIT linker has one symbol table per process, which includes
    internal symbols. Under its original name, the modified copy would receive the calls of every
    library that is loaded later, including PyMC's.
    """

    def _optimize_final_module(self) -> None:
        suffix = f".truepost.{uuid.uuid4().hex}"
        for function in self._final_module.functions:
            if function.linkage == Linkage.linkonce_odr and not function.name.startswith("NRT_"):
                function.name += suffix
                function.linkage = Linkage.internal
        super()._optimize_final_module()


class _IsolatingCompiler(Compiler):
    def compile_extra(self, function: Callable[..., int]) -> CompileResult:
        self.state.library = _IsolatedLibrary(self.state.targetctx.codegen(), function.__qualname__)
        self.state.library.enable_object_caching()
        return super().compile_extra(function)


def _compile_source(source: FunctionSource) -> CompileResult:
    dispatcher = numba.njit(
        source.function,
        no_cpython_wrapper=True,
        error_model="numpy",
        pipeline_class=_IsolatingCompiler,
    )
    with compilation_context():
        dispatcher.compile(source.signature)
    (result,) = dispatcher.overloads.values()
    return result


@cache
def _describe_toolchain() -> str:
    versions = [library.__version__ for library in (llvmlite, numba, np, pymc, pytensor, scipy)]
    processor = cpu_target.target_context.codegen().magic_tuple()
    return f"{sys.version}{versions}{processor}{hash_source_directory(Path(__file__).parent)}"
