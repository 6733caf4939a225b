"""Letting the core run, with a bound on every wait. Knows nothing of the runtime's requests."""

from __future__ import annotations

import contextlib
import enum
import math
import time
from collections.abc import Callable, Container, Iterator
from typing import Protocol

from hil.backends.base import DebugDevice, Halt, LowLevelDevice, Reason
from hil.device.execution.breakpoints import Breakpoints
from hil.device.execution.ticks import Ticker, VirtualTicker, WallTicker
from hil.errors import ArgumentError, DeviceLost, Unsupported

_FIRST_PAUSE_S, _POLL_S = 0.001, 0.01
_BREAKPOINT = Reason.BREAKPOINT  # an enum's member is slow to look up


class Why(enum.Enum):
    HALTED = enum.auto()
    TIMEOUT = enum.auto()
    CANCELLED = enum.auto()
    BUDGET = enum.auto()
    BLOCKED = enum.auto()


class UnexpectedStop(Exception):
    """The core, now halted, did not get where it was going. `Boot.explain` makes a public error of it."""

    def __init__(self, why: Why, detail: str = "") -> None:
        self.why = why
        self.detail = detail


def no_run_control(backend: LowLevelDevice) -> Unsupported:
    return Unsupported(
        f"the {backend.device_type} backend has only read, write and execute, so it cannot stop "
        "or follow running code; use a target whose backend has run control"
    )


def debug_port(backend: LowLevelDevice) -> DebugDevice:
    if (debug := backend.capabilities.run_control) is None:
        raise no_run_control(backend)
    return debug


class UpcallServer(Protocol):
    """The executor's part in a run, once the boot has a stub. `execution/upcalls.py` describes upcalls."""

    def has_upcall(self) -> bool:
        """Whether the core waits for Python."""

    def serve_upcalls(self, until: float) -> bool:
        """Answer that one, and those that follow at once, up to a time. True if the core is left halted."""

    def leave_stubs(self) -> None:
        """Stop a core that waits for Python, or bring a halted one out of a stub, in the user's code."""

    def undo_fault(self) -> int | None:
        """Take back a fault that only a stub has caused. Gives the pc; None for any other fault."""


