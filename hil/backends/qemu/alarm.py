"""A halt after a given span of virtual time, from a timer that the firmware does not use.

The timer's interrupt is wired to NMI; the device has a breakpoint on that handler, and undoes the exception.
A watchpoint gives the timer back as soon as the firmware touches it, and the rest of the span is a new *leg*
on another. So is what follows a change to one of the firmware's own timers, which may need another pace.

A debug stop moves time on to the next deadline, so a leg has one of its own just after the timer's. What a
run still takes too much or too little is made good in the next, so that many short runs add up.
"""

from __future__ import annotations

import contextlib
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from hil.arch import cortex_m
from hil.backends.gdbremote.breakpoints import ServerBreakpoints, Watch
from hil.backends.qemu.core import OwnCore
from hil.backends.qemu.emulator import Emulator
from hil.backends.qemu.machines import INSTRUCTION_NS
from hil.backends.qemu.pace import FINE_PACE_US, STEADY_PACE_US, Pace, short_stop_us
from hil.backends.qemu.timers import Period, SpareTimer, Writes, rewire, wire
from hil.errors import ArgumentError, Unsupported

_END = "hil-end"
_END_US = 2  # after the timer's expiry
_LONGEST_LEG_US = 10**9
_MOST_TICKS = 1 << 31
_JUMPS_PER_RUN = 1000
#: For this long after it has changed one timer, the firmware may change any without a stop.
_SETTLING_US, _SETTLING_PACE_US = 5_000, 5
#: A register that is written this often, as by a tickless kernel, gets a steady pace and no watchpoint.
_MOST_CHANGES = 3
#: How long stops stay short, for the writes to a device that follow a first.
_BURST_US = 10_000


@dataclass(frozen=True)
class _Leg:
    timer: SpareTimer
    undo: Writes
    wire: tuple[str, str] | None  # the timer's QOM path, and the input that it was wired to
    watches: frozenset[Watch]
    is_last: bool
    #: The time and the count of instructions at its start, if none of the firmware's timers counted.
    idle_start: tuple[int, int] | None
    #: Whether its pace keeps stops short.
    has_stops: bool


