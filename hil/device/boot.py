"""One boot of a device: all that a reset ends, and what follows a failure.

A failure costs, from least to most, a call, the boot, or the connection. Nothing is rebuilt here: the next
use of the device does that. So a failed core stays as it failed, for a debugger to look at.
"""

from __future__ import annotations

import contextlib
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import TracebackType
from typing import Any, TypeVar

from hil.backends.base import LowLevelDevice, PythonFailure, Reason
from hil.backends.capabilities import CodeMemory
from hil.backends.chunks import Chunk
from hil.device import wire
from hil.device.attachments import Callbacks, Detours, ModuleWatcher, RunningBlock, Stopwatch
from hil.device.execution import fences, live
from hil.device.execution.arena import Arena, Block, Watcher
from hil.device.execution.connection import Connection
from hil.device.execution.debug_executor import DebugExecutor
from hil.device.execution.diagnosis import TrapDecoder, diagnose
from hil.device.execution.executor import BasicExecutor, Executor
from hil.device.execution.lifetime import Lifetime
from hil.device.execution.memory import Memory
from hil.device.execution.run_control import RunControl, UnexpectedStop, Why
from hil.device.execution.ticks import Schedule, VirtualTicker
from hil.device.execution.wording import with_arguments
from hil.device.loading.firmware import Firmware, bare, no_symbols
from hil.device.loading.memory_plan import MemoryPlan
from hil.device.loading.workspace import between
from hil.device.per_test import TestState
from hil.errors import (
    DeviceFault,
    DeviceLost,
    DeviceTimeout,
    HilError,
    OutOfMemory,
    SymbolError,
)
from hil.symbols.table import SymbolTable
from hil.target.model import Region

__tracebackhide__ = True

REBOOT_NOTE = "The device will be rebooted for its next use, which ends its buffers."

_T = TypeVar("_T")


class Current:
    """The boot and the test that a device is in. A handle that outlasts those finds the next ones here.

    Only the `Session` replaces them. The first boot is the device as it was found, with no firmware known.
    """

    #: Gives a C++ object's method, by its name and the object's `Place`. The `Device` sets it.
    bind_method: Callable[[str, Any], object]

    def __init__(self, open_backend: Callable[[], LowLevelDevice]) -> None:
        self.test = TestState()
        self.schedule = Schedule()
        self.block: RunningBlock | None = None
        self.connection = Connection(open_backend, self.timeout_s)
        self.lock = self.connection.lock
        self.plan = MemoryPlan(self.connection.target, self.connection.backend.capabilities.memory)
        self.boot = Boot(self, bare(self.plan))
        self.connection.on_close.append(lambda: self.boot.fail())

    def timeout_s(self) -> float:
        return self.test.timeout_s


