"""A timer of ours that does nothing, and keeps virtual time from jumping too far.

While the core sleeps, and at each debug stop, QEMU moves time on to the nearest deadline of any timer. Before
version 10 it also does so when an expired timer sets its next deadline, before it raises its interrupt: the
core then gets one interrupt for two periods. That happens only if no other deadline is nearer, so ours must
come at least as often as the firmware's quickest timer. It comes twice as often, since on a busy host QEMU
may run ours late, by up to its own interval. Each of ours costs about 20 us, so it cannot simply come very
often.

Watchpoints tell when a timer changes: ours outside a timed run, and the alarm's inside one. A stop takes
time from the firmware, so a timer that is set again and again, as by a tickless kernel, goes unwatched.
QEMU's log then shows whether it has overrun. If it has, and the core has slept, the run is refused. Without
that log any sleep is refused.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from hil.arch import cortex_m
from hil.backends.gdbremote.breakpoints import ServerBreakpoints, Watch
from hil.backends.qemu import overruns
from hil.backends.qemu.core import OwnCore
from hil.backends.qemu.emulator import Emulator
from hil.backends.qemu.machines import INSTRUCTION_NS, Machine
from hil.backends.qemu.timers import Period
from hil.errors import ArgumentError, Unsupported

_TICKER = "hil-pace"
_LONGEST_US = 10**9
_TICKS_PER_PERIOD = 2
_SHORT_STOP_US = 25
_STOPS_PER_HANDLER = 8
FINE_PACE_US = 10
#: No timer is quicker than this, in which the core runs eight instructions.
_SAFE_PACE_US = 1
#: Once the firmware has written to its timers a few times.
STEADY_PACE_US = 100
_WRITES_BEFORE_STEADY = 4
#: Until then, while a timer counts: the most that the stop at a watchpoint may take from it.
_WATCHING_US = 10_000
_MOST_WRITES_TO_A_TIMER = 8
_NON_SECURE_CPUID = cortex_m.CPUID + cortex_m.NON_SECURE_ALIAS
_NON_SECURE_RVR = cortex_m.SYST_RVR + cortex_m.NON_SECURE_ALIAS
_ROUNDING_US = 1  # of the clock


def short_stop_us(running: Mapping[Period, int]) -> int:
    """A pace at which a handler's stops together take less than any period. It takes `Pace.running`."""
    return max(min([FINE_PACE_US, *(safe_us // _STOPS_PER_HANDLER for safe_us in running.values())]), 1)


class Pace:
    """The pace of one QEMU process."""

    def __init__(
        self, emulator: Emulator, core: OwnCore, traps: ServerBreakpoints, machine: Machine, loses_ticks: bool
    ) -> None:
        self.periods = machine.periods
        self.loses_ticks = loses_ticks
        #: Outside a timed run: whether to tick so often that a debug stop costs the firmware little time.
        self.shortens_stops = False
        #: Whether QEMU has deadlines that are no timer's of the firmware, to which a stop would jump.
        self.has_stray_deadlines = False
        #: Whether the firmware meets our watchpoints so often that longer stops would starve it.
        self.has_many_stops = False
        self.watches: frozenset[Watch] = frozenset()
        #: Whether the next run that is not timed must begin with `follow_timers`.
        self.is_stale = False
        self._writes = Counter[Period]()
        #: While a timer is unwatched: `_idle_us` at the start, and what the log shows, if we have that.
        self._idle_start_us: float | None = None
        self._overruns: overruns.Overruns | None = None
        #: Without the log: whether a call has ended that has yet to be looked at, or has just been.
        self._has_answer = self._is_answer_clear = False
        self._loss: Unsupported | None = None
        self._has_trustzone = machine.has_trustzone
        #: The Secure SysTick's, which cannot be read while the core is Non-secure.
        self._secure_reload = 0
        self._meter_reloads = machine.meter_reloads
        self._traps = traps
        self._clock, self._log, self._qtest = emulator.clock, emulator.log, emulator.qtest
        self._core = core

    @property
    def interval_us(self) -> int | None:
        return self._clock.interval_us(_TICKER)

    @property
    def needs_halt(self) -> bool:
        """Whether a running core should be halted for `look_for_loss` and `check_no_loss`."""
        return bool(self._loss or self._has_answer or (self._overruns and self._overruns.found))

    def holds_answer(self) -> bool:
        """Whether the answer to a call, which ends without a stop, must wait for such a halt."""
        if self._overruns is None and self._idle_start_us is not None:
            self._has_answer, self._is_answer_clear = not self._is_answer_clear, False
        return self.needs_halt

    def came_out_of_reset(self) -> None:
        self.shortens_stops, self.has_stray_deadlines, self._loss = False, False, None
        self._secure_reload, self.has_many_stops = 0, False
        self.unwatch()
        self.set(None)
        self.end_logging()

    def end_logging(self) -> None:
        """With all timers watched. `set` leaves the log on, since to switch it takes longer than a call."""
        self._log.follow_events((), None)

    def set(self, interval_us: int | None, has_unwatched: bool = False, is_brief: bool = False) -> None:
        """`has_unwatched` if a timer may change without a stop. A brief span can afford any pace."""
        self._idle_start_us = self._overruns = None
        self._has_answer = self._is_answer_clear = False
        if has_unwatched and interval_us and self.loses_ticks:
            reloads = {period: reload for period, reload, _ in self._read(self.periods)}
            # Any quicker, and the log tells.
            steady = self.periods[0].hz * _TICKS_PER_PERIOD * STEADY_PACE_US // 10**6
            self._secure_reload = min(self._secure_reload or steady, steady)
            if self._log.follow_events(overruns.EVENTS, self._parse):
                self._overruns = overruns.Overruns(reloads, _TICKS_PER_PERIOD * interval_us)
            else:  # a sleep that is shorter than the pace cannot be told from a stop
                interval_us = _SAFE_PACE_US if is_brief else min(interval_us, FINE_PACE_US)
            if interval_us > _SAFE_PACE_US:
                self._idle_start_us = self._idle_us()
        if interval_us != self.interval_us:
            self._clock.tick(_TICKER, interval_us)

    def running(self, periods: Sequence[Period]) -> dict[Period, int]:
        """The timers that count, each with the longest interval that loses none of its interrupts."""
        return {
            period: max(min(period.length_us(reload) // _TICKS_PER_PERIOD, _LONGEST_US), 1)
            if self.loses_ticks and reload and control & period.interrupts
            else _LONGEST_US
            for period, reload, control in self._read(periods)
            if control & period.enable and (reload or period.control)
        }

    def follow_timers(self) -> None:
        """Set the pace for a run that is not timed."""
        self._writes.clear()
        self._adapt(self.periods)

    def note_write(self, watch: Watch) -> None:
        """The firmware has written what `watches` cover."""
        address = watch.address
        period = next(it for it in self.periods if watch in it.reload_watches | it.control_watches)
        # A watchdog may be fed that way, and a stop could take it past an expiry.
        self._writes[period] += _MOST_WRITES_TO_A_TIMER if period.counts_disabled else 1
        if address in self._meter_reloads and self._core.read_word(address) == self._meter_reloads[address]:
            self._adapt(())  # a stop would add to its count
        else:
            self._adapt([it for it in self.periods if self._writes[it] < _MOST_WRITES_TO_A_TIMER])

    def unwatch(self) -> None:
        self._watch(frozenset())

    def look_for_loss(self) -> None:
        """At a stop, with the log read: note whether an unwatched timer may have lost an interrupt."""
        self._has_answer, self._is_answer_clear = False, self._has_answer
        log, start_us = self._overruns, self._idle_start_us
        if start_us is None or (log and not log.found):
            return
        self._idle_start_us = self._idle_us()
        idle_us = self._idle_start_us - start_us
        if log is None:
            if idle_us > FINE_PACE_US + _ROUNDING_US:  # this stop has taken less
                self._loss = Unsupported(
                    "QEMU before version 10 may have lost interrupts: the core has slept while the firmware "
                    "kept setting a timer, which hil can follow only in QEMU's log. Take -d, -D and -trace "
                    "out of qemu.args, and use a QEMU that was built with the `log` trace backend; or use "
                    "QEMU 10 or later, or a sim target"
                )
            return
        assert self.interval_us is not None
        clock_hz, safe_us = self._core.clock_hz(), _TICKS_PER_PERIOD * self.interval_us
        for period, reload in log.found.items():
            period = replace(period, hz=int(min(period.hz, clock_hz)))  # `hz` may be only a bound
            # With each interrupt that is lost, the core sleeps for a whole period.
            if period.is_quicker(reload, min(safe_us, idle_us + _ROUNDING_US)):
                self._loss = Unsupported(
                    f"QEMU before version 10 may have lost interrupts of the timer at {period.reload:#010x}: "
                    f"the firmware has set it to over {1000 / safe_us:.3g} kHz where hil could not "
                    "follow it, and the core has slept. Use QEMU 10 or later, or a sim target; or keep the "
                    "core out of WFI"
                )
        log.clear()

    def check_stops_can_be_short(self) -> None:
        """Note a loss if a timer is so quick that a handler's stops may outlast its period at any pace."""
        if any(safe_us < _STOPS_PER_HANDLER for safe_us in self.running(self.periods).values()):
            self._loss = Unsupported(
                "QEMU may have lost interrupts of a timer that runs at over 50 kHz: a handler or a critical "
                "section has set one of TIM2 to TIM5, and each such write is a stop. Use the target "
                "sim-stm32f429"
            )

    def check_no_loss(self) -> None:
        """Raise, once, what `look_for_loss` has found."""
        loss, self._loss = self._loss, None
        if loss:
            raise loss

    def _parse(self, data: bytes) -> None:
        if self._overruns:
            self._overruns.parse(data)

    def _idle_us(self) -> float:
        """The time that the core has spent in sleeps and stops."""
        return self._clock.now_us() - self._clock.instructions() * INSTRUCTION_NS / 1000

    def _read(self, periods: Sequence[Period]) -> Iterator[tuple[Period, int, int]]:
        """The timers, which include SysTick, each with its reload value and its control register."""
        addresses = [at for period in periods for at in (period.reload, period.control) if at]
        if self._has_trustzone:
            addresses.remove(_NON_SECURE_RVR)  # which some builds of QEMU refuse to read
            addresses.append(_NON_SECURE_CPUID)
        words = dict(zip(addresses, self._core.client.read_words(addresses), strict=True))
        for address, word in words.items():
            if word is None:
                with contextlib.suppress(ArgumentError, Unsupported):
                    words[address] = self._core.read_word(address)
        if self._has_trustzone:
            if words[_NON_SECURE_CPUID]:
                self._secure_reload = words[cortex_m.SYST_RVR] or 0
            words[cortex_m.SYST_RVR] = self._secure_reload
            words[_NON_SECURE_RVR] = int.from_bytes(self._qtest.read(cortex_m.SYST_RVR, 4), "little")
        for period in periods:
            control = (words[period.control] or 0) if period.control else period.enable | period.interrupts
            yield period, period.effective(words[period.reload] or 0, control), control

    def _adapt(self, watched: Sequence[Period]) -> None:
        running = self.running(self.periods) if self.loses_ticks or self.shortens_stops else {}
        unwatched = [it for it in self.periods if it not in watched]
        self.is_stale = bool(unwatched) or self._writes.total() >= _WRITES_BEFORE_STEADY
        is_steady = self.is_stale or self.has_stray_deadlines
        longest_us = STEADY_PACE_US if is_steady else _WATCHING_US
        if running or is_steady:
            longest_us = _SHORT_STOP_US if self.shortens_stops else longest_us
            longest_us = short_stop_us(running) if self.has_many_stops else longest_us
            self.set(min([longest_us, *running.values()]), bool(unwatched))
        else:
            self.set(None)
        watched = watched if self.loses_ticks else ()
        # A stop before a watchdog is enabled would take it past an expiry that nobody sees.
        controls = [it.control_watches for it in watched if not it.counts_disabled]
        self._watch(frozenset().union(*controls, *(it.reload_watches for it in watched)))

    def _watch(self, watches: frozenset[Watch]) -> None:
        if watches != self.watches:
            self._traps.set_our_watches(self._traps.our_watches - self.watches | watches)
            self.watches = watches
