"""A debugger's way into the simulated chip's memories and registers, and what it has flashed."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from hil.backends.base import PythonFailure
from hil.backends.contents import Contents
from hil.errors import ArgumentError, HilError
from hil.simulator.bus import BusError
from hil.simulator.chip import Chip
from hil.simulator.memory import ERASED, Memory
from hil.simulator.peripherals import CORE_REGISTERS
from hil.target.model import Region


class RunningModels:
    """Around what may run a model or a fake while the core does not run."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and not isinstance(error, HilError | BusError):
            raise PythonFailure(error) from None


def _transfers(address: int, size: int) -> Iterator[tuple[int, int]]:
    """The widest aligned accesses that cover a range."""
    end = address + size
    while address < end:
        width = next(width for width in (4, 2, 1) if not address % width and address + width <= end)
        yield address, width
        address += width


class SimMemory:
    """As `LiveMemory`, it reaches all but the core's own registers."""

    def __init__(self, chip: Chip) -> None:
        self._chip = chip
        self._contents = Contents()
        #: The same, by the memory that each part is in. None until it is needed.
        self._parts: list[tuple[Memory, int, bytes]] | None = None

    def peek(self, address: int, size: int) -> bytes | None:
        """Memory, and those of the core's registers that reading leaves alone."""
        if found := self._chip.memory_at(address, size):
            return found[0].get(found[1], size)
        if address in CORE_REGISTERS and address != 0xE000E010:  # SYST_CSR, whose COUNTFLAG would be lost
            with contextlib.suppress(ArgumentError):
                return self.fetch(address, size)
        return None

    def read(self, address: int, size: int) -> bytes | None:
        return None if address in CORE_REGISTERS else self.fetch(address, size)

    def write(self, address: int, data: bytes) -> bool:
        if is_live := address not in CORE_REGISTERS:
            self.store(address, data)
        return is_live

    def fetch(self, address: int, size: int) -> bytes:
        chip = self._chip
        if found := chip.memory_at(address, size):
            return found[0].get(found[1], size)
        with self._reaching("read", address, size):
            if chip.memory_at(address):
                return b"".join(memory.get(at, length) for memory, at, length in chip.pieces(address, size))
            return b"".join(chip.read(at, n).to_bytes(n, "little") for at, n in _transfers(address, size))

    def store(self, address: int, data: bytes) -> None:
        chip = self._chip
        if (found := chip.memory_at(address, len(data))) and not found[0].is_flash:
            found[0].put(found[1], data)
        elif chip.memory_at(address):
            with self._reaching("write", address, len(data)):
                if any(memory.is_flash for memory, _, _ in chip.pieces(address, len(data))):
                    raise ArgumentError(
                        f"cannot write {len(data)} bytes at {address:#010x}: that is flash or ROM; "
                        "load an image to change it"
                    )
            chip.write_block(address, data)
        else:
            with self._reaching("write", address, len(data)):
                for at, width in _transfers(address, len(data)):
                    chip.write(at, width, int.from_bytes(data[at - address :][:width], "little"))
        chip.cpu.wake()

    def flash(self, chunks: Sequence[tuple[int, bytes]]) -> None:
        for address, data in chunks:
            with self._reaching("flash", address, len(data)):
                pieces = list(self._chip.pieces(address, len(data)))
            for memory, at, length in pieces:
                part, data = data[:length], data[length:]
                self._contents.add(at, part)
                self._parts = None
                self._put(memory, at, part)

    def mend(self) -> None:
        """Put back what was flashed."""
        if self._parts is None:
            self._parts = [
                (memory, at, span.data[at - span.address :][:length])
                for span in self._contents
                for memory, at, length in self._chip.pieces(span.address, len(span.data))
            ]
        for memory, at, data in self._parts:
            if memory.needs_mending or not memory.is_flash:
                self._put(memory, at, data)
        for memory in self._chip.memories.values():
            memory.needs_mending = False

    def wipe(self, ram_byte: int, keep: Sequence[Region] | None = None) -> None:
        chip, before = self._chip, list(self._contents)
        if keep is not None:
            self._contents, self._parts = self._contents.within(keep), None
        is_whole = sum(len(span.data) for span in before) == sum(len(span.data) for span in self._contents)
        for memory in chip.memories.values():
            if not memory.is_flash:
                memory.fill(ram_byte)
            elif memory.is_dirty or not is_whole:
                memory.fill(ERASED)
                memory.put(memory.origin, memory.factory_contents)
        self.mend()
        for memory in chip.memories.values():
            memory.is_dirty = False

    @staticmethod
    def _put(memory: Memory, address: int, data: bytes) -> None:
        if memory.get(address, len(data)) != data:  # else the code that is translated can stay
            memory.put(address, data)

    @contextlib.contextmanager
    def _reaching(self, verb: str, address: int, size: int) -> Iterator[None]:
        if address < 0 or size < 0 or address + size > 1 << 32:
            raise ArgumentError(f"{size} bytes at {address:#x} do not fit the 32-bit address space")
        try:
            with RunningModels():
                yield
        except BusError:
            raise ArgumentError(
                f"cannot {verb} {size} bytes at {address:#010x}: the simulated chip has nothing there"
            ) from None
