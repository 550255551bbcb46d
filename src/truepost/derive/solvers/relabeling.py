"""Find the modes that differ by a permutation of discrete labels, as in a mixture or an HMM.

A search along the axes misses some of them, since a permutation moves many coordinates at once.
So labels are drawn at a known mode and permuted, and the continuous elements are fitted to them.
"""

from collections.abc import Callable, Iterator
from itertools import permutations

import numpy as np

from truepost.core.types import Array
from truepost.derive.solvers.base import Solver
from truepost.errors import NoExactPosterior, UnresolvedMass
from truepost.numerics.optimize.mode_search import find_modes
from truepost.numerics.optimize.newton import LocalMaxima
from truepost.numerics.target import MAX_EVALUATIONS, Target, replace_nan_with_neg_inf

# Up to the first count of labels, every permutation is tried. Up to the second, adjacent labels
# are swapped to detect the symmetry. An element with more states is not a label.
MAX_PERMUTED_LABELS, MAX_LABELS = 4, 32
# Up to this many variables with one label count are also permuted one at a time.
MAX_SEPARATE_VARIABLES = 3
# A mode whose log mass is this far below the largest is negligible.
MAX_LOG_MASS_DEFICIT = 16
# A draw that is this much higher than every known mode belongs to another.
MAX_LOG_DENSITY_EXCESS = 0.1
# The default start is often a saddle point between the modes, so random ones are added.
RANDOM_START_COUNT = 2
# The values that the conditionals may hold for one batch of points: 32 MB.
MAX_BATCH_VALUES = 2**22


class RelabeledModeFinder:
    """The search for one solver. It applies if the integrated elements are all continuous.

    Args:
        compute_log_target, constrain: The solver's functions of coordinates shaped (n, d).
    """

    def __init__(
        self,
        solver: Solver,
        compute_log_target: Callable[[Array], Array],
        constrain: Callable[[Array], Array],
    ) -> None:
        self._solver, self._compute_log_target = solver, compute_log_target
        self._constrain, self._rng = constrain, np.random.default_rng(0)
        is_continuous = solver.algebra.basis.properties["is_analytic"][solver.integrated].all()
        self._conditionals = [
            x
            for x in solver.conditionals
            if is_continuous
            and len(x.elements) > 1
            and solver.algebra.count_states(x.elements).max() <= MAX_LABELS
        ]
        self._max_log_density = np.inf
        self._target = self._build_target(lambda x, _: compute_log_target(x))

    @np.errstate(all="ignore")
    def extend_starts(self, starts: Array) -> Array:
        """`starts` (m, d), with the modes appended if a permutation leads from one to another.

        Raises:
            NoExactPosterior: There are too many permutations to cover.
        """
        if not self._conditionals:
            return starts
        noise = self._rng.standard_normal((RANDOM_START_COUNT, starts.shape[1]))
        mode = self._find_modes(np.vstack([starts, starts[0] + noise]))[:1]
        relabeled, is_exhaustive = self._relabel_mode(mode.points[0])
        self._max_log_density = relabeled.log_densities.max()
        if len(relabeled) < 2:
            return starts
        if not is_exhaustive:
            raise self._build_error(f"with over {MAX_PERMUTED_LABELS} labels")
        return np.vstack([starts, relabeled.points])

    @np.errstate(all="ignore")
    def require_covered(self, draws: Array) -> None:
        """Raise if `draws` (n, d) reach a higher mode, whose permutations were not starts."""
        if self._conditionals:
            log_densities = replace_nan_with_neg_inf(self._compute_log_target(draws))
            is_higher = log_densities.max() > self._max_log_density + MAX_LOG_DENSITY_EXCESS
            if is_higher and len(self._relabel_mode(draws[log_densities.argmax()])[0]) > 1:
                raise self._build_error("together with the local modes")

    def _build_error(self, condition: str) -> NoExactPosterior:
        names = self._solver.messages.format_names(self._conditionals[0].elements)
        return UnresolvedMass(
            f"Permuting the labels of {names} gives further modes, which are too many to cover "
            f"{condition}. An ordered transform on one of their parameters removes them."
        )

    def _relabel_mode(self, mode: Array) -> tuple[LocalMaxima, bool]:
        """The non-negligible modes among the permutations of `mode`, and whether all were tried."""
        algebra, point = self._solver.algebra, self._constrain(mode[None])
        elements = np.concatenate([x.elements for x in self._conditionals])
        drawn = np.hstack([x.draw(point, 1, self._rng, 1.0) for x in self._conditionals])[0]
        low, counts = algebra.basis.properties["low"][elements], algebra.count_states(elements)
        variables = np.array([algebra.elements[algebra.variable_of[x]].flat[0] for x in elements])
        labels = low + np.array(list(_permute_labels((drawn - low).astype(int), counts, variables)))
        ends = np.cumsum([len(x.elements) for x in self._conditionals])[:-1]

        def compute_log_joint(coordinates: Array, problem_index: Array) -> Array:
            points, columns = self._constrain(coordinates), np.split(labels[problem_index], ends, 1)
            return self._compute_log_target(coordinates) + sum(
                conditional.compute_log_density(points, x)
                for conditional, x in zip(self._conditionals, columns, strict=True)
            )

        problems = np.arange(len(labels))
        starts = np.tile(mode, (len(labels), 1))
        fitted = find_modes(self._build_target(compute_log_joint), starts, problems, False)[0]
        modes = self._find_modes(np.vstack([mode, fitted.points]))
        is_significant = modes.log_masses > modes.log_masses[0] - MAX_LOG_MASS_DEFICIT
        return modes[is_significant], counts.max() <= MAX_PERMUTED_LABELS

    def _find_modes(self, starts: Array) -> LocalMaxima:
        return find_modes(self._target, starts, np.zeros(len(starts), int), search=False)[0]

    def _build_target(self, log_density: Callable[[Array, Array], Array]) -> Target:
        label = self._solver.messages.format_names(self._solver.integrated)
        batch_size = 1 + MAX_BATCH_VALUES // self._solver.part.size
        return Target(log_density, MAX_EVALUATIONS, batch_size, label)


def _permute_labels(labels: Array, counts: Array, variables: Array) -> Iterator[Array]:
    """`labels`, then copies in which the elements with one state count are permuted together."""
    yield labels
    for count in np.unique(counts).astype(int):
        if count <= MAX_PERMUTED_LABELS:
            orders = [np.array(order) for order in permutations(range(count))][1:]
        else:
            orders = [np.r_[:i, i + 1, i, i + 2 : count] for i in range(count - 1)]
        masks, members = [counts == count], np.unique(variables[counts == count])
        if 1 < len(members) <= MAX_SEPARATE_VARIABLES:
            masks += [masks[0] & (variables == member) for member in members]
        for mask in masks:
            for order in orders:
                yield np.where(mask, order[labels * mask], labels)
