"""What Unicorn does not check: the instructions that a core lacks, alignment, division, the FPU's switch,
watchpoints, and protection that is finer than a page.

Each instruction is given guards as it is translated. A guard only asks: the answer comes from the core's
state at that moment, so one that is no longer needed does no harm.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import unicorn

from hil.simulator import decoding
from hil.simulator.bus import Access, behind_window
from hil.simulator.engine import PC
from hil.simulator.internals import V7m
from hil.simulator.nvic import Fault
from hil.simulator.steps import Steps
from hil.simulator.stubs import Condition
from hil.simulator.trace import Trace
from hil.simulator.translator import ALWAYS, Guard, Instruction, Translator

if TYPE_CHECKING:
    from hil.simulator.cpu import Cpu

_UNALIGN_TRP, _DIV_0_TRP = 1 << 3, 1 << 4  # CCR
_FPU_RESTRICTED = 1
_MEMORY_HOOKS = {Access.READ: unicorn.UC_HOOK_MEM_READ, Access.WRITE: unicorn.UC_HOOK_MEM_WRITE}

#: (start, end, access)
_Range = tuple[int, int, Access]
MemoryHook = ctypes.CFUNCTYPE(
    None, ctypes.c_void_p, ctypes.c_int, ctypes.c_uint64, ctypes.c_int, ctypes.c_int64, ctypes.c_ssize_t
)


class Hooks:
    def __init__(self, cpu: Cpu) -> None:
        self._cpu = cpu
        self._engine = cpu.engine
        #: The fault behind `ExitReason.ABORTED`, and its address. None if the run was only to end there.
        self.fault: tuple[Fault, int | None] | None = None
        self.trace = Trace(self, cpu.engine)
        #: What is told, by their addresses, that instructions are about to run.
        self.taps: dict[int, Callable[[int], None]] = {}
        self.steps = Steps(cpu)
        self.translator = Translator(cpu, self)
        self._registers = (ctypes.c_uint32 * 15).from_address(self.translator.registers)
        #: CCR's traps and `_FPU_RESTRICTED`, where guards can read them.
        self._switches = ctypes.c_uint32()
        self._fpu_guard = (Condition(ctypes.addressof(self._switches), _FPU_RESTRICTED),)
        self._guards_by_code = functools.cache(self._guards_for)
        self._refusal = functools.cache(self._find_refusal)
        self._guards_unaligned = False
        self._block = 0
        self._block_has_checked_fpu = False
        self._traced: set[int] = set()
        self._engine.follow_it_block = self._follow_it_block
        self._followed: set[Instruction] = set()
        self._undo: list[tuple[int, int, int]] = []
        self._memory_hooks: dict[_Range, int] = {}
        self._memory_hook = MemoryHook(self._on_access)
        self._engine.memory_hooks.add(Hooks._on_access.__code__)
        self._watched: set[_Range] = set()
        #: What the MPU has denied in part of a page. It is kept, since an RTOS moves regions often.
        self._denied: set[_Range] = set()
        self._unfetchable: list[range] = []
        self._must_translate_again = False

    def configure(self, ccr: int, cpacr: int) -> bool:
        """True if the translated code lacks guards that it now needs."""
        is_restricted = cpacr >> 20 & 3 != 3
        self._switches.value = ccr & (_UNALIGN_TRP | _DIV_0_TRP) | _FPU_RESTRICTED * is_restricted
        if ccr & _UNALIGN_TRP and not self._guards_unaligned and not self._cpu.config.is_armv6m:
            self._guards_unaligned = self._must_translate_again = True
        return self._must_translate_again

    def watch(self, denied: set[_Range], watched: set[_Range]) -> None:
        """Between runs: name the parts of pages that the MPU denies, and the ranges of the watchpoints."""
        if denied <= self._denied and watched == self._watched:
            return
        for start, end, access in denied - self._denied:
            if access is Access.FETCH:
                self._unfetchable.append(range(start, end))
                self.reconsider(range(start, end, 2))
        self._denied |= denied
        self._watched = watched
        self._renew_memory_hooks()

    def reconsider(self, addresses: Iterable[int]) -> None:
        """Have those instructions given their guards anew, from the next run on."""
        for address in self.translator.instructions.keys() & addresses:
            if (physical := self._cpu.bus.route(address, Access.FETCH)) is not None:
                # Its IT instruction may lie before it.
                self._engine.code_changed(max(physical - 2, 0), 4)

    def tap(self, address: int, callback: Callable[[int], None]) -> None:
        """This may be called during a run, for an instruction outside the current block."""
        is_new, self.taps[address] = address not in self.taps, callback
        if is_new and self._engine.is_running:
            self._engine.retranslate_running(address)
        elif is_new:
            self.reconsider([address])

    def apply_pending(self) -> None:
        """Between runs: finish taking back an aborted instruction, and drop code whose guards are too few."""
        while self._undo:
            self._cpu.bus.write(*self._undo.pop())
        while self._followed:
            self.translator.renew_guards(self._followed.pop())
        if self._must_translate_again:
            self._must_translate_again = False
            self._guards_by_code.cache_clear()
            self._engine.retranslate_all()

    def clear(self) -> None:
        """Drop what was set up for firmware that is gone."""
        self._denied.clear()
        self._unfetchable.clear()
        self._traced.clear()
        self._guards_unaligned = False
        self._renew_memory_hooks()
        self._guards_by_code.cache_clear()
        self.translator.forget()
        self._must_translate_again = False

    def abort(self, fault: Fault | None, address: int | None = None) -> None:
        """End the run as if the current instruction had not begun."""
        if self._engine.abort():
            self.fault = None if fault is None else (fault, address)

    def _follow_it_block(self) -> int:
        """Unicorn cannot stop inside an IT block, so have the rest of it inspected. Gives ITSTATE."""
        instruction = self.translator.instructions.get(self._engine.get(PC))
        if instruction is None or not instruction.it_state:
            return 0
        for each in self.translator.it_block(instruction):
            self._followed.add(each)
            self.translator.renew_guards(each)
        return instruction.it_state

    # As an instruction is translated

    def begin_block(self, address: int) -> None:
        self._cpu.note_overhead()
        self._block, self._block_has_checked_fpu = address, False

    def guards(self, instruction: Instruction) -> tuple[Guard, ...]:
        address, code, it_state = instruction
        self._cpu.note_overhead()
        if self.trace.wants(instruction) or self.steps.wants(address):
            self._traced.add(address)
            return (ALWAYS,)
        if address in self.taps or (it_state and instruction in self._followed):
            return (ALWAYS,)
        for part in self._unfetchable:
            if address in part and (address == self._block or address - part.start < 4):
                return (ALWAYS,)
        guards = self._guards_by_code(code)
        if address in self.trace.branches.open:
            return (*self.trace.branches.guards(address), *guards)
        if self._fpu_guard in guards and not it_state:
            if self._block_has_checked_fpu:
                return guards[1:]
            self._block_has_checked_fpu = True
        return guards

    def _guards_for(self, code: int) -> tuple[Guard, ...]:
        is_pending = (Condition(ctypes.addressof(self._cpu.has_pending)),)
        if self._refusal(code):
            return (ALWAYS,)
        if self._concerns_cpu(code):
            # An MSR to FAULTMASK seldom changes it.
            if decoding.writes_faultmask(code) and code > 0xFFFF and code >> 16 & 15 != PC:
                is_set = Condition(self._engine.unicorn.address_of(V7m.FAULTMASK))
                return is_pending, (is_set,), (Condition(self._address_of(code >> 16 & 15), 1),)
            return (ALWAYS,)
        if decoding.may_unmask(code):
            return (is_pending,)
        if self._cpu.config.is_armv6m:  # where Unicorn checks every access
            return ()
        guards: list[Guard] = [self._fpu_guard] if self._needs_fpu(code) else []
        if (divisor := decoding.divisor(code)) is not None:
            is_zero = Condition(self._address_of(divisor), is_zero=True)
            guards.append((is_zero, Condition(ctypes.addressof(self._switches), _DIV_0_TRP)))
        elif operand := decoding.aligned_operand(code):
            guards.append((Condition(self._address_of(operand.base), operand.size - 1),))
        elif self._guards_unaligned and (operand := decoding.single_operand(code)):
            mask = operand.size - 1
            traps = Condition(ctypes.addressof(self._switches), _UNALIGN_TRP)
            if operand.offset & mask:
                return ((traps,),)
            if operand.base != 15:
                guards.append((Condition(self._address_of(operand.base), mask), traps))
            if operand.addend is not None and mask >> operand.shift:
                guards.append((Condition(self._address_of(operand.addend), mask >> operand.shift), traps))
        return tuple(guards)

    def _concerns_cpu(self, code: int) -> bool:
        """Whether it is one that `Cpu.note_instruction` is to see."""
        if code > 0xFFFF and self._cpu.config.is_armv6m:
            return False
        return bool(decoding.hint(code)) or code == decoding.BRANCH_TO_SELF or decoding.writes_faultmask(code)

    def _address_of(self, register: int) -> int:
        return self.translator.registers + 4 * register

    def _needs_fpu(self, code: int) -> bool:
        config = self._cpu.config
        is_exempt = config.is_armv6m or (config.is_armv8m and decoding.is_lazy_transfer(code))
        return decoding.is_floating_point(code) and not is_exempt

    def _find_refusal(self, code: int) -> bool:
        """Whether the core lacks an instruction that Unicorn would carry out."""
        config = self._cpu.config
        if config.is_armv6m:
            return decoding.is_beyond_armv6m(code)
        if decoding.is_floating_point(code):
            return not config.has_doubles and decoding.is_double_precision(code)
        return decoding.is_beyond_m_profile(code) or (not config.has_dsp and decoding.is_dsp(code))

    # Before an instruction runs

    def inspect(self, instruction: Instruction) -> None:
        self._cpu.note_overhead()
        if instruction.it_state and self._cpu.debug.watchpoint_hit:
            self.abort(None)
        if not self._engine.aborted:
            self._inspect(instruction)
        if instruction.it_state and self._engine.aborted:
            self._engine.refuse_accesses()

    def _inspect(self, instruction: Instruction) -> None:
        cpu, address = self._cpu, instruction.address
        if self._unfetchable and not cpu.mpu.allowed(address, self._engine.privileged) & Access.FETCH:
            self.abort(Fault.IACCVIOL)
            return
        is_shown = self.steps.note(address)
        if not self.trace.note(instruction) and not is_shown and address in self._traced:
            self._traced.remove(address)
            self.translator.renew_guards(instruction)
        if address in self.taps:
            self.taps[address](address)
        if address in self.trace.branches.open:
            self.trace.branches.note(instruction)
        if self._concerns_cpu(instruction.code):
            cpu.note_instruction(instruction.code, instruction.it_state)
        elif decoding.may_unmask(instruction.code):
            if cpu.nvic.pending:
                self._engine.pause()
        elif self._guards_by_code(instruction.code) and (fault := self._judge(instruction.code)) is not None:
            self.abort(fault)

    def refuse_block(self, instruction: Instruction) -> None:
        self.abort(Fault.UNDEFINSTR)

    def _judge(self, code: int) -> Fault | None:
        switches = self._switches.value
        if switches & _FPU_RESTRICTED and self._needs_fpu(code):
            is_privileged_only = self._cpu.scs.cpacr >> 20 & 3 == 1
            if not (is_privileged_only and self._engine.privileged):
                return Fault.NOCP
        if self._refusal(code):
            return Fault.UNDEFINSTR
        if self._cpu.config.is_armv6m:
            return None
        if (divisor := decoding.divisor(code)) is not None:
            return Fault.DIVBYZERO if switches & _DIV_0_TRP and not self._value_of(divisor) else None
        if operand := decoding.aligned_operand(code):
            return Fault.UNALIGNED if self._value_of(operand.base) % operand.size else None
        if switches & _UNALIGN_TRP and (operand := decoding.single_operand(code)):
            index = 0 if operand.addend is None else self._value_of(operand.addend) << operand.shift
            if (self._value_of(operand.base) + index + operand.offset) % operand.size:
                return Fault.UNALIGNED
        return None

    def _value_of(self, register: int) -> int:
        """pc counts as 0, since an address that is relative to it starts from a whole word."""
        return int(self._registers[register]) if register < 15 else 0

    # Memory

    def _renew_memory_hooks(self) -> None:
        """While there is any such hook, Unicorn makes every load and store the slow way."""
        uc, hooks = self._engine.unicorn, self._memory_hooks
        had_any = bool(hooks)
        wanted = {each for each in self._denied | self._watched if each[2] is not Access.FETCH}
        for each in hooks.keys() - wanted:
            uc.remove_hook(hooks.pop(each))
        for start, end, access in sorted(wanted - hooks.keys()):
            if (routed := self._cpu.bus.route(start, access)) is not None:
                # Unicorn looks at physical addresses, and only at an access's first byte.
                first, last = max(routed - 7, 0), routed + end - start - 1
                hook = uc.add_hook(_MEMORY_HOOKS[access], self._memory_hook, first, last, start - routed)
                hooks[start, end, access] = hook
        self._must_translate_again |= had_any != bool(hooks)
        self._engine.forget_translations()

    def _on_access(self, uc: int, kind: int, physical: int, size: int, value: int, shift: int) -> None:
        cpu = self._cpu
        cpu.note_overhead()
        access = Access.WRITE if kind == unicorn.UC_MEM_WRITE else Access.READ
        address, privileged = physical + shift, self._engine.privileged
        if cpu.mpu.allowed(address, privileged) & cpu.mpu.allowed(address + size - 1, privileged) & access:
            if not self._engine.aborted and cpu.debug.watches(address, size, access):
                cpu.debug.watchpoint_hit = True
                self._engine.pause()
                self._follow_it_block()
            self._engine.clear_it_state()
            return
        self.abort(Fault.DACCVIOL, address)
        if access is Access.WRITE and physical == behind_window(physical):  # plain RAM
            self._undo.append((address, size, cpu.bus.read(address, size)))
