"""Blocking USB round trips on the virtual board, beside those of pyOCD's own API for the same work.

A round trip is a wait for the probe, with up to four 64-byte packets in flight. The counts are exact.
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import numpy as np
from pyocd.core.session import Session
from pyocd.core.target import Target
from pyocd.probe.aggregator import DebugProbeAggregator

import hil
from hil.backends.pyocd.probes import isolated_options
from hil.virtual.client import VirtualBoard, find_board

_KERNELS = Path(__file__).parents[1] / "fixtures" / "boards" / "kernels.c"
_BLOCK = bytes(range(256)) * 256
_RAM = 0x20000000


def run() -> dict[str, dict[str, int]]:
    """For each operation, its round trips through "hil" and, where it has a counterpart, through "pyocd"."""
    board = find_board("private")  # the one that both will get
    ours, add_address = _through_hil(board)
    theirs = _through_pyocd(board, add_address)
    return {
        name: {"hil": trips} | ({"pyocd": theirs[name]} if name in theirs else {})
        for name, trips in ours.items()
    }


def _count(board: VirtualBoard, operations: dict[str, Callable[[], object]]) -> dict[str, int]:
    """The second run of each counts, since a first call also enters the runtime."""
    counts = {}
    for name, operation in operations.items():
        operation()
        before = board.status()["round_trips"]
        operation()
        counts[name] = board.status()["round_trips"] - before
    return counts


def _through_hil(board: VirtualBoard) -> tuple[dict[str, int], int]:
    with hil.connect("virtual-nrf52840") as device:
        fw = device.load(_KERNELS)
        a, b, total = np.arange(16, dtype=np.int32), np.ones(16, np.int32), np.zeros(16, np.int32)
        buffer = device.alloc(len(_BLOCK), np.uint8)
        block = np.frombuffer(_BLOCK, np.uint8)
        counts = _count(
            board,
            {
                "scalar call": lambda: fw.add(2, 3),
                "call with two 64-byte arrays in, one out": lambda: fw.vector_add(a, b, total, 16),
                # The read makes the probe finish the write.
                "write 64 KiB": lambda: (buffer.write(block), device.read32(buffer.address)),
                "read 64 KiB": buffer.read,
            },
        )
        assert (fw.add(2, 3), total.tolist(), buffer.read().tobytes()) == (5, (a + b).tolist(), _BLOCK)
        return counts, fw.add.address


def _through_pyocd(board: VirtualBoard, add_address: int) -> dict[str, int]:
    probe = DebugProbeAggregator.get_probe_with_id(board.probe_id)
    options = isolated_options() | {"target_override": "nrf52840", "auto_unlock": False}
    with Session(probe, options=options) as session:
        chip = session.target
        chip.write16(_RAM, 0xBE00)  # bkpt

        def call() -> None:
            for name, value in {"r0": 2, "r1": 3, "lr": _RAM | 1, "pc": add_address & ~1}.items():
                chip.write_core_register(name, value)
            chip.resume()
            assert chip.get_state() is Target.State.HALTED
            assert chip.read_core_register("r0") == 5

        return _count(
            board,
            {
                "scalar call": call,
                "write 64 KiB": lambda: (chip.write_memory_block8(_RAM, _BLOCK), chip.flush()),
                "read 64 KiB": lambda: chip.read_memory_block8(_RAM, len(_BLOCK)),
            },
        )


if __name__ == "__main__":
    for operation, trips in run().items():
        print(f"{operation:42} hil {trips['hil']:4}   pyOCD {trips.get('pyocd', '-'):>4}")
