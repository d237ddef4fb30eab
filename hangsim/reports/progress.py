"""Signs of life on standard error, if that is a terminal."""

import contextlib
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from rich.text import Text

from .terminal import printable

_A_MOMENT_S = 0.5


@contextlib.contextmanager
def waiting(text: str) -> Iterator[None]:
    """A spinner."""
    console = Console(stderr=True)
    with console.status(Text(printable(text))) if console.is_terminal else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def share_done(text: str) -> Iterator[Callable[[float], None]]:
    """Yields a function to tell progress to, from 0 to 1. A bar appears if it takes a while."""
    console = Console(stderr=True)
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn())
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False)
    task = bar.add_task(printable(text), total=1)
    appears_at = time.monotonic() + _A_MOMENT_S

    def progress(share: float) -> None:
        bar.update(task, completed=max(share, bar.tasks[0].completed))
        if console.is_terminal and time.monotonic() > appears_at:
            bar.start()

    try:
        yield progress
    finally:
        if bar.live.is_started:
            bar.stop()
