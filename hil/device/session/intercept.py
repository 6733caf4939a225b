"""Answering C's calls from Python: mocks, and callables passed as callbacks."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from hil.device.control.breakpoints import Trap
from hil.device.session.callbacks import Callbacks
from hil.device.session.trap import answering
from hil.errors import StaleHandle

if TYPE_CHECKING:
    from hil.device.calls.callee import Callee
    from hil.device.session.binding import Binding
    from hil.device.session.session import Session

__tracebackhide__ = True


class Mock:
    """What `with device.mock(...)` gives. `calls` lists the argument tuples of the calls so far."""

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


class Interceptor:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._mocks: list[_Mocked] = []
        self.callbacks = Callbacks(session)

    def on_boot(self) -> None:
        """A mock lasts as long as its `with` block, through reboots. A callback lasts for one boot."""
        self.callbacks = Callbacks(self._session)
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

        trap = answering(session, f"the mock of {name}()", callee.type, answer)
        mocked = _Mocked(callee, session.test, address, trap, contextlib.ExitStack())
        # Set the breakpoint now, so that a lack of comparators is this block's error and leaves nothing.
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
