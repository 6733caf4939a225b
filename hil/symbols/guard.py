"""Turns what the readers raise on damaged input into the error that users get."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from hil.errors import SymbolError
from hil.symbols.cursor import DAMAGE
from hil.symbols.elf import ElfFile


@contextlib.contextmanager
def reading(elf: ElfFile, subject: str) -> Iterator[None]:
    try:
        yield
    except DAMAGE as error:
        raise SymbolError(
            f"the debug information for {subject} in {elf.name} is damaged or in a form that hil cannot "
            f"read ({type(error).__name__}: {error}); build it again with -g"
        ) from error
