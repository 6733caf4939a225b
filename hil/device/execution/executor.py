"""Who has the processor: the firmware, or the runtime. An `Executor` is the only writer of that state.

A request saves the stopped context and opens a *level* of the runtime (see `runtime/runtime.h`). The context
is put back only when the firmware is to run again, so a series of requests pays for that once. The core is

- **stopped**: no level is open, or the innermost is busy with a request. The registers are the user's code's;
- **parked**: the innermost level is idle, halted at `hil_parked`;
- **resident**: the innermost level is idle and running, waiting at the doorbell. This is an optimisation of
  being parked, for the only level and for one that an upcall has opened; or
- **asking**: the user's code has made an upcall, and waits at the doorbell for Python's answer. This is an
  optimisation of being stopped at the function's entry.

Nobody else needs to know which: `submit` works in each, `halted` gives the debug port, `at_stop` gives it
with the user's registers in place, and `run_control` lets the user's code run on.

This module has what all backends share, and the executor for those with only `read`, `write` and `execute`.
"""

from __future__ import annotations

import contextlib
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ParamSpec, Protocol, TypeVar

from hil._cstruct import WORD_CODES
from hil.backends.base import DebugDevice, LowLevelDevice
from hil.backends.capabilities import Bell
from hil.device import wire
from hil.device.execution import fences
from hil.device.execution.heap import Heap
from hil.device.execution.lifetime import Lifetime
from hil.device.execution.run_control import RunControl, debug_port, no_run_control
from hil.device.execution.upcalls import Stubs, Upcall
from hil.device.loading.workspace import Workspace
from hil.target.model import Region

if TYPE_CHECKING:
    from hil.device.execution.task_calls import Borrowed

RED_ZONE = 128  # System V x86-64 lets a leaf function use this much below its stack pointer
#: Service requests must not fail under a user's tight timeout.
SERVICE_TIMEOUT_S = 5.0

_P = ParamSpec("_P")
_T = TypeVar("_T")


class Sendable(Protocol):
    """A request, as the executor sees it."""

    address: int

    @property
    def entry(self) -> int | None:
        """The only function that it calls, if that is known."""

    def send(self, stay: bool) -> None:
        """Write it to the device, with `wire.STAY` if `stay`."""


class Operation(Protocol):
    """What the user has asked for last, such as a call."""

    cancelled: bool

    def begin_operation(self) -> None: ...


class _Uncancellable:
    cancelled = False

    def begin_operation(self) -> None:
        pass


class StackWatcher(Protocol):
    """Is told, with the core halted in the user's code, before that code's stack is hidden or dropped."""

    def before_level(self) -> None: ...

    def before_abandoning(self) -> None: ...


class _Undo(contextlib.ExitStack):
    """Stops at a signal's exception. A later step would fail on the broken connection, and hide that."""

    def callback(
        self, callback: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs
    ) -> Callable[_P, _T]:
        def step(_: object, error: BaseException | None, __: object) -> None:
            if error is None or isinstance(error, Exception):
                callback(*args, **kwargs)

        self.push(step)
        return callback


@dataclass(eq=False)
class Level:
    """One entry into the runtime. `undo` puts back the context that it was entered from."""

    undo: contextlib.ExitStack = field(default_factory=_Undo)
    privileged: bool = True
    #: The stack that its requests run on. None for one of the user's threads' own.
    stack: Region | None = None
    #: Whether we have masked interrupts, to keep another task's request from ending before this one's.
    is_masked: bool = False
    entered: bool = False
    busy: bool = False
    stack_top: int = 0
    #: The upcall that has opened it, and to which the device goes back by itself.
    upcall: Upcall | None = None
    #: Lasts as long as the request that it is busy with. Made on demand, by `Executor.calls`.
    call: Lifetime | None = None
    #: The stack pointer of the stop that it was entered from.
    stopped_sp: int = 0
    #: Its context under a known RTOS.
    borrowed: Borrowed | None = None

    def rest(self) -> None:
        self.busy = False
        if self.call is not None:
            self.call.end(
                "this belonged to a call that has ended; read its arguments and locals while it is stopped, "
                "or inside the mock"
            )
            self.call = None


@dataclass
class _ServiceRequest:
    backend: LowLevelDevice
    address: int
    op: wire.Op
    body: bytes
    entry = None

    def send(self, stay: bool) -> None:
        self.backend.write(self.address, wire.control(self.op, wire.STAY * stay) + self.body)


