"""The ways in which a struct may be passed, for all that its description says.

DWARF records neither packing nor unnamed bit-fields, and GCC omits some alignments. So two structs that look
the same can travel in different registers. Each possibility is a *reading*.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

from hil.abi.classify import eightbytes, homogeneous_floats, is_misaligned
from hil.abi.layout import align_up, member_span, natural_alignment, parts, scalars
from hil.symbols.types import CType, StructType

# How surprising a reading is: the layout suggests it, has room for it, or has none.
_SUGGESTED, _POSSIBLE, _REMOTE = range(3)


class Reading(NamedTuple):
    surprise: int
    alignment: int  # as an argument
    #: The offsets of the eightbytes in which an unnamed bit-field counts as an integer.
    hidden_integers: tuple[int, ...] = ()
    in_memory: bool = False  # on x86-64, for a member that is not aligned


def plain_reading(ctype: CType) -> Reading:
    return Reading(_SUGGESTED, natural_alignment(ctype))


def arm_readings(struct: StructType, word_size: int, *, has_fp: bool) -> list[Reading]:
    """An argument is aligned to one word or two (AAPCS32 B.5, AAPCS64 B.6)."""
    if natural_alignment(struct) > word_size:
        alignments = {2 * word_size: _SUGGESTED, word_size: _POSSIBLE}
    else:
        is_hinted = word_size == 4 and _may_hide_alignment(struct)
        alignments = {word_size: _SUGGESTED, 2 * word_size: _SUGGESTED if is_hinted else _POSSIBLE}
    readings = [Reading(surprise, alignment) for alignment, surprise in alignments.items()]
    if has_fp and homogeneous_floats(struct):  # a bit-field may share a union with them, or have no width
        readings += [
            Reading(surprise + _REMOTE, alignment, (0,)) for alignment, surprise in alignments.items()
        ]
    return readings


def system_v_readings(struct: StructType) -> list[Reading]:
    own = max(min(struct.align, struct.size & -struct.size), 8)  # a typedef's alignment does not count
    alignments = {own: _SUGGESTED}
    if struct.size % 16 == 0:
        alignments |= {other: _POSSIBLE for other in (8, 16) if other != own}
    return [
        reading._replace(surprise=reading.surprise + surprise, alignment=alignment)
        for alignment, surprise in alignments.items()
        for reading in _classifications(struct)
    ]


def _classifications(struct: StructType) -> list[Reading]:
    in_memory = Reading(_SUGGESTED, 8, in_memory=True)
    if struct.size > 16 or any(map(is_misaligned, scalars(struct, every_element=False))):  # rules 1 and 5c
        return [in_memory]
    is_sse = eightbytes(struct)
    open_to_doubt = [start for start in range(0, struct.size, 8) if is_sse.get(start, True)]
    readings = [Reading(_SUGGESTED, 8)]
    for count in range(1, len(open_to_doubt) + 1):
        for starts in itertools.combinations(open_to_doubt, count):
            readings.append(Reading(max(_bit_field_surprise(struct, start) for start in starts), 8, starts))
    if any(map(is_misaligned, scalars(struct))):  # GCC looks at an array's first element alone
        return [*readings, in_memory]
    return [*readings, in_memory._replace(surprise=_REMOTE)] if _may_be_packed(struct) else readings


def _may_be_packed(struct: StructType) -> bool:
    """Beyond its scalars, Clang minds whether nested structs are aligned, and GCC some bit-fields."""
    members = (m for part in parts(struct) if isinstance(part, StructType) for m in part.members)
    return any(m.offset % (m.type.size & -m.type.size or 1) or m.offset % m.type.align for m in members)


def _bit_field_surprise(struct: StructType, start: int) -> int:
    """Of an unnamed one in the eightbyte at `start`. GCC counts it as an integer, and Clang does not."""
    if any(map(_has_unexplained_gap, parts(struct))):
        return _SUGGESTED
    filled = {member.offset + index for member in scalars(struct) for index in range(member_span(member))}
    return _REMOTE if filled.issuperset(range(start, min(start + 8, struct.size))) else _POSSIBLE


def _may_hide_alignment(ctype: CType) -> bool:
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
