"""Test the correlations in the draws against those in the reference's own draws.

Each element becomes a bounded normal score, so that no moment is needed. In small groups the
squared scores are tested too, to detect a scale that depends on another element, as in a funnel.
"""

from dataclasses import dataclass
from itertools import batched

import numpy as np
import scipy

from truepost.core.parallel import map_in_threads
from truepost.core.types import Array
from truepost.distributions.posterior import Posterior
from truepost.verdict.compared_variable import ComparedVariable
from truepost.verdict.diagnostics import BLOCK_SIZE
from truepost.verdict.draw_test import DrawTestResult, Effect, Effects, Hypotheses, Run
from truepost.verdict.findings import CORRELATION_DISTANCE, DrawFinding, FindingKind, Priority
from truepost.verdict.mean_test import Estimate, compute_batch_edges, estimate_means
from truepost.verdict.variable_summary import create_generator

ALPHA_WEIGHT = 0.15
# The cost is quadratic in the size of a block, so a larger group is split.
MAX_BLOCK_SIZE, MAX_BLOCK_SIZE_WITH_SQUARES = 1000, 100
# Every pair is screened, and the most discrepant are tested, at a level that counts them all.
TESTED_PAIR_COUNT = 48
# The reference is drawn twice as often as the chains, within this range and this memory limit.
REFERENCE_DRAW_RANGE, MAX_REFERENCE_VALUES, MIN_REFERENCE_DRAWS = (4000, 40_000), 10_000_000, 1000
# Correlations this close count as equal, since rounding alone can separate those near 1.
CORRELATION_TOLERANCE = 1e-4
# The normal scores at which the map from values to scores is fitted. It is constant beyond them.
KNOTS = np.linspace(-2.6, 2.6, 41)

WRONG_CORRELATION = FindingKind(
    "The dependence between {terms:names} {direction}: their rank correlation is "
    "{actual:z.{digits}f} in the draws, against {expected:z.{digits}f} in the reference",
    Priority.DEPENDENCE,
    distance_per_effect=CORRELATION_DISTANCE,
)
NO_DEPENDENCE = FindingKind(
    "Dependence was not tested: the reference states none between these quantities"
)
SPLIT_GROUP = FindingKind(f"Dependence was tested within blocks of {MAX_BLOCK_SIZE:,} elements")

type Element = tuple[ComparedVariable, int]


@dataclass(frozen=True)
class Pair:
    """A tested correlation. Each term is an element's name, and whether its score is squared."""

    terms: tuple[tuple[str, bool], ...]
    indices: tuple[int, ...]
    actual: float
    expected: float
    p_value: float
    standard_error: float

    def explain(self, side: int) -> list[DrawFinding]:
        """The finding on the element `terms[side]`."""
        actual, expected = self.actual, self.expected
        direction = "is too weak" if abs(actual) < abs(expected) else "is too strong"
        if actual * expected < 0 and min(abs(actual), abs(expected)) > 0.1:
            direction = "has the wrong sign"
        finding = WRONG_CORRELATION.create_finding(
            self.terms[side][0],
            self.indices[side],
            direction,
            abs(actual - expected),
            partner=self.terms[1 - side][0],
            terms=[f"the spread of {name}" if squared else name for name, squared in self.terms],
            actual=actual,
            expected=expected,
            digits=2 if abs(actual - expected) > 0.03 else 4,
        )
        return [finding]


def get_alpha_weight(run: Run) -> float:
    return ALPHA_WEIGHT if _find_groups(run) else 0


def list_untested_notes(run: Run) -> list[DrawFinding]:
    """A note if the reference has several varying elements, but states no dependence."""
    count = sum(len(_list_varying_elements(variable)) for variable in run.compared_variables)
    return [NO_DEPENDENCE.create_finding()] if count > 1 and not _find_groups(run) else []


