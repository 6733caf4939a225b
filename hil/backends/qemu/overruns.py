"""Finds in QEMU's log where a timer that outruns the pace has expired twice, with nothing run in between.

Each lost interrupt looks like that: the same line is raised twice, and the core neither takes an exception
nor writes to a device. A core that is awake with its interrupts masked looks the same, so the pace has the
last word. Trace events do not stop the core, and take none of its time.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

from hil.arch import cortex_m
from hil.backends.qemu.timers import Period

EVENTS = (
    "memory_region_ops_write",
    "nvic_acknowledge_irq",
    "nvic_set_pending",
    "nvic_set_irq_level",
    "nvic_set_nmi_level",
)
_EVENT = re.compile(
    rb"memory_region_ops_write .*? addr 0x(\w+) value 0x(\w+)"
    rb"|NVIC (set pending irq 15 secure-bank \d|external (?:irq \d+|NMI) level set to 1)"
    rb"|NVIC acknowledge"
)
_SECURE_ALIAS = 0x10000000  # the log has a register under either address
#: A tickless kernel loads what is left of a tick, and the whole tick a few instructions later. A rest that
#: is shorter than this can expire twice in between. No interrupt is lost by that, since none was taken.
_SHORTEST_REST_US = 4


class Overruns:
    """The overruns since the timers had the given reload values, of periods shorter than `safe_us`."""

    def __init__(self, reloads: Mapping[Period, int], safe_us: int) -> None:
        #: The timers that have overrun, each with its least reload value at that time.
        self.found: dict[Period, int] = {}
        self._safe_us = safe_us
        self._periods = {at & ~_SECURE_ALIAS: period for period in reloads for at in period.reloads}
        self._quick: dict[Period, int] = {}
        self._raised: set[bytes] = set()
        #: What `found` held when the core last showed that it runs.
        self._certain: dict[Period, int] = {}
        self._unread = b""
        for period, reload in reloads.items():
            if reload:
                self._note_reload(self._periods[period.reload & ~_SECURE_ALIAS], reload)

    def parse(self, data: bytes) -> None:
        text, _, self._unread = (self._unread + data).rpartition(b"\n")
        for address, value, line in _EVENT.findall(text):
            if line:
                self._note_raised(line)
                continue
            period = self._periods.get(int(address, 16) & ~_SECURE_ALIAS) if address else None
            if period:
                self._note_reload(period, int(value, 16))
            if self.found:
                is_rest = period in self.found and period not in self._certain and period not in self._quick
                if period and is_rest and period.is_quicker(self.found[period], _SHORTEST_REST_US):
                    del self.found[period]
                self._certain = dict(self.found)
            self._raised.clear()

    def clear(self) -> None:
        self.found, self._certain = {}, {}

    def _note_reload(self, period: Period, reload: int) -> None:
        if reload and period.is_quicker(reload, self._safe_us):
            self._quick[period] = reload
        else:
            self._quick.pop(period, None)

    def _note_raised(self, line: bytes) -> None:
        if line in self._raised:
            for period, reload in self._quick.items():
                if line.startswith(b"set") == (period.reload >= cortex_m.SYSTEM_SPACE):
                    self.found[period] = min(reload, self.found.get(period, reload))
        self._raised.add(line)
