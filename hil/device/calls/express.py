"""The shortest way for a call of plain numbers and arrays to a resident runtime.

Numbers take one `pack_into` and one `unpack_from`, and arrays follow them as a `Parcel`. Only what can be
checked here exactly as `Call` checks it is taken. The rest is declined, so refusals are worded in one place.
"""

from __future__ import annotations

import itertools
import operator
import struct
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from hil.abi.conventions import Slot
from hil.abi.scalars import PromotedFloat, PromotedInt
from hil.device.calls import guards
from hil.device.calls.callee import Callee
from hil.device.calls.parcel import Parcel
from hil.device.calls.request import Request
from hil.device.control import wire
from hil.device.control.workspace import BOUNCE_OFFSET, SCALAR_OFFSET
from hil.device.session import recovery
from hil.device.session.session import Session
from hil.device.values.staging import Array
from hil.errors import HilError
from hil.symbols.types import FloatType, IntType, PointerType, StructType, VoidType

__tracebackhide__ = True

#: What `call` returns when the general way must be taken.
DECLINED = object()

_INTEGERS = {int, *(np.dtype(code).type for code in "bBhHiIlLqQ")}
_REALS = {int, float, np.float32, np.float64}
_CALL = int(wire.Op.CALL)
_FLAGS = (wire.STAY, wire.STAY | wire.GUARDED)
_POISON = bytes([wire.POISON])
_MOST_PARCELS = 256


def _code(slot: Slot, *, is_result: bool = False) -> str | None:
    """The `struct` format of a value."""
    ctype = slot.type
    if slot.indirect or len(slot.pieces) != 1 or isinstance(ctype, PromotedInt | PromotedFloat):
        return None
    if isinstance(ctype, PointerType):
        return None if is_result or isinstance(ctype.target, StructType) else {4: "I", 8: "Q"}[ctype.size]
    if isinstance(ctype, FloatType):
        return {4: "f", 8: "d"}.get(ctype.size)
    if not isinstance(ctype, IntType) or ctype.size > 8:
        return None
    if ctype.is_bool:
        return "?" if is_result else None
    if ctype.signed and slot.widen_to > ctype.size and not is_result:
        return None  # padding cannot extend a sign
    code = {1: "b", 2: "h", 4: "i", 8: "q"}[ctype.size]
    return code if ctype.signed else code.upper()


