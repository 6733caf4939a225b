"""Metering one request: the host's half of `runtime/meter.c`.

The runtime counts each call and judges it against the budget when it ends. The host picks the counter, stops
a call that never ends, and accounts for what the runtime cannot see: a counter that wrapped, or a mock.

On an emulator the runtime asks the host for the exact instruction count, since a timer would include sleep
and the jump in virtual time at each debug stop. Batches cannot afford two stops a case, and use a timer.
"""

from __future__ import annotations

import contextlib
import enum
import struct
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from hil.backends import cortex_m
from hil.backends.base import Counter, DebugDevice
from hil.device import wire
from hil.device.flow import Derailed, Why
from hil.errors import BudgetExceeded, Unsupported

if TYPE_CHECKING:
    from hil.device.session import Session


class _Source(enum.IntEnum):
    NANOSECONDS = 1
    ASK_HOST = 2
    DWT = 3
    SYSTICK = 4
    CMSDK_TIMER = 5


_REPLY = struct.Struct("<QIII4x")  # total, sequence, wrapped, stack bytes
_SETTINGS = struct.Struct("<24xQ7I20x")  # limit, source, timer, watchdog, its ticks, units, ticks, paint
METER_SIZE = _SETTINGS.size
_SEQUENCE_OFFSET, _CALIBRATION_OFFSET = 8, 60
_WDOG_CONTROL, _WDOG_INTCLR, _WDOG_LOCK = 0x8, 0xC, 0xC00
#: Instructions between arming the watchdog and the kernel's first one, and then some.
_WATCHDOG_SLACK = 200
#: The counter's period in ticks, and the fastest clock that it may have.
_RANGES = {_Source.DWT: (1 << 32, 1.2e9), _Source.SYSTICK: (1 << 24, 2e8), _Source.CMSDK_TIMER: (1 << 32, 0)}


def _counter_of(session: Session) -> Counter:
    debug = session.core.debug
    if debug is None or debug.counter is None:
        raise Unsupported(
            f"{session.core.backend.target.name} has no counter to measure or bound calls with "
            "(on QEMU that takes the qemu backend, with icount on)"
        )
    return debug.counter


def unit_of(session: Session) -> str:
    return _counter_of(session).unit


