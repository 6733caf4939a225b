"""The firmware's time in one QEMU process: the time since its reset, the pace and the alarm.

Everything here needs a halted core.
"""

from __future__ import annotations

from collections.abc import Callable

from hil.backends.gdbremote.breakpoints import ServerBreakpoints, Watch
from hil.backends.qemu.alarm import Alarm
from hil.backends.qemu.core import OwnCore
from hil.backends.qemu.emulator import Emulator
from hil.backends.qemu.machines import Machine
from hil.backends.qemu.pace import Pace
from hil.backends.qemu.timers import FirstUse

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
        self._is_old = emulator.qmp.major_version < 10
        self.pace = Pace(emulator, core, traps, machine, loses_ticks=self._is_old and self._is_on)
        self.alarm = Alarm(emulator, core, traps, self.pace, machine.spare_timers)
        self._first_use = FirstUse(traps, machine.timer_and_reset_registers if self._is_on else (), on_use)
        self._first_use.came_out_of_reset()
        self._reset_at_us = 0

    def came_out_of_reset(self) -> float | None:
        """Begin anew. Gives the time that the last boot has had, in seconds."""
        began_us = self._reset_at_us
        self.pace.came_out_of_reset()
        self._reset_at_us = self._clock.now_us(meanwhile=self._stop_watchdogs)
        self.alarm.came_out_of_reset(self._reset_at_us)
        self._first_use.came_out_of_reset()
        for address, _ in self._core.target.after_reset:
            self._first_use.note_write(address, 4)
        return (self._reset_at_us - began_us) / 1e6 if self._is_on else None

    def since_reset_s(self) -> float:
        self.pace.check_no_loss()
        self.alarm.check_timers()
        return (self._clock.now_us() - self._reset_at_us) / 1e6

    def set_alarm(self, duration_s: float) -> None:
        self._begin_timing()
        self.alarm.set(duration_s)

    def until_s(self, time_s: float) -> float:
        """The duration for an alarm at that time since the reset."""
        self._begin_timing()
        self.alarm.has_just_rung = False  # so that it counts from now
        return max(time_s - self.since_reset_s(), 0.0)

    def before_resume(self, has_run_freely: bool) -> None:
        self.alarm.has_just_rung = False
        is_untimed = self._is_on and not self.alarm.is_set and not self._first_use.is_pending
        if is_untimed and (has_run_freely or self.pace.is_stale):
            self.pace.follow_timers()

    def before_write(self, address: int, size: int) -> None:
        """The test is about to write to a device."""
        was_pending = self._first_use.is_pending
        self._first_use.note_write(address, size)
        is_watched = any(-it.size < it.address - address < size for it in self.pace.watches)
        self.pace.is_stale |= is_watched or was_pending != self._first_use.is_pending
        self.alarm.before_write(address, size)

    def give_way(self, watch: Watch) -> None:
        """Lift a watchpoint of the first use or of the alarm, at which the firmware has stopped."""
        if watch in self._first_use.watches:
            self._begin_timing()
            self.pace.follow_timers()
        else:
            self.alarm.give_way(watch.address)

    def _begin_timing(self) -> None:
        """Timers are about to be used. Our deadlines are whole microseconds, so where in one the firmware
        stands must not depend on earlier boots: a debug stop takes it to the next.
        """
        if self._first_use.is_pending:
            self._first_use.note()
            self._clock.tick(_ALIGNMENT, 1)
            self._core.step_to_deadline()
            self._clock.tick(_ALIGNMENT, None)

    def _stop_watchdogs(self) -> None:
        """Before QEMU 10 they count from reset on. A debug stop would jump to an expiry, minutes ahead, and
        after two of those one would reset the machine as soon as the firmware enabled it.
        """
        for period in self.pace.periods if self._is_old else ():
            if period.counts_disabled:
                self._emulator.qtest.write(period.reload, bytes(4))
