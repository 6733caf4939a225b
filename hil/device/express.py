"""The shortest way for a call of plain numbers and arrays to a resident runtime.

Numbers take one `pack_into` and one `unpack_from`. For arrays, the general way lays the request out once, and
later calls with the same dtypes and sizes replay its bytes. Only what `struct` checks exactly as the general
way does is taken here; the rest, and every error message, is left to that. Since the memory is shared,
this process compares const arrays and poisons spent ones itself, far faster than an emulated core would.
"""

from __future__ import annotations

import operator
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hil.abi.conventions import Slot
from hil.abi.scalars import PromotedFloat, PromotedInt
from hil.device import guards, wire
from hil.device.call import Call, Callee
from hil.device.request import Request
from hil.device.session import Session
from hil.device.staging import Access
from hil.device.workspace import BOUNCE_OFFSET, SCALAR_OFFSET
from hil.symbols.types import FloatType, IntType, PointerType, StructType, VoidType

__tracebackhide__ = True

#: What `call` returns when the general way must be taken.
DECLINED = object()

_INTEGERS = {int, *(np.dtype(code).type for code in "bBhHiIlLqQ")}
_REALS = {int, float, np.float32, np.float64}
_CALL = int(wire.Op.CALL)
_FLAGS = (wire.STAY, wire.STAY | wire.GUARDED)
_POISON = bytes([wire.POISON])
_LARGEST_REPLAY = 32 * 1024  # beyond it, copying outweighs the general way's overhead
_MOST_REPLAYS = 32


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


@dataclass(frozen=True, slots=True)
class _Replay:
    request: Request  # for naming what a guard caught
    image: bytes
    table: int
    #: For each array: its index among the arguments, its address, and its span in the shared memory.
    arrays: Sequence[tuple[int, int, slice]]
    inputs: Sequence[tuple[int, slice]]
    outputs: Sequence[tuple[int, slice]]


