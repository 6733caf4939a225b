"""The progress of long work: one line on a terminal, which appears once the work has proved slow.

The line is drawn to the right of the cursor, which is then put back. That keeps pytest's unfinished row of
dots, where a library's progress bar would erase it.
"""

from __future__ import annotations

import datetime
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TextIO

TERMINAL_INTERVAL_S = 1.0
LOG_INTERVAL_S = 30.0

_BAR_WIDTH = 20
_LONGEST_S = 10**12  # what a timedelta can hold
# Save the cursor, erase to its right and turn wrapping off; then undo that.
_BEFORE, _AFTER = "\x1b7\x1b[K\x1b[?7l", "\x1b[?7h\x1b8"

_streams: list[TextIO] = []
# Work inside other work, such as the batches of a sweep, gets no line of its own.
_showing = threading.Lock()


@contextmanager
def progress_on(stream: TextIO) -> Iterator[None]:
    """Show progress on `stream`, in place of a `sys.stderr` that is captured."""
    _streams.append(stream)
    try:
        yield
    finally:
        _streams.remove(stream)


@contextmanager
def progress(
    description: str, total: int | None = None, *, logged: bool = False
) -> Iterator[Callable[[int], None]]:
    """Yield a function to call with each amount done. Without a `total`, the line shows the time so far.

    Where there is no terminal, work that is `logged` prints a line now and then, and other work nothing.
    """
    stream = _streams[-1] if _streams else sys.stderr
    redraws = stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb"
    if stream is None or not (redraws or logged) or not _showing.acquire(blocking=False):
        yield lambda amount: None
        return
    with ExitStack() as cleanup:
        cleanup.callback(_showing.release)
        line = _Line(stream, redraws, description, total)
        cleanup.callback(line.erase)
        if total is None:
            cleanup.enter_context(_repeating(line.show))
        yield line.advance


@contextmanager
def _repeating(function: Callable[[], None]) -> Iterator[None]:
    ended = threading.Event()

    def repeat() -> None:
        while not ended.wait(TERMINAL_INTERVAL_S):
            function()

    thread = threading.Thread(target=repeat, name="hil-progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


class _Line:
    def __init__(self, stream: TextIO, redraws: bool, description: str, total: int | None) -> None:
        self._stream = stream
        self._redraws = redraws
        self._description = "".join(each if each.isprintable() else "?" for each in description)
        self._total = total
        self._done = 0
        self._started = self._shown = time.monotonic()
        self._drawn = False

    def advance(self, amount: int) -> None:
        self._done += amount
        if time.monotonic() - self._shown >= (TERMINAL_INTERVAL_S if self._redraws else LOG_INTERVAL_S):
            self.show()

    def show(self) -> None:
        self._shown = time.monotonic()
        text = f"{self._description}: {self._status(self._shown - self._started)}"
        self._drawn = self._redraws
        self._write(f"{_BEFORE} {text}{_AFTER}" if self._redraws else f"{text}\n")

    def erase(self) -> None:
        if self._drawn:
            self._write(_BEFORE + _AFTER)

    def _status(self, elapsed_s: float) -> str:
        if not self._total or not self._done:
            return f"{_clock(elapsed_s)} so far"
        share = min(self._done / self._total, 1)
        bar = f"[{'#' * int(share * _BAR_WIDTH):{_BAR_WIDTH}}] " if self._redraws else ""
        return f"{bar}{share:.0%} of {self._total:,}, {_clock(elapsed_s / share - elapsed_s)} left"

    def _write(self, text: str) -> None:
        with suppress(OSError):  # a terminal that has gone away is no reason to stop the work
            self._stream.write(text)
            self._stream.flush()


def _clock(duration_s: float) -> datetime.timedelta:
    return datetime.timedelta(seconds=min(round(duration_s), _LONGEST_S))
