"""The models that a command operates on, each with its hyperparameters and data."""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from truepost import files, models  # type: ignore[attr-defined]
from truepost.cli.arguments import READER_OPTIONS, replace_keywords_with_flags
from truepost.cli.script_loader import ScriptLoader, is_script, split_target
from truepost.errors import InputError
from truepost.files.atomic import name_subdirectories
from truepost.textbook import Textbook

if TYPE_CHECKING:
    from pandas import DataFrame


_TABLE_OPTIONS = ("columns", *READER_OPTIONS)


@dataclass(frozen=True)
class ModelInput:
    """A model, with the name under which its results are reported."""

    name: str
    model: Any
    data: DataFrame | None = None
    output_directory: Path | None = None

    @property
    def is_textbook(self) -> bool:
        """Whether `--data`, `--set` and `simulate` apply."""
        return isinstance(self.model, Textbook)

    @property
    def notes(self) -> tuple[str, ...]:
        """What the table reader skipped or inferred."""
        notes = () if self.data is None else self.data.attrs["notes"]
        return tuple(map(replace_keywords_with_flags, notes))


def load_inputs(
    targets: Sequence[str], options: Namespace, loader: ScriptLoader
) -> list[ModelInput]:
    """Load every input first, so that an invalid one raises before any long run."""
    inputs = [_load_model(target, loader) for target in dict.fromkeys(targets)]
    inputs = _set_hyperparameters(inputs, dict(options.set))
    # `compare` applies the reader options to its draws too, so only --columns needs --data there.
    data_options = ("columns",) if options.command == "compare" else _TABLE_OPTIONS
    if getattr(options, "data", None):
        inputs = [replace(item, data=_read_data(item, options)) for item in inputs]
    elif unused := get_user_options(options, data_options):
        raise InputError(f"--{next(iter(unused)).replace('_', '-')} needs --data.")
    if options.command != "simulate" and getattr(options, "out", None):
        from truepost.reporting.save import validate_output_directory

        for index, name in enumerate(name_subdirectories(item.name for item in inputs)):
            directory = options.out / name if len(inputs) > 1 else options.out
            validate_output_directory(directory)
            inputs[index] = replace(inputs[index], output_directory=directory)
    return inputs


def get_user_options(options: Namespace, names: Sequence[str]) -> dict[str, Any]:
    """The values of the options in `names` that are not None."""
    return {name: vars(options)[name] for name in names if vars(options).get(name) is not None}


def _load_model(target: str, loader: ScriptLoader) -> ModelInput:
    if not is_script(target):
        return ModelInput(target, models.named(target)())
    path, name = split_target(target)
    return ModelInput(f"{path.name}:{name}" if name else path.name, loader.load_model(target))


def _set_hyperparameters(inputs: list[ModelInput], settings: dict[str, Any]) -> list[ModelInput]:
    """Apply `--set`. Each key must be a hyperparameter of at least one model."""
    accepted: list[dict[str, Any]] = [
        item.model.hyperparameters if item.is_textbook else {} for item in inputs
    ]
    for key in settings:
        if not any(key in names for names in accepted):
            hint = f"It has {', '.join(accepted[0]) or 'none'}." if len(inputs) == 1 else ""
            prefix = f"{inputs[0].name} has no" if len(inputs) == 1 else "None of the models has a"
            raise InputError(f"{prefix} hyperparameter {key!r}. {hint}".strip())
    for index, names in enumerate(accepted):
        if overrides := {key: value for key, value in settings.items() if key in names}:
            inputs[index] = replace(inputs[index], model=replace(inputs[index].model, **overrides))
    return inputs


def _read_data(model_input: ModelInput, options: Namespace) -> DataFrame:
    from truepost.files.tables import AmbiguousCommaError

    if not model_input.is_textbook:
        raise InputError(f"--data requires a textbook model, got {model_input.name}.")
    table_options = get_user_options(options, _TABLE_OPTIONS)
    read_table = partial(files.read_table, options.data, **table_options)
    try:
        return read_table()
    except AmbiguousCommaError:
        # Rows like 437,980 are two columns if the model rejects them as one.
        try:
            model_input.model.notes(read_table(decimal=","))
        except InputError:
            return read_table(delimiter=",")
        raise
