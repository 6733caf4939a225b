"""The verdict on damaged guards. A check says only that one was hit; this finds the place, and names it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from hil.device import wire
from hil.device.boot import REBOOT_NOTE, Boot
from hil.device.call.layout import CallLayout
from hil.device.call.references import ConstRange, References
from hil.device.execution import fences
from hil.device.execution.diagnosis import overflow_advice
from hil.device.execution.wording import with_arguments
from hil.device.values.staging import Access, Staged
from hil.errors import ArgumentError, HilError, MemoryCorruption, Unsupported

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


class Guarded(Protocol):
    """What these checks need of a `Request`."""

    layout: CallLayout
    references: References
    patches: Sequence[tuple[int, bytes]]

    @property
    def pieces(self) -> Sequence[Staged]: ...

    def before(self, const: ConstRange) -> bytes | int: ...


def check_task_stack(boot: Boot, describe: Callable[[], str]) -> None:
    """After a call in the task that the test has chosen. No harm is done, since it ran on our stack."""
    executor = boot.executor
    if (borrowed := executor.levels[-1].borrowed) is None or borrowed.room is None:
        return
    with boot.doing("checking the stack"):
        read = boot.memory.read
        level = int.from_bytes(read(executor.workspace.mailbox, 4), "little")
        if excess := borrowed.excess(read, int.from_bytes(read(level, 4), "little")):  # its `invoke_sp`
            what = describe()
            with executor.at_stop():  # so that the next call finds new paint
                message = f"{what} {excess}: a stack overflow. Give the task a larger stack"
                raise with_arguments(MemoryCorruption(message), what)


def _intrusion(boot: Boot, what: str, *, has_overflowed: bool = False) -> MemoryCorruption | None:
    """The error for firmware that has grown into our RAM, if it has. That ends the boot."""
    if (gap := boot.firmware.gap) is None or not boot.executor.has_runtime:
        return None
    cause = fences.intrusion(gap, boot.memory.read, has_overflowed=has_overflowed)
    if cause is None:
        return None
    boot.fail()
    return fences.error(what, gap, cause, f"\n{REBOOT_NOTE}")


def check_after_run(boot: Boot, what: str) -> None:
    """Check the fences, and the guards of the live buffers, after code has run outside any request."""
    with boot.doing("checking the guards"):
        if error := _intrusion(boot, what):
            raise error
        if not boot.blocks:
            return
        if any(_findings(boot, None)):
            raise verdict(boot, wire.BAD_MEMORY, 0, f"{what}: the firmware", None)
    boot.arena.note_checked()


def verdict(boot: Boot, status: int, detail: int, what: str, request: Guarded | None) -> HilError:
    """The error for a request that ended with `status`. Mends the guards, or ends the boot."""
    if error := _intrusion(boot, what, has_overflowed=status == wire.BAD_STACK):
        return error
    stack = boot.executor.stack
    suspect = "the unfinished call that it was made in" if boot.executor.in_call else None
    suspect = boot.arena.note_checked() or suspect
    names = boot.target.arch.registers.callee_saved if status == wire.BAD_REGISTERS else {}
    clobbered = ", ".join(name for bit, name in names.items() if detail >> bit & 1)
    # The other call has returned to us, or has come to its end while this one has no status yet.
    if ("sp" in clobbered or not status) and boot.executor.levels[-1].is_masked:
        boot.fail()
        return Unsupported(
            f"{what} unmasked interrupts, and the scheduler went back to an unfinished call in another "
            f"task; make this call once that one has returned\n{REBOOT_NOTE}"
        )
    if status == wire.BAD_REGISTERS:
        if boot.executor.in_call and "sp" in clobbered:  # an outer call has returned in its place
            boot.fail()
            return Unsupported(
                f"{what} left the call that it was made in, as longjmp or a C++ exception does. That "
                "cannot be followed out of a mock or a stop; write the mock in C, and load it with the "
                f"sources as a hil.Source\n{REBOOT_NOTE}"
            )
        return MemoryCorruption(
            f"{what} did not preserve the callee-saved register(s) {clobbered}; hand-written assembly must "
            "save and restore them, and in C this means that the stack was overwritten"
        )
    if status == wire.BAD_STACK:
        boot.fail()
        return MemoryCorruption(f"{what}: {overflow_advice(stack)}\n{REBOOT_NOTE}", address=stack.origin)
    findings = list(_findings(boot, request)) if status == wire.BAD_MEMORY else []
    findings = findings or [
        _Finding("", "overwrote the request that carried it, far from any argument", 0, contained=False)
    ]
    first = findings[0]
    message = f"{what} {first.text}{_further_damage(first, findings[1:])}"
    if suspect and first.may_be_older:
        message += f"\nThe damage may be older, and come from {suspect}."
    if all(finding.contained for finding in findings) and _table_is_whole(boot):
        for block in boot.arena.guarded:
            boot.arena.write_guards(block)
    else:
        boot.fail()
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


def only_patched(boot: Boot, request: Guarded) -> bool:
    """Whether the only damage is what the test itself wrote to const arguments, at a stop."""
    spans = [(p.address, p.size) for p in request.pieces if p.access is not Access.WRITABLE]
    spans += [const[:2] for const in request.references.const_ranges]
    is_patched = any(_is_patched(request, *span) for span in spans)
    return is_patched and _table_is_whole(boot) and not any(_findings(boot, request))


def _is_patched(request: Guarded, address: int, size: int) -> bool:
    return any(at < address + size and address < at + len(data) for at, data in request.patches)


def _patched(request: Guarded, address: int, content: bytes) -> bytes:
    """`content`, which lay at `address`, with the test's own writes."""
    result = bytearray(content)
    for at, data in request.patches:
        start, end = max(at, address), min(at + len(data), address + len(content))
        if start < end:
            result[start - address : end - address] = data[start - at : end - at]
    return bytes(result)


