"""The `DebugDevice` whose core is a native process.

RAM is shared with that process and outlives it. Everything else (objects, traps, watches) dies with it,
so this class keeps the lists from which `reset` sets up the next one.
"""

from __future__ import annotations

import contextlib
import dataclasses
import mmap
import os
import shlex
import struct
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from hil import _system
from hil.arch.counters import Counter
from hil.arch.cpus import CPUS
from hil.backends.base import DebugDevice, Halt, Reason
from hil.backends.capabilities import Capabilities, CodeMemory, Console, MemoryFacts, Tracer
from hil.backends.doorbell import SHARED_BELL_SIZE, SharedDoorbell
from hil.backends.host.breakpoints import SoftwareBreakpoints
from hil.backends.host.inferior import Inferior
from hil.backends.host.link import MAX_PAYLOAD, MAX_WATCHES, RANGE, AgentLink, MessageKind
from hil.backends.host.stdio import Stdio
from hil.backends.patches import Patch
from hil.build.image import build_host_program
from hil.errors import ArgumentError, DeviceLost, DeviceUnavailable, HilError, Unsupported
from hil.target.model import Region, Target

_AGENT_SOURCES = Path(__file__).parents[2] / "runtime" / "agent"


def _further_pages(target: Target) -> list[range]:
    """The pages of the regions other than flash and RAM. Regions that share a page are joined."""
    spans: list[range] = []
    for region in sorted(target.memory.values(), key=lambda region: region.origin):
        if region.name not in ("flash", "ram"):
            start, end = region.origin & -mmap.PAGESIZE, region.end + -region.end % mmap.PAGESIZE
            spans.append(range(spans.pop().start if spans and start < spans[-1].stop else start, end))
    return spans