class Alarm:
    """The alarm of one QEMU process. Whatever begins a leg raises `Unsupported` when no timer is free."""

    def __init__(
        self,
        emulator: Emulator,
        core: OwnCore,
        traps: ServerBreakpoints,
        pace: Pace,
        timers: Sequence[SpareTimer],
    ) -> None:
        self._emulator, self._core, self._traps = emulator, core, traps
        self._pace, self._timers = pace, timers
        self._taken: set[SpareTimer] = set()
        self._handlers: frozenset[int] = frozenset()
        self._leg: _Leg | None = None
        self._end_us = self._duration_us = 0.0
        self._changes = Counter[int]()
        #: The span is over, and until `cancel` the core must not run.
        self.is_due = False
        #: True from the end of a span until the core runs otherwise.
        self.has_just_rung = False

    @property
    def is_set(self) -> bool:
        return self._leg is not None

    @property
    def has_rung(self) -> bool:
        """Whether the halted core has just taken our NMI."""
        return (
            self._leg is not None
            and self._core.get("pc") in self._handlers
            and self._core.get("xpsr") & cortex_m.XPSR_IPSR == cortex_m.NMI
            and bool(self._read(self._leg.timer, self._leg.timer.STATUS))
        )

    def came_out_of_reset(self, now_us: int) -> None:
        self._taken, self._changes, self.has_just_rung = set(), Counter(), False
        for timer in self._timers:
            self._write(timer, timer.finish_reset(now_us))

    def find_handlers(self, vector_tables: Iterable[int]) -> frozenset[int]:
        """The NMI handlers, which need breakpoints. A vector of 0 will do: the core stops before a fetch."""
        handlers = set()
        for table in vector_tables if self._leg else ():
            with contextlib.suppress(ArgumentError, Unsupported):
                handlers.add(self._core.read_word(table + 4 * cortex_m.NMI) & ~1)
        self._handlers = frozenset(handlers)
        return self._handlers

    def has_borrowed(self, address: int) -> bool:
        return self._leg is not None and self._leg.timer.contains(address)

    def before_write(self, address: int, size: int) -> None:
        """The test is about to write to a device, which no watchpoint will see."""
        if self._leg and any(-it.size < it.address - address < size for it in self._leg.watches):
            self.give_way(address)

    def set(self, duration_s: float) -> None:
        if not self._core.has_room_for_exception():
            sp = self._core.get("sp")
            raise Unsupported(f"QEMU cannot time a run of a core that has no stack: sp is {sp:#010x}")
        self._pace.unwatch()
        now_us = self._emulator.clock.now_us()
        self._duration_us = duration_s * 1e6
        self._end_us = (self._end_us if self.has_just_rung else now_us) + self._duration_us
        self.is_due = self.has_just_rung and self._end_us <= now_us  # the last run has taken this time too
        if not self.is_due:
            self.has_just_rung = False
            self._begin_leg(now_us)

    def cancel(self) -> None:
        leg, self._leg, self.is_due = self._leg, None, False
        if leg is not None:
            self._traps.set_our_watches(self._traps.our_watches - leg.watches)
            self._write(leg.timer, leg.undo)
            if leg.wire:
                wire(self._emulator.qmp, *leg.wire)
            self._emulator.clock.tick(_END, None)

    def acknowledge(self) -> None:
        """End the leg that has rung, once the core has left the NMI. The alarm stays set if time is left."""
        assert self._leg is not None
        is_over = self._leg.is_last
        self.cancel()
        self.is_due = self.has_just_rung = is_over
        if not is_over:
            self._begin_leg(self._emulator.clock.now_us())

    def give_way(self, address: int) -> None:
        """Begin a new leg, since the firmware is about to access what this leg's watchpoints cover."""
        leg, now_us = self._leg, self._emulator.clock.now_us()
        assert leg is not None
        if leg.idle_start:  # nothing could see this stop's jump, and so it does not count
            start_us, executed = leg.idle_start
            unused_us = (
                now_us - start_us - (self._emulator.clock.instructions() - executed) * INSTRUCTION_NS / 1000
            )
            self._end_us += min(max(unused_us, 0), self._pace.interval_us or 0)
        self.cancel()
        if leg.timer.contains(address):
            self._taken.add(leg.timer)
        self._changes[address] += 1
        self._begin_leg(now_us, is_settling=self._pace.loses_ticks)

    def shorten_next_stops(self) -> None:
        """A few long ones in a row would lose ticks, in a handler or a critical section."""
        if self._leg and not (self._leg.idle_start or self._leg.has_stops) and self._core.is_masked():
            self.cancel()
            self._begin_leg(self._emulator.clock.now_us(), has_stops=True)

    def _begin_leg(self, now_us: int, is_settling: bool = False, has_stops: bool = False) -> None:
        timer = self._find_timer()
        hz = timer.rate_hz(self._core.read_word, now_us)
        left_us = self._end_us - now_us
        leg_us = min(left_us, _SETTLING_US if is_settling else _LONGEST_LEG_US, _MOST_TICKS * 1e6 / hz)
        if has_stops:
            leg_us = min(leg_us, _BURST_US)
        ticks = max(round((leg_us - _END_US) * hz / 1e6), 1)

        periods = [period for period in self._pace.periods if not timer.contains(period.reload)]
        running = self._pace.running(periods)
        pace_us = max(round(min(self._duration_us, _LONGEST_LEG_US) / _JUMPS_PER_RUN), FINE_PACE_US)
        if has_stops:
            pace_us = short_stop_us(running)
        watches = {Watch(timer.base, timer.SIZE, reads=True)}
        unwatched = periods if is_settling else [it for it in periods if self._is_restless(it)]
        if unwatched and self._pace.loses_ticks:
            pace_us = min(pace_us, _SETTLING_PACE_US if is_settling else STEADY_PACE_US)
        watched = [it for it in periods if it not in unwatched and self._pace.loses_ticks]
        for period in watched:
            watches |= period.control_watches
            if period in running or not period.control:
                watches |= period.reload_watches
        self._pace.set(min([pace_us, *running.values()]), bool(unwatched), is_brief=is_settling)
        if not unwatched:
            self._pace.end_logging()

        undo = [*timer.STOP, *((offset, self._read(timer, offset)) for offset in timer.KEPT)]
        old_wire = None if timer.IS_WIRED_TO_NMI else rewire(self._emulator.qmp, timer, "nvic/NMI[0]")
        idle_start = None if running else (now_us, self._emulator.clock.instructions())
        self._leg = _Leg(timer, undo, old_wire, frozenset(watches), leg_us == left_us, idle_start, has_stops)
        self._emulator.clock.tick(_END, math.ceil(ticks * 1e6 / hz) + _END_US)
        self._write(timer, timer.start(ticks, now_us))
        self._traps.set_our_watches(self._traps.our_watches | watches)

    def _is_restless(self, period: Period) -> bool:
        watches = period.reload_watches | period.control_watches
        return any(self._changes[watch.address] >= _MOST_CHANGES for watch in watches)

    def _find_timer(self) -> SpareTimer:
        for timer in self._timers:
            if timer not in self._taken and not any(self._read(timer, offset) for offset in timer.IDLE):
                return timer
        raise Unsupported(
            f"QEMU's {self._core.target.qemu.machine} has no timer that hil knows and the firmware leaves "
            "free, so nothing can end a run in virtual time; use `run_until` or `console.expect`, or set "
            "`qemu: {icount: false}` to have all time follow the wall clock"
        )

    def _read(self, timer: SpareTimer, offset: int) -> int:
        if timer.protected:
            with self._core.secure():
                return self._core.read_word(timer.base + offset)
        return int.from_bytes(self._emulator.qtest.read(timer.base + offset, 4), "little")

    def _write(self, timer: SpareTimer, writes: Writes) -> None:
        write = self._core.write if timer.protected else self._emulator.qtest.write
        with self._core.secure() if timer.protected and writes else contextlib.nullcontext():
            for offset, value in writes:
                write(timer.base + offset, value.to_bytes(4, "little"))
