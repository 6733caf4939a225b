"""Things that cover address ranges, searched by address."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class Spans(Generic[T]):
    """Built from (start, end, item). The ranges may overlap."""

    def __init__(self, spans: Iterable[tuple[int, int, T]]) -> None:
        self._spans = sorted(spans, key=lambda span: span[0])
        self._starts = [start for start, _, _ in self._spans]
        self._reach = list(itertools.accumulate((end for _, end, _ in self._spans), max))

    def __iter__(self) -> Iterator[T]:
        return (item for _, _, item in self._spans)

    def at(self, address: int) -> list[T]:
        """The items that cover an address, the one that starts nearest first."""
        found = []
        index = bisect.bisect_right(self._starts, address) - 1
        while index >= 0 and self._reach[index] > address:
            _, end, item = self._spans[index]
            if address < end:
                found.append(item)
            index -= 1
        return found
