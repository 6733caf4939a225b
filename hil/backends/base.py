"""What a backend is: bytes and execution, and perhaps run control. `capabilities.py` has the rest.

Addresses are absolute. A code address may be given as a function pointer holds it. Every method needs a
halted core unless it says otherwise. A connection that fails raises `DeviceLost`.
"""

from __future__ import annotations

import enum
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Self

from hil.backends.capabilities import Capabilities, MemoryFacts
from hil.errors import ArgumentError, DeviceFault, DeviceTimeout, HilError
from hil.target.model import Region, Target


class LowLevelDevice(ABC):
    """A device that knows bytes and execution only. Subclass it and register it in `hil.backends`.

    The constructor connects and halts the core, and changes nothing else; it raises `DeviceUnavailable`
    if it cannot. `read`, `write` and `execute` are enough for calls, buffers, `map` and programs.
    """

    #: A backend that has any sets them as it connects.
    capabilities = Capabilities()
    #: What it has connected to, such as the probe's make or the server's version, for a bug report.
    description = ""

    def __init__(self, target: Target) -> None:
        self.target = target

    @classmethod
    def memory_facts(cls, target: Target) -> MemoryFacts:
        """What `capabilities.memory` will be, as far as that can be told with no connection."""
        return MemoryFacts()

    @classmethod
    def identify(cls, target: Target) -> str | None:
        """What tells the target's board from others, with no connection. None if nobody shares it."""
        return target.board_id

    @property
    @abstractmethod
    def device_type(self) -> str:
        """The backend's name, such as "qemu"."""

    @abstractmethod
    def read(self, address: int, size: int) -> bytes:
        """Read memory. An aligned read of 1, 2 or 4 bytes is one bus access of that width.

        Raises `ArgumentError` if nothing is there.
        """

    @abstractmethod
    def write(self, address: int, data: bytes) -> None:
        """Write RAM or a peripheral, with widths as for `read`. A write is never dropped silently."""

    @abstractmethod
    def execute(self, function: int, breakpoint: int, timeout_s: float) -> None:
        """Run from `function` until the core reaches `breakpoint`, and leave it halted there.

        Raises `DeviceTimeout`, or `DeviceFault` if the core stops anywhere else.
        """

    def close(self) -> None:  # noqa: B027
        """Let go of the device. Safe in any state, and twice."""

    def to_offset(self, address: int) -> int:
        """The offset of `address` from the origin of RAM."""
        ram = self.target.memory["ram"]
        if not ram.contains(address):
            raise ArgumentError(f"address {address:#x} is outside {ram}")
        return address - ram.origin

    def to_address(self, offset: int) -> int:
        """The address that lies `offset` bytes into RAM."""
        ram = self.target.memory["ram"]
        if not 0 <= offset < ram.size:
            raise ArgumentError(f"offset {offset:#x} is outside {ram}, which has {ram.size:#x} bytes")
        return ram.origin + offset

    def _check_range(self, address: int, size: int) -> None:
        bits = 8 * self.target.word_size
        if address < 0 or size < 0 or address + size > 1 << bits:
            raise ArgumentError(f"{size} bytes at {address:#x} do not fit the {bits}-bit address space")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


class Reason(enum.Enum):
    """Why the core halted."""

    BREAKPOINT = "a breakpoint"  # ours, or a trap instruction; pc is the address of the instruction
    WATCHPOINT = "a watchpoint"  # the writing instruction has completed
    REQUEST = "a halt request"  # `halt`, `step` or `reset`
    FAULT = "a fault"  # pc is at the handler's entry; in a process, at the faulting instruction
    ACCESS = "a bad access"  # see `Capabilities.check_accesses`; the detail says it all
    LOCKUP = "lockup"
    RESET = "an unexpected reset"
    EXITED = "an exit"


class Halt(NamedTuple):
    reason: Reason
    pc: int
    address: int | None = None  # the watched address, or the bad one behind a signal
    detail: str = ""  # in words: the signal, the exit status
    # Set when the core is gone (QEMU aborted, the child exited): its last known registers, possibly none.
    # Only `reset`, the console and `close` work then.
    last_registers: Mapping[str, int] | None = None
    #: With `Reason.RESET`: what has made it, if that is known.
    source: str = ""
    #: With `Reason.RESET`: the firmware has asked for it after writing the chip's settings, such as a UICR.
    applies_settings: bool = False
    #: With `Reason.RESET`, where time is virtual: the device's time when it came.
    uptime_s: float | None = None
    #: With `Reason.RESET`, on an emulator: the core's registers when it came.
    registers_before: Mapping[str, int] | None = None
    #: With `Reason.ACCESS`: what a model or a fake has raised.
    error: BaseException | None = None


