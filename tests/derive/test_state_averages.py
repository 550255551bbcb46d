"""The number of draws over which conditional probabilities are averaged."""

from types import SimpleNamespace

import numpy as np
import pytest

from truepost.derive.solvers import state_averages


@pytest.mark.parametrize(
    ("concentration", "has_target_error", "count_range"),
    [
        (200, True, (4000, 4000)),
        (9, True, (7000, 9000)),
        (0.01, True, (40_000, 40_000)),
        (200, False, (40_000, 40_000)),
    ],
)
def test_draw_count_follows_the_variance(monkeypatch, concentration, has_target_error, count_range):
    """A beta probability has 1 / (concentration + 1) of the variance of its indicator."""
    counts = []

    def draw_points(count, rng):
        counts.append(count)
        return rng.beta(0.3 * concentration, 0.7 * concentration, (count, 1))

    monkeypatch.setattr(
        state_averages, "compute_probabilities", lambda _, x, columns: np.stack([1 - x, x], -1)
    )
    solver = SimpleNamespace(part=SimpleNamespace(work=1))
    averages = state_averages.StateAverages(solver, draw_points, has_target_error)
    actual = averages._average_probabilities(SimpleNamespace(size=100), np.arange(1))
    assert count_range[0] <= sum(counts) <= count_range[1]
    np.testing.assert_allclose(actual, [[0.7, 0.3]], atol=4 * np.sqrt(0.21 / 40_000))
