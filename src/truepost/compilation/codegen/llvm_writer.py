"""Write LLVM IR as text, which is several times as fast as building it with `llvmlite.ir`."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count


class FunctionWriter:
    """One function that returns an i64. Values and labels are their names in the IR.

    Attributes:
        declarations: Module-level lines that the function needs, shared with its module.
        block: The label of the current basic block.
    """

    def __init__(self, name: str, parameters: str, declarations: dict[str, None]) -> None:
        self.declarations, self.block, self._numbers = declarations, "entry", count()
        self._lines = [f"define i64 @{name}({parameters}) nounwind {{", "entry:"]

    def write(self, instruction: str) -> None:
        self._lines.append(instruction)

    def compute(self, instruction: str, name: str | None = None) -> str:
        """Write an instruction that has a result, and return the name of that."""
        name = name or self.create_name()
        self.write(f"{name} = {instruction}")
        return name

    def create_name(self) -> str:
        return f"%v{next(self._numbers)}"

    def create_label(self) -> str:
        return f"b{next(self._numbers)}"

    def start_block(self, label: str) -> None:
        self.write(f"{label}:")
        self.block = label

    def call(self, function: str, result_type: str, *arguments: tuple[str, str]) -> str:
        """Call an intrinsic or a C function, with arguments given as (type, value)."""
        types = ", ".join(type_name for type_name, _ in arguments)
        self.declarations[f"declare {result_type} @{function}({types}) nounwind"] = None
        instruction = f"{result_type} @{function}({', '.join(map(' '.join, arguments))})"
        if result_type == "void":
            self.write(f"call {instruction}")
            return ""
        # A sum or product over lanes may take any order.
        flags = "reassoc nsz" if "reduce.f" in function else "nsz" * ("imum." in function)
        return self.compute(f"call {flags} {instruction}")

    def offset_pointer(self, pointer: str, offset: str | int) -> str:
        """The address `offset` 8-byte elements after `pointer`."""
        return self.compute(f"getelementptr double, ptr {pointer}, i64 {offset}")

    def load(self, type_name: str, pointer: str, offset: str | int = 0) -> str:
        pointer = self.offset_pointer(pointer, offset) if offset else pointer
        return self.compute(f"load {type_name}, ptr {pointer}, align 8")

    def store(self, type_name: str, value: str, pointer: str, offset: str | int = 0) -> None:
        pointer = self.offset_pointer(pointer, offset) if offset else pointer
        self.write(f"store {type_name} {value}, ptr {pointer}, align 8")

    def allocate_local(self, type_name: str, initial_value: str) -> str:
        """The address of a mutable local variable, which LLVM promotes to a register."""
        pointer = self.create_name()
        self._lines.insert(2, f"{pointer} = alloca {type_name}")
        self.store(type_name, initial_value, pointer)
        return pointer

    @contextmanager
    def loop(self, stop: str | int, step: int = 1) -> Iterator[str]:
        """Loop over `range(0, stop, step)`, which must not be empty, and yield the counter."""
        before, following = self.block, self.create_name()
        body, latch, after = (self.create_label() for _ in range(3))
        self.write(f"br label %{body}")
        self.start_block(body)
        yield (counter := self.compute(f"phi i64 [0, %{before}], [{following}, %{latch}]"))
        self.write(f"br label %{latch}")
        self.start_block(latch)
        self.compute(f"add nuw nsw i64 {counter}, {step}", following)
        continues = self.compute(f"icmp slt i64 {following}, {stop}")
        self.write(f"br i1 {continues}, label %{body}, label %{after}")
        self.start_block(after)

    @contextmanager
    def unless(self, condition: str) -> Iterator[None]:
        """Run the instructions of the context only if `condition` is false, which is rare."""
        body, after = self.create_label(), self.create_label()
        condition = self.call("llvm.expect.i1", "i1", ("i1", condition), ("i1", "true"))
        self.write(f"br i1 {condition}, label %{after}, label %{body}")
        self.start_block(body)
        yield
        self.write(f"br label %{after}")
        self.start_block(after)

    def finish(self, condition: str) -> str:
        """Return 1 if `condition` holds and otherwise 0, and give the function's text."""
        self.write(f"ret i64 {self.compute(f'zext i1 {condition} to i64')}")
        return "\n".join([*self._lines, "}"])