def checksum(address: int, data: bytes) -> int:
    """The checksum that `runtime/guards.c` takes of const data."""
    head = min(-address % 4, len(data))
    end = head + (len(data) - head) // 32 * 32
    total = 0
    for value in (*data[:head], *memoryview(data[head:end]).cast("I"), *data[end:]):
        total = (value + (total >> 15 | total << 17)) * 0x9E3779B1 & 0xFFFFFFFF
    return total


def _table_is_whole(boot: Boot) -> bool:
    address, expected = boot.arena.table, boot.arena.encode_table()
    return not address or boot.memory.read(address, len(expected)) == expected


def _findings(boot: Boot, request: Guarded | None) -> Iterator[_Finding]:
    """Damage at an edge comes first: a long overrun also tramples the far side of the next guard."""
    hits = [hit for guard in _guards(boot, request) if (hit := _inspect(boot, guard))]
    yield from sorted(hits, key=lambda hit: (not hit.at_edge, hit.contained, hit.address))
    if request is not None:
        yield from _changed_arguments(boot, request)
        yield from _changed_buffers(boot, request)


def _guards(boot: Boot, request: Guarded | None) -> Iterator[_Guard]:
    passed = {}
    if request is not None:
        width = request.layout.guard_bytes
        for piece, pattern in zip(request.pieces, request.layout.patterns, strict=True):
            padding = -(piece.address + piece.size) % wire.ALIGN if width else 0
            front = _Guard(
                _name(piece.what), piece.address, piece.size, piece.itemsize, pattern, -width, width
            )
            yield front
            yield front._replace(offset=piece.size, width=width + padding)
        passed = {reference._lifetime: _name(what) for reference, what, _ in request.references.passed}
    for block in boot.arena.guarded:
        name = f"{passed[block]}, {block.label}" if block in passed else block.label
        for offset in (-block.width, block.size):
            yield _Guard(
                name, block.address, block.size, 1, block.pattern, offset, block.width, is_of_buffer=True
            )


def _inspect(boot: Boot, guard: _Guard) -> _Finding | None:
    content = boot.memory.read(guard.address + guard.offset, guard.width)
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


def _changed_arguments(boot: Boot, request: Guarded) -> Iterator[_Finding]:
    read = boot.memory.read
    for piece, is_checked in zip(request.pieces, request.layout.is_checked, strict=True):
        if not is_checked:
            continue
        sent = _patched(request, piece.address, piece.data)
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


def _changed_buffers(boot: Boot, request: Guarded) -> Iterator[_Finding]:
    for const in request.references.const_ranges:
        address, size, what, block = const
        now, name = boot.memory.read(address, size), f"{_name(what)}, {block.label}"
        before = request.before(const)
        if now == before or _is_patched(request, address, size):
            continue
        known = None if isinstance(before, int) else before
        if known is None:
            if checksum(address, now) == before:
                continue
            written = (block.last_written or b"")[address - block.address :][:size]
            known = written if len(written) == size and checksum(address, written) == before else None
        if known is not None:
            offset = wire.first_difference(known, now)
            yield _Finding(name, f"wrote into the const {name}, at {_offset(offset, 1)}", address + offset)
        else:
            yield _Finding(name, f"wrote into the const {name}, at an offset that is not known", address)


def _name(what: str) -> str:
    return f"argument {what.partition(': ')[2] or what}"


def _offset(offset: int, itemsize: int) -> str:
    return f"byte offset {offset}" + (f" (element {offset // itemsize})" if itemsize > 1 else "")
