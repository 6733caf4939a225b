"""When to look whether the core is in a loop that waits.

Looks cost time, so they get rarer for as long as they find nothing. A glance only asks whether the core is
in a loop that is known; a search looks for a new one. Neither shows in anything that the firmware can see.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from hil.simulator.polling import counting, fixed_points
from hil.simulator.polling.endless import Inquiry, LastWait
from hil.simulator.polling.fixed_points import Access, Runner

if TYPE_CHECKING:
    from hil.simulator.chip import Chip

# Work is measured in instructions.
_ACCESS_WORK, _LOOK_WORK = 512, 4096
_FIRST_GLANCE, _RAREST_GLANCE = 128, 1 << 20
_FIRST_SEARCH, _RAREST_SEARCH = 1 << 17, 1 << 24
#: A search takes about twice this many short runs, and finds turns of nearly its square.
_LEAST_STRIDE, _MOST_STRIDE = 10, 36
_SKIPS_BETWEEN_INQUIRIES = 256
_INQUIRY_INSTRUCTIONS = 8192
_SPARE_EFFORT = 1 << 20


class Polling:
    def __init__(self, chip: Chip) -> None:
        self._chip, self._cpu = chip, chip.cpu
        self._runner = Runner(chip)
        self.is_enabled = True
        #: Tells whether the test can do nothing until this run is done. Without it no loop is a failure.
        self.must_finish: Callable[[], bool] | None = None
        self.reset()

    def reset(self) -> None:
        #: The length of a turn, by each pc and sp in a known loop.
        self._turns: dict[tuple[int, object], int] = {}
        self._last_turn = 1
        self.last_wait = LastWait(self._chip, self._runner.forecast)
        self._search_after = self._until_search = _FIRST_SEARCH
        self._is_looking = self._has_read = False
        self._inquiry: Inquiry | None = None
        self.wake()
        self._wait(_FIRST_SEARCH)

    def wake(self) -> None:
        """Something outside the firmware has changed, or may have."""
        #: While the core is at a fixed point: the cycle at which one of the loop's inputs may change.
        self.idle_until: float | None = None
        self._inquiry, self._until_inquiry = None, 0

    @property
    def sleeps_for_ever(self) -> bool:
        """Whether the core sleeps in a call or a boot, and nothing is left that could wake it."""
        cpu = self._cpu
        if self.must_finish is None or not cpu.sleeping or cpu.halted:
            return False
        return cpu.cycles_until_busy() is None and self.must_finish()

    def execute(self, limit: int, until_idle: bool) -> bool:
        """Run up to `limit` instructions, or skip them. True if, with `until_idle`, a fixed point ends it."""
        cpu = self._cpu
        self.idle_until, start = None, cpu.retired
        if self._inquiry and self._inquiry.is_ready:
            self._inquiry.judge()
            if cpu.effort <= 0:
                return False
        if limit < self._patience or not self.is_enabled:
            cpu.execute(limit)
            self._patience -= cpu.retired - start
            return False
        if self._patience > 0:  # and so much more that whole turns are left
            is_plain = cpu.execute_all(self._patience + (limit - self._patience) % self._last_turn)
            self._patience -= cpu.retired - start
            if not is_plain or (limit := limit - (cpu.retired - start)) <= 0:
                return False
        self._runner.begin(cpu.now + limit)
        self._is_looking, self._inquiry, self.countdown = True, None, 0
        cpu.effort += _SPARE_EFFORT  # a slice must not end between a skip and the turn that completes it
        try:
            self._look(until_idle)
        finally:
            self._is_looking = False
            cpu.effort -= _SPARE_EFFORT
        return until_idle and self.idle_until is not None

    def note(self, address: int, size: int, value: int | None) -> None:
        """An access that has brought `countdown` to zero or below. A write has no value.

        Raises `DeviceFault` if it is the read of a loop that can never end.
        """
        if self._is_looking:
            self._runner.note(Access(address, size, value))
        elif self._inquiry:
            if not self._inquiry.note(Access(address, size, value)):
                self._inquiry = None
                self._wait(_FIRST_GLANCE)
        elif self.is_enabled:
            self._patience, self._has_read = 0, True
            self._cpu.engine.pause()

    def _wait(self, work: int) -> None:
        self._interval = self._patience = work
        #: The accesses to peripherals until `note` is to be called.
        self.countdown = 4 + work // _ACCESS_WORK

    def _look(self, until_idle: bool) -> None:
        runner, saved = self._runner, 0
        self._until_search -= self._interval
        has_searched = self._until_search <= 0
        if turn := self._turns.get(runner.place):
            saved = self._skip(turn, until_idle)
        if has_searched and not saved and not self._inquiry:
            saved = self._search(until_idle) if not runner.is_interrupted else 0
            self._search_after = self._until_search = min(2 * self._search_after, _RAREST_SEARCH)
            if not saved and (self._has_read or runner.accesses):
                self._has_read, self._inquiry = False, self._inquiry or self._new_inquiry()
        if self._inquiry:
            self._patience, self.countdown = _INQUIRY_INSTRUCTIONS, 0
        elif saved * (_ACCESS_WORK // self._last_turn if runner.accesses else 1) >= _LOOK_WORK:
            self._search_after = self._until_search = _FIRST_SEARCH
            self._wait(_FIRST_GLANCE)
        else:
            self._wait(min(2 * self._interval, _RAREST_GLANCE) if self._turns else self._until_search)

    def _search(self, until_idle: bool) -> int:
        runner = self._runner
        runner.shed_pages()
        stride = min(_LEAST_STRIDE * math.isqrt(self._search_after // _FIRST_SEARCH), _MOST_STRIDE)
        turn = fixed_points.find_turn(runner, stride)
        if counting.has_met_counter(runner) and (skipped := self._skip_counting()):
            return skipped
        if turn is None or fixed_points.repeats_until(runner, turn) is None:
            return 0
        self._turns.update(dict.fromkeys(fixed_points.places_in(runner, turn), turn))
        self._until_inquiry = 0
        return self._skip(turn, until_idle)

    def _skip(self, turn: int, until_idle: bool) -> int:
        """Gives the cycles that it has skipped, or may skip."""
        runner, self._last_turn = self._runner, turn
        before = fixed_points.repeats_until(runner, turn)
        if runner.accesses:
            is_soon = before is None or before < runner.end
            if is_soon and counting.has_met_counter(runner) and (skipped := self._skip_counting()):
                return skipped
            if is_soon and before is not None and counting.has_met_counter(runner):
                before = fixed_points.repeats_until(runner, turn)  # the core may have moved on
            self._until_inquiry -= 1
            if before is not None and self._until_inquiry < 0 and (inquiry := self._new_inquiry()):
                self._inquiry, self._until_inquiry = inquiry, _SKIPS_BETWEEN_INQUIRIES
                return 0
        runner.shed_pages()
        if before is None or before <= self._cpu.now:
            return 0
        self.idle_until = before
        if until_idle:
            return _LOOK_WORK
        if accesses := runner.last_accesses:
            self.last_wait.note(accesses)
        return runner.skip(turn, before)

    def _skip_counting(self) -> int:
        skipped, path = counting.skip(self._runner)
        if path:
            self._last_turn = len(path)
            self._turns.update(dict.fromkeys(path, len(path)))
        return skipped

    def _new_inquiry(self) -> Inquiry | None:
        if self.must_finish is None:
            return None
        inquiry = Inquiry(self._chip, self._runner.forecast, not self.must_finish())
        return inquiry if inquiry.is_worthwhile(self._runner.accesses) else None
