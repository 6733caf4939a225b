"""Calls from single instructions, which cost the others nothing, and an exact count of instructions.

With two code hooks or more, Unicorn walks their list at every instruction. With one, it compiles a direct
call, by way of a function in its private state. That function is replaced here, so that each instruction is
seen as it is translated, and gets calls of its own. **Nothing else may add a code hook or a block hook.**

Inside an IT block Unicorn compiles no direct call, and calls the hook only for an instruction whose condition
holds. So the IT instruction counts its whole block, and the hook is a stub that looks the address up.
"""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from hil.simulator import decoding
from hil.simulator.bus import PAGE, Access
from hil.simulator.engine import PC
from hil.simulator.stubs import TABLE_LENGTH, Condition, Stubs, host_assembler, table_index

if TYPE_CHECKING:
    from hil.simulator.cpu import Cpu

_Pointer = ctypes.c_void_p
_CodeHook = ctypes.CFUNCTYPE(None, _Pointer, ctypes.c_uint64)

#: Python is asked if all of these hold.
Guard = tuple[Condition, ...]
ALWAYS: Guard = ()


class Instruction(NamedTuple):
    address: int
    code: int
    #: 0 outside an IT block.
    it_state: int

    @property
    def end(self) -> int:
        return self.address + (4 if self.code > 0xFFFF else 2)


def _state_after(code: int, state: int) -> int:
    return code & 0xFF if decoding.is_it(code) else state and decoding.advance(state)


class Inspector(Protocol):
    def begin_block(self, address: int) -> None: ...

    def guards(self, instruction: Instruction) -> tuple[Guard, ...]:
        """While it is translated: when is `inspect` to see it? It may be shown more often."""

    def inspect(self, instruction: Instruction) -> None:
        """Just before it runs."""

    def refuse_block(self, instruction: Instruction) -> None:
        """Just before a block that starts there, and has an IT instruction inside an IT block."""


