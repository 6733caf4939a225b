"""Our allocations on the device during one boot, with their guards and poison.

A request checks the guards of the buffers that there were when it began, by the table as it was then. So what
is freed in the middle of one, from a mock or at a breakpoint, stays in place until the request has ended.
"""

from __future__ import annotations

import bisect
import itertools
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from hil.device import wire
from hil.device.execution.heap import Heap
from hil.device.execution.lifetime import Lifetime
from hil.device.execution.memory import Memory
from hil.device.loading.workspace import Workspace
from hil.errors import ArgumentError, OutOfMemory
from hil.target.model import Region

#: Each guard has a pattern of its own, or an overlong copy from one buffer to another would go unseen.
_BUFFER_PATTERNS = range(0x81, 0xC0)
_FIRST_TABLE_SIZE = 4
_POISON = bytes([wire.POISON])


class Block(Lifetime):
    """A lasting allocation: `size` bytes at `address`, with `width` guard bytes at each end."""

    __slots__ = (
        "address",
        "born_in",
        "destroy",
        "is_shared",
        "label",
        "last_written",
        "pattern",
        "region",
        "size",
        "slot",
        "width",
    )

    def __init__(
        self, boot: Lifetime, address: int, size: int, width: int, label: str, region: str | None
    ) -> None:
        super().__init__(boot)
        self.address = address
        self.size = size
        self.width = width
        self.label = label
        self.region = region
        self.pattern = 0
        self.is_shared = False
        self.slot = -1  # in the guard table, which has those that are not shared
        self.born_in: Lifetime | None = None  # the innermost request that was under way
        #: What we last put in the whole block, for locating a write into a `const` argument.
        self.last_written: bytes | None = None
        #: Runs the destructor of the C++ object in it.
        self.destroy: Callable[[], None] | None = None

    @property
    def span(self) -> tuple[int, int]:
        return self.address - self.width, wire.aligned(max(self.size, 1)) + 2 * self.width


class Watcher(Protocol):
    """Is told of each `Block` and `Request`, with the range that it takes, guards included."""

    def taken(self, owner: object, start: int, size: int) -> None: ...

    def given_up(self, owner: object) -> None: ...


