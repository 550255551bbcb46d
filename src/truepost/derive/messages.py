"""Format elements and expressions for explanations and error messages."""

import re
from collections import defaultdict
from collections.abc import Mapping

import numpy as np
from pytensor.graph.basic import Variable

from truepost.core.labels import Labels
from truepost.core.types import Array
from truepost.derive.symbolic.algebra import Algebra
from truepost.graph.capabilities import GENERIC
from truepost.graph.model_graph import ParameterizedGraph

INFIX = {"Add": "+", "Sub": "-", "Mul": "*", "TrueDiv": "/", "Pow": "**", "Dot": "@"}
INFIX |= {"LT": "<", "LE": "<=", "GT": ">", "GE": ">=", "EQ": "==", "AND": "&", "OR": "|"}
HIDDEN_OPS = ("DimShuffle", "Cast", "Alloc", "Check")
# An expression is shown only if it is this short, and calls only functions that a user would write.
MAX_EXPRESSION_LENGTH, MAX_EXPRESSION_DEPTH = 48, 5
READABLE_FUNCTIONS = {
    *["exp", "expm1", "log", "log1p", "sqrt", "sqr", "abs", "sum", "sigmoid", "softplus"],
    *["sin", "cos", "tan", "tanh", "erf", "gammaln", "maximum", "minimum", "clip"],
}
# Longer lists of names, of one variable's elements, and of causes are abbreviated.
MAX_NAMES, MAX_LISTED_ELEMENTS, MAX_CAUSES = 8, 2, 3


class MessageFormatter:
    def __init__(self, parameterized: ParameterizedGraph, algebra: Algebra) -> None:
        self.parameterized, self.algebra = parameterized, algebra
        model_graph = parameterized.model_graph
        self.labels = Labels.from_model(model_graph.model)
        self._untransformed = {
            x for rv, x in parameterized.latents.items() if x.leaf is model_graph.values[rv]
        }

    def format_element(self, element: int) -> str:
        latent = self.algebra.variable_of[element]
        index = element - int(self.algebra.elements[latent].flat[0])
        if latent in self._untransformed:
            return self.labels.format_element_names(latent.name, latent.shape)[index]
        return latent.name if latent.size == 1 else f"coordinate {index} of {latent.name}"

    def format_names(self, elements: Array) -> str:
        by_variable = defaultdict(list)
        for x in elements.tolist():
            by_variable[self.algebra.variable_of[x]].append(x)
        names = []
        for latent, members in by_variable.items():
            if len(members) == latent.size:
                names.append(latent.name)
            elif len(members) <= MAX_LISTED_ELEMENTS:
                names.extend(map(self.format_element, members))
            else:
                names.append(f"{len(members)} elements of {latent.name}")
        if len(names) > MAX_NAMES:
            names[MAX_NAMES - 2 :] = [f"{len(names) - MAX_NAMES + 2} more"]
        return ", ".join(names)

    def format_non_conjugate(self, elements: Array, non_conjugate: Mapping[int, int]) -> str:
        """Why the largest variables among `elements` have no closed form."""
        variable_of = self.algebra.variable_of
        examples = {
            variable_of[x]: x for x in sorted(elements.tolist(), key=non_conjugate.__contains__)
        }
        largest = sorted(examples.items(), key=lambda item: -item[0].size)[:MAX_CAUSES]
        return "; ".join(f"{x.name} {self._format_cause(non_conjugate.get(i))}" for x, i in largest)

    def _format_cause(self, basis_id: int | None) -> str:
        if basis_id is None:
            return "is not conjugate jointly with the other variables"
        text, name = self._format_basis_function(basis_id), self._find_density_name(basis_id)
        location = f" in the density of {name}" if name else ""
        functions = set(re.findall(r"(\w+)\(", text))
        if len(text) <= MAX_EXPRESSION_LENGTH and functions <= READABLE_FUNCTIONS:
            return f"enters through `{text}`{location}"
        return f"has a non-conjugate term{location}"

    def _find_density_name(self, basis_id: int) -> str | None:
        """The random variable or Potential whose log density computes a basis function."""
        basis, graph = self.algebra.basis, self.parameterized.graph
        arguments = [basis.logs.get(x, (x,))[0] for x, _ in basis.get_factors(basis_id)]
        variables = [
            basis.sources[i].variable for i in basis.properties["source"][arguments] if i >= 0
        ]
        steps = {graph.steps[variable] for variable in variables if variable in graph.steps}
        for rv, term in self.parameterized.terms.items():
            if steps.intersection(graph.plan_steps([term], graph.leaves[term])):
                return rv.name
        return None

    def _format_basis_function(self, basis_id: int) -> str:
        basis, format_part = self.algebra.basis, self._format_basis_function
        if factors := basis.products.get(basis_id):
            return " * ".join(format_part(x) + (f"**{p:g}" if p != 1 else "") for x, p in factors)
        if basis_id in basis.logs:
            argument, origin = basis.logs[basis_id]
            text = format_part(argument)
            return f"log|{text} - {origin:g}|" if origin else f"log({text})"
        if basis_id < len(self.algebra.variable_of):
            return self.format_element(basis_id) if basis_id else "1"
        source = basis.sources[basis.properties["source"][basis_id]]
        if source.rows is not None:
            # A row with more terms than this is too long to show in any case.
            terms = source.rows.basis_id[source.rows.row == basis_id - source.start][:MAX_NAMES]
            return (
                f"({' + '.join(f'c * {format_part(x)}' if x else 'c' for x in terms.tolist())})**2"
            )
        text = self._format_expression(source.variable, MAX_EXPRESSION_DEPTH)
        return text if source.squared is None else f"{text}**2"

    def _format_expression(self, variable: Variable, depth: int) -> str:
        graph = self.parameterized.graph
        if not graph.leaves[variable]:
            value = np.asarray(graph.base_values[variable])
            is_number = value.size == 1 and value.dtype != object
            return variable.name or (f"{value.item():.4g}" if is_number else "data")
        step = graph.steps.get(variable)
        if step is None or depth == 0:
            return variable.name or "truncated()"
        if step.name in HIDDEN_OPS:
            return self._format_expression(step.inputs[0], depth)
        operands = [self._format_expression(x, depth - 1) for x in step.inputs[:MAX_NAMES]]
        if step.name in INFIX:
            return f"({f' {INFIX[step.name]} '.join(operands)})"
        if step.name in ("Subtensor", "AdvancedSubtensor"):
            return f"{operands[0]}[{', '.join(operands[1:])}]"
        name = {"Neg": "-", "ReduceAdd": "sum"}.get(step.name, step.name.removesuffix(GENERIC))
        return f"{name.lower()}({', '.join(operands)})"
