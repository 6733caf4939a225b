"""Compile errors that point at the user's line."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from hil.errors import HilError, ProgramError
from hil.vm.ir import Source


class Mistake(Exception):
    """An error that lacks its line. The innermost `located` that has one turns it into a ProgramError."""


def error_at(source: Source, message: str) -> ProgramError:
    quoted = f"\n    {source.text}" if source.text else ""
    return ProgramError(f"{source.file}:{source.line}: {message}{quoted}")


@contextmanager
def located(source: Source | None) -> Iterator[None]:
    try:
        yield
    except Mistake as mistake:
        if source is None:
            raise
        raise error_at(source, str(mistake)) from None


@contextmanager
def as_mistake() -> Iterator[None]:
    """For the checks that the ABI layer makes on an ordinary call."""
    try:
        yield
    except HilError as error:
        raise Mistake(str(error)) from None
