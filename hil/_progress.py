"""A progress bar for long work. It appears only on a terminal, and only once the work has proved slow."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

DELAY_S = 1.0

# Work inside other work, such as the batches of a conformance run, gets no bar of its own.
_terminal = threading.Lock()


class _Bar:
    def __init__(self, description: str, total: int | None) -> None:
        self._description = description
        self._total = total
        self._completed = 0
        self._display: Progress | None = None

    def show(self) -> None:
        from rich.console import Console
        from rich.markup import escape
        from rich.progress import Progress

        display = Progress(
            console=Console(stderr=True), transient=True, redirect_stdout=False, redirect_stderr=False
        )
        display.add_task(escape(self._description), total=self._total, completed=self._completed)
        display.start()
        self._display = display

    def advance(self, amount: int) -> None:
        self._completed += amount
        if self._display is not None:
            self._display.update(self._display.task_ids[0], completed=self._completed)

    def hide(self) -> None:
        if self._display is not None:
            self._display.stop()


@contextmanager
def progress(description: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Yield a function to call with each amount done. Without a `total` the bar only shows activity."""
    if sys.stderr is None or not sys.stderr.isatty() or not _terminal.acquire(blocking=False):
        yield lambda amount: None
        return
    bar = _Bar(description, total)
    timer = threading.Timer(DELAY_S, bar.show)
    timer.daemon = True
    timer.start()
    try:
        yield bar.advance
    finally:
        timer.cancel()
        timer.join()
        bar.hide()
        _terminal.release()
