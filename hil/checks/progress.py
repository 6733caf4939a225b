"""The progress of a long sweep: one line that is redrawn on a terminal, an occasional line in a log."""

from __future__ import annotations

import datetime
import sys
import time

from hil.checks.evidence import audience

TERMINAL_INTERVAL_S = 1.0
LOG_INTERVAL_S = 30.0


class Progress:
    def __init__(self, name: str) -> None:
        self._name = name
        self._stream = audience.progress_stream or sys.stderr
        self._redraws = self._stream.isatty()
        self._started = self._shown = time.monotonic()
        self._drawn = False

    def __call__(self, done: int, total: int) -> None:
        now = time.monotonic()
        if now - self._shown < (TERMINAL_INTERVAL_S if self._redraws else LOG_INTERVAL_S):
            return
        self._shown = now
        left = datetime.timedelta(seconds=min(round((now - self._started) * (total - done) / done), 10**12))
        line = f"{self._name}: {done / total:.0%} of {total:,} cases, {left} left"
        if self._redraws:
            self._draw(line)
        else:
            print(line, file=self._stream, flush=True)

    def close(self) -> None:
        if self._drawn:
            self._draw("")

    def _draw(self, line: str) -> None:
        # Restoring the cursor leaves pytest's own unfinished line as it was; wrapping is off meanwhile.
        self._drawn = True
        print(f"\x1b7\x1b[K\x1b[?7l {line}\x1b[?7h\x1b8", end="", file=self._stream, flush=True)
