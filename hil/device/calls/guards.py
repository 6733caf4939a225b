"""The runtime says only that a guard was hit. This finds the place, and names it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from hil.device.control import wire
from hil.device.control.arena import Block
from hil.device.session.diagnosis import overflow_advice
from hil.device.session.recovery import REBOOT_NOTE
from hil.device.session.session import Session
from hil.device.values.arguments import Passed
from hil.device.values.staging import Access
from hil.errors import ArgumentError, HilError, MemoryCorruption

if TYPE_CHECKING:
    from hil.device.calls.request import Request

_WORD = 4
_MOST_SHOWN = 3


@dataclass(frozen=True)
class _Finding:
    name: str  # of what was damaged
    text: str
    address: int
    #: The damage ends inside the guard, so that nothing else can have suffered.
    contained: bool = True
    #: It adjoins the argument or buffer.
    at_edge: bool = True
    is_mistake_of_caller: bool = False
    #: It is in the guard of a buffer, which was there before the request.
    may_be_older: bool = False


class _Guard(NamedTuple):
    """`width` bytes of `pattern`, at `offset` from the start of what they guard."""

    name: str
    address: int
    size: int
    itemsize: int
    pattern: int
    offset: int
    width: int
    is_of_buffer: bool = False


class ConstRange(NamedTuple):
    """The part of a buffer that a request gets as const. The runtime takes its checksum before and after."""

    address: int
    size: int
    what: str
    block: Block
    #: What it held before, where that costs no round trip. A checksum cannot tell where a change is.
    copy: bytes | None

    def presumed_content(self) -> bytes:
        if self.copy is not None:
            return self.copy
        return (self.block.last_written or b"")[self.address - self.block.address :][: self.size]


def const_ranges(session: Session, references: Sequence[Passed]) -> list[ConstRange]:
    """The buffers that a call gets as const, and in no other way."""
    writable = [passed.reference._address for passed in references if not passed.is_const]
    ranges = []
    for reference, what, _ in references:
        block, address, size = reference._lifetime, reference._address, reference._extent()
        if not isinstance(block, Block) or not size:
            continue
        if not any(0 <= other - block.address <= block.size for other in writable):
            shared = session.memory.window(address, size)
            ranges.append(ConstRange(address, size, what, block, None if shared is None else bytes(shared)))
    return ranges


def check_buffers(session: Session, what: str) -> None:
    """Check the guards of the live buffers from here, after code has run outside any request."""
    if not session.blocks:
        return
    with session.doing("checking the guards"):
        if any(_findings(session, None)):
            raise verdict(session, wire.BAD_MEMORY, 0, what, None)
    session.arena.suspect = None


def verdict(session: Session, status: int, detail: int, what: str, request: Request | None) -> HilError:
    """The error for a request that ended with `status`. Mends the guards, or ends the boot."""
    workspace = session.core.workspace
    suspect = "the unfinished call that it was made in" if session.core.in_call else None
    suspect, session.arena.suspect = session.arena.suspect or suspect, None
    if status == wire.BAD_REGISTERS:
        names = wire.CALLEE_SAVED[workspace.runtime.machine]
        clobbered = ", ".join(name for bit, name in names.items() if detail >> bit & 1)
        return MemoryCorruption(
            f"{what} did not preserve the callee-saved register(s) {clobbered}; hand-written assembly must "
            "save and restore them, and in C this means that the stack was overwritten"
        )
    if status == wire.BAD_STACK:
        session.fail()
        return MemoryCorruption(
            f"{what}: {overflow_advice(workspace)}\n{REBOOT_NOTE}", address=workspace.stack.origin
        )
    findings = list(_findings(session, request)) if status == wire.BAD_MEMORY else []
    findings = findings or [
        _Finding("", "overwrote the request that carried it, far from any argument", 0, contained=False)
    ]
    first = findings[0]
    message = f"{what} {first.text}{_further_damage(first, findings[1:])}"
    if suspect and first.may_be_older:
        message += f"\nThe damage may be older, and come from {suspect}."
    if all(finding.contained for finding in findings) and _table_is_whole(session):
        for block in session.arena.guarded:
            session.arena.write_guards(block)
    else:
        session.fail()
        message += f"\n{REBOOT_NOTE}"
    if all(finding.is_mistake_of_caller for finding in findings):
        return ArgumentError(message)
    return MemoryCorruption(message, address=first.address or None)


def _further_damage(first: _Finding, others: Sequence[_Finding]) -> str:
    """What an overrun tramples on its way is no mistake of its own, and would only mislead as one."""
    if first.contained:
        return "".join(f"\nIt also {other.text}" for other in others[:_MOST_SHOWN])
    names = list(dict.fromkeys(other.name for other in others if other.name != first.name))
    return f"\nThere is damage in or around {'; '.join(names[:_MOST_SHOWN])} too." if names else ""


def only_patched(session: Session, request: Request) -> bool:
    """Is all that the guards saw the test's own writing to const arguments, at a stop?"""
    spans = [(p.address, p.size) for p in request.arguments.pieces if p.access is not Access.WRITABLE]
    spans += [(const.address, const.size) for const in request.const_ranges]
    is_patched = any(_is_patched(request, *span) for span in spans)
    return is_patched and _table_is_whole(session) and not any(_findings(session, request))


