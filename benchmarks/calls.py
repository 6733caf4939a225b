"""The rate of each kind of call, as a multiple of that of gdb's own inferior call in the same run.

    python -m benchmarks.calls [ROW ...] [--runs N] [--crowd {one-core,busy}]

hil goes through its public API with default settings, guards included. A run starts every process anew.
In it hil and two gdbs take turns in short rounds, so that a change in the machine's load falls on all of
them. One gdb is pinned to a core with its QEMU and the other is not; the quicker one is the yardstick.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from benchmarks.rig.contenders import contender
from hil.backends.process import Child

RUNS = 5
ROUNDS = 3
ROUND_S = 0.15
GDB_ROUND_S = 0.08
#: As a yardstick: the second that the workload stands for.
REAL_TIME = "real time"


class Row(NamedTuple):
    title: str
    #: Times gdb's rate. The median of the runs must reach it, and the worst run half of it.
    goal: float | None = None
    #: The workload of gdb's that it is set against.
    yardstick: str = "add"


ROWS = {
    "add": Row("`add(int, int)`", 100),
    "instance": Row("a `const` instance struct and two arrays of 16", 40),
    "by_value": Row("a struct by value, in and out", 40),
    "buffers": Row("`add` beside 300 live buffers", 10),
    "mock": Row("one hit of a mock", 25),
    "callback": Row("one hit of a callback", 25),
    "measure": Row("`add.measure`"),
    "reset": Row("a reset and one call", 0.5),
    "test": Row("a new test: memory wiped, `load`, and one call"),
    "map": Row("one case of `add.map`", 3000),
    "floats": Row("a 256-float add, against gdb's own", 40, "floats"),
    "no_floats": Row("that call with a count of 0, which leaves hil's share"),
    "transfer": Row("1 MiB out and back, against gdb's own", 20, "transfer"),
    "m0-add": Row("`add` on `qemu-cortex-m0`", 15),
    "m0-instance": Row("the instance struct and two arrays on `qemu-cortex-m0`"),
    "debugger-add": Row("`add` with `fast_path: false`"),
    "firmware-add": Row("`add` in linked firmware on netduinoplus2, with SysTick running", 15),
    "firmware-mocked": Row("a call in that firmware with one mock hit", 5),
    "compute": Row("200,000 rounds of integer work, against gdb's own", None, "compute"),
    "sim-add": Row("`add` on `sim-cortex-m3`", 30),
    "sim-mock": Row("one hit of a mock there", 30),
    "sim-fake": Row("one read of a faked register there", 150),
    "sim-reset": Row("a reset and one call there", 2),
    "sim-test": Row("a new test there"),
    "sim-compute": Row("the integer work there, against gdb's own", None, "compute"),
    "sim-sleep": Row("a second of sleep between 1 kHz ticks there, against a second", 10, REAL_TIME),
    "dott-add": Row("DOTT.NG's `add`"),
    "dott-floats": Row("DOTT.NG's 256-float add, against gdb's own", None, "floats"),
}
CROWDS = {"one-core": "Everything on one core", "busy": "Both cores busy with other work"}
CROWDED_ROWS = ("add", "instance", "mock", "m0-add")


class Result(NamedTuple):
    """Of one row in one run: the seconds that an operation took."""

    own_s: float
    gdb_s: float


def run() -> None:
    report(list(ROWS), RUNS)
    for crowd in CROWDS:
        report(CROWDED_ROWS, RUNS, crowd)


def report(names: Sequence[str], runs: int, crowd: str | None = None) -> None:
    """Measure the rows, and print them as the manual's table."""
    measured = [_one_run(names, crowd) for _ in range(runs)]
    results = {name: [figures[name] for figures in measured] for name in names}
    print(f"\n| {CROWDS[crowd] if crowd else 'Operation'} | Time | gdb's | Times gdb's rate | Worst run |")
    print("|---|---|---|---|---|")
    misses = []
    for name, figures in results.items():
        row, ratios = ROWS[name], [gdb_s / own_s for own_s, gdb_s in figures]
        own_s, gdb_s = map(statistics.median, zip(*figures, strict=True))
        median, worst = statistics.median(ratios), min(ratios)
        print(f"| {row.title} | {_time(own_s)} | {_time(gdb_s)} | {_round(median)} | {_round(worst)} |")
        if row.goal and not crowd and (median < row.goal or worst < row.goal / 2):
            misses.append(f"{name} ({row.goal:g})")
    print(f"\nGoals MISSED: {', '.join(misses)}\n" if misses else "", flush=True)


def _one_run(names: Sequence[str], crowd: str | None) -> dict[str, Result]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(_pinned(1 if crowd == "one-core" else 2))
        with _pinned(1):
            pinned_gdb = stack.enter_context(contender("gdb"))
        gdbs = pinned_gdb, stack.enter_context(contender("gdb"))
        jobs = {name: ("dott", name[5:]) if name.startswith("dott-") else ("hil", name) for name in names}
        players = {who: stack.enter_context(contender(who)) for who in {who for who, _ in jobs.values()}}
        for gdb in gdbs:
            gdb("add", 0)  # wait until it has started
        for _ in range(2 * (crowd == "busy")):
            stack.callback(Child([sys.executable, "-c", "while True: pass"]).close)

        own_times, gdb_times = defaultdict(list), defaultdict(list)
        for name, (who, workload) in jobs.items():
            yardstick = ROWS[name].yardstick
            players[who](workload, 0)  # sets it up, and makes the first call
            for _ in range(ROUNDS):
                for gdb in gdbs:
                    gdb_times[yardstick, gdb].append(
                        1 if yardstick == REAL_TIME else gdb(yardstick, GDB_ROUND_S)
                    )
                own_times[name].append(players[who](workload, ROUND_S))
    return {
        name: Result(
            statistics.median(own_times[name]),
            min(statistics.median(gdb_times[ROWS[name].yardstick, gdb]) for gdb in gdbs),
        )
        for name in names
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


def _round(value: float) -> str:
    return f"{value:,.0f}" if value >= 9.95 else f"{value:.2g}"


def _time(seconds: float) -> str:
    return f"{_round(1e3 * seconds)} ms" if seconds >= 1e-3 else f"{_round(1e6 * seconds)} µs"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.calls")
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)}; by default all")
    parser.add_argument("--runs", type=int, default=RUNS)
    parser.add_argument("--crowd", choices=CROWDS)
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.rows if name not in ROWS]:
        parser.error(f"there is no row {unknown[0]}; choose from {', '.join(ROWS)}")
    report(arguments.rows or list(ROWS), arguments.runs, arguments.crowd)


if __name__ == "__main__":
    main()
