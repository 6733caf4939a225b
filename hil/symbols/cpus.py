"""What unwinding needs to know of each CPU: its DWARF register numbers, and the shape of a call."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from hil.symbols.dwarf.callframes import FrameRules, Rule
from hil.symbols.elf import ElfFile

_LONGEST_PROLOGUE = 32  # bytes
# call rel32, or call through a register or memory with each length of operand.
_X86_CALL = re.compile(
    rb"(\xe8.{4}|\xff([\x10-\x17\xd0-\xd7]|[\x14\x50-\x57].|\x54..|[\x15\x90-\x97].{4}|[\x14\x94].{5}))\Z",
    re.DOTALL,
)


class Cpu(NamedTuple):
    names: Mapping[int, str]  # of the general registers, as `DebugDevice` has them
    preserved: frozenset[str]  # across a call
    # For each DWARF number: the device's registers that make it up, and the bytes in each.
    float_registers: Mapping[int, tuple[tuple[str, ...], int]]
    stack_pointer: int
    return_column: int
    address_mask: int  # without the Thumb bit, or the bits of pointer authentication


_X86_NAMES = ["rax", "rdx", "rcx", "rbx", "rsi", "rdi", "rbp", "sp", *(f"r{n}" for n in range(8, 16)), "pc"]

CPUS = {
    "arm": Cpu(
        dict(enumerate([*(f"r{n}" for n in range(13)), "sp", "lr", "pc"])),
        frozenset(f"r{n}" for n in range(4, 12)),
        {64 + n: ((f"s{n}",), 4) for n in range(32)}
        | {256 + n: ((f"s{2 * n}", f"s{2 * n + 1}"), 4) for n in range(16)},
        stack_pointer=13,
        return_column=14,
        address_mask=0xFFFFFFFE,
    ),
    "x86_64": Cpu(
        dict(enumerate(_X86_NAMES)),
        frozenset({"rbx", "rbp", "r12", "r13", "r14", "r15"}),
        {17 + n: ((f"xmm{n}",), 16) for n in range(16)},
        stack_pointer=7,
        return_column=16,
        address_mask=(1 << 64) - 1,
    ),
    "aarch64": Cpu(
        dict(enumerate([*(f"x{n}" for n in range(31)), "sp", "pc"])),
        frozenset(f"x{n}" for n in range(19, 30)),
        {64 + n: ((f"v{n}",), 16) for n in range(32)},
        stack_pointer=31,
        return_column=30,
        address_mask=(1 << 48) - 1,
    ),
}


def follows_call(elf: ElfFile, address: int) -> bool:
    """Is the instruction before `address` a call?"""
    if elf.machine == "x86_64":
        return any(_X86_CALL.match(elf.read(address - size, size)) for size in range(2, 8))
    if elf.machine == "aarch64":
        word = int.from_bytes(elf.read(address - 4, 4), "little")
        return (
            word >> 26 == 0x25 or word & 0xFEFFF000 == 0xD63F0000
        )  # bl; blr, with or without authentication
    first, last = (int.from_bytes(elf.read(address - back, 2), "little") for back in (4, 2))
    return last & 0xFF87 == 0x4780 or (first & 0xF800 == 0xF000 and last & 0xD000 == 0xD000)  # blx; bl


def rules_at_entry(machine: str) -> FrameRules:
    """What holds just after a call, and all through a leaf that leaves the stack alone."""
    cpu = CPUS[machine]
    if machine == "x86_64":
        return FrameRules(
            cpu.return_column, cpu.stack_pointer, 8, saved={cpu.return_column: Rule("at offset", -8)}
        )
    return FrameRules(cpu.return_column, cpu.stack_pointer)


def rules_from_thumb_prologue(code: bytes) -> FrameRules:
    """For a function with no CFI, such as most assembly. `code` runs from its entry to the current pc."""
    rules = rules_at_entry("arm")
    halves = (
        int.from_bytes(code[at : at + 2], "little") for at in range(0, min(len(code), _LONGEST_PROLOGUE), 2)
    )
    for first in halves:
        second = next(halves, 0) if first >= 0xE800 else 0
        pushed = 0
        if first & 0xFE00 == 0xB400:  # push
            pushed = first & 0xFF | (first & 0x100) << 6
        elif first == 0xE92D:  # push.w
            pushed = second
        elif first == 0xF84D and second & 0x0FFF == 0x0D04:  # str rN, [sp, #-4]!
            pushed = 1 << (second >> 12)
        elif first & 0xFF80 == 0xB080:  # sub sp, #n
            rules.cfa_offset += 4 * (first & 0x7F)
        elif first & 0xFFBF == 0xED2D:  # vpush
            rules.cfa_offset += 4 * (second & 0xFF)
        elif first & 0xFE00 == 0xBC00 or first in (0xE8BD, 0x4770):  # pop, pop.w, bx lr
            break  # what follows is another path
        for register in reversed(range(15)):
            if pushed >> register & 1:
                rules.cfa_offset += 4
                rules.saved.setdefault(register, Rule("at offset", -rules.cfa_offset))
    return rules
