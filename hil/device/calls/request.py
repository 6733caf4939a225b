"""One request to the runtime, from Python values to a verdict.

    header | the operation's body | writable arguments | read-only arguments | table of guards

All of it travels in one write, and what must come back lies at the front, for one read. Use it so:

    with Request(session, describe) as request:
        packed = request.arguments.for_call(plan, labels, args)
        request.place(body_size)                 # now `packed` has its addresses
        reply = request.run(op, body, reply_size)    # as often as needed
        request.copy_back()
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, Self

from hil.device.calls import guards
from hil.device.control import wire
from hil.device.control.lifetime import Lease
from hil.device.session import recovery
from hil.device.session.meter import METER_SIZE, Meter
from hil.device.session.session import Session
from hil.device.values.arguments import Arguments
from hil.device.values.pointer import Pointer
from hil.device.values.staging import Access, guard_pattern
from hil.errors import ArgumentError, Cancelled, HilError
from hil.symbols.types import PointerType

__tracebackhide__ = True

_HEADER_SIZE = wire.HEADER.size
#: Zeros between the body and the arguments are cheaper than a second write, up to this many.
_LONGEST_GAP = 256
_SPENT = Lease(
    ended="this points into an argument that lived for one call and is now poisoned; pass a Buffer from "
    "device.put to follow such a pointer"
)


class Request:
    """Its `address` and `size` are 0 until it has been placed."""

    def __init__(self, session: Session, describe: Callable[[], str]) -> None:
        """`describe` names the work for an error. It runs before any reboot, so it may read the body."""
        self.session = session
        self.describe = describe
        self.arguments = Arguments(session)
        self.address = self.body_address = 0
        #: Measures the next run, whatever clocks and budgets there are.
        self.meter: Meter | None = None
        self.guard_bytes = session.guard_bytes
        #: In the table of guards, these follow the pieces.
        self.const_ranges: list[guards.ConstRange] = []
        #: What the test itself has written while the request was stopped.
        self.patches: list[tuple[int, bytes]] = []
        self._boot = session.boot
        self._arena = session.arena
        self.size = self._body_size = self._guard_count = 0
        #: The address of its table of guards.
        self.table = 0
        #: The offset at which the writable arguments end; 0 if there are none.
        self._writable_end = 0
        #: All that follows the body, in parts, until it has been sent.
        self._tail: list[Any] | None = None
        if session.core.debug is not None:
            session.core.flow.begin_operation()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.describe = str  # its owner refers to us, and that cycle would keep large arrays alive
        self.close()

    def room(self) -> int:
        """The largest body that `place` could take now."""
        with self.session.doing("poisoning the last call's arguments"):
            self._arena.settle()
        width = self.guard_bytes
        staged = sum(
            wire.aligned(p.size + p.skew) + 2 * width + wire.GUARD.size for p in self.arguments.pieces
        )
        staged += wire.GUARD.size * len(self.arguments.references)
        return max(0, self._arena.heap.largest()[1] - _HEADER_SIZE - METER_SIZE - staged) & -wire.ALIGN

    def place(self, body_size: int) -> None:
        """Find room for it on the device, and give the arguments their addresses. Nothing is sent yet."""
        self._boot.check()  # an argument may have brought another image back
        arguments = self.arguments
        self._body_size = wire.aligned(body_size)
        table_offset = self._lay_out_pieces()
        if arguments.references and self.guard_bytes:
            self.const_ranges = guards.const_ranges(self.session, arguments.references)
        self._guard_count = len(arguments.pieces) + len(self.const_ranges)
        size = table_offset + wire.GUARD.size * self._guard_count

        address = self.address = self._take_room(size)
        self.size, self.body_address, self.table = size, address + _HEADER_SIZE, address + table_offset
        for piece in arguments.pieces:
            piece.address += address
        arguments.fix_addresses()
        self._tail = self._encode_tail()

    def run(self, op: wire.Op, body: bytes | bytearray, reply_size: int) -> bytes:
        """Run the operation, and return the first `reply_size` bytes that it left in its body."""
        session = self.session
        core = session.core
        if core.is_cancelled:
            raise Cancelled(f"{self.what()} was cancelled")
        meter = self.meter or (session.timing.meter() if session.timing.active else None)
        depth = core.depth
        size = _HEADER_SIZE + reply_size
        try:
            stay = core.prepare(stay=meter is None)
            if meter is None:
                self.send(op, body, stay)
                reply = core.serve(self.address, size, stay)
            else:
                with meter.running(op) as meter_address:
                    self.send(op, body, stay, meter_address)
                    reply = core.serve(self.address, size, stay)
        except BaseException as error:
            raise recovery.recover(
                session, error, self.what(), depth, clean=meter is None
            ) from error.__cause__
        self.judge(reply, meter)
        return reply[_HEADER_SIZE:]

    def send(self, op: wire.Op, body: bytes | bytearray, stay: bool, meter_address: int = 0) -> None:
        """Write it to the device. With `stay`, the runtime answers at the doorbell and waits there."""
        arena = self._arena
        flags = wire.STAY * stay | wire.GUARDED * (self.guard_bytes > 0)
        header = wire.HEADER.pack(
            op, flags, self._guard_count, self.table, arena.table, *arena.hand_over_spent(), meter_address
        )
        tail, self._tail = self._tail, None  # a second run finds the arguments there
        gap = self._body_size - len(body)
        write = self.session.memory.write
        if tail and gap <= _LONGEST_GAP:
            write(self.address, b"".join([header, body, bytes(gap), *tail]))
            return
        write(self.address, header + body)
        if tail:
            write(self.body_address + self._body_size, b"".join(tail))

    def send_arguments(self) -> None:
        """Call this before writing into the body directly, or `send` would fill that part with zeros."""
        tail, self._tail = self._tail, None
        if tail:
            self.session.write(self.body_address + self._body_size, b"".join(tail))

    def judge(self, reply: bytes, meter: Meter | None = None) -> None:
        """Raise if the runtime found damage, or the budget exceeded."""
        status, detail = wire.STATUS.unpack_from(reply)
        if status == wire.OVER_BUDGET and meter is not None:
            raise meter.exceeded(self.what())
        excused = status == wire.BAD_MEMORY and self.patches and guards.only_patched(self.session, self)
        if status != wire.DONE and not excused:
            with self.session.doing(self.what()):
                raise guards.verdict(self.session, status, detail, self.what(), self)
        self._arena.suspect = None
        if meter is not None:
            meter.conclude(self.what)

    def copy_back(self) -> None:
        """Bring back what C wrote, and refuse what it kept."""
        pieces = self.arguments.pieces
        if self._writable_end:
            start = pieces[0].address
            content = memoryview(self.session.read(start, self.address + self._writable_end - start))
            for piece in pieces:
                if piece.access is Access.WRITABLE:
                    part = content[piece.address - start : piece.address - start + piece.size]
                    if piece.views:
                        piece.copy_back(part)
                    else:
                        piece.data[:] = part
        if pieces:
            for reference, what, is_const in self.arguments.references:
                for place, address in () if is_const else reference._pointers_held():
                    self._refuse_if_staged(address, f"{what}{place}")

    def const_checksums(self) -> list[int]:
        """What the runtime found for `const_ranges` before the operation."""
        if not self.const_ranges:
            return []
        start = self.table + wire.GUARD.size * len(self.arguments.pieces)
        table = self.session.memory.read(start, wire.GUARD.size * len(self.const_ranges))
        return [entry[-1] for entry in wire.GUARD.iter_unpack(table)]

    def make_pointer(self, address: int, ctype: PointerType) -> Pointer:
        """For a pointer that the call returned."""
        spent = self.address <= address < self.address + self.size
        return Pointer(address, ctype, self.session, _SPENT if spent else self.session.lifetime_at(address))

    def close(self) -> None:
        """Give its memory back. The arguments are poisoned by the next request, which saves a round trip."""
        if not self.size or not self._boot.alive:
            return
        size, self.size = self.size, 0
        if self.arguments.pieces and self.guard_bytes:
            with self.session.doing("poisoning the arguments"):
                self._arena.retire(self.address, size)
        else:
            self._arena.heap.give(self.address, size)

    def _lay_out_pieces(self) -> int:
        """Set each piece's address to its offset in the request, and return the offset after the last."""
        pieces, width = self.arguments.pieces, self.guard_bytes
        if len(pieces) > 1:
            pieces.sort(key=lambda piece: piece.access is not Access.WRITABLE)
        offset = _HEADER_SIZE + self._body_size
        for piece in pieces:
            piece.address = offset + width + piece.skew
            end = piece.address + piece.size
            if piece.access is Access.WRITABLE:
                self._writable_end = end
            offset = wire.aligned(end + width)
        return offset

    def _take_room(self, size: int) -> int:
        try:
            return self._arena.take(size, "the arguments of the call")
        except BaseException as error:  # making room runs the runtime
            public = recovery.explain(self.session, error, "poisoning the last call's arguments")
            raise public from error.__cause__

    def _encode_tail(self) -> list[Any]:
        """Each piece between its guards, then the table that describes them to the runtime."""
        parts: list[Any] = []
        table = []
        at, width = self.body_address + self._body_size, self.guard_bytes
        for index, piece in enumerate(self.arguments.pieces):
            piece.pattern = pattern = guard_pattern(index)
            fill, end = bytes((pattern,)), piece.address + piece.size
            following = wire.aligned(end + width)
            parts += fill * (piece.address - at), piece.data, fill * (following - end)
            at = following
            checked = piece.access is Access.FROZEN or (piece.access is Access.CONST and width > 0)
            table.append(wire.GUARD.pack(piece.address, piece.size, width, pattern, checked, 0))
        table += [wire.GUARD.pack(const.address, const.size, 0, 0, True, 0) for const in self.const_ranges]
        return parts + table

    def _refuse_if_staged(self, address: int, place: str) -> None:
        for piece in self.arguments.pieces:
            if piece.address <= address <= piece.address + piece.size:
                name = piece.what.rpartition(": ")[2]
                raise ArgumentError(
                    f"{place} now points into the argument {name}, which lived for one call only; "
                    f"pass device.put({name}) for what C keeps a pointer to"
                )

    def what(self) -> str:
        """The work's name, for an error."""
        with contextlib.suppress(HilError):
            return self.describe()
        return "the call"
