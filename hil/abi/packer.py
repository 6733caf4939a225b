"""A call plan as `struct` formats, which put all of a call's plain numbers and addresses in place at once."""

from __future__ import annotations

import functools
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any

from hil.abi import scalars, values
from hil.abi.plan import CallPlan, Slot
from hil.symbols.types import IntType, PointerType, StructType

__tracebackhide__ = True

_SIGNED = {2: "h", 4: "i", 8: "q"}


class FramePacker:
    """Makes the frame for arguments of one sequence of Python types, after a fixed `prefix`.

    The arguments at `converted` are to be replaced first: a pointer, or an indirect value, by anything whose
    `__index__` is the address; any other by its C bytes. The address for a result in memory comes last.
    """

    def __init__(self, plan: CallPlan, labels: Sequence[str], types: Sequence[type], prefix: bytes) -> None:
        slots = list(enumerate(plan.slots))
        numbers = [_number_code(slot, given) for slot, given in zip(plan.slots, types, strict=True)]
        codes = [numbers[index] or _converted_code(slot) for index, slot in slots]
        fields = sorted((slot.pieces[0].frame_offset, index) for index, slot in slots if codes[index])
        if plan.result_address_offset is not None:
            fields = sorted([*fields, (plan.result_address_offset, len(codes))])
            codes.append("I")  # our memory lies below 4 GiB
        self.converted = [(index, slot, labels[index]) for index, slot in slots if not numbers[index]]
        self._numbers = [(index, slot.type, labels[index]) for index, slot in slots if numbers[index]]
        self._limits = [
            (index, *limits) for index, _, _ in self._numbers if (limits := _limits(slots[index][1]))
        ]
        self._scattered = [(index, slot) for index, slot in slots if not codes[index]]
        self._constants = [(offset, byte) for offset, byte in enumerate(plan.template) if byte]
        self._prefix = prefix
        layout, end = "<", 0
        for offset, index in fields:
            layout += f"{offset - end}x{codes[index]}"
            end = offset + struct.calcsize(f"<{codes[index]}")
        self._pack = struct.Struct(f"{layout}{len(plan.template) - end}x").pack
        order = [index for _, index in fields]
        self._pick = None if order == list(range(len(codes))) else picker(order)

    def pack(self, args: Sequence[Any]) -> bytes:
        """Raises `ArgumentError` for a number that does not fit."""
        try:
            frame = self._pack(*(args if self._pick is None else self._pick(args)))
        except (struct.error, OverflowError):
            self._refuse(args)
            raise
        for index, least, most in self._limits:
            if not least <= args[index] <= most:
                self._refuse(args)
        if not self._scattered and not self._constants:
            return self._prefix + frame
        completed = bytearray(frame)
        for offset, byte in self._constants:
            completed[offset] = byte
        for index, slot in self._scattered:
            slot.scatter(args[index], completed)
        return self._prefix + completed

    def _refuse(self, args: Sequence[object]) -> None:
        for index, ctype, what in self._numbers:
            values.pack(ctype, args[index], what, lambda *_: 0)


def number_reader(plan: CallPlan, offset: int) -> Callable[[bytes], tuple[Any, ...]] | None:
    """If the result is a plain number: what unpacks it from a result block at that offset."""
    result = plan.result
    if result is None or result.indirect or len(result.pieces) != 1:
        return None
    code = scalars.struct_code(result.type)
    return struct.Struct(f"<{offset + result.pieces[0].frame_offset}x{code}").unpack_from if code else None


def result_reader(plan: CallPlan, offset: int) -> Callable[[bytes, values.MakePointer], Any]:
    """What makes the result, from a result block at that offset or from the memory that it is returned in."""
    result = plan.result
    if result is None:
        return lambda block, make_pointer: None
    ctype = plan.type.result if result.indirect else result.type
    if result.indirect and isinstance(ctype, StructType) and ctype.complete:
        return functools.partial(values.Record, ctype)
    if result.indirect:
        return functools.partial(values.unpack, ctype)
    return lambda block, make_pointer: values.unpack(ctype, result.gather(block[offset:]), make_pointer)


def _is_address(slot: Slot) -> bool:
    return slot.indirect or isinstance(slot.type, PointerType)


def _number_code(slot: Slot, given: type) -> str | None:
    """The zeros that pad a value widen it, unless it has a sign to extend."""
    if _is_address(slot) or len(slot.pieces) != 1 or not scalars.is_plain(slot.type, given):
        return None
    return _SIGNED[slot.widen_to] if _extends_sign(slot) else scalars.struct_code(slot.type)


def _converted_code(slot: Slot) -> str | None:
    """For an address, or C bytes that go into the frame as they are."""
    if _is_address(slot):
        return _SIGNED[slot.pieces[0].size].upper()
    size = slot.type.size
    is_whole = len(slot.pieces) == 1 and slot.pieces[0][:2] == (0, size)
    return f"{size}s" if is_whole and size and not slot.widen_to else None


def _extends_sign(slot: Slot) -> bool:
    return isinstance(slot.type, IntType) and slot.type.signed and slot.widen_to > slot.type.size


def _limits(slot: Slot) -> tuple[int, int] | None:
    """The range of an argument whose format takes more than its C type does."""
    if isinstance(slot.type, IntType) and slot.type.is_bool:
        return 0, 1
    half = 1 << 8 * slot.type.size - 1
    return (-half, half - 1) if _extends_sign(slot) else None


def picker(indices: Sequence[int]) -> Callable[[Any], tuple[Any, ...]]:
    """As `operator.itemgetter`, but it gives a tuple for one index or none as well."""
    if len(indices) > 1:
        return operator.itemgetter(*indices)
    if not indices:
        return lambda items: ()
    (index,) = indices
    return lambda items: (items[index],)
