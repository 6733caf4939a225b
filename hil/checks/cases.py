"""How the parameters' values combine into the numbered cases of a sweep.

Sampled parameters are drawn together and form one *axis*; so do arrays. Each exhaustive parameter is an axis
of its own. The cases are the product of the axes, the last one varying fastest.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from hil.checks.comparison import Array
from hil.checks.generators import Enumeration, Source
from hil.errors import ArgumentError

_MAX_CASES = 2**63 - 1


class _Axis:
    """Sources that advance together. After their values come all the combinations of their special ones."""

    def __init__(self, sources: Mapping[int, Source], what: str) -> None:
        self._sources = sources
        counts = sorted({source.count for source in sources.values()})
        if len(counts) > 1:
            raise ArgumentError(
                f"{what}: sampled parameters are paired case by case, and so are arrays, but these have "
                f"{' and '.join(map(str, counts))} values; make them equal, or cross arrays with np.meshgrid"
            )
        self._ordinary = counts[0]
        self._special_sizes = {at: s.special.size for at, s in sources.items() if s.special.size}
        self.count = self._ordinary + (math.prod(self._special_sizes.values()) if self._special_sizes else 0)

    def take(self, indices: Array) -> dict[int, Array]:
        if not self._special_sizes:
            return {at: source.take(indices) for at, source in self._sources.items()}
        ordinary = np.uint64(self._ordinary)
        columns = {at: source.take(indices % ordinary) for at, source in self._sources.items()}
        rows = np.flatnonzero(indices >= ordinary)
        choices = _digits(indices[rows] - ordinary, list(self._special_sizes.values()))
        for at, choice in zip(self._special_sizes, choices, strict=True):
            columns[at][rows] = self._sources[at].special[choice]
        return columns


class Cases:
    def __init__(self, sources: Sequence[Source], what: str) -> None:
        groups: dict[object, dict[int, Source]] = {}
        for at, source in enumerate(sources):
            alone = isinstance(source, Enumeration) or (source.count == 1 and not source.special.size)
            groups.setdefault(at if alone else type(source), {})[at] = source
        self._axes = [_Axis(group, what) for group in groups.values()]
        self.count = math.prod(axis.count for axis in self._axes) if sources else 0
        if not self.count:
            raise ArgumentError(f"{what}: the sweep has no cases, so nothing would be checked")
        if self.count > _MAX_CASES:
            raise ArgumentError(f"{what}: {self.count:.3g} cases would never end; use hil.sampled")

    def take(self, start: int, stop: int) -> list[Array]:
        """One array for each parameter."""
        columns: dict[int, Array] = {}
        digits = _digits(np.arange(start, stop, dtype=np.uint64), [axis.count for axis in self._axes])
        for axis, indices in zip(self._axes, digits, strict=True):
            columns |= axis.take(indices)
        return [columns[at] for at in sorted(columns)]


def _digits(numbers: Array, radices: Sequence[int]) -> list[Array]:
    """The numbers in a mixed radix, most significant digit first."""
    digits = []
    for radix in reversed(radices[1:]):
        quotients = numbers // np.uint64(radix)
        digits.append(numbers - quotients * np.uint64(radix))
        numbers = quotients
    return [numbers, *reversed(digits)]
