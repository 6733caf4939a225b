"""Asks the compiler how it passes a struct, where the source can be compiled again.

A *probe* is a function that takes the struct and then a word. It is never run: where it finds that word
shows which registers the struct took, and how it was aligned on the stack.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from hil.symbols.dwarf.constants import RECORD_TAGS, At, Tag
from hil.symbols.dwarf.units import Die, Unit
from hil.symbols.elf import ElfFile
from hil.symbols.guard import reading
from hil.symbols.layout import peeled
from hil.symbols.program import Program
from hil.symbols.sightings import sightings
from hil.symbols.typereader import KEYWORDS, TypeReader, declared_parameters
from hil.symbols.types import FunctionType

#: Compiles the source of a given path with text after it, to a linked file. None if it cannot.
Recompile = Callable[[str, str], Path | None]

# What comes before the struct. The first leaves an odd register next. The second uses up the registers of
# every convention, and leaves an odd stack word next.
_LEADS = (["long"], ["double"] * 8 + ["long"] * 9)


class _ProbeFile:
    def __init__(self, path: Path) -> None:
        self._program = Program(ElfFile(path))
        self._types = TypeReader(self._program)

    def read(self, name: str) -> FunctionType:
        program, types = self._program, self._types
        entry = program.elf.code_address(program.elf.symbols_named(name)[0].address)
        die = program.functions_at(entry)[0]
        return replace(
            types.function(die), load_sightings=functools.partial(sightings, program, types, die, entry)
        )


class Probes:
    def __init__(self, program: Program, recompile: Recompile | None) -> None:
        self._program = program
        self._recompile = recompile
        self._files: dict[tuple[Die, bool], _ProbeFile | None] = {}
        self._asked: set[tuple[Unit, bool]] = set()

    def of(self, record: Die, variadic: bool) -> tuple[FunctionType, ...]:
        """The struct is each one's last parameter but one. There are none if the compiler cannot be asked."""
        if self._recompile is None:
            return ()
        unit = record.unit
        with reading(self._program.elf, "a struct that is passed by value"):
            if (unit, variadic) not in self._asked:  # one compilation serves the whole file
                self._asked.add((unit, variadic))
                self._make(unit, [record, *_passed_by_value(unit, variadic)], variadic)
            if (record, variadic) not in self._files:
                self._files[record, variadic] = None
                self._make(unit, [record], variadic)
            if file := self._files[record, variadic]:
                return tuple(map(file.read, _names(record)))
        return ()

    def _make(self, unit: Unit, records: Iterable[Die], variadic: bool) -> None:
        spellings = self._spellings(unit)
        wanted = [record for record in dict.fromkeys(records) if record in spellings]
        text = "".join(_definitions(record, spellings[record], variadic) for record in wanted)
        if wanted and self._recompile and (path := self._recompile(unit.full_path, text)):
            file = _ProbeFile(path)
            self._files |= {(record, variadic): file for record in wanted}

    def _spellings(self, unit: Unit) -> dict[Die, str]:
        """How code at the end of the file names each struct."""
        find = unit.root.descendants if unit.is_cpp else unit.root.children
        spellings = {}
        for die in find(Tag.TYPEDEF, *RECORD_TAGS):
            record, name = peeled(die), self._program.qualified_name(die)
            if name and record and record.tag in RECORD_TAGS:
                if die is record:
                    spellings[record] = f"{KEYWORDS[die.tag]} {name}"
                else:
                    spellings.setdefault(record, name)
        return spellings


def _passed_by_value(unit: Unit, variadic: bool) -> Iterator[Die]:
    """The structs that the unit's functions take or return. Extra arguments show only as variables."""
    for function in unit.root.descendants(Tag.SUBPROGRAM, Tag.SUBROUTINE_TYPE):
        if declared_parameters(function)[1] == variadic:
            users = function.descendants(Tag.PARAMETER, *[Tag.VARIABLE] * variadic)
            for record in (peeled(die.type) for die in (function, *users)):
                if record and record.tag in RECORD_TAGS and At.DECLARATION not in record:
                    yield record


def _names(record: Die) -> list[str]:
    return [f"hil_probe_{record.offset}_{index}" for index in range(len(_LEADS))]


def _definitions(record: Die, spelling: str, variadic: bool) -> str:
    linkage = 'extern "C" ' if record.unit.is_cpp else ""
    lines = []
    for name, lead in zip(_names(record), _LEADS, strict=True):
        parameters = ", ".join(f"{ctype} hil_{index}" for index, ctype in enumerate([*lead, spelling]))
        head = f"{linkage}__attribute__((used)) long {name}({parameters}, long hil_last{', ...' * variadic})"
        lines.append(f"{head} {{ return hil_last; }}\n")
    return "".join(lines)
