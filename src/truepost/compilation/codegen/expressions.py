"""Scalar expressions. Equal ones are one object, so a common subexpression is computed once."""

import struct
from collections.abc import Container, Iterable
from typing import Any
from weakref import WeakValueDictionary

from truepost.compilation.codegen.views import View

type Operand = Expression | float

# The doubles in a 256-bit register. A shorter axis is left to scalar code.
MIN_VECTOR_LENGTH = 4
COMPARISONS = ("olt", "ole", "oeq", "une", "uno")
_BOOLEAN_OPS = frozenset({*COMPARISONS, "and", "or", "xor", "not", "has_bits"})

_instances: WeakValueDictionary[tuple[Any, ...], Expression] = WeakValueDictionary()


class Expression:
    """A float64 or a boolean. Operands are converted between the two as an op requires.

    Attributes:
        op: A name that `emitter` implements.
        attribute: The bits of a constant, the view of a load, or the name of a called function.
        is_vector: Whether the value varies along the vectorized axis of its loop.
    """

    def __init__(self, op: str, operands: tuple[Expression, ...], attribute: Any) -> None:
        self.op, self.operands, self.attribute = op, operands, attribute
        self.is_boolean = op in _BOOLEAN_OPS
        self.is_vector: bool = any(operand.is_vector for operand in operands)
        if op == "load" and attribute.shape and attribute.shape[-1] >= MIN_VECTOR_LENGTH:
            self.is_vector = attribute.varies_along(-1)

    @property
    def constant_value(self) -> float | None:
        return from_bits(self.attribute) if self.op == "constant" else None

    def __add__(self, other: Operand) -> Expression:
        return apply("fadd", self, other)

    def __sub__(self, other: Operand) -> Expression:
        return apply("fsub", self, other)

    def __rsub__(self, other: Operand) -> Expression:
        return apply("fsub", other, self)

    def __mul__(self, other: Operand) -> Expression:
        other = to_float(other)
        for factor, remainder in ((self, other), (other, self)):
            if factor.constant_value in (1, -1):
                return to_float(remainder) if factor.constant_value == 1 else -remainder
        return apply("fmul", self, other)

    def __truediv__(self, other: Operand) -> Expression:
        return apply("fdiv", self, other)

    def __rtruediv__(self, other: Operand) -> Expression:
        return apply("fdiv", other, self)

    def __neg__(self) -> Expression:
        return self.operands[0] if self.op == "fneg" else apply("fneg", self)

    def __abs__(self) -> Expression:
        return abs(self.operands[0]) if self.op in ("fneg", "fabs") else apply("fabs", self)

    def __lt__(self, other: Operand) -> Expression:
        return apply("olt", self, other)

    def __le__(self, other: Operand) -> Expression:
        return apply("ole", self, other)

    def __gt__(self, other: Operand) -> Expression:
        return apply("olt", other, self)

    def __ge__(self, other: Operand) -> Expression:
        return apply("ole", other, self)

    def __and__(self, other: Operand) -> Expression:
        return _intern("and", (to_boolean(self), to_boolean(other)))

    def __or__(self, other: Operand) -> Expression:
        return _intern("or", (to_boolean(self), to_boolean(other)))

    def __xor__(self, other: Operand) -> Expression:
        return _intern("xor", (to_boolean(self), to_boolean(other)))

    def __invert__(self) -> Expression:
        return _intern("not", (to_boolean(self),))

    __radd__, __rmul__ = __add__, __mul__


def apply(op: str, *operands: Operand) -> Expression:
    """An op of float64 operands."""
    return _intern(op, tuple(map(to_float, operands)))


def load(view: View) -> Expression:
    return to_float(view.buffer) if isinstance(view.buffer, float) else _intern("load", (), view)


def call(function_name: str, *operands: Operand) -> Expression:
    """A call of a function that `externals` finds, once for each lane of a vector."""
    return _intern("call", tuple(map(to_float, operands)), function_name)


def guard(is_valid: Expression, value: Expression, fallback: Expression) -> Expression:
    """`value` if every lane `is_valid`. Otherwise `fallback`, a `call` that is made only then."""
    return _intern("guard", (is_valid, value, *fallback.operands), fallback.attribute)


def select(condition: Operand, if_true: Operand, if_false: Operand) -> Expression:
    return _intern("select", (to_boolean(condition), to_float(if_true), to_float(if_false)))


def is_equal(first: Operand, second: Operand) -> Expression:
    return apply("oeq", first, second)


def to_float(x: Operand) -> Expression:
    if not isinstance(x, Expression):
        return _intern("constant", (), to_bits(x))
    return select(x, 1, 0) if x.is_boolean else x


def to_boolean(x: Operand) -> Expression:
    if isinstance(x, Expression):
        if x.is_boolean:
            return x
        if x.op == "select" and [y.constant_value for y in x.operands[1:]] == [1, 0]:
            return x.operands[0]
    return apply("une", x, 0)


def to_bits(value: float) -> int:
    return int.from_bytes(struct.pack("<d", value), "little")


def from_bits(bits: int) -> float:
    return struct.unpack("<d", bits.to_bytes(8, "little"))[0]


def sort_topologically(
    roots: Iterable[Expression], excluded: Container[Expression] = ()
) -> list[Expression]:
    """`roots` and all that they read, each after its operands. The search stops at `excluded`."""
    order: dict[Expression, None] = {}
    pending = list(roots)[::-1]
    while pending:
        if missing := [x for x in pending[-1].operands if x not in order and x not in excluded]:
            pending += reversed(missing)
        else:
            order[pending.pop()] = None
    return list(order)


def _intern(op: str, operands: tuple[Expression, ...], attribute: Any = None) -> Expression:
    key = (op, *map(id, operands), attribute)
    return _instances.setdefault(key, Expression(op, operands, attribute))
