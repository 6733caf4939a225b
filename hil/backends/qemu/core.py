"""The core of a QEMU that we started, whose qtest channel does what the gdb stub cannot."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property

from hil.arch import cortex_m
from hil.backends.gdbremote.breakpoints import Watch
from hil.backends.gdbremote.qemu_core import Kind, QemuCore
from hil.backends.qemu.emulator import Emulator
from hil.backends.qemu.steps import Steps
from hil.errors import DeviceLost, Unsupported
from hil.target.model import Target

_NOT_RUNNING = 0xFFFFFFFF  # as a sample of pc
_FIQ = 1
_ICSR_PENDING = 1 << 26 | 1 << 22  # SysTick, and any IRQ
_SAU_CTRL, _SECURE_ALIAS = 0xE000EDD0, 0x10000000
_STEP_WITH_TIMERS, _STEP_WITHOUT_TIMERS = b"Qqemu.sstep=3", b"Qqemu.sstep=7"
_REACH = 4096  # of a load or a store, from its base register
_CPU_CLOCK = re.compile(r'"cpuclk".* freq_hz=([\d.]+) ([KMG]?)Hz')
_WFI, _ISB = b"\x30\xbf", b"\xbf\xf3\x6f\x8f"


class OwnCore(QemuCore):
    def __init__(self, emulator: Emulator, target: Target, steps: Steps) -> None:
        self._steps = steps
        super().__init__(emulator.client, target)
        self._emulator = emulator
        self._awaits_reset = False
        #: A way to flash that takes no round trip. It gives None for any other address.
        self.read_flash: Callable[[int, int], bytes | None] = lambda address, size: None
        #: VTOR, if it is known. Whoever sees code write that register sets this to None.
        self.vtor: int | None = None

    def read_word(self, address: int) -> int:
        if address != cortex_m.VTOR or cortex_m.is_armv8(self.target.arch.cpu):  # which has two
            return super().read_word(address)
        if self.vtor is None:
            self.vtor = super().read_word(address)
        return self.vtor

    def write(self, address: int, data: bytes) -> None:
        if address >= cortex_m.SYSTEM_SPACE:
            self.vtor = None
        super().write(address, data)

    def read(self, address: int, size: int) -> bytes:
        data = self.read_flash(address, size)
        return super().read(address, size) if data is None else data

    def start(self, action: bytes = b"c", before: Sequence[bytes] = ()) -> None:
        self._emulator.qmp.finish()
        super().start(action, before)

    def peek(self, address: int, size: int) -> bytes | None:
        """Read memory even while the core runs. None if that cannot be done."""
        kind = self.kind_of(address, size)
        if kind is None or size < 1:
            return None
        text, (unit, width) = "", ("w", 4) if kind is Kind.DEVICE else ("b", 1)
        # If QEMU has gone, the device's `wait` will tell why.
        with contextlib.suppress(DeviceLost), self._emulator.undisturbed():
            if kind is not Kind.DEVICE and not cortex_m.is_armv8(self.target.arch.cpu):
                return self._emulator.qtest.read(address, size)
            # Unlike qtest, the monitor sees a device, and TrustZone's memory, as the core does.
            text = self._emulator.qmp.monitor(f"x /{size // width}{unit}x {address:#x}")
        data = b"".join(bytes.fromhex(digits)[::-1] for digits in re.findall(r" 0x(\w+)", text))
        return data if len(data) == size else None

    def sample_pc(self) -> int | None:
        with contextlib.suppress(DeviceLost), self._emulator.undisturbed():
            match = re.search(r"R15=(\w{8})", self._emulator.qmp.monitor("info registers"))
            return int(match[1], 16) if match else None
        return _NOT_RUNNING

    def clock_hz(self) -> float:
        """The present rate of its clock, to three digits. Infinite if QEMU does not show it."""
        match = _CPU_CLOCK.search(self._emulator.qmp.monitor("info qtree"))
        return float(match[1]) * 1000 ** ("", "K", "M", "G").index(match[2]) if match else math.inf

    def is_masked(self) -> bool:
        """Whether it is in a handler or a critical section."""
        return bool(self.get("xpsr") & cortex_m.XPSR_IPSR or self.get("primask") or self.get("basepri"))

    def holds_up_interrupt(self) -> bool:
        """Whether an interrupt waits for that to end, and would be lost if it came again meanwhile."""
        return bool(self.read_word(cortex_m.ICSR) & _ICSR_PENDING) and self.is_masked()

    def awaits_reset(self) -> bool:
        """Whether the firmware has asked for a reset during a step, of which only QMP tells."""
        self._awaits_reset |= b'"guest-reset"' in self._emulator.qmp.take_events()
        return self._awaits_reset

    def forget(self) -> None:
        super().forget()
        self.vtor = None
        self._awaits_reset = False

    def run_instruction(self, code: bytes, **inputs: int) -> int | None:
        # QEMU runs nothing until that reset, and would never report the end of the step.
        return 0 if self.awaits_reset() else super().run_instruction(code, **inputs)

    def clear_watch_hit(self, watches: Iterable[Watch], *, whatever_the_registers: bool) -> None:
        """Clear the hit of a watchpoint that was met at the same moment as a halt request.

        QEMU keeps it, and aborts at the next access to a watched page. Any step clears it, but is slow: so
        this steps only if the core may be at such an access.
        """
        self.interrupted()
        bases = [self.get(name) for name in cortex_m.GENERAL]
        is_near = any(
            -_REACH < base - watch.address < watch.size + _REACH for watch in watches for base in bases
        )
        pc = self.get("pc")
        if (is_near or whatever_the_registers) and (pc < 2 or self.client.read(pc - 2, 2) != _WFI):
            with contextlib.suppress(Unsupported):  # it cannot run code, and so has made no access
                self.run_instruction(cortex_m.NOP)

    def step_to_deadline(self) -> None:
        """Move virtual time on to the next deadline, with none of the firmware run. A plain step does not."""
        self.client.request(_STEP_WITH_TIMERS)
        try:
            with contextlib.suppress(Unsupported):  # it cannot run code
                self.run_instruction(cortex_m.NOP)
        finally:
            self.client.request(_STEP_WITHOUT_TIMERS)

    def undo_exception(self) -> None:
        """Leave the alarm's exception, and sleep on if it has certainly woken the core.

        A tickless kernel loses part of a tick each time that it wakes early. With interrupts masked, only the
        WFI leads to the barrier behind it; anywhere else a handler or a branch may just have led here.
        """
        self.leave_exception()
        wfi = self.get("pc") - len(_WFI)
        if wfi >= 0 and self.client.read(wfi, len(_WFI + _ISB)) == _WFI + _ISB and self.get("primask"):
            self.set("pc", wfi)

    @contextlib.contextmanager
    def secure(self) -> Iterator[None]:
        """Have a Non-secure core in the Secure state, by way of a HardFault."""
        if not self._is_non_secure():
            yield
            return
        if not self.has_room_for_exception():
            raise Unsupported(f"QEMU cannot do this for a Non-secure core whose sp is {self.get('sp'):#x}")
        with self._registers_kept():
            self._step_borrowed(cortex_m.BKPT, {})
            try:
                if not self._is_secure():
                    raise Unsupported(
                        "QEMU cannot do this for a Non-secure core once the firmware has set "
                        "AIRCR.BFHFNMINS; stop in Secure code first, and use run_until in place of run_for"
                    )
                yield
            finally:
                self.run_instruction(cortex_m.STORES_R0[4], r0=cortex_m.HFSR_FORCED, r1=cortex_m.HFSR)
                self.leave_exception()

    def _is_non_secure(self) -> bool:
        if not cortex_m.is_armv8(self.target.arch.cpu) or self._is_secure():
            return False
        return " NS " in self._emulator.qmp.monitor("info registers")

    def _may_be_non_secure(self, address: int) -> bool:
        """Whether the memory there may be hidden from qtest, whose accesses count as Secure."""
        if not cortex_m.is_armv8(self.target.arch.cpu) or address & _SECURE_ALIAS:
            return False
        return self.client.read(_SAU_CTRL, 4) != bytes(4) or self._is_non_secure()

    def _step_borrowed(self, code: bytes, inputs: dict[str, int]) -> int:
        with self._steps.unseen():
            return super()._step_borrowed(code, inputs)

    def _end_sleep(self) -> None:
        # QEMU's Arm CPUs all have an FIQ input. It ends WFI, and an M-profile core does nothing else with it.
        self._emulator.qtest.set_input(self._cpu_path, _FIQ, True)
        self.run_instruction(cortex_m.NOP)
        self._emulator.qtest.set_input(self._cpu_path, _FIQ, False)

    def _read_protected(self, address: int, size: int, kind: Kind) -> bytes:
        # qtest would get a device's Non-secure view, and miss its refusal of a privileged core's access.
        if kind is Kind.DEVICE and (cortex_m.is_armv8(self.target.arch.cpu) or self._is_privileged()):
            return super()._read_protected(address, size, kind)
        if self._may_be_non_secure(address):
            with self.secure():
                return super()._read_protected(address, size, kind)
        return self._emulator.qtest.read(address, size)

    def _write_protected(self, address: int, data: bytes) -> None:
        if self._may_be_non_secure(address):
            with self.secure():
                super()._write_protected(address, data)
        elif self.kind_of(address, len(data)) is Kind.RAM:
            self._emulator.qtest.write(address, data)
        else:
            super()._write_protected(address, data)

    @cached_property
    def _cpu_path(self) -> str:
        return str(self._emulator.qmp.execute("query-cpus-fast")[0]["qom-path"])
