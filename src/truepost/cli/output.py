"""The output streams and the exit statuses."""

import json
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, TextIO

from truepost.cli.script_loader import ScriptLoader
from truepost.core.text import escape_controls
from truepost.errors import InputError, SamplingError


class ExitStatus(IntEnum):
    PASS = 0
    FAIL = 1
    BAD_INPUT = 2
    INCONCLUSIVE = 3
    CRASH = 70
    INTERRUPTED = 130
    PIPE_CLOSED = 141


def combine_statuses(statuses: Iterable[ExitStatus]) -> ExitStatus:
    order = [ExitStatus.PASS, ExitStatus.INCONCLUSIVE, ExitStatus.FAIL, ExitStatus.BAD_INPUT]
    return max(statuses, key=order.index)


@dataclass(frozen=True)
class Output:
    """Standard output, which holds the results and nothing else."""

    stream: TextIO
    as_json: bool

    def write_text(self, text: str) -> None:
        print(text, file=self.stream, flush=True)

    def write_record(self, record: dict[str, Any]) -> None:
        from truepost.core.serialization import convert_to_json  # --help must not import NumPy.

        self.write_text(json.dumps(convert_to_json(record)))


def print_message(message: str) -> None:
    """Print to standard error, with control characters escaped."""
    print(*map(escape_controls, message.split("\n")), sep="\n", file=sys.stderr, flush=True)


def report_user_error(error: BaseException, loader: ScriptLoader, prefix: str = "") -> bool:
    """Print a message if the user's input caused `error`, and return whether it did."""
    message = loader.format_script_error(error)
    if message is None and isinstance(error, InputError | SamplingError):
        message = str(error)
    elif message is None and isinstance(error, MemoryError):
        message = "Out of memory: the input is too large."
    if message is not None:
        print_message(f"truepost: {prefix}{message}")
    return message is not None
