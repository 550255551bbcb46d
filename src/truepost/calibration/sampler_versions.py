"""The versions of the code that a sampler runs, which a checkpoint records."""

import dis
import hashlib
import inspect
import sys
from collections.abc import Iterator
from functools import partial
from importlib import metadata, util
from pathlib import Path
from types import CodeType
from typing import Any

from truepost.graph.hashing import is_library_object, is_library_path

# The packages behind truepost's sampler.
DEFAULT_PACKAGES = ("pymc", "nutpie")
# `pm.sample` imports these by name, so a user's code need not mention them.
PYMC_BACKENDS = ("nutpie", "numpyro", "blackjax")
# truepost migrates its checkpoints, and a script's functions are digested one by one.
IGNORED_PACKAGES = frozenset({"truepost", "__main__", "", *sys.stdlib_module_names})
# These hold arrays and do not sample.
CONTAINER_PACKAGES = frozenset({"numpy", "pandas", "xarray"})


def get_sampler_versions(sampler: Any) -> dict[str, str]:
    """A version for each top-level package that `sampler` refers to; None means the default.

    An installed package gives its version number. Code that is imported from a working directory
    or installed as editable changes under one number, so it gives a digest of its source.
    """
    packages = set(DEFAULT_PACKAGES if sampler is None else _find_packages(sampler, set()))
    if sampler is not None and "pymc" in packages:
        packages.update(PYMC_BACKENDS)
    distributions = metadata.packages_distributions()
    versions = {
        package: _get_version(package, distributions.get(package, []))
        for package in sorted(packages - IGNORED_PACKAGES - CONTAINER_PACKAGES)
    }
    return {package: version for package, version in versions.items() if version}


def _find_packages(value: Any, visited: set[int]) -> Iterator[str]:
    """The packages that `value` reaches through modules, classes and library functions."""
    if id(value) in visited:
        return
    visited.add(id(value))
    children: list[Any] = []
    if inspect.ismodule(value):
        yield value.__name__.partition(".")[0]
    elif isinstance(value, partial):
        children = [value.func, *value.args, *value.keywords.values()]
    elif inspect.ismethod(value):
        children = [value.__func__, value.__self__]
    elif inspect.isfunction(value) and not is_library_object(value):
        variables = inspect.getclosurevars(value)
        children = [*variables.globals.values(), *variables.nonlocals.values()]
        children += [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        for instruction in _iterate_instructions(value.__code__):
            if instruction.opname == "IMPORT_NAME":
                yield instruction.argval.partition(".")[0]
            elif instruction.opname == "LOAD_GLOBAL":
                children.append(value.__globals__.get(instruction.argval))
    else:
        yield str(getattr(value, "__module__", "")).partition(".")[0]
        value_type = value if inspect.isclass(value) else type(value)
        if not is_library_object(value):
            children = [
                member for member in vars(value_type).values() if inspect.isfunction(member)
            ]
    for child in children:
        yield from _find_packages(child, visited)


def _iterate_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_instructions(constant)


def _get_version(package: str, distributions: list[str]) -> str:
    """The version of a top-level package, or "" if it cannot be imported."""
    try:
        spec = util.find_spec(package)
    except ValueError:  # A module that was made at run time has no spec.
        return ""
    if spec is None:
        return ""
    directories = list(spec.submodule_search_locations or [])
    if distributions and all(map(is_library_path, directories or [str(spec.origin)])):
        return metadata.version(distributions[0])
    files = [path for directory in directories for path in sorted(Path(directory).rglob("*.py"))]
    if not directories and spec.has_location:
        files = [Path(str(spec.origin))]
    return "source " + hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:8]
