"""A chip's flash and RAM."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Callable

from hil._region import Region
from hil.simulator.bus import PAGE

ERASED = 0xFF


class Memory:
    """The bytes of one region. The engine maps the whole pages that hold them."""

    def __init__(self, region: Region, is_flash: bool, on_change: Callable[[Memory, int, int], None]) -> None:
        self.region = region
        self.origin, self.end = region.origin, region.end
        self.is_flash = is_flash
        self.pages = range(region.origin & -PAGE, region.end + PAGE - 1 & -PAGE)
        self.mapping = mmap.mmap(-1, len(self.pages))
        self.pointer = ctypes.addressof(ctypes.c_char.from_buffer(self.mapping))
        #: Whoever writes to it must tell the engine, as `put` does.
        self.cells = memoryview(self.mapping)[region.origin - self.pages.start :][: region.size]
        #: What it holds when new, ahead of erased bytes.
        self.factory_contents = b""
        #: Set by each change but the core's own stores to RAM. A wipe clears one, and mending the other.
        self.is_dirty = self.needs_mending = False
        self._on_change = on_change
        if is_flash:
            ctypes.memset(self.pointer, ERASED, len(self.pages))

    def get(self, address: int, size: int) -> bytes:
        return self.cells[address - self.origin : address - self.origin + size].tobytes()

    def put(self, address: int, data: bytes) -> None:
        self.cells[address - self.origin : address - self.origin + len(data)] = data
        self._on_change(self, address, len(data))

    def fill(self, byte: int, address: int | None = None, size: int | None = None) -> None:
        """Set a range, or all of it."""
        address = self.origin if address is None else address
        size = self.end - address if size is None else size
        if not self.region.contains(address, size):
            raise IndexError(f"{size} bytes at {address:#x} are outside {self.region}")
        ctypes.memset(self.pointer + address - self.pages.start, byte, size)
        self._on_change(self, address, size)

    def program(self, address: int, size: int, value: int) -> None:
        """Store as flash does, where only an erase sets bits."""
        held = int.from_bytes(self.get(address, size), "little")
        self.put(address, (held & value).to_bytes(size, "little"))
