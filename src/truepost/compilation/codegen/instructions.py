"""The LLVM instructions of each op in `expressions`, for a scalar or a vector."""

from collections.abc import Callable, Sequence

from truepost.compilation.codegen.expressions import COMPARISONS, Expression, to_bits
from truepost.compilation.codegen.externals import SPECIAL_FUNCTIONS
from truepost.compilation.codegen.llvm_writer import FunctionWriter


class Instructions:
    """Writes operations on values of `width` lanes, where a width of 1 is a scalar.

    The only fast-math flags allow fused multiply-adds and ignore the sign of a maximum's zero.

    Args:
        load_external: Gives the address of a SciPy function.
    """

    def __init__(
        self, writer: FunctionWriter, width: int, load_external: Callable[[str], str]
    ) -> None:
        self.writer, self.width, self._load_external = writer, width, load_external
        self.double, self.boolean, self.integer = map(self.get_type, ("double", "i1", "i64"))
        self._suffix = "f64" if width == 1 else f"v{width}f64"

    def get_type(self, element_type: str) -> str:
        return element_type if self.width == 1 else f"<{self.width} x {element_type}>"

    def format_constant(self, value: float) -> str:
        return self.format_bits(to_bits(value))

    def format_bits(self, bits: int) -> str:
        return f"0x{bits:016X}" if self.width == 1 else f"splat (double 0x{bits:016X})"

    def write_expression(self, expression: Expression, operands: Sequence[str]) -> str:
        match expression.op:
            case "constant":
                return self.format_bits(expression.attribute)
            case "call":
                return self._call_each_lane(expression.attribute, operands)
            case "guard":
                return self._guard(expression.attribute, *operands)
        return self.apply(expression.op, *operands)

    def apply(self, op: str, *operands: str) -> str:
        compute, double, listed = self.writer.compute, self.double, ", ".join(operands)
        match op:
            case "fadd" | "fsub" | "fmul":
                return compute(f"{op} contract {double} {listed}")
            case "fdiv" | "fneg":
                return compute(f"{op} {double} {listed}")
            case _ if op in COMPARISONS:
                return compute(f"fcmp {op} {double} {listed}")
            case "and" | "or" | "xor":
                return compute(f"{op} {self.boolean} {listed}")
            case "not":
                return compute(f"icmp eq {self.boolean} {listed}, zeroinitializer")
            case "select":
                condition, first, second = operands
                return compute(
                    f"select {self.boolean} {condition}, {double} {first}, {double} {second}"
                )
            case "round_to_float32":
                narrow = compute(f"fptrunc {double} {listed} to {self.get_type('float')}")
                return compute(f"fpext {self.get_type('float')} {narrow} to {double}")
            case "to_offset":
                return self._from_integer(compute(f"fptosi {double} {listed} to {self.integer}"))
            case "has_bits":
                return compute(
                    f"icmp ne {self.integer} {self._to_integer(listed)}, zeroinitializer"
                )
            case _ if op.startswith("bits_"):
                listed = ", ".join(map(self._to_integer, operands))
                return self._from_integer(compute(f"{op[5:]} {self.integer} {listed}"))
        arguments = [(double, operand) for operand in operands]
        return self.writer.call(f"llvm.{op}.{self._suffix}", double, *arguments)

    def reduce_lanes(self, op: str, vector: str, initial: str) -> str:
        """A scalar: `op` over `initial`, which only a sum or product reads, and all lanes."""
        start = [("double", initial)] if op in ("fadd", "fmul") else []
        function = f"llvm.vector.reduce.f{op.removeprefix('f')}.{self._suffix}"
        return self.writer.call(function, "double", *start, (self.double, vector))

    def broadcast(self, scalar: str, element_type: str) -> str:
        vector_type, compute = self.get_type(element_type), self.writer.compute
        first = compute(f"insertelement {vector_type} poison, {element_type} {scalar}, i32 0")
        mask = f"{self.get_type('i32')} zeroinitializer"
        return compute(f"shufflevector {vector_type} {first}, {vector_type} poison, {mask}")

    def get_lane(self, value: str, lane: int) -> str:
        if self.width == 1:
            return value
        return self.writer.compute(f"extractelement {self.double} {value}, i32 {lane}")

    def join_lanes(self, scalars: Sequence[str]) -> str:
        if self.width == 1:
            return scalars[0]
        vector = "poison"
        for lane, scalar in enumerate(scalars):
            vector = self.writer.compute(
                f"insertelement {self.double} {vector}, double {scalar}, i32 {lane}"
            )
        return vector

    def _call_each_lane(self, name: str, operands: Sequence[str]) -> str:
        results = []
        for lane in range(self.width):
            arguments = [("double", self.get_lane(operand, lane)) for operand in operands]
            if name in SPECIAL_FUNCTIONS:
                listed, address = ", ".join(map(" ".join, arguments)), self._load_external(name)
                results.append(self.writer.compute(f"call double {address}({listed}, i32 0)"))
            else:
                results.append(self.writer.call(name, "double", *arguments))
        return self.join_lanes(results)

    def _guard(self, name: str, is_valid: str, value: str, *operands: str) -> str:
        writer = self.writer
        result = writer.allocate_local(self.double, value)
        function = f"llvm.vector.reduce.and.v{self.width}i1"
        with writer.unless(writer.call(function, "i1", (self.boolean, is_valid))):
            writer.store(self.double, self._call_each_lane(name, operands), result)
        return writer.load(self.double, result)

    def _to_integer(self, value: str) -> str:
        return self.writer.compute(f"bitcast {self.double} {value} to {self.integer}")

    def _from_integer(self, value: str) -> str:
        return self.writer.compute(f"bitcast {self.integer} {value} to {self.double}")
