"""The shortest way for a call of plain numbers to a resident runtime: one `pack_into`, one `unpack_from`.

It takes only what `struct` checks exactly as the general way does, and leaves the rest, and every error
message, to that.
"""

from __future__ import annotations

import operator
import struct
from collections.abc import Sequence

import numpy as np

from hil.abi.conventions import Slot
from hil.device import guards, wire
from hil.device.call import Callee
from hil.device.session import Session
from hil.device.workspace import BOUNCE_OFFSET, SCALAR_OFFSET
from hil.symbols.types import FloatType, IntType, VoidType

__tracebackhide__ = True

#: What `call` returns when the general way must be taken.
DECLINED = object()

_INTEGERS = {int, *(np.dtype(code).type for code in "bBhHiIlLqQ")}
_REALS = {int, float, np.float32, np.float64}
_CALL = int(wire.Op.CALL)
_FLAGS = (wire.STAY, wire.STAY | wire.GUARDED)


def _code(slot: Slot, *, is_result: bool = False) -> str | None:
    ctype = slot.type
    if slot.indirect or len(slot.pieces) != 1:
        return None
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
    def __init__(self, callee: Callee, request: str, order: Sequence[int], reply: str) -> None:
        self._callee = callee
        self._request = struct.Struct(request)
        self._reorder = operator.itemgetter(*order) if list(order) != sorted(order) else None
        self._reply = struct.Struct(reply)
        self._accepted: set[tuple[type, ...]] = set()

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
            piece = plan.slots[index].pieces[0]
            request += f"{piece.frame_offset - end}x{codes[index]}"
            end = piece.frame_offset + piece.size
        request += f"{len(plan.template) - end}x"
        reply = wire.STATUS.format
        if not isinstance(plan.type.result, VoidType):
            code = plan.result and plan.result_address_offset is None and _code(plan.result, is_result=True)
            if not code or plan.result is None:
                return None
            reply += f"{wire.HEADER.size - wire.STATUS.size + plan.result.pieces[0].frame_offset}x{code}"
        return cls(callee, request, order, reply)

    def call(self, session: Session, args: tuple[object, ...]) -> object:
        core, arena = session.core, session.arena
        types = tuple(map(type, args))
        if arena.spent is not None or (types not in self._accepted and not self._accept(types)):
            return DECLINED
        bell = core.bell
        assert bell is not None
        address = core.workspace.control + SCALAR_OFFSET
        memory, offset, flags = bell.memory, address - bell.origin, _FLAGS[session.guard_bytes > 0]
        ordered = args if self._reorder is None else self._reorder(args)
        try:
            self._request.pack_into(
                memory, offset, _CALL, flags, 0, 0, arena.table, 0, 0, 0, self._callee.encoded, *ordered
            )
        except (struct.error, OverflowError):
            return DECLINED
        core.flow.operation += 1
        try:
            if not bell.ring(address):
                core.await_answer(core.timeout_s)
        except BaseException as error:
            raise session.recover(error, self._callee.describe(args), depth=0) from error.__cause__
        reply = self._reply.unpack_from(memory, offset)
        if reply[0] != wire.DONE:
            raise guards.verdict(session, reply[0], reply[1], self._callee.describe(args), None)
        return reply[2] if len(reply) > 2 else None

    def _accept(self, types: tuple[type, ...]) -> bool:
        slots = self._callee.plan.slots
        allowed = (_REALS if isinstance(slot.type, FloatType) else _INTEGERS for slot in slots)
        if len(types) != len(slots) or not all(map(operator.contains, allowed, types)):
            return False
        self._accepted.add(types)
        return True
