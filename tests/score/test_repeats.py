"""Which recurring draws are copies from resampling, and which are not."""

import numpy as np
import pytest

from truepost.core.draws import Chains
from truepost.score.repeats import group_repeated_draws

rng = np.random.default_rng(0)
NORMAL = rng.normal([30, -2], [0.7, 5], (3, 1000, 2))


@pytest.mark.parametrize(
    "draws",
    [
        pytest.param(NORMAL[..., 0].round(4), id="rounded"),
        pytest.param(NORMAL.round(1), id="rounded vector"),
        pytest.param(rng.poisson(3, (3, 1000, 2)), id="discrete"),
        pytest.param(np.repeat(NORMAL, 3, axis=1), id="rejected proposals"),
        pytest.param(NORMAL[[0, 1, 0]], id="duplicated chain"),
    ],
)
def test_other_repeats_keep_their_order(draws):
    chains = Chains({"x": draws})
    assert group_repeated_draws(chains, ["x"]) is chains


def test_copies_become_adjacent_with_their_statistics():
    rows = np.random.default_rng(1).integers(1000, size=(2, 1500))
    grouped = group_repeated_draws(Chains({"x": NORMAL[0].round(4)[rows]}, {"row": rows}), ["x"])
    new_rows = grouped.stats["row"]
    assert np.array_equal(grouped.values["x"], NORMAL[0].round(4)[new_rows])
    assert np.array_equal(np.sort(new_rows, None), np.sort(rows, None))
    assert np.count_nonzero(np.diff(new_rows.ravel())) + 1 == len(np.unique(rows))
