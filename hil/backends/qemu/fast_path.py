"""The doorbell, and the machine's memory without QEMU's help: quick, and there whatever the core is doing.

Memory is either shared with QEMU, or reached as that of our child process, which Linux allows a parent of the
same user unless Yama's `ptrace_scope` is above 1. QEMU sees a write made in neither way, and would go on
running its old translation of any code there. So its log is followed for code that it translates in RAM.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Sequence

from hil.backends.capabilities import MemoryFacts
from hil.backends.doorbell import SHARED_BELL_SIZE, Doorbell, SharedDoorbell, UnsharedDoorbell
from hil.backends.patches import Patches
from hil.backends.qemu.emulator import Emulator
from hil.errors import DeviceLost
from hil.target.model import Region

_PAGE = 1024  # a block of translated code ends with the instruction that leaves its first page
_LONGEST_INSTRUCTION = 4
_HOST_ADDRESS = re.compile(r" is 0x([0-9a-f]+)$")


class FastPath:
    """The fast path of one device, across its QEMU processes. It is the device's `LiveMemory`."""

    doorbell: Doorbell

    def __init__(
        self, facts: MemoryFacts, file_size: int, is_flashed: Callable[[int], bool], patches: Patches
    ) -> None:
        """`file_size` is that of the machine's shareable RAM. Flashed code is written only through QEMU."""
        self._is_flashed, self._patches = is_flashed, patches
        self.shared: SharedDoorbell | None = None
        if shared := facts.shared_ram:
            self.shared = SharedDoorbell(shared.origin, shared.size + SHARED_BELL_SIZE, file_size)
        self.doorbell = self.shared or UnsharedDoorbell(self)
        self._ram = self.flash = ProcessMemory()
        self._regions: Sequence[Region] = ()
        #: For each page of RAM that QEMU has translated code in, where that code starts.
        self._translated: dict[int, int] = {}

    def attach(self, emulator: Emulator, ram: Sequence[Region], flash: Region) -> None:
        """Go on with a new QEMU."""
        doorbell, self._emulator, self._translated = self.doorbell, emulator, {}
        self._close_memories()
        self._ram, self.flash = ProcessMemory(emulator, ram), ProcessMemory(emulator, [flash])
        shared = [Region("shared", self.shared.origin, self.shared.size)] if self.shared else []
        self._regions = [*ram, *shared]
        self._log = emulator.log
        self._log.follow_translations(self._note_translations)

        def answered() -> bool:
            doorbell.drain()
            return True

        emulator.client.transport.watch(doorbell.answer_fd, answered)
        doorbell.attach(emulator.cpu_thread, emulator.gdb_fd)
        doorbell.veto = self._after_answer

    def reaches(self, region: Region) -> bool:
        return self.read(region.origin, 1) is not None

    def read(self, address: int, size: int) -> bytes | None:
        if (shared := self.shared) and 0 <= (offset := address - shared.origin) <= shared.size - size:
            return shared.memory[offset : offset + size] if size >= 0 else None
        data = self._ram.read(address, size)
        data = self.flash.read(address, size) if data is None else data
        return data and self._patches.conceal(address, data)

    def write(self, address: int, data: bytes) -> bool:
        size = len(data)
        if (shared := self.shared) and 0 <= (offset := address - shared.origin) <= shared.size - size:
            shared.memory[offset : offset + size] = data
            return True
        if not self._ram.write(address, data):
            return False
        if self._translated and self._may_be_translated(address, address + size):
            with contextlib.suppress(DeviceLost):  # the next wait will tell why
                self._emulator.qtest.write(address, data)
        return True

    def drop_translations(self) -> None:
        """Have QEMU forget code in shared RAM, which is written without notice. Call it after each run."""
        shared, qtest = self.shared, self._emulator.qtest
        for page, start in list(self._translated.items()):
            if shared and 0 <= start - shared.origin < shared.size and not self._is_flashed(start):
                del self._translated[page]
                qtest.write(start, self.read(start, _PAGE - start % _PAGE) or b"")

    def note_wipe(self) -> None:
        """Note that QEMU itself has written all RAM, apart from what was flashed."""
        self._translated = {page: at for page, at in self._translated.items() if self._is_flashed(at)}

    def close(self) -> None:
        self.shared = None
        self._close_memories()
        self.doorbell.close()

    def _after_answer(self) -> bool:
        if self._log.has_complaint():
            return True
        if self._translated:
            self.drop_translations()
        return False

    def _note_translations(self, addresses: Iterable[int]) -> None:
        for address in addresses:
            if any(region.contains(address) for region in self._regions):
                page = address // _PAGE
                self._translated[page] = min(address, self._translated.get(page, address))

    def _may_be_translated(self, start: int, end: int) -> bool:
        pages = range((start - _LONGEST_INSTRUCTION) // _PAGE, end // _PAGE + 1)
        return any(self._translated.get(page, end) < end for page in pages)

    def _close_memories(self) -> None:
        self._ram.close()
        self.flash.close()


class ProcessMemory:
    """Regions of the machine in QEMU's own address space: as many as can be reached, perhaps none."""

    def __init__(self, emulator: Emulator | None = None, regions: Iterable[Region] = ()) -> None:
        self._fd = -1
        #: For each region: its origin, its end, and what turns an address in it into one of QEMU's own.
        self._windows: list[tuple[int, int, int]] = []
        if emulator is None or emulator.cpu_thread is None:
            return
        for region in regions:
            first, last = (_host_address(emulator, at) for at in (region.origin, region.end - 1))
            if first is not None and last == first + region.size - 1:
                self._windows.append((region.origin, region.end, first - region.origin))
        try:
            self._fd = os.open(f"/proc/{emulator.pid}/mem", os.O_RDWR)
        except OSError:
            self._windows = []

    def read(self, address: int, size: int) -> bytes | None:
        for origin, end, offset in self._windows:
            if origin <= address <= address + size <= end:
                try:
                    data = os.pread(self._fd, size, address + offset)
                except OSError:
                    return None
                return data if len(data) == size else None
        return None

    def write(self, address: int, data: bytes) -> bool:
        for origin, end, offset in self._windows:
            if origin <= address <= end - len(data):
                try:
                    return os.pwrite(self._fd, data, address + offset) == len(data)
                except OSError:
                    return False
        return False

    def close(self) -> None:
        fd, self._fd, self._windows = self._fd, -1, []
        if fd >= 0:
            os.close(fd)


def _host_address(emulator: Emulator, address: int) -> int | None:
    match = _HOST_ADDRESS.search(emulator.qmp.monitor(f"gpa2hva {address:#x}"))
    return int(match[1], 16) if match else None
