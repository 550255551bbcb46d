"""Timing, peak memory, diagnostics and Markdown tables for the benchmarks.

This module imports only the standard library, so it adds nothing to a measured peak memory.
"""

import math
import os
import resource
import subprocess
import sys
import tempfile
import threading
import time
from typing import NamedTuple

# ru_maxrss is in bytes on macOS and in kibibytes on Linux.
BYTES_PER_RSS_UNIT = 1 if sys.platform == "darwin" else 1024


class ProcessResult(NamedTuple):
    seconds: float
    peak_megabytes: float
    stdout: str


def time_call(function, *args, **kwargs):
    """Return the wall-clock seconds and the result of one call."""
    start = time.perf_counter()
    result = function(*args, **kwargs)
    return time.perf_counter() - start, result


def get_peak_megabytes(usage=None):
    """Return the peak resident memory in `usage`, by default that of this process."""
    usage = usage or resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_maxrss * BYTES_PER_RSS_UNIT / 1e6


def redirect_caches(directory):
    """Return this process's environment, with every compilation cache under `directory`."""
    return os.environ | {
        "TRUEPOST_CACHE": f"{directory}/truepost",
        "NUMBA_CACHE_DIR": f"{directory}/numba",
        "PYTENSOR_FLAGS": f"base_compiledir={directory}/pytensor",
    }


def run_python(*arguments, exit_codes=(0,), timeout=None, **popen_options):
    """Run Python in a new process. Raise RuntimeError unless its status is in `exit_codes`.

    The process is killed after `timeout` seconds.
    """
    command = [sys.executable, *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=stdout, stderr=stderr, **popen_options)
        timer = threading.Timer(timeout, process.kill)
        timer.daemon = True
        timer.start()
        # Unlike Popen.wait, wait4 returns the resource usage of this child alone.
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        timer.cancel()
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode not in exit_codes:
            stderr.seek(0)
            raise RuntimeError(f"{command} exited with {process.returncode}:\n{stderr.read()}")
        stdout.seek(0)
        return ProcessResult(seconds, get_peak_megabytes(usage), stdout.read())


def get_min_ess(quantities):
    """Return the minimum bulk ESS, ignoring the NaN of a constant quantity."""
    return min((row.ess_bulk for row in quantities if not math.isnan(row.ess_bulk)), default=0.0)


def get_max_r_hat(quantities):
    """Return the maximum R-hat, ignoring the NaN of a constant quantity."""
    return max((row.r_hat for row in quantities if not math.isnan(row.r_hat)), default=math.inf)


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*columns):
    print_row(*columns)
    print("|---" * len(columns) + "|", flush=True)
