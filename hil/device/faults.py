"""Cortex-M faults in words. Bit names are those of the Armv7-M and Armv8-M reference manuals."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from dataclasses import dataclass

from hil.backends import cortex_m
from hil.backends.base import DebugDevice
from hil.errors import ArgumentError
from hil.target.model import Region

#: A stack pointer this far below the stack has overflowed it; one further off is simply wild.
LARGEST_FRAME = 15 << 20
NULL_PAGE = 1024
NULL = "a NULL pointer dereference"
BAD_CALL = "probably a call through a bad function pointer, or an overwritten return address"
LOCKUP = "lockup: a fault that the core could not take, such as one in a fault handler or with faults masked"
STRAY_BREAKPOINT = "a stray breakpoint instruction (bkpt)"

_MMARVALID, _BFARVALID, _STKOF = 1 << 7, 1 << 15, 1 << 20
_STACKING = 1 << 4 | 1 << 12
_CFSR_CAUSES = {
    20: "STKOF: the stack pointer ran past its limit",
    25: "DIVBYZERO: integer division by zero",
    24: "UNALIGNED: an unaligned access",
    19: "NOCP: a floating-point instruction while the FPU is off; enable it in CPACR before `ready`",
    18: "INVPC: an invalid exception return",
    17: f"INVSTATE: a jump to an address without the Thumb bit; {BAD_CALL}",
    16: "UNDEFINSTR: an undefined instruction",
    9: "PRECISERR: an access to a bad address",
    10: "IMPRECISERR: a write to a bad address, shortly before the place shown",
    8: f"IBUSERR: a jump to an address with no memory; {BAD_CALL}",
    1: "DACCVIOL: an access to a bad address that the MPU forbids",
    0: f"IACCVIOL: a jump to memory that is not executable; {BAD_CALL}",
    12: "STKERR: the stack pointer is wild",
    4: "MSTKERR: the stack pointer is wild, or points where the MPU forbids",
    11: "UNSTKERR: the stack pointer was wild on return from an exception",
    3: "MUNSTKERR: the MPU forbade the stack on return from an exception",
    13: "LSPERR: saving the floating-point state failed",
    5: "MLSPERR: the MPU forbade saving the floating-point state",
}
_SFARVALID = 1 << 6
_SFSR_CAUSES = {
    0: "INVEP: a Non-secure call to Secure code that is no entry point",
    1: "INVIS: an exception frame with a bad integrity signature",
    2: "INVER: an invalid exception return",
    3: "AUVIOL: a Non-secure access to Secure memory",
    4: "INVTRAN: a plain branch from Secure to Non-secure code",
    5: "LSPERR: the security attribution forbade saving the floating-point state",
    7: "LSERR: an error in the lazy saving of the floating-point state",
}


@dataclass(frozen=True)
class Fault:
    cause: str
    address: int | None
    #: Those of the code that faulted. Without "pc" if the core could not stack them.
    registers: dict[str, int]
    stack_limit: bool = False


def interrupted(debug: DebugDevice, registers: Mapping[str, int]) -> dict[str, int] | None:
    """At a handler's entry: the registers of the code that it interrupted."""
    from hil.symbols.unwind import exception_frame

    try:
        return exception_frame(registers, debug.read)
    except ArgumentError:
        return None


