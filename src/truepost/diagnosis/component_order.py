"""Remove the labels from the draws of a mixture, by sorting the components in each draw."""

from dataclasses import replace
from math import prod

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.transforms import Chain, ordered

from truepost.core.types import Values
from truepost.diagnosis.causes.evidence import Evidence
from truepost.diagnosis.factors import FactorGraph
from truepost.diagnosis.relabelling import ELEMENTWISE_TRANSFORMS, Relabelling, find_relabellings
from truepost.distributions.empirical import Empirical
from truepost.distributions.posterior import Posterior
from truepost.graph.model_copies import copy_model
from truepost.verdict.tests.dependence import limit_reference_draws

# The name of a variable, and a flat index in it.
type Element = tuple[str, int]

# Ten times a default run, so that the reference's own error adds 5% to a standard error.
REFERENCE_DRAW_COUNT = 40_000
# A relabelling may hold at lint's test point by accident, as when two components have equally
# many observations there. So it must also preserve the log density of this many draws.
VERIFIED_DRAW_COUNT, LOG_DENSITY_TOLERANCE = 4, 1e-7


class ComponentOrder:
    """The one labelling in which, for each relabelling, a pair of key elements is increasing.

    Each relabelling preserves the posterior, so sorted posterior draws follow the posterior
    restricted to that order. Modes that no relabelling connects stay distinct.
    """

    def __init__(self, evidence: Evidence) -> None:
        graph = evidence.graph
        self._graph, self._model = graph, graph.model
        self._relabellings: dict[tuple[Element, Element], Relabelling] = {}
        rows = np.linspace(0, evidence.draw_count - 1, VERIFIED_DRAW_COUNT).astype(int)
        draws = [evidence.get_draw(row) for row in rows]
        expected = list(map(evidence.compute_log_density, draws))
        for relabelling in find_relabellings(graph):
            if (pair := _find_key_pair(graph, relabelling)) not in self._relabellings:
                images = [{**draw, **relabelling.apply(draw)} for draw in draws]
                actual = list(map(evidence.compute_log_density, images))
                if np.allclose(actual, expected, rtol=LOG_DENSITY_TOLERANCE):
                    self._relabellings[pair] = relabelling

    @property
    def pairs(self) -> list[tuple[Element, Element]]:
        """The pairs of elements that are increasing in sorted draws."""
        return list(self._relabellings)

    def sort_draws(self, values: Values) -> Values:
        """Bubble sort each draw of the free variables, which are shaped (draw, ...)."""
        values = {rv.name: np.array(values[rv.name]) for rv in self._model.free_RVs}
        for _ in self._relabellings:
            for pair, relabelling in self._relabellings.items():
                first, second = (values[x].reshape(len(values[x]), -1)[:, i] for x, i in pair)
                rows = np.flatnonzero(first > second)
                changed = relabelling.apply({name: x[rows] for name, x in values.items()})
                for name, array in changed.items():
                    values[name][rows] = array
        return values

    def sort_posterior(self, posterior: Posterior) -> Posterior:
        """The distribution of the sorted draws of `posterior`, estimated from a sample."""

        def draw_sorted(count: int, rng: np.random.Generator) -> Values:
            return self.sort_draws(posterior.draw(count, rng))

        count = limit_reference_draws(posterior, REFERENCE_DRAW_COUNT)
        size = 1 / (1 / count + 1 / posterior.effective_size)
        sample = draw_sorted(count, np.random.default_rng(0))
        return replace(
            posterior,
            marginals={name: Empirical(x, effective_size=size) for name, x in sample.items()},
            draw=draw_sorted,
            error=max(posterior.error, size**-0.5),
            explanation=[*posterior.explanation, f"Sorted the components in {count:,} draws."],
        )

    def build_ordered_model(self) -> pm.Model:
        """A copy of the model whose posterior is restricted to the sorted labelling."""
        model, pairs = copy_model(self._model), self.pairs
        for name in dict.fromkeys(first[0] for first, _ in pairs):
            rv, transform = model[name], model.rvs_to_transforms[model[name]]
            length = self._get_shape(name)[0] if rv.ndim == 1 else 0
            adjacent = [((name, i), (name, i + 1)) for i in range(length - 1)]
            # A transform keeps the density smooth, which the search for other modes needs.
            if adjacent and {*adjacent} <= {*pairs} and type(transform) in ELEMENTWISE_TRANSFORMS:
                model.rvs_to_transforms[rv] = Chain([transform, ordered]) if transform else ordered
                pairs = [pair for pair in pairs if pair not in adjacent]
        for index, pair in enumerate(pairs):
            first, second = (model[name].ravel()[i] for name, i in pair)
            pm.Potential(f"component_order_{index}", pt.switch(first <= second, 0, -np.inf), model)
        return model

    def _get_shape(self, name: str) -> tuple[int, ...]:
        return self._graph.point.evaluate(self._graph.model[name]).shape


def _find_key_pair(graph: FactorGraph, relabelling: Relabelling) -> tuple[Element, Element]:
    """The first two elements of the key that the relabelling exchanges."""
    key = relabelling.key
    source, apply = relabelling.change[key]
    shape = graph.point.evaluate(key).shape
    indices = np.arange(prod(shape))
    origins = apply(indices.reshape(shape)).ravel()
    index = 0 if source is not key else int(np.flatnonzero(origins != indices)[0])
    return (key.name, index), (source.name, int(origins[index]))
