"""A chip: the memory map that joins a core, its memories and its peripherals."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from hil._region import Region
from hil.errors import ArgumentError, DeviceFault, TargetError
from hil.simulator.bus import PAGE, PPB, Access, BusError, through_window
from hil.simulator.cores import CoreConfig
from hil.simulator.cpu import Cpu
from hil.simulator.families import Family
from hil.simulator.memory import Memory
from hil.simulator.model import Model
from hil.simulator.peripherals import CORE_REGISTERS, ROM_TABLE, Peripherals
from hil.simulator.polling.polling import Polling
from hil.simulator.ports import History
from hil.simulator.timeline import SECOND
from hil.simulator.wires import Wires
from hil.symbols.svd import Description

_ALL_ACCESSES = 7
_BIT_BAND_CORES = ("cortex-m3", "cortex-m4")
_BIT_BAND_ALIASES = (range(0x22000000, 0x24000000), range(0x42000000, 0x44000000))


@dataclass(frozen=True)
class ChipConfig:
    core: CoreConfig
    flash: Sequence[Region]
    ram: Sequence[Region]
    description: Description = field(default_factory=Description)
    family: Family = field(default_factory=Family)
    #: What makes the user's own models, by their peripherals' names.
    makers: Mapping[str, Callable[[], Model]] = field(default_factory=dict)
    #: The frequency of the board's crystal, if the target states one.
    crystal_hz: int | None = None
    has_sram_bit_band: bool = True
    #: Such as "stm32f412xg", which tells a family's models what member they are part of.
    name: str = ""


class Chip:
    """It is the core's `Bus`, and the models' `Host`. Whoever makes it resets its core first."""

    def __init__(self, config: ChipConfig) -> None:
        self.config, family = config, config.family
        self.cpu = Cpu(self, config.core)
        self.cpu.on_sleep = self._on_sleep
        self.cpu.polling = Polling(self)
        self.timeline = self.cpu.timeline
        self.wires = Wires(self.cpu.wake)
        self.history = History()
        self.unclocked: set[str] = set()
        self.reset_cause = "power"
        self.resets = self._reset_at = 0
        #: `time_s` as the last reset came.
        self.last_uptime_s = 0.0
        #: Whether the core has written a ROM of the family's since the last reset, and before it.
        self._has_new_settings = self.reset_applied_settings = False
        self.access_size, self.stored = 4, 0
        #: Set by whoever runs the core, for as long as it does.
        self.is_running = False
        self.memories: dict[str, Memory] = {}
        self._lines: dict[int, set[int]] = {}
        for region in (*config.flash, *config.ram):
            self._add_memory(region, is_flash=region in config.flash)
        for region, contents in family.roms:
            if not any(each.region.overlaps(region.origin, region.size) for each in self.memories.values()):
                rom = self._add_memory(region, is_flash=True)
                rom.put(region.origin, contents)
                rom.factory_contents = contents
        #: (start, end, memory), for each place where one appears.
        self._places = [(each.origin, each.end, each) for each in self.memories.values()]
        self._places += [
            (origin, origin + memory.region.size, memory)
            for origin, name in family.aliases.items()
            if (memory := self.memories.get(name))
        ]
        self.models = Peripherals(self, config.description, family, config.makers, self._map_changed)
        self._ports = self.models.ports
        has_bit_band = family.has_bit_band and config.core.name in _BIT_BAND_CORES
        self._bit_band = _BIT_BAND_ALIASES[not config.has_sram_bit_band :] if has_bit_band else ()

    # The bus

    def reset(self, cause: str) -> None:
        """Reset the peripherals; `Cpu.reset` calls this."""
        self.resets += 1
        now = self.timeline.now
        self.last_uptime_s = (now - self._reset_at) / SECOND
        self.reset_cause, self._reset_at = cause, now
        self.reset_applied_settings, self._has_new_settings = self._has_new_settings, False
        self.unclocked.clear()
        self.wires.low_outputs.clear()
        self.wires.has_bus_pins = False
        self.models.reset()

    def route(self, address: int, access: Access) -> int | None:
        page = address & -PAGE
        for start, end, memory in self._places:
            if start < page + PAGE and page < end:
                is_plain = (
                    start <= page and page + PAGE <= end and not (memory.is_flash and access is Access.WRITE)
                )
                if is_plain or access is Access.FETCH:
                    return address - start + memory.origin
                return through_window(address)
        if access is Access.FETCH:
            return None
        is_known = address in PPB or self.models.has_page(page) or self.bit_at(address) is not None
        return through_window(address) if is_known else None

    def read(self, address: int, size: int) -> int:
        port = self._ports.get(address)
        if port is None:
            if address in CORE_REGISTERS or address in ROM_TABLE:
                return self.cpu.read_ppb(address, size)
            if found := self.memory_at(address, size):
                return int.from_bytes(found[0].get(found[1], size), "little")
            if bit := self.bit_at(address):
                return self.read(bit[0] & -size, size) >> 8 * (bit[0] % size) + bit[1] & 1
            port = self.models.port_at(address)
        self.access_size = size
        value = port.read()
        self.history.note(False, port, value, bool(self.unclocked) and port.is_unclocked and not port.reader)
        if address == port.address and size == port.size:
            return value
        offset = address - port.address
        if (covered := port.size - offset) >= size:
            return value >> 8 * offset & (1 << 8 * size) - 1
        return value >> 8 * offset | self._read_rest(address + covered, size - covered) << 8 * covered

    def write(self, address: int, size: int, value: int) -> None:
        port = self._ports.get(address)
        if port is None:
            if address in CORE_REGISTERS or address in ROM_TABLE:
                self.cpu.write_ppb(address, size, value)
                return
            if found := self.memory_at(address, size):
                self._write_memory(*found, size, value)
                return
            if bit := self.bit_at(address):
                at, mask = bit[0] & -size, 1 << 8 * (bit[0] % size) + bit[1]
                self.write(at, size, self.read(at, size) & ~mask | mask * (value & 1))
                return
            port = self.models.port_at(address)
        offset = address - port.address
        covered = min(size, port.size - offset)
        lanes = (1 << 8 * covered) - 1 << 8 * offset
        self.access_size, self.stored, part = size, value, value << 8 * offset & lanes
        self.history.note(True, port, part, bool(self.unclocked) and port.is_unclocked)
        port.write(part, lanes)
        for at in range(covered, size):  # a word's store to narrower registers
            if self._has_register(address + at) and self._ports[address + at].address == address + at:
                self.write(address + at, size - at, value >> 8 * at)
                break

    def memory_at(self, address: int, size: int = 1) -> tuple[Memory, int] | None:
        """The memory that holds the whole range, and the range's own address there."""
        for start, end, memory in self._places:
            if start <= address <= end - size:
                return memory, address - start + memory.origin
        return None

    def plain_memory(self, address: int, size: int, writing: bool) -> memoryview | None:
        """A view of the range, if accessing it at once is the same as doing so word by word."""
        found = self.memory_at(address, size)
        if found is None or (writing and found[0].is_flash):
            return None
        memory, at = found
        if writing:
            self.cpu.engine.code_changed(at, size)
        return memory.cells[at - memory.origin : at - memory.origin + size]

    def pieces(self, address: int, size: int) -> Iterator[tuple[Memory, int, int]]:
        """A range as (memory, address, size) in each memory that it covers. Raises `BusError` at a gap."""
        end = address + size
        while address < end:
            if (found := self.memory_at(address)) is None:
                raise BusError
            length = min(end - address, found[0].end - found[1])
            yield *found, length
            address += length

    # For the models

    @property
    def time_s(self) -> float:
        return (self.timeline.now - self._reset_at) / SECOND

    def read_block(self, address: int, size: int) -> bytes:
        try:
            return b"".join(memory.get(at, length) for memory, at, length in self.pieces(address, size))
        except BusError:
            raise DeviceFault(
                f"DMA read {size} bytes at {address:#010x}, which is not memory", address=address
            ) from None

    def write_block(self, address: int, data: bytes) -> None:
        try:
            pieces = list(self.pieces(address, len(data)))
            if any(memory.is_flash for memory, _, _ in pieces):
                raise BusError
        except BusError:
            raise DeviceFault(
                f"DMA wrote {len(data)} bytes at {address:#010x}, which is not RAM", address=address
            ) from None
        for memory, at, length in pieces:
            memory.put(at, data[:length])
            data = data[length:]

    def set_line(self, irq: int, source: object, is_high: bool) -> None:
        """A request that several peripherals share is high while any of them holds it so."""
        if not 0 <= irq < self.config.core.irq_count:
            raise ArgumentError(
                f"the chip has no interrupt {irq}; they are 0..{self.config.core.irq_count - 1}"
            )
        sources = self._lines.setdefault(irq, set())
        was_high = bool(sources)
        (sources.add if is_high else sources.discard)(id(source))
        if bool(sources) != was_high:
            self.cpu.nvic.set_line(irq, not was_high)
            self.cpu.engine.pause()

    def release_lines(self, source: object) -> None:
        for irq, sources in self._lines.items():
            if id(source) in sources:
                self.set_line(irq, source, False)

    def reset_peripheral(self, name: str) -> None:
        self.models.reset_one(name)

    def request_reset(self, cause: str) -> None:
        self.cpu.request_reset(cause)

    def stall(self, duration_s: float) -> None:
        """Hold the core after the current instruction, as busy flash does."""
        cpu = self.cpu
        cpu.stalled_until = max(cpu.stalled_until, cpu.now) + round(duration_s * self.timeline.hz)
        cpu.engine.pause()

    def send_event(self) -> None:
        """Wake the core from WFE, now or at its next one."""
        self.cpu.send_event()

    def is_made(self, name: str) -> bool:
        """Whether a peripheral has its model yet. One that has none is as after a reset."""
        return self.models.is_made(name)

    def check_not_running(self) -> None:
        if self.is_running:
            raise ArgumentError(
                "a fake or a model runs in the middle of an instruction, so it cannot call, run, stop or "
                "reset the firmware. It can use variables, memory, registers, models and time_s"
            )

    def models_at(self, address: int) -> list[Model]:
        """Those that get a write to the register there."""
        answerers = self._ports[address].answerers if self._has_register(address) else ()
        return [model for model, _, _ in answerers]

    def renew(self) -> None:
        """Drop the models and all that is attached to them, for another test."""
        self.models.renew()
        self.wires = self.wires.renewed()
        self.history.clear()

    def _add_memory(self, region: Region, *, is_flash: bool) -> Memory:
        memory = Memory(region, is_flash, self._on_change)
        for other in self.memories.values():
            if other.pages.start < memory.pages.stop and memory.pages.start < other.pages.stop:
                raise TargetError(f"{region} and {other.region} share a page; align them to {PAGE} bytes")
        self.memories[region.name] = memory
        self.cpu.engine.uc.mem_map_ptr(memory.pages.start, len(memory.pages), _ALL_ACCESSES, memory.pointer)
        return memory

    def _on_change(self, memory: Memory, address: int, size: int) -> None:
        memory.is_dirty = memory.needs_mending = True
        self.cpu.new_firmware |= memory.is_flash
        self.cpu.engine.code_changed(address, size)

    def _on_sleep(self, is_deep: bool) -> None:
        for name in self.config.family.eager:
            if self.models.is_made(name):
                self.models[name].core_sleeps(is_deep)

    def _map_changed(self) -> None:
        self.cpu.engine.forget_translations()
        self.cpu.wake()

    def _write_memory(self, memory: Memory, address: int, size: int, value: int) -> None:
        if not memory.is_flash:
            memory.put(address, value.to_bytes(size, "little"))
            return
        if (controller := self.models.flash_controller) is None:
            raise BusError
        controller.program(memory, address, size, value)
        self._has_new_settings |= any(region.contains(address) for region, _ in self.config.family.roms)

    def _has_register(self, address: int) -> bool:
        try:
            return address in self._ports or bool(self.models.port_at(address))
        except BusError:
            return False

    def _read_rest(self, address: int, size: int) -> int:
        """What a wide load finds beyond a narrow register: the next ones, and zeros between them."""
        at = next((at for at in range(size) if self._has_register(address + at)), None)
        return 0 if at is None else self.read(address + at, size - at) << 8 * at

    def bit_at(self, address: int) -> tuple[int, int] | None:
        """The byte and the bit that an address in a bit-band alias stands for."""
        for alias in self._bit_band:
            if address in alias and not self.models.has_page(address & -PAGE):
                offset = address - alias.start
                return (alias.start & 0xF0000000) + (offset >> 5), offset >> 2 & 7
        return None
