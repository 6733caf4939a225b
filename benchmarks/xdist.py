"""How much faster a QEMU-bound suite runs under `pytest -n 2`."""

from __future__ import annotations

import statistics
import tempfile
from pathlib import Path

from benchmarks.rig.runs import WITH_HIL, at_least, time_pytest

TESTS = 120
ROUNDS = 20_000_000

_KERNEL = """
#include <stdint.h>

uint32_t churn(uint32_t state, uint32_t rounds)
{
    while (rounds--)
        state = state * 1664525u + 1013904223u;
    return state;
}
"""
_SUITE = f"""
import pytest

A, C, ROUNDS = 1664525, 1013904223, {ROUNDS}

@pytest.fixture(scope="module")
def fw(device):
    return device.load("churn.c")

@pytest.mark.parametrize("seed", range({TESTS}))
def test_churn(fw, seed):
    power = pow(A, ROUNDS, (A - 1) << 32)
    assert fw.churn(seed, ROUNDS) == (power * seed + C * (power - 1) // (A - 1)) % 2**32
"""


def run(repeats: int = 3) -> dict[str, object]:
    """Median wall times in seconds, with a warm cache and start-up included, and their ratio."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "churn.c").write_text(_KERNEL)
        (folder / "test_churn.py").write_text(_SUITE)
        _time_pytest(folder, "test_churn.py::test_churn[0-qemu-cortex-m3]", "-n", "2")
        # Alternating spreads a change in the machine's load over both.
        times = [(_time_pytest(folder), _time_pytest(folder, "-n", "2")) for _ in range(repeats)]
    one, two = map(statistics.median, zip(*times, strict=True))
    return {
        "tests": TESTS,
        "one_worker_s": one,
        "two_workers_s": two,
        "speedup": one / two,
        "goal": at_least(one / two, 1.6),
    }


def _time_pytest(folder: Path, *arguments: str) -> float:
    start, end = time_pytest(folder, *WITH_HIL, "-p", "xdist.plugin", *arguments)
    return end - start
