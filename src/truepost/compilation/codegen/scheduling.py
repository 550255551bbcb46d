"""Order a program's statements, fuse them into loops, and remove the stores that nothing reads."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from truepost.compilation.codegen.expressions import Expression, load, sort_topologically, to_float
from truepost.compilation.codegen.program import Assignment, Call, Repeat, Statement
from truepost.compilation.codegen.views import Buffer, Counter, Shape, View

type Step = FusedLoop | Call | SequentialLoop


@dataclass(eq=False)
class Store:
    target: View
    value: Expression
    reduction: str | None


@dataclass(eq=False)
class FusedLoop:
    """Stores over one shape. None writes a buffer that another loads, so they run in any order."""

    shape: Shape
    stores: list[Store]


@dataclass(eq=False)
class SequentialLoop:
    count: int
    counter: Counter
    body: list[Step]


def schedule_statements(statements: Sequence[Statement]) -> list[Step]:
    """List scheduling. Short loops go first, so that a long one finds the most statements ready."""
    dependencies, pending, steps = _find_dependencies(statements), dict.fromkeys(statements), []
    while pending:
        ready = (x for x in pending if not any(other in pending for other in dependencies[x]))
        first = min(ready, key=_get_priority)
        step: Step
        if isinstance(first, Assignment):
            step = _fuse_assignments(first.target.shape, pending, dependencies)
        else:
            del pending[first]
            step = first if isinstance(first, Call) else _schedule_repeat(first)
        steps.append(step)
    return steps


def remove_dead_stores(steps: list[Step], required: Iterable[Buffer]) -> None:
    """Keep only what the `required` buffers, and those in the region `outputs`, depend on."""
    writers = defaultdict(list)
    for writer in _iterate_writers(steps):
        for buffer in _get_written_buffers(writer):
            writers[buffer].append(writer)
    pending = [*required, *(buffer for buffer in writers if buffer.region == "outputs")]
    live, visited = set(), set[Expression]()
    while pending:
        for writer in writers.pop(pending.pop(), ()):
            live.add(writer)
            pending += _get_used_buffers(writer, visited)
    _filter_steps(steps, live)


def find_used_buffers(step: Step) -> list[Buffer]:
    """The buffers that `step` reads or writes, in a reproducible order."""
    visited = set[Expression]()
    used = (x for writer in _iterate_writers([step]) for x in _get_used_buffers(writer, visited))
    return list(dict.fromkeys(used))


def _schedule_repeat(repeat: Repeat) -> SequentialLoop:
    return SequentialLoop(repeat.count, repeat.counter, schedule_statements(repeat.body))


def _get_priority(statement: Statement) -> tuple[int, int]:
    shape = statement.target.shape if isinstance(statement, Assignment) else ()
    # A matrix-vector product precedes the loop over its rows, which then can use the result.
    return max(shape, default=0), -len(shape)


def _fuse_assignments(
    shape: Shape,
    pending: dict[Statement, None],
    dependencies: dict[Statement, dict[Statement, bool]],
) -> FusedLoop:
    """Move every assignment that can run in one loop over `shape` out of `pending`."""
    stores: dict[Statement, Store] = {}
    forwarded: dict[View, Expression] = {}
    for statement in list(pending):
        if not isinstance(statement, Assignment) or statement.target.shape != shape:
            continue
        pairs = dependencies[statement].items()
        if any(other in pending or (other in stores and not fuses) for other, fuses in pairs):
            continue
        value = statement.function(*(forwarded.get(x) or load(x) for x in statement.operands))
        stores[statement] = Store(statement.target, to_float(value), statement.reduction)
        forwarded[statement.target] = stores[statement].value
        del pending[statement]
    return FusedLoop(shape, list(stores.values()))


def _find_dependencies(statements: Sequence[Statement]) -> dict[Statement, dict[Statement, bool]]:
    """For each statement, those that must precede it, and whether each may share its loop."""
    last_writer: dict[Buffer, Statement] = {}
    readers: dict[Buffer, list[Statement]] = defaultdict(list)
    dependencies = {}
    for statement in statements:
        reads, writes = _get_accesses(statement)
        edges: dict[Statement, bool] = {}
        for view in reads:
            for buffer in view.iterate_buffers():
                if writer := last_writer.get(buffer):
                    edges[writer] = edges.get(writer, True) and _can_forward(writer, view)
                readers[buffer].append(statement)
        # A loop over one element stores in order, after all of its loads.
        is_scalar = isinstance(statement, Assignment) and not statement.target.shape
        for buffer in writes:
            for other in (last_writer.get(buffer), *readers.pop(buffer, ())):
                if other not in (None, statement):
                    edges[other] = edges.get(other, True) and is_scalar
            last_writer[buffer] = statement
        dependencies[statement] = edges
    return dependencies


def _can_forward(writer: Statement, view: View) -> bool:
    """Whether the element of `view` in each iteration is the value that `writer` just stored."""
    is_plain = isinstance(writer, Assignment) and writer.reduction is None
    return is_plain and writer.target == view and view.indirect is None  # type: ignore[union-attr]


def _get_accesses(statement: Statement) -> tuple[list[View], list[Buffer]]:
    """The views that a statement reads, and the buffers that it writes."""
    if isinstance(statement, Repeat):
        accesses = list(map(_get_accesses, statement.body))
        return [x for reads, _ in accesses for x in reads], [x for _, xs in accesses for x in xs]
    if isinstance(statement, Call):
        reads = [x for x in statement.arguments if isinstance(x, View)]
    else:
        reads = list(statement.operands)
        if (offsets := statement.target.indirect) is not None:
            # Offsets are always loaded. An indirect view of themselves is never forwarded.
            reads.append(View(offsets.buffer, indirect=offsets))
    return reads, _get_written_buffers(statement)


def _get_written_buffers(writer: Assignment | Store | Call) -> list[Buffer]:
    views = writer.outputs if isinstance(writer, Call) else [writer.target]
    return [next(view.iterate_buffers()) for view in views]


def _get_used_buffers(writer: Store | Call, visited: set[Expression]) -> list[Buffer]:
    """It skips the expressions in `visited`, and adds the others to that set."""
    if isinstance(writer, Call):
        views = [x for x in writer.arguments if isinstance(x, View)]
    else:
        expressions = sort_topologically([writer.value], visited)
        visited.update(expressions)
        views = [writer.target, *(x.attribute for x in expressions if x.op == "load")]
    return [buffer for view in views for buffer in view.iterate_buffers()]


def _iterate_writers(steps: Iterable[Step]) -> Iterator[Store | Call]:
    for step in steps:
        if isinstance(step, SequentialLoop):
            yield from _iterate_writers(step.body)
        else:
            yield from step.stores if isinstance(step, FusedLoop) else [step]


def _filter_steps(steps: list[Step], live: set[Store | Call]) -> None:
    for step in steps:
        if isinstance(step, FusedLoop):
            step.stores = [store for store in step.stores if store in live]
        elif isinstance(step, SequentialLoop):
            _filter_steps(step.body, live)
    steps[:] = [step for step in steps if not live.isdisjoint(_iterate_writers([step]))]
