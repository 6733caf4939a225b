"""A Cortex-M's registers, read and written in Unicorn's `CPUARMState` as a debugger would: with privilege."""

from __future__ import annotations

import ctypes
from collections.abc import Callable

from unicorn import arm_const as arm

from hil.simulator import internals
from hil.simulator.bus import WORD
from hil.simulator.cores import CoreConfig
from hil.simulator.internals import CF, GE, HFLAGS, IT_STATE, NF, QF, T_BIT, VF, ZF, V7m

R = list(range(16))
SP, LR, PC = R[13:]
S = list(range(16, 48))
PRIMASK, BASEPRI, FAULTMASK, MSPLIM, PSPLIM, FPCCR, FPDSCR = range(48, 55)
XPSR, IPSR, FPSCR, MSP, PSP, CONTROL = range(55, 61)
THUMB = 1 << 24
NPRIV, SPSEL, FPCA = 1, 2, 4

_SPECIAL = V7m.PRIMASK, V7m.BASEPRI, V7m.FAULTMASK, V7m.MSPLIM, V7m.PSPLIM, V7m.FPCCR, V7m.FPDSCR
_ASPEN = 1 << 31  # the only bit of FPCCR that Unicorn may see


class CoreRegisters:
    # With the engine's own they would be too many for CPython's quick way.
    __slots__ = (
        "_control", "_control_mask", "_exception", "_exclusive", "_fp_control", "_getters", "_handle",
        "_masks", "_modes", "_other_sp", "_places", "_word", "_words", "_xpsr_mask", "faultmask",
        "fpu_registers", "registers",
    )  # fmt: skip

    def __init__(self, unicorn: internals.Internals, config: CoreConfig) -> None:
        self._handle = unicorn.handle
        self._words = unicorn.words
        #: r0 to r15 and s0 to s31, for slices. pc must be left even.
        self.registers, self.fpu_registers = unicorn.core_registers, unicorn.fpu_registers
        v7m = unicorn.v7m
        self._other_sp = v7m + V7m.OTHER_SP
        self._control, self._fp_control = v7m + V7m.CONTROL, v7m + V7m.FP_CONTROL
        self._exception, self._exclusive = v7m + V7m.EXCEPTION, unicorn.exclusive_addr
        self._places = [*R, *range(unicorn.s0, unicorn.s0 + 32), *(v7m + at for at in _SPECIAL)]
        mainline, limit = WORD * (not config.is_armv6m), (WORD & ~7) * config.is_armv8m
        self._masks = [WORD] * 15 + [WORD & ~1] + [WORD] * 32
        self._masks += [1, 0xFF & mainline, 1 & mainline, limit, limit, _ASPEN, 0x07C00000]
        self._control_mask = SPSEL | NPRIV & mainline | FPCA * bool(config.fpu)
        self._xpsr_mask = 0xF10001FF | 0x0E00FC00 & mainline | 0xF0000 * config.has_dsp
        #: A view of the one word.
        self.faultmask = unicorn.view_of(V7m.FAULTMASK)
        self._word = ctypes.c_uint32()
        self._modes = self._learn_modes()
        self._getters: dict[int, Callable[[], int]] = {
            XPSR: self.xpsr,
            IPSR: lambda: self._words[self._exception],
            FPSCR: lambda: self._fetch(arm.UC_ARM_REG_FPSCR),
            MSP: lambda: self._words[self._other_sp if self.on_process_stack else SP],
            PSP: lambda: self._words[SP if self.on_process_stack else self._other_sp],
            CONTROL: self.control,
        }

    def get(self, register: int) -> int:
        """Read a register. pc has no Thumb bit."""
        if register < XPSR:
            return self._words[self._places[register]]
        return self._getters[register]()

    def set(self, register: int, value: int) -> None:
        """Write a register. Bits that the core lacks are dropped, and so is bit 0 of pc."""
        words = self._words
        if register < XPSR:
            words[self._places[register]] = value & self._masks[register]
        elif register == XPSR:
            self.set_status(value)
            if value & 0x1FF != words[self._exception]:
                self.set_mode(value & 0x1FF, self.control())
        elif register == IPSR:
            self.set_mode(value & 0x1FF, self.control())
        elif register == CONTROL:
            self.set_mode(words[self._exception], value)
        elif register == FPSCR:
            self._store(arm.UC_ARM_REG_FPSCR, value)
        else:
            words[SP if self.on_process_stack == (register == PSP) else self._other_sp] = value & WORD

    @property
    def thumb(self) -> bool:
        return bool(self._words[T_BIT])

    def it_state(self) -> int:
        """Between runs: ITSTATE, which is 0 outside an IT block."""
        return self._words[IT_STATE]

    @property
    def exception(self) -> int:
        return self._words[self._exception]

    @property
    def privileged(self) -> bool:
        return not self._words[self._control] & NPRIV or self._words[self._exception] != 0

    @property
    def on_process_stack(self) -> bool:
        return self._words[self._control] & SPSEL != 0 and not self._words[self._exception]

    def control(self) -> int:
        return (self._words[self._control] | self._words[self._fp_control] & FPCA) & self._control_mask

    def xpsr(self) -> int:
        words = self._words
        flags = words[NF] & 1 << 31 | (not words[ZF]) << 30 | words[CF] << 29 | words[VF] >> 3 & 1 << 28
        flags |= words[QF] << 27 | words[T_BIT] << 24 | words[GE] << 16 | words[self._exception]
        it = words[IT_STATE]
        return flags | (it & 3) << 25 | (it & 0xFC) << 8 if it else flags

    def set_status(self, xpsr: int) -> None:
        """Write all of xPSR but the exception's number."""
        words = self._words
        words[NF] = xpsr = xpsr & self._xpsr_mask
        words[ZF] = ~xpsr & 1 << 30
        words[CF] = xpsr >> 29 & 1
        words[VF] = (xpsr & 1 << 28) << 3
        words[QF] = xpsr >> 27 & 1
        words[GE] = xpsr >> 16 & 15
        words[T_BIT] = xpsr >> 24 & 1
        words[IT_STATE] = xpsr >> 25 & 3 | xpsr >> 8 & 0xFC if xpsr & 0x06000C00 else 0

    def set_mode(self, exception: int, control: int) -> None:
        """Write IPSR and CONTROL, which between them choose the stack pointer and the privilege."""
        words = self._words
        if (words[self._control] & SPSEL and not words[self._exception]) != (
            control & SPSEL and not exception
        ):
            words[SP], words[self._other_sp] = words[self._other_sp], words[SP]
        control &= self._control_mask
        words[self._exception] = exception
        words[self._control] = control & ~FPCA
        words[self._fp_control] = control & FPCA
        words[HFLAGS] = self._modes[2 if exception else control & NPRIV]

    def cross_exception_boundary(self, pc: int, thumb: int) -> None:
        """Jump as entry and return do, which end any exclusive access."""
        words = self._words
        words[PC], words[T_BIT] = pc & ~1, thumb
        words[self._exclusive] = words[self._exclusive + 1] = WORD

    def clear_it_state(self) -> None:
        self._words[IT_STATE] = 0

    def _fetch(self, register: int) -> int:
        self._words[0]  # raises if Unicorn is closed
        internals.reg_read(self._handle, register, ctypes.addressof(self._word))
        return self._word.value

    def _store(self, register: int, value: int) -> None:
        self._words[0]
        self._word.value = value
        internals.reg_write(self._handle, register, ctypes.addressof(self._word))

    def _learn_modes(self) -> list[int]:
        """Unicorn's flags for translation: in Thread mode with and without privilege, and in a handler."""
        words, modes = self._words, []
        for exception, control in (0, 0), (0, NPRIV), (1, 0), (0, 0):
            words[self._exception], words[self._control] = exception, control
            self._store(arm.UC_ARM_REG_APSR_NZCV, 0)  # which has it work them out again
            modes.append(words[HFLAGS])
        return modes
