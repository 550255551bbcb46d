"""Assign each buffer its offset."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from truepost.compilation.codegen.externals import get_external_address
from truepost.compilation.codegen.scheduling import Step, find_used_buffers
from truepost.compilation.codegen.views import Buffer, sort_axes
from truepost.core.types import Array

ELEMENT_BYTES = 8
# The elements in a cache line. A vector that crosses two lines takes two loads.
ALIGNMENT = 8


@dataclass
class ConstantLayout:
    """The region `constants`, with its initial contents by offset.

    Attributes:
        sources: The index of a data array, or a literal array.
        externals: The offset of the address of each SciPy function.
    """

    size: int = 0
    sources: dict[int, int | Array] = field(default_factory=dict)
    externals: dict[str, int] = field(default_factory=dict)

    def place_buffer(self, buffer: Buffer) -> None:
        buffer.offset, self.size = _reserve(self.size, buffer.size)
        if buffer.source is not None:
            self.sources[buffer.offset] = buffer.source

    def place_external(self, name: str) -> int:
        if name not in self.externals:
            self.externals[name], self.size = _reserve(self.size, 1)
        return self.externals[name]

    def create_region(self, data: Sequence[Array]) -> Array:
        """The region (size,) with a copy of `data`, before the program's setup runs."""
        memory = np.zeros(self.size + ALIGNMENT)
        region = memory[-memory.ctypes.data // ELEMENT_BYTES % ALIGNMENT :]
        for offset, source in self.sources.items():
            array = data[source] if isinstance(source, int) else source
            array = array.transpose(sort_axes(array.shape))
            region[offset : offset + array.size].reshape(array.shape)[...] = array
        for name, offset in self.externals.items():
            region.view(np.int64)[offset] = get_external_address(name)
        return region


def place_buffers(steps: Sequence[Step], layout: ConstantLayout, flag: Buffer) -> int:
    """Set the offsets of the buffers of `steps`, and return the size of the workspace.

    A buffer takes the memory of an earlier one of its size, so that less cache is needed. `flag`
    is read after the last step.
    """
    uses = [*map(find_used_buffers, steps), [flag]]
    last_use = {buffer: index for index, buffers in enumerate(uses) for buffer in buffers}
    size, free_offsets = 0, defaultdict[int, list[int | None]](list)
    for index, buffers in enumerate(uses):
        for buffer in (x for x in buffers if x.offset is None):
            if buffer.region == "constants":
                layout.place_buffer(buffer)
            elif free_offsets[buffer.size]:
                buffer.offset = free_offsets[buffer.size].pop()
            else:
                buffer.offset, size = _reserve(size, buffer.size)
        for buffer in buffers:
            if buffer.region == "workspace" and last_use[buffer] == index:
                free_offsets[buffer.size].append(buffer.offset)
    return size


def _reserve(end: int, size: int) -> tuple[int, int]:
    """The offset of `size` elements that follow `end`, and the new end."""
    offset = end + (-end % ALIGNMENT if size >= ALIGNMENT else 0)
    return offset, offset + max(size, 1)
