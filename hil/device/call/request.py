"""One request to the runtime, from Python values to a verdict. Calls, batches and programs are all made so:

    with Request(boot, describe) as request:
        data = request.arguments.pack(ctype, value, what)
        request.place(body_size)                     # now `data` has its addresses
        reply = request.run(op, body, reply_size)    # as often as needed
        request.copy_back()

A call takes a few microseconds, so what every call passes through here is written with that in mind.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Self

from hil.device import wire
from hil.device.boot import Boot
from hil.device.call import guards
from hil.device.call.layout import CallLayout, layout_for
from hil.device.call.meter import METER_SIZE, Meter
from hil.device.call.references import NO_REFERENCES, ConstRange, References
from hil.device.execution.lifetime import Lifetime
from hil.device.execution.wording import with_arguments
from hil.device.values.arguments import Arguments, Passed
from hil.device.values.staging import Array, Output, Staged, assign, output_for
from hil.device.values.views import Pointer
from hil.errors import ArgumentError, Cancelled, HilError
from hil.symbols.types import PointerType

__tracebackhide__ = True

_HEADER_SIZE = wire.HEADER.size
_STAY = wire.STAY
_pack_header = wire.HEADER.pack
_DONE = wire.DONE.to_bytes(4, "little")
#: Zeros between the body and the arguments are cheaper than a second write, up to this many.
_LONGEST_GAP = 256
_GAPS = [bytes(size) for size in range(_LONGEST_GAP + 1)]
_SPENT = Lifetime(
    ended="this points into an argument that lived for one call and is now poisoned; pass a Buffer from "
    "device.put to follow such a pointer"
)


class Request:
    # CPython keeps over 30 attributes in a dictionary, which would slow every call.
    __slots__ = (
        "_arena", "_arguments", "_current", "_describe", "_executor", "_flags", "_guard_count", "_is_sent",
        "_meter_address", "_operation", "_shared", "_table", "address", "arrays", "body", "boot",
        "guard_bytes", "layout", "meter", "op", "outputs", "patches", "references", "size", "tail",
    )  # fmt: skip

    def __init__(self, boot: Boot, describe: Callable[[], str] | None = None) -> None:
        """`describe` names the work for an error. It runs before any reboot, so it may read the body."""
        self.boot = boot
        self.guard_bytes = boot.current.test.guard_bytes
        #: Both are 0 until it has been placed.
        self.address = self.size = 0
        self.layout: CallLayout
        self.op = 0
        self.body: bytes | bytearray = b""
        #: Measures the next run, whatever clocks and budgets there are.
        self.meter: Meter | None = None
        #: What the test itself has written while the request was stopped.
        self.patches: Sequence[tuple[int, bytes]] = ()
        self.references = NO_REFERENCES
        #: All that follows the body, in parts. Empty if no argument needs memory or a checksum.
        self.tail: Sequence[Any] = ()
        #: What is to be copied back, and the arrays that it is for.
        self.outputs: Sequence[Output] = ()
        self.arrays: Sequence[Array] = ()
        self._describe = describe
        self._current, self._executor, self._operation = boot.current, boot.executor, boot.executor.operation
        if boot.current.block is not None:
            boot.check_stopped()
        self._arena = boot.arena
        self._operation.begin_operation()
        self._shared = self._arena.shared
        self._flags = wire.GUARDED if self.guard_bytes else 0
        self._arguments: Arguments | None = None
        self._is_sent = False
        self._guard_count = self._table = self._meter_address = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._describe = None  # its owner refers to us, and that cycle would keep large arrays alive
        self.close()

    @property
    def arguments(self) -> Arguments:
        if self._arguments is None:
            self._arguments = Arguments(self.boot)
        return self._arguments

    @property
    def pieces(self) -> Sequence[Staged]:
        return self._arguments.pieces if self._arguments else ()

    @property
    def entry(self) -> int | None:
        """The only function that it calls, if that is known."""
        return None

    @property
    def body_address(self) -> int:
        return self.address + _HEADER_SIZE

    def room(self) -> int:
        """The largest body that `place` could take now."""
        with self.boot.doing("poisoning the last call's arguments"):
            self.boot.executor.next_level()  # which may need room for a stack
            _, free = self._arena.largest()
        layout = layout_for(0, self.guard_bytes, tuple(piece.shape for piece in self.pieces))
        table_size = wire.GUARD.size * (len(self.pieces) + len(self.arguments.references))
        return max(0, free - METER_SIZE - layout.table_offset - table_size) & -wire.ALIGN

    def place(self, body_size: int) -> None:
        """Find room for it on the device, and give the arguments their addresses. Nothing is sent yet."""
        if self._arguments is None:
            self.layout = layout_for(body_size, self.guard_bytes, ())
            self.take_room(self.layout.table_offset)
            return
        pieces = self._arguments.pieces
        layout = self.layout = layout_for(body_size, self.guard_bytes, tuple(piece.shape for piece in pieces))
        tail = layout.blank_tail.copy()
        for position, piece in enumerate(pieces):
            tail[layout.part_of(position)] = piece.data
        written = [
            (array, layout.offsets[position] + offset)
            for position in layout.writable
            for array, offset, is_copied_back in pieces[position].views
            if is_copied_back
        ]
        self.arrays = [array for array, _ in written]
        self.outputs = [output_for(array, index, offset) for index, (array, offset) in enumerate(written)]
        self.refer_to(self._arguments.references)
        self.occupy(tail)
        self._locate(pieces)
        self._arguments.fix_addresses()

    def refer_to(self, passed: Sequence[Passed]) -> None:
        """Name the arguments that live on the device already. The layout must be known."""
        self.references = References(passed, self._shared, is_guarded=self.guard_bytes > 0)
        self._guard_count = len(self.references.summed) + (0 if self._shared else len(self.layout.sizes))

    def occupy(self, tail: list[Any]) -> None:
        """Find room for the layout, and add the table of what the runtime is to check."""
        if self.boot.ended:  # an argument has brought another image back
            self.boot.check()
        layout = self.layout
        references = self.references
        if references.read is not None and (shared := self._shared) is not None:
            references.copies = references.read(shared.memory)
        if self._guard_count:
            self.take_room(layout.table_offset + wire.GUARD.size * self._guard_count)
            self._table = self.address + layout.table_offset
            tail += [wire.GUARD.pack(at, size, 0, 0, True, 0) for at, size, _, _ in references.summed]
            tail += [] if self._shared else [layout.table(self.address)]
            self.tail = tail
        else:
            self.take_room(layout.table_offset)
            if layout.sizes:
                self.tail = tail

    def take_room(self, size: int) -> None:
        arena = self._arena
        try:
            self.address = arena.take(size, "the arguments of the call")
        except BaseException as error:  # making room runs the runtime
            public = self.boot.explain(error, "poisoning the last call's arguments")
            raise public from error.__cause__
        self.size = size
        if arena.watcher:
            arena.watcher.taken(self, self.address, size)

    def run(self, op: int, body: bytes | bytearray, reply_size: int) -> bytes:
        """Run the operation, and return the first `reply_size` bytes that it left in its body."""
        self.op, self.body = op, body
        return self.submit(_HEADER_SIZE + reply_size)[_HEADER_SIZE:]

    def submit(self, reply_size: int) -> bytes:
        """Run `op` with `body`, and judge it. Gives the first bytes of the request, now the reply."""
        executor = self._executor
        meter = self.meter
        test = self._current.test
        if self._operation.cancelled:
            raise Cancelled(f"{self.what()} was cancelled")
        if (test.clocks or test.budgets) and meter is None and self.boot.stopwatch is None:
            meter = Meter(self.boot)  # what a mock calls is no part of a request that is being counted
        depth = 0 if executor.is_resident else executor.depth
        try:
            if meter is None:
                reply = executor.submit(self, reply_size)
            else:
                with meter.running(self.op) as self._meter_address:
                    reply = executor.submit(self, reply_size, may_stay=False)
                self._meter_address = 0
        except BaseException as error:
            raise self.boot.recover(error, self.what(), depth, clean=meter is None) from error.__cause__
        self.judge(reply, meter)
        return reply

    def start(self, op: int, body: bytes | bytearray, until: int) -> None:
        """Begin the operation, and stop at an address. Whoever runs it to its end has it judged."""
        self.op, self.body = op, body
        self._executor.start(self, until)

    def send(self, stay: bool) -> None:
        """Write the request. With `stay`, the runtime answers at the doorbell and waits there."""
        arena = self._arena
        address = self.address
        poison = poison_size = 0
        if arena.spent is not None:
            poison, poison_size = arena.hand_over_spent()
        data = _pack_header(
            self.op,
            self._flags + _STAY if stay else self._flags,
            self._guard_count,
            self._table,
            arena.table,
            poison,
            poison_size,
            self._meter_address,
        )
        data += self.body
        if self.tail and not self._is_sent:
            if (gap := self.layout.tail_offset - len(data)) > _LONGEST_GAP:
                self.send_arguments()
            else:
                data = b"".join([data, _GAPS[gap], *self.tail])
                self._is_sent = True  # a second run finds the arguments there
        if (shared := self._shared) is None:
            self.boot.memory.write(address, data)
        else:
            address -= shared.origin
            shared.memory[address : address + len(data)] = data

    def send_arguments(self) -> None:
        """Call this before writing into the body directly, or `send` would fill that part with zeros."""
        self._is_sent = True
        if data := b"".join(self.tail):
            with self.boot.doing("writing the arguments"):
                self.boot.memory.write(self.address + self.layout.tail_offset, data)

    def judge(self, reply: bytes, meter: Meter | None = None) -> None:
        """Raise if there is damage, or the budget is exceeded."""
        arena = self._arena
        if reply[:4] != _DONE or ((self.tail or arena.shared_blocks) and not self._is_intact()):
            self._find_damage(reply, meter)
        if self._executor.chosen_task is not None and self.op != wire.Op.PROGRAM:
            guards.check_task_stack(self.boot, self.what)
        if arena.suspected is not None:
            arena.note_checked()
        if meter is not None:
            meter.conclude(self.what)

    def copy_back(self) -> tuple[Any, int]:
        """Bring back what C wrote, and refuse what it kept. Gives that memory, and our offset in it."""
        content: Any
        if (shared := self._shared) is not None:
            content = shared.memory
            origin = self.address - shared.origin
        elif self.layout.writable:
            first, end = self.layout.offsets[self.layout.writable[0]], self.layout.writable_end
            content, origin = self.boot.read(self.address + first, end - first), -first
        else:
            content, origin = b"", 0
        for index, start, stop, pack_into in self.outputs:
            if pack_into is None:
                assign(self.arrays[index], content, origin + start)
            else:
                pack_into(self.arrays[index], 0, content[origin + start : origin + stop])
        if self.references.writable and self.layout.sizes:
            self._refuse_kept_pointers()
        return content, origin

    def before(self, const: ConstRange) -> bytes | int:
        """A const buffer as it was before the operation: our copy, or the runtime's checksum."""
        if const not in self.references.summed:
            return self.references.copy_of(const)
        entry = self._table + wire.GUARD.size * self.references.summed.index(const)
        return int(wire.GUARD.unpack(self.boot.memory.read(entry, wire.GUARD.size))[-1])

    def make_pointer(self, address: int, ctype: PointerType) -> Pointer:
        """A pointer that the call returned, with the lifetime of what it points into."""
        spent = self.address <= address < self.address + self.size
        return Pointer(address, ctype, self.boot.current, _SPENT if spent else self.boot.lifetime_at(address))

    def close(self) -> None:
        """Give its memory back, with the arguments poisoned."""
        arena, size, self.size = self._arena, self.size, 0
        if size and not self.boot.ended:
            if arena.watcher:
                arena.watcher.given_up(self)
            if not self.layout.sizes or not self.guard_bytes:
                arena.give(self.address, size)
            else:
                if arena.spent is not None:
                    with self.boot.doing("poisoning the arguments"):
                        arena.settle()
                arena.retire(self.address, size)

    def drop_arguments(self) -> None:
        """Once it is closed: hold no array or copy of one, and be ready for others."""
        self.tail = self.arrays = self.references.copies = ()
        self._arguments = None
        self._is_sent = False

    def describe(self) -> str:
        return self._describe() if self._describe else "the call"

    def what(self) -> str:
        """The work's name, for an error."""
        with contextlib.suppress(HilError):
            return self.describe()
        return "the call"

    def _locate(self, pieces: Sequence[Staged]) -> None:
        for position, piece in enumerate(pieces):
            piece.address = self.address + self.layout.offsets[position]
            piece.data = self.tail[self.layout.part_of(position)]

    def _find_damage(self, reply: bytes, meter: Meter | None) -> None:
        status, detail = wire.STATUS.unpack_from(reply)
        if status == wire.DONE:  # so it is in shared memory
            status = wire.BAD_MEMORY
        if status == wire.OVER_BUDGET and meter is not None:
            raise with_arguments(meter.exceeded(what := self.what()), what)
        if not (status == wire.BAD_MEMORY and self.patches and guards.only_patched(self.boot, self)):
            with self.boot.doing(self.what()):
                raise guards.verdict(self.boot, status, detail, self.what(), self)

    def _is_intact(self) -> bool:
        """Check what lies in shared memory, and so is in no table of the runtime's."""
        if (shared := self._shared) is None:
            return True
        memory = shared.memory
        references = self.references
        if references.read is not None and references.read(memory) != references.copies:
            return False
        layout = self.layout
        if self.tail and layout.found(memory, self.address - shared.origin) != layout.expected(self.tail):
            return False
        return not self._arena.shared_blocks or self._arena.has_intact_guards()

    def _refuse_kept_pointers(self) -> None:
        for reference, what in self.references.writable:
            for place, address in reference._pointers_held():
                self._refuse_if_staged(address, f"{what}{place}")

    def _refuse_if_staged(self, address: int, place: str) -> None:
        for piece in self.pieces if self.address <= address <= self.address + self.size else ():
            if piece.address <= address <= piece.address + piece.size:
                name = piece.what.rpartition(": ")[2]
                raise ArgumentError(
                    f"{place} now points into the argument {name}, which lived for one call only; "
                    f"pass device.put({name}) for what C keeps a pointer to"
                )
