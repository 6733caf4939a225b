"""The shortest way for a common call to a resident runtime.

Numbers take one `pack_into` and one `unpack_from`, and arrays follow them as a `Parcel`. Only what can be
checked here exactly as `Call` checks it is taken. The rest is declined, so refusals are worded in one place.
"""

from __future__ import annotations

import enum
import itertools
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from hil.abi.layout import is_byte
from hil.device.calls import guards
from hil.device.calls.callee import Callee
from hil.device.calls.formats import Formats, formats_of
from hil.device.calls.parcel import Parcel
from hil.device.calls.request import Request
from hil.device.control import wire
from hil.device.control.workspace import BOUNCE_OFFSET, SCALAR_OFFSET
from hil.device.session import recovery
from hil.device.values.arguments import Passed, lasting_address
from hil.device.values.reference import Reference
from hil.device.values.staging import Array
from hil.errors import HilError
from hil.symbols.types import CType, FloatType, PointerType, VoidType

__tracebackhide__ = True

#: What `call` returns when the general way must be taken.
DECLINED = object()

_INTEGERS = {int, bool, *(np.dtype(code).type for code in "bBhHiIlLqQ")}
_REALS = {int, float, np.float32, np.float64}
_CALL = int(wire.Op.CALL)
_FLAGS = (wire.STAY, wire.STAY | wire.GUARDED)
_POISON = bytes([wire.POISON])
_MOST_PARCELS = 256


class _Kind(enum.Enum):
    NUMBER = enum.auto()
    ARRAY = enum.auto()
    BYTES = enum.auto()
    NULL = enum.auto()
    REFERENCE = enum.auto()


def _kind(ctype: CType, given: type) -> _Kind | None:
    if not isinstance(ctype, PointerType):
        return _Kind.NUMBER if given in (_REALS if isinstance(ctype, FloatType) else _INTEGERS) else None
    if given is np.ndarray:
        return _Kind.ARRAY
    if given in (bytes, bytearray) and (isinstance(ctype.target, VoidType) or is_byte(ctype.target)):
        return _Kind.BYTES
    if given is type(None):
        return _Kind.NULL
    # A const one would need its checksum taken.
    return _Kind.REFERENCE if issubclass(given, Reference) and not ctype.target.const else None


