"""Time quadrature by group on the applied models, at their usual size and at ten times that.

Usage: python -m benchmarks.groups [NAME[:SCALE] ...]
"""

import sys
import time
import tracemalloc

import truepost as tp

from .applied import MODELS

DEFAULT_CASES = (
    *("surgical", "seeds", "bambi_logistic_glmm", "lsat"),
    *("logistic_glmm", "logistic_glmm:10"),
)
DRAW_COUNT = 4000


def measure_case(name: str, scale: int) -> str:
    """A table row: CPU seconds of the reference and of all CDFs at its draws, and peak memory."""
    model = MODELS[name](scale=scale)
    tracemalloc.start()
    tp.find_reference(model, seed=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    start = time.process_time()
    posterior = tp.find_reference(model, seed=1)
    reference_seconds = time.process_time() - start
    draws, start = posterior.sample(DRAW_COUNT, seed=2), time.process_time()
    for variable, values in draws.items():
        posterior.cdf(variable, values)
    return (
        f"| `{name}` | {scale} | {posterior.method} | {posterior.error:.1g} | "
        f"{reference_seconds:.1f} | {time.process_time() - start:.1f} | {peak / 2**20:.0f} |"
    )


if __name__ == "__main__":
    print("| Model | Scale | Method | Error (sd) | Reference (s) | CDFs (s) | Peak (MB) |")
    for case in sys.argv[1:] or DEFAULT_CASES:
        name, _, scale = case.partition(":")
        print(measure_case(name, int(scale or 1)), flush=True)
