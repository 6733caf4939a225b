"""Exceptions in ctypes callbacks.

ctypes reports such an exception as unraisable, and lets C go on with whatever the result's place held. A
`try` in the callback is not enough, since a signal's handler may raise before its first statement. So the
report is caught, and handed to the object whose method called into C.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, Protocol, TypeVar

_Method = TypeVar("_Method", bound=Callable[..., Any])
_guarded: set[CodeType] = set()


class Caller(Protocol):
    def callback_failed(self, error: BaseException, frame: FrameType | None) -> None:
        """Called before C goes on. `frame` is the callback's."""


def guarded(method: _Method) -> _Method:
    """Mark a method of a `Caller` that calls C, which calls back. It must call `prepare` first."""
    _guarded.add(method.__code__)
    return method


class _Catcher:
    def __init__(self, previous: Callable[[Any], object]) -> None:
        self._previous = previous

    def __call__(self, report: Any) -> None:
        caller = sys._getframe().f_back
        if caller and caller.f_code in _guarded and "ctypes callback" in (report.err_msg or ""):
            trace = report.exc_traceback
            caller.f_locals["self"].callback_failed(report.exc_value, trace and trace.tb_frame)
        else:
            self._previous(report)


def _install() -> None:
    if type(sys.unraisablehook) is not _Catcher:
        sys.unraisablehook = _Catcher(sys.unraisablehook)


def _nest(function: Callable[[], None], depth: int) -> Callable[[], None]:
    return _nest(lambda: function(), depth - 1) if depth else function


#: Puts the catcher in front of whatever hook is in place, and sees that the stack has room to call it. It
#: stays there, which is safe with several threads, and passes on all that is not ours.
prepare = _nest(_install, 8)