class Executor(ABC):
    """The owner of the core's run state, for one boot. Others read its attributes, and never write them."""

    #: None for a backend without run control.
    debug: DebugDevice | None = None
    bell: Bell | None = None
    is_resident = False
    #: True while the stop is one whose system state we set up ourselves, which saves asking.
    is_pristine = False
    #: A mock has raised in an interrupt handler, during a service request. Only a reboot mends that.
    is_stranded = False
    #: False while the firmware has not begun, or is a source build that stands at the entry of `main`.
    has_run_firmware = False
    #: Others may set this one.
    stack_watcher: StackWatcher | None = None
    #: Told of each further stack that a call is given.
    on_new_stack: Callable[[Region], None] | None = None

    def __init__(self, backend: LowLevelDevice, boot: Lifetime, timeout_s: Callable[[], float]) -> None:
        self.backend = backend
        self.has_runtime = False
        #: The task that the test has run to, until the firmware runs on.
        self.chosen_task: int | None = None
        self._shared = backend.capabilities.shared_memory
        self._boot = boot
        self._timeout_s = timeout_s
        self._levels: list[Level] = []
        self._announced = 0
        self._is_released = False

    @property
    def operation(self) -> Operation:
        return _Uncancellable()

    @property
    def run_control(self) -> RunControl:
        raise no_run_control(self.backend)

    @property
    def levels(self) -> Sequence[Level]:
        """Outermost first."""
        return self._levels

    @property
    def stack(self) -> Region:
        """The innermost level's, or else the usual one."""
        return (self._levels[-1].stack if self._levels else None) or self.workspace.stack

    @property
    def is_idle(self) -> bool:
        """The core is parked or resident."""
        return bool(self._levels) and not self._levels[-1].busy

    @property
    def in_call(self) -> bool:
        """A request is under way, stopped or running."""
        return any(level.busy for level in self._levels)

    @property
    def depth(self) -> int:
        """How many levels lie outside the one that the next request will have."""
        return len(self._levels) - self.is_idle

    @property
    def can_serve_upcall(self) -> bool:
        """The core is asking, and can serve a request from there with no debug stop."""
        return False

    def calls(self) -> list[Lifetime]:
        """The lifetimes of the requests under way, outermost first."""
        busy = [level for level in self._levels if level.busy]
        for level in busy:
            level.call = level.call or Lifetime(self._boot)
        return [level.call for level in busy if level.call]

    def halted(self) -> contextlib.AbstractContextManager[DebugDevice]:
        """The debug port of a halted core, whose registers may be the runtime's."""
        return contextlib.nullcontext(debug_port(self.backend))

    def at_stop(self) -> contextlib.AbstractContextManager[DebugDevice]:
        """The debug port of a halted core, whose registers are those of the user's code."""
        return contextlib.nullcontext(debug_port(self.backend))

    def memory_access(self) -> contextlib.AbstractContextManager[LowLevelDevice]:
        """As `halted`, for `read`, `write` and loading code, which every backend can do."""
        return contextlib.nullcontext(self.backend)

    def allow_code_in(self, ram: Region) -> None:  # noqa: B027
        """Let calls run a module or stubs there, even where the firmware's memory protection forbids it."""

    def install(self, workspace: Workspace, heap: Heap, *, uses_fpu: bool) -> None:
        """Initialise the runtime, whose code is in place. `heap` has the room for further stacks."""
        self.workspace, self._heap = workspace, heap
        if workspace.gap:
            fences.raise_fences(self.backend, workspace.gap)
        fpu = self.backend.target.arch.fp_state(self.backend.target.features) if uses_fpu else 0
        if self.bell and workspace.bell is not None:
            self.bell.place(workspace.bell)
        bell = self.bell.address if self.bell else 0
        state = bytearray(workspace.state.size)
        layout = wire.MAILBOX[self.backend.target.word_size]
        mailbox = layout.pack(
            0, 0, 0, 0, workspace.stack.origin, bell, fpu, 0, 0, *fences.words(workspace.gap)
        )
        offset = workspace.mailbox - workspace.state.origin
        state[offset : offset + len(mailbox)] = mailbox
        self._write_own(workspace.state.origin, bytes(state))
        self._write_own(workspace.stack.origin, wire.CANARY)
        self.has_runtime = True

    def adopt(self) -> None:
        """Take over firmware that is running already."""
        self.has_run_firmware = True

    def choose_task(self, task: int) -> None:
        """The core is stopped in that task, whose stack the calls from here must fit."""
        self.chosen_task = task

    def clean_cache(self) -> None:  # noqa: B027
        """At a stop: have the debug port see what the data cache holds."""

    def use_stubs(self) -> Stubs:
        """Be ready for C to call a stub from now on. The runtime must be installed."""
        raise no_run_control(self.backend)

    def can_return(self, upcall: Upcall) -> bool:
        """Whether the device can be left to return from that upcall, with no debug stop."""
        return False

    def next_level(self) -> Level:
        """The level that the next request will have, opened if need be."""
        if not self.is_idle:
            level = Level()
            level.stack_top = self._save_context(level) & -wire.ALIGN
            limit = level.stack.origin if level.stack else 0
            self._write_mailbox(wire.MAILBOX_STACK_TOP, level.stack_top, limit)
            self._levels.append(level)
        return self._levels[-1]

    def service_request(self, op: wire.Op, body: bytes = b"") -> None:
        """Have the runtime do something that runs none of the user's code."""
        level, request = self.next_level(), _ServiceRequest(self.backend, self.workspace.control, op, body)
        try:
            self.submit(request, wire.STATUS.size, may_stay=self.is_resident, is_service=True)
        finally:
            self.is_stranded |= level.busy and level in self._levels

    @abstractmethod
    def submit(
        self, request: Sendable, reply_size: int, *, may_stay: bool = True, is_service: bool = False
    ) -> bytes:
        """Send a request and have it served. Returns its first bytes, which the reply has replaced.

        Without `may_stay` the core is halted afterwards.
        """

    def start(self, request: Sendable, until: int) -> None:
        """Send a request, and stop it at an address. `run_control` takes it on to `workspace.parked`."""
        raise no_run_control(self.backend)

    def note_parked(self) -> None:
        """The innermost request, which `start` began, has been run to its end."""
        self._levels[-1].rest()

    @abstractmethod
    def run_to_ready(self, entry: int, ready: Sequence[int], *, is_pristine: bool) -> None:
        """Run the firmware from its first instruction to one of the addresses `ready`."""

    def abandon(self, depth: int) -> bool:
        """Drop the request that is stopped at that depth. False if only a reboot can do that."""
        return False

    def release(self, *, restore: bool) -> None:
        """Leave the core halted, for the next boot. With `restore`, the firmware could go on from there."""
        self.forget()
        self._is_released = True

    def forget(self) -> None:
        """The core has failed or is gone, and will be asked nothing more about the runtime."""
        self._levels = []
        self.is_resident = self.is_pristine = self.is_stranded = False

    @abstractmethod
    def _save_context(self, level: Level) -> int:
        """Fill in the level's `undo` and `stack`. Returns the top of its part of that."""

    def _bound_s(self, is_service: bool) -> float:
        return max(self._timeout_s(), SERVICE_TIMEOUT_S) if is_service else self._timeout_s()

    def _announce(self, request: int) -> int:
        """Name the next request to a halted runtime. Returns where to enter it."""
        if request != self._announced:
            self._write_mailbox(wire.MAILBOX_REQUEST, request)
            self._announced = request
        level = self._levels[-1]
        entry = self.workspace.again if level.entered else self.workspace.enter
        level.entered = level.busy = True
        return entry

    def _write_mailbox(self, index: int, *values: int) -> None:
        word = self.backend.target.word_size
        data = struct.pack(f"<{len(values)}{WORD_CODES[word]}", *values)
        self._write_own(self.workspace.mailbox + index * word, data)

    def _write_own(self, address: int, data: bytes) -> None:
        """Write the runtime's variables or its stack."""
        if (shared := self._shared) and 0 <= (offset := address - shared.origin) <= shared.size - len(data):
            shared.memory[offset : offset + len(data)] = data
        else:
            self.backend.write(address, data)


class BasicExecutor(Executor):
    """The executor of a backend without run control. It has one level, and never resumes the firmware."""

    def submit(
        self, request: Sendable, reply_size: int, *, may_stay: bool = True, is_service: bool = False
    ) -> bytes:
        level = self.next_level()
        request.send(False)
        self.backend.execute(
            self._announce(request.address), self.workspace.parked, self._bound_s(is_service)
        )
        level.rest()
        return self.backend.read(request.address, reply_size)

    def run_to_ready(self, entry: int, ready: Sequence[int], *, is_pristine: bool) -> None:
        self.backend.execute(entry, ready[0], self._timeout_s())

    def _save_context(self, level: Level) -> int:
        level.stack = self.workspace.stack
        return level.stack.end - RED_ZONE  # below main's frames, to which nothing returns
