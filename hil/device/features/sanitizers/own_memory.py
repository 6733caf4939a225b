"""The marks on hil's own RAM, where the arguments and buffers lie.

All of it is marked. What may be used is unmarked when the firmware first touches it, and marked again
whenever a request or a buffer comes or goes. So the arena remains the one record of what lies where.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from hil.device import wire
from hil.device.boot import Boot
from hil.device.call.request import Request
from hil.device.execution.arena import Block
from hil.device.features.sanitizers import findings
from hil.device.features.sanitizers.findings import Access, Extent

if TYPE_CHECKING:
    from hil.simulator.shadow import Shadow

_MOST_REMEMBERED = 256
_EARLIER = "an argument of an earlier call"


class OwnMemory:
    """The arena's `Watcher`."""

    def __init__(self, boot: Boot, shadow: Shadow) -> None:
        self._boot, self._shadow = boot, shadow
        self._is_in_use = False
        self._requests: list[Request] = []
        self._unmarked: list[tuple[int, int]] = []
        self._gone: deque[Extent] = deque(maxlen=_MOST_REMEMBERED)

    def outermost(self) -> int | None:
        """The function that the innermost request calls."""
        return self._requests[-1].entry if self._requests else None

    def taken(self, owner: object, start: int, size: int) -> None:
        if not self._is_in_use:
            self._is_in_use, workspace = True, self._boot.firmware.workspace
            for region in workspace.free_ram if workspace.shared else ():  # else start-up code may clear it
                self._shadow.mark(region.origin, region.size)
        if isinstance(owner, Request):
            self._requests.append(owner)
        self._unmarked.append((start, size))
        self._mark_again()

    def given_up(self, owner: object) -> None:
        if isinstance(owner, Request):
            self._requests.remove(owner)
            self._gone += (Extent(_EARLIER, *span) for span in _arguments(owner))
        elif isinstance(owner, Block):
            self._gone.append(Extent(owner.label, owner.address, owner.size))
        self._mark_again()

    def holds(self, address: int) -> bool:
        """Whether a marked byte is ours, and not the heap's."""
        if not self._is_in_use:
            return False
        regions = self._boot.firmware.workspace.free_ram
        return any(region.contains(address) for region in regions) or self._is_unused(address)

    def admit(self, address: int) -> bool:
        """Unmark a byte that may be used, with the rest of its argument or buffer."""
        if not self._is_in_use:
            return False
        spans = [
            span
            for each in self._requests
            for span in ((each.address, each.layout.tail_offset), *_arguments(each))
        ]
        if block := self._boot.arena.block_at(address):
            spans.append((block.address, block.size))
        span = next(((start, size) for start, size in spans if 0 <= address - start < size), None)
        if span is None:
            if not self.holds(address) or self._is_unused(address):
                return False
            span = address & -wire.ALIGN, wire.ALIGN  # a module's, or a stack
        self._shadow.mark(*span, False)
        self._unmarked.append(span)
        return True

    def explain(self, access: Access, address: int) -> str:
        """`address` is the first marked byte of the access."""
        arena = self._boot.arena
        gone = next((each for each in reversed(self._gone) if not each.distance(address)), None)
        # An index that is far too large may also lead there, but from a pointer to something else.
        registers = self._shadow.registers[: self._boot.target.arch.registers.stack_pointer]
        has_pointer = gone and not all(map(gone.distance, registers))
        if gone and has_pointer and not self._is_guard(address):
            if gone.name == _EARLIER:
                return findings.earlier_argument(access, gone.address, gone.size)
            return findings.use_after("free", access, gone)
        extents = owned_extents(self._requests, arena.blocks.values())
        return findings.out_of_bounds(access, findings.nearest(extents, address))

    def _is_guard(self, address: int) -> bool:
        spans = [(request.address, request.layout.table_offset) for request in self._requests]
        spans += [block.span for block in self._boot.arena.blocks.values()]
        return any(0 <= address - start < size for start, size in spans)

    def _is_unused(self, address: int) -> bool:
        """Of a byte in no argument or buffer. One that is freed in a call is held until that has ended."""
        arena = self._boot.arena
        is_held = any(0 <= address - block.span[0] < block.span[1] for block in arena.guarded)
        return is_held or arena.is_vacant(address) or self._is_guard(address)

    def _mark_again(self) -> None:
        while self._unmarked:
            self._shadow.mark(*self._unmarked.pop())


def owned_extents(requests: Sequence[Request], blocks: Iterable[Block]) -> list[Extent]:
    """The arguments of those requests, and those buffers, with their names."""

    def argument(what: str) -> str:
        return f"argument {what.partition(': ')[2] or what}"

    extents = [Extent(argument(p.what), p.address, p.size) for request in requests for p in request.pieces]
    references = (reference for request in requests for reference in request.references.passed)
    passed = {reference._lifetime: f"{argument(what)}, " for reference, what, _ in references}
    return extents + [Extent(passed.get(b, "") + b.label, b.address, b.size) for b in blocks]


def _arguments(request: Request) -> list[tuple[int, int]]:
    layout = request.layout
    return [(request.address + at, size) for at, size in zip(layout.offsets, layout.sizes, strict=True)]
