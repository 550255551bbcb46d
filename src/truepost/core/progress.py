"""Progress on standard error: a bar, or the elapsed time of a phase of unknown length."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# A line that wraps cannot be redrawn, and frequent redraws flood a notebook.
_MAX_WIDTH, _REDRAW_SECONDS = 80, 0.2
# A shorter phase needs no sign of progress.
_ACTIVITY_DELAY_SECONDS = 1.0


def is_interactive() -> bool:
    """Whether the process runs in a terminal or a notebook."""
    return sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel")


@contextmanager
def show_progress(
    description: str, total: int, enabled: bool | None, completed: int = 0
) -> Iterator[Callable[[int], None]]:
    """Yield a thread-safe function that sets the number of completed steps out of `total`.

    `enabled=None` means `is_interactive()`. rich is imported only if the bar is enabled.
    """
    if not (is_interactive() if enabled is None else enabled):
        yield lambda count: None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    # rich only renders the line. Its live display would drive a notebook widget from a background
    # thread, whereas terminals and notebooks both redraw a line after a carriage return.
    console = Console(stderr=True, force_jupyter=False)
    console.width = min(console.width, _MAX_WIDTH) - 1
    bar = Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console)
    task, next_redraw = bar.add_task(description, total=total, completed=completed), 0.0

    def redraw_line() -> None:
        with console.capture() as capture:
            console.print(bar.get_renderable())
        print("\r" + capture.get().rstrip("\n"), end="", file=sys.stderr, flush=True)

    def set_completed(count: int) -> None:
        nonlocal next_redraw
        bar.update(task, completed=count)
        if time.monotonic() >= next_redraw:
            next_redraw = time.monotonic() + _REDRAW_SECONDS
            redraw_line()

    set_completed(completed)
    try:
        yield set_completed
    finally:
        redraw_line()
        _end_line(console.width)


@contextmanager
def show_activity(description: str, enabled: bool | None) -> Iterator[None]:
    """Show `description` and the elapsed seconds, once the context has lasted over a second."""
    if not (is_interactive() if enabled is None else enabled):
        yield
        return
    start, is_finished, lines = time.monotonic(), threading.Event(), []

    def redraw_line() -> None:
        while not is_finished.wait(_ACTIVITY_DELAY_SECONDS):
            lines.append(f"{description}: {time.monotonic() - start:.0f} s")
            print("\r" + lines[-1], end="", file=sys.stderr, flush=True)

    thread = threading.Thread(target=redraw_line, daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_finished.set()
        thread.join()
        if lines:
            _end_line(len(lines[-1]))


def _end_line(width: int) -> None:
    """Erase the line from a terminal or a notebook, and keep it in a log."""
    print(end=f"\r{' ' * width}\r" if is_interactive() else "\n", file=sys.stderr, flush=True)
