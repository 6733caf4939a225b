"""Halting debug, the FPB, the DWT, the ITM and the ROM table (Armv7-M Architecture Reference Manual, C1).

All of this survives a system reset, and is cleared only with the power.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from hil.arch.cpus import CPUS
from hil.simulator import engine
from hil.simulator.bus import WORD, Access, BusError

if TYPE_CHECKING:
    from hil.simulator.cpu import Cpu

HALTED, BKPT, DWTTRAP, VCATCH = 1, 2, 4, 8  # DFSR
C_DEBUGEN, C_HALT, C_STEP, C_MASKINTS = 1, 2, 4, 8
VC_CORERESET, TRCENA = 1, 1 << 24

_DWT, _FPB, _SCS, _ROM = 0xE0001000, 0xE0002000, 0xE000E000, 0xE00FF000
_ITM, _TPIU = 0xE0000000, 0xE0040000
_ITM_PORTS = range(_ITM, _ITM + 4 * 32)
_ITM_TER, _ITM_TPR, _ITM_TCR = _ITM + 0xE00, _ITM + 0xE40, _ITM + 0xE80
#: With their reset values: CSPSR, ACPR, SPPR and FFCR. The trace port has no pins here.
_TPIU_REGISTERS = {_TPIU + 4: 1, _TPIU + 0x10: 0, _TPIU + 0xF0: 1, _TPIU + 0x304: 0x102}
_DWT_LAR, _DWT_LSR, _UNLOCK = _DWT + 0xFB0, _DWT + 0xFB4, 0xC5ACCE55
_DFSR, _DHCSR, _DCRSR, _DCRDR, _DEMCR = 0xE000ED30, 0xE000EDF0, 0xE000EDF4, 0xE000EDF8, 0xE000EDFC
_DWT_CTRL, _DWT_CYCCNT, _DWT_PCSR = _DWT, _DWT + 4, _DWT + 0x1C
_CODE_COMPARATORS, _LITERAL_COMPARATORS, _DWT_COMPARATORS = 6, 2, 4
_FP_COMPS = range(_FPB + 8, _FPB + 8 + 4 * (_CODE_COMPARATORS + _LITERAL_COMPARATORS), 4)
_DWT_COMPS = range(_DWT + 0x20, _DWT + 0x20 + 16 * _DWT_COMPARATORS, 16)  # COMP, MASK, FUNCTION
_WATCHED = {5: Access.READ, 6: Access.WRITE, 7: Access.READ | Access.WRITE}
#: By ACTION and MATCH
_WATCHED_ON_ARMV8M = {0x14: Access.READ | Access.WRITE, 0x15: Access.WRITE, 0x16: Access.READ}
_MATCHED = 1 << 24
_DBGKEY = 0xA05F
_SPECIAL = 20  # DCRSR's selector for these four, a byte each
_SPECIAL_REGISTERS = (engine.PRIMASK, engine.BASEPRI, engine.FAULTMASK, engine.CONTROL)
_SELECTORS = dict(enumerate([*engine.R, engine.XPSR, engine.MSP, engine.PSP]))
_SELECTORS |= {33: engine.FPSCR} | dict(enumerate(engine.S, 64))


def _identity(base: int, component_class: int, peripheral_id: int) -> dict[int, int]:
    pidr = peripheral_id.to_bytes(8, "little")
    cidr = (0xB105000D | component_class << 12).to_bytes(4, "little")
    return {base + 0xFD0 + 4 * i: byte for i, byte in enumerate(pidr[4:] + pidr[:4] + cidr)}


_CONSTANTS = {
    **{_ROM + 4 * i: (base - _ROM) & WORD | 3 for i, base in enumerate((_SCS, _DWT, _FPB))},
    _ROM + 0xFCC: 1,
    **_identity(_ROM, 0x1, 0x02_000C_4008),
    **_identity(_SCS, 0xE, 0x04_000B_B00C),
    **_identity(_DWT, 0xE, 0x04_003B_B002),
    **_identity(_FPB, 0xE, 0x04_002B_B003),
}

#: The words of the System Control Space that are `Scs`'s. `Debug` has the rest of the private peripheral bus.
SCS_WORDS = frozenset(range(_SCS, _SCS + 0x1000, 4)) - {_DFSR, *range(_DHCSR, _DEMCR + 4, 4), *_CONSTANTS}

_ZEROED = dict.fromkeys([_DCRDR, _DWT_CTRL, _FPB, *_FP_COMPS], 0)
_ZEROED |= {comparator + offset: 0 for comparator in _DWT_COMPS for offset in (0, 4, 8)}


class Debug:
    def __init__(self, cpu: Cpu) -> None:
        self._cpu = cpu
        self._itm_output: Callable[[bytes], None] | None = None
        #: A debugger in this process, which needs no registers and which firmware cannot turn off. It
        #: catches all faults and resets, and has any number of breakpoints and of (start, end) for writes.
        self.is_attached = False
        self.own_breakpoints: frozenset[int] = frozenset()
        self.own_watches: frozenset[tuple[int, int]] = frozenset()
        #: The start of the one that was last hit.
        self.own_hit: int | None = None
        self.lose_power()

    def lose_power(self) -> None:
        cpu = self._cpu
        self._registers = _ZEROED.copy()
        self._components = {_SCS, _DWT, _FPB, _ROM}
        if not cpu.config.is_armv6m:
            self._components |= {_ITM, _TPIU}
            self._registers |= _TPIU_REGISTERS | {_ITM_TER: 0, _ITM_TPR: 0, _ITM_TCR: 0}
        self._dwt_locked = CPUS[cpu.config.name].locks_dwt
        self._cyccnt = 0
        self._counted_to = 0
        self._retired_at = 0
        self.control = 0
        self.demcr = 0
        self.dfsr = 0
        self.was_reset = False
        #: S_REGRDY, whose value is unknown after a reset. Here it starts as the more awkward one.
        self.has_transferred = False
        self.watchpoint_hit = False
        self.breakpoints: frozenset[int] = frozenset()
        if self._itm_output:
            self.listen_to_itm(self._itm_output)

    @property
    def enabled(self) -> bool:
        return self.is_attached or bool(self.control & C_DEBUGEN)

    @property
    def counts_cycles(self) -> bool:
        return bool(self.demcr & TRCENA and self._registers[_DWT_CTRL] & 1)

    def listen_to_itm(self, output: Callable[[bytes], None]) -> None:
        """Turn the ITM's port 0 on, as a debugger does, and pass on what is written to it."""
        self._itm_output = output
        if _ITM in self._components:
            self._registers[_ITM_TCR] |= 1
            self._registers[_ITM_TER] |= 1

    def read(self, address: int) -> int:
        if address & -0x1000 not in self._components:
            raise BusError
        if address in _ITM_PORTS:
            return 1  # it is ready
        if address == _DWT_LSR:
            return CPUS[self._cpu.config.name].locks_dwt | self._dwt_locked << 1
        if address == _DHCSR:
            return self._status()
        if address == _DFSR:
            return self.dfsr
        if address == _DEMCR:
            return self.demcr
        if address == _DWT_CYCCNT:
            self._count_cycles()
            return self._cyccnt
        if address == _DWT_PCSR:
            return WORD if self._cpu.halted else self._cpu.engine.get(engine.PC)
        value = self._registers.get(address, _CONSTANTS.get(address, 0))
        if address == _DWT_CTRL:
            return value | _DWT_COMPARATORS << 28
        if address == _FPB:
            return value | _LITERAL_COMPARATORS << 8 | _CODE_COMPARATORS << 4
        if address - 8 in _DWT_COMPS:
            self._registers[address] &= ~_MATCHED
        return value

    def write(self, address: int, size: int, value: int) -> None:
        if address & -0x1000 not in self._components:
            raise BusError
        if address == _ITM:
            if self._itm_output and self._registers[_ITM_TCR] & self._registers[_ITM_TER] & 1:
                self._itm_output(value.to_bytes(size, "little"))
        elif size != 4 or address & 3:
            return
        elif address in (_ITM_TER, _ITM_TPR, _ITM_TCR) or address in _TPIU_REGISTERS:
            self._registers[address] = value & 0x7F0F1F if address == _ITM_TCR else value
        elif address == _DWT_LAR:
            self._dwt_locked = CPUS[self._cpu.config.name].locks_dwt and value != _UNLOCK
        elif address == _DHCSR:
            if value >> 16 == _DBGKEY:
                self.control = value & 0xF if value & C_DEBUGEN else 0
                self._cpu.debug_control_changed()
        elif address == _DCRSR:
            if self._cpu.halted:
                self._transfer_register(value & 0x7F, bool(value >> 16 & 1))
                self.has_transferred = True
        elif address == _DCRDR:
            self._registers[address] = value
        elif address == _DFSR:
            self.dfsr &= ~value
        elif address == _DEMCR:
            self._count_cycles()
            self.demcr = value & (0x01000401 if self._cpu.config.is_armv6m else 0x010F07F1)
        elif address == _FPB or address in _FP_COMPS:
            self._write_fpb(address, value)
        # The lock binds only the core, and no debugger.
        elif self.demcr & TRCENA and not (self._dwt_locked and self._cpu.engine.progress):
            self._write_dwt(address, value)

    def watched_ranges(self) -> list[tuple[int, int, int, Access]]:
        """(comparator, start, end, accesses) for each data watchpoint. Our own have comparator 0."""
        ranges = [(0, start, end, Access.WRITE) for start, end in self.own_watches]
        for comparator in _DWT_COMPS if self.demcr & TRCENA else ():
            function = self._registers[comparator + 8]
            if self._cpu.config.is_armv8m:
                accesses, size = _WATCHED_ON_ARMV8M.get(function & 0x3F), 1 << (function >> 10 & 3)
            else:
                accesses, size = _WATCHED.get(function & 15), 1 << self._registers[comparator + 4]
            if accesses:
                start = self._registers[comparator] & -size
                ranges.append((comparator, start, start + size, accesses))
        return ranges

    def watches(self, address: int, size: int, access: Access) -> bool:
        matched = False
        for comparator, start, end, accesses in self.watched_ranges():
            if access & accesses and address < end and start < address + size:
                if comparator:
                    self._registers[comparator + 8] |= _MATCHED
                else:
                    self.own_hit = start
                matched = self.enabled
        return matched

    def _status(self) -> int:
        cpu = self._cpu
        flags = {
            16: self.has_transferred,  # S_REGRDY
            17: cpu.halted,
            18: cpu.sleeping and not cpu.halted,
            19: cpu.locked_up,
            24: cpu.retired != self._retired_at,
            25: self.was_reset,
        }
        self._retired_at, self.was_reset = cpu.retired, cpu.in_reset
        return self.control | sum(flag << bit for bit, flag in flags.items())

    def _transfer_register(self, selector: int, write: bool) -> None:
        registers, value = self._cpu.engine, self._registers[_DCRDR]
        if selector == _SPECIAL and write:
            for register, byte in zip(_SPECIAL_REGISTERS, value.to_bytes(4, "little"), strict=True):
                registers.set(register, byte)
        elif selector == _SPECIAL:
            self._registers[_DCRDR] = int.from_bytes(map(registers.get, _SPECIAL_REGISTERS), "little")
        elif (chosen := _SELECTORS.get(selector)) is None:
            return
        elif write:
            registers.set(chosen, value & ~3 if chosen in (engine.SP, engine.MSP, engine.PSP) else value)
        else:
            self._registers[_DCRDR] = registers.get(chosen)

    def _write_fpb(self, address: int, value: int) -> None:
        if address != _FPB:
            self._registers[address] = value & 0xDFFFFFFD
        elif value & 2:  # KEY
            self._registers[address] = value & 1
        comparators = [self._registers[a] for a in _FP_COMPS[:_CODE_COMPARATORS]]
        self.breakpoints = frozenset(
            comparator & 0x1FFFFFFC | 2 * half
            for comparator in comparators
            for half in (0, 1)
            if self._registers[_FPB] and comparator & 1 and comparator >> 30 + half & 1
        )

    def _write_dwt(self, address: int, value: int) -> None:
        self._count_cycles()
        if address in (_DWT_CTRL, _DWT_CYCCNT) and self._cpu.config.is_armv6m:
            return
        if address == _DWT_CYCCNT:
            self._cyccnt = value
        elif address == _DWT_CTRL:
            self._registers[address] = value & 0x007F1FFF
        elif address in self._registers:
            self._registers[address] = value & 15 if address - 4 in _DWT_COMPS else value & WORD
            self._cpu.protection_changed()

    def _count_cycles(self) -> None:
        now = self._cpu.now
        if self.counts_cycles:
            self._cyccnt = (self._cyccnt + now - self._counted_to) & WORD
        self._counted_to = now
