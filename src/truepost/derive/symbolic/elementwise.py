"""Rewrite rules for elementwise ops. Each raises `UnsupportedExpression` if it does not apply."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from truepost.core.types import Array
from truepost.derive.symbolic import linear_combination as linear
from truepost.derive.symbolic.basis_functions import ONE, BasisTable
from truepost.derive.symbolic.linear_combination import LinearCombination, UnsupportedExpression

type Value = LinearCombination | Array

# A product of two sums with more terms than this stays one opaque basis function.
MAX_EXPANSION_TERMS = 256
# A few ulps, by which the root of an affine function may differ from a bound.
BOUND_TOLERANCE = 1e-15


@dataclass(frozen=True, eq=False)
class Choice(LinearCombination):
    """A combination that equals one of its branches, selected by non-constant indicators."""

    indicators: Sequence[LinearCombination]
    branches: Sequence[Value]


def as_combination(value: Value) -> LinearCombination:
    return value if isinstance(value, LinearCombination) else LinearCombination.from_constant(value)


def is_constant_equal(value: Value, number: float) -> bool:
    return not isinstance(value, LinearCombination) and bool(np.all(value == number))


def simplify_constant(combination: LinearCombination) -> Value:
    """An ndarray if the combination is constant, and otherwise the combination."""
    return combination if combination.is_varying.any() else combination.get_offset()


def build_choice(
    basis: BasisTable, indicators: Sequence[LinearCombination], branches: Sequence[Value]
) -> Value:
    shape = np.broadcast_shapes(*[x.shape for x in (*indicators, *branches)])
    first = branches[0]
    if not any(isinstance(x, LinearCombination) for x in branches) and all(
        np.all(x == first) for x in branches
    ):
        return np.broadcast_to(np.asarray(first), shape)
    options = [as_combination(branch) for branch in branches]
    # An indicator of 0 does not cancel an infinite branch.
    if not all(
        linear.has_property(basis, x, "is_finite").all() and np.isfinite(x.weight).all()
        for x in options
    ):
        raise UnsupportedExpression
    pairs = zip(indicators, options, strict=True)
    total = linear.add(*[linear.multiply(basis, indicator, option) for indicator, option in pairs])
    return Choice(total.shape, *total.arrays, indicators, branches)


def map_branches(basis: BasisTable, function: Callable[[Value], Value], value: Value) -> Value:
    if not isinstance(value, Choice):
        return function(value)
    return build_choice(
        basis, value.indicators, [map_branches(basis, function, x) for x in value.branches]
    )


def rearrange(
    x: LinearCombination, move: Callable[[LinearCombination], LinearCombination]
) -> LinearCombination:
    """Apply `move` to the elements of `x`, and to those of its branches."""
    moved = move(x)
    if not isinstance(x, Choice):
        return moved
    indicators, branches = (
        [rearrange(as_combination(part).broadcast(x.shape), move) for part in parts]
        for parts in (x.indicators, x.branches)
    )
    return Choice(
        moved.shape, *moved.arrays, indicators, [simplify_constant(part) for part in branches]
    )


def add(_: BasisTable, *terms: Value) -> Value:
    return simplify_constant(linear.add(*map(as_combination, terms)))


def negate(_: BasisTable, x: Value) -> Value:
    return x.scale(-1.0) if isinstance(x, LinearCombination) else -x


def subtract(basis: BasisTable, a: Value, b: Value) -> Value:
    if isinstance(b, LinearCombination) and not isinstance(a, LinearCombination):
        return simplify_constant(linear.add(b.scale(-1.0), LinearCombination.from_constant(a)))
    return add(basis, a, negate(basis, b if isinstance(b, LinearCombination) else b.astype(float)))


def multiply(basis: BasisTable, *factors: Value) -> Value:
    def multiply_pair(a: Value, b: Value) -> Value:
        if not isinstance(a, LinearCombination):
            return simplify_constant(b.scale(a)) if isinstance(b, LinearCombination) else a * b
        if not isinstance(b, LinearCombination):
            return simplify_constant(a.scale(b))
        if (
            min(a.term_count, b.term_count) > 1
            and a.term_count * b.term_count > MAX_EXPANSION_TERMS
        ):
            raise UnsupportedExpression
        return simplify_constant(linear.multiply(basis, a, b))

    return reduce(multiply_pair, factors)


def raise_power(basis: BasisTable, x: Value, exponent: Value | float) -> Value:
    if isinstance(exponent, LinearCombination):
        raise UnsupportedExpression
    exponent = np.asarray(exponent, float)
    if not isinstance(x, LinearCombination):
        return x**exponent
    shape = np.broadcast_shapes(x.shape, exponent.shape)
    if isinstance(x, Choice):
        return map_branches(basis, lambda branch: raise_power(basis, branch, exponent), x)
    if np.all(exponent == 1):
        return x.broadcast(shape)
    weight, basis_id = linear.get_single_terms(basis, x)
    if np.any(exponent % 1) and not is_positive_product(basis, weight, basis_id):
        raise UnsupportedExpression
    raised = linear.map_distinct(
        lambda z: basis.add_power(int(z.real), z.imag), basis_id + 1j * exponent
    )
    return simplify_constant(
        LinearCombination.from_arrays(shape, (weight**exponent)[..., None], raised[..., None])
    )


def is_positive_product(basis: BasisTable, weight: Array, basis_id: Array) -> bool:
    return bool(
        np.all(weight >= 0) and linear.map_distinct(basis.has_positive_factors, basis_id).all()
    )


def take_log(basis: BasisTable, x: Value) -> Value:
    """The log of a product of positive basis functions, or of one's distance from a bound."""
    if not isinstance(x, LinearCombination):
        return np.log(x)
    x = linear.fold_squares(basis, x).merge_terms()
    constant = np.where(x.basis_id == ONE, x.weight, 0).sum(-1)
    weight, basis_id = linear.get_single_terms(
        basis,
        LinearCombination.from_arrays(x.shape, np.where(x.is_varying, x.weight, 0), x.basis_id),
    )
    origin = np.where(basis_id == ONE, 0, -constant / weight) + 0.0
    bound = np.where(
        weight > 0, basis.properties["low"][basis_id], basis.properties["high"][basis_id]
    )
    at_bound = np.isclose(origin, bound, rtol=BOUND_TOLERANCE, atol=0)
    if not np.all(at_bound | (basis_id == ONE) | ((origin == 0) & (weight > 0))):
        raise UnsupportedExpression
    keys = basis_id + 1j * np.where(at_bound & (basis_id != ONE), bound, 0)
    distinct, inverse = np.unique(keys, return_inverse=True)
    if len(distinct) > linear.MAX_NEW_PRODUCTS:
        raise UnsupportedExpression
    sums = [_expand_log(basis, int(key.real), key.imag) for key in distinct.tolist()]
    table = np.zeros((len(sums), max(1, *map(len, sums)), 2))
    for row, terms in zip(table, sums, strict=True):
        row[: len(terms)] = np.reshape(terms, (-1, 2))
    log_terms = table[inverse.reshape(keys.shape)]
    offset = np.log(np.where(basis_id == ONE, constant, np.abs(weight)))
    logs = LinearCombination.from_arrays(x.shape, log_terms[..., 1], log_terms[..., 0])
    return add(basis, logs, offset) if offset.any() else logs


