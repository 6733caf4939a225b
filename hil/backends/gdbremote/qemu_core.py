"""Makes up for what QEMU's gdb stub drops or hides, whoever started that QEMU.

The stub answers OK to a write to a peripheral or to nothing, and ignores it; QEMU 7 does not show
the special registers. So the core does these itself: we borrow a few bytes of code for one instruction,
step it, and put everything back. QEMU's own map of the address space says which writes need that.
"""

from __future__ import annotations

import enum
import re
import struct
from collections.abc import Sequence
from functools import cached_property

from hil.backends.gdbremote.client import Client
from hil.backends.gdbremote.codec import Exited, Stopped
from hil.backends.gdbremote.core import IPSR, THUMB, Core
from hil.errors import ArgumentError, Unsupported
from hil.target.model import Region, Target

_PAGE = 1024
_SYSTEM = Region("system", 0xE0000000, 0x100000)
_FAULT_STATUS = (0xE000ED28, 0xE000ED2C)  # CFSR and HFSR; writing a 1 clears a bit
_EXCEPTION_FRAME = 256  # with room for FP state
_SPSEL = 2

_BX_LR = b"\x70\x47"
_WFI = (b"\x30\xbf", b"\xaf\xf3\x03\x80")
_STORES = {4: b"\x08\x60", 2: b"\x08\x80", 1: b"\x08\x70"}  # str, strh and strb r0, [r1]
_SPECIAL = {"msp": 8, "psp": 9, "primask": 16, "control": 20}  # the SYSm field of mrs and msr
_SPECIAL_MAINLINE = {"basepri": 17, "faultmask": 19}

_MAP_LINE = re.compile(r"^ +([0-9a-f]+)-([0-9a-f]+) \(prio -?\d+, ([\w/ -]+)\): (\S*)", re.MULTILINE)


class Kind(enum.Enum):
    RAM = enum.auto()
    ROM = enum.auto()
    DEVICE = enum.auto()


