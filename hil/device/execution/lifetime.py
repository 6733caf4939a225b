"""How a handle knows that what it points at is still there."""

from __future__ import annotations

from typing import Protocol

from hil.errors import StaleHandle


class SupportsCheck(Protocol):
    def check(self) -> None:
        """Make the thing usable, or raise `StaleHandle`."""


class Lifetime:
    """Lasts until it is ended, or until the lifetime that it lies within is."""

    __slots__ = ("ended", "within")

    def __init__(self, within: Lifetime | None = None, ended: str | None = None) -> None:
        self.within = within
        self.ended = ended

    @property
    def alive(self) -> bool:
        return self.ended is None and (self.within is None or self.within.alive)

    def end(self, why: str) -> None:
        self.ended = self.ended or why

    def check(self) -> None:
        __tracebackhide__ = True
        if self.ended is not None:
            raise StaleHandle(self.ended)
        if (within := self.within) is not None and (within.ended is not None or within.within is not None):
            within.check()
