"""Run independent pieces of array work on several cores."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context

from truepost.core.threads import limit_blas_threads

# Array work holds the GIL between its calls, so more threads than this gain little.
MAX_THREAD_COUNT = 8

_core_limit: ContextVar[int | None] = ContextVar("core_limit", default=None)


@contextmanager
def limit_cores(core_count: int | None) -> Iterator[None]:
    """Within this context, use at most `core_count` threads. None allows all cores."""
    with _core_limit.set(core_count):
        yield


def get_thread_count() -> int:
    return min(_core_limit.get() or os.process_cpu_count() or 1, MAX_THREAD_COUNT)


def map_in_threads[T, R](function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """`function` of each item, in order. Calls inherit the context, and nest serially."""
    items = list(items)
    with limit_blas_threads():
        if (thread_count := min(len(items), get_thread_count())) < 2:
            return list(map(function, items))
        with limit_cores(1):
            contexts = [copy_context() for _ in items]
        with ThreadPoolExecutor(thread_count) as pool:
            return list(pool.map(lambda context, x: context.run(function, x), contexts, items))
