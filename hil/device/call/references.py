"""The arguments of a request that live on the device already, and which of them must come back unchanged."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from hil.backends.capabilities import SharedMemory
from hil.device.execution.arena import Block
from hil.device.values.arguments import Passed

#: The address and size of the part of a buffer that a request gets as const, its label, and its block.
ConstRange = tuple[int, int, str, Block]


class References:
    def __init__(self, passed: Sequence[Passed], shared: SharedMemory | None, *, is_guarded: bool) -> None:
        self.passed = passed
        #: Those in which C could leave a pointer.
        self.writable = [(reference, what) for reference, what, is_const in passed if not is_const]
        self.const_ranges = list(_const_ranges(passed)) if is_guarded else []
        #: The runtime takes checksums of these. The others are in shared memory, and we keep copies.
        self.summed: list[ConstRange] = []
        self._copied: list[ConstRange] = []
        spans = []
        for const in self.const_ranges:
            address, size, _, block = const
            if shared and block.is_shared:
                self._copied.append(const)
                spans.append(slice(address - shared.origin, address - shared.origin + size))
            else:
                self.summed.append(const)
        #: Takes the copies from shared memory, in one step; and what it gave before the operation.
        self.read: Callable[[Any], Any] | None = operator.itemgetter(*spans) if spans else None
        self.copies: bytes | tuple[bytes, ...] = ()

    def copy_of(self, const: ConstRange) -> bytes:
        return self.copies if isinstance(self.copies, bytes) else self.copies[self._copied.index(const)]


NO_REFERENCES = References((), None, is_guarded=False)


def _const_ranges(passed: Sequence[Passed]) -> Iterator[ConstRange]:
    """The buffers that a call gets as const, and in no other way."""
    writable = [reference._address for reference, _, is_const in passed if not is_const]
    for reference, what, is_const in passed:
        block = reference._lifetime
        if is_const and type(block) is Block and (size := reference._extent()):
            for address in writable:
                if 0 <= address - block.address <= block.size:
                    break
            else:
                yield reference._address, size, what, block
