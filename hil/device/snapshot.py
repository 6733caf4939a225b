"""What has changed in the firmware's variables and the live buffers."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from hil.device.control.arena import Block
from hil.device.session.session import Session
from hil.symbols.elf import ElfFile

__tracebackhide__ = True


@dataclass(frozen=True)
class Change:
    """A run of changed bytes, `offset` bytes into the variable or buffer `symbol`."""

    symbol: str
    offset: int
    before: bytes
    after: bytes


@dataclass(frozen=True)
class _Copy:
    name: str
    address: int
    data: bytes
    owner: ElfFile | Block


class Snapshot:
    """A copy of the writable globals and the live buffers, to compare the device with later."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._boot = session.boot
        self._copies: list[_Copy] = []
        for table in session.tables:
            self._include(table.elf)
        for block in session.blocks:
            self._copy(block.label, block.address, block.size, block)
        session.snapshots.add(self)  # a module comes back only at its first use in a boot

    def diff(self) -> list[Change]:
        """The changes since the snapshot, in order of address. Buffers freed since are left out.

        Raises `StaleHandle` after a reboot.
        """
        self._boot.check()
        changes: list[Change] = []
        for copy in sorted(self._copies, key=lambda copy: copy.address):
            if not isinstance(copy.owner, Block) or copy.owner.alive:
                changes += _changes(copy, self._session.read(copy.address, len(copy.data)))
        return changes

    def _include(self, elf: ElfFile) -> None:
        for section in elf.sections:
            if section.writable and _holds_variables(section.name):
                self._copy(section.name, section.address, section.size, elf)

    def _copy(self, name: str, address: int, size: int, owner: ElfFile | Block) -> None:
        if size:
            self._copies.append(_Copy(name, address, self._session.read(address, size), owner))


def _holds_variables(section: str) -> bool:
    """Stacks and heaps change with every call, and the dynamic linker's tables are not the firmware's."""
    return not any(
        word in section.lower() for word in ("stack", "heap", ".got", ".dynamic", ".tbss", ".tdata")
    )


def _changes(copy: _Copy, now: bytes) -> Iterator[Change]:
    changed = np.flatnonzero(np.frombuffer(copy.data, np.uint8) != np.frombuffer(now, np.uint8))
    for run in np.split(changed, np.flatnonzero(np.diff(changed) > 1) + 1) if changed.size else ():
        start, end = int(run[0]), int(run[-1]) + 1
        while start < end:
            name, base, stop = copy.name, 0, end
            if isinstance(copy.owner, ElfFile):
                symbol = copy.owner.symbol_at(copy.address + start)
                if symbol is not None and symbol.address + symbol.size > copy.address + start:
                    name, base = symbol.name, symbol.address - copy.address
                    stop = min(end, base + symbol.size)
                else:
                    stop = start + 1  # padding, or data with no name
            yield Change(name, start - base, copy.data[start:stop], now[start:stop])
            start = stop
