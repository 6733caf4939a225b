"""Range lists and location lists (DWARF 5, 2.17.3 and 2.6.2, and their older encodings)."""

from __future__ import annotations

from collections.abc import Iterator

from hil.symbols.dwarf.constants import At, Form
from hil.symbols.dwarf.forms import ADDRESS_INDEX_FORMS
from hil.symbols.dwarf.units import Die, Unit

# DW_RLE_*. DW_LLE_* has the same numbers up to OFFSET_PAIR, then DEFAULT, then the others.
_END, _BASE_X, _START_X_END_X, _START_X_LENGTH, _OFFSET_PAIR, _BASE, _START_END, _START_LENGTH = range(8)
_DEFAULT = 5

_Entry = tuple[int, int, bytes]


def ranges_of(die: Die) -> list[tuple[int, int]]:
    """The [start, end) ranges of an entry's code, in the order stated: a function's entry comes first."""
    if At.RANGES in die:
        entries = _entries(die.unit, die.number(At.RANGES), locations=False)
        return [(start, end) for start, end, _ in entries if start < end]
    if At.LOW_PC not in die or At.HIGH_PC not in die:
        return []
    start, end = die.number(At.LOW_PC), die.number(At.HIGH_PC)
    if die.form(At.HIGH_PC) != Form.ADDR and die.form(At.HIGH_PC) not in ADDRESS_INDEX_FORMS:
        end += start
    return [(start, end)] if start < end else []


def covers(die: Die, pc: int) -> bool:
    return any(start <= pc < end for start, end in ranges_of(die))


def expression_at(die: Die, attribute: int, pc: int) -> bytes | None:
    """The location expression that holds at `pc`."""
    value = die.get(attribute)
    if value is None or isinstance(value, bytes):
        return value
    entries = _entries(die.unit, value, locations=True)
    return next((expression for start, end, expression in entries if start <= pc < end), None)


def _entries(unit: Unit, offset: int, locations: bool) -> Iterator[_Entry]:
    reader = _tagged_entries if unit.format.version >= 5 else _paired_entries
    return reader(unit, offset, unit.root.number(At.LOW_PC), locations)


def _paired_entries(unit: Unit, offset: int, base: int, locations: bool) -> Iterator[_Entry]:
    cursor = unit.info.cursor("loc" if locations else "ranges", offset)
    size = unit.format.address_size
    while True:
        start, end = cursor.unsigned(size), cursor.unsigned(size)
        if start == (1 << 8 * size) - 1:
            base = end
        elif start or end:
            yield base + start, base + end, cursor.take(cursor.unsigned(2)) if locations else b""
        else:
            return


def _tagged_entries(unit: Unit, offset: int, base: int, locations: bool) -> Iterator[_Entry]:
    cursor = unit.info.cursor("loclists" if locations else "rnglists", offset)
    size = unit.format.address_size
    default = None
    while (kind := cursor.byte()) != _END:
        if locations and kind == _DEFAULT:
            default = cursor.block()
            continue
        if locations and kind > _DEFAULT:
            kind -= 1
        if kind in (_BASE_X, _BASE):
            base = unit.address(cursor.uleb()) if kind == _BASE_X else cursor.unsigned(size)
            continue
        if kind == _OFFSET_PAIR:
            start, end = base + cursor.uleb(), base + cursor.uleb()
        elif kind in (_START_X_END_X, _START_X_LENGTH):
            start = unit.address(cursor.uleb())
            end = unit.address(cursor.uleb()) if kind == _START_X_END_X else start + cursor.uleb()
        elif kind in (_START_END, _START_LENGTH):
            start = cursor.unsigned(size)
            end = cursor.unsigned(size) if kind == _START_END else start + cursor.uleb()
        else:
            raise ValueError(f"unknown list entry {kind}")
        yield start, end, cursor.block() if locations else b""
    if default is not None:
        yield 0, 1 << 8 * size, default