class Translator:
    def __init__(self, cpu: Cpu, inspector: Inspector) -> None:
        self._cpu = cpu
        self._engine = cpu.engine
        self._inspector = inspector
        self._assembler = host_assembler()
        #: Each instruction that has been translated, as it last was.
        self.instructions: dict[int, Instruction] = {}
        self._ahead: Iterator[Instruction] = iter(())
        self._table = (ctypes.c_size_t * TABLE_LENGTH)()
        self._listed: dict[int, dict[int, tuple[Guard, ...]]] = {}
        self._memory: list[Stubs] = []

        unicorn = self._engine.unicorn
        counter, self._count, self._counts = unicorn.counter_address, unicorn.count, unicorn.counting
        #: The host address of r0, which the others follow.
        self.registers = unicorn.env

        self._callbacks = _CodeHook(self._on_instruction), _CodeHook(self._on_nested_it)
        self._ask, self._refuse = (ctypes.cast(each, _Pointer).value or 0 for each in self._callbacks)
        self._stubs: dict[tuple[Guard, ...], int] = {(): 0, (ALWAYS,): self._ask}
        additions = [self._assembler.add(counter, length) for length in range(5)]
        look_up = self._assembler.look_up(ctypes.addressof(self._table))
        *self._add, in_it_block = self._place([*additions, look_up])
        #: One call for Unicorn's two at each instruction: to count, and to see whether the run is to end.
        self._count_and_check = None
        if unicorn.check_exit:
            stub = self._assembler.count(counter - unicorn.handle, unicorn.count, unicorn.check_exit)
            (self._count_and_check,) = self._place([stub])
        unicorn.choose_calls(self._begin_block, self._next_calls, in_it_block)
        self._engine.retranslate_all()

    def renew_guards(self, instruction: Instruction) -> None:
        """Have the inspector asked about it again. This may be called during a run."""
        if not instruction.it_state:
            self._engine.retranslate_running(instruction.address)
            return
        index = table_index(instruction.address)
        sharers = self._listed.setdefault(index, {})
        sharers[instruction.address] = self._inspector.guards(instruction)
        self._table[index] = self._stub(tuple(sorted({guard for each in sharers.values() for guard in each})))

    def forget(self) -> None:
        """Drop what is known of code that is gone, along with its translations."""
        for index in self._listed:
            self._table[index] = 0
        self._listed.clear()
        self.instructions.clear()
        self._engine.retranslate_all()

    def it_block(self, instruction: Instruction) -> list[Instruction]:
        """The instructions that follow one in its IT block, or that an IT instruction governs."""
        state = _state_after(instruction.code, instruction.it_state)
        return list(itertools.islice(self._decode(instruction.end, state), decoding.it_length(state)))

    def _place(self, code: Sequence[bytes]) -> Sequence[int]:
        self._memory.append(Stubs(code))
        return self._memory[-1].addresses

    def _stub(self, guards: tuple[Guard, ...]) -> int:
        if guards not in self._stubs:
            self._stubs[guards] = self._place([self._assembler.if_any(guards, self._ask)])[0]
        return self._stubs[guards]

    # Translation

    def _decode(self, address: int, state: int) -> Iterator[Instruction]:
        """The instructions from there on, for as long as there is memory."""
        halfwords = self._halfwords(address)
        for code in halfwords:
            if decoding.is_wide(code):
                code = code << 16 | next(halfwords, 0)
            yield Instruction(address, code, state)
            address += 4 if code > 0xFFFF else 2
            state = _state_after(code, state)

    def _halfwords(self, address: int) -> Iterator[int]:
        while (physical := self._cpu.bus.route(address, Access.FETCH)) is not None:
            size = PAGE - address % PAGE
            yield from memoryview(self._engine.uc.mem_read(physical, size)).cast("H")
            address += size

    def _begin_block(self) -> list[int]:
        address, state = self._engine.get(PC), self._engine.it_state()
        self._inspector.begin_block(address)
        self._ahead = self._decode(address, state)
        # Nothing counts or stops inside IT blocks, so a loop that never left them would never end.
        return [self._refuse] if self._take_conditionals(decoding.it_length(state)) else []

    def _next_calls(self) -> list[int]:
        instruction = next(self._ahead)
        self._remember(instruction)
        calls = [self._count]
        if guards := self._inspector.guards(instruction):
            calls.append(self._stub(guards))
        elif self._count_and_check and not decoding.may_access_again(instruction.code):
            calls, self._engine.unicorn.no_exit_request[0] = [self._count_and_check], True
        if decoding.is_it(instruction.code):
            length = decoding.it_length(instruction.code)
            self._take_conditionals(length)
            calls.append(self._add[length])
        return calls

    def _remember(self, instruction: Instruction) -> None:
        address, code, it_state = instruction
        former = self.instructions.get(address, instruction)
        self.instructions[address] = instruction
        # After a jump into an IT block, no translation may stay that has another ITSTATE there.
        is_reentered = former.code == code and former.it_state != it_state
        if is_reentered and (physical := self._cpu.bus.route(address, Access.FETCH)) is not None:
            self._engine.code_changed(physical, 2)

    def _take_conditionals(self, length: int) -> bool:
        """Pass the instructions that Unicorn will not tell of. True if one of them is an IT instruction."""
        nests = False
        for instruction in itertools.islice(self._ahead, PAGE if length else 0):  # no block is longer
            self._remember(instruction)
            self.renew_guards(instruction)
            length -= 1
            if decoding.is_it(instruction.code):
                nests, length = True, decoding.it_length(instruction.code)
            if not length:
                break
        return nests

    # Execution

    def _on_instruction(self, uc: int, address: int) -> None:
        _, count, limit = self._counts
        if count <= limit:  # or else it is not to run
            self._inspector.inspect(self.instructions[address])

    def _on_nested_it(self, uc: int, address: int) -> None:
        self._inspector.refuse_block(self.instructions[address])
