"""Compile LLVM IR for this processor, and load object code, with llvmlite alone.

Each object has its own execution engine, so it shares no symbols with Numba or with other objects.
"""

import sys
from functools import cache
from pathlib import Path

import llvmlite
from llvmlite import binding

from truepost.graph.hashing import hash_source_directory


def compile_object(source: str, *, vectorize: bool = False) -> bytes:
    """Object code from IR. Unless LLVM is to `vectorize` it, only a few quick passes run."""
    machine, context = _create_target_machine(), binding.create_context()
    with binding.parse_assembly(source, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        builder = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(2))
        if vectorize:
            passes = builder.getModulePassManager()
        else:
            passes = binding.create_new_module_pass_manager()
            passes.add_sroa_pass()
            passes.add_simplify_cfg_pass()
        passes.run(module, builder)
        return machine.emit_object(module)


class LoadedObject:
    """Machine code, which stays in memory for as long as this object exists."""

    def __init__(self, code: bytes) -> None:
        self._engine = binding.create_mcjit_compiler(
            binding.parse_assembly(""), _create_target_machine()
        )
        self._code = code
        self._engine.add_object_file(binding.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def get_address(self, name: str) -> int:
        return self._engine.get_function_address(name)


@cache
def describe_code_generator() -> str:
    """All that determines the machine code of a program: versions, source and processor."""
    directory = Path(__file__).parent
    sources = [
        hash_source_directory(path) for path in (directory, directory / "rules", directory.parent)
    ]
    return f"{sys.version}{llvmlite.__version__}{_describe_processor()}{sources}"


@cache
def _describe_processor() -> tuple[str, str, str]:
    features = binding.get_host_cpu_features().flatten()
    return binding.get_process_triple(), binding.get_host_cpu_name(), features


def _create_target_machine() -> binding.TargetMachine:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    triple, name, features = _describe_processor()
    target = binding.Target.from_triple(triple)
    # The relocation models are those that Numba uses.
    relocation = "static" if target.name.startswith("x86") else "default"
    return target.create_target_machine(name, features, reloc=relocation, jit=True)
