import threading

import numpy as np
import pytest

from truepost.core.parallel import get_thread_count, limit_cores, map_in_threads


def test_results_keep_their_order_and_calls_inherit_the_context():
    with limit_cores(3), np.errstate(divide="raise"):
        results = map_in_threads(lambda x: (x, np.geterr()["divide"], get_thread_count()), range(9))
        with pytest.raises(FloatingPointError):
            map_in_threads(np.log, [np.ones(2), np.zeros(2)])
    assert results == [(x, "raise", 1) for x in range(9)]


def test_one_core_starts_no_thread():
    with limit_cores(1):
        identifiers = map_in_threads(lambda _: threading.get_ident(), range(4))
    assert set(identifiers) == {threading.get_ident()}
