"""Write the PyMC lines of a rewrite from the graph that it builds."""

import keyword
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable
from pytensor.tensor.elemwise import DimShuffle, Elemwise

from truepost.core.types import Array
from truepost.graph import evaluate
from truepost.reparameterization.candidates import get_op
from truepost.reparameterization.changes import Change, Form
from truepost.reparameterization.editing import choose_name, infer_shape
from truepost.reparameterization.points import can_be_negative

# A longer array is referred to by name.
MAX_PRINTED_SIZE = 12
# A longer parameter gets a line of its own.
MAX_INLINE_LENGTH = 24
# By the name of the scalar op: the operator and its precedence.
OPERATORS = {
    "Add": (" + ", 1),
    "Sub": (" - ", 1),
    "Mul": (" * ", 2),
    "TrueDiv": (" / ", 2),
    "Pow": (" ** ", 4),
}
NEGATION_PRECEDENCE, ATOM_PRECEDENCE = 3, 5
FUNCTIONS = ("Abs", "Exp", "Log", "Log1p", "Reciprocal", "Sigmoid", "Sign", "Sqr", "Sqrt", "Tanh")
RESERVED_NAMES = ("np", "pm", "pt", "pytensor", "arrays")


class UnprintableError(Exception):
    """An expression has an op or a constant with no short Python form."""


