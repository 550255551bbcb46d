"""Limit BLAS to one thread.

Its threads slow down small matrices, compete with the chains for cores, and make sums depend on
the core count. Its threaded solver also overflows the small stack of a nutpie thread, which
crashes the process.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import scipy.linalg  # noqa: F401  # SciPy has a separate BLAS, which is detected only once loaded.
from threadpoolctl import ThreadpoolController

_get_controller = cache(ThreadpoolController)
_lock, _active_limit, _reference_count = threading.Lock(), ExitStack(), 0


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """The limit is process-wide, so it is removed only when the last context exits."""
    global _reference_count
    with _lock:
        if not _reference_count:
            _active_limit.enter_context(_get_controller().limit(limits=1))
        _reference_count += 1
    try:
        yield
    finally:
        with _lock:
            _reference_count -= 1
            if not _reference_count:
                _active_limit.close()
