"""Answering C's calls from Python: mocks, and callables passed as callbacks."""

from __future__ import annotations

import contextlib
import itertools
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from hil.abi import values
from hil.abi.conventions import Convention
from hil.abi.plan import CallPlan
from hil.backends.base import DebugDevice
from hil.device.control import wire
from hil.device.control.breakpoints import Trap
from hil.device.values.arguments import lasting_address
from hil.device.values.pointer import found_on
from hil.errors import ArgumentError, OutOfMemory, StaleHandle
from hil.symbols.types import FunctionType, PointerType

if TYPE_CHECKING:
    from hil.device.calls.callee import Callee
    from hil.device.session.binding import Binding
    from hil.device.session.session import Session

__tracebackhide__ = True

_CALLBACK_BYTES = 4


class Mock:
    """`calls` lists the argument tuples of the calls so far."""

    def __init__(self) -> None:
        self.calls: list[tuple[Any, ...]] = []


@dataclass(eq=False)
class _Mocked:
    callee: Callee
    test: int
    address: int
    trap: Trap
    installed: contextlib.ExitStack

    def applies_to(self, binding: Binding) -> bool:
        scope = self.callee.scope
        return scope in binding.modules or scope.table.elf.digest == binding.table.elf.digest


@dataclass(eq=False)
class _Callback:
    function: Callable[..., object]
    ctype: FunctionType
    passed_in: int
    #: True once it has run in the call that passed it; False for good once it has run in another.
    transient: bool | None = None


class Interceptor:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._mocks: list[_Mocked] = []
        self._callbacks: dict[int, _Callback] = {}

    def on_boot(self) -> None:
        """A mock lasts as long as its `with` block, through reboots. A callback lasts for one boot."""
        self._callbacks = {}
        for mocked in self._mocks:
            if self._session.binding and mocked.applies_to(self._session.binding):
                mocked.installed.enter_context(
                    self._session.core.breakpoints.trapping(mocked.address, mocked.trap)
                )

    def check_load(self, binding: Binding) -> None:
        """Other firmware would run its own function, as if the test had no mock."""
        for mocked in self._mocks:
            if mocked.test == self._session.test and not mocked.applies_to(binding):
                raise StaleHandle(
                    f"the mock of {mocked.callee.name}() is for {mocked.callee.scope.name}, "
                    f"and would not fire in this build of {binding.name}; load first, then mock"
                )

    @contextlib.contextmanager
    def mock(self, callee: Callee, function: Callable[..., object]) -> Iterator[Mock]:
        session, mock, name = self._session, Mock(), callee.name
        callee.scope.check()
        address = callee.entry

        def answer(*args: object) -> object:
            mock.calls.append(args)
            return function(*args)

        trap = self._trap(f"the mock of {name}()", callee.type, answer)
        mocked = _Mocked(callee, session.test, address, trap, contextlib.ExitStack())
        with session.doing(f"mocking {name}()"), contextlib.ExitStack() as trial:
            trial.enter_context(session.core.breakpoints.trapping(address, mocked.trap))
            session.core.breakpoints.apply(session.core.flow.debug)
            mocked.installed.push(trial.pop_all())
        self._mocks.append(mocked)
        try:
            yield mock
        finally:
            self._mocks.remove(mocked)
            with session.doing(f"ending the mock of {name}()"):
                mocked.installed.close()

    def mocked_entry(self, name: str, address: int) -> int | None:
        """The entry of the function `name`, if it holds `address` and is mocked."""
        for mocked in self._mocks:
            if mocked.callee.name == name and 0 <= address - mocked.address < mocked.callee.function.size:
                return mocked.address
        return None

    def callback(self, ctype: FunctionType, function: Callable[..., object], what: str) -> int:
        """A C function pointer that leads to `function`."""
        session = self._session
        operation = session.core.flow.operation
        session.ensure_runtime()  # which holds the stubs
        first = session.core.workspace.address_of("hil_callbacks")
        thumb_bit = session.core.backend.target.is_cortex_m
        for address, known in self._callbacks.items():
            if _is_same(known.function, function) and known.ctype.name == ctype.name:
                known.passed_in = operation
                return address | thumb_bit
        if len(self._callbacks) == wire.CALLBACKS:
            self._recycle(operation, what)
        address = next(at for at in itertools.count(first, _CALLBACK_BYTES) if at not in self._callbacks)
        entry = self._callbacks[address] = _Callback(function, ctype, operation)

        def answer(*args: object) -> object:
            entry.transient = entry.transient is not False and entry.passed_in == session.core.flow.operation
            return function(*args)

        with session.doing(what):
            session.core.breakpoints.add(address, self._trap(f"the callback for {what}", ctype, answer))
        return address | thumb_bit

    def _recycle(self, operation: int, what: str) -> None:
        """Free the stubs that C used at once, like a comparison function, and has stored nowhere in sight."""
        session = self._session
        target = session.core.backend.target
        spans = [(s.address, s.size) for table in session.tables for s in table.elf.sections if s.writable]
        spans += [(block.address, block.size) for block in session.blocks]
        contents = [session.read(address, size) for address, size in spans]
        for address, known in list(self._callbacks.items()):
            pointer = (address | target.is_cortex_m).to_bytes(target.word_size, "little")
            if known.transient and known.passed_in != operation and not any(pointer in c for c in contents):
                del self._callbacks[address]
        if len(self._callbacks) == wire.CALLBACKS:
            raise OutOfMemory(
                f"{what}: C may still hold all {wire.CALLBACKS} Python callbacks of this boot; "
                "pass the same callable again, or reset the device"
            )

    def _trap(self, what: str, ctype: FunctionType, function: Callable[..., object]) -> Trap:
        session = self._session
        convention = session.firmware.convention
        plan = session.firmware.plan(ctype)

        def trap() -> None:
            boot, meter = session.boot, session.timing.current
            with meter.interrupted() if meter else contextlib.nullcontext():
                call = _InterceptedCall(session, convention, plan)
                result = function(*call.arguments())
                boot.check()  # the function may have swallowed a crash
                session.core.unpark()
                call.answer(result, f"the result of {what}")

        return trap


