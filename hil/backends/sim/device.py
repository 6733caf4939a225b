"""The backend: run control of a simulated chip.

The core runs only inside `wait` and the doorbell's `ring`, in slices whose ends depend on nothing but the
chip's own state. So all that a test sees of it is the same on every run. To halt it is to run it no more,
which the firmware cannot tell: a core that sleeps stays asleep.

A slice is bounded in cycles and in calls of Python, and timeouts and signals are seen between slices.
Firmware can tell where one ends only if it rewrites its own code with no barrier or branch, which Arm leaves
unpredictable. `tests/simulator/fuzzing.py` hunts for other ways.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import time
from collections.abc import Iterable, Mapping, Sequence

from hil.arch import cortex_m
from hil.arch.counters import Counter
from hil.backends.base import DebugDevice, Halt, Reason
from hil.backends.capabilities import Capabilities, Console, MemoryFacts
from hil.backends.console import ConsoleBuffer
from hil.backends.sim.doorbell import SimDoorbell
from hil.backends.sim.memory import RunningModels, SimMemory
from hil.backends.sim.registers import Registers
from hil.backends.sim.setup import configure, plan_memory, read_svd
from hil.backends.sim.shared_code import SharedCode
from hil.backends.sim.trace import SimTracer
from hil.errors import DeviceLost, TargetError
from hil.simulator import debug
from hil.simulator.bus import BusError
from hil.simulator.chip import Chip
from hil.simulator.engine import PC
from hil.simulator.serial_buses import UartModel
from hil.simulator.shadow import Shadow
from hil.simulator.timeline import SECOND, Event
from hil.target.model import Target

#: A slice ends after this many cycles, or this much work in Python: a few milliseconds of either.
_SLICE_CYCLES, _SLICE_EFFORT = 1_000_000, 500
_PERIPHERALS = range(0x40000000, 0x60000000)
_BFARVALID = 1 << 15


class _State(enum.Enum):
    HALTED = enum.auto()
    RUNNING = enum.auto()
    AT_DOORBELL = enum.auto()  # which counts as running
    IN_SLICE = enum.auto()  # so Python that runs now is a model or a fake


_HALTED, _RUNNING, _AT_DOORBELL, _IN_SLICE = _State
_at_breakpoint = functools.lru_cache(functools.partial(Halt, Reason.BREAKPOINT))


class SimDevice(DebugDevice):
    def __init__(self, target: Target) -> None:
        plan = plan_memory(target)
        super().__init__(plan.target)
        svd = read_svd(plan)
        self._chip = chip = Chip(configure(plan, svd))
        self._cpu = cpu = chip.cpu
        self._memory = SimMemory(chip)
        self._registers = Registers(cpu, self.target)
        spare = chip.memories[plan.spare.name]
        self._bell = SimDoorbell(spare, self._leave_doorbell, self._serve_doorbell, self._is_running)
        self._shared_code = SharedCode(cpu.engine, spare)
        self._console = ConsoleBuffer()
        self._state, self._halt = _HALTED, Halt(Reason.REQUEST, 0)
        self._alarm: Event | None = None
        self._is_alarm_due = self._is_closed = False
        cpu.debug.is_attached = True
        cpu.debug.listen_to_itm(self._print)
        chip.wires.listeners.append(self._on_serial)
        self._reset()
        if (name := target.sim.console) and not isinstance(chip.models[name], UartModel):
            raise TargetError(
                f"{target.path}: sim.console is {name}, which has no model of a UART; "
                "name a hil.UartModel for it under `sim.models`"
            )
        self.capabilities = Capabilities(
            plan.facts,
            run_control=self,
            doorbell=self._bell,
            shared_memory=self._bell,
            live_memory=self._memory,
            wipe=self._memory.wipe,
            peek=self._memory.peek,
            sample_pc=lambda: cpu.engine.get(PC),
            counter=Counter("instructions"),
            count_instructions=lambda: cpu.retired,
            alarm=self._set_alarm,
            alarm_at=lambda time_s: self._set_alarm(None if time_s is None else time_s - chip.time_s),
            device_time=lambda: chip.time_s,
            tracer=SimTracer(cpu.hooks.trace),
            step_tracer=cpu.hooks.steps,
            chip=chip,
            shadow=Shadow(chip),
            console=Console(self._console.take),
            serve_debugger=self._serve_debugger,
            read_svd=None if svd is None else lambda: svd,
        )

    @classmethod
    def memory_facts(cls, target: Target) -> MemoryFacts:
        return plan_memory(target).facts

    @property
    def device_type(self) -> str:
        return "sim"

    def close(self) -> None:
        self._is_closed = True
        if self._state is not _IN_SLICE:  # else a fake has closed it, and the slice's end does the rest
            self._state = _HALTED
            self._cpu.close()

    # Memory and registers

    def read(self, address: int, size: int) -> bytes:
        return self._memory.fetch(address, size)

    def write(self, address: int, data: bytes) -> None:
        self._memory.store(address, data)
        if self._cpu.reset_is_due and self._state is _HALTED:
            with RunningModels():
                self._cpu.run(0)
            self._halt = self._came_out_of_reset()

    def flash(self, chunks: Sequence[tuple[int, bytes]]) -> None:
        self._check_outside_slice()
        self._memory.flash(chunks)

    def read_registers(self, names: Iterable[str] | None = None) -> dict[str, int]:
        return self._registers.read(names)

    def write_registers(self, values: Mapping[str, int]) -> None:
        cpu = self._cpu
        if self._state is _IN_SLICE:
            self._check_outside_slice()
        if (cpu.sleeping or cpu.locked_up) and "pc" in values and values["pc"] & ~1 != cpu.engine.get(PC):
            cpu.sleeping = cpu.locked_up = False
        self._registers.write(values)
        cpu.wake()

    # Run control

    def reset(self) -> None:
        self._check_outside_slice()
        self._set_alarm(None)
        self._memory.mend()
        self._reset()

    def resume(self) -> None:
        if self._state is not _HALTED:
            self._check_outside_slice()
        elif self._is_alarm_due:
            self._halt = Halt(Reason.REQUEST, self._cpu.engine.get(PC))
        else:
            self._state = _RUNNING

    def wait(self, timeout_s: float) -> bool:
        if timeout_s > 0 and self._state is _RUNNING:
            self._run_slice()
            if self._state is _RUNNING and self._cpu.cycles_until_busy() is None:
                time.sleep(timeout_s)  # nothing will happen, so it need not happen quickly
        return self._state is _HALTED

    def halt(self) -> None:
        if self._state is not _HALTED:
            self._check_outside_slice()
            self._state, self._halt = _HALTED, Halt(Reason.REQUEST, self._cpu.engine.get(PC))

    def why_halted(self) -> Halt:
        return self._halt

    @property
    def has_stopped_unexpectedly(self) -> bool:
        return self._state is _HALTED and self._halt.reason in (Reason.ACCESS, Reason.RESET)

    def step(self) -> None:
        self._check_outside_slice()
        self._cpu.sleeping = False
        self._run_slice(debug.C_STEP | debug.C_MASKINTS)
        self.halt()

    def add_breakpoint(self, address: int) -> None:
        self._check_range(address, 1)
        self._cpu.debug.own_breakpoints |= {address & ~1}
        self._cpu.wake()

    def remove_breakpoint(self, address: int) -> None:
        self._cpu.debug.own_breakpoints -= {address & ~1}

    def add_watchpoint(self, address: int, size: int) -> None:
        self._check_range(address, size)
        self._cpu.debug.own_watches |= {(address, address + size)}
        self._cpu.protection_changed()
        self._cpu.wake()

    def remove_watchpoint(self, address: int, size: int) -> None:
        self._cpu.debug.own_watches -= {(address, address + size)}
        self._cpu.protection_changed()

    def _check_outside_slice(self) -> None:
        if self._is_closed:
            raise DeviceLost("the simulator has been closed")
        self._chip.check_not_running()

    def _reset(self) -> None:
        """As from power-on, but for the memories: no boot can tell what came before it."""
        self._cpu.failure = None
        #: Where the runtime waits for the doorbell, once that is known.
        self._waits_at: int | None = None
        with RunningModels():
            self._cpu.reset("power")
        self._came_out_of_reset()
        self._chip.history.clear()
        self._state, self._halt = _HALTED, Halt(Reason.REQUEST, self._cpu.engine.get(PC))

    def _came_out_of_reset(self) -> Halt:
        chip = self._chip
        self._resets = chip.resets
        for address, value in self.target.after_reset:
            # A board's are for its debug unit, of which many SVD files say nothing.
            with contextlib.suppress(BusError), RunningModels():
                chip.write(address, 4, value)
        by = "the firmware's own request" if chip.reset_cause == "software" else f"the {chip.reset_cause}"
        applies_settings = chip.reset_applied_settings and chip.reset_cause == "software"
        pc, uptime_s = self._cpu.engine.get(PC), chip.last_uptime_s
        before = dict(zip((*cortex_m.GENERAL, "psp"), self._cpu.registers_at_reset, strict=False))
        return Halt(
            Reason.RESET,
            pc,
            source=by,
            applies_settings=applies_settings,
            uptime_s=uptime_s,
            registers_before=before,
        )

    def _set_alarm(self, duration_s: float | None) -> None:
        if self._alarm:
            self._alarm.cancel()
        self._alarm, self._is_alarm_due = None, False
        if duration_s is not None:
            timeline = self._chip.timeline
            self._alarm = timeline.at(timeline.now + round(duration_s * SECOND), self._on_alarm)

    def _on_alarm(self) -> None:
        self._is_alarm_due = True
        self._cpu.end_run()

    def _on_serial(self, name: str, data: bytes) -> None:
        if name == self.target.sim.console:
            self._console.add(data)
        self._cpu.end_run()  # so that a wait for this text ends with it

    def _print(self, data: bytes) -> None:
        self._console.add(data)
        self._cpu.end_run()

    def _run_slice(self, control: int = 0) -> None:
        cpu = self._cpu
        unit = cpu.debug
        cpu.halted = False
        unit.control, unit.dfsr, self._state = control, 0, _IN_SLICE
        self._chip.is_running = True
        if self._shared_code.copies:
            self._shared_code.drop_changed()
        try:
            cpu.run(_SLICE_CYCLES, effort=_SLICE_EFFORT)
        except BaseException as error:  # from an event, or from a signal, which may leave any cache half made
            cpu.failure, cpu.new_firmware = error, True
        finally:
            self._state, self._chip.is_running = _HALTED, False
        self._shared_code.remember()
        if self._is_closed:
            cpu.close()
            raise cpu.failure or DeviceLost("the simulator has been closed")
        if cpu.failure is None and unit.dfsr == debug.BKPT:
            registers = cpu.engine.registers
            pc = registers[PC]
            if registers[1] == self._bell.pipe and pc != self._waits_at:
                self._waits_at = pc if self._memory.peek(pc, 2) == cortex_m.BKPT_SEMIHOSTING else None
            if registers[1] != self._bell.pipe or pc != self._waits_at:
                self._halt = _at_breakpoint(pc)
            else:
                self._state = _AT_DOORBELL
                if self._bell.is_rung:  # between the runtime's answer and its wait
                    self._leave_doorbell()
        elif halt := self._find_cause():
            self._halt = halt
        else:
            self._state = _RUNNING

    def _find_cause(self) -> Halt | None:
        cpu = self._cpu
        pc, causes = cpu.engine.get(PC), cpu.debug.dfsr
        if (failure := cpu.failure) is not None:
            cpu.failure = None
            return Halt(Reason.ACCESS, pc, error=failure)
        if self._chip.resets != self._resets:
            return self._came_out_of_reset()
        if cpu.locked_up:
            return Halt(Reason.LOCKUP, pc)
        if causes & debug.VCATCH:
            return Halt(Reason.FAULT, pc, detail=self._advice_on_fault())
        if causes & debug.DWTTRAP:
            return Halt(Reason.WATCHPOINT, pc, cpu.debug.own_hit)
        if causes & debug.BKPT:
            return Halt(Reason.BREAKPOINT, pc)
        return Halt(Reason.REQUEST, pc) if cpu.halted or self._is_alarm_due else None

    def _advice_on_fault(self) -> str:
        scs = self._cpu.scs
        if not scs.cfsr & _BFARVALID or scs.bfar not in _PERIPHERALS:
            return ""
        return (
            f"the simulated chip has nothing at {scs.bfar:#010x}; if the real one has a register there, "
            f"answer it with device.fake({scs.bfar & ~3:#010x})"
        )

    def _is_running(self) -> bool:
        return self._state is _RUNNING

    def _leave_doorbell(self) -> None:
        if self._state is _AT_DOORBELL:
            self._cpu.engine.registers[PC] += len(cortex_m.BKPT_SEMIHOSTING)
            self._state = _RUNNING
        else:
            self._check_outside_slice()

    def _serve_doorbell(self) -> bool:
        self._leave_doorbell()
        if self._state is _RUNNING:
            self._run_slice()
        return self._state is _AT_DOORBELL

    def _serve_debugger(self) -> contextlib.AbstractContextManager[str]:
        from hil.backends.sim.gdb_server import serve

        return serve(self)
