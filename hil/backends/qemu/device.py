"""A Cortex-M machine in a QEMU of our own.

gdb-remote is the control channel. Where the machine has RAM that can be shared, calls go through a doorbell
in it instead. QEMU aborts on lockup and ends on a semihosted exit; `reset` then starts another.
"""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Sequence

from hil.backends.base import Halt, Reason
from hil.backends.doorbell import Doorbell
from hil.backends.gdbremote import codec
from hil.backends.gdbremote.codec import Exited, Stopped
from hil.backends.gdbremote.device import RemoteDevice
from hil.backends.gdbremote.qemu_core import Kind
from hil.backends.gdbremote.traps import Traps
from hil.backends.qemu.contents import Contents, Span
from hil.backends.qemu.core import OwnCore
from hil.backends.qemu.emulator import Emulator
from hil.backends.qemu.machines import find_machine
from hil.errors import ArgumentError, DeviceLost, TargetError
from hil.target.model import Region, Target

_SPARE_EXTRA = 1 << 20
_HALT_TIMEOUT_S = 5.0
_WAKE_INTERVAL_S = 0.002
_RUNS_PER_DISCARD = 64


class QemuDevice(RemoteDevice):
    spare_flash = True
    _core: OwnCore

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._contents = Contents()
        self._runs = 0
        self._closed = False
        machine = find_machine(target.qemu.machine)
        self.counter = machine.counter if target.qemu.icount else None
        shareable, claimed = machine.shareable, (*target.memory.values(), *target.scratch.values())
        if shareable and not any(region.overlaps(shareable.origin, shareable.size) for region in claimed):
            size = min(target.memory["ram"].size + _SPARE_EXTRA & -4096, shareable.size)
            self.spare_ram = Region(shareable.name, shareable.origin, size)
            if target.qemu.fast_path and os.name == "posix":
                self.doorbell = Doorbell(shareable.origin, size, shareable.size)
        try:
            self._start()
            self._traps = Traps(self._core.client, needs_hardware=lambda address: False)
            self._check_memory_map(claimed)
            self._halt = Halt(Reason.REQUEST, self._core.get("pc"))
        except BaseException:
            self.close()
            raise

    @property
    def device_type(self) -> str:
        return "qemu"

    def read(self, address: int, size: int) -> bytes:
        if (offset := self._shared_offset(address, size)) is not None:
            assert self.doorbell
            return self.doorbell.memory[offset : offset + size]
        return super().read(address, size)

    def write(self, address: int, data: bytes) -> None:
        if (offset := self._shared_offset(address, len(data))) is not None:
            assert self.doorbell
            self.doorbell.memory[offset : offset + len(data)] = data
        else:
            super().write(address, data)

    def flash(self, chunks: Sequence[tuple[int, bytes]]) -> None:
        self._halted_core()
        spans = [Span(address, bytes(data)) for address, data in chunks if data]
        for span in spans:
            if self._core.kind_of(span.address, len(span.data)) not in (Kind.RAM, Kind.ROM):
                raise ArgumentError(
                    f"cannot flash {len(span.data)} bytes at {span.address:#010x}: "
                    f"{self.target.qemu.machine} has no memory there; link the image for this machine"
                )
        for span in spans:
            self._put(span)
            self._contents.add(span.address, span.data)
        self._vectors_stale = True

    def reset(self) -> None:
        if self._closed:
            raise DeviceLost("QEMU has been closed")
        if self._halt is None:
            try:
                self.halt()
            except DeviceLost:
                if self._emulator.has_exited:
                    raise
        if self._halt is None or self._halt.last_registers is not None:
            self._restart()
        self._reset_machine()

    def resume(self) -> None:
        self._runs += 1
        if self._runs % _RUNS_PER_DISCARD == 0:
            self._emulator.qmp.discard_events()
        super().resume()

    def wait(self, timeout_s: float) -> bool:
        self._emulator.feed()
        return super().wait(timeout_s)

    def executed(self) -> int | None:
        if self.counter is None:
            return None
        return int(self._emulator.qmp.execute("query-replay")["icount"]) - self._core.borrowed

    def read_console(self) -> bytes:
        self._emulator.pump()
        return super().read_console()

    def write_console(self, data: bytes) -> bool:
        self._emulator.send_input(data)
        return True

    def close(self) -> None:
        self._closed = True
        if hasattr(self, "_emulator"):
            self._emulator.pump()
            self._emulator.close()
        doorbell, self.doorbell = self.doorbell, None
        if doorbell:
            doorbell.close()

    def _start(self) -> None:
        self._emulator = Emulator(self.target.qemu, self.doorbell, self._console.add)
        self._core = OwnCore(self._emulator, self.target)
        if doorbell := self.doorbell:

            def answered() -> bool:
                doorbell.drain()
                return True

            self._core.client.transport.watch(doorbell.answer_fd, answered)

    def _restart(self) -> None:
        self._emulator.pump()
        self._emulator.close()
        if self.doorbell:
            self.doorbell.forget_child()
        self._start()
        self._traps.restore(self._core.client)

    def _reset_machine(self) -> None:
        qmp = self._emulator.qmp
        while True:  # after a reset no MPU is in the way of a repair; after a repair the vectors may differ
            qmp.execute("set-action", reboot="reset")
            qmp.execute("system_reset")
            qmp.execute("set-action", reboot="shutdown")
            damaged = [span for span in self._contents if not self._holds(span)]
            for span in damaged:
                self._put(span)
            if not damaged:
                break
        self._came_out_of_reset()

    def _put(self, span: Span) -> None:
        self._core.write_memory(span.address, span.data)
        if not self._holds(span):
            raise ArgumentError(f"{len(span.data)} bytes flashed at {span.address:#010x} do not read back")

    def _holds(self, span: Span) -> bool:
        return self._emulator.qtest.read_base64(span.address, len(span.data)) == span.base64

    def _check_memory_map(self, regions: Sequence[Region]) -> None:
        for region in regions:
            if region.name in ("flash", "ram") and self._core.kind_of(region.origin, region.size) is None:
                raise TargetError(
                    f"{self.target.path or self.target.name}: QEMU's {self.target.qemu.machine} has no memory "
                    f"in all of {region}; correct its origin or size"
                )

    def _shared_offset(self, address: int, size: int) -> int | None:
        doorbell = self.doorbell
        if doorbell and size >= 0 and 0 <= (offset := address - doorbell.origin) <= doorbell.size - size:
            return offset
        return None

    def _interrupt(self) -> Stopped | Exited:
        client = self._core.client
        client.interrupt()
        deadline = time.monotonic() + _HALT_TIMEOUT_S
        while (stop := client.wait(_WAKE_INTERVAL_S)) is None:
            if time.monotonic() > deadline:
                raise client.transport.fail(f"did not halt within {_HALT_TIMEOUT_S:g} s")
            if self.doorbell:
                self.doorbell.wake()  # a runtime that sleeps in SYS_READ holds QEMU's big lock
        return stop

    def _stopped(self, stop: Stopped | Exited, must_halt: bool = False, stepped: bool = False) -> None:
        if isinstance(stop, Exited):  # QEMU says the same when it is terminated
            self._halt = self._explain_exit(self._emulator.exit_status(), DeviceLost("QEMU did not exit"))
        else:
            super()._stopped(stop, must_halt, stepped)

    def _diagnose(self, stop: Stopped, pc: int) -> Halt | None:
        if stop.signal == codec.SIGQUIT:
            self._reset_machine()
            return Halt(Reason.RESET, self._core.get("pc"), detail=f"a reset with the core at {pc:#010x}")
        return super()._diagnose(stop, pc)

    def _explain_loss(self, error: DeviceLost) -> Halt:
        return self._explain_exit(
            self._emulator.exit_status() if self._core.client.transport.is_closed else None, error
        )

    def _explain_exit(self, status: int | None, error: DeviceLost) -> Halt:
        if status is None:
            raise error
        if lockup := self._emulator.lockup():
            words, registers = lockup
            return Halt(Reason.LOCKUP, registers.get("pc", 0), None, f"lockup ({words})", registers)
        if status >= 0 and not self._emulator.was_terminated:
            return Halt(Reason.EXITED, 0, detail=f"an exit with status {status}", last_registers={})
        how = f"was ended by {signal.Signals(-status).name}" if status < 0 else "was told to quit"
        raise DeviceLost(f"QEMU {how}; its last words were: {self._emulator.messages[-300:]!r}") from error
