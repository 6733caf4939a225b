"""Makes up for what QEMU's gdb stub drops or hides, whoever started that QEMU.

The stub answers OK to a write to a peripheral or to nothing, and ignores it; QEMU 7 does not show
the special registers, and QEMU 10 ignores writes to them. So the core does these itself: we borrow a few
bytes of code for one instruction, step it, and put everything back. QEMU's own map of the address space says
which writes need that.

An unprivileged core is first made privileged, by way of a HardFault that is undone at once.
"""

from __future__ import annotations

import contextlib
import enum
import re
import struct
from collections.abc import Iterator, Sequence

from hil.arch import cortex_m
from hil.backends.gdbremote.client import Client
from hil.backends.gdbremote.codec import SIGTRAP, Exited, Stopped
from hil.backends.gdbremote.core import RemoteCore
from hil.errors import ArgumentError, DeviceLost, Unsupported
from hil.target.model import Region, Target

_PAGE = 1024
_FAULT_STATUS = (cortex_m.CFSR, cortex_m.HFSR)
_EXCEPTION_FRAME = 108  # with FP state and padding
_STEP_ATTEMPTS = 5
_WAKE_TIMEOUT_S = 1.0

_BX_LR = b"\x70\x47"
#: WFI, and WFE, in which a newer QEMU sleeps too. Each has two widths.
_WAITS = (b"\x30\xbf", b"\xaf\xf3\x03\x80", b"\x20\xbf", b"\xaf\xf3\x02\x80")
_SPECIAL = {"msp": 8, "psp": 9, "primask": 16, "control": 20}  # the SYSm field of mrs and msr
_SPECIAL_MAINLINE = {"basepri": 17, "faultmask": 19}
#: They read as 0 in that state.
_SPECIAL_NON_SECURE = {"msp_ns": 0x88, "psp_ns": 0x89, "primask_ns": 0x90, "control_ns": 0x94}
_FROM_SECURE, _TO_SECURE = 0x40, 0x01  # of EXC_RETURN

_MAP_LINE = re.compile(
    r"^ +([0-9a-f]+)-([0-9a-f]+) \(prio (-?\d+), ([\w/ -]+)\): (.*?)(?: @.*)?\r?$", re.MULTILINE
)
_PLACEHOLDER_PRIORITY = "-1000"


class Kind(enum.Enum):
    RAM = enum.auto()
    ROM = enum.auto()
    FLASH = enum.auto()  # code can program it, through a controller
    DEVICE = enum.auto()


_KINDS = {"ram": Kind.RAM, "rom": Kind.ROM, "romd": Kind.FLASH}


class CoreStuck(DeviceLost):
    """QEMU is well, but its core can fetch no instruction."""


