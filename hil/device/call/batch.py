"""`kernel.map`: one call for each element of the broadcast arguments, in a loop on the device.

    index, count | struct hil_batch | a chunk of each column | a chunk of results | workspace

The request is placed once, so that arrays passed by pointer stay where they are, and chunks stream through.
`timeout_s` is meant for one case, not for a chunk. So a run that has lasted a while is asked to return after
its current case, and is then taken up again. A backend that cannot reach a running core gets short runs.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from hil._cstruct import CStruct
from hil._progress import progress
from hil.abi.arrays import convert_array, dtype_of
from hil.device import wire
from hil.device.boot import Boot, Current
from hil.device.call.callee import Callee
from hil.device.call.cases import RESULT, Cases
from hil.device.call.context import DEFAULT_WORKSPACE_BYTES, lending
from hil.device.call.request import Request
from hil.device.values.arguments import show
from hil.device.values.reference import Reference
from hil.device.values.staging import Array
from hil.errors import ArgumentError, Cancelled, HilError, MemoryCorruption
from hil.symbols.types import CType, FloatType, IntType, PointerType, StructType, VoidType

__tracebackhide__ = True

_RANGE = CStruct("hil_map", "I index, count")
_CHUNK_BYTES = 512 * 1024
#: A probe moves this much in well under 100 ms, which is how soon `cancel` must act.
_TRANSFER_BYTES = 16 * 1024
_SHARE_OF_TIMEOUT = 0.1
_LONGEST_RUN_S = 1.0
_GROWTH = 16


def map_kernel(
    current: Current, callee: Callee, args: Sequence[object], kwargs: Mapping[str, object]
) -> Array | None:
    args = callee.bind(args, kwargs)
    given = map(_column, (slot.type for slot in callee.plan.slots), args, callee.labels)
    columns = {position: column for position, column in enumerate(given) if column is not None}
    try:
        shape = np.broadcast_shapes(*(column.shape for column in columns.values()))
    except ValueError:
        shapes = ", ".join(f"{callee.parameters[at]} has {column.shape}" for at, column in columns.items())
        raise ArgumentError(f"{callee.name}.map(): the shapes do not broadcast together: {shapes}") from None
    callee.code.check()
    return _Map(current.boot, callee, args, columns, shape).run()


def _column(ctype: CType, value: object, what: str) -> Array | None:
    """The values of an argument that varies, converted and checked."""
    if isinstance(ctype, PointerType):
        is_number = ctype.reference and isinstance(ctype.target, IntType | FloatType)
        if is_number and isinstance(value, np.ndarray | list | range | tuple) and np.size(value) > 1:
            raise ArgumentError(
                f"{what} is {ctype}, which map cannot vary; map a function that takes it by value"
            )
        return None
    if isinstance(value, Reference) and not isinstance(ctype, StructType):
        raise ArgumentError(f"{what} is {ctype}, and {value!r} would be passed whole; map over its .read()")
    if not isinstance(value, np.ndarray | list | range | tuple) or (
        isinstance(value, tuple) and isinstance(ctype, StructType)
    ):
        return None
    column = convert_array(list(value) if isinstance(value, range) else value, dtype_of(ctype), what)
    if isinstance(ctype, IntType) and column.size and _has_floats(value):
        raise ArgumentError(f"{what} is {ctype}, and takes no floats; round them and use .astype(int)")
    return column


def _has_floats(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return bool(value.dtype.kind == "f")
    # NumPy makes floats of [2**63, -1], so only the elements can tell.
    return np.asarray(value).dtype.kind == "f" and any(
        isinstance(item, float | np.floating) for item in np.array(value, object).flat
    )


class _Map:
    def __init__(
        self,
        boot: Boot,
        callee: Callee,
        args: Sequence[object],
        columns: Mapping[int, Array],
        shape: tuple[int, ...],
    ) -> None:
        self._callee, self._boot, self._args, self._shape = callee, boot, args, shape
        self._columns = {position: np.broadcast_to(column, shape) for position, column in columns.items()}
        self._total = math.prod(shape)
        returned = callee.plan.type.result
        self._results = None if isinstance(returned, VoidType) else np.zeros(shape, dtype_of(returned))
        self._request = Request(self._boot, self._describe)
        self._cases = Cases(callee, self._request, args, columns)
        self._addresses: dict[int, int] = {}
        self._first = 0  # the case at the start of the chunk
        self._running = range(0)  # within the chunk
        self._run_s = min(_SHARE_OF_TIMEOUT * boot.current.test.timeout_s, _LONGEST_RUN_S)
        self._run_length = 1 if self._boot.executor.debug is None else self._total

    def run(self) -> Array | None:
        if not self._total:
            return self._results
        with (
            self._request as request,
            lending(self._boot, [self._cases.context]),
            progress(f"{self._callee.name}.map", self._total) as advance,
        ):
            capacity, setup = self._place()
            for first in range(0, self._total, capacity):
                self._first, count = first, min(capacity, self._total - first)
                self._send(count)
                self._run_chunk(count, setup, advance)
                self._receive(count)
                setup = b""
            request.copy_back()
        return self._results

    def _place(self) -> tuple[int, bytes]:
        """Returns the number of cases in a chunk, and what follows the range in the body."""
        request, cases = self._request, self._cases
        widths = {position: column.itemsize for position, column in self._columns.items()}
        widths[RESULT] = 0 if self._results is None else self._results.itemsize
        offset = wire.aligned(_RANGE.size + cases.size)
        # A quarter stays free for what mocks and callbacks do.
        room = max(0, request.room() - offset - wire.ALIGN * len(widths)) * 3 // 4
        workspace_bytes = min(DEFAULT_WORKSPACE_BYTES, room // 2) & -16 if cases.context else 0
        fitting = min(room - workspace_bytes, _CHUNK_BYTES) // max(1, sum(widths.values()))
        capacity = max(1, min(fitting, self._total))
        offsets = {}
        for position, width in widths.items():
            offsets[position] = offset
            offset += wire.aligned(capacity * width)
        request.place(offset + workspace_bytes)
        request.send_arguments()
        body = request.body_address
        self._addresses = {position: body + at for position, at in offsets.items()}
        return capacity, cases.encode(body + _RANGE.size, self._addresses, body + offset, workspace_bytes)

    def _send(self, count: int) -> None:
        for position, column in self._columns.items():
            flat = column.reshape(-1) if column.flags.c_contiguous else column.flat
            data = np.ascontiguousarray(flat[self._first : self._first + count]).view(np.uint8).data
            for address, part in self._transfers(self._addresses[position], data):
                self._boot.write(address, bytes(part))

    def _receive(self, count: int) -> None:
        if self._results is not None:
            data = self._results.reshape(-1)[self._first : self._first + count].view(np.uint8).data
            for address, part in self._transfers(self._addresses[RESULT], data):
                self._boot.read_into(address, part)

    def _transfers(self, address: int, data: memoryview) -> Iterator[tuple[int, memoryview]]:
        for start in range(0, len(data), _TRANSFER_BYTES):
            if self._boot.executor.operation.cancelled:
                raise Cancelled(f"{self._describe()} was cancelled")
            yield address + start, data[start : start + _TRANSFER_BYTES]

    def _run_chunk(self, count: int, setup: bytes, advance: Callable[[int], None]) -> None:
        index = 0
        while index < count:
            self._running = range(index, min(count, index + self._run_length))
            began = time.monotonic()
            with self._time_slice(began + self._run_s):
                reply = self._request.run(wire.Op.MAP, _RANGE.pack(index, self._running.stop) + setup, 8)
            reached, stop = _RANGE.unpack(reply)
            if not index <= reached <= self._running.stop or stop not in (0, reached):
                raise MemoryCorruption(f"{self._describe()} overwrote the request that carried it")
            if self._boot.executor.debug is None:
                speed = min(self._run_s / (time.monotonic() - began + 1e-9), _GROWTH)
                self._run_length = max(1, int(min(self._run_length, count) * speed))
            advance(reached - index)
            index, setup, self._running = reached, b"", range(0)

    @contextlib.contextmanager
    def _time_slice(self, end: float) -> Iterator[None]:
        executor = self._boot.executor
        if executor.debug is None:
            yield
            return
        run_control = executor.run_control
        serving = run_control.serving

        def ask_to_return() -> None:
            nonlocal end
            if time.monotonic() > end and run_control.serving == serving:
                end = math.inf
                count = self._request.body_address + _RANGE.offset("count")
                if (shared := self._boot.memory.window(count, 4)) is not None:
                    shared.cast("I")[0] = 0
                else:
                    run_control.while_halted(lambda: run_control.debug.write(count, bytes(4)))

        with run_control.polling(ask_to_return):
            yield

    def _describe(self) -> str:
        name, running = f"{self._callee.name}.map", self._running
        if not running:
            return f"{name}, at case {self._first} of {self._total},"
        index = running.start if len(running) == 1 else -1
        with contextlib.suppress(HilError):
            found = _RANGE.unpack(self._boot.memory.read(self._request.body_address, _RANGE.size))[0]
            index = found if found in running else index
        if index < 0:  # guards are checked after the last case
            return (
                f"{name}, in one of the cases {self._first + running.start} to {self._first + running[-1]},"
            )
        where = tuple(map(int, np.unravel_index(self._first + index, self._shape))) if self._shape else ()
        args = [self._columns[at][where] if at in self._columns else arg for at, arg in enumerate(self._args)]
        place = f" at index {show(where[0] if len(where) == 1 else where)}" if where else ""
        return self._callee.describe(args, f", the case{place} of {name},")
