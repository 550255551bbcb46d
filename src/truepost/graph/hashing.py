"""Digests of graphs and of Python objects, which are the same in every process.

Compiled code is cached under the digest of its graph. A checkpoint also has to identify a user's
functions and ops, for which no exact digest exists: `hash_object` approximates one.
"""

import dataclasses
import hashlib
import inspect
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache, partial
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import numpy as np
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.op import HasInnerGraph, Op
from pytensor.graph.traversal import toposort
from pytensor.graph.type import Type
from pytensor.scalar import ScalarOp
from scipy import sparse

# Attributes that PyTensor computes from the rest of an op, most of them on first use, and a scan's
# timers. `fgraph` is covered as the inner graph.
_DERIVED_ATTRIBUTES = frozenset(
    {
        *("fgraph", "nfunc", "ufunc", "_ufunc", "_name", "_c_code", "_py_perform_fn"),
        *("_fn", "_fn_wrapped", "_connection_pattern", "_frozen_lop", "_frozen_rop"),
        *("_lop_op_cache", "_rop_op_cache", "_inner_shape_template", "_inner_shape_frozen"),
        *("t_call", "t_fn", "inner_float16", "nodenames"),
    }
)
# What an op with an inner graph may hold beside that graph: loop layout and custom gradients.
_INNER_GRAPH_SETTINGS = ("info", "truncate_gradient", "is_while", "pullback_overrides")
# Packages whose version or source is part of the cache key.
_VERSIONED_PACKAGES = ("builtins", "numpy", "pymc", "pytensor", "scipy", "truepost")
# Ends the recursion of `hash_object` through objects that refer to each other.
_MAX_OBJECT_DEPTH = 12

_serialize_type = lru_cache(maxsize=1024)(repr)


