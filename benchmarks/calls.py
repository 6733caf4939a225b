"""Calls and transfers on qemu-cortex-m3, beside gdb's inferior call and DOTT.NG.

hil goes through its public API with default settings, guards included. The contenders take turns in short
rounds, so that a change in the machine's load falls on all of them; a figure is the median of the rounds.
"""

from __future__ import annotations

import contextlib
import os
import statistics
import sys
from collections.abc import Callable, Iterator, Mapping

from benchmarks.rig.contenders import contender
from benchmarks.rig.runs import at_least
from hil.backends.process import Child

ROUNDS = 7
ROUND_S = 0.25
PATIENCE_S = 5.0  # DOTT.NG's transfer takes longer than this, and gets one round
# Times gdb's rate: what must hold, then what is aimed for. A transfer is 1 MiB out and back.
GOALS = {"scalar": (25, 100), "floats": (12, 40), "transfer": (20,), "map": (3000,)}
GOALS_WHEN_CROWDED = {"scalar": (10,), "floats": (10,), "transfer": (10,), "map": (10,)}


def run() -> dict[str, object]:
    results: dict[str, object] = {"two cores": _compare(GOALS, cores=2)}
    results["one core"] = _compare(GOALS_WHEN_CROWDED, cores=1)
    results["both cores busy"] = _compare(GOALS_WHEN_CROWDED, cores=2, busy=True)
    return results


def _compare(goals: Mapping[str, tuple[int, ...]], cores: int, busy: bool = False) -> dict[str, object]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(_pinned(cores))
        contenders = {name: stack.enter_context(contender(name)) for name in ("hil", "gdb", "dott")}
        for measure in contenders.values():
            measure("scalar", 0)  # wait until it has started
        for _ in range(cores * busy):
            stack.callback(Child([sys.executable, "-c", "while True: pass"]).close)
        results: dict[str, object] = {}
        for workload in goals:
            skipped = "dott" if workload == "transfer" and (busy or cores == 1) else None  # it takes minutes
            playing = {name: measure for name, measure in contenders.items() if name != skipped}
            results[workload] = _take_turns(playing, workload, goals[workload])
        return results


def _take_turns(
    contenders: Mapping[str, Callable[[str, float], float]], workload: str, goals: tuple[int, ...]
) -> dict[str, object]:
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(ROUNDS):
        for name, measure in contenders.items():
            job = "scalar" if workload == "map" and name != "hil" else workload  # the peers have no batches
            if sum(times[name]) < PATIENCE_S:
                times[name].append(measure(job, ROUND_S))
    medians = {name: statistics.median(values) for name, values in times.items()}
    return {
        **{f"{name}_us": 1e6 * seconds for name, seconds in medians.items()},
        **{f"times_{peer}": medians[peer] / medians["hil"] for peer in medians if peer != "hil"},
        "goal": at_least(medians["gdb"] / medians["hil"], *goals),
    }


@contextlib.contextmanager
def _pinned(cores: int) -> Iterator[None]:
    """Children inherit this."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:cores])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)
