"""Compile a graph with the first backend that supports it: a kernel, Numba, or PyTensor.

The last two import Numba, which takes half a second, so they are imported on first use.
"""

import logging
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from math import prod
from typing import TYPE_CHECKING

import numpy as np
from pymc.logprob.utils import ParameterValueError
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.type import DenseTensorType

from truepost.compilation.function import CompiledFunction, Shape, split_last_axis
from truepost.compilation.kernel import bind_kernel
from truepost.core.types import Array
from truepost.errors import InputError
from truepost.graph.evaluation import Givens
from truepost.graph.lowering import find_shared_generators
from truepost.graph.partial_evaluation import GraphTemplate
from truepost.graph.python_ops import is_python_op

if TYPE_CHECKING:
    from truepost.compilation.fallback import PyTensorFunction

_logger = logging.getLogger(__name__)


class GraphCompiler:
    """Compiles a graph on first use, and binds it to new values of its shared variables.

    With `gradient`, the graph's scalar output is followed by its gradient.

    Attributes:
        calls_python: Whether a user's Python code depends on `inputs`. Such a graph gets no native
            code, whose threads would enter that code together.
    """

    def __init__(
        self, inputs: Sequence[Variable], outputs: Sequence[Variable], *, gradient: bool = False
    ) -> None:
        self.inputs, self.outputs, self._gradient = inputs, outputs, gradient
        self._generators, self._id = find_shared_generators(outputs), uuid.uuid4().hex
        self._template: GraphTemplate | None = None
        self.calls_python = any(
            is_python_op(node.op) and not set(inputs).isdisjoint(ancestors(node.inputs))
            for node in toposort(outputs, blockers=inputs)
        )
        if not (self.calls_python or self._generators) and all(map(_is_dense_and_real, outputs)):
            with self._fall_back_on_error():
                self._template = GraphTemplate(inputs, outputs)

    def bind(
        self, givens: Givens, shapes: Sequence[Shape], output_size: int, *, native: bool = True
    ) -> CompiledFunction:
        """A function of inputs with the given `shapes`. `givens` override shared variables."""
        if native and (template := self._template) is not None:
            with self._fall_back_on_error():
                graph = template.bind(givens)
                if function := bind_kernel(graph, shapes, output_size, self._gradient):
                    return function
                from truepost.compilation.numba_function import NumbaFunction

                return NumbaFunction(graph, shapes, output_size, self._gradient, self._id)
        from truepost.compilation.fallback import FallbackFunction

        return FallbackFunction(self._fallback, givens, shapes, output_size)

    def map_points(
        self,
        points: Array,
        givens: Givens,
        input_shapes: Sequence[Shape],
        output_shapes: Sequence[Shape],
        rng: np.random.Generator,
    ) -> list[Array]:
        """Each output (..., *output shape) at `points` (..., input size).

        Unlike `bind`, this supports complex and sparse outputs, and random draws from `rng`.
        """
        batch_shape = points.shape[:-1]
        if self._template is not None:
            flat = self.bind(givens, input_shapes, sum(map(prod, output_shapes)))(points)
            return split_last_axis(flat.reshape(*batch_shape, -1), output_shapes)
        pairs = zip(output_shapes, self.outputs, strict=True)
        results = [np.empty(batch_shape + shape, output.dtype) for shape, output in pairs]
        for index in np.ndindex(batch_shape):
            generators = dict(zip(self._generators, rng.spawn(len(self._generators)), strict=True))
            shared_values = self._fallback.get_shared_values({**givens, **generators})
            values = self._fallback(split_last_axis(points[index], input_shapes), shared_values)
            for result, value in zip(results, values, strict=True):
                result[index] = value.toarray() if hasattr(value, "toarray") else value
        return results

    @cached_property
    def _fallback(self) -> PyTensorFunction:
        from truepost.compilation.fallback import PyTensorFunction

        return PyTensorFunction(self.inputs, self.outputs, self._gradient)

    @contextmanager
    def _fall_back_on_error(self) -> Iterator[None]:
        """Disable the native path if it fails. An error in the graph recurs in the fallback."""
        try:
            yield
        except ParameterValueError as error:
            raise InputError(f"A distribution has an invalid parameter: {error}") from error
        except IndexError, MemoryError:
            # The fallback would give NaN, and hide the cause.
            raise
        except Exception:
            _logger.debug("Native compilation failed; using pytensor.function", exc_info=True)
            self._template = None


def _is_dense_and_real(output: Variable) -> bool:
    return isinstance(output.type, DenseTensorType) and np.dtype(output.dtype).kind != "c"