class GraphHasher:
    """Hashes the structure of a graph, its constants, and every instance attribute of its ops.

    `__props__` alone would not do: it omits attributes that change a result, such as the options
    of `root_scalar`.

    Attributes:
        opaque_objects: Objects with no exact serialization, such as a user's Op, which the digest
            refers to by index. Equal digests imply equal functions only if these are equal too.
    """

    def __init__(self) -> None:
        self.opaque_objects: list[object] = []
        # The op is stored beside its text so that its id is not reused.
        self._op_texts: dict[int, tuple[Op, str]] = {}

    def hash_graph(self, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> str:
        names = {variable: f"in{i}" for i, variable in enumerate(inputs)}

        def get_name(x: Variable) -> str:
            if x not in names:
                value = x.data if isinstance(x, Constant) else x
                names[x] = _serialize_type(x.type) + self.serialize(value)
            return names[x]

        lines = [_serialize_type(variable.type) for variable in inputs]
        for i, node in enumerate(toposort(outputs, blockers=inputs)):
            types = [_serialize_type(output.type) for output in node.outputs]
            lines.append(f"{self.serialize_op(node.op)}{list(map(get_name, node.inputs))}{types}")
            names |= {output: f"{i}.{j}" for j, output in enumerate(node.outputs)}
        return self.hash_value("\n".join([*lines, *map(get_name, outputs)]))

    def hash_value(self, value: Any) -> str:
        return _hash_bytes(self.serialize(value).encode())

    def serialize(self, value: Any) -> str:
        match value:
            case None | str() | int() | float() | slice() | np.generic() | np.dtype() | Type():
                return repr(value)
            case np.ndarray() if value.size == 1:
                return f"{value.dtype.str}{value.shape}{self.serialize(value.item())}"
            case np.ndarray() if value.dtype != object:
                return f"{value.dtype.str}{value.shape}{_hash_bytes(value.tobytes())}"
            case sparse.spmatrix() | sparse.sparray() if value.format in ("csr", "csc"):
                arrays = [value.data, value.indices, value.indptr]
                return self.serialize([value.format, value.shape, arrays])
            case tuple() | list():
                return f"({', '.join(map(self.serialize, value))})"
            case Mapping():
                return self.serialize(list(value.items()))
            case Op():
                return self.serialize_op(value)
            case type() if name := _get_versioned_name(value):
                return name
            case type() | FunctionType():
                return self.serialize_definition(value)
            case _ if dataclasses.is_dataclass(value) and _get_versioned_name(type(value)):
                return self.serialize([getattr(value, f.name) for f in dataclasses.fields(value)])
        return self.register_opaque(value)

    def serialize_definition(self, value: type | FunctionType) -> str:
        if not _is_importable(value):
            return self.register_opaque(value)
        return f"{value.__module__}.{value.__qualname__}{_get_versioned_name(value)}"

    def serialize_op(self, op: Op) -> str:
        if id(op) not in self._op_texts:
            # A placeholder ends the recursion if an attribute refers back to the op.
            self._op_texts[id(op)] = op, f"op{len(self._op_texts)}"
            if _is_importable(type(op)):
                names = sorted(vars(op).keys() - _DERIVED_ATTRIBUTES)
                state = {name: vars(op)[name] for name in names if not name.startswith("__")}
                self._op_texts[id(op)] = op, self.serialize_props(op) + self.serialize(state)
            else:
                self._op_texts[id(op)] = op, self.register_opaque(op)
        return self._op_texts[id(op)][1]

    def serialize_props(self, op: Op) -> str:
        """The op's class, its `__props__` and its inner graph."""
        class_name, props = _get_versioned_name(type(op)), getattr(op, "__props__", None)
        if class_name is None or (props is None and not isinstance(op, HasInnerGraph | ScalarOp)):
            return self.register_opaque(op)
        parts = [getattr(op, prop) for prop in props or () if prop != "fgraph"]
        if isinstance(op, HasInnerGraph):
            parts.append(self.hash_graph(op.inner_inputs, op.inner_outputs))
            parts += [getattr(op, name, None) for name in _INNER_GRAPH_SETTINGS]
        return class_name + self.serialize(parts)

    def register_opaque(self, value: object) -> str:
        self.opaque_objects.append(value)
        return f"<opaque {len(self.opaque_objects)}>"


def hash_object(value: Any) -> str:
    """A digest of the numbers and bytecode that `value` reaches; library objects count by name.

    Checkpoints store it, so a change to the serialization stops them from resuming.
    """
    return _hash_bytes(_serialize_object(value, _MAX_OBJECT_DEPTH).encode())[:32]


@cache
def hash_source_directory(directory: Path) -> str:
    return _hash_bytes(b"".join(path.read_bytes() for path in sorted(directory.glob("*.py"))))


def is_library_path(path: object) -> bool:
    """Whether `path` lies in the standard library or in a directory of installed packages."""
    file = Path(str(path))
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(file.parts)
    return is_installed or file.is_relative_to(sysconfig.get_path("stdlib"))


def is_library_object(value: Any) -> bool:
    """Whether a function, or the class of an instance, comes from an installed package."""
    module = inspect.getmodule(value if inspect.isfunction(value) else type(value))
    return is_library_path(getattr(module, "__file__", ""))


def _serialize_object(value: Any, depth: int) -> str:
    recurse = partial(_serialize_object, depth=depth - 1)
    match value:
        case None | str() | bytes() | int() | float() | np.generic():
            return repr(value)
        case np.ndarray() if value.dtype != object:
            return f"{value.shape}{_hash_bytes(value.tobytes())[:32]}"
        case _ if depth == 0 or inspect.ismodule(value) or inspect.isclass(value):
            return getattr(value, "__name__", "")
        case tuple() | list():
            return f"({', '.join(map(recurse, value))})"
        case frozenset() | set():
            return str(sorted(map(recurse, value)))
        case dict():
            return f"({', '.join(f'{key}={recurse(item)}' for key, item in value.items())})"
        case CodeType():
            return recurse([value.co_code, value.co_names, value.co_consts])
        case partial():
            return recurse([value.func, value.args, value.keywords])
        case _ if inspect.ismethod(value):
            return recurse([value.__func__, value.__self__])
        case _ if hasattr(value, "to_numpy"):
            return recurse(value.to_numpy())
        case _ if is_library_object(value):
            return getattr(value, "__qualname__", type(value).__qualname__)
        case _ if inspect.isfunction(value):
            closure = inspect.getclosurevars(value)
            variables = dict(sorted({**closure.globals, **closure.nonlocals}.items()))
            return recurse([value.__code__, value.__defaults__, value.__kwdefaults__, variables])
    methods = [x.__code__ for x in vars(type(value)).values() if inspect.isfunction(x)]
    return recurse([type(value), methods, getattr(value, "__dict__", None)])


def _hash_bytes(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _is_importable(definition: type | FunctionType) -> bool:
    """Whether a class or function is defined at module level in a versioned package."""
    module = definition.__module__ or ""
    imported = getattr(sys.modules.get(module), definition.__qualname__, None)
    return imported is definition and module.partition(".")[0] in _VERSIONED_PACKAGES


def _get_versioned_name(definition: type | FunctionType) -> str | None:
    """A name that determines the definition's behavior, given the libraries' versions."""
    name = f"{definition.__module__}.{definition.__qualname__}"
    if "<locals>" in name:
        return None
    match name.partition(".")[0]:
        case "pytensor" | "pymc" | "builtins":
            return name
        case "truepost":
            # A checkout changes under one version number.
            return name + hash_source_directory(Path(inspect.getfile(definition)).parent)
    return None
