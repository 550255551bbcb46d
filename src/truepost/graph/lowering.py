"""Lower a PyMC graph to ops on ordinary tensors."""

from collections.abc import Sequence

import pytensor.tensor as pt
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Variable
from pytensor.graph.replace import clone_replace
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.type import RandomType


def lower_graph(
    inputs: Sequence[Variable],
    outputs: Sequence[Variable],
    *,
    checked: bool = True,
    drop_shape_only_draws: bool = False,
) -> tuple[list[Variable], list[Variable]]:
    """The inputs and outputs of the same function without the named dimensions of `pymc.dims`.

    Unless `checked`, PyMC's parameter checks are removed. With `drop_shape_only_draws`, a random
    variable of which only the shape is used is replaced by that shape.
    """
    rewrites = [] if checked else ["local_remove_check_parameter"]
    if any(map(_has_dims, ancestors(outputs))):
        from pytensor.xtensor import as_xtensor

        tensors = {x: pt.tensor(dtype=x.dtype, shape=x.type.shape) for x in inputs if _has_dims(x)}
        outputs = [pt.as_tensor(output, allow_xtensor_conversion=True) for output in outputs]
        outputs = clone_replace(outputs, {x: as_xtensor(tensors[x], x.dims) for x in tensors})
        inputs = [tensors.get(x, x) for x in inputs]
        rewrites.append("lower_xtensor")
    if rewrites:
        outputs = rewrite_graph(clone_replace(list(outputs)), include=rewrites, clone=False)
    if drop_shape_only_draws and find_shared_generators(outputs):
        outputs = rewrite_graph(
            clone_replace(list(outputs)), include=["ShapeOpt", "canonicalize"], clone=False
        )
    return list(inputs), list(outputs)


def find_shared_generators(outputs: Sequence[Variable]) -> list[Variable]:
    """The shared random number generators that a graph draws from."""
    shared = (x for x in ancestors(outputs) if isinstance(x, SharedVariable))
    return [x for x in shared if isinstance(x.type, RandomType)]


def _has_dims(variable: Variable) -> bool:
    return hasattr(variable.type, "dims")
