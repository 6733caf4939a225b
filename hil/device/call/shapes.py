"""What decides how a call's arguments are arranged, and so whether a call can repeat an earlier one.

That is their Python types; and of arrays their dtypes and sizes, which overlap, and how they can be written.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from hil.abi.layout import parts
from hil.abi.packer import FramePacker, number_reader, result_reader
from hil.abi.plan import CallPlan
from hil.device import wire
from hil.device.call.layout import CallLayout
from hil.device.values.reference import Reference
from hil.device.values.staging import Output, Staged, output_for
from hil.symbols.types import CType, PointerType


class Shapes:
    """How to call one function with one sequence of Python types. Arguments are known by their indices."""

    def __init__(self, plan: CallPlan, labels: Sequence[str], types: Sequence[type], prefix: bytes) -> None:
        """`prefix` comes before the frame, in the body of the request."""
        packer = self.packer = FramePacker(plan, labels, types, prefix)
        # The result replaces the body.
        self.body_size = max(len(prefix) + len(plan.template), plan.result_block_size)
        self.reply_size = wire.HEADER.size + plan.result_bytes
        self.unpack_number = number_reader(plan, wire.HEADER.size)
        self.read_result = result_reader(plan, wire.HEADER.size)
        self.result_size = plan.type.result.size
        self.returns_in_memory = plan.result_address_offset is not None
        self.are_numbers = not packer.converted and not self.returns_in_memory
        #: Each with whether C takes it as const.
        self.arrays: dict[int, bool] = {}
        #: The arrays that are given as bytes.
        self.texts: list[int] = []
        #: The arguments that need converting, but no memory: each with its type and its label.
        self.by_value: list[tuple[int, CType, str]] = []
        self.references: list[tuple[int, PointerType, str]] = []
        #: False where the values themselves decide, as with a dict that leads to arrays.
        self.can_repeat = True
        for index, slot, what in packer.converted:
            if not isinstance(slot.type, PointerType):
                self.by_value.append((index, slot.type, what))
                has_pointers = any(isinstance(part, PointerType) for part in parts(slot.type))
                self.can_repeat &= not slot.indirect and not has_pointers
            elif slot.type.reference and isinstance(slot.type.target, PointerType):
                self.can_repeat = False  # the value decides whether it is bound to a copy
            elif types[index] in (np.ndarray, bytes, bytearray):
                self.arrays[index] = slot.type.target.const
                self.texts += [index] * (types[index] is not np.ndarray)
            else:
                self.references.append((index, slot.type, what))
                self.can_repeat &= issubclass(types[index], Reference | type(None))

    def sizes(self, args: Sequence[Any]) -> list[int]:
        return [len(args[index]) if index in self.texts else args[index].nbytes for index in self.arrays]


class Arrangement:
    """Where one call has had its arguments, without their values. Places are offsets in the request."""

    def __init__(self, shapes: Shapes, layout: CallLayout) -> None:
        #: The tail, without the arrays.
        self.tail = layout.blank_tail.copy()
        #: Each array, with the part of the tail that it fills, and its place.
        self.inputs: list[tuple[int, int, int]] = []
        self.outputs: list[Output] = []
        self._texts = shapes.texts
        #: Each array, with its dtype, its size, and its flags if C may write it.
        self._facts: list[tuple[int, object, int, int | None]] = []
        #: Each two arrays, and whether they are one.
        self._pairs: list[tuple[int, int, bool]] = []

    @classmethod
    def of(
        cls, shapes: Shapes, layout: CallLayout, pieces: Sequence[Staged], values: Sequence[Any]
    ) -> Arrangement | None:
        """`values` has the piece for each array. Only arrays that are their pieces byte for byte will do."""
        if not shapes.can_repeat:
            return None
        self, arrays, written = cls(shapes, layout), {}, {}
        for index, own in enumerate(values):
            if not isinstance(piece := own, Staged):
                continue
            while piece.merged_into is not None:
                piece = piece.merged_into[0]
            position = pieces.index(piece)
            part, offset = layout.part_of(position), layout.offsets[position]
            if index not in shapes.arrays:
                self.tail[part] = piece.data
                continue
            if not own.views:  # a DLTensor, which leads to the array
                return None
            array = arrays[index] = own.views[0][0]
            # Flags do not tell of other strides, and whether an empty array will do depends on its shape.
            is_plain = array.dtype.isnative and array.nbytes and (shapes.arrays[index] or array.flags.forc)
            if not is_plain or any(view is not array for view, _, _ in piece.views):
                return None
            self._facts.append(
                (index, array.dtype, array.nbytes, None if shapes.arrays[index] else array.flags.num)
            )
            self.inputs.append((index, part, offset))
            if position in layout.writable:
                written[position] = output_for(array, index, offset)
        self.outputs = list(written.values())
        self._pairs = [(a, b, arrays[a] is arrays[b]) for a, b in itertools.combinations(arrays, 2)]
        return self

    def fits(self, values: list[Any]) -> bool:
        """Whether arguments of the same Python types can be arranged alike. Makes arrays of the texts."""
        if self._texts:
            for index in self._texts:
                values[index] = np.frombuffer(values[index], np.uint8)
        for index, dtype, size, flags in self._facts:
            array = values[index]
            if array.nbytes != size or (array.dtype is not dtype and array.dtype != dtype):
                return False
            if flags is not None and array.flags.num != flags:
                return False
        for one, other, are_one in self._pairs:
            first = values[one]
            second = values[other]
            if (first is second) is not are_one:
                return False
            # Two different arrays that own their data cannot overlap, and that is the usual case.
            if not (are_one or first.base is second.base is None) and np.may_share_memory(first, second):
                return False
        return True
