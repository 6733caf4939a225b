"""Keeping the probe's view of memory the same as that of a core with caches.

pyOCD's accesses go past the data cache, so a read may be stale, and a dirty line may later undo a write.
Marking them cacheable depends on the probe, and would leave new code out of the instruction side's reach.
So the lines concerned are written back and dropped first, through the maintenance registers (Armv7-M
Architecture Reference Manual, B2.2.7).
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator

from hil.backends.pyocd.control import Control
from hil.backends.pyocd.link import Link

_CACHED_CORES = ("Cortex-M7", "Cortex-M55", "Cortex-M85")
_CCR, _CCSIDR, _CSSELR = 0xE000ED14, 0xE000ED80, 0xE000ED84
_ICIALLU, _DCCIMVAC, _DCCISW = 0xE000EF50, 0xE000EF70, 0xE000EF74
_DATA, _INSTRUCTIONS = 1 << 16, 1 << 17
_LINE = 32
_LARGEST_BY_ADDRESS = 16 << 10  # beyond a usual cache's size, emptying it takes fewer writes
_PERIPHERALS, _SYSTEM = range(0x40000000, 0x60000000), 0xE0000000


class Caches:
    def __init__(self, core_name: str, link: Link, control: Control) -> None:
        self._present = core_name in _CACHED_CORES
        self._link = link
        self._control = control
        self._ccr = 0
        self._ccr_from: int | None = None  # the halt in which it was read

    def before_access(self, address: int, size: int, writes: bool) -> None:
        if address >= _SYSTEM and writes:
            self._ccr_from = None
        if not self._present or not size or address >= _SYSTEM or address in _PERIPHERALS:
            return
        ccr = self._read_ccr()
        if ccr & _DATA and size > _LARGEST_BY_ADDRESS:
            self._empty_data_cache()
        elif ccr & _DATA:
            for line in range(address & -_LINE, address + size, _LINE):
                self._link.put_word(_DCCIMVAC, line)
        if ccr & _INSTRUCTIONS and writes:  # a halted core fetches nothing, so this may come first
            self._link.put_word(_ICIALLU, 0)

    @contextlib.contextmanager
    def turned_off(self) -> Iterator[None]:
        """For flash algorithms, which pyOCD loads and feeds by itself."""
        ccr = self._read_ccr() if self._present else 0
        if not ccr & (_DATA | _INSTRUCTIONS):
            yield
            return
        if ccr & _DATA:
            self._empty_data_cache()
        self._write_ccr(ccr & ~(_DATA | _INSTRUCTIONS))
        try:
            yield
        finally:
            if not self._link.lost:
                self._link.put_word(_ICIALLU, 0)
                self._write_ccr(ccr)

    def _read_ccr(self) -> int:
        halt = None if self._control.running else self._control.runs
        if halt is None or halt != self._ccr_from:
            self._ccr, self._ccr_from = self._link.get_word(_CCR), halt
        return self._ccr

    def _write_ccr(self, value: int) -> None:
        self._link.write(_CCR, value.to_bytes(4, "little"))

    def _empty_data_cache(self) -> None:
        link = self._link
        selected = link.get_word(_CSSELR)
        link.put_word(_CSSELR, 0)
        geometry = link.get_word(_CCSIDR)
        link.put_word(_CSSELR, selected)
        last_set, last_way = geometry >> 13 & 0x7FFF, geometry >> 3 & 0x3FF
        for index, way in itertools.product(range(last_set + 1), range(last_way + 1)):
            link.put_word(_DCCISW, way << 32 - last_way.bit_length() | index * _LINE)
