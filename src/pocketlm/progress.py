"""A progress bar on standard error, or an occasional line where that is not a terminal."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Update = Callable[[float, str], None]

_LINE_SECONDS = 5.0


def _time_left(seconds: float) -> str:
    return f"{int(seconds) // 60}:{int(seconds) % 60:02d} left"


@contextmanager
def progress_bar(label: str, shown: bool, start: float = 0.0) -> Iterator[Update]:
    """Yields a function of the share done and a note."""
    if not shown:
        yield lambda _share, _note: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    console, began = Console(stderr=True), time.monotonic()
    columns = (
        TextColumn(label),
        BarColumn(20),
        TaskProgressColumn(),
        TextColumn("{task.description}", markup=False),
    )
    # No refresh thread: it would take the interpreter from the training step.
    bar = Progress(
        *columns, console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
    )
    task, last = bar.add_task("", total=1), began

    def update(share: float, note: str) -> None:
        nonlocal last
        now, share = time.monotonic(), min(share, 1.0)
        if share <= start or now - last < (0.25 if console.is_terminal else _LINE_SECONDS):
            return
        last, note = now, f"{note}  {_time_left((now - began) * (1 - share) / (share - start))}".strip()
        if console.is_terminal:
            bar.update(task, completed=share, description=note, refresh=True)
        else:
            print(f"{label} {share:4.0%}  {note}", file=sys.stderr, flush=True)

    if console.is_terminal:
        bar.start()
    try:
        yield update
    finally:
        if console.is_terminal:
            bar.stop()
