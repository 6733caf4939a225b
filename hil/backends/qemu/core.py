"""The core of a QEMU that we started, whose qtest channel does what the gdb stub cannot."""

from __future__ import annotations

from functools import cached_property

from hil.backends.gdbremote.qemu_core import Kind, QemuCore
from hil.backends.qemu.emulator import Emulator
from hil.target.model import Target

_NOP = b"\x00\xbf"
_FIQ = 1


class OwnCore(QemuCore):
    def __init__(self, emulator: Emulator, target: Target) -> None:
        super().__init__(emulator.client, target)
        self._emulator = emulator

    def _end_sleep(self) -> None:
        # QEMU's Arm CPUs all have an FIQ input. It ends WFI, and an M-profile core does nothing else with it.
        self._emulator.qtest.set_input(self._cpu_path, _FIQ, True)
        self.run_instruction(_NOP)
        self._emulator.qtest.set_input(self._cpu_path, _FIQ, False)

    def _read_protected(self, address: int, size: int) -> bytes:
        if not self._is_reachable(address, size):
            return super()._read_protected(address, size)
        return self._emulator.qtest.read(address, size)

    def _write_protected(self, address: int, data: bytes) -> None:
        if self._is_reachable(address, len(data)) and self.kind_of(address, len(data)) is not Kind.ROM:
            self._emulator.qtest.write(address, data)
        else:
            super()._write_protected(address, data)

    def _is_reachable(self, address: int, size: int) -> bool:
        """qtest would get a device's Non-secure view, and miss its refusal of a privileged core's access."""
        if self.kind_of(address, size) is not Kind.DEVICE:
            return True
        return not self.target.architecture.startswith("armv8") and not self._is_privileged()

    @cached_property
    def _cpu_path(self) -> str:
        return str(self._emulator.qmp.execute("query-cpus-fast")[0]["qom-path"])