def _is_same(a: Callable[..., object], b: Callable[..., object]) -> bool:
    """Two objects that are merely equal each have their own state. `x.method` is a new object each time."""
    is_method = isinstance(a, types.MethodType | types.BuiltinMethodType | types.MethodWrapperType)
    return a is b or (is_method and a == b)


class _InterceptedCall:
    """A core that stands at the first instruction of a function, which is not to run."""

    def __init__(self, session: Session, convention: Convention, plan: CallPlan) -> None:
        self._session = session
        self._debug: DebugDevice = session.core.flow.debug
        self._convention = convention
        self._plan = plan
        self._word = convention.word_size
        link = {"arm": ["lr"], "aarch64": ["x30"]}.get(convention.machine, [])
        fp = convention.fp_registers if plan.uses_fp else ()
        core = [name for name in convention.core_registers if name]
        self._registers = registers = self._debug.read_registers(["sp", *link, *core, *fp])
        frame = bytearray(plan.template)
        frame[: len(core) * self._word] = _join(registers, core, self._word)
        stack_at = len(frame) - plan.stack_bytes
        frame[stack_at - len(fp) * convention.fp_register_size : stack_at] = _join(
            registers, fp, convention.fp_register_size
        )
        if plan.stack_bytes:
            frame[stack_at:] = session.memory.read(
                registers["sp"] + convention.stack_offset, plan.stack_bytes
            )
        self._frame = bytes(frame)
        self._return = {"pc": registers[link[0]] & ~1} if link else {}
        if not link:
            pc = int.from_bytes(session.memory.read(registers["sp"], 8), "little")
            self._return = {"pc": pc, "sp": registers["sp"] + 8}
        elif convention.machine == "arm" and registers["lr"] >> 28 == 0xF:
            # A handler: only a real `bx lr` returns from the exception.
            session.ensure_runtime()
            self._return = {"pc": session.core.workspace.address_of("hil_nothing")}

    def arguments(self) -> list[object]:
        session = self._session
        result = []
        for slot, data in zip(self._plan.slots, self._plan.arguments(self._frame), strict=True):
            if slot.indirect:
                data = session.memory.read(int.from_bytes(data, "little"), slot.type.size)
            result.append(values.unpack(slot.type, data, found_on(session)))
        return result

    def answer(self, result: object, what: str) -> None:
        plan, convention, session = self._plan, self._convention, self._session
        changes = dict(self._return)
        ctype = plan.type.result
        if ctype.size:
            if result is None and not isinstance(ctype, PointerType):
                raise ArgumentError(f"{what} is None, but C expects {ctype}; return a value")
            data = values.pack(
                ctype, result, what, lambda t, value, at, _: lasting_address(session, t, value, at)
            )
            if plan.result_address_offset is not None:
                address = int.from_bytes(self._frame[plan.result_address_offset :][: self._word], "little")
                session.memory.write(address, data)
                changes[convention.result_core_registers[0]] = address
            else:
                changes |= self._result_registers(plan.result_block(data))
        self._debug.write_registers(changes)

    def _result_registers(self, block: bytes) -> dict[str, int]:
        """Only those that carry the result: a caller may keep values in the others."""
        convention, result = self._convention, self._plan.result
        assert result is not None
        sizes = [(name, self._word) for name in convention.result_core_registers]
        sizes += [(name, convention.fp_register_size) for name in convention.result_fp_registers]
        changes, offset = {}, 0
        for name, size in sizes:
            if any(
                p.frame_offset < offset + size and offset < p.frame_offset + p.size for p in result.pieces
            ):
                changes[name] = int.from_bytes(block[offset : offset + size], "little")
            offset += size
        return changes


def _join(registers: dict[str, int], names: Sequence[str], size: int) -> bytes:
    return b"".join((registers[name] & (1 << 8 * size) - 1).to_bytes(size, "little") for name in names)