class QemuCore(RemoteCore):
    stops_before_write = True

    def __init__(self, client: Client, target: Target) -> None:
        super().__init__(client, target)
        special = (*_SPECIAL, *_SPECIAL_MAINLINE)  # as prefixes, they cover the limits and the banked copies
        self._layout = {name: entry for name, entry in self._layout.items() if not name.startswith(special)}
        #: How many instructions of ours the core has run.
        self.borrowed = 0
        self._may_sleep = self._is_undoing = False
        #: What QEMU's map shows to be a placeholder, which reads as 0 and ignores writes.
        self.unimplemented: list[Region] = []
        self._map = self._read_map()
        self.has_bit_band = any(region.name == "bitband" for region, _ in self._map)
        self._is_mainline = cortex_m.is_mainline(target.arch.cpu)
        self._specials = {
            **_SPECIAL,
            **(_SPECIAL_MAINLINE if self._is_mainline else {}),
            **(_SPECIAL_NON_SECURE if cortex_m.is_armv8(target.arch.cpu) else {}),
        }

    def kind_of(self, address: int, size: int) -> Kind | None:
        """What the machine has in the range. None if there is a gap, or a mixture."""
        kinds = set()
        end = address + size
        for region, kind in self._map:
            if region.contains(address):
                kinds.add(kind)
                address = region.end
                if address >= end:
                    return kinds.pop() if len(kinds) == 1 else None
        return None

    def read(self, address: int, size: int) -> bytes:
        data = self.client.read(address, size)
        if data is not None:
            return data
        if (kind := self.kind_of(address, size)) is None:
            raise ArgumentError(f"cannot read {size} bytes at {address:#010x}: nothing is mapped there")
        return self._read_protected(address, size, kind)

    def write(self, address: int, data: bytes) -> None:
        kind = self.kind_of(address, len(data))
        if kind is Kind.DEVICE:
            is_beyond_the_mpu = address >= cortex_m.SYSTEM_SPACE
            with self._privileged() if is_beyond_the_mpu else self._unprotected():
                self._write_device(address, data)
            return
        if kind is Kind.RAM:
            self.write_memory(address, data)
            # A protection controller hides whether what lies behind it is RAM.
            if self.target.region_of(address, len(data)) or self.read(address, len(data)) == data:
                return
        why = "that is read-only memory" if kind else "nothing is mapped there"
        raise ArgumentError(f"cannot write {len(data)} bytes at {address:#010x}: {why}")

    def write_memory(self, address: int, data: bytes) -> None:
        if self.kind_of(address, len(data)) in (None, Kind.DEVICE):
            raise ArgumentError(
                f"cannot flash {len(data)} bytes at {address:#010x}: QEMU's machine has no memory there; "
                "link the image for this machine"
            )
        if not self.client.write(address, data):
            self._write_protected(address, data)

    def forget(self) -> None:
        super().forget()
        self._may_sleep = False

    def interrupted(self) -> None:
        self._may_sleep = True

    def set(self, name: str, value: int) -> None:
        if name == "pc" and value & ~1 != self.get("pc"):
            self._wake()
        super().set(name, value)

    def start(self, action: bytes = b"c", before: Sequence[bytes] = ()) -> None:
        self._may_sleep = False
        super().start(action, before)

    def step(self) -> Stopped | Exited:
        self._wake()
        pc = self.get("pc")
        code = self.client.read(pc, 4) or b""
        if wait := next((wait for wait in _WAITS if code.startswith(wait)), None):  # it would sleep for good
            self.set("pc", pc + len(wait))
            return Stopped(0)
        return self._step_surely()

    def _step_surely(self, before: Sequence[bytes] = ()) -> Stopped | Exited:
        """Step, and again if a timer has ended the step ahead of its instruction."""
        registers = [self.get(name) for name in cortex_m.GENERAL]
        for _ in range(_STEP_ATTEMPTS):
            self.start(b"s", before)
            stop = self.await_stop()
            if stop != Stopped(SIGTRAP) or [self.get(name) for name in cortex_m.GENERAL] != registers:
                break
        return stop

    def run_instruction(self, code: bytes, **inputs: int) -> int | None:
        """Run one instruction with `inputs` in the registers. Gives r0, or None if it faulted."""
        with self._registers_kept("r0", *inputs):
            if self._step_borrowed(code, inputs) + len(code) == self.get("pc"):
                return self.get("r0")
            if self._is_undoing:
                why = "cannot run code even in the fault handler; check the MPU"
                raise CoreStuck(str(self.client.transport.fail(why)))
            self._is_undoing = True
            try:
                self.leave_exception()
            finally:
                self._is_undoing = False
            return None

    def leave_exception(self, *, privileged: bool = False) -> None:
        """At a handler's entry: return at once to what it interrupted, and not into a pending interrupt."""
        has_crossed = self.get("lr") & (_FROM_SECURE | _TO_SECURE) == _TO_SECURE
        bank = "_ns" if has_crossed and "primask_ns" in self._specials else ""
        primask, control = self.get(f"primask{bank}"), self.get(f"control{bank}")
        self.set(f"primask{bank}", 1)
        if control & cortex_m.CONTROL_NPRIV:
            self.set(f"control{bank}", control & ~cortex_m.CONTROL_NPRIV)
        self._step_borrowed(_BX_LR, {})
        # With AIRCR.PRIS, the Non-secure mask lets a Secure interrupt in.
        bank = bank if bank and self._is_secure() else ""
        self.set(f"primask{bank}", primask)
        if control & cortex_m.CONTROL_NPRIV and not privileged:
            self.set(f"control{bank}", self.get(f"control{bank}") | cortex_m.CONTROL_NPRIV)

    @contextlib.contextmanager
    def _registers_kept(self, *names: str) -> Iterator[None]:
        self._wake()
        saved = {name: self.get(name) for name in ("pc", "xpsr", *names)}
        try:
            yield
        finally:
            for name, value in saved.items():
                self.set(name, value)

    @contextlib.contextmanager
    def _privileged(self) -> Iterator[None]:
        if self._is_privileged():
            yield
            return
        self._gain_privilege()
        try:
            yield
        finally:
            self.set("control", self.get("control") | cortex_m.CONTROL_NPRIV)

    @contextlib.contextmanager
    def _unprotected(self) -> Iterator[None]:
        """Have the core privileged, and the MPU off."""
        with self._privileged():
            control = int.from_bytes(self.client.read(cortex_m.MPU_CTRL, 4) or b"", "little")
            if control:
                self.run_instruction(cortex_m.STORES_R0[4], r0=0, r1=cortex_m.MPU_CTRL)
            try:
                yield
            finally:
                if control:
                    self.run_instruction(cortex_m.STORES_R0[4], r0=control, r1=cortex_m.MPU_CTRL)

    def _gain_privilege(self) -> None:
        if not self.has_room_for_exception():
            raise Unsupported(f"QEMU cannot do this for an unprivileged core whose sp is {self.get('sp'):#x}")
        with self._registers_kept():
            self._step_borrowed(cortex_m.BKPT, {})
            self.leave_exception(privileged=True)
            if self._is_mainline:
                self.run_instruction(cortex_m.STORES_R0[4], r0=cortex_m.HFSR_FORCED, r1=cortex_m.HFSR)

    def has_room_for_exception(self) -> bool:
        return self.kind_of(self.get("sp") - _EXCEPTION_FRAME, _EXCEPTION_FRAME) is Kind.RAM

    def _step_borrowed(self, code: bytes, inputs: dict[str, int]) -> int:
        site, original = self._find_site(len(code))
        for name, value in {
            **inputs,
            "pc": site,
            "xpsr": cortex_m.clean_xpsr(self.get("xpsr")),
        }.items():
            self.set(name, value)
        self._step_surely(self.client.write_packets(site, code))
        self.borrowed += 1
        self.client.write(site, original)
        return site

    def _find_site(self, size: int) -> tuple[int, bytes]:
        """Where the core can execute. An MPU may hide a page of flash from us, and often forbids RAM."""
        pc, flash = self.get("pc"), self.target.memory["flash"]
        sites = (pc, pc + _PAGE & -_PAGE, flash.origin, flash.origin + _PAGE)
        for site in sorted(sites, key=lambda site: not flash.contains(site, size)):
            if self.kind_of(site, size) not in (None, Kind.DEVICE) and (
                original := self.client.read(site, size)
            ):
                return site, original
        raise Unsupported(f"QEMU's gdb stub cannot reach any code with the core stopped at {pc:#010x}")

    def _wake(self) -> None:
        """End a WFI. A halt does not, as it does on silicon, and the core would sleep on at its new pc."""
        if self._may_sleep:
            self._may_sleep = False
            pc = self.get("pc")
            before = self.client.read(pc - 4, 4) if pc >= 4 else None
            if before is None or before.endswith(_WAITS):
                self._end_sleep()

    def _end_sleep(self) -> None:
        """Wait for an interrupt, without taking it: nothing else ends a sleep, and the stub raises none."""
        with self._registers_kept():
            site, original = self._find_site(len(cortex_m.NOP))
            self.set("pc", site)
            self.set("xpsr", cortex_m.clean_xpsr(self.get("xpsr")))
            self.start(b"s", [b"Qqemu.sstep=3", *self.client.write_packets(site, cortex_m.NOP)])  # timers run
            stop = self.client.wait(_WAKE_TIMEOUT_S)
            if stop is None:
                self.client.interrupt()
                self.await_stop()
            self.client.requests([b"Qqemu.sstep=7", *self.client.write_packets(site, original)])
        if stop is None:
            self._may_sleep = True
            raise Unsupported(
                "the core sleeps in WFI with no interrupt coming, and QEMU's gdb stub cannot wake it; "
                "reset the device, or use the qemu backend"
            )

    def _read_protected(self, address: int, size: int, kind: Kind) -> bytes:
        """Read what the stub has refused: it obeys the MPU and privilege, as no debug port does."""
        with self._unprotected():
            data = self.client.read(address, size)
        if data is None:
            raise _denial("read", address)
        return data

    def _write_protected(self, address: int, data: bytes) -> None:
        with self._unprotected():
            if not self.client.write(address, data):
                raise _denial("write", address)

    def _write_device(self, address: int, data: bytes) -> None:
        # Should a store fault, the core needs a stack to take the fault on, and then its status put back.
        stack = self.get("sp") if self.has_room_for_exception() else self.target.memory["ram"].end
        frame = self.client.read(stack - _EXCEPTION_FRAME, _EXCEPTION_FRAME)
        status = {at: self.client.read(at, 4) for at in _FAULT_STATUS if self._is_mainline}
        offset = 0
        while offset < len(data):
            at = address + offset
            width = next(
                width for width in cortex_m.STORES_R0 if at % width == 0 and offset + width <= len(data)
            )
            value = int.from_bytes(data[offset : offset + width], "little")
            if self.run_instruction(cortex_m.STORES_R0[width], r0=value, r1=at, sp=stack) is None:
                for register, before in status.items():
                    if before is not None:
                        fresh = self.read_word(register) & ~int.from_bytes(before, "little")
                        self.run_instruction(cortex_m.STORES_R0[4], r0=fresh, r1=register)
                self.client.write(stack - _EXCEPTION_FRAME, frame or b"")
                raise _denial("write", at)
            offset += width

    def _is_privileged(self) -> bool:
        """Whether the core is privileged. Otherwise it cannot read CPUID, and neither can the stub."""
        return self.client.read(cortex_m.CPUID, 4) is not None

    def _is_secure(self) -> bool:
        """Whether a core with TrustZone is privileged and Secure: only then does CPUID have its alias."""
        return any(self.client.read(cortex_m.CPUID + cortex_m.NON_SECURE_ALIAS, 4) or b"")

    def _special(self, name: str) -> int:
        if name not in self._specials:
            raise Unsupported(f"QEMU's {self.target.cpu} has no register '{name}'")
        return self._specials[name]

    def _get_hidden(self, name: str) -> int:
        code = struct.pack("<2H", 0xF3EF, 0x8000 | self._special(name))  # mrs r0, name
        with contextlib.nullcontext() if name == "control" else self._privileged():
            value = self.run_instruction(code)
        if value is None:
            raise Unsupported(f"QEMU cannot read {name} here: the core cannot run code at its pc")
        return value

    def _set_hidden(self, name: str, value: int) -> None:
        code = struct.pack("<2H", 0xF380, 0x8800 | self._special(name))  # msr name, r0
        if name == "control" and not self._is_privileged():
            self._gain_privilege()
        with self._privileged():
            if self.run_instruction(code, r0=value) is None:
                raise Unsupported(f"QEMU cannot write {name} here: the core cannot run code at its pc")

    def _read_map(self) -> list[tuple[Region, Kind]]:
        views = self.client.monitor("info mtree -f")[1].split("FlatView")
        view = next((view for view in views if 'AS "cpu-memory-0"' in view), None)
        if view is None:
            raise Unsupported("this QEMU does not show the core's address space with `info mtree -f`")
        found = []
        for first, last, priority, word, name in _MAP_LINE.findall(view):
            kind = Kind.RAM if name == "tz-mpc-upstream" else _KINDS.get(word, Kind.DEVICE)
            region = Region(name, int(first, 16), int(last, 16) - int(first, 16) + 1)
            found.append((region, kind))
            if priority == _PLACEHOLDER_PRIORITY or name == "nvic-default":
                self.unimplemented.append(region)
        return found


def _denial(verb: str, address: int) -> ArgumentError:
    return ArgumentError(f"cannot {verb} {address:#010x}: the access faults; check the address and the width")
