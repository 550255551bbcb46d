"""The record of what `reparameterize` did to a model."""

import textwrap
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from truepost.core.text import escape_controls
from truepost.core.types import Values

if TYPE_CHECKING:
    import pymc as pm

type Form = Literal["non-centered", "partially centered", "centered", "split", "marginalized"]

LINE_WIDTH = 100


@dataclass(frozen=True)
class Change:
    """One variable's new form.

    Attributes:
        code: PyMC lines that replace the variable's declaration.
        arrays: The arrays that are too long to print, which `code` reads as `arrays[name]`.
    """

    variable: str
    form: Form
    reason: str
    code: str
    arrays: Values = field(default_factory=dict, repr=False, compare=False)

    def __str__(self) -> str:
        heading = f"{self.variable}: {self.form}. {self.reason} Replace its declaration with:"
        return f"{_wrap_text(heading)}\n\n{textwrap.indent(self.code, '    ')}\n"


@dataclass(frozen=True)
class Reparameterization:
    """The `reparameterization` attribute of a model that `reparameterize` returns.

    Attributes:
        changes: In the order of application. A later one may rewrite a variable of an earlier one.
        notes: What was left unchanged and why, and what the pilot runs measured.
        original: The model as it was written. It shares its `pm.Data` with the new model.
        factor_names: The new model's random variables and Potentials, to detect later additions.
    """

    changes: tuple[Change, ...]
    notes: tuple[str, ...]
    original: pm.Model = field(repr=False, compare=False)
    factor_names: frozenset[str] = field(repr=False, compare=False)

    @property
    def arrays(self) -> Values:
        """The arrays that the code of the changes reads."""
        return {name: x for change in self.changes for name, x in change.arrays.items()}

    def __str__(self) -> str:
        blocks = [str(change) for change in self.changes] or ["The model is unchanged."]
        notes = list(self.notes)
        if self.arrays:
            notes.append("`arrays` is the returned model's `reparameterization.arrays`.")
        return "\n".join([*blocks, *map(_wrap_text, notes)])


def list_factor_names(model: pm.Model) -> frozenset[str]:
    return frozenset(x.name for x in (*model.basic_RVs, *model.potentials))


def is_reparameterized(model: pm.Model) -> bool:
    """Whether `reparameterize` returned `model`, and it has gained no factor since."""
    record = getattr(model, "reparameterization", None)
    return isinstance(record, Reparameterization) and record.factor_names == list_factor_names(
        model
    )


def _wrap_text(text: str) -> str:
    return textwrap.fill(escape_controls(text), LINE_WIDTH, break_on_hyphens=False)
