"""Which lines of a program can run, and which code stands for each.

The line table says nearly what gcov says. Where they differ by convention, this follows gcov: a function is
entered on the line of its name, a label counts with the statement after it, and a closing brace is a line
only in a function without `return`.
"""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from hil.symbols.cursor import DAMAGE
from hil.symbols.dwarf.constants import At
from hil.symbols.dwarf.lines import LineSequence, LineTable
from hil.symbols.dwarf.units import Die
from hil.symbols.program import Program

_COMMENT = re.compile(r"//.*|/\*.*?\*/")
_RETURN = re.compile(r"\breturn\s*;")
_LABEL = re.compile(r"(case\b.+|\w+)\s*:\s*\{?")


class LineSpan(NamedTuple):
    """The line has run if any code from `start` up to `end` has."""

    start: int
    end: int
    file: str
    line: int
    function: str | None = None  # that is entered here


def line_spans(program: Program, source_of: Callable[[str], Sequence[str]]) -> Iterator[LineSpan]:
    """`source_of` gives the lines of a file, or none for a file to leave out."""
    for unit in program.info.units:
        with contextlib.suppress(*DAMAGE):
            table = program.line_table(unit)
            if table and any(map(source_of, table.paths)):
                for sequence in program.sequences(unit):
                    for span in _spans(program, table, sequence):
                        yield from _as_gcov_counts(program, span, source_of(span.file))


def _spans(program: Program, table: LineTable, sequence: LineSequence) -> Iterator[LineSpan]:
    addresses = sorted({row.address for row in sequence.rows} | {sequence.end})
    ends = dict(itertools.pairwise(addresses))
    entered = None
    for row in sequence.rows:
        if row.line and row.address in ends and row.is_statement:
            span = LineSpan(row.address, ends[row.address], table.path(row.file), row.line)
            if row.address != entered and (function := _function_entered_at(program, row.address)):
                entered = row.address
                declared = (
                    function.inherited(At.DECL_LINE) if program.file_of(function) == span.file else None
                )
                yield span._replace(line=declared or row.line, function=function.symbol_name)
                if not row.ends_prologue or (declared or row.line) == row.line:
                    continue  # the row was the heading's; recent Clang has none where there is no prologue
            yield span


def _function_entered_at(program: Program, address: int) -> Die | None:
    functions = program.functions_at(address)
    return next((die for die in functions if program.live_ranges(die)[0][0] == address), None)


def _as_gcov_counts(program: Program, span: LineSpan, source: Sequence[str]) -> Iterator[LineSpan]:
    if span.line > len(source):
        return
    text = _code(source, span.line)
    if text == "{" and not span.function:
        return
    if text == "}" and not _only_falls_through(program, span, source):
        return
    yield span
    above = ((line, _code(source, line)) for line in range(span.line - 1, 0, -1))
    between = itertools.takewhile(lambda item: item[1] in ("", "{") or _LABEL.fullmatch(item[1]), above)
    if not span.function and (labels := [line for line, text in between if text not in ("", "{")]):
        yield span._replace(line=labels[-1])


def _only_falls_through(program: Program, brace: LineSpan, source: Sequence[str]) -> bool:
    """Whether the function is `void` and has no `return`, which would share the brace's code."""
    functions = program.functions_at(brace.start)
    if not functions or functions[0].inherited(At.TYPE) is not None:
        return False
    body = range(functions[0].inherited(At.DECL_LINE) or brace.line, brace.line)
    return not any(_RETURN.search(_code(source, line)) for line in body)


def _code(source: Sequence[str], line: int) -> str:
    return _COMMENT.sub("", source[line - 1]).strip()
