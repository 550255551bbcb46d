"""Names for the axes and elements of array variables."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice, product
from typing import Any

# Keep a list of names in a message to a few lines.
_MAX_LISTED_NAMES, _MAX_NAME_LENGTH = 12, 40


@dataclass(frozen=True)
class Labels:
    """Dimension names by variable, and coordinate labels by dimension. Both may be partial."""

    dims: Mapping[str, Sequence[str | None]] = field(default_factory=dict)
    coords: Mapping[str, Sequence[Any]] = field(default_factory=dict)

    @classmethod
    def from_model(cls, model: Any) -> Labels:
        """The labels that a PyMC model declares."""
        coords = {dim: values for dim, values in model.coords.items() if values is not None}
        return cls(dict(model.named_vars_to_dims), coords)

    def get_axis_labels(self, name: str, shape: tuple[int, ...]) -> dict[str, Sequence[Any]]:
        """The labels along each axis of a variable, with ArviZ's defaults where none is set."""
        dims = self.dims.get(name, ())
        axes = {}
        for axis, size in enumerate(shape):
            dim = dims[axis] if axis < len(dims) else None
            labels = self.coords.get(dim or "", range(size))
            if dim is None or dim in axes or len(labels) != size:
                dim = f"{name}_dim_{axis}"
            axes[dim] = labels if len(labels) == size else range(size)
        return axes

    def format_element_names(self, name: str, shape: tuple[int, ...]) -> list[str]:
        """One label per element, in C order and as ArviZ writes it: `theta[Bush]`, `A[0, 1]`."""
        if not shape:
            return [name]
        indices = product(*self.get_axis_labels(name, shape).values())
        return [f"{name}[{', '.join(map(str, index))}]" for index in indices]


def format_names(names: Iterable[Any]) -> str:
    """Quote names for a message, truncating long names and long lists."""
    quoted = [repr(str(name)[:_MAX_NAME_LENGTH]) for name in islice(names, _MAX_LISTED_NAMES + 1)]
    return ", ".join(quoted[:_MAX_LISTED_NAMES]) + ", ..." * (len(quoted) > _MAX_LISTED_NAMES)


def is_index_sequence(labels: Sequence[Any]) -> bool:
    """Whether the labels are 0, 1, ..., n - 1 or 1, 2, ..., n, as integers or strings."""
    strings = list(map(str, labels))
    return any(strings == list(map(str, range(start, start + len(labels)))) for start in (0, 1))
