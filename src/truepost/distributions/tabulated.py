"""Serialization of a Posterior, in format 1.

A marginal from a SciPy family is stored as its name and parameters. Any other is stored as its
moments and a table of its CDF and density. The joint distribution is stored as draws.
"""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy
from numpy.typing import ArrayLike

from truepost.core.labels import Labels
from truepost.core.types import Array, Values
from truepost.distributions.base import Marginal, MaskedMoments, Standard, map_columns
from truepost.distributions.interpolation import MAX_TABLE_SCORE
from truepost.distributions.posterior import Posterior
from truepost.errors import NoExactPosterior

# The schema of format 1: each stored key, and the attribute that holds its value.
_POSTERIOR_KEYS = {
    "method": "method",
    "log_evidence": "log_evidence",
    "error": "error",
    "explanation": "explanation",
    "joint": "joint",
}
_LABEL_KEYS = {"dims": "dims", "coords": "coords"}
_TABLE_KEYS = {
    "means": "means",
    "sds": "sds",
    "knots": "knots",
    "cdfs": "cdf_values",
    "densities": "densities",
    "discrete": "discrete",
    "effective_size": "effective_size",
    "unknown_moments": "unknown_moments",
}
# Knots and draws per element: the total divided by the element count, within these bounds.
_MAX_KNOTS, _MIN_KNOTS, _TOTAL_KNOTS = 401, 41, 100_000
_MAX_DRAWS, _MIN_DRAWS, _TOTAL_DRAWS = 20_000, 200, 1_000_000
# A discrete table lists every integer in its range, up to this multiple of the knot count.
_MAX_INTEGERS_PER_KNOT = 25
# A floor on the interpolation error, which is measured at a subset of the midpoints only.
_MIN_CDF_ERROR = 1e-4


