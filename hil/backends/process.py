"""Child processes that cannot outlive this one, even if it is killed with SIGKILL."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
from collections.abc import Sequence
from typing import Any

_EXIT_TIMEOUT_S = 10


class Child:
    """A process in a group of its own, which Ctrl-C at the terminal does not reach.

    The group's leader is a shell that reads a pipe from us. However we end, the pipe closes and the shell
    kills its group. Unlike PR_SET_PDEATHSIG this works on macOS, and does not tie the child to a thread.
    """

    def __init__(self, command: Sequence[str], **popen_options: Any) -> None:
        self._guard: subprocess.Popen[bytes] | None = None
        if os.name == "posix":
            self._guard = subprocess.Popen(
                ["/bin/sh", "-c", "read _; kill -s KILL 0"],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                process_group=0,
            )
            popen_options["process_group"] = self._guard.pid
        try:
            self.process: subprocess.Popen[bytes] = subprocess.Popen(command, **popen_options)
        except BaseException:
            self._end_group()
            raise

    def close(self) -> None:
        """Kill the process and all that it started, and close its pipes."""
        self._end_group()
        self.process.kill()
        self.process.wait(_EXIT_TIMEOUT_S)
        for pipe in (self.process.stdin, self.process.stdout, self.process.stderr):
            if pipe is not None:
                with contextlib.suppress(OSError):
                    pipe.close()

    def _end_group(self) -> None:
        guard, self._guard = self._guard, None
        if guard is not None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(guard.pid, signal.SIGKILL)
            guard.communicate(timeout=_EXIT_TIMEOUT_S)


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
