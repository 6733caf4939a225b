"""pytest runs that start quickly: each is a process of its own, forked from one that has done the imports.

Importing is most of a small run. A test of what is imported, or from where, needs a new interpreter.
"""

import multiprocessing
import multiprocessing.forkserver
import os
import sys
import tempfile
import time
from pathlib import Path

import pytest

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [
        __name__,
        "_pytest.config",
        "hil.lab.connect",
        "hil.lab.locks",
        "hil.backends.host",
        "hil.backends.qemu",
        "hil.backends.pyocd",
        "pyocd.core.session",
        "pyocd.probe.aggregator",
    ]
)


def start_server() -> None:
    """Call before changing the environment or the working directory, which the server would keep."""
    multiprocessing.forkserver.ensure_running()


class ForkedRun:
    """Like `python -m pytest ARGUMENTS &`, with the present working directory and environment."""

    def __init__(self, *arguments: str) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="hil-run-")
        self._streams = [Path(self._folder.name, name) for name in ("stdout", "stderr")]
        arguments = (f"--basetemp={Path(self._folder.name, 'tmp')}", *arguments)
        self._began = time.monotonic()
        self._process = _FORKS.Process(target=_run, args=(arguments, dict(os.environ), self._streams))
        self._process.start()
        self.pid = self._process.pid

    def kill(self) -> None:
        self._process.kill()

    def result(self, timeout_s: float = 400) -> pytest.RunResult:
        """Wait for the end. The output is also printed, for the report of a test that fails."""
        try:
            self._process.join(timeout_s)
            status = self._process.exitcode
            out, err = (stream.read_text(encoding="utf-8", errors="replace") for stream in self._streams)
        finally:
            self.close()
        print(out, err)
        assert status is not None, f"the run did not end in {timeout_s} s"
        return pytest.RunResult(status, out.splitlines(), err.splitlines(), time.monotonic() - self._began)

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._folder.cleanup()


def _run(arguments, environment, streams):
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    sys.argv = ["pytest", *arguments]
    sys.path[:0] = [os.getcwd(), *filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))]
    for descriptor, stream in enumerate(streams, 1):
        with stream.open("wb") as file:
            os.dup2(file.fileno(), descriptor)
    sys.exit(pytest.main(list(arguments)))
