"""Keeping the probe's view of memory the same as that of a core with caches.

An access that goes past the data cache may read stale data, and a dirty line may later undo its write. pyOCD
marks its accesses cacheable, but a probe with block commands of its own may not pass that on, and new code
that only the data cache holds is out of the instruction side's reach. So the lines concerned are written
back and dropped first, through the maintenance registers, which is right either way.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator

from hil.backends import cortex_m
from hil.backends.pyocd.control import Control
from hil.backends.pyocd.link import Link

_LINE = 32
_LARGEST_BY_ADDRESS = 16 << 10  # beyond a usual cache's size, emptying it takes fewer writes
_PERIPHERALS = range(0x40000000, 0x60000000)


class Caches:
    def __init__(self, core_name: str, link: Link, control: Control) -> None:
        self._present = core_name.lower() in cortex_m.CACHED_CPUS
        self._link = link
        self._control = control
        self._ccr = 0
        self._ccr_from: int | None = None  # the halt in which it was read

    def before_access(self, address: int, size: int, writes: bool) -> None:
        if address >= cortex_m.SYSTEM_SPACE and writes:
            self._ccr_from = None
        if not self._present or not size or address >= cortex_m.SYSTEM_SPACE or address in _PERIPHERALS:
            return
        ccr = self._read_ccr()
        if ccr & cortex_m.CCR_DC and size > _LARGEST_BY_ADDRESS:
            self._empty_data_cache()
        elif ccr & cortex_m.CCR_DC:
            for line in range(address & -_LINE, address + size, _LINE):
                self._link.put_word(cortex_m.DCCIMVAC, line)
        if ccr & cortex_m.CCR_IC and writes:  # a halted core fetches nothing, so this may come first
            self._link.put_word(cortex_m.ICIALLU, 0)

    @contextlib.contextmanager
    def turned_off(self) -> Iterator[None]:
        """For flash algorithms, which pyOCD loads and feeds by itself."""
        ccr = self._read_ccr() if self._present else 0
        if not ccr & (cortex_m.CCR_DC | cortex_m.CCR_IC):
            yield
            return
        if ccr & cortex_m.CCR_DC:
            self._empty_data_cache()
        self._write_ccr(ccr & ~(cortex_m.CCR_DC | cortex_m.CCR_IC))
        try:
            yield
        finally:
            if not self._link.lost:
                self._link.put_word(cortex_m.ICIALLU, 0)
                self._write_ccr(ccr)

    def _read_ccr(self) -> int:
        halt = None if self._control.running else self._control.runs
        if halt is None or halt != self._ccr_from:
            self._ccr, self._ccr_from = self._link.get_word(cortex_m.CCR), halt
        return self._ccr

    def _write_ccr(self, value: int) -> None:
        self._link.write(cortex_m.CCR, value.to_bytes(4, "little"))

    def _empty_data_cache(self) -> None:
        link = self._link
        selected = link.get_word(cortex_m.CSSELR)
        link.put_word(cortex_m.CSSELR, 0)
        geometry = link.get_word(cortex_m.CCSIDR)
        link.put_word(cortex_m.CSSELR, selected)
        last_set, last_way = geometry >> 13 & 0x7FFF, geometry >> 3 & 0x3FF  # NumSets, Associativity
        for index, way in itertools.product(range(last_set + 1), range(last_way + 1)):
            link.put_word(cortex_m.DCCISW, way << 32 - last_way.bit_length() | index * _LINE)
