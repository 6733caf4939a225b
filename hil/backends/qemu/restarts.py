"""Finds code that restarts SysTick and sets its next reload value with the very next instruction.

A tickless kernel does so to finish a tick: it loads what is left, clears the count, enables the timer, and
puts the whole tick back. A chip has taken the rest by then. QEMU takes it an instruction later, and so gets
the whole tick instead: the kernel's time falls behind at each waking, or stands still. A stop at that last
store lets QEMU catch up, and takes only one cycle of SysTick, which is the next deadline.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

from hil.arch import cortex_m
from hil.arch.cortex_m import thumb

_SYST_CSR = cortex_m.SYST_RVR - 4
_RESTART = [cortex_m.SYST_CVR, _SYST_CSR, cortex_m.SYST_RVR]
#: Where code gets SysTick's address from: a literal, `mov.w` or `movt`.
_ADDRESS = re.compile(rb"[\0\x10\x14\x18]\xe0\0\xe0|\x4f\xf0\xe0[\x20-\x2e]|\xce\xf2\0[\0-\x0e]")
_BEFORE, _AFTER = 1024, 512  # bytes of code around that


class _Store(NamedTuple):
    start: int
    end: int
    register: int


@functools.lru_cache(maxsize=64)
def find_restarts(address: int, code: bytes) -> frozenset[int]:
    """The address of the last store of each."""
    windows: list[list[int]] = []
    for match in _ADDRESS.finditer(code):
        start, end = max(match.start() - _BEFORE, 0) & ~1, match.end() + _AFTER
        if windows and start <= windows[-1][1]:
            windows[-1][1] = end
        else:
            windows.append([start, end])
    found = set()
    for start, end in windows:
        stores = list(_stores(address, code, start, end))
        for clear, enable, load in zip(stores, stores[1:], stores[2:], strict=False):
            if [clear.register, enable.register, load.register] == _RESTART and enable.end == load.start:
                found.add(address + load.start)
    return frozenset(found)


def _stores(address: int, code: bytes, start: int, end: int) -> Iterator[_Store]:
    """The stores to SysTick in that part of `code`.

    Branches and arithmetic are ignored: a register is taken to hold the last address that was put there.
    """
    constants = [0] * 16

    def load(number: int, at: int, offset: int) -> None:
        literal = (address + at + 4 & ~3) - address + offset
        if (value := int.from_bytes(code[literal : literal + 4], "little")) >= cortex_m.SYSTEM_SPACE:
            constants[number] = value

    for offset, first, second in thumb.instructions(code[start:end]):
        at, target, written = start + offset, second >> 8 & 15, 0
        if first >> 11 == 0b01001:  # ldr from a literal
            load(first >> 8 & 7, at, 4 * (first & 0xFF))
        elif first == 0xF8DF:
            load(second >> 12, at, second & 0xFFF)
        elif first == 0xF04F and second & 0xF0FF == 0x20E0:  # mov.w
            constants[target] = 0xE000E000
        elif first == 0xF24E and second & 0xF000 == 0:  # movw, of which movt makes a system address
            constants[target] = 0xE000E000 | second & 0xFF
        elif first >> 11 == 0b01100:  # str
            written = constants[first >> 3 & 7] + 4 * (first >> 6 & 31)
        elif first >> 4 == 0xF8C:
            written = constants[first & 15] + (second & 0xFFF)
        elif first >> 4 == 0xF84 and second >> 8 & 15 == 0b1100:  # with a negative offset
            written = constants[first & 15] - (second & 0xFF)
        if written in _RESTART:
            yield _Store(at, at + thumb.size_of(first), written)
