"""Where the parts of a request lie.

    header | the operation's body | writable arguments | read-only arguments | table of guards

Each argument is between two guards. What must come back is at the front, for one read. The table tells the
runtime what to check; where memory is shared there is none, since this process checks far more quickly.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Sequence
from typing import Any

from hil.abi.packer import picker
from hil.device import wire
from hil.device.values.staging import Access, Shape

_PATTERNS = range(0xC1, 0xFE)  # apart from those of buffers


class CallLayout:
    """The offsets and guards of all requests whose arguments have the same shapes. It holds no data.

    Offsets count from the start of the request. Lists go by the position of a piece among the arguments.
    """

    def __init__(self, body_size: int, guard_bytes: int, shapes: Sequence[Shape]) -> None:
        self.guard_bytes = guard_bytes
        self.tail_offset = end = wire.HEADER.size + wire.aligned(body_size)
        self.offsets = [0] * len(shapes)
        self.sizes = [size for size, _, _ in shapes]
        #: Each argument has its own, or an overlong copy from one to another would go unseen.
        self.patterns = [_PATTERNS[position % len(_PATTERNS)] for position in range(len(shapes))]
        #: Whether each must come back as it was sent.
        self.is_checked = [
            access is Access.FROZEN or (access is Access.CONST and guard_bytes > 0) for _, access, _ in shapes
        ]
        self.writable = [position for position, shape in enumerate(shapes) if shape[1] is Access.WRITABLE]
        self.writable_end = 0
        self._order = [*self.writable, *(p for p in range(len(shapes)) if p not in self.writable)]
        #: All between the body and the table, in parts: guards, with a piece between each two.
        self.blank_tail: list[Any] = [b""]
        for position in self._order:
            size, access, skew = shapes[position]
            start = self.offsets[position] = end + guard_bytes + skew
            fill = bytes([self.patterns[position]])
            self.blank_tail[-1] += fill * (start - end)
            end = wire.aligned(start + size + guard_bytes)
            self.blank_tail += None, fill * (end - start - size)
            if access is Access.WRITABLE:
                self.writable_end = start + size
        self.table_offset = end
        self._compile_check([self.sizes[position] for position in self._order])

    def part_of(self, position: int) -> int:
        """The index of a piece in the tail."""
        return 2 * self._order.index(position) + 1

    def table(self, address: int) -> bytes:
        """The runtime's table of guards, for a request at that address."""
        rows = zip(self.offsets, self.sizes, self.patterns, self.is_checked, strict=True)
        return b"".join(
            wire.GUARD.pack(address + offset, size, self.guard_bytes, pattern, is_checked, 0)
            for offset, size, pattern, is_checked in rows
        )

    def _compile_check(self, sizes: Sequence[int]) -> None:
        layout, indices = f"{self.tail_offset}x", []
        for index, part in enumerate(self.blank_tail):
            is_guard = part is not None
            is_checked = self.guard_bytes > 0 if is_guard else self.is_checked[self._order[index // 2]]
            layout += f"{len(part) if is_guard else sizes[index // 2]}{'s' if is_checked else 'x'}"
            indices += [index] * is_checked
        #: The guards and the checked pieces: of the request at an offset of some memory, and of a tail.
        self.found, self.expected = struct.Struct(layout).unpack_from, picker(indices)


layout_for = functools.lru_cache(maxsize=512)(CallLayout)
