"""A Cortex-M: the engine, with the architecture's exceptions, sleep, protection and debug state around it.

Time is counted in cycles, one for each instruction that is completed, and stands still in debug state. The
engine runs until the next event at the latest, and whatever makes an exception due ends its run. So events
and exceptions come on the instruction at which they are due, or at the end of its IT block, wherever else the
run has been cut. A core that sleeps or branches to itself is idle: time passes without the engine. `polling`
skips ahead in the other loops that wait.
"""

from __future__ import annotations

import ctypes
import math
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from hil.simulator import debug, decoding, mpu
from hil.simulator.bus import PAGE, PPB, WORD, Access, Bus, BusError
from hil.simulator.cores import CoreConfig
from hil.simulator.engine import FAULTMASK, LR, PC, PRIMASK, PSP, SP, THUMB, XPSR, Engine, ExitReason
from hil.simulator.exceptions import Exceptions
from hil.simulator.hooks import Hooks
from hil.simulator.nvic import Fault, Nvic, SysTick, Vector
from hil.simulator.scs import Scs
from hil.simulator.timeline import Timeline

if TYPE_CHECKING:
    from hil.simulator.polling.polling import Polling

#: One run of the engine, in which no signal is handled, and a unit of effort: about 5 ms and 10 µs.
_MOST_INSTRUCTIONS, _INSTRUCTIONS_PER_EFFORT = 1 << 20, 1 << 11
_MOST_KEPT_PAGES = 64  # of the TLB, as the MPU changes: checking more would cost more than filling anew
_FREE_OVERHEAD = 10_000
_SLEEPDEEP, _SEVONPEND, _TICKING = 4, 0x10, SysTick.ENABLE
_STIR, _USERSETMPEND = 0xE000EF00, 2
_STIR_PAGE = _STIR & -PAGE
_FIRST_MASKABLE = int(Vector.PENDSV)
_ABOVE_MPU = frozenset({Vector.NMI, Vector.HARD_FAULT})
_PAUSED, _WAITING, _BKPT = ExitReason.PAUSED, ExitReason.WAITING, ExitReason.BKPT
_EXCEPTION_RETURN = ExitReason.EXCEPTION_RETURN
_ACCESS_BITS = [(access, int(access)) for access in Access]
_FAULTS = {
    ExitReason.UNDEFINED: Fault.UNDEFINSTR,
    ExitReason.INVALID_STATE: Fault.INVSTATE,
    ExitReason.NO_COPROCESSOR: Fault.NOCP,
    ExitReason.UNALIGNED: Fault.UNALIGNED,
    ExitReason.STACK_LIMIT: Fault.STKOF,
}


