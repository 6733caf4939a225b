"""A call that can be stopped on its way."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

from hil.abi.plan import Slot
from hil.device import wire
from hil.device.call.call import Call
from hil.device.call.callee import Callee
from hil.device.execution.lifetime import Lifetime
from hil.device.execution.lock import exclusive
from hil.device.execution.wording import with_arguments
from hil.device.stops import Condition, Destination, Stop, Where, accept, run_to, step_line
from hil.device.values.place import Place
from hil.device.values.views import Buffer, Object, untyped
from hil.errors import ArgumentError, BreakpointNotReached, StaleHandle, Unsupported
from hil.symbols.types import PointerType, StructType

__tracebackhide__ = True


class Run:
    """A call under way, from `kernel.start`. Other calls can be made while it is stopped.

    `args` has the arguments, with arrays as live views of device memory. Leaving the `with` block before
    `finish` abandons the call, and copies nothing back.
    """

    def __init__(self, callee: Callee, args: Sequence[object], call: Call) -> None:
        boot = self._boot = call.boot
        self._current = boot.current
        self._callee = callee
        self._call = call
        self._open = Lifetime(boot)
        self._depth = boot.executor.depth
        self._at_entry = True
        boot.open_runs[self] = call.patches = []
        self._returned = False
        self._results: list[object] = []  # one, once it has finished; that may be None
        self.args = tuple(map(self._view, callee.labels, callee.plan.slots, args))
        try:
            self._refuse_timing()
            call.start(wire.Op.CALL, call.body, until=callee.entry)
        except BaseException as error:
            public = boot.recover(error, call.what(), self._depth)
            self._close()
            raise public from error.__cause__
        self._under_way = boot.executor.calls()[-1]

    @exclusive
    def until(self, where: Where, *, when: Condition | None = None) -> Stop:
        """Run to "file.c:21", a function, an address or `hil.written(name)`, and while `when(stop)` is false.

        Raises `BreakpointNotReached` if the call returns first; `finish` then still gives its result.
        """
        self._check()
        goal = Destination.of(self._current, where, when)
        if goal.task is not None:
            raise ArgumentError("hil.task is a place for device.run_until; use it before the call is started")
        stop, at_entry = None, self._at_entry
        if not self._returned:
            with self._going() as deadline:
                if (
                    at_entry
                    and self._boot.executor.run_control.debug.read_registers(["pc"])["pc"] in goal.addresses
                ):
                    stop = accept(self._boot, goal, when)
                stop = stop or run_to(self._boot, goal, when, deadline, self._parked)
        return self._arrived(stop, f"reached {where}" + (" with the condition true" if when else ""))

    @exclusive
    def step(self) -> Stop:
        """Run to the next line, into a called function if its source file is at hand.

        Raises `BreakpointNotReached` if the call returns first.
        """
        self._check()
        stop = None
        if not self._returned:
            with self._going() as deadline:
                stop = step_line(self._boot, deadline, self._parked)
        return self._arrived(stop, "came to another line")

    @exclusive
    def finish(self) -> Any:
        """Let the call return, copy its arrays back, and give its result. It raises as a call does."""
        if self._results:
            return self._results[0]
        self._check()
        boot, request = self._boot, self._call
        if not self._returned:
            with self._going() as deadline:
                run_to(boot, Destination(), None, deadline, self._parked)
            self._note_return()
        try:
            reply = boot.read(request.address, wire.HEADER.size + self._callee.plan.result_bytes)
            request.judge(reply)
            self._results.append(self._call.result(reply))
        finally:
            self._close()
        return self._results[0]

    def __enter__(self) -> Self:
        return self

    @exclusive
    def __exit__(self, *exc_info: object) -> None:
        if self._open.alive and self._under_way.alive:
            self._boot.abandon(self._depth)
        self._close()

    @property
    def _parked(self) -> int:
        return self._boot.executor.workspace.parked

    def _check(self) -> None:
        self._open.check()
        if not self._returned and not self._under_way.alive:
            raise StaleHandle(f"{self._callee.name}() was abandoned with the call that it was started inside")

    def _view(self, what: str, slot: Slot, value: object) -> object:
        """What `args` shows for an argument: a view of its copy on the device, if it has one."""
        piece = self._call.arguments.by_label.get(what) if self._call.pieces else None
        if piece is None or not isinstance(slot.type, PointerType):
            return value
        address, target = int(piece), slot.type.target
        if isinstance(target, StructType) and not piece.views:
            return Object(Place(self._current, self._open, address, target, what))
        if not piece.views:  # a list of pointers, or a number that a C++ reference is bound to
            return value
        array, _, _ = piece.views[0]
        dtype = array.dtype.newbyteorder("=") if isinstance(value, np.ndarray) else array.dtype
        place = Place(self._current, self._open, address, untyped(array.shape, dtype), what)
        return Buffer(place, array.shape, dtype)

    def _refuse_timing(self) -> None:
        if self._current.test.clocks or self._current.test.budgets:
            raise Unsupported(
                "a call that stops at breakpoints cannot be held to a budget or counted by a clock"
            )

    @contextlib.contextmanager
    def _going(self) -> Iterator[float]:
        """An error that leaves the core stopped in this call, such as no free comparator, leaves it open."""
        self._refuse_timing()
        if self._boot.executor.depth != self._depth + 1:
            raise ArgumentError(
                f"{self._callee.name}() cannot go on before the call that was started inside it ends"
            )
        self._at_entry = False
        with self._boot.running(self._call.what()) as deadline:
            yield deadline

    def _arrived(self, stop: Stop | None, goal: str) -> Stop:
        if stop is None:
            self._note_return()
            what = self._call.what()
            raise with_arguments(BreakpointNotReached(f"{what} returned before it {goal}"), what)
        return stop

    def _note_return(self) -> None:
        if not self._returned:
            self._returned = True
            self._boot.executor.note_parked()

    def _close(self) -> None:
        self._open.end(f"the call of {self._callee.name}() has ended, and its arguments with it")
        self._boot.open_runs.pop(self, None)
        self._call.close()
