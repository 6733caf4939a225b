"""The time to the result of a one-test run with a warm cache, beside a run that only imports NumPy."""

from __future__ import annotations

import statistics
import tempfile
from pathlib import Path

from benchmarks.rig.contenders import KERNELS
from benchmarks.rig.runs import WITH_HIL, at_most, time_pytest

_WITH_HIL = f"""
def test_add(device):
    assert device.load({str(KERNELS)!r}).add(2, 3) == 5
"""
_EMPTY = """
import numpy

def test_nothing():
    pass
"""
_CONFTEST = """
import time
from pathlib import Path

def pytest_runtest_logreport(report):
    if report.when == "call":
        Path("result_at").write_text(repr(time.time()))
"""


def run(repeats: int = 11) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "conftest.py").write_text(_CONFTEST)
        (folder / "test_hil.py").write_text(_WITH_HIL)
        (folder / "test_empty.py").write_text(_EMPTY)

        def seconds(*arguments: str) -> float:
            start, _ = time_pytest(folder, *arguments)
            return float((folder / "result_at").read_text()) - start

        times = [(seconds("test_empty.py"), seconds("test_hil.py", *WITH_HIL)) for _ in range(repeats + 1)][
            1:
        ]
    empty_s, hil_s = map(statistics.median, zip(*times, strict=True))
    return {
        "hil_s": hil_s,
        "empty_s": empty_s,
        "times_slower": hil_s / empty_s,
        "goal": at_most(hil_s / empty_s, 2),
    }
