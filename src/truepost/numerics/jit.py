"""Numba compilation of fixed numerical loops, cached on disk.

Import this module, and the modules that use it, only when a loop is needed: importing Numba takes
over a tenth of a second.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys

# NumPy's error model makes division branch-free. Fused multiply-add is the only relaxation of
# IEEE 754, so nan and inf propagate.
_compile = partial(numba.njit, error_model="numpy", fastmath={"contract"}, nogil=True)
# A helper is inlined, so that a cached loop has no external symbol and can be vectorized.
compile_inline: Callable[[Callable[..., Any]], Callable[..., Any]] = _compile(forceinline=True)


class _LoopCache(FunctionCache):
    """Numba's disk cache, without the half second in which it registers every compiler rule.

    Cached code needs only the runtime. After a miss, the compiler registers the rules itself.
    """

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        rtsys.initialize(target_context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, target_context)


def compile_loop(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, compiled at its first call. It must not call BLAS or a typed container."""
    dispatcher = _compile(function)
    with suppress(RuntimeError):  # No cache directory is writable.
        dispatcher._cache = _LoopCache(function)
    return dispatcher
