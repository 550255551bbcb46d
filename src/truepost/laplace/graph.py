"""What a model's graph shows: its hyperparameters, and the work of one gradient."""

from collections.abc import Iterable
from math import prod

import numpy as np
import pymc as pm
from pytensor.graph.basic import Variable

from truepost.compilation.function import split_last_axis
from truepost.compilation.log_density import LogDensity, lower_model_graph
from truepost.core.types import Array
from truepost.graph.costs import OPERATION_COST
from truepost.graph.interpreter import BatchedGraph, Step
from truepost.graph.python_ops import is_python_op

# The number of Laplace approximations grows with the square of this.
MAX_HYPERPARAMETER_COUNT = 12
# Through these ops, one operand changes the curvature of the log density in another.
PRODUCT_OPS = ("Mul", "TrueDiv", "Pow", "Dot", "Solve", "CholeskySolve", "Scan", "Convolve")
TRANSCENDENTAL_OPS = ("Exp", "Log", "Softplus", "Sigmoid", "Pow", "Tanh", "Erf", "GammaLn", "Beta")
CUBIC_OPS = ("Cholesky", "MatrixInverse", "Det", "SLogDet", "Eig")
# Nominal seconds of a compiled value and gradient, for each op and for each element that it writes.
STEP_WORK, ELEMENT_WORK, TRANSCENDENTAL_WORK = 1e-8, 3e-10, 3.5e-9
# The same for each multiplication in linear algebra, and for each op in an iteration of a scan.
MULTIPLICATION_WORK, SCAN_STEP_WORK = 4e-10, 1e-8


class DensityGraph:
    """A model's log density and named variables, as functions of its unconstrained variables.

    Attributes:
        start: PyMC's initial point, shaped (coordinate,).
        coordinates: The coordinates of each of `inputs`.
        named: The expression of each free variable and Deterministic.
    """

    def __init__(self, model: pm.Model, density: LogDensity) -> None:
        variables = [*model.free_RVs, *model.deterministics]
        self.inputs, (self.log_density, *expressions) = lower_model_graph(
            model, [model.logp(), *model.replace_rvs_by_values(variables)]
        )
        self.named = {x.name: y for x, y in zip(variables, expressions, strict=True)}
        self.shapes = density.shapes
        self.start = density.compute_initial_point({}, np.random.default_rng(0)).astype(float)
        self.coordinates = {
            x: indices.ravel() for x, indices in self.split_points(np.arange(density.size)).items()
        }
        self.graph = BatchedGraph()
        for leaf, value in self.split_points(self.start).items():
            self.graph.add_leaf(leaf, value.astype(leaf.dtype))
        output = self.graph.add_expression(self.log_density)
        self._steps = self.graph.plan_steps([output], self.inputs)

    def split_points(self, points: Array) -> dict[Variable, Array]:
        """The value of each input, shaped (..., *shape), at `points` (..., coordinate)."""
        return dict(zip(self.inputs, split_last_axis(points, self.shapes), strict=True))

    def select_hyperparameters(self, is_constrained: Array) -> Array:
        """The coordinates of the smallest variables that scale or multiply larger ones.

        The choice affects only the efficiency of the proposal. Between operands of equal size,
        that with more coordinates in the mask `is_constrained` is the scale.
        """

        def compute_rank(leaves: Iterable[Variable]) -> tuple[int, int]:
            mask = np.concatenate([is_constrained[self.coordinates[x]] for x in leaves])
            return len(mask), -mask.sum()

        candidates: set[Variable] = set()
        for step in self._steps:
            if step.name.startswith(PRODUCT_OPS):
                operands = dict.fromkeys(filter(None, (self.graph.leaves[x] for x in step.inputs)))
                factors = sorted(operands, key=compute_rank)[:-1]
                if step.name == "Scan":
                    # Sequences and initial states are seldom factors within the loop.
                    non_sequences = step.node.op.outer_non_seqs(step.inputs)
                    factors = [x for x in factors if x in map(self.graph.leaves.get, non_sequences)]
                for leaves in factors:
                    if compute_rank(leaves)[0] <= MAX_HYPERPARAMETER_COUNT:
                        candidates |= leaves
        selected: list[int] = []
        max_count = min(MAX_HYPERPARAMETER_COUNT, len(self.start) - 1)
        for leaf in sorted(self.inputs, key=lambda x: compute_rank([x])):
            if leaf in candidates and len(selected) + len(self.coordinates[leaf]) <= max_count:
                selected += self.coordinates[leaf].tolist()
        return np.array(selected, int)

    def estimate_gradient_work(self) -> float:
        """The nominal seconds of one evaluation of the compiled log density and its gradient."""
        return sum(STEP_WORK + self._estimate_step_work(step) for step in self._steps)

    def _estimate_step_work(self, step: Step) -> float:
        shapes = [[*getattr(self.graph.base_values[x], "shape", ())] for x in step.inputs]
        size = np.size(self.graph.base_values[step.node.outputs[0]])
        if is_python_op(step.node.op):
            return step.work * OPERATION_COST
        if step.name == "Scan":
            return size * len(step.node.op.fgraph.apply_nodes) * SCAN_STEP_WORK
        if step.name.startswith(CUBIC_OPS):
            return prod(shapes[0]) * shapes[0][-1] * MULTIPLICATION_WORK
        if step.name.startswith(("Dot", "Solve", "CholeskySolve")) and shapes[0]:
            return size * shapes[0][-1] * MULTIPLICATION_WORK
        is_transcendental = step.name.startswith(TRANSCENDENTAL_OPS)
        return size * (TRANSCENDENTAL_WORK if is_transcendental else ELEMENT_WORK)