class Cpu:
    # CPython keeps over 30 attributes in a dictionary, which would slow every run. Tests may add their own.
    __slots__ = (
        "__dict__", "_awaits_event", "_breakpoints", "_cycles", "_exits", "_granted", "_harmless",
        "_in_it_block", "_overhead", "_overrun", "_own_breakpoints", "_protection_stale", "_reset_request",
        "_spinning", "_was_pending", "bus", "config", "debug", "effort", "engine", "event_register",
        "exceptions", "failure", "halted", "halts", "has_pending", "hooks", "in_reset", "locked_up", "mpu",
        "new_firmware", "nvic", "on_sleep", "polling", "registers_at_reset", "retired", "scs", "skipped",
        "sleeping", "stalled_until", "systick", "timeline",
    )  # fmt: skip

    #: The chip sets it.
    polling: Polling

    def __init__(self, bus: Bus, config: CoreConfig) -> None:
        self.bus = bus
        self.config = config
        self.engine = Engine(config, bus, self._translate)
        self.engine.serve_window(self._on_read, self._on_write)
        #: Not 0 while an exception waits, so that translated code can tell if lifting a mask matters.
        self.has_pending = ctypes.c_uint32()
        self._cycles = 0
        self.hooks = Hooks(self)
        self.exceptions = Exceptions(self)
        self.debug = debug.Debug(self)
        self.timeline = Timeline(config.clock_hz, lambda: self.now, self.engine.pause)
        #: What is left of the current run's `effort`. Whatever takes long in Python counts it down.
        self.effort = math.inf
        self._overhead = 0
        #: What Python has raised on the core's behalf. The core stands at the access, if one was the cause.
        self.failure: BaseException | None = None
        #: Told, before time passes in sleep, whether the sleep is deep.
        self.on_sleep: Callable[[bool], None] = lambda is_deep: None
        #: Instructions so far, and those of them that the engine has been spared.
        self.retired = self.skipped = 0
        #: How often it has entered debug state.
        self.halts = 0
        self.in_reset = False
        #: r0 to r15, xPSR and PSP, when the chip last reset itself.
        self.registers_at_reset: list[int] = []
        #: Set when flash has changed, so that the next reset can drop what was learnt about the old code.
        self.new_firmware = False
        self._reset_request: tuple[str | None] | None = None
        self._overrun = 0
        self._breakpoints = self._own_breakpoints = self._exits = frozenset[int]()
        #: By page and privilege, what the MPU has allowed of all that may be in the TLB.
        self._granted: dict[tuple[int, bool], int] = {}
        #: The settings of the MPU that are known to allow all of that.
        self._harmless: deque[mpu.Permissions | None] = deque(maxlen=16)
        self._clear_state()

    def _clear_state(self) -> None:
        config = self.config
        self.nvic = Nvic(config.irq_count, config.priority_mask, self.engine.pause)
        self.systick = SysTick(self.nvic, config.systick_divider, self._cycles)
        self.mpu = mpu.for_core(config)
        self.scs = Scs(self)
        self.halted = self.sleeping = self.locked_up = self.event_register = False
        self._spinning = self._awaits_event = self._in_it_block = False
        self._was_pending: set[int] = set()
        self._protection_stale = True
        #: The cycle until which the bus holds the core, so that it runs nothing and takes no exception.
        self.stalled_until = 0

    @property
    def now(self) -> int:
        return self._cycles + self.engine.progress

    def close(self) -> None:
        """Free the engine now, rather than when this is collected."""
        self.engine.close()

    # Reset and debug state

    def request_reset(self, cause: str | None) -> None:
        """Reset after the current instruction or transfer; without a cause, the core alone."""
        self._reset_request = (cause,)
        self.engine.pause()

    @property
    def reset_is_due(self) -> bool:
        return self._reset_request is not None

    def reset(self, cause: str | None) -> None:
        engine = self.engine
        engine.reset()
        self._reset_request = None
        if cause == "power":
            self.debug.lose_power()
            self._overrun = 0
        if self.new_firmware:
            self.hooks.clear()
            self._granted.clear()
            self.new_firmware = False
        self._clear_state()
        self.polling.reset()
        if cause:
            self.timeline.set_frequency(self.config.clock_hz)
            self.bus.reset(cause)
        self.scs.vtor = vectors = self.config.boot_vectors
        entry = self.bus.read(vectors + 4, 4)
        engine.set(SP, self.bus.read(vectors, 4) & ~3)
        engine.set(LR, WORD)
        engine.set(XPSR, THUMB * (entry & 1))
        engine.set(PC, entry)
        self.debug.was_reset, self.debug.has_transferred = True, False
        self.debug.control &= debug.C_DEBUGEN
        if self.debug.demcr & debug.VC_CORERESET or self.debug.is_attached:
            self.halt(debug.VCATCH)

    def halt(self, reason: int) -> None:
        """Enter debug state, which wakes the core, unless the debugger is in this process."""
        unit = self.debug
        if unit.is_attached or unit.enabled:
            self.halts += not self.halted
            self.halted = True
            self.sleeping = self.sleeping and unit.is_attached
            self.locked_up = self._spinning = False
            self.polling.wake()
            unit.control |= debug.C_HALT
            unit.dfsr |= reason

    def debug_control_changed(self) -> None:
        if not self.debug.control & debug.C_HALT:
            self.halted = False
        elif not self.halted:
            self.halt(debug.HALTED)

    def protection_changed(self) -> None:
        self._protection_stale = True

    # Running

    def cycles_until_busy(self) -> int | None:
        """The cycles until there are instructions to run; None if only an outside event brings any."""
        if self.halted or self.in_reset:
            return None
        until = math.inf if self._idle else self.polling.idle_until
        if until is None or self._due() is not None or (self.sleeping and self._has_event()):
            return 0
        events = self.systick.next_interrupt(), self.timeline.next_cycle(), until
        until = min(at for at in events if at is not None)
        return None if until == math.inf else max(int(until) - self._cycles, 0)

    def run(self, cycles: int, *, until_idle: bool = False, effort: float = math.inf) -> None:
        """Let this much time pass, unless the core halts first or, with `until_idle`, has nothing to run.

        A run ends only outside an IT block, and what that adds is taken off the next. `effort` bounds the
        real time: a unit is an event, an exception, an access to a peripheral, or some thousand instructions.
        An `Exception` from the bus ends the run as its `failure`. All others are raised.
        """
        end = self._cycles + cycles - self._overrun
        self.effort = effort
        self._overrun = self._overhead = 0
        while True:
            if self._reset_request:
                self.registers_at_reset = [*map(self.engine.get, (*range(16), XPSR, PSP))]
                self.reset(*self._reset_request)
            if self.halted or self.in_reset or self.failure or self.effort <= 0:
                return
            self.effort -= 1
            now = self._cycles
            may_break_in = not (self._in_it_block and self.engine.it_state())
            event = self.timeline.next_cycle()
            if event is not None and event <= now and may_break_in:
                self.timeline.fire_next()
                self._spinning, self.polling.idle_until = False, None
                continue
            if now >= end:
                self._overrun = now - end
                return
            if now < self.stalled_until and may_break_in:
                self._cycles = min(end, self.stalled_until, event or end)
                continue
            stepping = self.debug.control & debug.C_STEP
            if self.systick.csr & _TICKING:
                self.systick.sync(now)
            if self._protection_stale or (  # HardFault, NMI and FAULTMASK suspend the MPU
                self.mpu.ctrl and (self.nvic.active or self.engine.faultmask[0] or not self.mpu.in_force)
            ):
                self._update_protection()
            if may_break_in and (self.nvic.pending or self._was_pending) and self._take_exception():
                pass
            elif (self.sleeping or self._spinning or self.locked_up) and self._stays_idle(stepping):
                if until_idle:
                    return
                if self.sleeping:
                    self.on_sleep(self.scs.scr & _SLEEPDEEP != 0)
                self._pass_time(1 if stepping else self._cycles_before(end, event))
            elif may_break_in and not stepping:
                if self.polling.execute(self._cycles_before(end, event), until_idle):
                    return
            elif not self.execute(self._cycles_before(end, event) if may_break_in else 1, stepping):
                continue
            if stepping and not self.halted:
                self._take_exception(faults_only=True)
                self.halt(debug.HALTED)

    def end_run(self) -> None:
        """Have `run` return after the current instruction."""
        self.effort = 0
        self.engine.pause()

    def note_overhead(self) -> None:
        """Count some microseconds of work on which the engine's caches have a say, such as a translation.

        Only an excess is `effort`, so that it is rare for a run's end to depend on earlier runs.
        """
        self._overhead += 1
        if self._overhead > _FREE_OVERHEAD:
            self.effort -= 1
            if self.effort <= 0:
                self.engine.pause()

    def wake(self) -> None:
        """Say that the world outside has changed, so that a loop that polls it must look again."""
        self._spinning = False
        self.polling.wake()

    def execute_all(self, count: int) -> bool:
        """Run so many instructions. False if the run ended on anything else, which `run` must see to."""
        end, engine = self._cycles + count, self.engine
        engine.was_paused = False
        self.execute(count)
        return self._cycles >= end and not (engine.was_paused or self.sleeping)

    def skip(self, count: int) -> None:
        """Count instructions as run."""
        self._cycles += count
        self.retired += count
        self.skipped += count

    def send_event(self) -> None:
        self.event_register = True

    def sleep(self, *, awaits_event: bool = False) -> None:
        self.sleeping, self._awaits_event = True, awaits_event

    def note_instruction(self, code: int, it_state: int) -> None:
        """Do the architecture's part of a hint, a branch to itself or a write of FAULTMASK that is to run."""
        hint = decoding.hint(code)
        if hint == decoding.SEV:
            self.event_register = True
        elif hint == decoding.WFE and self.event_register:
            self.event_register = False
        elif hint:  # Unicorn stops after these
            self.sleep(awaits_event=hint == decoding.WFE)
        elif code == decoding.BRANCH_TO_SELF:
            self._spinning = not it_state
            self.engine.pause()
        elif self.mpu.ctrl or self.nvic.pending:
            self.engine.pause()

    @property
    def _idle(self) -> bool:
        return self.sleeping or self.locked_up or self._spinning

    def _has_event(self) -> bool:
        return self._awaits_event and self.event_register

    def _stays_idle(self, stepping: int) -> bool:
        if self.sleeping and self._has_event():
            self.sleeping = False
        if stepping:
            self._spinning = False
        return self.sleeping or self.locked_up or self._spinning

    def _cycles_before(self, end: int, event: int | None) -> int:
        if event is not None and event < end:
            end = event
        if self.systick.csr & _TICKING and (tick := self.systick.next_interrupt()) is not None and tick < end:
            end = tick
        return end - self._cycles

    def _pass_time(self, cycles: int) -> None:
        if self._spinning:
            self.skip(cycles)
        else:
            self._cycles += cycles

    def _due(self) -> int | None:
        """The pending exception that can pre-empt, or end a WFI despite PRIMASK."""
        number = self.nvic.most_urgent()
        if number is None or (number >= _FIRST_MASKABLE and self.debug.control & debug.C_MASKINTS):
            return None
        priority = self.exceptions.priority(with_primask=self._awaits_event or not self.sleeping)
        return number if self.nvic.preempts(number, priority) else None

    def _take_exception(self, faults_only: bool = False) -> bool:
        pending = self.nvic.pending
        if self.scs.scr & _SEVONPEND and not pending <= self._was_pending:
            self.event_register = True
        number = self._due()
        if number is not None and self.sleeping:
            self.sleeping = False
            if self.engine.get(PRIMASK):
                number = self._due()
        is_taken = number is not None and not (faults_only and number >= _FIRST_MASKABLE)
        if number is not None and is_taken:
            self._spinning = self._in_it_block = False
            self.polling.idle_until = None
            self.exceptions.take(number)
        self._was_pending = set(self.nvic.pending)
        return is_taken

    def execute(self, limit: int, stepping: int = 0) -> bool:
        """Run up to `limit` instructions. False if nothing came of it."""
        engine, unit = self.engine, self.debug
        if unit.own_breakpoints is not self._own_breakpoints or unit.breakpoints is not self._breakpoints:
            self._exits = unit.own_breakpoints | unit.breakpoints
            engine.set_exits(self._exits)
            self._own_breakpoints, self._breakpoints = unit.own_breakpoints, unit.breakpoints
        if self.nvic.pending or self.has_pending:
            self.has_pending.value = len(self.nvic.pending)
        self.hooks.apply_pending()
        if not stepping:
            stop, count = engine.run(limit if limit < _MOST_INSTRUCTIONS else _MOST_INSTRUCTIONS)
        elif (pc := engine.registers[PC]) in unit.breakpoints:
            stop, count = _WAITING, 0
        else:
            stop, count = engine.step(self._halfword(pc))
        self._cycles += count
        self.retired += count
        if count >= _INSTRUCTIONS_PER_EFFORT:
            self.effort -= count // _INSTRUCTIONS_PER_EFFORT
        self._in_it_block = not self.sleeping
        if stop is not _PAUSED:
            engine.was_paused = True
            if stop is _BKPT or (
                stop is _WAITING and not self.sleeping and engine.registers[PC] in self._exits
            ):
                self.halt(debug.BKPT)
                if not self.halted:
                    self._in_it_block = False
                    self.exceptions.unhandled_breakpoint()
            elif stop is not _WAITING:
                self._on_exception(stop)
            elif not self.sleeping:
                engine.drop_exit(engine.registers[PC])
        if unit.watchpoint_hit:
            unit.watchpoint_hit = False
            self.halt(debug.DWTTRAP)
        return count > 0 or stop is not _PAUSED

    def _on_exception(self, stop: ExitReason) -> None:
        if stop is ExitReason.ABORTED:
            self.hooks.apply_pending()
            if self.failure or not self.hooks.fault:
                return
            self.exceptions.fault(*self.hooks.fault)
        elif stop is _EXCEPTION_RETURN:
            self.exceptions.leave()
        elif stop is ExitReason.SVC:
            self.exceptions.raise_now(Vector.SVCALL)
        elif stop is ExitReason.REFUSED:
            address, access = self.engine.refused
            protected = not self.mpu.allowed(address, self.engine.privileged) & access
            if access is Access.FETCH:
                self.exceptions.fault(Fault.IACCVIOL if protected else Fault.IBUSERR)
            else:
                self.exceptions.fault(Fault.DACCVIOL if protected else Fault.PRECISERR, address)
        else:
            self.exceptions.fault(_FAULTS[stop])
        self._in_it_block = False

    def _halfword(self, address: int) -> int:
        try:
            return 0 if self.bus.route(address, Access.FETCH) is None else self.bus.read(address, 2)
        except BusError:
            return 0

    # Memory

    def read_ppb(self, address: int, size: int) -> int:
        word = address & ~3
        value = self.scs.read(word & 0xFFF) if word in debug.SCS_WORDS else self.debug.read(word)
        return value >> 8 * (address & 3) & (1 << 8 * size) - 1

    def write_ppb(self, address: int, size: int, value: int) -> None:
        word, shift = address & ~3, 8 * (address & 3)
        if word not in debug.SCS_WORDS:
            self.debug.write(address, size, value)
        elif not self.scs.write(word & 0xFFF, value << shift, (1 << 8 * size) - 1 << shift):
            return
        self.engine.pause()

    def _update_protection(self) -> None:
        unit = self.mpu
        in_force = bool(unit.ctrl & mpu.ENABLE)
        if in_force and not unit.ctrl & mpu.HFNMIENA:
            in_force = _ABOVE_MPU.isdisjoint(self.nvic.active) and not self.engine.get(FAULTMASK)
        if in_force == bool(unit.in_force) and not self._protection_stale:
            return
        unit.in_force, self._protection_stale = unit.permissions() if in_force else None, False
        if unit.in_force not in self._harmless:
            granted, allowed = self._granted, unit.allowed_in_page
            if len(granted) > _MOST_KEPT_PAGES or any(bits & ~allowed(*key) for key, bits in granted.items()):
                self.engine.forget_translations()
                granted.clear()
            self._harmless.append(unit.in_force)
        watched = {
            (start, end, each) for _, start, end, kinds in self.debug.watched_ranges() for each in kinds
        }
        self.hooks.watch(unit.in_force.denied_ranges if unit.in_force else set(), watched)

    def _translate(self, page: int, access: Access) -> tuple[int, int] | None:
        self.note_overhead()
        privileged, route = self.engine.privileged, self.bus.route
        allowed = self.mpu.allowed_in_page(page, privileged)
        physical = route(page, access)
        if page in PPB and not privileged:
            allowed &= Access.WRITE.value if page == _STIR_PAGE and self.scs.ccr & _USERSETMPEND else 0
        if physical is None or not allowed & access.value:
            return None
        self._granted[page, privileged] = self._granted.get((page, privileged), 0) | allowed
        self._harmless.clear()
        alike = sum(bit for other, bit in _ACCESS_BITS if other is access or route(page, other) == physical)
        return physical, allowed & alike

    def _on_read(self, _: int, address: int, size: int) -> int:
        if self.engine.aborted:
            return 0
        self.effort -= 1
        if self.effort <= 0:
            self.engine.pause()
        try:
            value, polling = self.bus.read(address, size), self.polling
            polling.countdown -= 1
            if polling.countdown <= 0:
                polling.note(address, size, value)
        except Exception as error:
            self._refuse(address, error)
            return 0
        return value

    def _on_write(self, _: int, address: int, size: int, value: int) -> None:
        if self.engine.aborted:
            return
        self.effort -= 1
        if self.effort <= 0:
            self.engine.pause()
        try:
            if address >= _STIR_PAGE and address in PPB and not self.engine.privileged:
                self._check_unprivileged_write(address)
            self.bus.write(address, size, value)
            if self.polling.countdown <= 0:
                self.polling.note(address, size, None)
        except Exception as error:
            self._refuse(address, error)

    def _check_unprivileged_write(self, address: int) -> None:
        if address != _STIR or not self.scs.ccr & _USERSETMPEND:
            raise BusError

    def _refuse(self, address: int, error: Exception) -> None:
        if not isinstance(error, BusError):
            self.failure = self.failure or error
        self.hooks.abort(Fault.PRECISERR, address)
        self.engine.refuse_accesses()