class QemuCore(Core):
    stops_before_write = True

    def __init__(self, client: Client, target: Target) -> None:
        super().__init__(client, target)
        #: How many instructions of ours the core has run.
        self.borrowed = 0
        self._may_sleep = False
        self._is_mainline = target.architecture not in ("armv6-m", "armv8-m.base")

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
        if self.kind_of(address, size) is None:
            raise ArgumentError(f"cannot read {size} bytes at {address:#010x}: nothing is mapped there")
        return self._read_protected(address, size)

    def write(self, address: int, data: bytes) -> None:
        kind = self.kind_of(address, len(data))
        if kind is Kind.DEVICE:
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
        """Write RAM or ROM."""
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
        if wfi := next((wfi for wfi in _WFI if code.startswith(wfi)), None):  # it would sleep for good
            self.set("pc", pc + len(wfi))
            return Stopped(0)
        return super().step()

    def run_instruction(self, code: bytes, **inputs: int) -> int | None:
        """Run one instruction with `inputs` in the registers. Gives r0, or None if it faulted."""
        self._wake()
        saved = {name: self.get(name) for name in ("r0", "pc", "xpsr", *inputs)}
        site = self._step_borrowed(code, inputs)
        result: int | None = self.get("r0")
        if self.get("pc") != site + len(code):
            result = None
            self.leave_exception()
        for name, value in saved.items():
            self.set(name, value)
        return result

    def leave_exception(self) -> None:
        """At a handler's entry: return at once to what it interrupted."""
        self._step_borrowed(_BX_LR, {})

    def _step_borrowed(self, code: bytes, inputs: dict[str, int]) -> int:
        site, original = self._find_site(len(code))
        for name, value in {**inputs, "pc": site, "xpsr": self.get("xpsr") & IPSR | THUMB}.items():
            self.set(name, value)
        self.start(b"s", self.client.write_packets(site, code))
        self.await_stop()
        self.borrowed += 1
        self.client.write(site, original)
        return site

    def _find_site(self, size: int) -> tuple[int, bytes]:
        """Where the core can execute: at pc, unless that is nowhere, or in a page that the MPU hides."""
        pc, flash = self.get("pc"), self.target.memory["flash"]
        for site in (pc, pc + _PAGE & -_PAGE, flash.origin, flash.origin + _PAGE):
            if self.kind_of(site, size) in (Kind.RAM, Kind.ROM) and (
                original := self.client.read(site, size)
            ):
                return site, original
        raise Unsupported(f"QEMU's gdb stub cannot reach any code with the core stopped at {pc:#010x}")

    def _wake(self) -> None:
        """A halt does not end WFI as it does on silicon, and the core would sleep on at its new pc."""
        if self._may_sleep:
            self._may_sleep = False
            pc = self.get("pc")
            before = self.client.read(pc - 4, 4) if pc >= 4 else None
            if before is None or before.endswith(_WFI):
                self._end_sleep()

    def _end_sleep(self) -> None:
        """Only an interrupt can, and the stub has no way to raise one."""

    def _read_protected(self, address: int, size: int) -> bytes:
        """The stub obeys the MPU and the core's privilege, as no debug port does."""
        raise Unsupported(self._denial("read", address))

    def _write_protected(self, address: int, data: bytes) -> None:
        raise Unsupported(self._denial("write", address))

    def _denial(self, verb: str, address: int) -> str:
        return (
            f"QEMU does not let a debugger {verb} {address:#010x} here: the core is unprivileged, the MPU "
            "forbids it, or the device refuses that width; stop the firmware in privileged code"
        )

    def _write_device(self, address: int, data: bytes) -> None:
        if _SYSTEM.overlaps(address, len(data)) and not self._is_privileged():
            self._write_protected(address, data)
            return
        # Should a store fault, the core needs a stack to take the fault on, and then its status put back.
        sp, ram = self.get("sp"), self.target.memory["ram"]
        stack = sp if self.kind_of(sp - _EXCEPTION_FRAME, _EXCEPTION_FRAME) is Kind.RAM else ram.end
        frame = self.client.read(stack - _EXCEPTION_FRAME, _EXCEPTION_FRAME)
        status = {at: self.client.read(at, 4) for at in _FAULT_STATUS if self._is_mainline}
        offset = 0
        while offset < len(data):
            at = address + offset
            width = next(width for width in _STORES if at % width == 0 and offset + width <= len(data))
            value = int.from_bytes(data[offset : offset + width], "little")
            if self.run_instruction(_STORES[width], r0=value, r1=at, sp=stack) is None:
                for register, before in status.items():
                    if before is not None:
                        fresh = self.read_word(register) & ~int.from_bytes(before, "little")
                        self.run_instruction(_STORES[4], r0=fresh, r1=register)
                self.client.write(stack - _EXCEPTION_FRAME, frame or b"")
                raise ArgumentError(f"cannot write {width} bytes at {at:#010x}: the access faults")
            offset += width

    def _is_privileged(self) -> bool:
        """Unprivileged code cannot read CPUID, and then neither can the stub."""
        return self.client.read(0xE000ED00, 4) is not None

    def _special(self, name: str, verb: str) -> int:
        number = _SPECIAL.get(name) or (_SPECIAL_MAINLINE.get(name) if self._is_mainline else None)
        if number is None:
            raise Unsupported(f"QEMU's {self.target.cpu} has no register '{name}'")
        if (name, verb) != ("control", "read") and not self._is_privileged():
            raise Unsupported(f"this QEMU cannot {verb} {name} while the core is unprivileged")
        return number

    def _get_hidden(self, name: str) -> int:
        if name in ("msp", "psp") and not self._is_privileged():
            in_use = "psp" if self._get_hidden("control") & _SPSEL else "msp"
            if name == in_use:
                return self.get("sp")
        value = self.run_instruction(struct.pack("<2H", 0xF3EF, 0x8000 | self._special(name, "read")))
        if value is None:
            raise Unsupported(f"QEMU cannot read {name} here: the core cannot run code at its pc")
        return value

    def _set_hidden(self, name: str, value: int) -> None:
        code = struct.pack("<2H", 0xF380, 0x8800 | self._special(name, "write"))
        if self.run_instruction(code, r0=value) is None:
            raise Unsupported(f"QEMU cannot write {name} here: the core cannot run code at its pc")

    @cached_property
    def _map(self) -> list[tuple[Region, Kind]]:
        views = self.client.monitor("info mtree -f")[1].split("FlatView")
        view = next((view for view in views if 'AS "cpu-memory-0"' in view), None)
        if view is None:
            raise Unsupported("this QEMU does not show the core's address space with `info mtree -f`")
        found = []
        for first, last, word, name in _MAP_LINE.findall(view):
            is_ram = word == "ram" or name == "tz-mpc-upstream"
            kind = Kind.RAM if is_ram else Kind.ROM if word in ("rom", "romd") else Kind.DEVICE
            found.append((Region(name, int(first, 16), int(last, 16) - int(first, 16) + 1), kind))
        return found