class HostDevice(DebugDevice, Tracer):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        frame = target.arch.signal_frame if target.cpu in CPUS else None
        if not _system.IS_LINUX or frame is None:
            raise DeviceUnavailable(
                f"the host backend needs Linux on x86-64 or AArch64, not {_system.NAME} on {target.cpu}; "
                f"try --target={_system.SIMULATED_TARGET}"
            )
        self._frame = frame
        self._ram = target.memory["ram"]
        self._objects: list[Path] = []
        self._breakpoints: set[int] = set()
        self._tracepoints: set[int] = set()  # traps that only note that their code ran, once
        self._traced: list[int] = []
        self._watches: list[tuple[int, int]] = []
        agent = build_host_program(target, sorted(_AGENT_SOURCES.glob("*.c")))
        # For hil's own tests, which run the agent of another CPU under an emulator.
        runner = shlex.split(os.environ.get(f"_HIL_RUNNER_{target.cpu.upper()}", ""))
        with contextlib.ExitStack() as resources:
            try:
                self._doorbell = SharedDoorbell(self._ram.origin, self._ram.size, self._ram.size)
                resources.callback(self._doorbell.close)
                self._stdio = resources.enter_context(contextlib.closing(Stdio()))
                self._link = AgentLink(
                    [*runner, str(agent)], self._doorbell, self._stdio, _further_pages(target)
                )
                resources.callback(self._link.close)
                self._inferior = Inferior(self._link, self._frame)
                self._traps = SoftwareBreakpoints(self._inferior, self.target.arch.trap)
                self._inferior.start()
            except (OSError, DeviceLost) as error:
                raise DeviceUnavailable(f"{target.name} cannot be started: {error}") from error
            self._resources = resources.pop_all()
        self.capabilities = Capabilities(
            self.memory_facts(target),
            run_control=self,
            doorbell=self._doorbell,
            shared_memory=self._doorbell,
            object_loader=self,
            patcher=self,
            wipe=self.wipe,
            peek=self.peek,
            counter=Counter("ns"),
            tracer=self,
            console=Console(self._stdio.read, self._stdio.write),
            process_id=lambda: self._link.pid,
        )

    @classmethod
    def memory_facts(cls, target: Target) -> MemoryFacts:
        ram = target.memory["ram"]
        return MemoryFacts(
            CodeMemory.OBJECTS, shared_ram=dataclasses.replace(ram, size=ram.size - SHARED_BELL_SIZE)
        )

    @property
    def device_type(self) -> str:
        return "host"

    def close(self) -> None:
        self._resources.close()

    # Memory

    def read(self, address: int, size: int) -> bytes:
        self._check_range(address, size)
        data = self.peek(address, size)
        if data is not None:
            return data
        chunks = []
        for at in range(address, address + size, MAX_PAYLOAD):
            reply = self._inferior.request(MessageKind.READ, at, min(MAX_PAYLOAD, address + size - at))
            if not reply.value:
                raise ArgumentError(f"cannot read {size} bytes at {address:#x}: no memory is mapped there")
            chunks.append(reply.payload)
        return self._traps.conceal(address, b"".join(chunks))

    def peek(self, address: int, size: int) -> bytes | None:
        if not self._ram.contains(address, size):
            return None
        offset = address - self._ram.origin
        return self._traps.conceal(address, self._doorbell.memory[offset : offset + size])

    def write(self, address: int, data: bytes) -> None:
        self._check_range(address, len(data))
        covered = self._traps.within(address, len(data))
        if not covered:
            self._store(address, data)
            return
        self._traps.lift(covered)
        try:
            self._store(address, data)
        finally:
            self._traps.plant(covered)

    def _store(self, address: int, data: bytes) -> None:
        if self._ram.contains(address, len(data)):
            self._store_in_ram(address, data)
            return
        refusal = f"cannot write {len(data)} bytes at {address:#x}: the memory is read-only or not mapped"
        if self._ram.overlaps(address, len(data)):
            raise ArgumentError(f"{refusal} outside {self._ram}")
        for at in range(0, len(data), MAX_PAYLOAD):
            if not self._inferior.request(
                MessageKind.WRITE, address + at, payload=bytes(data[at : at + MAX_PAYLOAD])
            ).value:
                raise ArgumentError(refusal)

    def _store_in_ram(self, address: int, data: bytes) -> None:
        offset = address - self._ram.origin
        self._doorbell.memory[offset : offset + len(data)] = data

    def flash(self, chunks: Sequence[tuple[int, bytes]]) -> None:
        for address, data in chunks:
            if not self._ram.contains(address, len(data)):
                raise Unsupported(f"the host has no flash to write at {address:#x}; load C sources instead")
        for address, data in chunks:
            self.write(address, data)

    def patch(self, address: int, code: bytes) -> None:
        original = self._traps.write_code(address, code)
        if len(original) != len(code):
            raise ArgumentError(f"cannot patch {len(code)} bytes at {address:#x}: no code is mapped there")
        self._traps.patches.add(Patch(address, code, original))
        self._traps.plant(self._breakpoints & {address})

    def unpatch(self, address: int | None = None) -> None:
        for start, _, original in self._traps.patches.remove(address):
            self._traps.write_code(start, original)
            span = range(start, start + len(original))
            self._traps.plant([at for at in span if at in self._breakpoints or at in self._tracepoints])

    def wipe(self, ram_byte: int, keep: Sequence[Region] | None = None) -> None:
        """Make RAM new: zero, as in any process, since it is too large to fill."""
        self._doorbell.memory.madvise(mmap.MADV_REMOVE)

    # Objects and reset

    def load_object(self, path: Path) -> None:
        """Map the object. After an error the device has been reset, without it."""
        path = path.absolute()
        patches = list(self._traps.patches)
        self.unpatch()
        self._traps.lift(self._traps.hidden)  # nobody is there to handle a stop in a constructor
        try:
            self._inferior.load(path)
        except HilError:
            self.reset()
            raise
        self._objects.append(path)
        for patch in patches:
            self.patch(patch.address, patch.code)
        self._restore_stops()

    def unload_objects(self) -> None:
        self._objects.clear()

    def reset(self) -> None:
        self._inferior.kill()
        for address, original in self._traps.hidden.items():
            if self._ram.contains(address):
                self._store_in_ram(address, original)
        self._traps.hidden.clear()
        self._traps.patches.remove(None)
        self._tracepoints.clear()
        self._stdio.discard_input()
        self._inferior.start()
        for path in self._objects:
            self._inferior.load(path)
        self._restore_stops()
        for address, value in self.target.after_reset:
            self.write(address, struct.pack("=I", value))

    def _restore_stops(self) -> None:
        self._traps.plant(self._breakpoints | self._live_tracepoints())
        if self._watches:
            self._send_watches(self._watches)

    # Run control

    def resume(self) -> None:
        self._inferior.resume()

    def wait(self, timeout_s: float) -> bool:
        deadline = time.monotonic() + timeout_s
        while self._inferior.wait(deadline - time.monotonic(), or_doorbell=True):
            if not self._is_at_tracepoint():
                return True
            self._pass_tracepoint()
            self._inferior.resume()
        return False

    def halt(self) -> None:
        self._inferior.stop()
        if self._is_at_tracepoint():
            self._inferior.halt = Halt(Reason.REQUEST, self._pc())

    def step(self) -> None:
        self._pass_tracepoint()
        self._inferior.step()

    def why_halted(self) -> Halt:
        halt = self._inferior.halt
        if halt is None:
            raise HilError("the core is running; halt it first")
        if halt.reason is Reason.BREAKPOINT and halt.pc in self._breakpoints:
            return halt._replace(detail="")
        return halt

    def read_registers(self, names: Iterable[str] | None = None) -> dict[str, int]:
        context = self._inferior.context
        return {
            name: self._frame.read(context, name)
            for name in (self._frame.general if names is None else names)
        }

    def write_registers(self, values: Mapping[str, int]) -> None:
        for name, value in values.items():
            self._frame.write(self._inferior.context, name, value)

    def save_context(self) -> object:
        return bytes(self._inferior.context)

    def restore_context(self, context: object) -> None:
        assert isinstance(context, bytes)
        self._inferior.context[:] = context

    # Breakpoints and watchpoints

    def add_breakpoint(self, address: int) -> None:
        self._check_range(address, len(self.target.arch.trap))
        if address % len(self.target.arch.trap):
            raise ArgumentError(f"cannot stop at {address:#x}: no instruction starts at such an address")
        self._traps.plant([address])
        if address not in self._traps.hidden and not self._awaits_object(address):
            raise ArgumentError(f"cannot stop at {address:#x}: no code is mapped there")
        self._breakpoints.add(address)

    def remove_breakpoint(self, address: int) -> None:
        self._breakpoints.discard(address)
        if not self._inferior.is_gone and (
            address not in self._tracepoints or address in self._traps.patches
        ):
            self._traps.lift([address])

    def add_watchpoint(self, address: int, size: int) -> None:
        self._check_range(address, size)
        if len(self._watches) == MAX_WATCHES:
            raise Unsupported(f"the host has {MAX_WATCHES} watchpoints, and all are in use")
        if size and self._send_watches([(address, size)]):
            self._watches.append((address, size))
            self._send_watches(self._watches)
        else:
            self._send_watches(self._watches)
            raise Unsupported(f"cannot watch {size} bytes at {address:#x}: no writable memory is there")

    def remove_watchpoint(self, address: int, size: int) -> None:
        with contextlib.suppress(ValueError):
            self._watches.remove((address, size))
        if not self._inferior.is_gone:
            self._send_watches(self._watches)

    def _send_watches(self, watches: Sequence[tuple[int, int]]) -> int:
        """Replace the core's watches. Gives the number of those that lie in writable memory."""
        ranges = b"".join(RANGE.pack(*watch) for watch in watches)
        return self._inferior.request(MessageKind.WATCH, payload=ranges).value

    def _awaits_object(self, address: int) -> bool:
        return self.target.memory["flash"].contains(address)

    # Tracing

    def trace(self, addresses: Collection[int]) -> None:
        self._traps.lift(self._tracepoints.difference(addresses, self._breakpoints))
        self._tracepoints = set(addresses)
        self._traps.plant(self._live_tracepoints())

    def _live_tracepoints(self) -> set[int]:
        return {address for address in self._tracepoints if address not in self._traps.patches}

    def traced(self) -> list[tuple[int, int]]:
        traced, self._traced = self._traced, []
        return [(address, address + 1) for address in traced]

    def _is_at_tracepoint(self) -> bool:
        halt = self.why_halted()
        return (
            halt.reason is Reason.BREAKPOINT
            and halt.pc in self._tracepoints
            and halt.pc not in self._breakpoints
        )

    def _pass_tracepoint(self) -> None:
        """Note that the instruction at pc is about to run, and lift its tracepoint."""
        if (pc := self._pc()) in self._tracepoints:
            self._traps.lift([pc])
            self._tracepoints.remove(pc)
            self._traced.append(pc)

    def _pc(self) -> int:
        return self._frame.read(self._inferior.context, "pc")
