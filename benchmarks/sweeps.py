"""What a conformance sweep costs beyond its kernel and its reference.

python benchmarks/sweeps.py          # about half a minute
python benchmarks/sweeps.py --all    # also every float32 input of sqrtf, on the host
"""

from __future__ import annotations

import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import hil

_SOURCE = Path(__file__).parents[1] / "fixtures" / "checks" / "numerics.c"
_REPEATS = 3
_CHUNK = 1 << 17
# Each sweep takes `cases` consecutive floats from 0.5 on.
_SWEEPS = [
    ("host", "sin", 1 << 25),
    ("host", "sqrt", 1 << 25),
    ("qemu-cortex-m4", "sin", 1 << 19),
    ("qemu-cortex-m4", "sqrt", 1 << 20),
]


def run(every_float: bool = False) -> None:
    print("| Target | Function | Cases | Kernel (s) | Reference (s) | Sweep (s) | Ratio | Cases/s |")
    print("|---|---|---|---|---|---|---|---|")
    for target, name, cases in _SWEEPS:
        with hil.connect(target) as device:
            device.load(_SOURCE)
            kernel_s, reference_s, sweep_s = _compare(device, name, cases)
        print(
            f"| {target} | {name}f | {cases:,} | {kernel_s:.2f} | {reference_s:.2f} | {sweep_s:.2f} "
            f"| {sweep_s / (kernel_s + reference_s):.2f} | {cases / sweep_s:,.0f} |"
        )
    if every_float:
        _sweep_every_float()


def _compare(device: hil.Device, name: str, cases: int) -> tuple[float, float, float]:
    """The best times of the kernel alone, of the reference alone, and of the sweep."""
    kernel, reference = device.kernel(f"{name}f", "float(float)"), getattr(np, name)
    first = int(np.float32(0.5).view(np.uint32))
    last = float(np.uint32(first + cases - 1).view(np.float32))

    def alone(function: Callable[[Any], object], dtype: type) -> float:
        total_s = 0.0
        for start in range(first, first + cases, _CHUNK):
            inputs: Any = np.arange(start, start + _CHUNK, dtype=np.uint32).view(np.float32).astype(dtype)
            total_s += _seconds(function, inputs)
        return total_s

    def sweep() -> None:
        hil.conformance(kernel, reference, hil.exhaustive(0.5, last), ulp=4, progress=False)

    rounds = [
        (alone(kernel.map, np.float32), alone(reference, np.float64), _seconds(sweep))
        for _ in range(_REPEATS)
    ]
    kernel_s, reference_s, sweep_s = map(min, zip(*rounds, strict=True))
    return kernel_s, reference_s, sweep_s


def _sweep_every_float() -> None:
    with hil.connect("host") as device:
        device.load(_SOURCE)
        began = time.perf_counter()
        report = hil.conformance(device.kernel("sqrtf", "float(float)"), np.sqrt, hil.exhaustive())
        took_s = time.perf_counter() - began
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    print(f"\n{report}\nin {took_s:.0f} s on the host; this process peaked at {peak_mb:.0f} MB")


def _seconds(function: Callable[..., object], *args: object) -> float:
    began = time.perf_counter()
    function(*args)
    return time.perf_counter() - began


if __name__ == "__main__":
    run(every_float="--all" in sys.argv[1:])
