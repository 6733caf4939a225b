"""A halt after a given span of virtual time, from the machine's watchdog.

The watchdog raises NMI; the device has a breakpoint on that handler, and undoes the exception. Its registers
are written through qtest, since any debug stop jumps virtual time to the next timer's deadline, which would
be the alarm itself. For the stops that come in between, a timer that does nothing keeps that jump short.
"""

from __future__ import annotations

from hil.backends.base import Counter
from hil.backends.qemu.emulator import Emulator

_LOAD, _CONTROL, _INTCLR, _RIS, _LOCK = 0x000, 0x008, 0x00C, 0x010, 0xC00
_KEY = 0x1ACCE551
_INTEN = 1
_JUMPS_PER_ALARM = 1000


class Alarm:
    def __init__(self, emulator: Emulator, base: int, ticks: int, duration_s: float) -> None:
        self._emulator = emulator
        self._base = base
        self._ticks = ticks
        self._load, self._locked = self._get(_LOAD), self._get(_LOCK)
        # Of QEMU's periodic timers in virtual time, a network filter's is the one that can be added at will.
        interval_us = max(round(duration_s * 1e6 / _JUMPS_PER_ALARM), 10)
        emulator.qmp.execute("netdev_add", type="hubport", id="hil-pace-port", hubid=0x68696C)
        pace = {"qom-type": "filter-buffer", "id": "hil-pace", "netdev": "hil-pace-port"}
        emulator.qmp.execute("object-add", **pace, interval=interval_us)
        self._put((_LOCK, _KEY), (_LOAD, ticks), (_INTCLR, 1), (_CONTROL, _INTEN))

    @classmethod
    def arm(cls, emulator: Emulator, counter: Counter, duration_s: float) -> Alarm | None:
        """None if there is no watchdog, the firmware uses it, or it cannot count that far."""
        ticks = max(round(duration_s * counter.watchdog_hz), 1)
        if (
            counter.watchdog is None
            or ticks >> 32
            or any(emulator.qtest.read(counter.watchdog + _CONTROL, 4))
        ):
            return None
        return cls(emulator, counter.watchdog, ticks, duration_s)

    @property
    def has_rung(self) -> bool:
        return self._is_ours() and bool(self._get(_RIS))

    def silence(self) -> None:
        """Give the watchdog back, unless the firmware has taken it meanwhile."""
        if self._is_ours():
            self._put((_CONTROL, 0), (_LOAD, self._load), (_INTCLR, 1), (_LOCK, 0 if self._locked else _KEY))

    def close(self) -> None:
        self.silence()
        self._emulator.qmp.execute("object-del", id="hil-pace")
        self._emulator.qmp.execute("netdev_del", id="hil-pace-port")

    def _is_ours(self) -> bool:
        return self._get(_CONTROL) == _INTEN and self._get(_LOAD) == self._ticks

    def _get(self, register: int) -> int:
        return int.from_bytes(self._emulator.qtest.read(self._base + register, 4), "little")

    def _put(self, *writes: tuple[int, int]) -> None:
        for register, value in writes:
            self._emulator.qtest.write(self._base + register, value.to_bytes(4, "little"))
