"""The pyocd backend."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from hil.arch import cortex_m
from hil.arch.cortex_m.caches import Caches
from hil.arch.counters import Counter
from hil.backends.base import DebugDevice, Halt, Reason
from hil.backends.capabilities import Capabilities, CodeMemory, MemoryFacts
from hil.backends.flash_guards import finish_interrupted
from hil.backends.pyocd import probes
from hil.backends.pyocd.comparators import Comparators
from hil.backends.pyocd.flash import FlashProgrammer
from hil.backends.pyocd.link import ProbeLink
from hil.backends.pyocd.run_control import HaltingDebug
from hil.backends.pyocd.session import drop_session, open_session
from hil.errors import ArgumentError, DeviceLost, DeviceUnavailable, HilError, TargetError
from hil.target.chips import memory_map, read_svd_file
from hil.target.model import Target

#: Erratum 3092511: when a breakpoint and an exception coincide, these halt at the entry of the handler.
_HALTING_ASTRAY = ("Cortex-M7",)
#: The UICR's PSELRESET[0], NFCPINS and REGOUT0, which start-up code writes before it resets.
_NRF52_SETTINGS = 0x10001200, 0x1000120C, 0x10001304


class PyocdDevice(DebugDevice):
    """A Cortex-M chip behind a debug probe. `resume` takes effect with the next `wait`."""

    def __init__(self, target: Target) -> None:
        self._session = session = open_session(target)
        chip = session.target
        core = chip.selected_core
        super().__init__(
            target if "ram" in target.memory else replace(target, memory=memory_map(chip) | {**target.memory})
        )
        probe_id: str = session.probe.unique_id
        self.description = f"{session.probe.description} ({type(session.probe).__name__})"
        self._link = ProbeLink(core, self.target, probe_id)
        self._control = HaltingDebug(core, self._link)
        self._comparators = Comparators(core, self._link, self._is_flash)
        link, control = self._link, self._control
        self._caches = caches = Caches(
            self.target.arch.cpu.has_caches,
            link.get_word,
            link.put_word,
            lambda: None if control.running else control.runs,
        )
        self._link.before_access = caches.before_access
        is_private = target.pyocd.probe and probes.identify(target) is None
        self._programmer = FlashProgrammer(
            chip, self.target, link, control, caches, None if is_private else probe_id
        )
        self._may_halt_astray = core.name in _HALTING_ASTRAY
        self._halt: Halt | None = None
        #: From `resume` until the caller learns of the halt, and with that of any reset.
        self._is_awaited = self._closed = False
        try:
            with self._link.in_use():
                self._control.start()
                finish_interrupted(self, self._programmer.backups)
                self._settings = self._read_settings()
        except BaseException as error:
            drop_session(session)
            if isinstance(error, DeviceLost):
                raise DeviceUnavailable(f"{target.name}: {error}") from error
            raise
        svd_file = getattr(session.context_state.svd, "filename", None)
        self.capabilities = Capabilities(
            self.memory_facts(target),
            run_control=self,
            peek=self.read,
            has_live_bus=True,
            sample_pc=self._sample_pc,
            counter=Counter("cycles"),
            serve_debugger=self.serve_debugger,
            read_svd=(lambda: read_svd_file(svd_file)) if svd_file else None,
            probe_id=probe_id,
        )

    @classmethod
    def memory_facts(cls, target: Target) -> MemoryFacts:
        return MemoryFacts(CodeMemory.FLASH)

    @classmethod
    def identify(cls, target: Target) -> str | None:
        return probes.identify(target)

    @property
    def device_type(self) -> str:
        return "pyocd"

    def close(self) -> None:
        """Disconnect. The firmware runs on, unless it has crashed or stands on a `bkpt`."""
        if self._closed:
            return
        self._closed = True
        try:
            with contextlib.suppress(HilError), self._link.in_use():
                self._control.halt()
                self._comparators.clear()
                halt = self.why_halted()
                self._control.stop_catching()
                self._link.flush()
                with contextlib.suppress(ArgumentError):
                    can_run = halt.reason is not Reason.FAULT and not cortex_m.is_bkpt(
                        self._link.read(halt.pc, 2)
                    )
                    self._session.options.set("resume_on_disconnect", can_run)
                self._session.close()
        finally:
            if self._link.lost or self._session.probe.is_open:
                drop_session(self._session)
            self._link.lose("the connection to the board has been closed")

    def read(self, address: int, size: int) -> bytes:
        self._check_range(address, size)
        with self._link.in_use():
            if self._link.in_ram(address, size):
                self._control.prefetch()
                data = self._link.read(address, size)
            else:  # unlike RAM, a peripheral's registers would not have outlasted a reset
                data = self._link.read(address, size)
                if not self._is_awaited:
                    self._control.check_not_reset()
            return self._comparators.hide(address, data)

    def write(self, address: int, data: bytes) -> None:
        self._check_range(address, len(data))
        with self._link.in_use():
            if cortex_m.requests_reset(address, data) and not (address | len(data)) & 3:
                self._request_reset(address, data)
                return
            self._link.write(address, self._comparators.preserve(address, data))
            if self._is_flash(address, len(data)) and self._link.read(address, len(data)) != data:
                raise ArgumentError(
                    f"cannot write {len(data)} bytes at {address:#010x}: that is flash or ROM; "
                    "load an image to change it"
                )

    def read_words(self, addresses: Sequence[int]) -> list[int]:
        if not all(self._link.in_ram(address, 4) for address in set(addresses)):
            return super().read_words(addresses)
        words: list[int] = []
        with self._link.in_use():
            self._control.prefetch()
            is_cached = self._caches.is_data_cache_on()
            for address in addresses:
                if is_cached:
                    self._link.put_word(cortex_m.DCCIMVAC, address & -32)
                self._link.expect_word(address, words.append)
            self._link.flush()
        return [
            int.from_bytes(self._comparators.hide(address, word.to_bytes(4, "little")), "little")
            for address, word in zip(addresses, words, strict=True)
        ]

    @property
    def has_stopped_unexpectedly(self) -> bool:
        return self._halt is not None and self._halt.reason is Reason.RESET

    def flash(self, chunks: Sequence[tuple[int, bytes]]) -> None:
        for address, data in chunks:
            self._check_range(address, len(data))
        with self._link.in_use():
            finish_interrupted(self, self._programmer.backups)
            self._control.check_not_reset()
            self.why_halted()  # which the flash algorithm's own halts would hide
            with self._comparators.lifted():
                self._programmer.put(chunks)
            self._settings = self._read_settings()

    def reset(self) -> None:
        with self._link.in_use():
            self._link.flush()
            self._control.take_over()
            with self._comparators.lifted():
                self._halt, self._is_awaited = None, False
                self._control.reset()
                self._write_after_reset()

    def resume(self) -> None:
        with self._link.in_use():
            self._halt, self._is_awaited = None, True
            self._control.resume()

    def wait(self, timeout_s: float) -> bool:
        deadline = time.monotonic() + timeout_s
        with self._link.in_use():
            was_running = self._control.running
            while self._control.wait(deadline - time.monotonic()):
                if not (was_running and self._has_halted_astray()):
                    self._is_awaited = False
                    return True
                self.resume()
                if time.monotonic() > deadline:
                    self._link.flush()
                    break
            return False

    def halt(self) -> None:
        with self._link.in_use():
            self._is_awaited = False
            self._control.halt()

    def step(self) -> None:
        with self._link.in_use():
            self._halt = None
            self._control.step()

    def why_halted(self) -> Halt:
        with self._link.in_use():
            pc = self._control.read_registers(["pc"])["pc"]
            self._halt = self._halt._replace(pc=pc) if self._halt else self._find_cause(pc)
            return self._halt

    def read_registers(self, names: Iterable[str] | None = None) -> dict[str, int]:
        with self._link.in_use():
            return self._control.read_registers(cortex_m.GENERAL if names is None else names)

    def write_registers(self, values: Mapping[str, int]) -> None:
        with self._link.in_use():
            self._control.write_registers(values)

    def jump(self, address: int) -> None:
        xpsr = self.read_registers(["xpsr"])["xpsr"]
        values = {"pc": address}
        if xpsr & cortex_m.XPSR_EPSR != cortex_m.XPSR_T:  # else the write is spared
            values["xpsr"] = cortex_m.clean_xpsr(xpsr)
        self.write_registers(values)

    def add_breakpoint(self, address: int) -> None:
        self._check_range(address, 1)
        with self._link.in_use():
            self._comparators.add_breakpoint(address & ~1)

    def remove_breakpoint(self, address: int) -> None:
        with self._link.in_use():
            self._comparators.remove_breakpoint(address & ~1)

    def add_watchpoint(self, address: int, size: int) -> None:
        self._check_range(address, size)
        with self._link.in_use():
            self._comparators.add_watchpoint(address, size)

    def remove_watchpoint(self, address: int, size: int) -> None:
        with self._link.in_use():
            self._comparators.remove_watchpoint(address, size)

    @contextlib.contextmanager
    def serve_debugger(self) -> Iterator[str]:
        from hil.backends.pyocd.gdb_server import HoldingServer

        lifted = contextlib.ExitStack()
        with self._link.in_use():
            self._control.halt()
            halt = self.why_halted()
            lifted.enter_context(self._comparators.lifted())
            self._link.flush()
            server = HoldingServer(self._session, self._session.target.selected_core.core_number)
            server.start()
        try:
            yield f"127.0.0.1:{server.port}"
        finally:
            server.stop()
            with self._link.in_use(), lifted:
                self._halt = None
                self._session.target.selected_core.bp_manager.remove_all_breakpoints()
                self._control.take_over()
                if self._control.read_registers(["pc"])["pc"] == halt.pc:
                    self._halt = halt

    def _request_reset(self, address: int, data: bytes) -> None:
        if not self._control.running:
            self.why_halted()  # while DFSR still tells
        if self._control.request_reset(address, data):
            self._halt = None
            self.why_halted()

    def _sample_pc(self) -> int | None:
        try:
            return self.read_word(cortex_m.DWT_PCSR) or None  # 0 where the core lacks the register
        except ArgumentError:
            return None

    def _is_flash(self, address: int, size: int) -> bool:
        return any(
            (region.is_flash or region.is_rom) and address <= region.end and region.start < address + size
            for region in self._session.target.memory_map
        )

    def _read_settings(self) -> list[int]:
        is_nrf52 = self.target.pyocd.chip.lower().startswith("nrf52")
        return [self._link.get_word(address) for address in _NRF52_SETTINGS if is_nrf52]

    def _write_after_reset(self) -> None:
        for address, value in self.target.after_reset:
            try:
                self._link.write(address, value.to_bytes(4, "little"))
            except ArgumentError as error:
                raise TargetError(f"{self.target.name}: after_reset: {error}") from error

    def _has_halted_astray(self) -> bool:
        """Whether erratum 3092511 has halted the core. The breakpoint is met once the handler returns."""
        return (
            self._may_halt_astray
            and bool(self._control.read_registers(["xpsr"])["xpsr"] & cortex_m.XPSR_IPSR)
            and self.why_halted().reason is Reason.REQUEST
        )

    def _find_cause(self, pc: int) -> Halt:
        control = self._control
        causes = self._link.get_word(cortex_m.DFSR)
        # SEGGER's library may have taken the other sign of a reset. A caught fault is in its handler.
        is_caught = causes & cortex_m.DFSR_VCATCH
        if control.was_reset or (
            is_caught and not control.read_registers(["xpsr"])["xpsr"] & cortex_m.XPSR_IPSR
        ):
            control.take_over()
            with self._comparators.lifted():
                self._write_after_reset()
            before, self._settings = self._settings, self._read_settings()
            return Halt(Reason.RESET, pc, applies_settings=self._settings != before)
        if control.was_locked_up:
            return Halt(Reason.LOCKUP, pc)
        if is_caught:
            return Halt(Reason.FAULT, pc)
        if causes & cortex_m.DFSR_DWTTRAP:
            return Halt(Reason.WATCHPOINT, pc, self._comparators.watch_hit())
        if causes & cortex_m.DFSR_BKPT and (not self._may_halt_astray or self._comparators.stops_at(pc)):
            return Halt(Reason.BREAKPOINT, pc)
        return Halt(Reason.REQUEST, pc, detail="the core was asleep" if control.was_asleep else "")