class RunControl:
    def __init__(
        self, debug: DebugDevice, breakpoints: Breakpoints, before_user_code: Callable[[], None]
    ) -> None:
        """`before_user_code` puts back the stopped context, in case a call has been made from the stop."""
        self.debug = debug
        self.breakpoints = breakpoints
        #: Called now and then while the core runs. One may raise `UnexpectedStop`.
        self.pollers: list[Callable[[], None]] = []
        #: The addresses of the instructions that only count for coverage.
        self.counting: Container[int] = ()
        #: Those of the sanitizer's functions that check a load.
        self.checks: Container[int] = ()
        #: Offered a halt on a trap instruction that is not ours; True if it has dealt with it.
        self.on_stray_trap: Callable[[Halt], bool] = lambda halt: False
        self.upcalls: UpcallServer | None = None
        #: When upcalls were last served, by `time.monotonic`.
        self.last_upcall = -math.inf
        #: Counts the times that the core has been resumed.
        self.resumptions = 0
        #: How many traps are being served. What they call belongs to the operation that hit them.
        self.serving = 0
        #: Counts the things that a user asks for, such as a call.
        self.operation = 0
        self.cancelled = False
        #: While anything is periodic.
        self.ticker: Ticker | None = None
        #: Takes what a tick raises, where the core must run on.
        self.on_tick_error: Callable[[BaseException], None] | None = None
        #: While the test must take the firmware to be running: why it cannot be called or halted.
        self.refusal: str | None = None
        #: Whether it then really is running.
        self.is_live = False
        self._before_user_code = before_user_code
        self._alarm: Callable[[float | None], None] | None = None  # while one is set
        #: The alarm rang in a call that a mock made, and takes effect when the mock has returned.
        self._is_overdue = False
        self._next_poll = 0.0
        self.chip = debug.capabilities.chip

    @property
    def must_not_halt(self) -> bool:
        """Whether the core is a chip's, of which the test has been promised that looking does not halt it."""
        return bool(self.debug.capabilities.has_live_bus) and (self.is_live or self.ticker is not None)

    def check_not_refused(self) -> None:
        if self.refusal is not None:
            raise ArgumentError(self.refusal)

    @contextlib.contextmanager
    def refusing(self, refusal: str | None) -> Iterator[None]:
        outer, self.refusal = self.refusal, refusal
        try:
            yield
        finally:
            self.refusal = outer

    def begin_operation(self) -> None:
        if self.refusal is not None:
            self.check_not_refused()
        if self.chip is not None:
            self.chip.check_not_running()
            self.chip.cpu.polling.wake()  # the test has had its turn, so no proof of an endless loop holds
        if not self.serving:
            self.operation += 1
            self.cancelled = False

    @contextlib.contextmanager
    def in_callback(self) -> Iterator[None]:
        """Around Python code that runs at a stop, in the middle of an operation."""
        self.serving += 1
        try:
            yield
        finally:
            self.serving -= 1

    @contextlib.contextmanager
    def polling(self, poller: Callable[[], None]) -> Iterator[None]:
        self.pollers.append(poller)
        try:
            yield
        finally:
            self.pollers.remove(poller)

    def cancel(self) -> None:
        """Safe from any thread. It holds until the next operation begins."""
        self.cancelled = True

    def resume(self) -> None:
        if self.breakpoints.have_changed:
            self.breakpoints.apply(self.debug)
        self.resumptions += 1
        if self.ticker is not None:
            self.ticker.before_resume()
        self.debug.resume()

    def halt(self) -> None:
        """Halt a running core, in the user's code if that runs."""
        if isinstance(self.ticker, WallTicker):
            self.ticker.note_halt()
        if not self._has_upcall():
            self.debug.halt()
            if self.debug.why_halted().reason is not Reason.REQUEST:
                return
        if self.upcalls:
            self.upcalls.leave_stubs()

    def resume_from_stop(self) -> None:
        """Resume from a stop that has been reported, without stopping there again."""
        self._before_user_code()
        pc = self.debug.read_registers(["pc"])["pc"]
        if pc in self.breakpoints and self.step(pc).reason not in (Reason.REQUEST, Reason.BREAKPOINT):
            return  # the next wait finds the core halted
        if not self._time_is_up:
            self.resume()

    def run_for(self, duration_s: float, deadline: float) -> None:
        """Run the stopped core for that much of its own time. The backend must have an alarm."""
        debug, alarm = self.debug, self.debug.capabilities.alarm
        assert alarm is not None
        if isinstance(self.ticker, VirtualTicker):
            alarm = self.ticker.end_after
        self._before_user_code()
        alarm(duration_s)
        self._alarm = alarm
        try:
            self.resume_from_stop()
            if not self._time_is_up:
                self.follow((), deadline)
        finally:
            self._alarm, self._is_overdue = None, False
            if debug.wait(0) and debug.why_halted().last_registers is None:
                alarm(None)

    def finish_counting(self) -> None:
        """Step a halted core out of a counter's increment, which has interrupts masked."""
        while self.counting and (pc := self.debug.read_registers(["pc"])["pc"]) in self.counting:
            if pc - 1 not in self.counting or pc in self.breakpoints:
                break
            self.debug.step()
            if self.debug.why_halted().reason is not Reason.REQUEST:
                break

    def step(self, pc: int) -> Halt:
        """Run the instruction at `pc`, or the whole of a trap."""
        self._before_user_code()
        if self._serve_trap(pc):
            return Halt(Reason.REQUEST, self.debug.read_registers(["pc"])["pc"])
        self.breakpoints.apply(self.debug, without=pc)
        self.debug.step()
        halt = self.debug.why_halted()
        if halt.pc == pc and self.on_stray_trap(halt):
            return Halt(Reason.REQUEST, self.debug.read_registers(["pc"])["pc"])
        return halt

    def follow(
        self,
        stops: Container[int],
        deadline: float,
        *,
        while_running: Callable[[], bool] | None = None,
        once_halted: Callable[[], bool] | None = None,
        cancellable: bool = True,
        ask_at: float = math.inf,
    ) -> Halt | None:
        """Follow a running core, serving traps, to one of `stops`, a watchpoint or an arranged halt.

        Returns None instead as soon as either of the given conditions holds. No pause between two
        looks at `while_running` lasts beyond `ask_at`.
        """
        ticker = self.ticker
        allowed_s = deadline - time.monotonic() if ticker else 0.0
        while self._wait(deadline, while_running, cancellable, ask_at):
            if once_halted is not None and not self.debug.has_stopped_unexpectedly and once_halted():
                return None
            halt = self.debug.why_halted()
            if halt.reason is _BREAKPOINT:
                if (pc := halt.pc) in stops:
                    return halt
                if not (self._serve_trap(pc) or self.on_stray_trap(halt)):
                    if pc not in self.breakpoints:
                        raise UnexpectedStop(Why.HALTED)
                    self.check_time(deadline, cancellable)
                    self.resume_from_stop()  # an outer run's breakpoint, met by a nested call
                    continue
            elif halt.reason is Reason.REQUEST:
                if isinstance(ticker, VirtualTicker) and ticker.serve():
                    # The alarm bounds it in the device's time, which has moved on.
                    if self._alarm and not self.serving:
                        deadline = time.monotonic() + allowed_s
                    self.check_time(deadline, cancellable)
                    self._poll(is_due=while_running is not None)
                elif self._alarm and self.serving:
                    alarm, self._alarm, self._is_overdue = self._alarm, None, True
                    alarm(None)
                else:
                    if self.upcalls:
                        self.upcalls.leave_stubs()
                    return halt
                self.resume()
                continue
            elif halt.reason is Reason.WATCHPOINT:
                if self.breakpoints.is_wanted_watch(halt.address):
                    return halt
                self.check_time(deadline, cancellable)
                self.resume()  # it stood in for a breakpoint, or an upcall has lifted it without a stop
                continue
            elif (
                halt.reason is Reason.FAULT and self.upcalls and (at := self.upcalls.undo_fault()) is not None
            ):
                self._serve_trap(at)
            else:
                raise UnexpectedStop(Why.HALTED)
            if self._is_overdue and self._time_is_up:
                return None
            if (now := time.monotonic()) > deadline or self.cancelled:
                self.check_time(deadline, cancellable)
            if now >= self._next_poll:
                self._poll()
            self.resume()
        return None

    def check_time(self, deadline: float, cancellable: bool = True) -> None:
        if cancellable and self.cancelled:
            raise UnexpectedStop(Why.CANCELLED)
        if time.monotonic() > deadline:
            raise UnexpectedStop(Why.TIMEOUT)

    def while_halted(self, action: Callable[[], None]) -> None:
        """From a poller: do something that needs a halted core, unless that is only to reach its memory."""
        if self.must_not_halt or self.debug.wait(0):
            action()
            return
        self.debug.halt()
        try:
            action()
        except ArgumentError:  # a bad address leaves it running
            self._resume_if_requested()
            raise
        self._resume_if_requested()

    def _resume_if_requested(self) -> None:
        if self.debug.why_halted().reason is Reason.REQUEST:
            self.debug.resume()

    @property
    def _time_is_up(self) -> bool:
        return self._is_overdue and not self.serving

    def _serve_trap(self, pc: int) -> bool:
        trap = self.breakpoints.trap_at(pc)
        if trap is None:
            return False
        self.serving += 1  # `in_callback`, without its cost
        try:
            if self.breakpoints.watched:
                with self.breakpoints.unwatched():  # what a mock calls is no part of the watched run
                    trap()
            else:
                trap()
        finally:
            self.serving -= 1
        return True

    def poll(self) -> None:
        """Have the pollers look now."""
        self._poll(is_due=True)

    def _poll(self, is_due: bool = False) -> None:
        if self.pollers and ((now := time.monotonic()) >= self._next_poll or is_due):
            self._next_poll = now + _POLL_S
            for poller in self.pollers:
                poller()

    def _wait(
        self, deadline: float, condition: Callable[[], bool] | None, cancellable: bool, ask_at: float
    ) -> bool:
        """True once the core has halted. False once `condition` holds, or a mock has used up a timed run."""
        pause = 0.0 if self.is_live else _FIRST_PAUSE_S
        while True:
            if self.upcalls is not None and self.upcalls.has_upcall():
                if not self._serve_upcalls(deadline, cancellable):
                    return False
                pause = 0.0 if self._has_upcall() else _FIRST_PAUSE_S
            if condition is not None and condition():
                return False
            ticker = self.ticker
            if ticker and isinstance(ticker, WallTicker):
                has_halted = self._tick(ticker, pause)
            else:
                has_halted = self.debug.wait(pause)
            # Whether an upcall is seen before the alarm that follows it must not depend on the scheduler.
            if (self._alarm or ticker if has_halted else pause) and self._has_upcall():
                continue
            if has_halted:
                return True
            if condition is not None and condition():
                return False
            with self._halting():
                self.check_time(deadline, cancellable)
                # A simulator's slices are polled one by one, so that no wait ends by the wall clock.
                self._poll(is_due=self.chip is not None)
            pause = min(max(2 * pause, _FIRST_PAUSE_S), _POLL_S, max(ask_at - time.monotonic(), 0))

    def _tick(self, ticker: WallTicker, pause: float) -> bool:
        """As the backend's `wait`, but only up to the next tick, which it serves."""
        if self.debug.wait(min(pause, max(ticker.schedule.due_s - ticker.now_s(), 0))):
            ticker.note_halt()
            return True
        was_live, self.is_live = self.is_live, True
        try:
            ticker.serve()
        except BaseException as error:
            if isinstance(error, DeviceLost | KeyboardInterrupt):
                raise
            if self.on_tick_error is None:
                self.halt()
                raise
            self.on_tick_error(error)
        finally:
            self.is_live = was_live
        return False

    def _has_upcall(self) -> bool:
        return self.upcalls is not None and self.upcalls.has_upcall()

    def _serve_upcalls(self, deadline: float, cancellable: bool) -> bool:
        """For as long as the pollers can wait. False, with the core halted, if a timed run is over."""
        assert self.upcalls is not None
        if self.cancelled or time.monotonic() > deadline:
            with self._halting():
                self.check_time(deadline, cancellable)
        # What a mock calls is no part of the watched run.
        with self.in_callback(), self.breakpoints.unwatched():
            span_s = 0.0 if isinstance(self.ticker, WallTicker) else _POLL_S
            is_halted = self.upcalls.serve_upcalls(min(time.monotonic() + span_s, deadline))
        self.last_upcall = time.monotonic()
        if is_halted:
            if self._time_is_up:
                return False
            self.check_time(deadline, cancellable)
            self.resume()
        return True

    @contextlib.contextmanager
    def _halting(self) -> Iterator[None]:
        """An `UnexpectedStop` promises a halted core."""
        try:
            yield
        except UnexpectedStop:
            self.halt()
            raise
