"""The firmware's time in one QEMU process: the time since its reset, the pace and the alarm.

Everything here needs a halted core.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from hil.backends.gdbremote.breakpoints import ServerBreakpoints, Watch
from hil.backends.qemu.alarm import Alarm
from hil.backends.qemu.core import OwnCore
from hil.backends.qemu.emulator import Emulator
from hil.backends.qemu.machines import Machine
from hil.backends.qemu.pace import Pace
from hil.backends.qemu.stm32 import Stm32Timers
from hil.backends.qemu.timers import FirstUse, Stm32Timer
from hil.backends.qemu.watchdogs import StoppedWatchdogs
from hil.errors import Unsupported

_ALIGNMENT = "hil-align"


class VirtualTime:
    def __init__(
        self,
        emulator: Emulator,
        core: OwnCore,
        traps: ServerBreakpoints,
        machine: Machine,
        on_use: Callable[[bool], None],
    ) -> None:
        """`on_use` is told whether the firmware may have used a timer, or asked for a reset."""
        self._emulator, self._clock, self._core = emulator, emulator.clock, core
        self._is_on = core.target.qemu.icount
        is_old = emulator.qmp.major_version < 10
        self.pace = Pace(emulator, core, traps, machine, loses_ticks=is_old and self._is_on)
        self.alarm = Alarm(emulator, core, traps, self.pace, machine.spare_timers)
        counting = [period.reload for period in machine.periods if period.counts_disabled and is_old]
        self._watchdogs = StoppedWatchdogs(emulator.qtest, traps, counting)
        miscounted = [timer for timer in machine.spare_timers if isinstance(timer, Stm32Timer)]
        self.stm32 = Stm32Timers(emulator, core, traps, miscounted)
        #: Why the firmware may run only until the alarm rings, which is then set for nothing else.
        self._limit: Unsupported | None = None
        self._first_use = FirstUse(traps, machine.timer_and_reset_registers if self._is_on else (), on_use)
        self._first_use.came_out_of_reset()
        self._reset_at_us = 0

    @property
    def may_be_in_use(self) -> bool:
        """Whether time is virtual, and the firmware may have started a timer."""
        return self._is_on and not self._first_use.is_pending

    def came_out_of_reset(self) -> float | None:
        """Begin anew. Gives the time that the last boot has had, in seconds."""
        began_us = self._reset_at_us
        self.pace.came_out_of_reset()
        self.stm32.came_out_of_reset()
        self._reset_at_us = self._clock.now_us(meanwhile=self._watchdogs.stop)
        self._watchdogs.watch()
        self.alarm.came_out_of_reset(self._reset_at_us)
        self._first_use.came_out_of_reset()
        for address, _ in self._core.target.after_reset:
            self._first_use.note_write(address, 4)
            self._release_watchdog(self._watchdogs.find(address, 4, is_write=True))
        return (self._reset_at_us - began_us) / 1e6 if self._is_on else None

    def since_reset_s(self) -> float:
        self.pace.check_no_loss()
        return (self._clock.now_us() - self._reset_at_us) / 1e6

    def lift_limit(self) -> None:
        self._limit = None

    def cancel_alarm(self) -> None:
        if self._limit is None:
            self.alarm.cancel()

    def check_limit(self) -> None:
        """Refuse to go on once the chip would have had an event of an STM32 timer."""
        if self._limit and not self.alarm.is_set:
            raise Unsupported(*self._limit.args)

    def set_alarm(self, duration_s: float) -> None:
        if self._limit:
            raise Unsupported(*self._limit.args)
        self._begin_timing()
        self.alarm.set(duration_s)

    def until_s(self, time_s: float) -> float:
        """The duration for an alarm at that time since the reset."""
        self._begin_timing()
        self.alarm.has_just_rung = False  # so that it counts from now
        return max(time_s - self.since_reset_s(), 0.0)

    def before_resume(self, has_run_freely: bool) -> None:
        self.alarm.has_just_rung = False
        is_untimed = self.may_be_in_use and not self.alarm.is_set
        if is_untimed and (has_run_freely or self.pace.is_stale):
            self.pace.follow_timers()

    def before_write(self, address: int, size: int) -> None:
        """The test is about to write to a device."""
        was_pending = self._first_use.is_pending
        self._first_use.note_write(address, size)
        is_watched = any(-it.size < it.address - address < size for it in self.pace.watches)
        self.pace.is_stale |= is_watched or was_pending != self._first_use.is_pending
        self.alarm.before_write(address, size)
        self._release_watchdog(self._watchdogs.find(address, size, is_write=True))
        self._adopt(address, size)

    def before_read(self, address: int, size: int) -> None:
        """The test is about to read from a device, or the firmware from an STM32 timer."""
        self._release_watchdog(self._watchdogs.find(address, size, is_write=False))
        self._adopt(address, size)
        self.stm32.check_read(address, size)

    def after_write(self, address: int, size: int) -> bool:
        """The test has written to a device, or the firmware to an STM32 timer. True if the limit changes."""
        if not self.stm32.note_write(address, size):
            return False
        event, is_timed = self.stm32.first_event(), self.alarm.is_set and self._limit is None
        if event is None and self._limit is None:
            self._shorten_stops()
            return False
        self.alarm.cancel()
        self.alarm.has_just_rung = False
        due_us, self._limit = event or (0, None)
        if self._limit is None:
            self.pace.follow_timers()
        elif self._is_on and not is_timed and (left_us := due_us - self._clock.now_us()) > 0:
            with contextlib.suppress(Unsupported):  # no timer is free, and so the limit has been reached
                self.alarm.set(left_us / 1e6)
        return True

    def give_way(self, watch: Watch) -> None:
        """Lift a watchpoint of a first use or of the alarm, at which the firmware has stopped."""
        if watch in self._first_use.watches:
            self._begin_timing()
            self.pace.follow_timers()
        elif watch in self._watchdogs.watches:
            self._release_watchdog(watch)
        elif not self._adopt(watch.address, 1):
            self.alarm.give_way(watch.address)

    def _adopt(self, address: int, size: int) -> bool:
        """Hand an STM32 timer over to the firmware, at the first access. False for any other access."""
        if (base := self.stm32.find_unused(address, size)) is None:
            return False
        if self.alarm.has_borrowed(base):
            self.alarm.give_way(base)
        self.stm32.adopt(base)
        self._note_stray_deadline()
        return True

    def _shorten_stops(self) -> None:
        """After a write to an STM32 timer, which seldom comes alone."""
        if is_held_up := self._core.holds_up_interrupt():
            self.pace.check_stops_can_be_short()
        has_many = is_held_up or self.stm32.has_many_stops()
        if has_many != self.pace.has_many_stops:
            self.pace.has_many_stops = has_many
            if self._is_on and not self.alarm.is_set:
                self.pace.follow_timers()
        self.alarm.shorten_next_stops()

    def _begin_timing(self) -> None:
        """Timers are about to be used. Our deadlines are whole microseconds, so where in one the firmware
        stands must not depend on earlier boots: a debug stop takes it to the next.
        """
        if self._first_use.is_pending:
            self._first_use.note()
            self._clock.tick(_ALIGNMENT, 1)
            self._core.step_to_deadline()
            self._clock.tick(_ALIGNMENT, None)

    def _release_watchdog(self, watch: Watch | None) -> None:
        if watch is None:
            return
        if self.alarm.has_borrowed(watch.address):
            self.alarm.give_way(watch.address)
        if self._watchdogs.release(watch):
            self._first_use.note()
            self._note_stray_deadline()

    def _note_stray_deadline(self) -> None:
        self.pace.has_stray_deadlines = True
        if self._is_on and not self.alarm.is_set:
            self.pace.follow_timers()
