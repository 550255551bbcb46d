"""Translate a program to an LLVM module with the functions `setup` and `main`.

Both have the signature `(inputs, outputs, constants)`, and return 1 on success and otherwise 0.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from truepost.compilation.codegen.expressions import (
    MIN_VECTOR_LENGTH,
    Expression,
    sort_topologically,
)
from truepost.compilation.codegen.instructions import Instructions
from truepost.compilation.codegen.llvm_writer import FunctionWriter
from truepost.compilation.codegen.memory import (
    ALIGNMENT,
    ELEMENT_BYTES,
    ConstantLayout,
    place_buffers,
)
from truepost.compilation.codegen.program import IDENTITIES, Call, Program
from truepost.compilation.codegen.scheduling import (
    FusedLoop,
    Step,
    Store,
    find_used_buffers,
    remove_dead_stores,
    schedule_statements,
)
from truepost.compilation.codegen.views import Counter, View

# A long loop computes two registers at a time, which hides the latency of dependent operations.
_WIDE_VECTOR, _MIN_WIDE_LENGTH = 8, 32


def emit_module(program: Program) -> tuple[str, ConstantLayout]:
    setup, main = map(schedule_statements, (program.setup, program.main))
    flags = [next(x.iterate_buffers()) for x in (program.setup_failed, program.main_failed)]
    remove_dead_stores(main, [flags[1]])
    remove_dead_stores(setup, [flags[0], *(x for step in main for x in find_used_buffers(step))])
    layout, declarations, functions = ConstantLayout(), dict[str, None](), []
    for name, steps, flag in (("setup", setup, flags[0]), ("main", main, flags[1])):
        emitter = _FunctionEmitter(name, layout, declarations)
        functions.append(emitter.emit(steps, place_buffers(steps, layout, flag), View(flag)))
    return "\n".join([*declarations, *functions]), layout


class _FunctionEmitter:
    def __init__(self, name: str, layout: ConstantLayout, declarations: dict[str, None]) -> None:
        parameters = "ptr noalias %inputs, ptr noalias %outputs, ptr noalias %constants"
        self._writer, self._layout = FunctionWriter(name, parameters, declarations), layout
        self._counters: dict[Counter, str] = {}
        self._scalar = Instructions(self._writer, 1, self._load_external)

    def emit(self, steps: Sequence[Step], workspace_size: int, flag: View) -> str:
        writer, line_bytes = self._writer, ALIGNMENT * ELEMENT_BYTES
        # Each call has its own workspace, so that threads can share the function.
        byte_count = workspace_size * ELEMENT_BYTES + line_bytes
        memory = writer.call("malloc", "ptr", ("i64", str(byte_count)))
        with writer.unless(writer.compute(f"icmp ne ptr {memory}, null")):
            writer.write("ret i64 0")
            writer.start_block(writer.create_label())
        padded = writer.offset_pointer(memory, ALIGNMENT)
        aligned = writer.call(
            "llvm.ptrmask.p0.i64", "ptr", ("ptr", padded), ("i64", str(-line_bytes))
        )
        writer.compute(f"getelementptr double, ptr {aligned}, i64 0", "%workspace")
        self._emit_steps(steps)
        succeeded = self._scalar.apply("oeq", self._load(flag, [], self._scalar), "0.0")
        writer.call("free", "void", ("ptr", memory))
        return writer.finish(succeeded)

    def _emit_steps(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if isinstance(step, FusedLoop):
                self._emit_fused_loop(step)
            elif isinstance(step, Call):
                self._emit_call(step)
            else:
                with self._writer.loop(step.count) as self._counters[step.counter]:
                    self._emit_steps(step.body)

    def _emit_call(self, call: Call) -> None:
        pointers, allocate = [], self._writer.allocate_local
        for argument in call.arguments:
            if isinstance(argument, View):
                pointers.append(self._locate(argument, ["0"] * len(argument.shape)))
            elif isinstance(argument, float):
                pointers.append(allocate("double", self._scalar.format_constant(argument)))
            else:
                # On a little-endian processor, an i64 also reads as a char or a 32-bit integer.
                value = ord(argument) if isinstance(argument, str) else argument
                pointers.append(allocate("i64", str(value)))
        address = self._load_external(call.function_name)
        self._writer.write(f"call void {address}({', '.join(f'ptr {x}' for x in pointers)})")

    def _emit_fused_loop(self, loop: FusedLoop) -> None:
        is_vectorized = max(loop.shape, default=0) >= MIN_VECTOR_LENGTH
        expressions = sort_topologically(store.value for store in loop.stores)
        with ExitStack() as stack:
            outer_shape = loop.shape[:-1] if is_vectorized else loop.shape
            index = [stack.enter_context(self._writer.loop(length)) for length in outer_shape]
            scalars: dict[Expression, str] = {}
            invariants = [x for x in expressions if not x.is_vector]
            self._evaluate(invariants, scalars, [*index, *["0"] * is_vectorized], self._scalar)
            if is_vectorized:
                self._emit_vector_loop(
                    loop, index, [x for x in expressions if x.is_vector], scalars
                )
            else:
                for store in loop.stores:
                    self._store(store, scalars[store.value], index, self._scalar)

    def _emit_vector_loop(
        self,
        loop: FusedLoop,
        outer_index: list[str],
        expressions: list[Expression],
        scalars: dict[Expression, str],
    ) -> None:
        """The innermost loop, which has no scalar remainder.

        The last vector ends at the last element, and so overlaps the one before it. A repeated
        store is harmless, and a reduction masks the repeated lanes.
        """
        writer, length = self._writer, loop.shape[-1]
        width = _WIDE_VECTOR if length >= _MIN_WIDE_LENGTH else MIN_VECTOR_LENGTH
        vector = Instructions(writer, width, self._load_external)
        used = [*(x for y in expressions for x in y.operands), *(x.value for x in loop.stores)]
        values = {
            x: vector.format_bits(x.attribute)
            if x.op == "constant"
            else vector.broadcast(scalars[x], "i1" if x.is_boolean else "double")
            for x in dict.fromkeys(used)
            if not x.is_vector
        }
        identities = {op: vector.format_constant(value) for op, value in IDENTITIES.items()}
        accumulators = {
            store: writer.allocate_local(vector.double, identities[store.reduction])
            for store in loop.stores
            if store.reduction and not store.target.varies_along(-1)
        }
        with writer.loop(length, width) as position:
            start, is_new = self._clamp_vector(position, length, vector)
            index = [*outer_index, start]
            self._evaluate(expressions, values, index, vector)
            for store in loop.stores:
                value = values[store.value]
                if store.reduction and is_new:
                    value = vector.apply("select", is_new, value, identities[store.reduction])
                if store.reduction and (pointer := accumulators.get(store)):
                    total = vector.apply(
                        store.reduction, writer.load(vector.double, pointer), value
                    )
                    writer.store(vector.double, total, pointer)
                else:
                    self._store(store, value, index, vector)
        for store, pointer in accumulators.items():
            assert store.reduction
            identity = self._scalar.format_constant(IDENTITIES[store.reduction])
            total = writer.load(vector.double, pointer)
            total = vector.reduce_lanes(store.reduction, total, identity)
            self._store(store, total, [*outer_index, "0"], self._scalar)

    def _clamp_vector(
        self, position: str, length: int, vector: Instructions
    ) -> tuple[str, str | None]:
        """The index of a vector's first lane, and a mask of the lanes that are not repeated."""
        writer, width = self._writer, vector.width
        if length % width == 0:
            return position, None
        start = writer.call("llvm.smin.i64", "i64", ("i64", position), ("i64", str(length - width)))
        overlap = vector.broadcast(writer.compute(f"sub i64 {position}, {start}"), "i64")
        lanes = ", ".join(f"i64 {lane}" for lane in range(width))
        return start, writer.compute(f"icmp sle {vector.integer} {overlap}, <{lanes}>")

    def _evaluate(
        self,
        expressions: Sequence[Expression],
        values: dict[Expression, str],
        index: list[str],
        instructions: Instructions,
    ) -> None:
        for x in expressions:
            if x.op == "load":
                values[x] = self._load(x.attribute, index, instructions)
            else:
                values[x] = instructions.write_expression(x, [values[y] for y in x.operands])

    def _load(self, view: View, index: list[str], instructions: Instructions) -> str:
        if _is_contiguous(view, instructions.width):
            return self._writer.load(instructions.double, self._locate(view, index))
        pointers = (self._locate(view, index, lane) for lane in range(instructions.width))
        return instructions.join_lanes([self._writer.load("double", x) for x in pointers])

    def _store(
        self, store: Store, value: str, index: list[str], instructions: Instructions
    ) -> None:
        def write_value(pointer: str, value: str, instructions: Instructions) -> None:
            if store.reduction:
                previous = self._writer.load(instructions.double, pointer)
                value = instructions.apply(store.reduction, previous, value)
            self._writer.store(instructions.double, value, pointer)

        locate = partial(self._locate, store.target, index)
        if _is_contiguous(store.target, instructions.width):
            write_value(locate(), value, instructions)
        else:
            # One lane at a time, since two lanes of a scatter may have the same address.
            for lane in range(instructions.width):
                write_value(locate(lane), instructions.get_lane(value, lane), self._scalar)

    def _locate(self, view: View, index: list[str], lane: int = 0) -> str:
        """The address of the element at `index`, moved by `lane` along the last axis."""
        writer, buffer = self._writer, next(view.iterate_buffers())
        assert buffer.offset is not None
        offset = buffer.offset + view.offset + (lane and lane * view.strides[-1])
        pointer = f"%{buffer.region}"
        terms = [(self._counters[counter], stride) for counter, stride in view.counter_strides]
        for position, stride in (*terms, *zip(index, view.strides, strict=True)):
            if stride and position != "0":
                scaled = (
                    writer.compute(f"mul i64 {position}, {stride}") if stride != 1 else position
                )
                pointer = writer.offset_pointer(pointer, scaled)
        if view.indirect is not None:
            indirect = writer.load("i64", self._locate(view.indirect, index, lane))
            pointer = writer.offset_pointer(pointer, indirect)
        return writer.offset_pointer(pointer, offset) if offset else pointer

    def _load_external(self, name: str) -> str:
        return self._writer.load("ptr", "%constants", self._layout.place_external(name))


def _is_contiguous(view: View, width: int) -> bool:
    """Whether `width` consecutive elements of the last axis are adjacent in memory."""
    if width == 1:
        return True
    return view.strides[-1] == 1 and not (view.indirect and view.indirect.varies_along(-1))