def run_test(run: Run, alpha: float, retested: Effects) -> DrawTestResult:
    """Test the most discrepant pairs within each group, and the pairs in `retested`."""
    groups, reference = _find_groups(run), run.reference
    assert reference is not None
    requested = np.clip(2 * run.variables[0].draw_count, *REFERENCE_DRAW_RANGE)
    count = limit_reference_draws(reference, min(requested, 4 * reference.effective_size))
    rng = create_generator([group[0][0] for group in groups]).spawn(1)[0]
    exact = {name: np.reshape(x, (count, -1)) for name, x in reference.draw(count, rng).items()}
    reference_variance = 1 / count + max(1 / reference.effective_size, reference.error**2)

    blocks = [list(x) for group in groups for x in batched(group, MAX_BLOCK_SIZE, strict=False)]
    pair_count = sum(
        size * (size - 1) // 2 * (4 if size <= MAX_BLOCK_SIZE_WITH_SQUARES else 1)
        for size in map(len, blocks)
    )
    result, pairs = DrawTestResult(), []
    for block in blocks:
        block_pairs, errors = _test_block(block, exact, reference_variance, run, retested)
        pairs += block_pairs
        detectable = errors.compute_detectable_value(alpha / pair_count).max(initial=0)
        result.detectable_correlation = max(result.detectable_correlation, detectable)
    # A plain correlation is easier to read than one of squares, so it explains a rejection first.
    pairs.sort(key=lambda pair: (any(squared for _, squared in pair.terms), pair.p_value))
    indices = np.array([pair.indices for pair in pairs], dtype=int).reshape(-1, 2)
    p_values = np.repeat([pair.p_value * pair_count for pair in pairs], 2)
    result.hypotheses = [
        Hypotheses(
            indices.ravel(),
            p_values,
            lambda row: pairs[row // 2].explain(row % 2),
            partners=indices[:, ::-1].ravel(),
        )
    ]
    for pair in pairs:
        label = f"the dependence between {pair.terms[0][0]} and {pair.terms[1][0]}"
        error, is_rejected = pair.actual - pair.expected, pair.p_value * pair_count < alpha
        result.effects[pair.terms] = Effect(label, None, error, pair.standard_error, is_rejected)
    if len(blocks) > len(groups):
        result.notes.append(SPLIT_GROUP.create_finding())
    return result


def limit_reference_draws(reference: Posterior, requested: float) -> int:
    """The number of joint draws to take from a reference: fewer than `requested` if it is wide."""
    width = sum(int(np.prod(marginal.shape)) for marginal in reference.marginals.values())
    return int(max(min(requested, MAX_REFERENCE_VALUES / width), MIN_REFERENCE_DRAWS))


def _find_groups(run: Run) -> list[list[Element]]:
    """The sets of two or more varying elements whose dependence the reference states."""
    if run.reference is None:
        return []
    elements = {x.name: _list_varying_elements(x) for x in run.compared_variables}
    joint = [list(elements)] if run.reference.joint is None else run.reference.joint
    groups = [[element for name in names for element in elements.get(name, [])] for names in joint]
    return [group for group in groups if len(group) > 1]


def _list_varying_elements(variable: ComparedVariable) -> list[Element]:
    is_varying = ~variable.is_constant & (variable.summary["sd"] > 0) & (not variable.is_duplicated)
    return [(variable, index) for index in np.flatnonzero(is_varying).tolist()]


def _test_block(
    block: list[Element],
    exact: dict[str, Array],
    reference_variance: float,
    run: Run,
    retested: Effects,
) -> tuple[list[Pair], Estimate]:
    """The pairs with unadjusted p-values, and the errors of the plain correlations among them."""
    sample, reference = _compute_normal_scores(block, exact)
    element = np.arange(len(block))  # of each row of scores
    if len(block) <= MAX_BLOCK_SIZE_WITH_SQUARES:
        sample, reference = (np.concatenate([x, x**2]) for x in (sample, reference))
        element = np.tile(element, 2)
    is_varying = _standardize_rows(sample) & _standardize_rows(reference)
    names = [variable.elements[index] for variable, index in block]
    terms = [(names[index], row >= len(block)) for row, index in enumerate(element)]
    rows = {terms[row]: row for row in np.flatnonzero(is_varying).tolist()}
    selected = _screen_pairs(sample, reference, element, is_varying).tolist()
    selected += [[rows[term] for term in key] for key in retested if rows.keys() >= set(key)]
    first, second = np.array([*dict.fromkeys(map(tuple, selected))], dtype=int).reshape(-1, 2).T

    actual, series = _correlate_rows(sample[first], sample[second])
    expected, reference_series = _correlate_rows(reference[first], reference[second])
    count, variance = sample.shape[1], reference_series.var(axis=1)
    ess, freedom, rounding = np.array([_get_precision(*x) for x in block])[element].T
    freedom = np.minimum(np.minimum(freedom[first], freedom[second]), run.max_degrees_of_freedom)
    sums = np.add.reduceat(series, compute_batch_edges(count)[:-1], axis=1)
    floor = variance / np.minimum(ess[first], ess[second])
    noise = estimate_means(sums, count, floor, freedom.astype(int))
    # The reference's draws may hold too few of a rare event to show how much variance it adds.
    added = np.maximum(variance, series.var(axis=1)) * reference_variance
    excess = np.abs(actual - expected) - CORRELATION_TOLERANCE - rounding[first] - rounding[second]
    errors = Estimate(
        np.maximum(excess, 0),
        np.sqrt(noise.standard_error**2 + added + 1e-30),
        noise.degrees_of_freedom,
    )

    indices = np.array([variable.offset + index for variable, index in block])[element].tolist()
    columns = first, second, actual, expected, errors.compute_p_value(), errors.standard_error
    pairs = [
        Pair((terms[i], terms[j]), (indices[i], indices[j]), *numbers)
        for i, j, *numbers in zip(*(column.tolist() for column in columns), strict=True)
    ]
    is_plain = second < len(block)
    return pairs, Estimate(
        errors.value[is_plain], errors.standard_error[is_plain], errors.degrees_of_freedom[is_plain]
    )


def _get_precision(variable: ComparedVariable, index: int) -> tuple[float, float, float]:
    """The ESS, the degrees of freedom, and a bound on how far rounding moves a correlation."""
    summary = variable.summary
    ess = min(summary["ess_bulk"][index], summary["ess_folded"][index], variable.draw_count)
    rounding = (variable.resolution.step[index] / summary["sd"][index]) ** 2 / 2
    return ess, variable.degrees_of_freedom[index], rounding


def _compute_normal_scores(block: list[Element], exact: dict[str, Array]) -> tuple[Array, Array]:
    """The chains and the `exact` draws, shaped (element, draw), under a map fitted to `exact`."""
    count = len(exact[block[0][0].name])
    sample = np.empty((len(block), block[0][0].draw_count), dtype=np.float32)
    reference = np.empty((len(block), count), dtype=np.float32)
    ranks = (scipy.special.ndtr(KNOTS) * count).astype(int)

    def fill_row(row: int) -> None:
        variable, index = block[row]
        values = exact[variable.name][:, index].astype(float)
        order = np.argsort(values)
        ordered = values[order]
        knots, ties = np.unique(ordered[ranks], return_inverse=True)
        scores = np.bincount(ties, KNOTS) / np.bincount(ties)
        reference[row, order] = np.interp(ordered, knots, scores)
        sample[row] = np.interp(variable.draws[..., index].ravel(), knots, scores)

    map_in_threads(
        lambda rows: list(map(fill_row, rows)),
        batched(range(len(block)), max(1, BLOCK_SIZE // count), strict=False),
    )
    return sample, reference


def _standardize_rows(rows: Array) -> Array:
    """Give each row mean 0 and sd 1 in place, and return which rows vary enough for that."""
    rows -= rows.mean(axis=1, keepdims=True)
    sd = rows.std(axis=1)
    is_varying = sd > 1e-3
    rows /= np.where(is_varying, sd, 1)[:, None]
    return is_varying


def _screen_pairs(sample: Array, reference: Array, element: Array, is_varying: Array) -> Array:
    """The pairs of rows whose correlations differ most on Fisher's z scale, shaped (pair, 2)."""
    first, second = pairs = np.array(np.triu_indices(len(sample), 1))
    pairs = pairs[:, (element[first] != element[second]) & is_varying[first] & is_varying[second]]
    if pairs.shape[1] <= TESTED_PAIR_COUNT:
        return pairs.T
    actual, expected = (
        np.arctanh((x @ x.T)[*pairs] * (0.999 / x.shape[1])) for x in (sample, reference)
    )
    order = np.argpartition(-np.abs(actual - expected), TESTED_PAIR_COUNT)
    return pairs.T[order[:TESTED_PAIR_COUNT]]


def _correlate_rows(first: Array, second: Array) -> tuple[Array, Array]:
    """The correlation of standardized rows, and its influence function at each draw."""
    product = first * second
    correlation = product.mean(axis=1)
    return correlation, product - correlation[:, None] / 2 * (first**2 + second**2)
