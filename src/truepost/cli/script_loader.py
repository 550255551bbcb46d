"""A user's Python file, and the model or function that it defines."""

import inspect
import runpy
import sys
import traceback
from pathlib import Path
from typing import Any

import truepost as tp
from truepost.errors import InputError

_MODULE_NAME = "truepost_script"


def is_script(target: str) -> bool:
    """Whether an argument is FILE.py or FILE.py:NAME."""
    return split_target(target)[0].suffix.lower() == ".py"


class ScriptLoader:
    """Runs each file once, and traces errors back to its lines."""

    def __init__(self) -> None:
        self._namespaces: dict[Path, dict[str, Any]] = {}

    def load_model(self, target: str) -> Any:
        """The PyMC, Bambi or textbook model that `target` names, or else the only one."""
        path, name = split_target(target)
        candidate = self.load_object(target) if name else self._find_single_model(path)
        if not _is_model(candidate) and callable(candidate):
            try:
                inspect.signature(candidate).bind()
            except TypeError as error:
                message = f"{target} must be callable with no arguments: {error}."
                raise InputError(message) from error
            candidate = candidate()
        if not _is_model(candidate):
            raise InputError(f"{target} evaluates to a {type(candidate).__name__}, not a model.")
        return candidate

    def load_object(self, target: str) -> Any:
        path, name = split_target(target)
        if not name:
            raise InputError(f"Expected FILE.py:NAME, got {target}.")
        namespace = self._run_script(path)
        if name not in namespace:
            raise InputError(f"{path} has no module-level name {name!r}.")
        return namespace[name]

    def format_script_error(self, error: BaseException) -> str | None:
        """The error at its line in the user's files, or None if it never passed through them."""
        script_paths = {str(path) for path in self._namespaces}
        stack = traceback.extract_tb(error.__traceback__)
        if frames := [frame for frame in stack if frame.filename in script_paths]:
            file, line_number, line = frames[-1].filename, frames[-1].lineno, frames[-1].line
        elif isinstance(error, SyntaxError) and error.filename in script_paths:
            return f"{error.filename}, line {error.lineno}: SyntaxError: {error.msg}"
        else:
            return None
        cause = f"{type(error).__name__}: {error}"
        if isinstance(error, SystemExit):
            cause = f"the script exits here ({error.code}). Put this under a __main__ guard."
        return f"{file}, line {line_number}: {cause}\n    {line}"

    def _run_script(self, path: Path) -> dict[str, Any]:
        if path not in self._namespaces:
            if not path.is_file():
                raise InputError(f"The script {path} does not exist or is not a file.")
            self._namespaces[path] = {}
            # As under `python FILE.py`, it can import sibling modules and receives no arguments.
            sys.path.insert(0, str(path.resolve().parent))
            arguments, sys.argv = sys.argv, [str(path)]
            try:
                self._namespaces[path] = runpy.run_path(str(path), run_name=_MODULE_NAME)
            finally:
                sys.argv = arguments
        return self._namespaces[path]

    def _find_single_model(self, path: Path) -> Any:
        namespace = self._run_script(path)
        models = {
            id(getattr(value, "root", value)): name
            for name, value in sorted(namespace.items(), key=lambda item: _is_root(item[1]))
            if _is_model(value)
        }
        names = list(models.values()) or [
            name
            for name, value in namespace.items()
            if isinstance(value, type)
            and issubclass(value, tp.Textbook)
            and value.__module__ == _MODULE_NAME
        ]
        if len(names) == 1:
            return namespace[names[0]]
        if names:
            raise InputError(
                f"{path} defines several models: {', '.join(names)}. Choose one, as in "
                f"{path}:{names[0]}."
            )
        raise InputError(
            f"{path} defines no model at module level, and code under a __main__ guard does not "
            f"run. If a function returns the model, name it: {path}:NAME."
        )


def split_target(target: str) -> tuple[Path, str]:
    file, _, name = target.rpartition(":")
    return (Path(file), name) if file.lower().endswith(".py") else (Path(target), "")


def _is_model(value: Any) -> bool:
    # A script that defines a model has imported its library.
    pymc, bambi = sys.modules.get("pymc"), sys.modules.get("bambi")
    return (
        isinstance(value, tp.Textbook)
        or (pymc is not None and isinstance(value, pymc.model.core.BaseModel))
        or (bambi is not None and isinstance(value, bambi.Model))
    )


def _is_root(value: Any) -> bool:
    """Whether a model is not nested in another."""
    return _is_model(value) and getattr(value, "parent", None) is None