class Meter:
    def __init__(self, limit: int | None, *, stack: bool) -> None:
        self.count = self.stack_bytes = 0
        self.unit = ""
        self._limit = limit
        self._paints = stack
        self._source = _Source.NANOSECONDS
        self._excluded = 0  # instructions that ran on behalf of mocks
        self._held_at: int | None = None  # the count stands still during one
        self._call_began = 0
        self._seen = self._since_seen = self._longest = self._last_reading = 0
        self._polled_at = self._longest_gap_s = 0.0
        self._doubt = ""

    @contextlib.contextmanager
    def running(self, session: Session, op: wire.Op) -> Iterator[int]:
        """Around the run, on a prepared and halted core. Yields the address for the request's header."""
        self._session, self._debug, self._counter = session, session.core.flow.debug, _counter_of(session)
        self.unit = self._counter.unit
        is_batch = op in (wire.Op.MAP, wire.Op.LAUNCH)
        with contextlib.ExitStack() as stack:
            settings = self._choose(is_batch, stack)
            self._address = session.arena.take(len(settings), "the meter")
            stack.callback(session.arena.heap.give, self._address, len(settings))
            # Asking the host is exact, and slow enough to be worth calibrating only once.
            memo, key = session.firmware.memo, ("calibration", self._source, self._has_watchdog)
            known = memo.get(key) if self._source is _Source.ASK_HOST else None
            if isinstance(known, bytes):
                settings = settings[:_CALIBRATION_OFFSET] + known
            session.memory.write(self._address, settings)
            pollers = session.core.flow.pollers
            pollers.append(self._poll)
            stack.callback(pollers.remove, self._poll)
            session.timing.current = self
            stack.callback(setattr, session.timing, "current", None)
            self._call_began = began = self._debug.executed() or 0
            self._polled_at = time.monotonic()
            try:
                yield self._address
            except BaseException:
                session.timing.record(None)
                raise
            reply = session.memory.read(self._address, len(settings))
            memo[key] = reply[_CALIBRATION_OFFSET:]
            self._read_reply(reply, is_batch, began)
            session.timing.record(None if self._doubt else self.count)

    @contextlib.contextmanager
    def interrupted(self) -> Iterator[None]:
        """Around a mock or a callback."""
        if self._source is not _Source.ASK_HOST:
            raise Unsupported(
                "the call reached a mock or a Python callback, across which this target cannot count; "
                "measure or bound a single call on QEMU, or one that does not reach Python"
            )
        outer, self._held_at = self._held_at, self._executed()
        # Calls that Python makes meanwhile run below this one, where they would spoil the paint.
        memory, bottom = self._session.memory, self._session.core.workspace.stack.origin
        below = self._debug.read_registers(["sp"])["sp"] - bottom if self._paints else 0
        paint = memory.read(bottom, below) if 0 < below <= self._session.core.workspace.stack.size else b""
        yield
        if paint:
            memory.write(bottom, paint)
        self._excluded = (self._debug.executed() or 0) - self._held_at
        self._held_at = outer

    def conclude(self, describe: Callable[[], str]) -> None:
        if self._doubt:
            raise Unsupported(f"{describe()} cannot be counted: {self._doubt}")
        if self._limit is not None and self._longest > self._limit:
            raise self.exceeded(describe())

    def exceeded(self, what: str) -> BudgetExceeded | Unsupported:
        if self._doubt:
            return Unsupported(f"{what} cannot be held to its budget: {self._doubt}")
        took = f": it took {self.count}" if self._calls == 1 else ""
        return BudgetExceeded(f"{what} {self._over_budget()}{took}, and had returned by then")

    def _over_budget(self) -> str:
        return f"exceeded its budget of {self._limit} {self._counter.unit}"

    def _choose(self, is_batch: bool, stack: contextlib.ExitStack) -> bytes:
        counter, debug, core = self._counter, self._debug, self._session.core
        units = ticks = 1
        watchdog = watchdog_ticks = 0
        if not core.levels[-1].privileged or (self._paints and not core.levels[-1].on_our_stack):
            raise Unsupported(
                "calls cannot be measured where the firmware is stopped; choose an earlier `ready`"
            )
        if counter.unit == "cycles":
            self._source = _cycle_counter(debug)
        elif counter.unit == "instructions":
            self._source, hz = self._timer() if is_batch else (_Source.ASK_HOST, 0)
            if hz:
                units, ticks = 10**9, hz * counter.instruction_ns
            else:
                stack.enter_context(
                    core.breakpoints.trapping(core.workspace.address_of("hil_ask_count"), self._tell)
                )
            if (
                self._limit is not None
                and counter.watchdog
                and not debug.read_word(counter.watchdog + _WDOG_CONTROL)
            ):
                nanoseconds = (self._limit + _WATCHDOG_SLACK) * counter.instruction_ns
                watchdog_ticks = nanoseconds * counter.watchdog_hz // 10**9 + 2
                if watchdog_ticks < 1 << 32:
                    watchdog = counter.watchdog
                    handler = debug.read_word(debug.read_word(cortex_m.VTOR) + 4 * cortex_m.NMI) & ~1
                    stack.enter_context(core.breakpoints.trapping(handler, self._on_nmi))
        self._ticks_per_unit, self._has_watchdog = ticks / units, bool(watchdog)
        limit = (1 << 64) - 1 if self._limit is None else self._limit
        timing = (watchdog, watchdog_ticks if watchdog else 0, units // 1000 or 1, ticks // 1000 or 1)
        return _SETTINGS.pack(limit, self._source, counter.timer or 0, *timing, self._paints)

    def _timer(self) -> tuple[_Source, int]:
        """One that the firmware is not using, and that cannot wrap within the budget."""
        counter = self._counter
        for source, control, hz in (
            (_Source.CMSDK_TIMER, counter.timer, counter.timer_hz),
            (_Source.SYSTICK, cortex_m.SYST_RVR, counter.systick_hz),
        ):
            ticks_needed = (self._limit or 0) * counter.instruction_ns * hz // 10**9
            if (
                control
                and hz
                and 2 * ticks_needed < _RANGES[source][0]
                and not self._debug.read_word(control)
            ):
                return source, hz
        return _Source.ASK_HOST, 0

    def _executed(self) -> int:
        return (self._debug.executed() or 0) - self._excluded if self._held_at is None else self._held_at

    def _tell(self) -> None:
        self._call_began = count = self._executed()
        link = self._debug.read_registers(["lr"])["lr"]
        self._debug.write_registers({"r0": count & 0xFFFFFFFF, "r1": count >> 32, "pc": link & ~1})

    def _on_nmi(self) -> None:
        debug, watchdog = self._debug, self._counter.watchdog
        assert self._limit is not None and watchdog is not None
        if debug.read_registers(["xpsr"])["xpsr"] & cortex_m.XPSR_IPSR != cortex_m.NMI:
            raise Derailed(Why.HALTED)  # another exception, which shares the default handler
        if self._executed() - self._call_began > self._limit:
            raise Derailed(Why.BUDGET, self._over_budget())
        # Time ran on without instructions, in sleep or at a debug stop. Polling takes over.
        debug.write_word(watchdog + _WDOG_LOCK, 0x1ACCE551)
        debug.write_word(watchdog + _WDOG_CONTROL, 0)
        debug.write_word(watchdog + _WDOG_INTCLR, 1)
        debug.write_registers({"pc": self._session.core.workspace.address_of("hil_nothing")})
        self._excluded += 1

    def _poll(self) -> None:
        """Follow how long the current call has lasted, from below."""
        if self._limit is None and self._counter.unit != "cycles":
            return
        # The order of the readings keeps the span inside one call.
        reading = self._reading()
        sequence = self._peek(self._address + _SEQUENCE_OFFSET)
        if sequence & 1 and sequence == self._seen:
            period = _RANGES[self._source][0] if self._counter.unit == "cycles" else 1 << 64
            self._since_seen += (reading - self._last_reading) % period
            self._last_reading = reading
        else:
            self._seen, self._since_seen, self._last_reading = sequence, 0, self._reading()
        self._longest = max(self._longest, self._since_seen)
        self._note_gap()
        if self._limit is not None and self._since_seen > self._limit + _WATCHDOG_SLACK:
            raise Derailed(Why.BUDGET, self._over_budget())

    def _note_gap(self) -> None:
        now = time.monotonic()
        self._longest_gap_s, self._polled_at = max(self._longest_gap_s, now - self._polled_at), now

    def _reading(self) -> int:
        if self._counter.unit == "ns":
            return time.monotonic_ns()
        if self._counter.unit == "instructions":
            return self._executed()
        return (
            self._peek(cortex_m.DWT_CYCCNT) if self._source is _Source.DWT else -self._peek(cortex_m.SYST_CVR)
        )

    def _peek(self, address: int) -> int:
        found = [self._debug.peek(address, 4)]
        if found[0] is None:
            self._session.core.flow.interlude(lambda: found.append(self._debug.read(address, 4)))
        return int.from_bytes(found[-1] or b"", "little")

    def _read_reply(self, reply: bytes, is_batch: bool, began: int) -> None:
        self.count, sequence, wrapped, self.stack_bytes = _REPLY.unpack_from(reply)
        self._calls = 0 if is_batch else 1
        longest, self._longest = self._longest, 0 if is_batch else self.count
        if sequence and not self.count:
            self._doubt = "the counter does not advance; the chip may lock or lack it"
        elif self._counter.unit == "cycles":
            self._note_gap()
            period, fastest_hz = _RANGES[self._source]
            may_have_wrapped = wrapped or self._source is _Source.DWT
            if may_have_wrapped and (
                self._longest_gap_s * fastest_hz > period / 2 or (is_batch and longest > period / 2)
            ):
                self._doubt = "the counter may have wrapped unseen"
            elif not is_batch:
                self.count += period * max(0, -((self.count - longest + _WATCHDOG_SLACK) // period))
                self._longest = self.count
        elif self._source in _RANGES:
            executed = self._executed() - began
            if self.count > executed or wrapped or executed * self._ticks_per_unit > 1 << 32:
                self._doubt = (
                    "the batch slept or ran too long for a timer to count; count single calls instead"
                )


def _cycle_counter(debug: DebugDevice) -> _Source:
    if cortex_m.is_mainline(debug.target):
        debug.write_word(cortex_m.DEMCR, debug.read_word(cortex_m.DEMCR) | cortex_m.DEMCR_TRCENA)
        if debug.target.cpu == "cortex-m7":
            debug.write_word(cortex_m.DWT_LAR, cortex_m.DWT_LAR_KEY)
        control = debug.read_word(cortex_m.DWT_CTRL)
        if not control & cortex_m.DWT_CTRL_NOCYCCNT:
            debug.write_word(cortex_m.DWT_CTRL, control | cortex_m.DWT_CTRL_CYCCNTENA)
            return _Source.DWT
    if debug.read_word(cortex_m.SYST_RVR):
        raise Unsupported(
            f"the {debug.target.cpu} has no cycle counter but SysTick, which the firmware is using; "
            "choose a `ready` point before it starts SysTick"
        )
    return _Source.SYSTICK
