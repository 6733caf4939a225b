"""Draws the manual's chart: python -m benchmarks.rig.chart FIGURES.json docs/calls.svg"""

from __future__ import annotations

import json
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

WORKLOADS = {
    "scalar": "add(int, int)",
    "floats": "256-float add",
    "transfer": "1 MiB out and back",
    "map": "one case of add.map",
}
CONTENDERS = {"hil": ("hil", "#0b6e4f"), "gdb": ("gdb", "#8a8a8a"), "dott": ("DOTT.NG", "#c9a227")}


def draw(figures: Path, output: Path) -> None:
    results = json.loads(figures.read_text())["calls"]["two cores"]
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    for offset, (key, (name, colour)) in enumerate(CONTENDERS.items()):
        times = [results[workload][f"{key}_us"] for workload in WORKLOADS]
        bars = axes.barh(
            [row + 0.27 * offset for row in range(len(times))], times, 0.25, label=name, color=colour
        )
        axes.bar_label(
            bars, [f"{time:,.0f}" if time >= 10 else f"{time:.2g}" for time in times], padding=3, size=8
        )
    axes.set_xscale("log")
    axes.set_xlabel("µs on qemu-cortex-m3; shorter is better")
    axes.set_yticks([row + 0.27 for row in range(len(WORKLOADS))], WORKLOADS.values())
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "hil"}):
        figure.savefig(output, metadata={"Date": None} if output.suffix == ".svg" else None)


if __name__ == "__main__":
    draw(*map(Path, sys.argv[1:]))
