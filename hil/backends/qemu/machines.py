"""What hil knows about QEMU's machines. Any other Cortex-M machine works too, through gdb-remote alone."""

from __future__ import annotations

from dataclasses import dataclass, replace

from hil.backends.base import Counter
from hil.target.model import Region

ICOUNT_SHIFT = 7


@dataclass(frozen=True)
class Machine:
    counter: Counter
    #: The one region that `-machine memory-backend` replaces.
    shareable: Region | None = None


_PLAIN = Counter("instructions", instruction_ns=1 << ICOUNT_SHIFT)


def _cmsdk(timer: int, watchdog: int, clock_hz: int) -> Counter:
    return replace(
        _PLAIN, timer=timer, timer_hz=clock_hz, systick_hz=clock_hz, watchdog=watchdog, watchdog_hz=clock_hz
    )


def _shareable(origin: int, size: int = 16 << 20) -> Region:
    return Region("spare RAM", origin, size)


_MPS2 = _cmsdk(0x40001000, 0x40008000, 25_000_000)

_MACHINES = {
    "microbit": Machine(replace(_PLAIN, systick_hz=16_000_000)),
    "mps2-an385": Machine(_MPS2, _shareable(0x21000000)),
    "mps2-an386": Machine(_MPS2, _shareable(0x21000000)),
    "mps2-an500": Machine(_MPS2, _shareable(0x60000000)),
    "mps2-an505": Machine(_cmsdk(0x50001000, 0x50081000, 20_000_000), _shareable(0x80000000)),
    "mps3-an547": Machine(
        replace(_PLAIN, systick_hz=32_000_000, watchdog=0x5802E000, watchdog_hz=32_000),
        _shareable(0x60000000, 2 << 30),
    ),
}


def find_machine(name: str) -> Machine:
    return _MACHINES.get(name, Machine(_PLAIN))