def _is_patched(request: Request, address: int, size: int) -> bool:
    return any(at < address + size and address < at + len(data) for at, data in request.patches)


def _patched(request: Request, address: int, content: bytes) -> bytes:
    """`content`, which lay at `address`, with the test's own writes."""
    result = bytearray(content)
    for at, data in request.patches:
        start, end = max(at, address), min(at + len(data), address + len(content))
        if start < end:
            result[start - address : end - address] = data[start - at : end - at]
    return bytes(result)


def checksum(address: int, data: bytes) -> int:
    """As `runtime/guards.c` has it."""
    head = min(-address % 4, len(data))
    end = head + (len(data) - head) // 32 * 32
    total = 0
    for value in (*data[:head], *memoryview(data[head:end]).cast("I"), *data[end:]):
        total = (value + (total >> 15 | total << 17)) * 0x9E3779B1 & 0xFFFFFFFF
    return total


def _table_is_whole(session: Session) -> bool:
    address, expected = session.arena.table, session.arena.encode_table()
    return not address or session.memory.read(address, len(expected)) == expected


def _findings(session: Session, request: Request | None) -> Iterator[_Finding]:
    """Damage at an edge comes first: a long overrun also tramples the far side of the next guard."""
    hits = [hit for guard in _guards(session, request) if (hit := _inspect(session, guard))]
    yield from sorted(hits, key=lambda hit: (not hit.at_edge, hit.contained, hit.address))
    if request is not None:
        yield from _changed_arguments(session, request)
        yield from _changed_buffers(session, request)


def _guards(session: Session, request: Request | None) -> Iterator[_Guard]:
    passed = {}
    if request is not None:
        width = request.guard_bytes
        for piece in request.arguments.pieces:
            padding = -(piece.address + piece.size) % wire.ALIGN if width else 0
            front = _Guard(
                _name(piece.what), piece.address, piece.size, piece.itemsize, piece.pattern, -width, width
            )
            yield front
            yield front._replace(offset=piece.size, width=width + padding)
        passed = {reference._lifetime: _name(what) for reference, what, _ in request.arguments.references}
    for block in session.arena.guarded:
        name = f"{passed[block]}, {block.label}" if block in passed else block.label
        for offset in (-block.width, block.size):
            yield _Guard(
                name, block.address, block.size, 1, block.pattern, offset, block.width, is_of_buffer=True
            )


def _inspect(session: Session, guard: _Guard) -> _Finding | None:
    content = session.memory.read(guard.address + guard.offset, guard.width)
    changed = [index for index, byte in enumerate(content) if byte != guard.pattern]
    if not changed:
        return None
    # A word's leeway, since some of the bytes written may equal the pattern.
    at_low_end, at_high_end = changed[0] < _WORD, changed[-1] >= guard.width - _WORD
    is_behind = guard.offset >= 0
    at_edge, goes_on = (at_low_end, at_high_end) if is_behind else (at_high_end, at_low_end)
    first, last = guard.offset + changed[0], guard.offset + changed[-1]
    where = "past the end" if is_behind else "before the start"
    text = f"wrote {where} of {guard.name} ({guard.size} bytes), at {_offset(first, guard.itemsize)}"
    if goes_on:
        text += " and further"
    elif last > first:
        text += f" up to {last}"
    return _Finding(
        guard.name,
        text,
        guard.address + first,
        contained=not goes_on,
        at_edge=at_edge,
        may_be_older=guard.is_of_buffer,
    )


def _changed_arguments(session: Session, request: Request) -> Iterator[_Finding]:
    read = session.memory.read
    for piece in request.arguments.pieces:
        if piece.access is Access.WRITABLE:
            continue
        sent = _patched(request, piece.address, b"".join([piece.data]))
        found = read(piece.address, piece.size)
        if sent == found:
            continue
        offset = wire.first_difference(sent, found)
        name, place = _name(piece.what), _offset(offset, piece.itemsize)
        if piece.access is Access.CONST:
            yield _Finding(name, f"wrote into the const {name}, at {place}", piece.address + offset)
        else:
            text = (
                f"changed {name} at {place}, but a bytes, str, dict or read-only array cannot take the "
                "change; pass a bytearray, a writable array or an object from device.new"
            )
            yield _Finding(name, text, piece.address + offset, is_mistake_of_caller=True)


def _changed_buffers(session: Session, request: Request) -> Iterator[_Finding]:
    for const, before in zip(request.const_ranges, request.const_checksums(), strict=True):
        address, size = const.address, const.size
        now = session.memory.read(address, size)
        if checksum(address, now) == before or _is_patched(request, address, size):
            continue
        known, name = const.presumed_content(), f"{_name(const.what)}, {const.block.label}"
        if len(known) == size and checksum(address, known) == before:
            offset = wire.first_difference(known, now)
            yield _Finding(name, f"wrote into the const {name}, at {_offset(offset, 1)}", address + offset)
        else:
            yield _Finding(name, f"wrote into the const {name}, at an offset that is not known", address)


def _name(what: str) -> str:
    return f"argument {what.partition(': ')[2] or what}"


def _offset(offset: int, itemsize: int) -> str:
    return f"byte offset {offset}" + (f" (element {offset // itemsize})" if itemsize > 1 else "")
