"""The entry point, which maps each exception to an exit status."""

import gc
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from typing import TextIO

from truepost.cli.arguments import parse_arguments
from truepost.cli.output import ExitStatus, Output, report_user_error
from truepost.cli.script_loader import ScriptLoader

# Importing PyMC allocates a million objects that live until exit. At the default threshold,
# garbage collection of them would take longer than a small check.
_GC_THRESHOLD = 500_000


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status. `argv` defaults to `sys.argv[1:]`."""
    if argv is not None:
        return _run_command(list(argv), lambda: sys.stdout)
    gc.set_threshold(_GC_THRESHOLD)
    # A script's plt.show() must not wait for a window to be closed.
    os.environ.setdefault("MPLBACKEND", "agg")
    try:
        return _run_command(sys.argv[1:], _duplicate_stdout)
    finally:
        gc.freeze()


def _duplicate_stdout() -> TextIO:
    """Duplicate standard output, and redirect child processes and C code to standard error."""
    descriptor = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    encoding = sys.stdout.encoding
    return open(descriptor, "w", encoding=encoding, errors="backslashreplace", closefd=False)


def _run_command(arguments: list[str], open_stdout: Callable[[], TextIO]) -> int:
    loader = ScriptLoader()
    try:
        options = parse_arguments(arguments)
        # Imported after parsing, so that --help does not wait for NumPy.
        from truepost.cli.commands import COMMANDS

        output = Output(open_stdout(), getattr(options, "json", False))
        # Output from a script or a library must not mix with the results.
        with redirect_stdout(sys.stderr):
            return int(COMMANDS[options.command](options, loader, output))
    except KeyboardInterrupt:
        print("\ntruepost: interrupted.", file=sys.stderr)
        return ExitStatus.INTERRUPTED
    except BrokenPipeError:
        # The reader closed the pipe, as `head` does. The flush at exit would raise again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), output.stream.fileno())
        return ExitStatus.PIPE_CLOSED
    except (Exception, SystemExit) as error:
        if report_user_error(error, loader):
            return ExitStatus.BAD_INPUT
        if isinstance(error, SystemExit):
            return int(error.code or 0)
        # Python's default status for an uncaught exception is 1, which is `ExitStatus.FAIL`.
        traceback.print_exc()
        return ExitStatus.CRASH
