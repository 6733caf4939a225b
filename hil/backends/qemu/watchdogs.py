"""Before QEMU 10 a watchdog counts from reset on, even while it is disabled.

A debug stop would jump to its expiry, minutes ahead, and after two of those it would reset the machine as
soon as the firmware enabled it. So each reset stops it, by a LOAD of 0. Firmware that would see that value,
because it reads the count or enables the watchdog without a LOAD of its own, first gets the chip's back.
"""

from __future__ import annotations

from collections.abc import Sequence

from hil.backends.gdbremote.breakpoints import ServerBreakpoints, Watch
from hil.backends.qemu.channels import Qtest
from hil.backends.qemu.timers import CmsdkWatchdog


class StoppedWatchdogs:
    def __init__(self, qtest: Qtest, traps: ServerBreakpoints, bases: Sequence[int]) -> None:
        self._qtest, self._traps, self._bases = qtest, traps, bases
        #: Of those that are still stopped, each with the watchdog's base.
        self.watches: dict[Watch, int] = {}

    def stop(self) -> None:
        for base in self._bases:
            self._qtest.write(base + CmsdkWatchdog.LOAD, bytes(4))

    def watch(self) -> None:
        self._set({watch: base for base in self._bases for watch in _watches(base)})

    def find(self, address: int, size: int, is_write: bool) -> Watch | None:
        """The watchpoint that such an access would meet."""
        watches = (it for it in self.watches if it.writes == is_write)
        return next((it for it in watches if -size < address - it.address < it.size), None)

    def release(self, watch: Watch) -> bool:
        """Before the access that it has met. True if the watchdog now counts."""
        base = self.watches[watch]
        self._set({other: at for other, at in self.watches.items() if at != base})
        is_loaded = watch.writes and watch.address < base + CmsdkWatchdog.CONTROL
        if not is_loaded:
            self._qtest.write(base + CmsdkWatchdog.LOAD, b"\xff" * 4)
        return not is_loaded

    def _set(self, watches: dict[Watch, int]) -> None:
        if watches != self.watches:
            self._traps.set_our_watches(self._traps.our_watches.difference(self.watches).union(watches))
            self.watches = watches


def _watches(base: int) -> tuple[Watch, ...]:
    """A stop names a watchpoint by its address, so these begin at bytes where no others do."""
    load_and_value = Watch(base + CmsdkWatchdog.LOAD + 1, 7, reads=True, writes=False)
    return load_and_value, Watch(base + CmsdkWatchdog.LOAD + 2, 2), Watch(base + CmsdkWatchdog.CONTROL + 1, 3)