class Express:
    """`request` and `reply` are `struct` formats; `order` is the arguments' in `request`."""

    def __init__(self, callee: Callee, request: str, order: Sequence[int], reply: str) -> None:
        self._callee = callee
        self._request = struct.Struct(request)
        self._reorder = operator.itemgetter(*order) if list(order) != sorted(order) else None
        self._reply = struct.Struct(reply)
        self._accepted: set[tuple[type, ...]] = set()
        types = [slot.type for slot in callee.plan.slots]
        self._pointers = [index for index, ctype in enumerate(types) if isinstance(ctype, PointerType)]
        self._targets = [ctype.target for ctype in types if isinstance(ctype, PointerType)]
        self._pairs = list(itertools.combinations(self._pointers, 2))
        self._parcel_offset = wire.aligned(wire.HEADER.size + callee.body_size)
        self._parcels: dict[object, Parcel | None] = {}

    @classmethod
    def of(cls, callee: Callee) -> Express | None:
        plan = callee.plan
        codes = [_code(slot) for slot in plan.slots]
        size = wire.HEADER.size + len(callee.encoded) + len(plan.template)
        if None in codes or any(plan.template) or size > BOUNCE_OFFSET - SCALAR_OFFSET:
            return None
        order = sorted(range(len(codes)), key=lambda index: plan.slots[index].pieces[0].frame_offset)
        request, end = f"{wire.HEADER.format}{len(callee.encoded)}s", 0
        for index in order:
            offset, code = plan.slots[index].pieces[0].frame_offset, codes[index]
            request += f"{offset - end}x{code}"
            end = offset + struct.calcsize(f"<{code}")
        request += f"{len(plan.template) - end}x"
        reply = wire.STATUS.format
        if not isinstance(plan.type.result, VoidType):
            if plan.result is None or not (code := _code(plan.result, is_result=True)):
                return None
            reply += f"{wire.HEADER.size - wire.STATUS.size + plan.result.pieces[0].frame_offset}x{code}"
        return cls(callee, request, order, reply)

    def call(self, session: Session, args: tuple[Any, ...]) -> object:
        """The result, or `DECLINED` with nothing run."""
        types = tuple(map(type, args))
        if types not in self._accepted and not self._accept(types):
            return DECLINED
        if self._pointers:
            return self._call_with_arrays(session, args)
        reply = self._exchange(session, session.core.workspace.control + SCALAR_OFFSET, args, args)
        if reply is None:
            return DECLINED
        if reply[0] != wire.DONE:
            raise self._failure(session, reply, args, None)
        return reply[2] if len(reply) > 2 else None

    def _call_with_arrays(self, session: Session, args: tuple[Any, ...]) -> object:
        arrays, facts = [], [session.guard_bytes]
        for index in self._pointers:
            array = args[index]
            arrays.append(array)
            facts += array.dtype, array.nbytes, array.flags.num
        for first, second in self._pairs:
            if args[first] is args[second]:
                facts += first, second
        key = tuple(facts)
        parcel = self._parcels[key] if key in self._parcels else self._lay_out(key, arrays, session)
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
            values = list(args)
            for position, index in enumerate(self._pointers):
                values[index] = start + parcel.offsets[position]
            reply = self._exchange(session, address, values, args)
            if reply is None:
                return DECLINED
            if reply[0] == wire.DONE and parcel.unwrap(parts, memory[low:high], arrays):
                return reply[2] if len(reply) > 2 else None
            request = Request(session, lambda: self._callee.describe(args))
            request.arguments.for_call(self._callee.plan, self._callee.labels, args)
            parcel.locate(request.arguments.pieces, arrays, start)
            raise self._failure(session, reply, args, request)
        finally:
            if boot.alive:
                memory[low:high] = _POISON * parcel.size
                arena.end_turn()

    def _exchange(
        self, session: Session, address: int, values: Sequence[object], args: Sequence[object]
    ) -> tuple[Any, ...] | None:
        """Run the call. Gives its status, detail and any result; None if a value does not fit."""
        core, arena = session.core, session.arena
        bell = core.bell
        assert bell is not None
        memory, offset, flags = bell.memory, address - bell.origin, _FLAGS[session.guard_bytes > 0]
        ordered = values if self._reorder is None else self._reorder(values)
        try:
            self._request.pack_into(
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
        return self._reply.unpack_from(memory, offset)

    def _failure(
        self, session: Session, reply: Sequence[int], args: Sequence[object], request: Request | None
    ) -> HilError:
        """If the runtime found nothing wrong, it is the parcel that is damaged."""
        status = wire.BAD_MEMORY if reply[0] == wire.DONE else reply[0]
        what = self._callee.describe(args)
        with session.doing(what):
            return guards.verdict(session, status, reply[1], what, request)

    def _lay_out(self, key: object, arrays: Sequence[Array], session: Session) -> Parcel | None:
        if len(self._parcels) == _MOST_PARCELS:
            self._parcels.clear()
        parcel = self._parcels[key] = Parcel.of(self._targets, arrays, session.guard_bytes)
        return parcel

    def _accept(self, types: tuple[type, ...]) -> bool:
        allowed = [_python_types(slot) for slot in self._callee.plan.slots]
        if len(types) != len(allowed) or not all(map(operator.contains, allowed, types)):
            return False
        self._accepted.add(types)
        return True


def _python_types(slot: Slot) -> Collection[type]:
    if isinstance(slot.type, PointerType):
        return {np.ndarray}
    return _REALS if isinstance(slot.type, FloatType) else _INTEGERS
