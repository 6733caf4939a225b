"""Collects what the firmware prints, from every source that it has, into one stream."""

from __future__ import annotations

import contextlib
from collections import defaultdict

from hil.backends.base import LowLevelDevice
from hil.device.execution.executor import Executor
from hil.device.execution.run_control import RunControl
from hil.device.features.console.backlog import Backlog
from hil.device.features.console.rtt import Rtt
from hil.device.features.console.semihosting import Semihosting
from hil.device.features.console.serial_port import SerialPort
from hil.device.loading.firmware import Firmware
from hil.errors import HilError, Unsupported


class Output:
    def __init__(self) -> None:
        #: Since the last `load` or `reset`.
        self.backlog = Backlog()
        #: The transcripts of what this test saw before that.
        self.earlier = Backlog()
        #: What each UART of a simulated chip has sent since then.
        self.lines: dict[str, Backlog] = defaultdict(Backlog)
        self.serial: SerialPort | None = None
        self.awaits_boot = False
        self._backend: LowLevelDevice | None = None
        self._rtt: Rtt | None = None

    def connect(self, backend: LowLevelDevice) -> None:
        self._backend, target = backend, backend.target
        if target.serial is not None:
            self.serial = SerialPort(target.serial, target.power, backend.capabilities.probe_id)
        if chip := backend.capabilities.chip:
            chip.wires.listeners.append(lambda name, data: self.lines[name].add(data))

    def detach(self) -> None:
        """The connection is about to be closed."""
        with contextlib.suppress(HilError):
            self._drain_streams()
        if self.serial is not None:
            self.serial.close()
        self._backend = self._rtt = self.serial = None

    def attach(self, executor: Executor) -> None:
        """Collect output whenever the core runs in that executor's boot."""
        if (debug := executor.debug) is not None:
            run_control = executor.run_control
            run_control.pollers.append(lambda: self._poll(run_control))
            if debug.target.arch.is_bare_metal:
                run_control.on_stray_trap = Semihosting(debug, self.feed).serve

    def forget(self, *, new_test: bool = False) -> None:
        """Nothing printed up to the next boot may be seen again."""
        if new_test:
            self.earlier = Backlog()
        elif self.backlog.end:
            self.earlier.add(self.backlog.transcript())
        self.backlog = Backlog()
        self.lines.clear()
        self.awaits_boot = True

    def restart(self, firmware: Firmware, *, was_reset: bool) -> None:
        """Between a reset and the boot: what has come so far is old, and nothing new has come yet."""
        assert self._backend is not None
        if self.serial is not None:
            self.serial.settle()
        self._drain_streams()
        for backlog in (self.backlog, *self.lines.values()):
            backlog.skip()
        self.awaits_boot = False
        self._rtt = None if firmware.rtt_address is None else Rtt(self._backend, firmware.rtt_address)
        if self._rtt is not None and was_reset:
            self._rtt.forget()

    def feed(self, data: bytes) -> None:
        if data and not self.awaits_boot:
            self.backlog.add(data)

    def _poll(self, run_control: RunControl) -> None:
        """While the core runs."""
        self._drain_streams()
        if (rtt := self._rtt) is not None and rtt.may_have_output():
            run_control.while_halted(lambda: self._drain_rtt(rtt))

    def collect(self, *, is_running: bool = False) -> None:
        """Fetch all that is on its way. Of a core that runs on, there is only what has arrived."""
        if self.awaits_boot:
            return
        if is_running:
            self._drain_streams()
            return
        if self.serial is not None:
            self.serial.settle()
        self._drain_streams()
        if self._rtt is not None:
            with contextlib.suppress(HilError):  # the core may be gone
                self._drain_rtt(self._rtt)

    @property
    def has_rtt_input(self) -> bool:
        return self._rtt is not None and self._rtt.write(b"") is not None

    def send(self, run_control: RunControl, data: bytes) -> int:
        """Offer input to a running core. Returns how many bytes were taken."""
        if (rtt := self._rtt) is not None:
            taken: list[int | None] = []
            run_control.while_halted(lambda: taken.append(rtt.write(data)))
            if taken[0] is not None:
                return taken[0]
        if self.serial is not None:
            return self.serial.write(data)
        if (console := run_control.debug.capabilities.console) and console.write:
            console.write(data)
            return len(data)
        raise Unsupported(
            f"{run_control.debug.target.name} has no way to send input to the firmware; "
            "name a port under `serial` in the target file, or use RTT"
        )

    def _drain_rtt(self, rtt: Rtt) -> None:
        data, was_full = rtt.read()
        self.feed(data)
        if was_full:
            self.backlog.note_overrun()

    def _drain_streams(self) -> None:
        if self._backend is not None and (console := self._backend.capabilities.console):
            self.feed(console.read())
        if self.serial is not None:
            self.feed(self.serial.read())
