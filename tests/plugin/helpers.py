"""Real pytest runs in a scratch project."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from hil._cache import cache_dir
from tests.plugin.runs import ForkedRun, start_server

ROOT = Path(__file__).parents[2]
COUNTER = ROOT / "fixtures" / "plugin" / "counter.c"
XDIST = ("-p", "xdist.plugin")


def _pytester(request: pytest.FixtureRequest) -> pytest.Pytester:
    """Without its undoing of a test's imports: extension modules do not survive being imported again."""
    modules, finders = {}, []

    def remember():
        modules.update(sys.modules)
        finders.extend(sys.meta_path)

    def put_back():
        sys.modules.update(modules)
        sys.meta_path[:] = finders

    request.node.addfinalizer(put_back)  # after pytester's own
    pytester = request.getfixturevalue("pytester")
    request.node.addfinalizer(remember)
    return pytester


class Project:
    """Runs load no other plugin unless they ask for it, since some take longer to import than a test runs."""

    def __init__(self, request: pytest.FixtureRequest) -> None:
        start_server()
        cache = cache_dir("plugin").parents[1]  # before pytester moves the home folder
        self.monkeypatch = request.getfixturevalue("monkeypatch")
        self.pytester = _pytester(request)
        self.path = self.pytester.path
        self.monkeypatch.setenv("HIL_CACHE_DIR", str(cache))
        self.monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
        self.monkeypatch.setenv("COLUMNS", "200")
        for name in (
            "HIL_TARGET",
            "PYTEST_XDIST_WORKER",
            "PYTEST_XDIST_TESTRUNUID",
            "PYTHONDONTWRITEBYTECODE",
        ):
            self.monkeypatch.delenv(name, raising=False)
        shutil.copy(COUNTER, self.path)

    def add_neighbours(self) -> None:
        """Put the other pytest plugins that scripts/install keeps aside on the path."""
        self.monkeypatch.setenv("PYTHONPATH", str(Path(sys.prefix, "neighbours")), prepend=os.pathsep)

    def save(self, name: str, text: str) -> Path:
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        return self.pytester.makefile(Path(name).suffix, **{name: text})

    def start(self, *arguments: str) -> ForkedRun:
        return ForkedRun("-p", "hil.plugin", *arguments)

    def run(self, *arguments: str) -> pytest.RunResult:
        return self.start(*arguments).result()

    def run_afresh(self, *arguments: str) -> pytest.RunResult:
        """In a new interpreter, which has imported nothing yet."""
        return self.pytester.runpytest_subprocess("-p", "hil.plugin", *arguments, timeout=240)

    def collect(self, *arguments: str) -> list[str]:
        """The names of the tests, in the order that they would run."""
        lines = self.run("--collect-only", "-q", *arguments).outlines
        return [line.partition("::")[2] for line in lines if "::" in line]
