import contextlib
import tempfile
from pathlib import Path

import pytest

from hil.virtual.client import VirtualBoard
from tests.plugin.helpers import Project


@pytest.fixture
def project(request):
    return Project(request)


@pytest.fixture(autouse=True)
def private_locks(tmp_path, monkeypatch):
    monkeypatch.setenv("HIL_LOCK_DIR", str(tmp_path / "locks"))


@pytest.fixture(scope="module")
def running_boards():
    # The folder holds unix sockets, whose paths must be short.
    with tempfile.TemporaryDirectory(prefix="hil-lab-") as folder, contextlib.ExitStack() as stack:
        yield folder, [stack.enter_context(VirtualBoard.start(name, Path(folder))) for name in "abc"]


@pytest.fixture
def boards(running_boards, monkeypatch):
    """The virtual boards a, b and c, in working order."""
    folder, boards = running_boards
    monkeypatch.setenv("HIL_VIRTUAL_DIR", folder)
    for board in boards:
        board.power(True)
        board.repair()
    return boards
