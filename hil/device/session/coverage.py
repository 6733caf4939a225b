"""C line coverage, from a backend's trace of the code that ran. The code is not instrumented.

While a `Recording` is active, the `Tracer` of every session in this process adds to it. A line has run or it
has not: the backends report the first time only, which is what makes tracing cheap.
"""

from __future__ import annotations

import bisect
import functools
import re
import weakref
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from hil.backends.base import DebugDevice
    from hil.device.control.core import Core
    from hil.symbols.coverable import LineSpan
    from hil.symbols.table import SymbolTable

_PACKAGE = Path(__file__).resolve().parents[2]
_SYSTEM_HEADER = re.compile(r"/usr/(include|lib)/|.*/(arm-none-eabi|lib/gcc|lib/clang)/(.+/)?include/")


class Recording:
    active: ClassVar[Recording | None] = None

    def __init__(self) -> None:
        #: Whether each (file, line) has run.
        self.lines: dict[tuple[str, int], bool] = {}
        #: Whether each (file, line, function) has been entered.
        self.functions: dict[tuple[str, int, str], bool] = {}
        #: What could not be covered, and why.
        self.gaps: set[str] = set()
        self.tracers: weakref.WeakSet[Tracer] = weakref.WeakSet()
        self._programs: dict[str, _Program] = {}
        self._source_of = functools.cache(_read_source)

    def program(self, table: SymbolTable) -> _Program:
        from hil.symbols.coverable import line_spans

        digest = table.elf.digest
        if digest not in self._programs:
            spans = sorted(line_spans(table.program, self._source_of), key=lambda span: span.start)
            self._programs[digest] = _Program(spans)
            self.note(spans, ran=False)
        return self._programs[digest]

    def note(self, spans: Iterable[LineSpan], *, ran: bool) -> None:
        for span in spans:
            line = (span.file, span.line)
            self.lines[line] = ran or self.lines.get(line, False)
            if span.function:
                function = (*line, span.function)
                self.functions[function] = ran or self.functions.get(function, False)

    def collect(self) -> None:
        for tracer in list(self.tracers):
            tracer.collect()


class _Program:
    """The spans of one ELF file, by address. Any two are the same range, or apart."""

    def __init__(self, spans: Sequence[LineSpan]) -> None:
        self.spans = spans
        self.unseen = {span.start for span in spans}
        self._starts = [span.start for span in spans]
        self._ends = [span.end for span in spans]

    def overlapping(self, start: int, end: int) -> Sequence[LineSpan]:
        return self.spans[bisect.bisect_right(self._ends, start) : bisect.bisect_left(self._starts, end)]


class Tracer:
    """One session's part in the active recording. Without one it does nothing."""

    def __init__(self) -> None:
        self._traced: tuple[Recording, DebugDevice, list[_Program]] | None = None

    def follow(self, core: Core, tables: Sequence[SymbolTable]) -> None:
        """Call after each reset and each change of the loaded code, before that code runs."""
        recording = Recording.active
        if recording is None or not tables:
            self.stop()
            return
        core.quiesce()
        self.stop()
        if core.debug is None or not core.debug.trace(()):  # asked first, or its lines would count as not run
            recording.gaps.add(f"{core.backend.target.name}: its backend cannot trace code")
            return
        programs = [recording.program(table) for table in tables]
        core.debug.trace({address for program in programs for address in program.unseen})
        if not any(program.spans for program in programs):
            recording.gaps.add(f"{tables[0].elf.name}: it has no line table, or its sources are not here")
        self._traced = recording, core.debug, programs
        recording.tracers.add(self)

    def collect(self, stopped_at: int | None = None) -> None:
        """`stopped_at` is the instruction at which the code was stopped for good, by a fault or otherwise."""
        if self._traced is None:
            return
        recording, debug, programs = self._traced
        blocks = [
            (program, start, end)
            for start, end in debug.traced()
            for program in programs
            if program.overlapping(start, end)
        ]
        # A block is reported as it is first entered. If no new code followed, it never got to its end.
        for index, (program, start, end) in reversed(list(enumerate(blocks))):
            if stopped_at is None or not start <= stopped_at < end:
                break
            blocks[index] = program, start, stopped_at + 1
        for program, start, end in blocks:
            spans = program.overlapping(start, end)
            program.unseen.difference_update(span.start for span in spans)
            recording.note(spans, ran=True)

    def stop(self) -> None:
        self.collect()
        self._traced = None


def _read_source(file: str) -> list[str]:
    """Nothing for what is not the user's: hil's own C, the toolchain's, and files that are not here."""
    path = Path(file)
    try:
        if _SYSTEM_HEADER.match(file) or _PACKAGE in path.resolve().parents or not path.is_file():
            return []
        return path.read_text("utf-8-sig", errors="replace").split("\n")
    except (OSError, ValueError):
        return []
