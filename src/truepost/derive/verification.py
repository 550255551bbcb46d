"""Verify a derived posterior against PyTensor's own evaluation of the model."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
from pytensor.graph.basic import Variable

from truepost.core.types import Array
from truepost.derive.joint import JointPosterior
from truepost.derive.symbolic import linear_combination as linear
from truepost.derive.symbolic.evaluation import BasisSums, iterate_chunks
from truepost.derive.symbolic.linear_combination import UnsupportedExpression
from truepost.errors import NoExactPosterior
from truepost.graph.capabilities import get_op_name
from truepost.graph.evaluation import PERTURBATION_SEEDS, PointwiseFunction, perturb_last_bits
from truepost.graph.scan import count_body_calls

# The factors by which probe points lie further from the centre than posterior draws.
TAIL_INFLATIONS = (1.0, 3.0, 8.0, 25.0)
# Probe points for each factor. The budgets, in arithmetic operations and in op calls, each take
# about 20 ms.
MIN_PROBE_COUNT, MAX_PROBE_COUNT = 3, 12
ARITHMETIC_BUDGET, CALL_BUDGET = 2_000_000, 400
# A loop with more op calls takes about 0.1 s at each point, and gets one point for each factor.
MAX_REPEATED_CALLS = 10_000
# Where one side overflows, a point this far below the bulk in log density cannot matter.
NEGLIGIBLE_LOG_DENSITY = 25.0
ABSOLUTE_TOLERANCE = 1e-7
# Relative to the sum of the terms' absolute values, in double and in single precision.
RELATIVE_TOLERANCE, FLOAT32_RELATIVE_TOLERANCE = 1e-10, 1e-6
# Rounding errors are estimates, which the true error can exceed several times.
ROUNDING_SAFETY_FACTOR = 30
# The elements of a Deterministic at which its algebraic form is evaluated.
MAX_VERIFIED_ELEMENTS = 256


class Verifier:
    """Comparisons with PyTensor at probe points in the bulk and the tails of a derived posterior.

    Construction verifies the log density, including its constant.

    Attributes:
        compared_count: The number of points at which both log densities were finite.

    Raises:
        NoExactPosterior: The log densities differ by more than their rounding error.
    """

    @np.errstate(all="ignore")
    def __init__(self, joint: JointPosterior) -> None:
        self._joint, parameterized = joint, joint.parameterized
        self._leaves = [latent.leaf for latent in joint.algebra.elements]
        terms = [*parameterized.model_graph.terms.values(), *parameterized.jacobian_expressions]
        function = PointwiseFunction(self._leaves, terms, parameterized.definitions)
        self._bulk_count = self._count_probes(function, terms)
        rng = np.random.default_rng(0)
        # Draws are inflated about their own median, which takes several.
        draw_count = max(self._bulk_count, MIN_PROBE_COUNT)
        draws = [joint.draw(draw_count, rng, factor) for factor in TAIL_INFLATIONS]
        self._probes = {
            x: np.concatenate([draw[x][: self._bulk_count] for draw in draws]) for x in self._leaves
        }
        self._derived, self._rounding = joint.compute_log_density(self._probes)
        self._finite_indices = np.flatnonzero(np.isfinite(self._derived))
        # Draws that are rounded onto a bound have a derived log density of +inf or nan.
        indices = np.flatnonzero(self._derived < np.inf).tolist()
        self.compared_count = sum(self._verify_log_density(function, index) for index in indices)
        if not self.compared_count:
            raise self._build_error(np.nan)

    @np.errstate(all="ignore")
    def find_mismatches(self, expressions: Mapping[str, Variable]) -> dict[str, str]:
        """The reason, by name, for each expression whose interpreted values are not PyTensor's."""
        graph = self._joint.parameterized.graph
        reasons: dict[str, str] = {}
        expressions = {
            k: x for k, x in expressions.items() if graph.add_expression(x) not in self._probes
        }
        if not expressions:
            return reasons
        function = PointwiseFunction(
            self._leaves, list(expressions.values()), self._joint.parameterized.definitions
        )
        count = self._count_probes(function, list(expressions.values()))
        indices = self._finite_indices
        indices = indices[:: max(1, len(indices) // (count * len(TAIL_INFLATIONS)))]
        interpreted = {}
        for name, x in expressions.items():
            try:
                interpreted[name] = self._interpret(graph.add_expression(x), indices)
            except NoExactPosterior as error:
                reasons[name] = str(error)
        relative_tolerance = _select_relative_tolerance(function)
        for row, index in enumerate(indices.tolist()):
            unmatched = {name: x[row] for name, x in interpreted.items() if name not in reasons}
            for outputs, errors in self._iterate_estimates(function, index, list):
                for name, expected, rounding in zip(expressions, outputs, errors, strict=True):
                    tolerance = relative_tolerance * np.abs(expected) + rounding
                    if name in unmatched and _are_values_close(
                        unmatched[name], expected, tolerance, is_tail=index >= self._bulk_count
                    ):
                        del unmatched[name]
                if not unmatched:
                    break
            reasons |= dict.fromkeys(unmatched, "Its values differ from PyTensor's.")
        return reasons

    @np.errstate(all="ignore")
    def verify_algebraic_form(self, name: str, variable: Variable) -> None:
        """Compare the linear combination behind a marginal with the verified values."""
        algebra, graph = self._joint.algebra, self._joint.parameterized.graph
        indices = self._finite_indices[self._finite_indices < self._bulk_count]
        size = graph.base_values[variable].size
        if variable in self._probes or not size or not len(indices):
            return
        element_indices = np.linspace(0, size - 1, min(size, MAX_VERIFIED_ELEMENTS)).astype(int)
        try:
            combination = linear.fold_squares(
                algebra.basis, algebra.to_combination(variable).take(element_indices)
            )
        except UnsupportedExpression:
            return
        weight, basis_id = combination.get_dense_rows()
        row, term = np.nonzero(weight)
        elements = np.arange(1, len(algebra.variable_of))
        sums = BasisSums(
            algebra, elements, len(element_indices), row, basis_id[row, term], weight[row, term]
        )
        points = np.hstack([x[indices].reshape(len(indices), -1) for x in self._probes.values()])
        actual, magnitude = sums.evaluate_with_magnitudes(points.astype(float))
        expected = (
            self._interpret(variable, indices).reshape(len(indices), -1)[:, element_indices].T
        )
        # Ill-conditioned steps and saturated comparisons differ at some points without a defect.
        tolerance = FLOAT32_RELATIVE_TOLERANCE * (magnitude + magnitude.max())
        if (np.abs(actual - expected) > tolerance).any(axis=0).mean() > 0.5:
            raise NoExactPosterior(f"The algebraic form of {name} differs from PyTensor's values.")

    def _count_probes(self, function: PointwiseFunction, expressions: list[Variable]) -> int:
        """The number of probe points for each tail inflation factor that the budgets allow."""
        graph = self._joint.parameterized.graph
        variables = [graph.add_expression(x) for x in expressions]
        nodes = {step.node for step in graph.plan_steps(variables, self._leaves)}
        # PyTensor also runs the loops that a change of variables removed from the interpreter.
        nodes |= {
            x.owner for change in self._joint.parameterized.substitutions for x in change.outputs
        }
        call_count = function.call_count + sum(
            count_body_calls(node, graph.get_base_value(node.inputs[0]))
            for node in nodes
            if get_op_name(node) == "Scan"
        )
        work, _ = graph.estimate_cost(variables, self._leaves)
        if call_count > MAX_REPEATED_CALLS:
            return 1
        count = min(ARITHMETIC_BUDGET // work, CALL_BUDGET // max(call_count, 1))
        return int(np.clip(count, MIN_PROBE_COUNT, MAX_PROBE_COUNT))

    def _interpret(self, variable: Variable, indices: Array) -> Array:
        """The interpreter's values at some probe points, shaped (point, *variable)."""
        graph = self._joint.parameterized.graph
        evaluate = graph.build_function([variable], self._leaves)
        values = np.empty((len(indices), *graph.base_values[variable].shape))
        for part in iterate_chunks(len(indices), graph.estimate_cost([variable], self._leaves)[1]):
            [values[part]] = evaluate({x: y[indices[part]] for x, y in self._probes.items()})
        return values

    def _verify_log_density(self, function: PointwiseFunction, index: int) -> bool:
        """Raise on a mismatch at one probe point. Return whether both sides were finite."""
        derived, bulk = self._derived[index], self._derived[: self._bulk_count]
        negligible = np.min(bulk, where=np.isfinite(bulk), initial=np.inf) - NEGLIGIBLE_LOG_DENSITY
        tolerance = ABSOLUTE_TOLERANCE + ROUNDING_SAFETY_FACTOR * self._rounding[index]
        relative_tolerance = _select_relative_tolerance(function)
        for (expected, magnitude), errors in self._iterate_estimates(function, index, _sum_terms):
            difference = np.abs(derived - expected)
            if not np.isfinite(difference):
                larger = np.fmax(derived, expected)
                if not np.isfinite(larger) or larger <= negligible:
                    return False
            elif not difference > tolerance + relative_tolerance * magnitude + errors[0]:
                return True
        if derived < negligible and difference <= self._estimate_derived_rounding(index):
            return False
        raise self._build_error(float(difference))

    def _estimate_derived_rounding(self, index: int) -> float:
        """A bound from the spread of the derived log density over neighbouring floats.

        Far in a tail, an expanded product such as (1 - mu)² can cancel to a few digits.
        """
        neighbours = {
            leaf: np.stack(
                [perturb_last_bits(np.asarray(x[index]), seed) for seed in PERTURBATION_SEEDS]
            )
            for leaf, x in self._probes.items()
        }
        changes = self._joint.compute_log_density(neighbours)[0] - self._derived[index]
        return ROUNDING_SAFETY_FACTOR * float(np.nan_to_num(np.abs(changes), posinf=0).max())

    def _iterate_estimates(
        self,
        function: PointwiseFunction,
        index: int,
        summarize: Callable[[list[Array]], Sequence[Array]],
    ) -> Iterator[tuple[Sequence[Array], list[Array]]]:
        """Yield PyTensor's summarized outputs at a probe point, with rounding error bounds."""
        point = [self._probes[leaf][index] for leaf in self._leaves]
        for outputs, is_perturbed in function.iterate_evaluations(point):
            current = [np.asarray(x, float) for x in summarize(outputs)]
            if not is_perturbed:
                values, errors = current, [np.zeros(())] * len(current)
            else:
                errors = [
                    np.fmax(error, ROUNDING_SAFETY_FACTOR * _compute_finite_difference(x, value))
                    for error, x, value in zip(errors, current, values, strict=True)
                ]
            yield values, errors

    def _build_error(self, difference: float) -> NoExactPosterior:
        names = ", ".join(rv.name for rv in self._joint.parameterized.model_graph.free)
        return NoExactPosterior(
            f"The distribution derived for {names} failed verification against PyTensor's "
            f"log density: they differ by {difference:.2g}."
        )


def _select_relative_tolerance(function: PointwiseFunction) -> float:
    return FLOAT32_RELATIVE_TOLERANCE if function.has_single_precision else RELATIVE_TOLERANCE


def _sum_terms(terms: list[Array]) -> list[Array]:
    """The log density, and the sum of its terms' absolute values."""
    return list(np.sum([(x.sum(), np.abs(x).sum()) for x in terms], axis=0))


def _compute_finite_difference(a: Array, b: Array) -> Array:
    """|a - b|, or 0 where that is not finite or the shapes differ."""
    return np.nan_to_num(np.abs(a - b), posinf=0) if a.shape == b.shape else np.zeros(())


def _are_values_close(actual: Array, expected: Array, tolerance: Array, *, is_tail: bool) -> bool:
    """In the tails, either side may overflow or fail where the other does not."""
    if actual.shape != expected.shape:
        return bool(expected.shape == () and np.isnan(expected) and is_tail)
    is_finite = np.isfinite(actual) & np.isfinite(expected)
    is_close = np.abs(actual - expected) <= tolerance + np.finfo(float).tiny
    is_identical = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    return bool(np.where(is_finite, is_close, is_identical | is_tail).all())
