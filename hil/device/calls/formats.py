"""A call plan as two `struct` formats: one packs a whole request, and the other unpacks its reply."""

from __future__ import annotations

import operator
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hil.abi.plan import Slot
from hil.abi.scalars import PromotedFloat, PromotedInt
from hil.device.calls.callee import Callee
from hil.device.control import wire
from hil.symbols.types import FloatType, IntType, PointerType, VoidType

_SIGNED = {1: "b", 2: "h", 4: "i", 8: "q"}
_REAL = {4: "f", 8: "d"}


@dataclass(frozen=True, slots=True)
class Formats:
    #: Takes the header's fields, the encoded callee, and the arguments and constants in the frame's order.
    request: struct.Struct
    constants: tuple[int, ...]
    #: Gives that order, where it is not that of the arguments followed by the constants.
    reorder: Callable[[Sequence[object]], Sequence[object]] | None
    #: (index, least, most) for each argument whose format takes more than its C type does.
    limits: Sequence[tuple[int, int, int]]
    #: Gives the status, its detail, and the result if there is one.
    reply: struct.Struct


def formats_of(callee: Callee) -> Formats | None:
    """None unless each argument is a number or a pointer in one place, and the result a number or void."""
    plan = callee.plan
    codes = [_argument_code(slot) for slot in plan.slots]
    reply = _reply_format(callee)
    if None in codes or reply is None:
        return None
    # What the convention itself puts in the frame is packed as further arguments.
    constants = {offset: byte for offset, byte in enumerate(plan.template) if byte}
    offsets = [*(slot.pieces[0].frame_offset for slot in plan.slots), *constants]
    codes += ["B"] * len(constants)
    order = sorted(range(len(codes)), key=offsets.__getitem__)
    request, end = f"{wire.HEADER.format}{len(callee.encoded)}s", 0
    for index in order:
        request += f"{offsets[index] - end}x{codes[index]}"
        end = offsets[index] + struct.calcsize(f"<{codes[index]}")
    return Formats(
        struct.Struct(f"{request}{len(plan.template) - end}x"),
        tuple(constants.values()),
        None if order == sorted(order) else operator.itemgetter(*order),
        [(index, *limits) for index, slot in enumerate(plan.slots) if (limits := _limits(slot))],
        struct.Struct(reply),
    )


def _reply_format(callee: Callee) -> str | None:
    result = callee.plan.result
    if isinstance(callee.type.result, VoidType):
        return wire.STATUS.format
    if result is None or isinstance(result.type, PointerType) or (code := _code(result)) is None:
        return None
    gap = wire.HEADER.size - wire.STATUS.size + result.pieces[0].frame_offset
    return f"{wire.STATUS.format}{gap}x{code}"


def _code(slot: Slot) -> str | None:
    ctype = slot.type
    if slot.indirect or len(slot.pieces) != 1 or isinstance(ctype, PromotedInt | PromotedFloat):
        return None
    if isinstance(ctype, FloatType):
        return _REAL.get(ctype.size)
    if not isinstance(ctype, IntType | PointerType) or ctype.size not in _SIGNED:
        return None
    if isinstance(ctype, IntType) and ctype.bits:
        return None
    if isinstance(ctype, IntType) and ctype.is_bool:
        return "?"
    return _SIGNED[ctype.size] if isinstance(ctype, IntType) and ctype.signed else _SIGNED[ctype.size].upper()


def _argument_code(slot: Slot) -> str | None:
    """The zeros that pad a value widen it, unless it has a sign to extend."""
    code = _code(slot)
    return _SIGNED[slot.widen_to] if code and _extends_sign(slot) else code


def _extends_sign(slot: Slot) -> bool:
    return isinstance(slot.type, IntType) and slot.type.signed and slot.widen_to > slot.type.size


def _limits(slot: Slot) -> tuple[int, int] | None:
    if isinstance(slot.type, IntType) and slot.type.is_bool:
        return 0, 1
    half = 1 << 8 * slot.type.size - 1
    return (-half, half - 1) if _extends_sign(slot) else None
