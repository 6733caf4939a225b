"""The System Control Space's registers, apart from debug (Armv7-M Architecture Reference Manual, B3).

One that the core lacks reads as zero and ignores writes, on which portable start-up code relies.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, NamedTuple

from hil.arch.cpus import CPUS
from hil.simulator import mpu
from hil.simulator.bus import WORD
from hil.simulator.cores import CoreConfig
from hil.simulator.engine import FPCCR, FPDSCR, IPSR
from hil.simulator.nvic import FIRST_IRQ, Vector

if TYPE_CHECKING:
    from hil.simulator.cpu import Cpu

_SYST_CSR, _SYST_RVR, _SYST_CVR = 0x010, 0x014, 0x018
_ISER, _ICER, _ISPR, _ICPR, _IABR = range(0x100, 0x380, 0x80)
_IPR = range(0x400, 0x5F0)
_SHPR = range(0xD18, 0xD24)
_ICSR, _AIRCR, _SHCSR, _CFSR, _HFSR, _CPACR, _STIR = 0xD04, 0xD0C, 0xD24, 0xD28, 0xD2C, 0xD88, 0xF00
_VTOR, _CCR, _CCSIDR, _CSSELR = 0xD08, 0xD14, 0xD80, 0xD84
_SECURE_FAULT = 7
_SEEN_BY_ENGINE = {"fpccr": FPCCR, "fpdscr": FPDSCR}

# The Cortex-M7's caches, of 16 KiB each. They hold nothing, so their maintenance has nothing to do.
_CACHE_TYPES = {0xD78: 0x09000003, 0xD7C: 0x8303C003}  # CLIDR, CTR
_CACHE_SIZES = (0xF00FE019, 0xF01FE009)  # CCSIDR, for data and instructions
_ICSR_SET = {31: Vector.NMI, 28: Vector.PENDSV, 26: Vector.SYSTICK}
_ICSR_CLEAR = {27: Vector.PENDSV, 25: Vector.SYSTICK}
#: By the NVIC's set that they show: each bit, and its exception's number.
_SHCSR_BITS = {
    "active": {0: 4, 1: 5, 3: 6, 7: 11, 8: 12, 10: 14, 11: 15},
    "pending": {12: 6, 13: 4, 14: 5, 15: 11},
    "enabled": {16: 4, 17: 5, 18: 6},
}


class _Plain(NamedTuple):
    """A register that only holds a value."""

    attribute: str
    writable: int
    reset: int = 0


class _Layout(NamedTuple):
    constants: dict[int, int]
    plain: dict[int, _Plain]
    #: The system exceptions whose priorities can be set.
    prioritised: set[int]
    shcsr: dict[str, dict[int, int]]


@functools.cache
def _layout(config: CoreConfig) -> _Layout:
    model = CPUS[config.name]
    constants = config.identity() | {0x01C: 1 << 30 | (not config.systick_divider) << 31}  # SYST_CALIB
    plain = {0xD10: _Plain("scr", 0x16), _CCR: _Plain("ccr", 0, 0x208)}
    if model.has_vtor:
        plain[_VTOR] = _Plain("vtor", 0xFFFFFF00 if config.is_armv6m else 0xFFFFFF80)
    if config.is_armv6m:
        absent = dict.fromkeys([_CFSR, _HFSR, _STIR, *range(_IABR, _IABR + 0x80, 4)], 0)
        prioritised: set[int] = {Vector.SVCALL, Vector.PENDSV, Vector.SYSTICK}
        return _Layout(constants | absent, plain, prioritised, {"pending": {15: Vector.SVCALL}})
    constants[0x004] = max(config.irq_count - 1, 0) // 32  # ICTR
    plain |= {0x008: _Plain("actlr", 0x307), _CCR: _Plain("ccr", 0x31B, 0x200)}
    plain |= {0xD34: _Plain("mmfar", WORD), 0xD38: _Plain("bfar", WORD)}
    prioritised, shcsr = {number for number in Vector if number >= Vector.MEM_MANAGE}, _SHCSR_BITS
    if config.fpu:
        plain[_CPACR] = _Plain("cpacr", 0xF00000)
        plain[0xF34] = _Plain("fpccr", 0xFC000000 if config.is_armv8m else 0xC0000000, 0xC0000000)
        plain |= {0xF38: _Plain("fpcar", 0xFFFFFFF8), 0xF3C: _Plain("fpdscr", 0x07C00000)}
    if model.has_caches:
        constants |= _CACHE_TYPES
        plain |= {0x008: _Plain("actlr", 0x1FFFFC04), _CCR: _Plain("ccr", 0x3011B, 0x40200)}
        plain |= {_CSSELR: _Plain("csselr", 1), 0xF9C: _Plain("cacr", 7)}
        plain |= {0xF90: _Plain("itcmcr", 7, 1), 0xF94: _Plain("dtcmcr", 7, 1), 0xF98: _Plain("ahbpcr", 1, 1)}
    if config.is_armv8m:
        plain |= {0x008: _Plain("actlr", 0x20003605), _CCR: _Plain("ccr", 0x51A, 0x201)}
        plain[0xD8C] = _Plain("nsacr", 0xC00 if config.fpu else 0)
        prioritised.add(_SECURE_FAULT)
        shcsr = shcsr | {"enabled": shcsr["enabled"] | {19: _SECURE_FAULT}}
    return _Layout(constants, plain, prioritised, shcsr)


def _irq_bits(offset: int, irq_count: int) -> dict[int, int]:
    first = offset % 0x80 * 8
    return {irq - first: FIRST_IRQ + irq for irq in range(first, min(first + 32, irq_count))}


def _pack(bits: dict[int, int] | dict[int, Vector], members: set[int]) -> int:
    return sum([1 << bit for bit, number in bits.items() if number in members]) if members else 0


def _unpack(bits: dict[int, int] | dict[int, Vector], value: int) -> set[int]:
    return {number for bit, number in bits.items() if value >> bit & 1}


class Scs:
    """The SCS's registers. Offsets are word-aligned; `lanes` masks the bytes that a narrow write covers."""

    def __init__(self, cpu: Cpu) -> None:
        self._cpu = cpu
        self._config = cpu.config
        self._constants, self._plain, self._prioritised, self._shcsr = _layout(cpu.config)
        self.vtor = self.scr = self.ccr = self.cpacr = self.fpccr = self.fpcar = self.fpdscr = 0
        self.cfsr = self.hfsr = self.mmfar = self.bfar = self.csselr = 0
        for register in self._plain.values():
            setattr(self, register.attribute, register.reset)
        cpu.hooks.configure(self.ccr, self.cpacr)

    def read(self, offset: int) -> int:
        cpu = self._cpu
        if offset in self._constants:
            return self._constants[offset]
        if offset in self._plain:
            return int(getattr(self, self._plain[offset].attribute))
        if offset in mpu.REGISTERS:
            return cpu.mpu.read(offset)
        nvic, systick = cpu.nvic, cpu.systick
        systick.sync(cpu.now)
        if offset == _SYST_CSR:
            csr, systick.csr = systick.csr, systick.csr & ~systick.COUNTFLAG
            return csr
        if _ISER <= offset < _IABR + 0x80:
            members = nvic.enabled if offset < _ISPR else nvic.pending if offset < _IABR else nvic.active
            return _pack(_irq_bits(offset, self._config.irq_count), members)
        if offset in _IPR or offset in _SHPR:
            numbers = [self._exception_at(offset + i) for i in range(4)]
            return int.from_bytes([nvic.priority[n] if n else 0 for n in numbers], "little")
        if offset == _ICSR:
            returns_to_base = len(nvic.active) <= 1 and not self._config.is_armv6m
            state = cpu.engine.get(IPSR) | returns_to_base << 11 | (nvic.most_urgent() or 0) << 12
            return state | any(n >= FIRST_IRQ for n in nvic.pending) << 22 | _pack(_ICSR_SET, nvic.pending)
        if offset == _SHCSR:
            return sum(_pack(bits, getattr(nvic, name)) for name, bits in self._shcsr.items())
        if offset == _CCSIDR and _CSSELR in self._plain:
            return _CACHE_SIZES[self.csselr]
        return {
            _SYST_RVR: systick.reload,
            _SYST_CVR: systick.value,
            _AIRCR: 0xFA05 << 16 | nvic.prigroup << 8,
            _CFSR: self.cfsr,
            _HFSR: self.hfsr,
        }.get(offset, 0)

    def write(self, offset: int, value: int, lanes: int) -> bool:
        """False if the core can go on with no look at its exceptions and its protection."""
        cpu = self._cpu
        if offset in mpu.REGISTERS:
            cpu.mpu.write(offset, value if lanes == WORD else self._merged(offset, value, lanes))
            cpu.protection_changed()
            return bool(cpu.mpu.ctrl or cpu.mpu.in_force)
        if offset in self._constants:
            return False
        if offset in self._plain:
            name, writable, reset = self._plain[offset]
            setattr(self, name, self._merged(offset, value, lanes) & writable | reset & ~writable)
            if offset == _CCR:
                return cpu.hooks.configure(self.ccr, self.cpacr)
            if offset == _CPACR:
                cpu.hooks.configure(self.ccr, self.cpacr)
            elif name in _SEEN_BY_ENGINE:
                cpu.engine.set(_SEEN_BY_ENGINE[name], getattr(self, name))
            return offset != _VTOR
        nvic = cpu.nvic
        cpu.systick.sync(cpu.now)
        if _SYST_CSR <= offset <= _SYST_CVR:
            self._write_systick(offset, value)
        elif _ISER <= offset < _IABR:
            members = nvic.enabled if offset < _ISPR else nvic.pending
            chosen = _unpack(_irq_bits(offset, self._config.irq_count), value)
            if offset & -0x80 in (_ISER, _ISPR):
                members |= chosen
            else:
                members -= chosen
            nvic.pending |= nvic.asserted - nvic.active
        elif offset in _IPR or offset in _SHPR:
            for i in range(4):
                if lanes >> 8 * i & 1 and (number := self._exception_at(offset + i)):
                    nvic.priority[number] = value >> 8 * i & self._config.priority_mask
        elif offset == _ICSR:
            nvic.pending -= _unpack(_ICSR_CLEAR, value)
            nvic.pending |= _unpack(_ICSR_SET, value)
        elif offset == _STIR and value & 0x1FF < self._config.irq_count:
            nvic.pending.add(FIRST_IRQ + (value & 0x1FF))
        elif offset == _AIRCR and value >> 16 == 0x05FA:
            self._write_aircr(value)
        elif offset == _SHCSR:
            value = self._merged(offset, value, lanes)
            for name, bits in self._shcsr.items():
                setattr(nvic, name, getattr(nvic, name) - set(bits.values()) | _unpack(bits, value))
            return bool(nvic.pending)
        elif offset == _CFSR:
            self.cfsr &= ~value
        elif offset == _HFSR:
            self.hfsr &= ~value
        return True

    def _exception_at(self, offset: int) -> int | None:
        """The exception whose priority is the byte at `offset`."""
        if offset in _IPR:
            return FIRST_IRQ + offset - _IPR.start if offset - _IPR.start < self._config.irq_count else None
        number = Vector.MEM_MANAGE + offset - _SHPR.start
        return number if number in self._prioritised else None

    def _merged(self, offset: int, value: int, lanes: int) -> int:
        return value if lanes == WORD else self.read(offset) & ~lanes | value

    def _write_systick(self, offset: int, value: int) -> None:
        systick = self._cpu.systick
        if offset == _SYST_CSR:
            systick.control(value)
        elif offset == _SYST_RVR:
            systick.reload = value & 0xFFFFFF
        else:
            systick.value = 0
            systick.csr &= ~systick.COUNTFLAG

    def _write_aircr(self, value: int) -> None:
        if self._config.is_armv6m:
            value &= 6  # it has no PRIGROUP and no VECTRESET
        self._cpu.nvic.prigroup = value >> 8 & 7
        if value & 2:  # VECTCLRACTIVE
            self._cpu.nvic.active.clear()
        if value & 5:
            self._cpu.request_reset("software" if value & 4 else None)