def _expand_log(basis: BasisTable, basis_id: int, origin: float) -> list[tuple[int, float]]:
    if origin == 0 and basis.has_positive_factors(basis_id):
        return [(basis.add_log(base), exponent) for base, exponent in basis.get_factors(basis_id)]
    if origin not in (basis.properties["low"][basis_id], basis.properties["high"][basis_id]):
        raise UnsupportedExpression
    return [(basis.add_log(basis_id, origin), 1.0)]


def take_sign(basis: BasisTable, x: Value) -> Value:
    if not isinstance(x, LinearCombination):
        return np.sign(x)
    above, below = compare(basis, np.greater, x, 0.0), compare(basis, np.less, x, 0.0)
    if np.isnan(above + below).any():
        raise UnsupportedExpression
    return above - below


def compare(
    basis: BasisTable, comparison: Callable[[Any, Any], Array], a: Value, b: Value | float
) -> Array:
    """1 or 0 where a comparison has the same result almost everywhere, and nan elsewhere."""
    a = as_combination(a)
    b = as_combination(b if isinstance(b, LinearCombination) else np.asarray(b, float))
    difference = linear.add(a, b.scale(-1.0))
    low, high = linear.compute_bounds(basis, difference)
    # An analytic difference is zero with probability 0.
    is_analytic = linear.has_property(basis, difference, "is_analytic")
    is_nonzero = is_analytic & difference.is_varying.any(-1)
    possible = [low < 0, (low <= 0) & (high >= 0) & ~is_nonzero, high > 0]
    can_hold, can_fail = np.zeros(difference.shape, bool), np.zeros(difference.shape, bool)
    for side, is_possible in zip((-1, 0, 1), possible, strict=True):
        outcome = can_hold if comparison(side, 0) else can_fail
        outcome |= is_possible
    result = np.where(can_hold == can_fail, np.nan, can_hold)
    left, right = a.get_offset(), b.get_offset()
    if (infinite := np.isinf(left) | np.isinf(right)).any():
        finite = is_analytic | linear.has_property(basis, difference, "is_finite")
        result = np.where(infinite, np.where(finite, comparison(left, right), np.nan), result)
    return result


