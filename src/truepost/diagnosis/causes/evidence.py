"""What the rules for causes share: the draws, their diagnostics, the reference and the graph."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np
import pymc as pm

from truepost.core.findings import CauseFigure, FigureAxis
from truepost.core.types import Array, Values
from truepost.diagnosis.evaluation import Point
from truepost.diagnosis.factors import FactorGraph, is_continuous
from truepost.score.graph.transforms import apply_forward
from truepost.verdict.decision import Assessment
from truepost.verdict.draws import align_elements
from truepost.verdict.probe import Probe
from truepost.verdict.tests.dependence import limit_reference_draws
from truepost.verdict.variable_summary import Variable, summarize_variables

# An element mixes slowly if a default run gives it a lower ESS than the customary 400. If it is
# faster than that, a low ESS only means too few draws.
DEFAULT_DRAW_COUNT, SLOW_ESS_FRACTION = 4000, 0.1
# Enough for contours, and for a mode with 1% of the mass.
REFERENCE_DRAW_COUNT = 20_000


@dataclass(frozen=True)
class Cause:
    """The content of a finding.

    Attributes:
        description: Sentences that state the cause and its evidence.
        advice: Sentences that state the change to make.
        explained: The variables whose symptoms it accounts for.
        repaired: The variables of which one must be reparameterized to remove it.
    """

    code: str
    variable: str
    description: str
    advice: str
    figure: CauseFigure
    explained: Collection[str] = ()
    repaired: Collection[str] = ()


@dataclass(frozen=True)
class Feature:
    """A scalar function of the free variables, from values shaped (draw, ...) to (draw,)."""

    label: str
    variable: str
    evaluate: Callable[[Values], Array]


class Evidence:
    """One assessed run of `model`, whose draws have every free variable.

    Attributes:
        values: The draws of the free variables in the model's order of elements, shaped
            (draw, ...) with the chains end to end.
        elements: The label of each element, by variable.
        get_variable: Returns the draws of a variable by chain, with their diagnostics.
    """

    def __init__(self, assessment: Assessment, model: pm.Model, probe: Probe) -> None:
        self.assessment, self.report = assessment, assessment.report
        self.graph = FactorGraph(model)
        self.values: Values = {}
        self.elements: dict[str, list[str]] = {}
        for name, shape in probe.free_shapes.items():
            draws, self.elements[name] = align_elements(
                self.report.chains, name, shape, probe.labels
            )
            self.chain_shape: tuple[int, int] = draws.shape[:2]
            self.draw_count = draws.shape[0] * draws.shape[1]
            self.values[name] = draws.reshape(self.draw_count, *shape)
        varying = [rv for rv in self.graph.free if self.elements[rv.name]]
        self.continuous = [rv.name for rv in varying if is_continuous(rv)]
        self.discrete = [rv.name for rv in varying if not is_continuous(rv)]
        self.get_variable = cache(self._summarize_variable)

    def get_columns(self, name: str) -> Array:
        """The draws of `name`, shaped (draw, element)."""
        return self.values[name].reshape(self.draw_count, -1)

    def get_ess_fraction(self, name: str) -> Array:
        """The bulk ESS per draw of each element."""
        return self.get_variable(name).summary["ess_bulk"] / self.draw_count

    @property
    def slow_ess_fraction(self) -> float:
        """The ESS per draw below which mixing is slow, less a margin for a short run's noise."""
        return SLOW_ESS_FRACTION * min(self.draw_count / DEFAULT_DRAW_COUNT, 1)

    @cached_property
    def has_slow_quantity(self) -> bool:
        """Whether the run does not pass, and a tested element mixes slowly or never moves."""
        limit = self.slow_ess_fraction * self.draw_count
        # A slow scale may pass its own tests, and leave those of its effects without power.
        is_inconclusive = self.report.verdict == "inconclusive"
        return any(
            (is_inconclusive or x.verdict != "pass") and not x.ess_bulk > limit
            for x in self.report.quantities
        )

    @cached_property
    def reference_draws(self) -> Values:
        """Independent draws of the free variables that the reference has, shaped (draw, ...)."""
        if (reference := self.report.reference) is None:
            return {}
        count = limit_reference_draws(reference, REFERENCE_DRAW_COUNT)
        draws = reference.draw(count, np.random.default_rng(0))
        return {
            name: np.reshape(draws[name], (count, *values.shape[1:]))
            for name, values in self.values.items()
            if name in draws
        }

    def create_point(self, values: Values) -> Point:
        """The point at which the free variables have `values`."""
        return self.graph.data_point.replace(
            {rv: np.asarray(values[rv.name], rv.dtype) for rv in self.graph.free}
        )

    def compute_log_density(self, values: Values) -> float:
        """The model's log density at one point, on the constrained space."""
        graph, point = self.graph, self.create_point(values)
        terms = map(graph.get_log_density, graph.free + graph.likelihoods)
        return float(sum(point.evaluate(term).sum() for term in terms))

    def get_draw(self, row: int) -> Values:
        return {name: values[row] for name, values in self.values.items()}

    def constrain_points(self, points: Array) -> Values:
        """The values (point, ...) at unconstrained `points`, shaped (point, coordinate)."""
        model, origin = self.graph.model, self.create_point(self.get_draw(0))
        states, start, values = [origin] * len(points), 0, {}
        for rv in self.graph.free:
            forward, transform = apply_forward(model, rv, rv), model.rvs_to_transforms[rv]
            template = origin.evaluate(forward)
            parts = points[:, start : (start := start + template.size)]
            parts = parts.reshape(len(points), *template.shape).astype(forward.dtype)
            if transform is not None:
                backward = transform.backward(forward, *rv.owner.inputs)
                pairs = zip(states, parts, strict=True)
                parts = np.array([x.replace({forward: y}).evaluate(backward) for x, y in pairs])
            states = [x.replace({rv: y}) for x, y in zip(states, parts, strict=True)]
            values[rv.name] = parts
        return values

    def select_element(self, name: str, index: int, *, use_log: bool = False) -> Feature:
        """With `use_log`, a constrained element that is positive is replaced by its logarithm."""
        label, model = self.elements[name][index], self.graph.model

        def select(values: Values) -> Array:
            return values[name].reshape(len(values[name]), -1)[:, index]

        if use_log and model.rvs_to_transforms[model[name]] and select(self.values).min() > 0:
            return Feature(f"log({label})", name, lambda values: np.log(select(values)))
        return Feature(label, name, select)

    def create_figure(
        self,
        title: str,
        x: Feature | None,
        y: Feature,
        marked: Values | None = None,
        marker_label: str = "",
    ) -> CauseFigure:
        """A figure of the draws and the reference. `marked` has values shaped (point, ...)."""
        features, reference = [y] if x is None else [x, y], self.report.reference
        names = {feature.variable for feature in features}
        groups = [] if reference is None else reference.joint
        is_joint = groups is None or any(names <= set(group) for group in groups)
        axes = []
        for feature in features:
            draws = feature.evaluate(self.values).reshape(self.chain_shape)
            axis = FigureAxis(
                feature.label, draws, None, feature.evaluate(marked) if marked else None
            )
            if is_joint and self.reference_draws.keys() == self.values.keys():
                axis = replace(axis, reference=feature.evaluate(self.reference_draws))
            axes.append(axis)
        return CauseFigure(title, None if x is None else axes[0], axes[-1], marker_label)

    def _summarize_variable(self, name: str) -> Variable:
        draws = self.values[name].reshape(*self.chain_shape, -1)
        return summarize_variables({name: (draws, self.elements[name])})[0]


def correlate_columns(columns: Array, target: Array) -> Array:
    """The correlation of each of `columns` (draw, column) with `target`; 0 for a constant."""
    columns, target = columns - columns.mean(axis=0), target - target.mean()
    norms = np.linalg.norm(columns, axis=0) * np.linalg.norm(target)
    return np.nan_to_num(target @ columns / norms)