class PythonFailure(HilError):
    """Carries what a model or a fake has raised, while the core was halted, to the test."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


class DebugDevice(LowLevelDevice):
    """A device with run control, which it states as `Capabilities.run_control`.

    Registers have lower-case datasheet names, with "pc" and "sp" for the two that every CPU has.
    """

    def read_word(self, address: int) -> int:
        return int.from_bytes(self.read(address, 4), "little")

    def read_words(self, addresses: Sequence[int]) -> list[int]:
        """One bus access for each, in that order, and as close together as can be."""
        return [self.read_word(address) for address in addresses]

    def write_word(self, address: int, value: int) -> None:
        self.write(address, value.to_bytes(4, "little"))

    @abstractmethod
    def reset(self) -> None:
        """Reset from any state, and halt before the first instruction.

        What was loaded, or flashed into an emulator, is intact afterwards. Breakpoints and watchpoints stay,
        the target's `after_reset` writes are done, and unread console bytes remain readable.
        """

    @abstractmethod
    def flash(self, chunks: Sequence[tuple[int, bytes]]) -> None:
        """Put (address, data) chunks in flash or RAM, verify them, and change no other byte.

        The core's registers and RAM are as before, unless the chunks cover them.
        """

    def release_memory(self, keep: Sequence[Region]) -> None:
        """Say, after `reset`, that RAM holds nothing of value, nor does what was flashed outside `keep`."""

    @abstractmethod
    def resume(self) -> None:
        """Let the core run. A breakpoint at the current pc stops it again at once."""

    @abstractmethod
    def wait(self, timeout_s: float) -> bool:
        """Wait for a running core to halt, collecting console output. True once it has halted.

        It may return early with False: when the runtime answers a doorbell, or a simulator has run a slice.
        """

    @abstractmethod
    def halt(self) -> None:
        """Halt the core, if it still runs."""

    @abstractmethod
    def why_halted(self) -> Halt:
        """Describe the current halt. Apart from `wait`, since it may cost round trips."""

    @abstractmethod
    def step(self) -> None:
        """Run one instruction, without taking interrupts. No breakpoint may be set at the current pc."""

    @abstractmethod
    def read_registers(self, names: Iterable[str] | None = None) -> dict[str, int]:
        """The named registers as unsigned integers; by default the general ones."""

    @abstractmethod
    def write_registers(self, values: Mapping[str, int]) -> None:
        """Set the named registers. Raises `Unsupported` for one that this connection cannot write."""

    def save_context(self) -> object:
        """What `restore_context` needs to undo an excursion into the runtime."""
        return self.read_registers()

    def restore_context(self, context: object) -> None:
        assert isinstance(context, dict)
        self.write_registers(context)

    def jump(self, address: int) -> None:
        """Make the core go on from `address`, with clean execution state and out of any sleep."""
        self.write_registers(self.target.arch.entry_registers(self, address))

    @abstractmethod
    def add_breakpoint(self, address: int) -> None:
        """Halt at that address. Raises `Unsupported` when the comparators run out. Reads never show it."""

    @abstractmethod
    def remove_breakpoint(self, address: int) -> None: ...

    @abstractmethod
    def add_watchpoint(self, address: int, size: int) -> None:
        """Halt after a write to the range. Raises `Unsupported` if the core cannot watch it."""

    @abstractmethod
    def remove_watchpoint(self, address: int, size: int) -> None: ...

    def catch_faults(self, vector_tables: Sequence[int]) -> None:
        """Name the vector tables that the firmware may use, beside the one in use now.

        Faults always halt the core; a backend without vector catch needs this to know where they go.
        """

    @property
    def has_stopped_unexpectedly(self) -> bool:
        """True if the halted core is known, with no round trip, to have been reset, lost or stopped for a bad
        access. A request may be done all the same, and a `write` may do that too.
        """
        return False

    def execute(self, function: int, breakpoint: int, timeout_s: float) -> None:
        self._check_range(function, 1)
        self._check_range(breakpoint, 1)
        breakpoint = self.target.arch.code_address(breakpoint)
        self.add_breakpoint(breakpoint)
        self.jump(function)
        self.resume()
        deadline = time.monotonic() + timeout_s
        while not (halted := self.wait(timeout_s)) and (timeout_s := deadline - time.monotonic()) > 0:
            pass
        self.halt()
        halt = self.why_halted()
        if halt.last_registers is None:
            self.remove_breakpoint(breakpoint)
        if halt.pc == breakpoint:
            return
        if not halted:
            raise DeviceTimeout(f"{breakpoint:#x} was not reached in {timeout_s:g} s; pc is {halt.pc:#x}")
        raise DeviceFault(
            f"{halt.detail or halt.reason.value} stopped the core at {halt.pc:#x}, before {breakpoint:#x}",
            address=halt.address,
        )