class Source:
    """The lines that replace the declaration of `rv`."""

    def __init__(self, model: pm.Model, rv: Variable) -> None:
        self.model, self.rv, self.prefix = model, rv, format_identifier(rv.name)
        self.dims = model.named_vars_to_dims.get(rv.name)
        self.lines: list[str] = []
        self.arrays: dict[str, Array] = {}
        self._texts = {x: format_identifier(name) for name, x in model.named_vars.items()}

    def import_parameter(self, role: str, x: Variable, description: str = "") -> Variable:
        """Name a parameter of `rv`'s distribution. A comment defines one that is not printable."""
        try:
            if len(self.format_expression(x)) > MAX_INLINE_LENGTH:
                self.assign(role, x)
        except UnprintableError:
            self._texts[x] = name = self._choose_identifier(role)
            description = (
                description or f"the {role.replace('_', ' ')} in the prior of {self.prefix}"
            )
            self.lines.append(f"# {name} is {description}")
        return x

    def import_location_scale(
        self, parameters: Sequence[Variable], prefix: str = ""
    ) -> list[Variable]:
        roles = [prefix + role for role in ("nu", "location", "scale")[-len(parameters) :]]
        return [self.import_parameter(role, x) for role, x in zip(roles, parameters, strict=True)]

    def standardize_scale(self, scale: Variable) -> Variable | int:
        """The scale of a standardized variable: 1, and invalid wherever `scale` is invalid."""
        return pt.sign(scale) if can_be_negative(self.model, scale) else 1

    def add_array(self, role: str, array: Array) -> Variable:
        constant, name = pt.constant(array), self._choose_identifier(role)
        if array.size > MAX_PRINTED_SIZE:
            self.arrays[name] = array
            self._texts[constant] = f"arrays[{name!r}]"
            return constant
        return self.assign(role, constant)

    def assign(self, role: str, x: Variable) -> Variable:
        name = self._choose_identifier(role)
        self.lines.append(f"{name} = {self.format_expression(x)}")
        self._texts[x] = name
        return x

    def describe_call(self, x: Variable, template: str, *arguments: Variable) -> Variable:
        """Give the text of `x`, which is a call or an index, as a template of `arguments`."""
        texts = [self._format_operand(a, ATOM_PRECEDENCE) for a in arguments]
        self._texts[x] = template.format(*texts)
        return x

    def declare_variable(
        self, role: str, family: Any, parameters: Sequence[Any], template: Variable, **options: Any
    ) -> Variable:
        """A new distribution with the shape of `template`, and with its dims if that is `rv`."""
        shape = infer_shape(template)
        if family is pm.StudentT:
            parameters, options = parameters[:-1], options | {"sigma": parameters[-1]}
        rv = family.dist(*parameters, shape=shape, **options)
        rv.name = choose_name(self.model, f"{self.rv.name}_{role}")
        arguments = [repr(rv.name), *map(self.format_expression, parameters)]
        arguments += [f"{key}={self.format_expression(x)}" for key, x in options.items()]
        if template is self.rv and self.dims:
            arguments.append(self._format_dims())
        elif shape:
            arguments.append(f"shape={tuple(int(size) for size in evaluate(shape, {}))}")
        self._texts[rv] = name = format_identifier(rv.name)
        self.lines.append(f"{name} = pm.{family.__name__}({', '.join(arguments)})")
        return rv

    def declare_copy(self, role: str, distribution: Variable, argument: str) -> Variable:
        """A copy of the unregistered `distribution` that `rv` received as `argument`."""
        rv = distribution.owner.clone().outputs[distribution.index]
        rv.name = choose_name(self.model, f"{self.rv.name}_{role}")
        self._texts[rv] = name = format_identifier(rv.name)
        shape = tuple(int(size) for size in evaluate(infer_shape(rv), {}))
        self.lines += [
            f"# {self.prefix}_{argument} is the {argument} of {self.prefix}, with shape {shape}",
            f"{name} = pm.modelcontext(None).register_rv({self.prefix}_{argument}, {rv.name!r})",
        ]
        return rv

    def add_deterministic(self, x: Variable) -> None:
        arguments = [repr(self.rv.name), self.format_expression(x)]
        arguments += [self._format_dims()] if self.dims else []
        self.lines.append(f"{self.prefix} = pm.Deterministic({', '.join(arguments)})")

    def create_change(self, form: Form, reason: str) -> Change:
        return Change(self.rv.name, form, reason, "\n".join(self.lines), self.arrays)

    def format_expression(self, x: Any) -> str:
        return self._format_with_precedence(x)[0] if isinstance(x, Variable) else repr(x)

    def _format_dims(self) -> str:
        return f"dims={self.dims[0] if len(self.dims) == 1 else tuple(self.dims)!r}"

    def _choose_identifier(self, role: str) -> str:
        name = f"{self.prefix}_{role}"
        while name in self._texts.values() or name in self.arrays:
            name += "_"
        return name

    def _format_operand(self, x: Variable, precedence: int) -> str:
        text, operand_precedence = self._format_with_precedence(x)
        return text if operand_precedence >= precedence else f"({text})"

    def _format_with_precedence(self, x: Variable) -> tuple[str, int]:
        """The text of `x`, and the precedence of its outermost operator."""
        if x in self._texts:
            return self._texts[x], ATOM_PRECEDENCE
        if isinstance(x, Constant) and np.size(x.data) <= MAX_PRINTED_SIZE:
            if np.size(x.data) != 1:
                return f"np.array({x.data.tolist()})", ATOM_PRECEDENCE
            value = x.data.item()
            return repr(value), NEGATION_PRECEDENCE if value < 0 else ATOM_PRECEDENCE
        op = get_op(x)
        if isinstance(op, DimShuffle) and (op.is_left_expand_dims or all(x.type.broadcastable)):
            return self._format_with_precedence(x.owner.inputs[0])
        name = type(op.scalar_op).__name__ if isinstance(op, Elemwise) else ""
        if name in OPERATORS:
            (operator, precedence), (first, *others) = OPERATORS[name], x.owner.inputs
            operands = [self._format_operand(first, precedence + (name == "Pow"))]
            operands += [self._format_operand(other, precedence + 1) for other in others]
            return operator.join(operands), precedence
        if name == "Neg":
            operand = self._format_operand(x.owner.inputs[0], NEGATION_PRECEDENCE)
            return f"-{operand}", NEGATION_PRECEDENCE
        if name in FUNCTIONS:
            return (
                f"pt.{name.lower()}({self.format_expression(x.owner.inputs[0])})",
                ATOM_PRECEDENCE,
            )
        # Broadcasting and a cast to float change no value.
        if name == "Second" or (name == "Cast" and x.dtype.startswith("float")):
            return self._format_with_precedence(x.owner.inputs[-1])
        raise UnprintableError(str(x))


def format_identifier(name: str) -> str:
    """The Python name that the lines assume for the model's variable `name`."""
    identifier = re.sub(r"\W+", "_", name)
    is_valid = identifier.isidentifier() and not keyword.iskeyword(identifier)
    return identifier if is_valid and identifier not in RESERVED_NAMES else f"_{identifier}"
