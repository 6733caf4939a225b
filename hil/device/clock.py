"""What users ask of time: measurements, clocks and budgets."""

from __future__ import annotations

import contextlib
import math
import numbers
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from hil.device.meter import Meter, unit_of
from hil.errors import ArgumentError, Unsupported

if TYPE_CHECKING:
    from hil.device.session import Session


@dataclass(frozen=True)
class Measurement:
    """One call's result and cost. `count` is in `unit`: "cycles", "instructions" or "ns"."""

    result: Any
    count: int
    unit: str
    stack_bytes: int


class Clock:
    """Adds up what the calls between `start` and `stop` take on the device, in `unit`."""

    def __init__(self, session: Session) -> None:
        self.unit = unit_of(session)
        self._timing = session.timing
        self._count: int | None = 0

    def start(self) -> Self:
        self._count = 0
        if self not in self._timing.clocks:
            self._timing.clocks.append(self)
        self._timing.update()
        return self

    def stop(self) -> int:
        if self not in self._timing.clocks:
            raise ArgumentError("this clock is not running; call start() first, in the same test")
        self._timing.clocks.remove(self)
        self._timing.update()
        if self._count is None:
            raise Unsupported("a call failed while this clock ran, so its count is not known")
        return self._count


class Timing:
    """The clocks and budgets in force on one session."""

    def __init__(self) -> None:
        self.clocks: list[Clock] = []
        self.budgets: list[int] = []
        self.active = False
        #: The meter of the request under way.
        self.current: Meter | None = None

    def update(self) -> None:
        self.active = bool(self.clocks or self.budgets)

    def meter(self, *, stack: bool = False) -> Meter | None:
        """None inside a metered request: what a mock calls is no part of it."""
        return None if self.current else Meter(min(self.budgets, default=None), stack=stack)

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Around calls of our own, which are not the test's to count or bound."""
        active, self.active = self.active, False
        try:
            yield
        finally:
            self.active = active

    def record(self, count: int | None) -> None:
        for clock in self.clocks:
            clock._count = None if count is None or clock._count is None else clock._count + count

    @contextlib.contextmanager
    def budget(self, session: Session, limits: Mapping[str, float | None]) -> Iterator[None]:
        given = {unit: limit for unit, limit in limits.items() if limit is not None}
        if not given or not all(isinstance(n, numbers.Real) and 0 < n < math.inf for n in given.values()):
            raise ArgumentError(
                f"a budget needs a positive number of cycles, instructions or ns, not {given}"
            )
        unit = unit_of(session)
        if unit not in given:
            raise Unsupported(
                f"{session.core.backend.target.name} counts {unit}, and this budget gives only "
                f"{' and '.join(given)}; add {unit}=..."
            )
        limit = min(int(given[unit]), 1 << 62)
        self.budgets.append(limit)
        self.update()
        try:
            yield
        finally:
            self.budgets.remove(limit)
            self.update()