def serialize_posterior(posterior: Posterior) -> dict[str, Any]:
    """Convert to dicts and arrays, omitting variables whose marginal cannot be computed."""
    available, marginals = {}, {}
    for name in posterior.names:
        with suppress(NoExactPosterior):
            available[name] = posterior.marginals[name]
    element_count = sum(math.prod(marginal.shape) for marginal in available.values())
    count = int(np.clip(_TOTAL_DRAWS // max(element_count, 1), _MIN_DRAWS, _MAX_DRAWS))
    knots = int(np.clip(_TOTAL_KNOTS // max(element_count, 1), _MIN_KNOTS, _MAX_KNOTS))
    for name, marginal in available.items():
        with np.errstate(all="ignore"), suppress(NoExactPosterior):
            marginals[name] = _serialize_marginal(marginal, knots)
    return _get_stored_values(posterior, _POSTERIOR_KEYS) | {
        "effective_size": min(posterior.effective_size, count),
        "labels": _get_stored_values(posterior.labels, _LABEL_KEYS),
        "marginals": marginals,
        "draws": posterior.sample(count, seed=0),
    }


def deserialize_posterior(record: dict[str, Any]) -> Posterior:
    stored_draws = record["draws"]

    def draw(n: int, rng: np.random.Generator) -> Values:
        count = min(map(len, stored_draws.values()), default=n)
        rows = rng.choice(count, n, replace=n > count)
        return {name: values[rows] for name, values in stored_draws.items()}

    return Posterior(
        {name: _deserialize_marginal(stored) for name, stored in record["marginals"].items()},
        draw,
        effective_size=record["effective_size"],
        labels=Labels(**_get_attribute_values(record["labels"], _LABEL_KEYS)),
        **_get_attribute_values(record, _POSTERIOR_KEYS),
    )


def _get_stored_values(instance: Any, keys: dict[str, str]) -> dict[str, Any]:
    return {key: getattr(instance, attribute) for key, attribute in keys.items()}


def _get_attribute_values(record: dict[str, Any], keys: dict[str, str]) -> dict[str, Any]:
    return {attribute: record[key] for key, attribute in keys.items()}


@dataclass
class Tabulated(MaskedMoments):
    """A distribution interpolated between sorted knots. Tables are shaped (element, knot)."""

    means: Array
    sds: Array
    knots: Array
    cdf_values: Array
    densities: Array
    discrete: bool = False
    effective_size: float = np.inf
    unknown_moments: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        self.shape = self.means.shape

    def get_moment(self, name: str) -> np.ma.MaskedArray:
        values = self.means if name == "mean" else self.sds
        return np.ma.array(values, mask=name in self.unknown_moments)

    def cdf(self, x: ArrayLike) -> Array:
        return self._map_elements(self._evaluate_cdf, x)

    def quantile(self, q: ArrayLike) -> Array:
        return self._map_elements(self._evaluate_quantile, q)

    def density(self, x: ArrayLike) -> Array:
        return self._map_elements(self._evaluate_density, x)

    def _map_elements(self, evaluate: Any, points: ArrayLike) -> Array:
        def evaluate_columns(x: Array) -> Array:
            return np.transpose([evaluate(element, column) for element, column in enumerate(x.T)])

        return map_columns(evaluate_columns, points, self.shape)

    def _evaluate_cdf(self, element: int, x: Array) -> Array:
        knots, cdfs = self.knots[element], self.cdf_values[element]
        if self.discrete:
            return np.append(0, cdfs)[np.searchsorted(knots, x, "right")]
        inside = scipy.special.ndtr(_interpolate_pchip(knots, _to_normal_score(cdfs), x))
        return np.select([x >= knots[-1], x < knots[0]], [1, 0], inside)

    def _evaluate_quantile(self, element: int, q: Array) -> Array:
        knots, cdfs = self.knots[element], self.cdf_values[element]
        if self.discrete:
            return knots[np.minimum(np.searchsorted(cdfs, q), len(knots) - 1)]
        return _interpolate_pchip(_to_normal_score(cdfs), knots, _to_normal_score(q))

    def _evaluate_density(self, element: int, x: Array) -> Array:
        knots, densities = self.knots[element], self.densities[element]
        if self.discrete:
            nearest = np.minimum(np.searchsorted(knots, x), len(knots) - 1)
            return np.where(knots[nearest] == x, densities[nearest], 0)
        is_outside = (x < knots[0]) | (x > knots[-1])
        return np.where(is_outside, 0, _interpolate_pchip(knots, densities, x))


def _to_normal_score(probability: Array) -> Array:
    return np.clip(scipy.special.ndtri(probability), -MAX_TABLE_SCORE - 1, MAX_TABLE_SCORE + 1)


def _interpolate_pchip(xs: Array, ys: Array, x: Array) -> Array:
    """Monotone cubic interpolation through (xs, ys), with constant extrapolation."""
    is_valid = np.isfinite(xs) & np.isfinite(ys)
    xs, first = np.unique(xs[is_valid], return_index=True)
    ys = ys[is_valid][first]
    if len(xs) < 2:
        return np.full(x.shape, ys[0] if len(ys) else np.nan)
    return scipy.interpolate.pchip_interpolate(xs, ys, np.clip(x, xs[0], xs[-1]))


def _serialize_marginal(marginal: Marginal, knots: int) -> dict[str, Any]:
    if type(marginal) is Standard and _get_family(marginal.family.name) is marginal.family:
        return {"family": marginal.family.name, "args": marginal.args, "kwargs": marginal.kwargs}
    if not isinstance(marginal, Tabulated):
        marginal = _tabulate_marginal(marginal, knots)
    return _get_stored_values(marginal, _TABLE_KEYS)


def _deserialize_marginal(record: dict[str, Any]) -> Marginal:
    if "family" not in record:
        return Tabulated(**{_TABLE_KEYS[key]: value for key, value in record.items()})
    if (family := _get_family(record["family"])) is None:
        raise ValueError(f"SciPy has no distribution called {record['family']!r}")
    kwargs = {name: np.asarray(value) for name, value in record["kwargs"].items()}
    return Standard(family, *map(np.asarray, record["args"]), **kwargs)


def _get_family(name: str) -> Any:
    family = getattr(scipy.stats, name, None)
    is_valid = isinstance(family, scipy.stats.rv_continuous | scipy.stats.rv_discrete)
    return family if is_valid else None


def _tabulate_marginal(marginal: Marginal, count: int) -> Tabulated:
    shape = tuple(marginal.shape)
    scores = np.linspace(-MAX_TABLE_SCORE, MAX_TABLE_SCORE, count)
    probabilities = scipy.special.ndtr(scores).reshape(-1, *[1] * len(shape))
    quantiles = np.broadcast_to(marginal.quantile(probabilities), (count, *shape)).astype(float)
    # Quantiles skip rare values and the region between two modes, so a uniform grid is added.
    if marginal.discrete and np.all(quantiles % 1 == 0):
        integer_count = np.max(quantiles[-1] - quantiles[0], initial=0) + 1
        steps = int(min(integer_count, _MAX_INTEGERS_PER_KNOT * count))
        grid = np.linspace(quantiles[0], quantiles[-1], steps).round()
    else:
        ends = quantiles[count // 8], quantiles[-1 - count // 8]
        grid = np.linspace(*ends, 0 if marginal.discrete else count - 1)
    knots = np.sort(np.concatenate([quantiles, grid]), axis=0)

    def to_table(values: Array) -> Array:
        return np.broadcast_to(values, knots.shape).reshape(len(knots), math.prod(shape)).T

    moments = {name: np.ma.array(marginal.get_moment(name), float) for name in ("mean", "sd")}
    table = Tabulated(
        moments["mean"].filled(np.nan),
        moments["sd"].filled(np.nan),
        to_table(knots),
        to_table(np.maximum.accumulate(marginal.cdf(knots), axis=0)),
        to_table(marginal.density(knots)),
        bool(marginal.discrete),
        unknown_moments=tuple(name for name in moments if np.ma.is_masked(moments[name])),
    )
    # The interpolation error enters later verdicts as an equivalent effective sample size.
    midpoints = (knots[1::4] + knots[:-1:4]) / 2
    errors = np.abs(table.cdf(midpoints) - marginal.cdf(midpoints))
    error = max(np.max(errors, initial=0, where=np.isfinite(errors)), _MIN_CDF_ERROR)
    table.effective_size = float(min(marginal.effective_size, error**-2))
    return table