def evaluate_logical(absorbing: int, *inputs: Value) -> Array:
    """AND or OR: `absorbing` where one input has that value, and nan elsewhere."""
    operands = [as_combination(x) for x in inputs]
    is_absorbed = [~x.is_varying.any(-1) & ((x.get_offset() != 0) == absorbing) for x in operands]
    return np.where(reduce(np.logical_or, is_absorbed), absorbing, np.nan)


def select_constant(basis: BasisTable, condition: Array, a: Value, b: Value) -> Value:
    """A switch whose condition is constant."""
    condition = condition != 0
    shape = np.broadcast_shapes(condition.shape, a.shape, b.shape)
    if not isinstance(a, LinearCombination) and not isinstance(b, LinearCombination):
        return np.where(condition, a, b)
    if condition.all() or not condition.any():
        selected = a if condition.all() else b
        return (
            selected.broadcast(shape)
            if isinstance(selected, LinearCombination)
            else np.broadcast_to(selected, shape)
        )
    return add(
        basis,
        as_combination(a).mask_elements(condition),
        as_combination(b).mask_elements(~condition),
    )


def compute_range(basis: BasisTable, name: str, inputs: Sequence[Value]) -> tuple[Any, Any]:
    """Lower and upper bounds on the result of an elementwise op that has no rule."""
    if name == "Abs":
        return 0.0, np.inf
    if name not in ("Maximum", "Minimum", "Clip", "Switch"):
        return ANALYTIC.get(name, (-np.inf, np.inf))
    lows, highs = zip(
        *[linear.compute_bounds(basis, as_combination(x)) for x in inputs], strict=True
    )
    if name in ("Clip", "Switch"):
        return np.minimum(*lows[1:]), np.maximum(*highs[1:])
    extremum = np.maximum if name == "Maximum" else np.minimum
    return reduce(extremum, lows), reduce(extremum, highs)


RULES: dict[str, Callable[..., Value]] = {
    "Add": add,
    "Sub": subtract,
    "Neg": negate,
    "Mul": multiply,
    "Pow": raise_power,
    "Sqrt": lambda basis, x: raise_power(basis, x, 0.5),
    "Reciprocal": lambda basis, x: raise_power(basis, x, -1),
    "Log": take_log,
    "Log1p": lambda basis, x: take_log(basis, add(basis, x, np.ones(()))),
    "Sign": take_sign,
    "Abs": lambda basis, x: multiply(basis, x, take_sign(basis, x)),
}
COMPARISONS = {
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
    "EQ": np.equal,
    "NEQ": np.not_equal,
}
# The analytic functions and their ranges, starting with those that are finite for every argument.
FINITE_ON_REALS = {
    **dict.fromkeys(["Exp", "Softplus", "Sqr"], (0.0, np.inf)),
    "Erfc": (0.0, 2.0),
    **dict.fromkeys(["Sin", "Cos", "Tanh", "Erf"], (-1.0, 1.0)),
    **dict.fromkeys(["Add", "Sub", "Mul", "Expm1"], (-np.inf, np.inf)),
    "Sigmoid": (0.0, 1.0),
}
ANALYTIC = {
    **FINITE_ON_REALS,
    **dict.fromkeys(["Log", "Log1p", "GammaLn", "Pow", "TrueDiv", "Reciprocal"], (-np.inf, np.inf)),
    "Sqrt": (0.0, np.inf),
}