def decode(debug: DebugDevice, registers: dict[str, int], at_entry: bool, stack: Region | None) -> Fault:
    """`stack` is ours, whose limit we know."""
    exception = registers["xpsr"] & cortex_m.XPSR_IPSR
    mainline = cortex_m.is_mainline(debug.target)
    cfsr, hfsr, _, mmfar, bfar = struct.unpack("<5I", debug.read(cortex_m.CFSR, 20)) if mainline else (0,) * 5
    before = registers
    if at_entry:
        sp = registers.get("psp", registers["sp"]) if registers["lr"] & 4 else registers["sp"]
        # When the exception frame itself crosses the limit, the core drops it and leaves SP at the limit.
        is_lost = cfsr & _STACKING or (cfsr & _STKOF and not (stack and stack.contains(sp - 1)))
        before = (None if is_lost else interrupted(debug, registers)) or {"sp": sp}
    if exception not in cortex_m.FAULTS:
        name = cortex_m.exception_name(exception)
        return Fault(f"{name} came, and the firmware has no handler for it", None, before)

    address = mmfar if cfsr & _MMARVALID else bfar if cfsr & _BFARVALID else None
    causes = [text for bit, text in _CFSR_CAUSES.items() if cfsr >> bit & 1]
    refused_sp = _moved_to_sp(debug, before) if cfsr & _STKOF else None
    if refused_sp is not None and stack and not 0 <= stack.end - refused_sp <= LARGEST_FRAME:
        return Fault(f"the stack pointer is wild: {refused_sp:#010x} (STKOF)", None, before)
    if hfsr & cortex_m.HFSR_VECTTBL:
        causes.append("VECTTBL: the vector table cannot be read")
    if not causes and mainline and cortex_m.is_armv8(debug.target):
        sfsr, sfar = struct.unpack("<2I", debug.read(cortex_m.SFSR, 8))  # 0 without the Security Extension
        causes = [text for bit, text in _SFSR_CAUSES.items() if sfsr >> bit & 1]
        address = sfar if sfsr & _SFARVALID else None
    kind = cortex_m.FAULTS[exception]
    if not causes:
        cause, address = _deduce(debug, before)
        causes.append(cause)
    elif address is not None and address < NULL_PAGE:
        kind = f"{causes[0].partition(':')[0]}, {kind}"
        causes[0] = f"{NULL} at {address:#010x}"
    elif address is not None:
        causes[0] += f", {address:#010x}"
    if "pc" not in before:
        causes.append(f"sp is {before['sp']:#010x}, and the place of the fault was lost with the stack")
    status = f"; CFSR={cfsr:#010x}, HFSR={hfsr:#010x}" if mainline else ""
    cause = f"{'; '.join(causes)} ({kind}{status})"
    return Fault(cause, address, before, stack_limit=bool(cfsr & _STKOF))


def sleeping_in(debug: DebugDevice, pc: int) -> str | None:
    return {0xBF30: "WFI", 0xBF20: "WFE"}.get(_halfword(debug, pc - 2) or 0)


def follows_call(debug: DebugDevice, address: int) -> bool:
    last, first = _halfword(debug, address - 2) or 0, _halfword(debug, address - 4) or 0
    return last & 0xFF87 == 0x4780 or (first & 0xF800 == 0xF000 and last & 0xD000 == 0xD000)


def _moved_to_sp(debug: DebugDevice, registers: Mapping[str, int]) -> int | None:
    instruction = _halfword(debug, registers["pc"]) or 0 if "pc" in registers else 0
    return registers.get(f"r{instruction >> 3 & 15}") if instruction & 0xFF87 == 0x4685 else None


def _halfword(debug: DebugDevice, address: int) -> int | None:
    try:
        return int.from_bytes(debug.read(address, 2), "little")
    except ArgumentError:
        return None


def _deduce(debug: DebugDevice, registers: Mapping[str, int]) -> tuple[str, int | None]:
    """Armv6-M has no fault status, and `bkpt` sets none: read the cause off the instruction."""
    if "pc" not in registers:
        return "the stack pointer is wild", None
    pc = registers["pc"]
    instruction = _halfword(debug, pc)
    if instruction is None or not registers["xpsr"] >> 24 & 1 or debug.target.region_of(pc) is None:
        return f"a jump to {pc:#010x}; {BAD_CALL}", pc
    if instruction == 0xBEAB:
        return (
            "a semihosting call that nothing serves; enable semihosting in the gdb server or emulator",
            None,
        )
    if instruction >> 8 == 0xBE:
        return STRAY_BREAKPOINT, None
    if instruction >> 8 == 0xDF:
        return "an svc instruction that cannot be taken at this priority", None
    access = _access(instruction, registers)
    if access is None:
        return "an undefined instruction", None
    address, width = access
    if address % width:
        return f"an unaligned access of {width} bytes at {address:#010x}", address
    if address < NULL_PAGE:
        return f"{NULL} at {address:#010x}", address
    return f"an access to a bad address, {address:#010x}", address


def _access(instruction: int, registers: Mapping[str, int]) -> tuple[int, int] | None:
    """The address and width of a 16-bit load or store (Armv6-M reference manual, A5.2.4)."""
    group = instruction >> 12
    base, offset = registers[f"r{instruction >> 3 & 7}"], instruction >> 6 & 31
    if group == 0b0101:
        address, width = (
            base + registers[f"r{instruction >> 6 & 7}"],
            (4, 2, 1, 1, 4, 2, 1, 2)[instruction >> 9 & 7],
        )
    elif group in (0b0110, 0b0111, 0b1000):
        width = (4, 1, 2)[group - 0b0110]
        address = base + offset * width
    elif group == 0b1001:
        address, width = registers["sp"] + 4 * (instruction & 0xFF), 4
    elif group == 0b1100:
        address, width = registers[f"r{instruction >> 8 & 7}"], 4
    else:
        return None
    return address & 0xFFFFFFFF, width
