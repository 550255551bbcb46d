"""Build a new model in which free variables are Deterministics of other free variables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pymc as pm
import pytensor.tensor as pt
from pymc.pytensorf import constant_fold
from pytensor.compile.ops import view_op
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors, toposort

from truepost.reparameterization.changes import Change
from truepost.reparameterization.points import build_model_function, generate_initial_points


@dataclass(frozen=True)
class Declaration:
    """A new free variable.

    Attributes:
        rv: A named distribution that no model has registered.
        inverse: Its value, as an expression of the old model's variables.
    """

    rv: Variable
    inverse: Variable
    dims: Sequence[str | None] | None = None
    transform: Any = None


@dataclass(frozen=True)
class Rewrite:
    """Replaces the free variable `rv` by `expression`, a function of new free variables.

    Neither `expression` nor the declarations may depend on a descendant of `rv`.

    Attributes:
        work: What it adds to a gradient, in units of one observation's log density.
    """

    rv: Variable
    expression: Variable
    declarations: Sequence[Declaration]
    change: Change
    work: float = 0


def apply_rewrite(model: pm.Model, rewrite: Rewrite) -> pm.Model:
    rv = rewrite.rv
    expression = rv.type.filter_variable(rewrite.expression.astype(rv.dtype), allow_convert=True)
    result = rebuild_model(model, {rv: view_op(expression)}, rewrite.declarations)
    if not isinstance(model.rvs_to_initial_values.get(rv), str | None):
        invert = build_model_function(model, [x.inverse for x in rewrite.declarations])
        values = invert(*generate_initial_points(model, [0]))
        for new, value in zip(rewrite.declarations, values, strict=True):
            result.set_initval(new.rv, value.astype(new.rv.dtype))
    return result


def rebuild_model(
    model: pm.Model,
    replacements: Mapping[Variable, Variable],
    declarations: Sequence[Declaration] = (),
    potentials: Sequence[Variable] = (),
) -> pm.Model:
    """A model that shares with `model` all that does not depend on the `replacements`.

    A replacement that is declared stays a free variable, and any other becomes a Deterministic.
    PyMC's `fgraph_from_model` would raise an error for a model with an initval.
    """
    named, lengths = list(model.named_vars.values()), model.dim_lengths
    copies = substitute_variables([*named, *potentials, *lengths.values()], replacements)
    for x in (*named, *potentials):
        copies[x].name = x.name
    result = pm.Model(model.prefix, check_bounds=model.check_bounds, model=None)
    for dim, length in lengths.items():
        result.add_coord(dim, model.coords[dim], length=copies[length])

    def register_variable(x: Variable, group: list[Variable] | None) -> None:
        if group is not None:
            group.append(copies[x])
        result.add_named_variable(copies[x], model.named_vars_to_dims.get(x.name))

    for rv in model.free_RVs:
        if rv not in replacements:
            _register_value(model, rv, result, copies[rv])
            register_variable(rv, result.free_RVs)
            result.rvs_to_initial_values[copies[rv]] = model.rvs_to_initial_values.get(rv)
    for new in declarations:
        arguments = {"dims": new.dims, "transform": new.transform, "default_transform": None}
        result.register_rv(new.rv, new.rv.name, **arguments)
    # PyMC and truepost both expect each free variable to follow those that it depends on.
    result.free_RVs.sort(key=_sort_by_dependency(result.free_RVs).index)
    for rv in model.observed_RVs:
        _register_value(model, rv, result, copies[rv])
        register_variable(rv, result.observed_RVs)
    groups = [
        ([x for x in replacements if copies[x] not in result.free_RVs], result.deterministics),
        (model.deterministics, result.deterministics),
        ([*model.potentials, *potentials], result.potentials),
        (model.data_vars, result.data_vars),
        (named, None),
    ]
    for variables, group in groups:
        for x in variables:
            if x.name not in result.named_vars:
                register_variable(x, group)
    return result


def substitute_variables(
    outputs: Sequence[Variable], replacements: Mapping[Variable, Variable]
) -> dict[Variable, Variable]:
    """Map `outputs` to their equivalents. Only the nodes that a replacement affects are copied."""
    copies = dict(replacements)
    for node in toposort(outputs, blockers=list(replacements)):
        if any(x in copies for x in node.inputs):
            clone = node.clone_with_new_inputs(
                [copies.get(x, x) for x in node.inputs], strict=False
            )
            for old, new in zip(node.outputs, clone.outputs, strict=True):
                copies.setdefault(old, new)
    return {x: copies.get(x, x) for x in outputs}


def choose_name(model: pm.Model, name: str) -> str:
    """`name`, with a number appended if a variable or a dimension has it already."""
    candidate, number = name, 1
    while candidate in model.named_vars or candidate in model.coords:
        number += 1
        candidate = f"{name}_{number}"
    return candidate


def infer_shape(rv: Variable) -> tuple[Variable, ...]:
    """The shape of `rv`, as expressions that do not draw it and that follow `pm.set_data`."""
    return tuple(map(pt.as_tensor, constant_fold(tuple(rv.shape), raise_not_constant=False)))


def _register_value(model: pm.Model, rv: Variable, result: pm.Model, copy: Variable) -> None:
    transform, value = model.rvs_to_transforms[rv], model.rvs_to_values[rv]
    result.create_value_var(copy, transform=transform, default_transform=None, value_var=value)


def _sort_by_dependency(variables: Sequence[Variable]) -> list[Variable]:
    """Keep the order of `variables`, except to move each before those that depend on it."""
    ordered: dict[Variable, None] = {}

    def visit_variable(rv: Variable) -> None:
        if rv not in ordered:
            parents = set(ancestors(rv.owner.inputs, blockers=variables))
            for parent in filter(parents.__contains__, variables):
                visit_variable(parent)
            ordered[rv] = None

    for rv in variables:
        visit_variable(rv)
    return list(ordered)
