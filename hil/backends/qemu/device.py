"""A Cortex-M machine in a QEMU of our own.

gdb-remote is the control channel. Calls go through a doorbell instead: in RAM that is shared with us if the
machine has any, else in RAM that we reach as QEMU's own memory. QEMU aborts on lockup and ends on a
semihosted exit; `reset` then starts another.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace

from hil.arch import cortex_m
from hil.backends.base import Halt, Reason
from hil.backends.capabilities import Capabilities, CodeMemory, Console, MemoryFacts
from hil.backends.contents import Span
from hil.backends.doorbell import BELL_SIZE, SHARED_BELL_SIZE, Doorbell
from hil.backends.gdbremote import codec
from hil.backends.gdbremote.breakpoints import ServerBreakpoints, Watch
from hil.backends.gdbremote.codec import Exited, Stopped
from hil.backends.gdbremote.device import RemoteDevice
from hil.backends.gdbremote.qemu_core import CoreStuck, Kind
from hil.backends.patches import Patches
from hil.backends.qemu import endpoints, wipe
from hil.backends.qemu.accesses import Accesses
from hil.backends.qemu.channels import STALL_S
from hil.backends.qemu.code_patches import CodePatches
from hil.backends.qemu.core import OwnCore
from hil.backends.qemu.emulator import Emulator
from hil.backends.qemu.fast_path import FastPath
from hil.backends.qemu.machines import find_machine
from hil.backends.qemu.marked_stops import Mark, MarkedStops
from hil.backends.qemu.post_mortem import explain_exit
from hil.backends.qemu.restarts import find_restarts
from hil.backends.qemu.steps import Steps
from hil.backends.qemu.trace import Trace
from hil.backends.qemu.virtual_time import VirtualTime
from hil.errors import DeviceLost, DeviceUnavailable, TargetError
from hil.target.model import Region, Target

_SPARE_EXTRA = 1 << 20
_HALT_TIMEOUT_S = 5.0
_RUNS_PER_DISCARD = 64
_UNEXPECTED = (Reason.ACCESS, Reason.RESET)
#: Firmware that moves its vector table has other handlers from then on.
_VTOR_WATCH = Watch(cortex_m.VTOR, 4)


class QemuDevice(RemoteDevice):
    _core: OwnCore

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._patches = Patches()
        self._trace = Trace(self._patches, self._drop_marked_translations)
        self._steps = Steps(self._trace)
        self._runs = 0
        self._restarts: frozenset[int] = frozenset()
        self._closed = False
        self._machine = machine = find_machine(target.qemu.machine)
        self.counter = machine.counter if target.qemu.icount else None
        facts, claimed = self.memory_facts(target), (*target.memory.values(), *target.scratch.values())
        self.spare_ram = facts.spare_ram
        self._fast: FastPath | None = None
        if facts.shared_ram or facts.doorbell_size:
            file_size = machine.shareable.size if machine.shareable else 0
            self._fast = FastPath(facts, file_size, self._is_flashed, self._patches)
        try:
            self._start_first()
            self._traps = ServerBreakpoints(self._core.client, needs_hardware=lambda address: False)
            self._marked = MarkedStops(self._traps)
            self._equip()
            self._boot_vectors = self._core.read_word(cortex_m.VTOR)
            self._boots_by_vectors = self._is_at_reset_vector()  # unless `args` set the pc
            self._check_memory_map(claimed)
            self._halt = Halt(Reason.REQUEST, self._core.get("pc"))
        except BaseException:
            self.close()
            raise
        self.capabilities = Capabilities(
            facts if self.doorbell else replace(facts, shared_ram=None, doorbell_size=0),
            run_control=self,
            doorbell=self.doorbell,
            shared_memory=self._fast.shared if self._fast else None,
            live_memory=self._fast if self._fast and self._fast.reaches(target.memory["ram"]) else None,
            patcher=self,
            undo_fault=self.undo_fault,
            wipe=self.wipe,
            check_accesses=self.check_accesses,
            peek=self.peek,
            sample_pc=self.sample_pc,
            counter=self.counter,
            count_instructions=self.executed if self.counter else None,
            alarm=self.halt_after if self.counter else None,
            alarm_at=self._halt_at if self.counter else None,
            device_time=self._time_s if self.counter else None,
            shorten_stops=self.shorten_stops if self.counter else None,
            tracer=self._trace,
            step_tracer=self._steps if self.counter else None,
            console=Console(self.read_console, self.write_console),
            serve_debugger=self.serve_debugger,
        )

    @classmethod
    def memory_facts(cls, target: Target) -> MemoryFacts:
        shareable = find_machine(target.qemu.machine).shareable
        claimed = (*target.memory.values(), *target.scratch.values())
        has_doorbell = target.qemu.fast_path and endpoints.CAN_INHERIT
        if not shareable or any(region.overlaps(shareable.origin, shareable.size) for region in claimed):
            return MemoryFacts(CodeMemory.EMULATED_FLASH, doorbell_size=BELL_SIZE * has_doorbell)
        spare = replace(shareable, size=min(target.memory["ram"].size + _SPARE_EXTRA & -4096, shareable.size))
        shared = replace(spare, size=spare.size - SHARED_BELL_SIZE) if has_doorbell else None
        return MemoryFacts(CodeMemory.EMULATED_FLASH, spare_ram=spare, shared_ram=shared)

    @property
    def device_type(self) -> str:
        return "qemu"

    @property
    def doorbell(self) -> Doorbell | None:
        return self._fast.doorbell if self._fast else None

    def read(self, address: int, size: int) -> bytes:
        if self._fast and (data := self._fast.read(address, size)) is not None:
            return data
        if not self._is_device(address, size):
            return self._patches.conceal(address, super().read(address, size))
        self._time.before_read(address, size)
        with self._accesses.checking("read", address, size):
            return super().read(address, size)

    def write(self, address: int, data: bytes) -> None:
        if self._fast and self._fast.write(address, data):
            return
        if self._is_device(address, len(data)):
            self._write_device(address, data)
        else:
            super().write(address, data)

    def read_registers(self, names: Iterable[str] | None = None) -> dict[str, int]:
        self._halted_core()
        try:
            return super().read_registers(names)
        except DeviceLost as error:  # some take an instruction, which a wrecked core may not survive
            self._halt = self._explain_loss(error)
            raise

    def check_accesses(self, *, registers: bool, variables: Sequence[Region]) -> None:
        self._halted_core()
        self._accesses.check(registers, variables)

    @property
    def has_stopped_unexpectedly(self) -> bool:
        halt = self._halt
        return halt is not None and (halt.reason in _UNEXPECTED or halt.last_registers is not None)

    def add_breakpoint(self, address: int) -> None:
        self._halted_core()
        # A trace needs the code to be translated anew.
        if self._trace.is_on or not self._marked.add(address & ~1, self._contents):
            super().add_breakpoint(address)

    def remove_breakpoint(self, address: int) -> None:
        if not self._marked.remove(address & ~1):
            super().remove_breakpoint(address)

    def step(self) -> None:
        super().step()
        if self.why_halted().last_registers is None:
            self._honour_reset_request()

    def flash(self, chunks: Sequence[tuple[int, bytes]]) -> None:
        self._halted_core()
        self._marked.withdraw_unused()
        for span in self._spans(chunks):
            self._put(span)
            self._contents.add(span.address, span.data)
        self._vectors_stale = True

    def patch(self, address: int, code: bytes) -> None:
        self._halted_core()
        self._code.add(address, code)

    def unpatch(self, address: int | None = None) -> None:
        self._halted_core()
        self._code.remove(address)

    def undo_fault(self) -> None:
        core = self._halted_core()
        if cortex_m.is_mainline(self.target.arch.cpu):
            core.write_word(cortex_m.CFSR, core.read_word(cortex_m.CFSR) & cortex_m.CFSR_MEMMANAGE)
            core.write_word(cortex_m.HFSR, cortex_m.HFSR_FORCED)
        self._core.leave_exception()
        self._halt = Halt(Reason.REQUEST, core.get("pc"))

    def wipe(self, ram_byte: int, keep: Sequence[Region] | None = None) -> None:
        self._halted_core()
        if keep is not None:
            self._contents = wipe.forget(self._core, self._contents, keep)
        regions = [*self.target.memory.values(), *self.target.scratch.values()]
        if self.spare_ram:
            regions.append(self.spare_ram)
        wipe.wipe(self._core, self._emulator.qtest, regions, self._contents, ram_byte)
        if self._fast:
            self._fast.note_wipe()
        if self.target.qemu.args:
            self._reset_machine()  # which puts back what they load
        self._vectors_stale = True

    def reset(self) -> None:
        if self._closed:
            raise DeviceLost("QEMU has been closed")
        if self._halt is None:
            try:
                super().halt()
            except DeviceLost:
                if self._emulator.has_exited:
                    raise
        if self._halt is None or self._halt.last_registers is not None or self._trace.needs_restart:
            self._restart()
        self._reset_machine()
        # QEMU's reset does not undo in time all that firmware can hide or move the vectors with.
        if self._boots_by_vectors and not self._is_at_reset_vector():
            self._restart()
            self._reset_machine()
        if self._boots_by_vectors and not self.target.after_reset:
            self._core.vtor = self._boot_vectors

    def resume(self) -> None:
        if self._halt is None:
            return
        core = self._halted_core()
        self._time.check_limit()
        if self._time.alarm.is_due:
            self._halt = Halt(Reason.REQUEST, core.get("pc"))
            return
        if (pc := core.get("pc")) in self._marked.addresses:
            self._halt = Halt(Reason.BREAKPOINT, pc)
            return
        self._marked.withdraw_unused(at=pc)
        self._time.before_resume(has_run_freely=self._vectors_stale)
        if self._vectors_stale:
            self._watch_vectors()
        if self.doorbell:
            self.doorbell.affinity.release()
        self._emulator.log.clear_complaint()  # of what we have read or written ourselves
        self._runs += 1
        if self._runs % _RUNS_PER_DISCARD == 0:
            self._emulator.qmp.take_events()
        super().resume()

    def wait(self, timeout_s: float) -> bool:
        with contextlib.suppress(DeviceLost):  # the wait will tell why
            self._trace.limit()
            self._steps.limit()
        self._emulator.feed()
        if self._halt is None and self._emulator.log.has_complaint():
            self.halt()
        elif self._halt is None and self._time.pace.needs_halt:
            self.halt()
            if self.why_halted().reason is Reason.REQUEST:
                self._go_on(self._time.alarm.is_due)
        was_running = self._halt is None
        has_halted = super().wait(timeout_s)
        if was_running and has_halted and not self.has_stopped_unexpectedly:
            self._time.pace.check_no_loss()
        return has_halted

    def halt(self) -> None:
        super().halt()
        if not self.has_stopped_unexpectedly:
            self._time.pace.check_no_loss()

    def executed(self) -> int:
        return self._emulator.clock.instructions() - self._core.borrowed if self.counter else 0

    def peek(self, address: int, size: int) -> bytes | None:
        if self._fast and (data := self._fast.read(address, size)) is not None:
            return data
        return self._core.peek(address, size)

    def sample_pc(self) -> int | None:
        return self._core.sample_pc()

    def halt_after(self, duration_s: float | None) -> None:
        self._vectors_stale = True
        with contextlib.suppress(DeviceLost):  # the firmware may have ended QEMU
            self._time.cancel_alarm()
        if duration_s is None or self.counter is None:
            return
        self._halted_core()
        self._time.set_alarm(duration_s)

    def _halt_at(self, time_s: float | None) -> None:
        if time_s is None:
            self._time.alarm.has_just_rung = False
            self.halt_after(None)
        else:
            self._halted_core()
            self.halt_after(self._time.until_s(time_s))

    def _time_s(self) -> float:
        self._halted_core()
        return self._time.since_reset_s()

    def shorten_stops(self, is_wanted: bool) -> None:
        self._vectors_stale |= is_wanted != self._time.pace.shortens_stops
        self._time.pace.shortens_stops = is_wanted

    def read_console(self) -> bytes:
        self._emulator.pump()
        return super().read_console()

    def write_console(self, data: bytes) -> None:
        self._emulator.send_input(data)

    def close(self) -> None:
        self._closed = True
        if hasattr(self, "_emulator"):
            self._emulator.pump()
            self._emulator.close()
        self._drop_fast_path()

    def _drop_fast_path(self) -> None:
        fast, self._fast = self._fast, None
        if fast:
            fast.close()

    def _start_first(self) -> None:
        try:
            self._start()
        except DeviceUnavailable:
            if self._fast is None or self.target.qemu.host_files:
                raise
            # QEMU cannot be confined here, or needs files to start: a wrapper, or one that `args` names.
            self._drop_fast_path()
            self._start()
        ours = self.spare_ram or self.target.scratch.get("data") or self.target.memory["ram"]
        if self._fast and not self._fast.reaches(ours):
            self._emulator.close()
            self._drop_fast_path()
            self._start()

    def _start(self) -> None:
        settings = replace(self.target.qemu, args=(*self.target.qemu.args, *self._trace.arguments()))
        self._emulator = self._trace.emulator = Emulator(settings, self.doorbell, self._console.add)
        self._core = core = OwnCore(self._emulator, self.target, self._steps)
        if self._fast:
            flash = self.target.memory["flash"]
            ram = [
                region
                for region in (*self.target.memory.values(), *self.target.scratch.values())
                if not flash.contains(region.origin) and core.kind_of(region.origin, region.size) is Kind.RAM
            ]
            self._fast.attach(self._emulator, ram, flash)
            core.read_flash = self._fast.flash.read
            self._fast_veto = self._fast.doorbell.veto

    def _drop_marked_translations(self) -> None:
        """Have QEMU forget what it has translated, which a stop at a mark does not. Any step does."""
        if self._marked.marks:
            self._halted_core()
            self._core.run_instruction(cortex_m.NOP)

    def _is_flashed(self, address: int) -> bool:
        return any(span.address <= address < span.end for span in self._contents)

    def _equip(self) -> None:
        """Make what belongs to one QEMU process, and needs `_traps`."""
        emulator, core, machine = self._emulator, self._core, self._machine
        self._traps.set_our_watches(frozenset([_VTOR_WATCH, *self._marked.marks]))
        self._accesses = Accesses(emulator.log, core, self._traps, machine.gaps, self.spare_ram)
        self.description = f"QEMU {emulator.qmp.version}, {self.target.qemu.machine}"
        self._code = CodePatches(emulator, core, self._traps, self._patches)
        self._time = VirtualTime(emulator, core, self._traps, machine, self._note_use)

    def _note_use(self, may_be_used: bool) -> None:
        if may_be_used:
            self._vectors_stale = True  # for the restarts of SysTick
            self._emulator.pause_on_reset()
        if self.doorbell:
            self.doorbell.allow_spinning(not (may_be_used and self.counter))
            self.doorbell.veto = self._holds_answer if may_be_used else self._fast_veto

    def _holds_answer(self) -> bool:
        return self._fast_veto() or self._time.pace.holds_answer()

    def _restart(self) -> None:
        self._emulator.pump()
        self._emulator.close()
        self._start()
        self._traps.restore(self._core.client)
        self._equip()

    def _reset_machine(self) -> float | None:
        """Gives the virtual time since the last reset."""
        self._time.lift_limit()
        self.halt_after(None)
        self._emulator.reset_machine()
        self._code.remove(None)
        uptime_s = self._time.came_out_of_reset()
        with contextlib.ExitStack() as lifted:
            for address, _ in self.target.after_reset:
                lifted.enter_context(self._traps.unwatched(address, 4))
            self._came_out_of_reset()
        return uptime_s

    def _is_at_reset_vector(self) -> bool:
        core, address = self._core, self._boot_vectors + 4 * cortex_m.RESET
        vector = core.read_flash(address, 4) or core.client.read(address, 4)
        return vector is None or int.from_bytes(vector, "little") & ~1 == core.get("pc")

    def _is_device(self, address: int, size: int) -> bool:
        self._halted_core()
        return self._core.kind_of(address, size) is Kind.DEVICE

    def _write_device(self, address: int, data: bytes) -> None:
        self._time.before_write(address, len(data))
        try:
            with (
                self._accesses.checking("write", address, len(data)),
                self._traps.unwatched(address, len(data)),
            ):
                super().write(address, data)
        except DeviceLost as error:
            self._halt = self._explain_loss(error)
        else:
            self._vectors_stale |= self._time.after_write(address, len(data))
            self._honour_reset_request()

    def _reset_for_firmware(self) -> Halt:
        detail = f"a reset with the core at {self._core.get('pc'):#010x}"
        before = {name: self._core.get(name) for name in cortex_m.GENERAL}
        uptime_s = self._reset_machine()
        return Halt(
            Reason.RESET, self._core.get("pc"), detail=detail, uptime_s=uptime_s, registers_before=before
        )

    def _honour_reset_request(self) -> None:
        if self._core.awaits_reset():
            self._halt = self._reset_for_firmware()

    def _holds(self, span: Span) -> bool:
        if (data := self._core.read_flash(span.address, len(span.data))) is not None:
            return data == span.data
        return self._emulator.qtest.read_base64(span.address, len(span.data)) == span.base64

    def _check_memory_map(self, regions: Sequence[Region]) -> None:
        for region in regions:
            if region.name in ("flash", "ram") and self._core.kind_of(region.origin, region.size) is None:
                raise TargetError(
                    f"{self.target.path or self.target.name}: QEMU's {self.target.qemu.machine} lacks memory "
                    f"for part of {region}; correct its origin or size"
                )

    def _interrupt(self) -> Stopped | Exited:
        client = self._core.client
        client.interrupt()
        deadline = time.monotonic() + _HALT_TIMEOUT_S
        while (stop := client.wait(STALL_S)) is None:
            if time.monotonic() > deadline:
                raise client.transport.fail(f"did not halt within {_HALT_TIMEOUT_S:g} s")
            self._emulator.unblock()
        if isinstance(stop, Stopped) and stop.signal == codec.SIGINT:
            traps = self._traps
            self._core.clear_watch_hit(traps.our_watches, whatever_the_registers=bool(traps.watched))
        return stop

    def _stopped(self, stop: Stopped | Exited, must_halt: bool = False, stepped: bool = False) -> None:
        # To gdb, SIGTERM looks like the firmware's own exit(0).
        if isinstance(stop, Exited) and b'"host-signal"' in self._emulator.qmp.take_events():
            raise DeviceLost("QEMU was told to quit")
        if isinstance(stop, Stopped) and stop.watched is not None:
            self._steps.take_back()
        if isinstance(stop, Stopped) and stop.watched == cortex_m.VTOR:
            self._core.vtor = None
        if isinstance(stop, Stopped) and self._fast and not self._emulator.log.pump():
            self._fast.drop_translations()
        if isinstance(stop, Stopped) and stop.signal != codec.SIGQUIT:
            self._emulator.log.pump()
            self._time.pace.look_for_loss()
        if isinstance(stop, Exited):
            super()._stopped(stop)
        elif complaint := self._emulator.log.clear_complaint():
            super()._stopped(stop, must_halt=True)
            if not self.has_stopped_unexpectedly and (halt := self.why_halted()).reason is not Reason.FAULT:
                self._halt = self._accesses.explain_complaint(complaint, halt.pc)
        elif (watch := self._traps.our_watch_at(stop.watched)) in self._accesses.watches:
            self._halt = self._accesses.explain_stop(watch)
        elif watch and (mark := self._marked.marks.get(watch)) and self._has_reached(mark):
            self._core.set("pc", mark.address)
            self._halt = Halt(Reason.BREAKPOINT, mark.address)
        elif watch and self._patches.starts_at(watch.address):
            self._halt = Halt(Reason.REQUEST, self._core.get("pc"))
            with self._code.lifted(watch.address):
                self._step_past_ours()
            self.shorten_stops(True)
            self._go_on(must_halt)
        elif watch and (watch == _VTOR_WATCH or watch in self._marked.marks):
            with self._traps.unwatched(watch.address, watch.size):
                self._step_past_ours()
            self._go_on(must_halt)
        elif watch and watch in self._time.pace.watches:
            with self._traps.unwatched(watch.address, watch.size):
                self._step_past_ours()
            self._time.pace.note_write(watch)
            self._go_on(must_halt)
        elif watch and self._time.stm32.follows(watch):
            self._pass_timer_access(watch)
            self._go_on(must_halt)
        elif watch:
            self._halt = Halt(Reason.REQUEST, self._core.get("pc"))  # should there be no other timer
            self._time.give_way(watch)
            if stepped:
                self.step()
            else:
                self._go_on(must_halt)
        elif stop.watched is None and self._time.alarm.has_rung:
            self._core.undo_exception()
            self._halt = Halt(Reason.REQUEST, self._core.get("pc"))
            self._time.alarm.acknowledge()
            self._go_on(must_halt or self._time.alarm.is_due)
        elif self._is_at_restart(stop) and not must_halt:
            if (stop := self._step_past_ours()) == Stopped(codec.SIGTRAP):
                self._core.start()
            else:  # at a watchpoint
                self._stopped(stop)
        else:
            super()._stopped(stop, must_halt, stepped)

    def _is_at_restart(self, stop: Stopped) -> bool:
        return stop == Stopped(codec.SIGTRAP) and self._core.get("pc") in self._restarts - self._traps.users

    def _pass_timer_access(self, watch: Watch) -> None:
        self._halt = Halt(Reason.REQUEST, self._core.get("pc"))  # should it be refused
        if watch.reads:
            self._time.before_read(watch.address, watch.size)
        with self._traps.unwatched(watch.address, watch.size):
            self._step_past_ours()
        if watch.writes:
            self._time.after_write(watch.address, watch.size)

    def _has_reached(self, mark: Mark) -> bool:
        """Whether the core is at that breakpoint. Other code may read the literal too, to check flash."""
        return mark.address in self._marked.addresses and self._core.get("pc") == mark.load

    def _go_on(self, must_halt: bool) -> None:
        """Resume from a stop that was ours alone, unless the core must halt."""
        self._halt = Halt(Reason.REQUEST, self._core.get("pc"))
        self._vectors_stale = True
        self._time.check_limit()
        if not must_halt:
            self._watch_vectors()
            self._vectors_stale, self._halt = True, None
            self._core.start()

    def _diagnose(self, stop: Stopped, pc: int) -> Halt | None:
        if stop.signal == codec.SIGQUIT:
            return self._reset_for_firmware()
        return super()._diagnose(stop, pc)

    def _own_breakpoints(self) -> frozenset[int]:
        spans = self._contents if self._time.may_be_in_use else ()
        self._restarts = frozenset().union(*(find_restarts(span.address, span.data) for span in spans))
        nmi_handlers = self._time.alarm.find_handlers({self._vtor, *self._vector_tables})
        return self._handlers | self._restarts | nmi_handlers

    def _explain_loss(self, error: DeviceLost) -> Halt:
        if isinstance(error, CoreStuck):
            return Halt(Reason.ACCESS, 0, None, "the core has been shut out of the memory with its code", {})
        status = self._emulator.exit_status() if self._core.client.transport.is_closed else None
        if status is None:
            raise error
        return explain_exit(status, self._emulator.messages)
