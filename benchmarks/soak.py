"""A million calls, and 10,000 tests, in one process: memory and descriptors must stay flat."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

import hil

CALLS, TESTS = 1_000_000, 10_000
TARGET = "qemu-cortex-m3"
SOURCE = "int bump(int *x, int n) { static int calls; while (n--) x[n]++; return ++calls; }\n"
SUITE = f"""
import json, numpy as np, pytest
from benchmarks.soak import footprint

@pytest.mark.parametrize("n", range({TESTS}))
def test_one(device, n):
    if device is not None:
        fw = device.load("soak.c")
        x = device.put(np.full(4, n, np.int32))
        assert (fw.bump(x, 4), x[3]) == (1, n + 1)
    if n in ({TESTS // 10}, {TESTS - 1}):
        with open(f"{{n}}.json", "w") as file:
            json.dump(footprint(), file)
"""
# pytest keeps a record of every test, so the same suite with no device shows what is its own.
NO_DEVICE = """
@pytest.fixture(scope="session", params=[0])
def device():
    return None
"""


def footprint() -> dict[str, float]:
    """Of this process and its emulator."""
    me = psutil.Process()
    children = me.children(recursive=True)
    return {
        "own_mb": me.memory_info().rss / 1e6,
        "children_mb": sum(child.memory_info().rss for child in children) / 1e6,
        "descriptors": sum(process.num_fds() for process in (me, *children)),
    }


def run() -> dict[str, object]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "soak.c").write_text(SOURCE)
        return {
            "a million calls": _calls(folder),
            "10,000 tests": _tests(folder, SUITE, f"--target={TARGET}"),
            "the same without hil": _tests(folder, SUITE + NO_DEVICE, "-p", "no:hil"),
        }


def _growth(early: dict[str, float], late: dict[str, float], began: float) -> dict[str, float]:
    return {"seconds": time.monotonic() - began} | {f"{key}_grown": late[key] - early[key] for key in early}


def _calls(folder: Path) -> dict[str, float]:
    began = time.monotonic()
    with hil.connect(TARGET) as device:
        bump, x = device.load(folder / "soak.c").bump, np.zeros(64, np.int32)
        for call in range(1, CALLS + 1):
            assert bump(x[: 1 + call % 50], 1) == call
            if call == CALLS // 10:
                early = footprint()
        assert x[0] == CALLS
        return _growth(early, footprint(), began)


def _tests(folder: Path, suite: str, *arguments: str) -> dict[str, float]:
    began = time.monotonic()
    (folder / "test_soak.py").write_text(suite)
    options = [
        "-q",
        "-p",
        "no:labgrid",
        "-p",
        "no:pytest_embedded",
        "-o",
        f"pythonpath={Path(__file__).parents[1]}",
    ]
    command = [sys.executable, "-m", "pytest", *arguments, *options]
    subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL, timeout=3600)
    early, late = (json.loads((folder / f"{n}.json").read_text()) for n in (TESTS // 10, TESTS - 1))
    return _growth(early, late, began)
