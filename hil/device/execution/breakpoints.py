"""Which breakpoints are wanted, and by whom.

Changes are only recorded here, and reach the backend just before the core runs. So dropping one never
fails, whatever state the core is in, and one that is dropped and wanted again costs nothing.

On a board, a breakpoint in RAM may be an instruction, which the firmware would overwrite as it copies its
code there. So until that code has arrived, a watchpoint stands in for the breakpoint.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence

from hil.backends.base import DebugDevice
from hil.backends.chunks import Chunk
from hil.errors import Unsupported

#: Runs when the core stops at its address. It moves the pc on, or raises.
Trap = Callable[[], None]


class Installed:
    """The breakpoints and watchpoints that a backend has been given. They outlast a reset."""

    def __init__(self) -> None:
        self.addresses: set[int] = set()
        self.watches: set[tuple[int, int]] = set()

    def remove_all(self, debug: DebugDevice) -> None:
        for address in list(self.addresses):
            debug.remove_breakpoint(address)
            self.addresses.remove(address)
        for watch in list(self.watches):
            debug.remove_watchpoint(*watch)
            self.watches.remove(watch)


class Breakpoints:
    """The breakpoints that are wanted in one boot."""

    def __init__(
        self, installed: Installed, before_change: Callable[[], None], copied_code: Sequence[Chunk] = ()
    ) -> None:
        """`copied_code` is what the firmware will put in RAM, where a breakpoint must wait for it."""
        self._copied_code = copied_code
        self._stand_ins: set[tuple[int, int]] = set()
        self._traps: dict[int, list[Trap]] = {}  # the last one is in force
        self._before_change = before_change
        #: Once for each that wants it.
        self._wanted: list[int] = []
        self._optional: list[int] = []
        self._lifted: set[int] = set()
        self.watched: list[tuple[int, int]] = []
        self._set, self._set_watches = installed.addresses, installed.watches
        self.have_changed = True

    def __contains__(self, address: object) -> bool:
        return address in self._set

    @property
    def has_given_way(self) -> bool:
        """An optional breakpoint has no comparator."""
        return not (self._set | self._lifted).issuperset(self._optional)

    def is_wanted_watch(self, address: int | None) -> bool:
        """Whether a stop at that watchpoint is anybody's concern."""
        if any(address == start for start, _ in self._stand_ins):
            return any(address == start for start, _ in self.watched)
        return bool(self.watched)

    def trap_at(self, address: int) -> Trap | None:
        traps = self._traps.get(address)
        return traps[-1] if traps else None

    def add(self, address: int, trap: Trap | None = None, *, optional: bool = False) -> None:
        """An optional breakpoint gives up its comparator when another one needs it."""
        self._touch()
        if optional:
            self._optional.append(address)
        else:
            self._wanted.append(address)
        if trap is not None:
            self._traps[address] = [trap]

    def add_trap(self, address: int, trap: Trap) -> None:
        """Add a trap with no breakpoint, for a core that is stopped there by other means."""
        self._traps[address] = [trap]

    @contextlib.contextmanager
    def answering(self, address: int, trap: Trap) -> Iterator[None]:
        """As `add_trap`, for a block. It hides any earlier trap there. Such blocks may end in any order."""
        traps = self._traps.setdefault(address, [])
        traps.append(trap)
        try:
            yield
        finally:
            traps.remove(trap)

    @contextlib.contextmanager
    def trapping(self, address: int, trap: Trap) -> Iterator[None]:
        """As `answering`, with a breakpoint."""
        with self.at([address]), self.answering(address, trap):
            yield

    @contextlib.contextmanager
    def at(self, addresses: Iterable[int] = (), watches: Iterable[tuple[int, int]] = ()) -> Iterator[None]:
        self._touch()
        addresses, watches = list(addresses), list(watches)
        self._wanted += addresses
        self.watched += watches
        try:
            yield
        finally:
            for address in addresses:
                self._wanted.remove(address)
            for watch in watches:
                if watch in self.watched:  # else an outer block's, which `unwatched` has lifted
                    self.watched.remove(watch)
            self._touch()

    @contextlib.contextmanager
    def lifted(self, addresses: range) -> Iterator[None]:
        """A block with no breakpoint at those addresses, whoever wants one. Such blocks must not overlap."""
        self._touch()
        self._lifted.update(addresses)
        try:
            yield
        finally:
            self._lifted.difference_update(addresses)
            self._touch()

    @contextlib.contextmanager
    def unwatched(self) -> Iterator[None]:
        """Without the watchpoints that are wanted now."""
        watched = self.watched
        lifted = watched.copy()
        watched.clear()
        self.have_changed |= bool(lifted)
        try:
            yield
        finally:
            watched += lifted
            self.have_changed |= bool(lifted)

    def apply(self, debug: DebugDevice, *, without: int | None = None) -> None:
        """Bring the backend up to date. `without` is an address to step over."""
        if not self.have_changed and without is None:
            return
        self.have_changed = True
        for address in self._set - ({*self._wanted, *self._optional} - {without} - self._lifted):
            self._remove(debug, address)
        awaited = self._awaited(debug) if self._copied_code else set()
        if awaited or self.watched or self._set_watches or self._stand_ins:
            self._apply_watches(debug, awaited)
        if without is not None:
            return
        held_back = self._lifted | awaited
        for address in set(self._wanted) - self._set - held_back:
            self._insert(debug, address)
        for address in self._optional:
            if address not in self._set and address not in held_back:
                try:
                    debug.add_breakpoint(address)
                except Unsupported:
                    break
                self._set.add(address)
        self.have_changed = bool(awaited)

    def _apply_watches(self, debug: DebugDevice, awaited: set[int]) -> None:
        self._stand_ins = {(address & -4, 4) for address in awaited if address in self._wanted}
        watched = {*self.watched, *self._stand_ins}
        for watch in self._set_watches - watched:
            debug.remove_watchpoint(*watch)
            self._set_watches.remove(watch)
        for watch in watched - self._set_watches:
            debug.add_watchpoint(*watch)
            self._set_watches.add(watch)

    def _awaited(self, debug: DebugDevice) -> set[int]:
        """The breakpoints whose code is not in RAM yet."""
        return {
            address
            for start, code in self._copied_code
            for address in {*self._wanted, *self._optional} - self._set
            if 0 <= address - start < len(code)
            and not code.startswith(debug.read(address, 2), address - start)
        }

    def _insert(self, debug: DebugDevice, address: int) -> None:
        while True:
            try:
                debug.add_breakpoint(address)
            except Unsupported:
                spare = [
                    other for other in self._optional if other in self._set and other not in self._wanted
                ]
                if not spare:
                    raise
                self._remove(debug, spare[-1])
            else:
                self._set.add(address)
                return

    def _remove(self, debug: DebugDevice, address: int) -> None:
        debug.remove_breakpoint(address)
        self._set.remove(address)

    def _touch(self) -> None:
        self._before_change()
        self.have_changed = True
