"""One operation on a device at a time, and what follows one that was cut short.

Every public method that uses the device is `exclusive`: threads take turns, and a forked child is refused.

A signal handler can raise between any two of our statements, or in the middle of a packet, and no `finally`
can mend that. So an exception that neither hil nor a mock has raised closes the connection, and with it all
that we believed about the device. The next use connects again.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast

from hil.errors import HilError, Unsupported

__tracebackhide__ = True

_T = TypeVar("_T")
_Method = TypeVar("_Method", bound=Callable[..., Any])

_pid = os.getpid()  # asking for it is a system call, too slow for each operation


def _note_fork() -> None:
    global _pid
    _pid = os.getpid()


if hasattr(os, "register_at_fork"):  # not on Windows, which cannot fork
    os.register_at_fork(after_in_child=_note_fork)


class DeviceLock:
    def __init__(self, timeout_s: Callable[[], float], disconnect: Callable[[], None]) -> None:
        self.mutex = threading.RLock()
        self.pid = _pid
        #: What the user's code was handling when it began the current operation.
        self.outer_error: BaseException | None = None
        #: Gives a context for each operation, while something needs to know of them.
        self.around: Callable[[], contextlib.AbstractContextManager[None]] | None = None
        self._timeout_s = timeout_s
        self._disconnect = disconnect
        self._expected: BaseException | None = None

    @property
    def is_inherited(self) -> bool:
        """This process is a fork of the one that connected."""
        return self.pid != _pid

    def call_user(self, function: Callable[..., _T], *args: object) -> _T:
        """Run a mock, a callback or a condition. We are ready for whatever those raise."""
        try:
            return function(*args)
        except BaseException as error:
            self.expect(error)
            raise

    def expect(self, error: BaseException) -> BaseException:
        """Declare that `error` interrupts nothing, though it is no `HilError`."""
        self._expected = error
        return error

    def is_interruption(self, error: BaseException) -> bool:
        return not isinstance(error, HilError) and error is not self._expected

    def wait_for_turn(self) -> None:
        # Twice, so that a call which hangs in another thread has timed out first.
        timeout_s = min(2 * self._timeout_s(), threading.TIMEOUT_MAX)
        if not self.mutex.acquire(timeout=timeout_s):
            raise Unsupported(
                f"another thread has been using the device for {timeout_s:g} s. Threads take turns, so a "
                "mock must not wait for a thread that needs the device; else raise device.timeout_s"
            )

    def unmask(self, error: BaseException) -> BaseException:
        """`error`, or the interruption behind it: cleaning up after one may fail on the broken connection."""
        earlier = error.__context__
        while earlier is not None and earlier is not self.outer_error:
            if not isinstance(earlier, Exception | GeneratorExit) and self.is_interruption(earlier):
                error = earlier
            earlier = earlier.__context__
        return error

    def unwind(self, error: BaseException) -> BaseException:
        """The error for the user, given one that `exclusive` has caught. An interruption disconnects."""
        if error.__traceback__ and error.__traceback__.tb_next is None:
            return error  # a TypeError for the wrong arguments: the operation has not begun
        error = self.unmask(error)
        if self.is_interruption(error):
            self._disconnect()
        return error


def exclusive(method: _Method) -> _Method:
    """Make a method hold the device's lock, which it finds through its object's `_current`."""
    return cast(_Method, functools.wraps(method)(_locking(method, spreads=True)))


def exclusive_call(method: Callable[[Any, Any, Any], _T]) -> Callable[..., _T]:
    """As `exclusive`, but the method gets `args` and `kwargs` as they are, which is much quicker."""
    return _locking(method, spreads=False)


def _locking(method: Callable[..., Any], *, spreads: bool) -> Callable[..., Any]:
    def locked(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        lock = self._current.lock
        if lock.pid != _pid:
            raise Unsupported(
                f"this device belongs to process {lock.pid}, and a forked child would share its connection; "
                "call hil.connect in the child, or use threads"
            )
        # Signal handlers run after calls, so no call may lie between the mutex and the `try` that guards it.
        try:
            if not lock.mutex.acquire(False):
                lock.wait_for_turn()
            outer_error, lock.outer_error = lock.outer_error, sys.exception()
            try:
                if lock.around is None:
                    return method(self, *args, **kwargs) if spreads else method(self, args, kwargs)
                with lock.around():
                    return method(self, *args, **kwargs) if spreads else method(self, args, kwargs)
            except BaseException as error:
                if (public := lock.unwind(error)) is error:
                    raise
                raise public from None
            finally:
                lock.outer_error = outer_error
        finally:
            try:  # noqa: SIM105
                lock.mutex.release()
            except RuntimeError:  # its turn never came
                pass

    return locked


class ExclusiveContext(Generic[_T]):
    """Enters and leaves a context as operations. Between those, other threads may have their turns."""

    def __init__(self, current: object, context: contextlib.AbstractContextManager[_T]) -> None:
        self._current = current
        self._context = context

    @exclusive
    def __enter__(self) -> _T:
        return self._context.__enter__()

    @exclusive
    def __exit__(self, *exc_info: Any) -> None:
        self._context.__exit__(*exc_info)
