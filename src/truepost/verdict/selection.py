"""Which variables of the draws are tested: the `var_names` argument."""

from collections.abc import Collection, Iterable

from truepost.core.draws import Chains
from truepost.core.labels import format_names
from truepost.errors import InputError

type VarNames = str | Iterable[str] | None
# The validated `var_names`, or None for all variables.
type Selection = tuple[str, ...] | None


def validate_var_names(var_names: VarNames, known_names: Collection[str]) -> Selection:
    """Raise InputError unless `var_names` is None, or one or more of `known_names`."""
    if var_names is None:
        return None
    is_collection = isinstance(var_names, Iterable) and not isinstance(var_names, str)
    names = tuple(dict.fromkeys(map(str, var_names if is_collection else [var_names])))
    if not names:
        raise InputError("var_names must name at least one variable, or be None for all.")
    if unknown := [name for name in names if name not in known_names]:
        raise InputError(
            f"var_names has the unknown name {format_names(unknown)}. The variables are "
            f"{format_names(dict.fromkeys(known_names))}."
        )
    return names


def select_variables(
    chains: Chains, selection: Selection, reference_names: Collection[str] = ()
) -> list[str]:
    """The selected variables of `chains`.

    By default that is all of them, except PyMC's transformed variables, such as `tau_log__`, that
    are not in `reference_names`.
    """
    if selection is not None:
        return [name for name in chains.values if name in selection]
    return [name for name in chains.values if name in reference_names or not _is_transformed(name)]


def _is_transformed(name: str) -> bool:
    return name.endswith("__") and "_" in name[1:-2]
