"""A program as a list of array statements, in which each operation writes a new buffer."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import inf, prod

import numpy as np

from truepost.compilation.codegen.expressions import Expression
from truepost.compilation.codegen.views import (
    Buffer,
    Counter,
    Shape,
    View,
    create_view,
    sort_axes,
)

type Statement = Assignment | Call | Repeat
type Argument = View | str | int | float

# The identity element of each reduction, under its op's name in `expressions`.
IDENTITIES = {"fadd": 0.0, "fmul": 1.0, "maximum": -inf, "minimum": inf}


@dataclass(eq=False)
class Assignment:
    """`target = function(*operands)` for each element; or with `reduction`, as in `target +=`.

    All views have one shape, with the longest axis last and no axis of length 1.
    """

    target: View
    function: Callable[..., Expression]
    operands: Sequence[View]
    reduction: str | None


@dataclass(eq=False)
class Call:
    """A Fortran routine, which takes every argument by reference and overwrites `outputs`."""

    function_name: str
    arguments: Sequence[Argument]
    outputs: Sequence[View]


@dataclass(eq=False)
class Repeat:
    """A sequential loop."""

    count: int
    counter: Counter = field(default_factory=Counter)
    body: list[Statement] = field(default_factory=list)


class Program:
    """Two lists of statements, each with a flag that makes it fail.

    Attributes:
        setup: Runs once for each data set, and computes all that depends on the data alone.
        main: Runs for each point.
    """

    def __init__(self) -> None:
        self.setup: list[Statement] = []
        self.main: list[Statement] = []
        self._current = self.main
        self.setup_failed, self.main_failed = (
            View(Buffer(1, region)) for region in ("constants", "workspace")
        )
        for flag in (self.setup_failed, self.main_failed):
            self.copy(flag, View(0.0))

    def allocate(
        self, shape: Shape, sources: Sequence[View] | None, axis_order: Sequence[int] | None = None
    ) -> View:
        """A new array, which `setup` fills if its `sources` are known and are all constant."""
        is_constant = sources is not None and all(view.is_constant for view in sources)
        buffer = Buffer(prod(shape), "constants" if is_constant else "workspace")
        return create_view(buffer, shape, axis_order)

    def assign(
        self,
        target: View,
        function: Callable[..., Expression],
        operands: Sequence[View],
        reduction: str | None = None,
    ) -> View:
        """Write `target`, to whose shape the operands broadcast, and return it."""
        shape = target.shape
        axes = [axis for axis in sort_axes(shape) if shape[axis] != 1]
        first, *rest = (view.broadcast(shape).permute(axes) for view in (target, *operands))
        if target.size:
            self._get_statements(target).append(Assignment(first, function, rest, reduction))
        return target

    def copy(self, target: View, source: View, reduction: str | None = None) -> View:
        return self.assign(target, lambda x: x, [source], reduction)

    def map(self, function: Callable[..., Expression], *operands: View) -> View:
        """An elementwise function, which is evaluated once along an axis where it is constant."""
        shape = np.broadcast_shapes(*(view.shape for view in operands))
        views = [view.broadcast(shape) for view in operands]
        axes = [
            axis if not shape[axis] or any(view.varies_along(axis) for view in views) else None
            for axis in range(len(shape))
        ]
        views = [view.permute(axes) for view in views]
        return self.assign(self.allocate(views[0].shape, views), function, views).broadcast(shape)

    def reduce(
        self,
        reduction: str,
        axes: Sequence[int],
        operands: Sequence[View],
        function: Callable[..., Expression] = lambda x: x,
        initial: float | None = None,
    ) -> View:
        """Reduce `function(*operands)` over `axes`."""
        shape = np.broadcast_shapes(*(view.shape for view in operands))
        kept = [axis for axis in range(len(shape)) if axis not in axes]
        result = self.allocate(tuple(shape[axis] for axis in kept), operands)
        self.copy(result, View(IDENTITIES[reduction] if initial is None else initial))
        target = result.permute([None if i in axes else kept.index(i) for i in range(len(shape))])
        self.assign(target.broadcast(shape), function, operands, reduction)
        return result

    def fail_if(self, flag: View, condition: Callable[..., Expression], operand: View) -> None:
        self.assign(flag.broadcast(operand.shape), condition, [operand], "maximum")

    def call(self, name: str, arguments: Sequence[Argument], *outputs: View) -> None:
        self._get_statements(outputs[0]).append(Call(name, arguments, outputs))

    @contextmanager
    def repeat(self, count: int) -> Iterator[Counter]:
        """Put the statements that the context adds to `main` in a loop."""
        outer, loop = self._current, Repeat(count)
        self._current = loop.body
        yield loop.counter
        self._current = outer
        if count:
            outer.append(loop)

    def _get_statements(self, target: View) -> list[Statement]:
        is_constant = next(target.iterate_buffers()).region == "constants"
        return self.setup if is_constant else self._current
