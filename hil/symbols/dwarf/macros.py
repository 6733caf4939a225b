"""The macros that -g3 records, in .debug_macro or the older .debug_macinfo (DWARF 5, section 6.3)."""

from __future__ import annotations

from typing import NamedTuple

from hil.symbols.cursor import Cursor
from hil.symbols.dwarf.constants import At, Form
from hil.symbols.dwarf.units import DebugInfo, Unit

_DEFINE, _UNDEF, _START_FILE, _END_FILE, _DEFINE_STRP, _UNDEF_STRP, _IMPORT = range(1, 8)
_DEFINE_STRX, _UNDEF_STRX = 11, 12
_WIDE_OFFSETS, _HAS_LINE_TABLE, _HAS_OPCODE_TABLE = 1, 2, 4

# A table is a list of runs and of imports. A run maps a name to the rest of its text, or to None for #undef.
_Table = list[dict[str, str | None] | int]


class Macro(NamedTuple):
    parameters: tuple[str, ...] | None  # None for an object-like macro
    body: str


class Macros:
    """What each macro means at the end of each unit."""

    def __init__(self, info: DebugInfo) -> None:
        self._info = info
        self._imported: dict[int, dict[str, str | None]] = {}
        self._runs: dict[Unit, list[dict[str, str | None]]] = {}

    def find(self, unit: Unit, name: str) -> Macro | None:
        text = next((run[name] for run in reversed(self._runs_of(unit)) if name in run), None)
        if text is None:
            return None
        if not text.startswith("("):
            return Macro(None, text.strip())
        parameters, _, body = text[1:].partition(")")
        return Macro(tuple(parameters.replace(",", " ").split()), body.strip())

    def object_names(self, unit: Unit, seen: set[int]) -> list[str]:
        """The object-like macros that a unit defines. `seen` keeps shared headers from being listed twice."""
        runs = [run for run in self._runs_of(unit) if id(run) not in seen]
        seen.update(map(id, runs))
        return [name for run in runs for name, text in run.items() if text and not text.startswith("(")]

    def _runs_of(self, unit: Unit) -> list[dict[str, str | None]]:
        if unit not in self._runs:
            offset = unit.root.get(At.MACROS, unit.root.get(At.GNU_MACROS))
            table: _Table = []
            if offset is not None:
                table = self._read(unit, *self._open(offset))
            elif At.MACRO_INFO in unit.root:
                table = self._read(unit, self._info.cursor("macinfo", unit.root.number(At.MACRO_INFO)), 0)
            self._runs[unit] = [self._import(unit, part) if isinstance(part, int) else part for part in table]
        return self._runs[unit]

    def _import(self, unit: Unit, offset: int) -> dict[str, str | None]:
        if offset not in self._imported:
            merged = self._imported[offset] = {}
            cursor, flags = self._open(offset)
            # A linker may point the import of a duplicate header at offset 0, which is another unit's table.
            if not flags & _HAS_LINE_TABLE:
                for part in self._read(unit, cursor, flags):
                    merged.update(self._import(unit, part) if isinstance(part, int) else part)
        return self._imported[offset]

    def _open(self, offset: int) -> tuple[Cursor, int]:
        cursor = self._info.cursor("macro", offset)
        version, flags = cursor.unsigned(2), cursor.byte()
        if version not in (4, 5) or flags & _HAS_OPCODE_TABLE:
            raise ValueError(f"macro table version {version}, flags {flags}")
        if flags & _HAS_LINE_TABLE:
            cursor.take(8 if flags & _WIDE_OFFSETS else 4)
        return cursor, flags

    def _read(self, unit: Unit, cursor: Cursor, flags: int) -> _Table:
        offset_size = 8 if flags & _WIDE_OFFSETS else 4
        run: dict[str, str | None] = {}
        table: _Table = [run]
        while opcode := cursor.byte():
            if opcode == _IMPORT:
                run = {}
                table += (cursor.unsigned(offset_size), run)
            elif opcode == _START_FILE:
                cursor.uleb()
                cursor.uleb()
            elif opcode != _END_FILE:
                cursor.uleb()
                if opcode in (_DEFINE_STRP, _UNDEF_STRP):
                    text = unit.resolve(Form.STRP, cursor.unsigned(offset_size))
                elif opcode in (_DEFINE_STRX, _UNDEF_STRX):
                    text = unit.resolve(Form.STRX, cursor.uleb())
                elif opcode in (_DEFINE, _UNDEF):
                    text = cursor.string()
                else:
                    raise ValueError(f"unknown macro entry {opcode}")
                name = text.partition(" ")[0].partition("(")[0]
                run[name] = text[len(name) :] if opcode in (_DEFINE, _DEFINE_STRP, _DEFINE_STRX) else None
        return table