class Arena:
    def __init__(
        self,
        memory: Memory,
        workspace: Workspace,
        boot: Lifetime,
        regions: Mapping[str, Region],
        find_free: Callable[[Region], Region],
        calls: Callable[[], Sequence[Lifetime]],
    ) -> None:
        self.heap = Heap(
            (wire.aligned(region.origin), region.end & -wire.ALIGN) for region in workspace.free_ram
        )
        self.blocks: dict[int, Block] = {}
        #: The memory that requests lie in, if it is shared with this process.
        self.shared = memory.bell if workspace.shared else None
        #: The blocks with guards: those that we check in that memory, and those that the runtime does.
        self.shared_blocks: dict[int, Block] = {}
        self._tabled: list[Block] = []
        #: The address of the guard table, or 0.
        self.table = 0
        #: The previous call's arguments, which stay poisoned through the next request.
        self.spent: tuple[int, int] | None = None
        #: What may have damaged a buffer's guards since they were last checked, worded for a message.
        self.suspected: str | None = None
        self.watcher: Watcher | None = None
        self._memory = memory
        self._workspace = workspace
        self._boot = boot
        self._regions = regions
        self._find_free = find_free
        self._calls = calls
        self._addresses: list[int] = []  # of the blocks, in order
        self._postponed: list[Callable[[], None]] = []
        self._heaps: dict[str | None, Heap] = {None: self.heap}
        self._table_size = 0
        #: The range that a request last gave back. The next one mostly wants the same.
        self._spare: tuple[int, int] | None = None
        self._guard_check: tuple[struct.Struct, tuple[bytes, ...]] | None = None
        self._patterns = itertools.cycle(_BUFFER_PATTERNS)

    @property
    def guarded(self) -> list[Block]:
        return [*self.shared_blocks.values(), *self._tabled]

    def allocate(
        self, size: int, label: str, content: bytes | None, *, width: int, align: int, region: str | None
    ) -> Block:
        """Allocate a block. With no `content` it is poisoned, unless guards are off."""
        self.settle()
        block = Block(self._boot, 0, size, width, label, region)
        heap = self._heap_for(region)
        block.is_shared = self.shared is not None and heap is self.heap
        if width and not block.is_shared:
            self._reserve_slot()
        start = heap.take(block.span[1], max(align, wire.ALIGN), width)
        if start is None:
            raise self.no_room(label, size, heap)
        block.address = start + width
        block.born_in = next(reversed(self._calls()), None)
        self._adopt(block, content)
        return block

    def free(self, block: Block) -> None:
        block.end(f"{block.label} has been freed")
        block.last_written = None
        if self.watcher:
            self.watcher.given_up(block)
        del self.blocks[block.address]
        del self._addresses[bisect.bisect_left(self._addresses, block.address)]
        if (calls := self._calls()) and calls[-1] is not block.born_in:
            self._postponed.append(lambda: self._release(block))
        else:
            self._release(block)

    def block_at(self, address: int) -> Block | None:
        """The block that a pointer is into, or just past."""
        index = bisect.bisect(self._addresses, address)
        block = self.blocks[self._addresses[index - 1]] if index else None
        return block if block is not None and address <= block.address + block.size else None

    def is_vacant(self, address: int) -> bool:
        """Whether it is ours, and nothing lies there now."""
        spans = filter(None, (self.spent, self._spare))
        is_left = any(0 <= address - start < size for start, size in spans)
        return is_left or any(heap.is_free(address) for heap in self._heaps.values())

    def note_write(self, address: int, size: int) -> None:
        """A raw write that covers a guard is no fault of the call that will find the damage."""
        end = address + size
        first = max(0, bisect.bisect(self._addresses, address) - 1)
        for origin in self._addresses[first : bisect.bisect(self._addresses, end) + 1]:
            block = self.blocks[origin]
            for guard in (origin - block.width, origin + block.size):
                if max(address, guard) < min(end, guard + block.width):
                    self.suspect(f"a write from Python, of {size} bytes at {address:#x}")

    def suspect(self, cause: str) -> None:
        self.suspected = cause

    def note_checked(self) -> str | None:
        """All guards have been checked. Returns what was suspected until then."""
        cause, self.suspected = self.suspected, None
        return cause

    def _release(self, block: Block) -> None:
        if block.width and block.is_shared:
            del self.shared_blocks[block.address]
            self._guard_check = None
        elif block.width:
            last = self._tabled.pop()
            if last is not block:
                last.slot = block.slot
                self._tabled[block.slot] = last
                self._memory.write(self.table + last.slot * wire.GUARD.size, _entry(last))
            self._memory.write(self.table + len(self._tabled) * wire.GUARD.size, bytes(4))
        if block.width:
            self._memory.fill(block.address, block.size, wire.POISON)
        self._heap_for(block.region).give(*block.span)

    def carry_over(self, contents: Mapping[Block, bytes]) -> None:
        """Put blocks from an earlier boot back at their addresses, where those are still free."""
        kept = [block for block in contents if self._heap_for(block.region).claim(*block.span)]
        for block in kept:
            block.within = self._boot
            if block.width and not block.is_shared:
                self._reserve_slot()
            self._adopt(block, contents[block])

    def take(self, size: int, what: str) -> int:
        """Room for one request, apart from the previous one if possible, so that its poison shows."""
        if self._postponed:
            self._catch_up()
        if (spare := self._spare) is not None and spare[1] == size:
            if self.shared is None:
                self._spare = None
            else:  # `hand_over_spent`, which has nothing to tell the runtime
                self._spare = self.spent
                self.spent = None
            return spare[0]
        self._drop_spare()
        start = self.heap.take_low(size)
        if start is None:
            self.settle()
            start = self.heap.take_low(size)
        if start is None:
            raise self.no_room(what, size, self.heap)
        return start

    def give(self, start: int, size: int) -> None:
        """Take back the room of a request that had no arguments to poison."""
        if self._spare is not None:
            self._drop_spare()
        self._spare = start, size

    def retire(self, start: int, size: int) -> None:
        """Take back the room of one that had. Unless it is shared, the next request saves us a round trip."""
        assert self.spent is None
        self.spent = start, size
        if (shared := self.shared) is not None:
            start -= shared.origin
            shared.memory[start : start + size] = _POISON * size

    def hand_over_spent(self) -> tuple[int, int]:
        """The range that the request about to run must poison."""
        if (spent := self.spent) is None:
            return 0, 0
        if self._spare is not None:
            self._drop_spare()
        self._spare, self.spent = spent, None
        return spent if self.shared is None else (0, 0)

    def settle(self) -> None:
        """Finish with the previous request now, since something other than a request comes next."""
        start, size = self.hand_over_spent()
        if size:
            self._memory.fill(start, size, wire.POISON)
        self._drop_spare()
        self._catch_up()

    def settle_at(self, address: int, size: int) -> None:
        """As `settle`, if the user is about to read or write where the previous request's arguments were."""
        if (spent := self.spent) is not None and spent[0] < address + size and address < spent[0] + spent[1]:
            self.settle()

    def largest(self) -> tuple[int, int]:
        """The start and size of the largest free range."""
        self.settle()
        return self.heap.largest()

    def has_intact_guards(self) -> bool:
        """Check those of `shared_blocks`, all in one step."""
        assert self.shared is not None
        if (check := self._guard_check) is None:
            layout, guards, end = [], [], self.shared.origin
            for address, block in sorted(self.shared_blocks.items()):
                layout.append(f"{address - block.width - end}x{block.width}s{block.size}x{block.width}s")
                guards += [bytes([block.pattern]) * block.width] * 2
                end = address + block.size + block.width
            check = self._guard_check = struct.Struct("".join(layout)), tuple(guards)
        return check[0].unpack_from(self.shared.memory) == check[1]

    def write_guards(self, block: Block) -> None:
        guard = bytes([block.pattern]) * block.width
        self._memory.write(block.address - block.width, guard)
        self._memory.write(block.address + block.size, guard)

    def encode_table(self) -> bytes:
        return b"".join(map(_entry, self._tabled)) + bytes(4)

    def no_room(self, what: str, size: int, heap: Heap) -> OutOfMemory:
        held = sum(block.size for block in self.blocks.values())
        return OutOfMemory(
            f"no room for {what} ({size} bytes): the largest free range has {heap.largest()[1]} bytes, and "
            f"{len(self.blocks)} buffers hold {held}; free some, pass less at a time, or use a larger target"
        )

    def _adopt(self, block: Block, content: bytes | None) -> None:
        if content is not None:
            self._memory.write(block.address, content)
            block.last_written = content
        elif block.width:
            self._memory.fill(block.address, block.size, wire.POISON)
        self.blocks[block.address] = block
        bisect.insort(self._addresses, block.address)
        if self.watcher:
            self.watcher.taken(block, *block.span)
        if not block.width:
            return
        block.pattern = next(self._patterns)
        self.write_guards(block)
        if block.is_shared:
            self.shared_blocks[block.address] = block
            self._guard_check = None
        else:
            block.slot = len(self._tabled)
            self._tabled.append(block)
            self._memory.write(self.table + block.slot * wire.GUARD.size, _entry(block) + bytes(4))

    def _catch_up(self) -> None:
        while self._postponed and not self._calls():
            self._postponed.pop()()

    def _drop_spare(self) -> None:
        if self._spare is not None:
            self.heap.give(*self._spare)
            self._spare = None

    def _reserve_slot(self) -> None:
        """Make sure that the guard table has room for one more block and its end mark."""
        if len(self._tabled) + 2 <= self._table_size:
            return
        size = max(_FIRST_TABLE_SIZE, 2 * self._table_size)
        table = self.heap.take(size * wire.GUARD.size, wire.ALIGN)
        if table is None:
            raise self.no_room("the table of guards", size * wire.GUARD.size, self.heap)
        self._memory.write(table, self.encode_table())
        if self.table:
            old = self.table, self._table_size * wire.GUARD.size
            self._postponed.append(lambda: self.heap.give(*old))
            self.settle()
        self.table, self._table_size = table, size

    def _heap_for(self, name: str | None) -> Heap:
        if name not in self._heaps:
            region = self._regions.get(name or "")
            if region is None or name == "flash":
                names = ", ".join(other for other in self._regions if other != "flash")
                raise ArgumentError(f"region={name!r} is no RAM region of this target, which has: {names}")
            if region.contains(self._workspace.stack.origin):
                return self.heap
            free = self._find_free(region)
            self._heaps[name] = Heap([(wire.aligned(free.origin), free.end & -wire.ALIGN)])
        return self._heaps[name]


def _entry(block: Block) -> bytes:
    return wire.GUARD.pack(block.address, block.size, block.width, block.pattern, 0, 0)
