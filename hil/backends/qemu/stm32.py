"""Keeps firmware from seeing how QEMU counts the STM32's TIM2 to TIM5.

QEMU counts them at 1 GHz, also while they are stopped, and past ARR. Their period grows with its uptime, and
they have no flag but UIF, which only the interrupt sets. Their other registers are plain storage.

So firmware may set them up and start them. Watchpoints refuse a read of CNT, and one of SR once the timer has
been started. QEMU's interrupt is cut off, and the firmware runs only until the chip could raise its first.
That holds for pure functions too: what a handler would have done meanwhile, a test can see in many ways.

Each stop takes time from the firmware. So ARR and CNT go unwatched on a timer that is set again and again, as
for a tone or a stepper motor, and its first event is then taken to be due.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from hil.arch import cortex_m
from hil.backends.gdbremote.breakpoints import ServerBreakpoints, Watch
from hil.backends.qemu.core import OwnCore
from hil.backends.qemu.emulator import Emulator
from hil.backends.qemu.timers import Stm32Timer, Writes, bit_band_alias, rewire, wire
from hil.errors import Unsupported

_CEN, _UDIS, _URS, _OPM, _DIR_AND_CMS = 0x01, 0x02, 0x04, 0x08, 0x70  # of CR1
_UPDATE, _OTHER_EVENTS = 0x01, 0x5E  # of DIER, SR and EGR
_SMS_AND_ECE = 0x4007  # of SMCR
_FASTEST_MHZ = 84
_MOST_STEPS = 16
_WRITES_BEFORE_RESTLESS = 16
_OFTEN_US = 1000  # between two writes, on average
_WAY_OUT = (
    "use the target sim-stm32f429, mock the function that uses that timer, or choose an earlier `ready`"
)


@dataclass
class _Use:
    """What the chip would hold of a timer, and QEMU does not."""

    wire: tuple[str, str]
    #: In effect since the last update event.
    prescaler: int = 0
    top: int = 0xFFFFFFFF
    count: int = 0
    started_us: int | None = None
    #: The earliest time of its first event.
    due_us: float = math.inf
    is_counting: bool = False
    may_have_flags: bool = False
    #: Whether that event would show without a read of CNT or SR.
    is_armed: bool = False
    #: The writes that have been followed since its start.
    writes: int = 0
    has_many_stops: bool = False

    @property
    def is_restless(self) -> bool:
        return self.writes >= _WRITES_BEFORE_RESTLESS


class Stm32Timers:
    """The timers of one QEMU process. On other machines there are none. All this needs a halted core."""

    def __init__(
        self, emulator: Emulator, core: OwnCore, traps: ServerBreakpoints, timers: Sequence[Stm32Timer]
    ) -> None:
        self._emulator, self._core, self._traps, self._timers = emulator, core, traps, timers
        self._uses: dict[Stm32Timer, _Use] = {}
        self.watches: frozenset[Watch] = frozenset()
        self._watch()

    def came_out_of_reset(self) -> None:
        uses, self._uses = self._uses, {}
        for use in uses.values():
            wire(self._emulator.qmp, *use.wire)
        self._watch()

    def follows(self, watch: Watch) -> bool:
        """Whether it is on a register of a timer that has been adopted."""
        return watch in self.watches and self._timer_at(watch.address, 1) in self._uses

    def has_many_stops(self) -> bool:
        """Whether a handler makes writes that are still followed, so often that their stops must be short."""
        return any(use.has_many_stops for use in self._uses.values())

    def first_event(self) -> tuple[float, Unsupported] | None:
        """The time up to which the firmware may run, and why."""
        armed = [(use.due_us, timer.base) for timer, use in self._uses.items() if use.is_armed]
        if not armed:
            return None
        due_us, base = min(armed)
        return due_us, self._refusal("the firmware relies on an interrupt or a single pulse of", base)

    def find_unused(self, address: int, size: int) -> int | None:
        """The base of the timer, if this is the first access to one."""
        timer = self._timer_at(address, size)
        return None if timer is None or timer in self._uses else timer.base

    def adopt(self, base: int) -> None:
        timer = next(it for it in self._timers if it.base == base)
        self._uses[timer] = _Use(rewire(self._emulator.qmp, timer, ""))
        self._write(timer, [(timer.ARR, timer.most)])  # as the chip's reset leaves it
        self._watch()

    def check_read(self, address: int, size: int) -> None:
        for timer in self._timers:
            if _reaches(address, size, timer.base + timer.CNT):
                raise self._refusal("cannot read CNT of", timer.base)
            use = self._uses.get(timer)
            if use and use.started_us is not None and _reaches(address, size, timer.base + timer.SR):
                raise self._refusal("cannot read SR of", timer.base)

    def note_write(self, address: int, size: int) -> bool:
        """Follow a write that has been made. False if it was to no such timer."""
        if (timer := self._timer_at(address, size)) is None:
            return False
        use, now_us = self._uses[timer], self._emulator.clock.now_us()
        control, events, top = (self._read(timer, at) for at in (timer.CR1, timer.EGR, timer.ARR))
        use.writes += use.started_us is not None and not use.is_armed
        if use.is_restless and use.started_us is not None:
            is_still_watched = not _reaches(address, size, timer.base + timer.CNT, timer.ARR + 4 - timer.CNT)
            is_often = now_us - use.started_us < use.writes * _OFTEN_US
            in_handler = bool(self._core.get("xpsr") & cortex_m.XPSR_IPSR)  # else no interrupt waits for it
            use.has_many_stops = is_still_watched and is_often and in_handler
            use.may_have_flags = True
            self._watch()
        use.may_have_flags |= bool(events & _OTHER_EVENTS) or (use.is_counting and now_us >= use.due_us)
        if _reaches(address, size, timer.base + timer.CNT):
            use.count = max(use.count, self._read(timer, timer.CNT))
        if events:
            self._write(timer, [(timer.EGR, 0)])
        if events & _UPDATE and not control & _UDIS:
            use.prescaler, use.top, use.count = self._read(timer, timer.PSC), top, 0
            if not control & _URS and use.started_us is None:
                self._set_update_flag(timer, now_us)
            use.may_have_flags |= not control & _URS and use.started_us is not None

        is_slave, wanted = self._read(timer, timer.SMCR) & _SMS_AND_ECE, self._read(timer, timer.DIER)
        use.is_counting = bool(control & _CEN or is_slave)
        if use.started_us is None and (use.is_counting or use.may_have_flags or wanted & _UPDATE):
            use.may_have_flags |= bool(self._read(timer, timer.SR))
            use.started_us = now_us if use.is_counting or use.may_have_flags else None
        if use.started_us is not None:
            ticks = (min(top, use.top) & timer.most) + 1 - use.count
            if use.may_have_flags or is_slave or control & _DIR_AND_CMS or wanted & _OTHER_EVENTS:
                ticks = 0
            use.due_us = min(use.due_us, use.started_us + ticks * (use.prescaler + 1) / _FASTEST_MHZ)
        use.is_armed = bool(wanted & (_UPDATE | _OTHER_EVENTS)) and (use.is_counting or use.may_have_flags)
        use.is_armed |= use.is_counting and bool(control & _OPM)  # whose end clears CEN
        return True

    def _set_update_flag(self, timer: Stm32Timer, now_us: int) -> None:
        """As UG does on the chip. In QEMU only an expiry can."""
        kept = [(at, self._read(timer, at)) for at in (timer.CR1, timer.DIER, timer.PSC, timer.ARR)]
        self._write(timer, timer.start(1, now_us))
        for _ in range(_MOST_STEPS):
            if self._read(timer, timer.SR):
                break
            self._core.step_to_deadline()
        self._write(timer, kept)

    def _refusal(self, what: str, base: int) -> Unsupported:
        return Unsupported(
            f"{what} TIM{2 + (base - 0x40000000) // Stm32Timer.SIZE} at {base:#010x}, which QEMU's "
            f"{self._core.target.qemu.machine} counts at 1 GHz, with a period that grows with QEMU's uptime; "
            + _WAY_OUT
        )

    def _timer_at(self, address: int, size: int) -> Stm32Timer | None:
        return next((it for it in self._timers if _reaches(address, size, it.base, it.SIZE)), None)

    def _watch(self) -> None:
        watches = set()
        for timer in self._timers:
            # A stop names a watchpoint by its address, so the two on CNT begin at different bytes.
            writes = [(timer.CR1, timer.SR), (timer.EGR, 4)]
            if not (timer in self._uses and self._uses[timer].is_restless):
                writes += (timer.CNT + 1, 3), (timer.ARR, 4)
            spans = [Watch(at, size) for at, size in writes]
            spans += [Watch(at, 4, reads=True, writes=False) for at in (timer.SR, timer.CNT)]
            # The first access is watched by a range that differs from the alarm's, which has its own life.
            for span in spans if timer in self._uses else [Watch(0, timer.SIZE - 4, reads=True)]:
                at = timer.base + span.address
                watches.add(span._replace(address=at))
                watches.add(span._replace(address=bit_band_alias(at), size=32 * span.size))
        if watches != self.watches:
            self._traps.set_our_watches(self._traps.our_watches - self.watches | watches)
            self.watches = frozenset(watches)

    def _read(self, timer: Stm32Timer, offset: int) -> int:
        return int.from_bytes(self._emulator.qtest.read(timer.base + offset, 4), "little")

    def _write(self, timer: Stm32Timer, writes: Writes) -> None:
        for offset, value in writes:
            self._emulator.qtest.write(timer.base + offset, value.to_bytes(4, "little"))


def _reaches(address: int, size: int, register: int, length: int = 4) -> bool:
    """Whether an access reaches that register, perhaps by its bit-band alias."""
    return -size < address - register < length or -size < address - bit_band_alias(register) < 32 * length