class Boot(Lifetime):
    """One boot: the lifetime of buffers and pointers. An ended one stays current until the next is made."""

    # CPython keeps over 30 attributes in a dictionary, which would slow every call.
    __slots__ = (
        "_arena", "_is_touched", "_reserved", "_run_control", "before_failure", "callbacks",
        "collectors", "connection", "copied_code", "current", "detours", "executor", "fatal",
        "find_bad_access", "find_leaks", "firmware", "has_early_fences", "has_failed", "has_lost_context",
        "hidden_by_patterns", "kept_calls", "memory", "mocked", "module_watchers", "on_abandon", "on_crash",
        "on_module", "open_runs", "own_reset", "stopwatch", "tables", "target", "trap_decoders", "watcher",
    )  # fmt: skip

    callbacks: Callbacks
    detours: Detours

    def __init__(
        self,
        current: Current,
        firmware: Firmware,
        fatal: Mapping[int, str] | None = None,
        reserved: list[Region] | None = None,
    ) -> None:
        """`fatal` names functions by their addresses. `reserved` is what modules and stubs hold; it grows."""
        super().__init__()
        self.current = current
        self.connection = connection = current.connection
        self.target = connection.target
        self.firmware = firmware
        self.fatal = fatal or {}
        is_board = connection.backend.capabilities.memory.code is CodeMemory.FLASH
        #: Code that the firmware will copy to RAM, on a board.
        self.copied_code = firmware.copied_code if is_board else []
        self.executor: Executor
        if debug := connection.backend.capabilities.run_control:
            may_reside = firmware.rtt_address is None  # which is read through the debug port
            self.executor = DebugExecutor(
                debug,
                connection.breakpoints,
                self,
                current.timeout_s,
                may_reside=may_reside,
                shares_stack=firmware.from_sources,
                copied_code=self.copied_code,
                rtos=firmware.rtos,
            )
        else:
            self.executor = BasicExecutor(connection.backend, self, current.timeout_s)
        self._run_control: RunControl | None = self.executor.run_control if debug else None
        #: The error for the reset that has ended this boot, if one has.
        self.own_reset: BaseException | None = None
        self.memory = Memory(self.executor, firmware)
        #: The symbols of all that is on the device: the application's first, and modules' last.
        self.tables: list[SymbolTable] = [*reversed(firmware.tables)]
        #: For each open Run, what the test has written at its stops: no fault of the kernel's.
        self.open_runs: dict[object, list[Chunk]] = {}
        #: The calls that can be made again with other values. `call/call.py` owns them.
        self.kept_calls: dict[object, Any] = {}
        #: The functions that are mocked now, each as its name and the range of its code.
        self.mocked: list[Region] = []
        #: Those of them that have code of their own and that no mock has named: the address, and the pattern.
        self.hidden_by_patterns: list[tuple[int, str]] = []
        #: What counts the request under way, if anything does.
        self.stopwatch: Stopwatch | None = None
        self.module_watchers: weakref.WeakSet[ModuleWatcher] = weakref.WeakSet()
        #: Called for a module that is on the device, before any of its code has run.
        self.on_module: list[Callable[[SymbolTable], None]] = []
        #: For the arena, when that is made.
        self.watcher: Watcher | None = None
        #: Called once a crash has been diagnosed.
        self.on_crash: list[Callable[[], None]] = []
        #: Each is asked about a crash that is no stack overflow.
        self.trap_decoders: list[TrapDecoder] = []
        #: They read what instrumented code has left in memory. The boot may have ended, or crashed, by then.
        self.collectors: list[Callable[[], None]] = []
        #: Called once, as it fails, while the executor still knows the core's state.
        self.before_failure: list[Callable[[], None]] = []
        #: Told of the part of the stack that an abandoned call has left.
        self.on_abandon: list[Callable[[Region], None]] = []
        #: With the compiler's checks: gives the error for new leaks, given whether buffers still count.
        self.find_leaks: Callable[[bool], HilError | None] | None = None
        #: With a sanitizer: describes what is wrong with an access, by its address, size and `is_write`.
        self.find_bad_access: Callable[[int, int, bool], str | None] | None = None
        self.has_failed = False
        #: True once it has failed with the core inside the runtime, from where the firmware cannot go on.
        self.has_lost_context = False
        #: True if the fences were raised before the firmware started.
        self.has_early_fences = False
        self._reserved = [] if reserved is None else reserved
        self._arena: Arena | None = None
        self._is_touched = False

    @property
    def arena(self) -> Arena:
        """The first use puts the runtime in place."""
        return self._arena or self.install_runtime()

    @property
    def running_core(self) -> RunControl | None:
        """Its run control, while the test must take the firmware to be running. Asking counts as a use."""
        if (run_control := self._run_control) is None or run_control.refusal is None:
            return None
        if self.current.block:
            self.current.block.before_use()
        return run_control

    def check_stopped(self) -> None:
        """Refuse what needs the firmware stopped. A crash that has yet to be raised comes first."""
        if run_control := self.running_core:
            run_control.check_not_refused()

    @property
    def is_as_booted(self) -> bool:
        """Whether nothing has been called, run, written or allocated, so that another boot loses nothing."""
        return self._arena is None and not self._is_touched

    @property
    def blocks(self) -> list[Block]:
        return list(self._arena.blocks.values()) if self._arena else []

    def install_runtime(self) -> Arena:
        if self._arena is not None:
            return self._arena
        self.check()
        self.check_stopped()
        firmware, executor = self.firmware, self.executor
        workspace = firmware.workspace
        self.current.test.early_writes = None
        arena = Arena(self.memory, workspace, self, self.target.memory, firmware.find_free, executor.calls)
        arena.watcher = self.watcher
        for region in self._reserved:
            arena.heap.claim(region.origin, region.size)
        with self.doing("placing the runtime"):
            if (gap := workspace.gap) and executor.has_run_firmware:  # else its variables mean nothing yet
                with executor.at_stop() as debug:
                    fences.check_vacant(gap, debug, has_fences=self.has_early_fences)
            self.connection.flasher.place_runtime(workspace)
            uses_fpu = any(elf.uses_fpu for elf in firmware.elves)
            executor.install(workspace, arena.heap, uses_fpu=uses_fpu)
        self._arena = arena
        return arena

    def free_code(self) -> Region:
        """What modules and stubs have left of the workspace's."""
        code = self.firmware.workspace.free_code
        assert code is not None
        ends = (region.end for region in self._reserved if code.contains(region.origin))
        return between(code.name, max(ends, default=code.origin), code.end)

    def reserve_code(self, name: str, size: int) -> int:
        """A place in the workspace's `free_code`, the same for that name in each boot of the image."""
        region = next((region for region in self._reserved if region.name == name), None)
        if region is None:
            region = Region(name, wire.aligned(self.free_code().origin), size)
            if region.end > self.free_code().end:
                raise OutOfMemory(f"no room for {name} in {self.firmware.workspace.free_code}")
            self._reserved.append(region)
        return region.origin

    def add_module(self, table: SymbolTable) -> None:
        with self.executor.memory_access():
            self.connection.flasher.place_module(table.elf)
        self.tables.insert(len(self.firmware.tables), table)
        for notify in self.on_module:
            notify(table)

    def search(self, find: Callable[[SymbolTable], _T]) -> _T:
        """What the first table that knows a name says, or else the application's own error."""
        errors = []
        for table in self.tables:
            try:
                return find(table)
            except SymbolError as error:
                errors.append(error)
        if self.firmware.chunks and not errors:
            raise no_symbols(self.firmware.name)
        raise errors[0] if errors else SymbolError("there are no symbols to look in; call device.load first")

    def lifetime_at(self, address: int) -> Lifetime:
        """How long what lies at an address lasts, as far as we know."""
        if self._arena is None or not self.firmware.elves:
            return self
        if block := self._arena.block_at(address):
            return block
        if calls := self.executor.calls():
            workspace, first = self.executor.workspace, self.executor.levels[0]
            is_local = first.stack is not None and first.stack.origin <= address < first.stack_top
            is_ours = any(region.contains(address) for region in workspace.free_ram)
            if is_local or (is_ours and not any(kept.contains(address) for kept in self._reserved)):
                return calls[0]
        return self

    # The user's own reads, writes and runs

    def read(self, address: int, size: int) -> bytes:
        run_control = self.running_core
        with self.doing("reading memory"):
            if run_control:
                return live.read(run_control, self.memory, address, size)
            if self._arena is not None:
                self._arena.settle_at(address, size)
            return self.memory.read(address, size)

    def read_into(self, address: int, into: memoryview) -> None:
        window = None if self.running_core else self.memory.window(address, len(into))
        into[:] = self.read(address, len(into)) if window is None else window

    def write(self, address: int, data: bytes) -> None:
        self._is_touched = True
        run_control = self.running_core
        with self.doing("writing memory"):
            if self._arena is not None:
                if not run_control:
                    self._arena.settle_at(address, len(data))
                self._arena.note_write(address, len(data))
            if run_control:
                live.write(run_control, self.memory, address, data)
            else:
                self.memory.write(address, data)
            backend = self.connection.backend
            if (
                (chip := backend.capabilities.chip)
                and chip.is_running
                and self.memory.window(address, len(data))
            ):
                backend.write(address, data)  # it may be code, which a running core must be told of
        if (early_writes := self.current.test.early_writes) is not None:
            early_writes.append((address, data))
        if self.open_runs and not self.executor.run_control.serving:
            for patches in self.open_runs.values():
                patches.append((address, data))

    @contextlib.contextmanager
    def running(self, what: str) -> Iterator[float]:
        """A context in which the stopped code runs on. Yields the deadline."""
        run_control, test = self.executor.run_control, self.current.test
        self._is_touched = True
        with self.doing(what):
            run_control.begin_operation()
            test.early_writes = None
            if not self.executor.in_call:
                self.note_main(has_run=True)
            if self._arena is not None:
                self._arena.settle()
            with self.executor.at_stop():
                yield time.monotonic() + test.timeout_s

    def note_main(self, *, has_run: bool) -> None:
        """Tell a simulated chip whether `main` has had its chance to set up the board."""
        if chip := self.connection.backend.capabilities.chip:
            chip.wires.has_run_main = has_run and self.firmware.has_own_main

    # Its end

    def collect(self) -> None:
        """Run the collectors, once, before a reset or the end of the connection takes the memory."""
        while self.collectors:
            self.collectors.pop()()

    def end(self, why: str) -> None:
        super().end(why)
        self._arena, self.open_runs, self.kept_calls = None, {}, {}

    def fail(self) -> None:
        """End it, and trust nothing more about the core."""
        while self.before_failure:
            self.before_failure.pop()()
        self.end("the device was rebooted after a failure, which ended this; allocate it again")
        self.has_failed = True
        self.has_lost_context |= bool(self.executor.levels)
        self.executor.forget()

    def doing(self, what: str) -> _Attempt:
        """A context for anything that uses the backend, which turns what goes wrong into a public error."""
        return _Attempt(self, what)

    def explain(self, error: BaseException, what: str) -> BaseException:
        """Give up as much as `error` calls for, and return the exception for the user."""
        connection = self.connection
        if self.executor.backend is not connection.backend:
            return error  # of a context that an interruption left open, which must not end a later connection
        error = connection.lock.unmask(error)
        if isinstance(error, UnexpectedStop):
            error = connection.lock.expect(self._diagnose(error, what))
            if isinstance(error, HilError):
                error.args = (f"{error}\n{REBOOT_NOTE}",)
        elif isinstance(error, PythonFailure):
            error = connection.lock.expect(error.error)
        elif isinstance(error, DeviceFault | DeviceTimeout) and self.executor.debug is None and self.alive:
            connection.close()  # there is no other way to reset it
            error.args = (f"{what}: {error}\n{REBOOT_NOTE}",)
        elif self.executor.is_stranded:
            self.fail()
            error.add_note(REBOOT_NOTE)
        if isinstance(error, DeviceLost):
            connection.lose(error)
        elif connection.lock.is_interruption(error):
            connection.close()
        return with_arguments(error, what)

    def recover(self, error: BaseException, what: str, depth: int, *, clean: bool = True) -> BaseException:
        """As `explain`, for an error out of a request that had `depth` levels outside it."""
        public = self.explain(error, what)
        self.abandon(depth, clean=clean)
        return public

    def abandon(self, depth: int, *, clean: bool = True) -> None:
        """Drop the request at that depth, if one is under way. Unless it is `clean`, that takes a reboot."""
        levels = self.executor.levels
        if self.alive and depth < len(levels) and levels[depth].busy:
            self.arena.suspect("an earlier call, which was abandoned")
            with self.doing("abandoning a call"):
                if not clean or not self.executor.abandon(depth):
                    self.fail()
                for notify in self.on_abandon if self.alive else ():
                    notify(between("stack", self.executor.stack.origin, levels[depth].stack_top))

    def _diagnose(self, stop: UnexpectedStop, what: str) -> BaseException:
        timeout_s, debug = self.current.test.timeout_s, self.executor.run_control.debug
        try:
            has_reset = debug.why_halted().reason is Reason.RESET
            if isinstance(ticker := self.executor.run_control.ticker, VirtualTicker):
                ticker.note_end(debug.why_halted())
            error: BaseException = diagnose(self, stop, what, timeout_s)
            self.own_reset = error if has_reset and isinstance(error, DeviceFault) else None
        except DeviceLost as lost:  # looking at a wrecked core may have been the end of it
            is_gone = debug.has_stopped_unexpectedly and debug.why_halted().last_registers is not None
            error = diagnose(self, UnexpectedStop(Why.HALTED), what, timeout_s) if is_gone else lost
        finally:
            self.fail()
        for notify in self.on_crash:
            notify()
        return error


class _Attempt:
    """A plain class, since each memory access makes one."""

    __slots__ = ("_boot", "_what")

    def __init__(self, boot: Boot, what: str) -> None:
        self._boot = boot
        self._what = what

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is not None and (public := self._boot.explain(error, self._what)) is not error:
            raise public from None
