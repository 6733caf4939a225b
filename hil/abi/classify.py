"""Which kind of register a type travels in, and which types cannot travel at all."""

from __future__ import annotations

from hil.abi.layout import align_up, is_flexible, is_ieee, member_span, parts, scalars
from hil.errors import Unsupported
from hil.symbols.types import (
    ArrayType,
    ComplexType,
    CType,
    FloatType,
    IntType,
    Member,
    PointerType,
    StructType,
)


def refuse(ctype: CType, reason: str) -> Unsupported:
    return Unsupported(
        f"{ctype.name} cannot be passed or returned by value: {reason}; "
        "call it through a C wrapper that takes a pointer or a simpler type"
    )


def check_passable(ctype: CType) -> None:
    for part in parts(ctype):
        if problem := _problem(part):
            raise refuse(
                ctype, f"it {problem}" if part is ctype else f"it holds a {part.name}, which {problem}"
            )
    if ctype.size and next(scalars(ctype), None) is None:
        raise refuse(ctype, "compilers disagree about an empty class")


def _problem(ctype: CType) -> str | None:
    if isinstance(ctype, StructType):
        if not ctype.complete:
            return "is incomplete"
        return "is a C++ class that is not trivially copyable" if ctype.by_reference else None
    if isinstance(ctype, FloatType):
        return None if is_ieee(ctype) else "has no Python equivalent"
    if is_flexible(ctype):
        return "has no fixed size"
    known = isinstance(ctype, IntType | PointerType | ComplexType | ArrayType)
    return None if known else "has no Python equivalent"


def is_composite(ctype: CType) -> bool:
    return isinstance(ctype, StructType | ComplexType)


def homogeneous_floats(ctype: CType) -> tuple[int, int] | None:
    """The (size, count) of a float, or of up to four of one format with no padding (AAPCS32 5.3.5)."""
    if not 0 < ctype.size <= 32:
        return None
    members = list(scalars(ctype))
    size = members[0].type.size
    if not all(isinstance(member.type, FloatType) and member.type.size == size for member in members):
        return None
    # Padding counts even where another member of a union covers it.
    if any(
        len({m.offset for m in scalars(part)}) * size != part.size for part in parts(ctype) if _filled(part)
    ):
        return None
    return (size, ctype.size // size) if ctype.size <= 4 * size else None


def _filled(ctype: CType) -> bool:
    return next(scalars(ctype), None) is not None


def eightbytes(ctype: CType) -> list[tuple[int, bool]] | None:
    """(offset, is SSE) of each eightbyte that holds data; None for the MEMORY class (x86-64 psABI 3.2.3)."""
    if ctype.size > 16 or any(map(_is_misaligned, scalars(ctype, every_element=False))):
        return None
    if any(map(_repeats_half_floats, parts(ctype))):
        raise refuse(ctype, "compilers disagree about a nested array of half floats")
    is_sse: dict[int, bool] = {}
    for member in scalars(ctype):
        if _is_misaligned(member):
            raise refuse(ctype, "compilers disagree about an array of packed structs")
        for start in range(member.offset & ~7, member.offset + member_span(member), 8):
            is_sse[start] = is_sse.get(start, True) and isinstance(member.type, FloatType)
    all_integer = all(is_sse.get(start) is False for start in range(0, ctype.size, 8))
    if not all_integer and any(map(_has_unexplained_gap, parts(ctype))):
        raise refuse(ctype, "compilers disagree about its unnamed bit-fields")
    return sorted(is_sse.items())


def _repeats_half_floats(ctype: CType) -> bool:
    """GCC classifies a whole array by its first element, though the others may straddle eightbytes."""
    if not isinstance(ctype, ArrayType) or 8 % max(ctype.element.size, 1) == 0:
        return False
    return any(isinstance(part, FloatType) and part.size == 2 for part in parts(ctype))


def _is_misaligned(member: Member) -> bool:
    return member.bit_size is None and member.offset % member.type.size != 0


def may_hide_alignment(ctype: CType) -> bool:
    """GCC for 32-bit Arm omits `aligned(8)` from the DWARF of an 8-byte struct. Does padding hint at one?"""
    _, *inner = parts(ctype)
    has_candidate = any(isinstance(part, StructType) and part.size == 8 for part in inner)
    return has_candidate and ctype.size % 8 == 0 and any(map(_has_unexplained_gap, parts(ctype)))


def _has_unexplained_gap(ctype: CType) -> bool:
    """Is there more padding than the known alignments need? Unnamed bit-fields show only in this way."""
    if not isinstance(ctype, StructType) or not ctype.members:
        return False
    end = 0
    for member in ctype.members:
        if member.offset > align_up(end, member.type.align):
            return True
        end = max(end, member.offset + member_span(member))
    return ctype.size > align_up(end, max(ctype.align, *(member.type.align for member in ctype.members)))
