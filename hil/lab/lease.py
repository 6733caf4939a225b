"""Exclusive use of one board: chosen from a pool and locked here, or reserved through labgrid."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field

from hil.errors import DeviceUnavailable
from hil.lab.crew import Crew
from hil.target.model import Target


@dataclass
class Lease:
    target: Target  # with all that it takes to reach this board
    board: str | None = None  # its ID; None for a device that nobody shares, such as an emulator
    power_cycle: Callable[[], None] | None = None
    show_progress: Callable[[], None] = lambda: None
    held: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    def release(self) -> None:
        self.held.close()


def take_lease(target: Target, crew: Crew) -> Lease:
    """Wait for a board of `target` that `crew` has not given up on. Raises `DeviceUnavailable`."""
    if target.labgrid:
        from hil.lab.labgrid import reserve_place

        crew.before_taking_a_board(target.lock.timeout_s)
        lease = reserve_place(target, crew.dead)
    else:
        lease = _lock_board(target, crew)
    if lease.target.power:
        from hil.lab.power import PowerSwitch

        lease.power_cycle = lease.held.enter_context(contextlib.closing(PowerSwitch(lease.target))).cycle
    return lease


def _lock_board(target: Target, crew: Crew) -> Lease:
    boards = {board: member for member in target.pool or [target] if (board := _identify(member))}
    if not boards:
        return Lease(target)
    alive = [board for board in boards if board not in crew.dead]
    if not alive:
        raise all_dead(target, {board: crew.dead[board] for board in boards})
    from hil.lab.locks import acquire_any

    crew.before_taking_a_board(target.lock.timeout_s)
    lock = acquire_any(alive, target.lock.timeout_s)
    lease = Lease(boards[lock.board], lock.board, show_progress=lock.show_progress)
    lease.held.callback(lock.release)
    return lease


def all_dead(target: Target, reasons: dict[str, str]) -> DeviceUnavailable:
    lines = "".join(f"\n  {board}: {reason}" for board, reason in reasons.items())
    return DeviceUnavailable(f"{target.name} has no working board; check the cables and the power{lines}")


def _identify(target: Target) -> str | None:
    """A backend may know better than the file: which probe is attached, or that a board is private."""
    if not target.pyocd.chip:
        return target.board_id
    from importlib.metadata import entry_points

    backend = entry_points(group="hil.backends")[target.backend].load()
    identify: Callable[[Target], str | None] | None = getattr(backend, "identify", None)
    return identify(target) if identify and not target.lock.id else target.board_id
