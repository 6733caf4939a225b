"""Keeps tests together under pytest-xdist's default scheduling.

That scheduling hands out consecutive runs of tests, which pytest has already sorted by target and module.
Only the places where it may cut need a say: not before a `hil_no_reset` test, and on boards not inside a
module, whose firmware would be flashed twice. Only workers collect, so they tell the controller, in a file.
"""

from __future__ import annotations

import collections
import contextlib
import json
import math
import tempfile
from pathlib import Path
from typing import Any

import pytest

from hil.errors import TargetError
from hil.plugin.selection import selection, uses_target

_FOLDER = pytest.StashKey[Path]()


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(config: pytest.Config) -> None:
    folder = tempfile.TemporaryDirectory(prefix="hil-xdist-")
    config.add_cleanup(folder.cleanup)
    config.stash[_FOLDER] = Path(folder.name)


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    node.workerinput["hil_followers"] = str(node.config.stash[_FOLDER] / node.workerinput["workerid"])


@pytest.hookimpl(tryfirst=True)
def pytest_collection_finish(session: pytest.Session) -> None:
    worker = getattr(session.config, "workerinput", {})
    if worker.get("workerid") == "gw0" and (found := _followers(session.items, worker["workercount"])):
        with contextlib.suppress(OSError):  # a worker on another machine
            Path(worker["hil_followers"]).write_text(json.dumps(found))


def _followers(items: list[pytest.Item], workers: int) -> list[int]:
    """The indices of the tests that must run on the same worker as the one before."""
    boards = {index: found for index, item in enumerate(items) if (found := _boards(item))}
    totals = collections.Counter(label for label, _ in boards.values())
    followers: list[int] = []
    previous, run = None, 0
    for index, item in enumerate(items):
        follows = item.get_closest_marker("hil_no_reset") is not None
        place = (boards.get(index), item.path)
        if index in boards and place == previous:
            # A module that is more than one board's share of the work is worth a second flash.
            label, count = boards[index]
            follows |= run < math.ceil(totals[label] / min(count or workers, workers))
        if follows:
            followers.append(index)
        previous, run = place, run + 1 if follows else 1
    return followers


def _boards(item: pytest.Item) -> tuple[str, int] | None:
    """The test's target and its number of boards (0 if unknown); None where loading costs nothing."""
    if not uses_target(item):
        return None
    try:
        choice = selection(item.config).choice_of(item)
        target = choice.target
    except TargetError:
        return None
    if target.pool or (target.labgrid and target.labgrid.tags):
        return choice.label, len(target.pool)
    return (choice.label, 1) if target.board_id or target.labgrid else None


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config: pytest.Config, log: Any) -> object:
    if config.getoption("dist") != "load":
        return None
    from xdist.scheduler import LoadScheduling  # type: ignore[import-untyped]

    file = config.stash[_FOLDER] / "gw0"

    class Scheduling(LoadScheduling):  # type: ignore[misc]
        followers: frozenset[int] | None = None

        # Every hand-out goes through this; pytest-xdist has no public say in where one ends.
        def _send_tests(self, node: Any, num: int) -> None:
            if self.followers is None:
                self.followers = frozenset(json.loads(file.read_text()) if file.exists() else ())
            while 0 < num < len(self.pending) and self.pending[num] in self.followers:
                num += 1
            super()._send_tests(node, num)

    return Scheduling(config, log)