class Express:
    """Calls one function, with arguments of one sequence of Python types."""

    def __init__(self, callee: Callee, formats: Formats, kinds: Sequence[_Kind | None]) -> None:
        self._callee, self._session, self._formats = callee, callee.session, formats
        pointers = [
            (index, slot.type, kind)
            for index, (slot, kind) in enumerate(zip(callee.plan.slots, kinds, strict=True))
            if isinstance(slot.type, PointerType)
        ]
        staged = (_Kind.ARRAY, _Kind.BYTES)
        # By their indices among the arguments:
        self._lasting = [(index, ctype) for index, ctype, kind in pointers if kind not in staged]
        self._bytes = [index for index, _, kind in pointers if kind is _Kind.BYTES]
        self._arrays = [index for index, _, kind in pointers if kind in staged]
        self._pairs = list(itertools.combinations(self._arrays, 2))
        self._targets = [ctype.target for _, ctype, kind in pointers if kind in staged]
        self._parcel_offset = wire.aligned(wire.HEADER.size + callee.body_size)
        self._parcels: dict[object, Parcel | None] = {}

    @classmethod
    def of(cls, callee: Callee, types: Sequence[type]) -> Express | None:
        formats = formats_of(callee)
        if formats is None or len(types) != len(callee.plan.slots):
            return None
        kinds = [_kind(slot.type, given) for slot, given in zip(callee.plan.slots, types, strict=True)]
        # An object beside an array would have to be searched for a pointer into that.
        may_dangle = _Kind.REFERENCE in kinds and (_Kind.ARRAY in kinds or _Kind.BYTES in kinds)
        if None in kinds or may_dangle or formats.request.size > BOUNCE_OFFSET - SCALAR_OFFSET:
            return None
        return cls(callee, formats, kinds)

    def call(self, args: Sequence[Any]) -> object:
        """The result, or `DECLINED` with nothing run."""
        values: Sequence[Any] | None = self._with_addresses(args) if self._lasting else args
        if values is None:
            return DECLINED
        if self._arrays:
            return self._call_with_arrays(args, list(values))
        reply = self._exchange(self._session.core.workspace.control + SCALAR_OFFSET, values, args)
        if reply is None:
            return DECLINED
        if reply[0] != wire.DONE:
            raise self._failure(reply, self._stage(args))
        return reply[2] if len(reply) > 2 else None

    def _with_addresses(self, args: Sequence[Any]) -> list[Any] | None:
        session, values, boot = self._session, list(args), self._session.boot
        for index, ctype in self._lasting:
            try:
                values[index] = lasting_address(session, ctype, args[index], self._callee.labels[index])
            except HilError:
                return None
        # Checking a reference may have loaded its module, or another image.
        return values if boot.alive and session.core.resident else None

    def _call_with_arrays(self, args: Sequence[Any], values: list[Any]) -> object:
        session = self._session
        for index in self._bytes:
            values[index] = np.frombuffer(args[index], np.uint8)
        arrays = [values[index] for index in self._arrays]
        parcel = self._parcel_for(arrays, values)
        if parcel is None or (parts := parcel.wrap(arrays)) is None:
            return DECLINED
        arena, bell, boot = session.arena, session.core.bell, session.boot
        address = arena.take_turn(self._parcel_offset + parcel.size)
        if address is None:
            return DECLINED
        assert bell is not None
        start = address + self._parcel_offset
        memory, low = bell.memory, start - bell.origin
        high = low + parcel.size
        try:
            memory[low:high] = b"".join(parts)
            for position, index in enumerate(self._arrays):
                values[index] = start + parcel.offsets[position]
            reply = self._exchange(address, values, args)
            if reply is None:
                return DECLINED
            if reply[0] == wire.DONE and parcel.unwrap(parts, memory[low:high], arrays):
                return reply[2] if len(reply) > 2 else None
            request = self._stage(args)
            parcel.locate([request.arguments.by_label[self._callee.labels[i]] for i in self._arrays], start)
            raise self._failure(reply, request)
        finally:
            if boot.alive:
                memory[low:high] = _POISON * parcel.size
                arena.end_turn()

    def _parcel_for(self, arrays: Sequence[Array], values: Sequence[object]) -> Parcel | None:
        facts: list[object] = [self._session.guard_bytes]
        for array in arrays:
            facts += array.dtype, array.nbytes, array.flags.num
        for first, second in self._pairs:
            if values[first] is values[second]:
                facts += first, second
        key = tuple(facts)
        try:
            return self._parcels[key]
        except KeyError:
            if len(self._parcels) == _MOST_PARCELS:
                self._parcels.clear()
        parcel = self._parcels[key] = Parcel.of(self._targets, arrays, self._session.guard_bytes)
        return parcel

    def _exchange(
        self, address: int, values: Sequence[Any], args: Sequence[object]
    ) -> tuple[Any, ...] | None:
        """Run the call. Gives its status, detail and any result; None if a value does not fit."""
        session, formats = self._session, self._formats
        core, arena = session.core, session.arena
        bell = core.bell
        assert bell is not None
        for index, least, most in formats.limits:
            if not least <= values[index] <= most:
                return None
        memory, offset, flags = bell.memory, address - bell.origin, _FLAGS[session.guard_bytes > 0]
        if formats.constants:
            values = (*values, *formats.constants)
        ordered = values if formats.reorder is None else formats.reorder(values)
        try:
            formats.request.pack_into(
                memory, offset, _CALL, flags, 0, 0, arena.table, 0, 0, 0, self._callee.encoded, *ordered
            )
        except (struct.error, OverflowError):
            return None
        if arena.spent is not None:
            start, size = arena.hand_over_spent()
            memory[start - bell.origin : start - bell.origin + size] = _POISON * size
        core.flow.operation += 1
        try:
            if not bell.ring(address):
                core.await_answer(core.timeout_s)
        except BaseException as error:
            raise recovery.recover(session, error, self._callee.describe(args), depth=0) from error.__cause__
        reply = formats.reply.unpack_from(memory, offset)
        if reply[0] == wire.DONE:
            arena.suspect = None
        return reply

    def _stage(self, args: Sequence[object]) -> Request:
        """The request as `Call` would have begun it, which is what a verdict takes its names from."""
        request = Request(self._session, lambda: self._callee.describe(args))
        slots, labels = self._callee.plan.slots, self._callee.labels
        for index in self._arrays:
            request.arguments.pack(slots[index].type, args[index], labels[index])
        request.arguments.references += [
            Passed(value, labels[index], is_const=False)
            for index, _ in self._lasting
            if isinstance(value := args[index], Reference)
        ]
        return request

    def _failure(self, reply: Sequence[int], request: Request) -> HilError:
        """If the runtime found nothing wrong, it is the parcel that is damaged."""
        status = wire.BAD_MEMORY if reply[0] == wire.DONE else reply[0]
        with self._session.doing(request.what()):
            return guards.verdict(self._session, status, reply[1], request.what(), request)