class Express:
    def __init__(self, callee: Callee, request: str, order: Sequence[int], reply: str) -> None:
        self._callee = callee
        self._request = struct.Struct(request)
        self._reorder = operator.itemgetter(*order) if list(order) != sorted(order) else None
        self._reply = struct.Struct(reply)
        self._accepted: set[tuple[type, ...]] = set()
        types = [slot.type for slot in callee.plan.slots]
        pointers = {index: ctype for index, ctype in enumerate(types) if isinstance(ctype, PointerType)}
        self._arrays = list(pointers)
        self._outputs = [index for index, ctype in pointers.items() if not ctype.target.const]
        self._pairs = [(a, b) for a in pointers for b in pointers if a < b]
        self._sizes: dict[object, int] = {}
        self._replays: dict[object, _Replay] = {}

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
        types = tuple(map(type, args))
        if types not in self._accepted and not self._accept(types):
            return DECLINED
        if self._arrays:
            return self._call_with_arrays(session, args)
        return self._exchange(session, session.core.workspace.control + SCALAR_OFFSET, args, args, None)

    def _call_with_arrays(self, session: Session, args: tuple[Any, ...]) -> object:
        if not self._are_plain(args):
            return DECLINED
        arena = session.arena
        key = session.guard_bytes, *[(args[index].dtype, args[index].nbytes) for index in self._arrays]
        size = self._sizes.get(key)
        address = size and arena.heap.take_low(size)
        replay = self._replays.get((key, address))
        if replay is None:
            if size and address:
                arena.heap.give(address, size)
            return self._record(session, args, key)
        assert session.core.bell is not None and size and address
        memory, offset = session.core.bell.memory, address - session.core.bell.origin
        memory[offset : offset + size] = replay.image
        values = list(args)
        for index, values[index], span in replay.arrays:  # the address replaces the array
            memory[span] = args[index]
        try:
            result = self._exchange(session, address, values, args, replay)
            if result is DECLINED:
                return result
            for index, span in replay.inputs:
                if memory[span] != args[index].tobytes():
                    raise self._verdict(session, (wire.BAD_MEMORY, 0), args, replay)
            for index, span in replay.outputs:
                array = args[index]
                array[...] = np.ndarray(array.shape, array.dtype, memory[span])
            return result
        finally:
            if session.boot.alive and session.arena is arena:
                arena.retire(address, size)

    def _exchange(
        self,
        session: Session,
        address: int,
        values: Sequence[object],
        args: Sequence[Any],
        replay: _Replay | None,
    ) -> object:
        core, arena = session.core, session.arena
        bell = core.bell
        assert bell is not None
        memory, offset, flags = bell.memory, address - bell.origin, _FLAGS[session.guard_bytes > 0]
        count, table = (0, 0) if replay is None else (len(replay.arrays), replay.table)
        ordered = values if self._reorder is None else self._reorder(values)
        try:
            self._request.pack_into(
                memory, offset, _CALL, flags, count, table, arena.table, 0, 0, 0,
                self._callee.encoded, *ordered,
            )  # fmt: skip
        except (struct.error, OverflowError):
            return DECLINED
        if arena.spent is not None:
            start, size = arena.hand_over_spent()
            memory[start - bell.origin : start - bell.origin + size] = _POISON * size
        core.flow.operation += 1
        try:
            if not bell.ring(address):
                core.await_answer(core.timeout_s)
        except BaseException as error:
            raise session.recover(error, self._callee.describe(args), depth=0) from error.__cause__
        reply = self._reply.unpack_from(memory, offset)
        if reply[0] != wire.DONE:
            raise self._verdict(session, reply, args, replay)
        return reply[2] if len(reply) > 2 else None

    def _record(self, session: Session, args: tuple[Any, ...], key: object) -> object:
        """Take the general way, and keep its bytes."""
        call = Call(session, self._callee, args)
        request, bell = call.request, session.core.bell
        assert bell is not None
        pieces = [request.arguments.by_label[self._callee.labels[index]] for index in self._arrays]
        if request.size > _LARGEST_REPLAY or not session.guard_bytes:
            return call.run()
        if len(self._replays) == _MOST_REPLAYS:
            self._replays.clear()
            self._sizes.clear()
        spans = [
            slice(piece.address - bell.origin, piece.address - bell.origin + piece.size) for piece in pieces
        ]
        arrays = list(zip(self._arrays, [piece.address for piece in pieces], spans, strict=True))
        self._sizes[key] = request.size
        inputs = [(index, span) for index, _, span in arrays if index not in self._outputs]
        outputs = [(index, span) for index, _, span in arrays if index in self._outputs]
        image = request.blank()
        self._replays[key, request.address] = _Replay(request, image, request.table, arrays, inputs, outputs)
        try:
            return call.run()
        finally:
            request.describe = str  # let go of the user's arrays
            for piece in pieces:
                piece.data, piece.views = None, []

    def _verdict(
        self, session: Session, reply: Sequence[int], args: Sequence[Any], replay: _Replay | None
    ) -> Exception:
        for index in self._arrays if replay else ():
            assert replay is not None
            piece = replay.request.arguments.by_label[self._callee.labels[index]]
            piece.data = None if piece.access is Access.WRITABLE else args[index].tobytes()
        what = self._callee.describe(args)
        return guards.verdict(session, reply[0], reply[1], what, replay.request if replay else None)

    def _are_plain(self, args: Sequence[Any]) -> bool:
        """Contiguous, in our byte order, writable where C may write, and apart."""
        for index in self._arrays:
            flags = args[index].flags
            if not (flags.c_contiguous and args[index].dtype.isnative):
                return False
            if not flags.writeable and index in self._outputs:
                return False
        for first, second in self._pairs:
            a, b = args[first], args[second]
            if a is b or ((a.base is not None or b.base is not None) and np.may_share_memory(a, b)):
                return False
        return True

    def _accept(self, types: tuple[type, ...]) -> bool:
        allowed = [
            {np.ndarray}
            if index in self._arrays
            else _REALS
            if isinstance(slot.type, FloatType)
            else _INTEGERS
            for index, slot in enumerate(self._callee.plan.slots)
        ]
        if len(types) != len(allowed) or not all(map(operator.contains, allowed, types)):
            return False
        self._accepted.add(types)
        return True
