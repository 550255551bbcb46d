"""Strided views of buffers. Every element is a float64, and every offset counts elements."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Literal, Self

import numpy as np

from truepost.core.types import Array

type Shape = tuple[int, ...]
type Region = Literal["inputs", "outputs", "constants", "workspace"]


class UnsupportedGraphError(Exception):
    """The graph needs an op, a dtype or a run-time shape that the code generator lacks."""


@dataclass(eq=False)
class Buffer:
    """Memory in one region. The region `constants` is written once for each data set.

    Attributes:
        offset: The position in the region, or None if the emitter chooses it.
        source: The initial content: the index of a data array, or the values themselves.
    """

    size: int
    region: Region
    offset: int | None = None
    source: int | Array | None = None


class Counter:
    """The iteration number of a `Repeat`."""


@dataclass(frozen=True)
class View:
    """Elements of a buffer, or one number in place of a buffer.

    Attributes:
        counter_strides: The stride for each enclosing `Repeat`.
        indirect: Further offsets, one for each element, as the bits of an int64.
    """

    buffer: Buffer | float
    shape: Shape = ()
    strides: Shape = ()
    offset: int = 0
    counter_strides: tuple[tuple[Counter, int], ...] = ()
    indirect: View | None = None

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def is_constant(self) -> bool:
        """Whether the values depend on the data alone."""
        regions = {buffer.region for buffer in self.iterate_buffers()}
        is_fixed = self.indirect is None or self.indirect.is_constant
        return regions <= {"constants"} and is_fixed and not self.counter_strides

    def iterate_buffers(self) -> Iterator[Buffer]:
        if isinstance(self.buffer, Buffer):
            yield self.buffer
        if self.indirect is not None:
            yield from self.indirect.iterate_buffers()

    def varies_along(self, axis: int) -> bool:
        is_indirect = self.indirect is not None and self.indirect.varies_along(axis)
        return self.shape[axis] != 1 and (self.strides[axis] != 0 or is_indirect)

    def permute(self, axes: Sequence[int | None]) -> Self:
        """Reorder the axes. None adds an axis of length 1; an omitted axis is fixed at index 0."""
        return replace(
            self,
            shape=tuple(1 if axis is None else self.shape[axis] for axis in axes),
            strides=tuple(0 if axis is None else self.strides[axis] for axis in axes),
            indirect=self.indirect and self.indirect.permute(axes),
        )

    def broadcast(self, shape: Shape) -> Self:
        view = self.permute([*[None] * (len(shape) - len(self.shape)), *range(len(self.shape))])
        if any(old not in (1, new) for old, new in zip(view.shape, shape, strict=True)):
            raise UnsupportedGraphError(f"Shape {self.shape} does not broadcast to {shape}.")
        pairs = zip(view.shape, view.strides, strict=True)
        strides = tuple(0 if length == 1 else stride for length, stride in pairs)
        indirect = self.indirect and self.indirect.broadcast(shape)
        return replace(view, shape=shape, strides=strides, indirect=indirect)

    def slice_axis(self, axis: int, selection: slice) -> Self:
        indices = range(self.shape[axis])[selection]
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = len(indices), indices.step * self.strides[axis]
        offset = self.offset + indices.start * self.strides[axis]
        return replace(self, shape=tuple(shape), strides=tuple(strides), offset=offset)

    def select_iteration(self, counter: Counter, shift: int = 0) -> Self:
        """The subarray at index `counter + shift` of the first axis."""
        stride = self.strides[0]
        return replace(
            self.permute(range(1, len(self.shape))),
            offset=self.offset + shift * stride,
            counter_strides=self.counter_strides + (((counter, stride),) if stride else ()),
        )

    def has_layout(self, axis_order: Sequence[int]) -> bool:
        """Whether the view is contiguous, with the last axis in `axis_order` innermost."""
        expected = compute_strides(self.shape, axis_order)
        triples = zip(self.shape, self.strides, expected, strict=True)
        is_contiguous = all(length == 1 or stride == other for length, stride, other in triples)
        return is_contiguous and isinstance(self.buffer, Buffer)


def sort_axes(shape: Shape) -> list[int]:
    """The default order of axes in memory and in loops: the longest is innermost, for SIMD."""
    return sorted(range(len(shape)), key=shape.__getitem__)


def compute_strides(shape: Shape, axis_order: Sequence[int]) -> Shape:
    strides, stride = [0] * len(shape), 1
    for axis in reversed(axis_order):
        strides[axis] = stride
        stride *= shape[axis]
    return tuple(strides)


def create_view(buffer: Buffer, shape: Shape, axis_order: Sequence[int] | None = None) -> View:
    axis_order = sort_axes(shape) if axis_order is None else axis_order
    return View(buffer, shape, compute_strides(shape, axis_order))


def create_literal(value: Array) -> View:
    value = np.asarray(value, dtype=np.float64)
    if value.size and not np.ptp(value.view(np.int64)):
        return View(float(value.flat[0])).broadcast(value.shape)
    return create_view(Buffer(value.size, "constants", source=value), value.shape)
