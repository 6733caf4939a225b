"""A copy of the core on which code is tried out, with intervals for values. It leaves the chip as it is."""

from __future__ import annotations

import copy
from collections.abc import Container
from typing import TYPE_CHECKING, Protocol

from hil.simulator import decoding, engine
from hil.simulator.polling import intervals
from hil.simulator.polling.instructions import (
    LR,
    SP,
    SPECIAL,
    C,
    N,
    Obscure,
    Undecided,
    V,
    Z,
    decode,
)
from hil.simulator.polling.intervals import Value

if TYPE_CHECKING:
    from hil.simulator.chip import Chip

#: A handler is tried on a stack of its own, where no chip has memory.
HANDLER_STACK = range(0xFFFE0000, 0xFFFF0000)
_EXC_RETURN = (0xFFFFFFA0, 0xFFFFFFFD)
#: A byte of memory: a number, or else the value of which it is a part, its place in that, and that's size.
_Byte = int | tuple[Value, int, int]
_UNKNOWN_BYTE = (None, 0, 1)
#: The pc and sp of each instruction, which is one cycle also where an IT block passes it over.
Path = list[tuple[int, Value]]


class Registers(Protocol):
    """What a machine has in place of the peripherals. Both may raise `Obscure`."""

    def read(self, address: int, size: int) -> Value: ...

    def write(self, address: int, size: int, value: Value) -> None: ...


class Machine:
    def __init__(self, chip: Chip, peripherals: Registers) -> None:
        """It starts where the core stands."""
        get = chip.cpu.engine.get
        xpsr = get(engine.XPSR)
        self.chip, self.peripherals = chip, peripherals
        self.pc = get(engine.PC)
        self.it = chip.cpu.engine.it_state()
        self.registers: list[Value] = [get(register) for register in engine.R]
        self.registers[15] = 0
        self.registers += [xpsr >> flag & 1 for flag in (31, 30, 29, 28)]
        self.registers += [get(getattr(engine, name.upper())) for name in SPECIAL]
        self.stored: dict[int, _Byte] = {}
        #: The bytes that somebody else may change at any time.
        self.volatile: Container[int] = ()
        #: The address and size of each load from RAM, and where whole words are stored. Copies share them.
        self.loaded: set[tuple[int, int]] = set()
        self.words: set[int] = set()
        #: If it is set: the operands of all arithmetic and comparisons.
        self.operands: set[Value] | None = None
        #: The return addresses of the calls that it has entered, and of those that it has left.
        self.entered: tuple[int, ...] = ()
        self.left: tuple[int, ...] = ()
        self.has_returned = self.may_unmask = False
        #: How to take the next condition that may go either way.
        self.assumption: bool | None = None

    def copy(self) -> Machine:
        twin = copy.copy(self)
        twin.registers, twin.stored = self.registers.copy(), self.stored.copy()
        return twin

    def enter_handler(self, number: int) -> None:
        """Start anew in the handler of an exception, which may have come at any time."""
        self.registers = [None] * len(self.registers)
        self.registers[SP], self.registers[LR] = HANDLER_STACK.stop, _EXC_RETURN
        self.it = 0
        self.jump(self.load(self.chip.cpu.scs.vtor + 4 * number, 4))

    @property
    def place(self) -> tuple[object, ...]:
        """Equal each time round a loop, also where that calls one function twice."""
        return self.pc, self.it, self.entered, self.left

    def step(self) -> None:
        """Raises `Undecided` with nothing changed, or `Obscure`."""
        pc, it = self.pc, self.it
        found = self.chip.memory_at(pc, 4)
        if found is None:
            raise Obscure
        size, run = decode(found[0].get(found[1], 4), pc, bool(it))
        is_run = not it or self.holds(it >> 4)
        self.pc = pc + size
        if it:
            self.it = decoding.advance(it)
        if is_run:
            try:
                run(self)
            except Undecided:
                self.pc, self.it = pc, it
                raise

    def holds(self, condition: int) -> bool:
        if condition >= 14:
            return True
        flags, kind = self.registers, condition >> 1
        if kind < 4:
            truth = flags[(Z, C, N, V)[kind]]
        else:
            truth = flags[C] if kind == 4 else intervals.is_zero(intervals.differing(flags[N], flags[V]))
            if kind != 5 and truth != 0 and flags[Z] != 0:
                truth = 0 if flags[Z] == 1 else None
        return self.decide(truth) != bool(condition & 1)

    def decide(self, truth: Value) -> bool:
        if isinstance(truth, int):
            return bool(truth)
        if self.assumption is None:
            raise Undecided
        assumed, self.assumption = self.assumption, None
        return assumed

    # Branches

    def jump(self, target: Value) -> None:
        if target == _EXC_RETURN or (isinstance(target, int) and target >= _EXC_RETURN[0]):
            self.has_returned = True
        elif isinstance(target, int) and target & 1:
            self.pc = target - 1
        else:
            raise Obscure

    def call(self, target: Value) -> None:
        back = self.pc
        self.jump(target)
        self.registers[LR] = back | 1
        if not self.entered and self.left[-1:] == (back,):
            self.left = self.left[:-1]
        else:
            self.entered += (back,)

    def leave(self, target: Value) -> None:
        self.jump(target)
        if not self.entered:
            self.left += (self.pc,)
        elif self.entered[-1] == self.pc:
            self.entered = self.entered[:-1]

    # Memory

    def load(self, address: Value, size: int) -> Value:
        if not isinstance(address, int):
            raise Obscure
        if address not in HANDLER_STACK:
            found = self.chip.memory_at(address, size)
            if found is None:
                return self.peripherals.read(address, size)
            memory, address = found
            if memory.is_flash:
                return int.from_bytes(memory.get(address, size), "little")
            self.loaded.add((address, size))
        span = range(address, address + size)
        if self.volatile and any(at in self.volatile for at in span):
            return None
        parts = [self._byte(at) for at in span]
        numbers = [part for part in parts if isinstance(part, int)]
        if len(numbers) == size:
            return int.from_bytes(numbers, "little")
        first = parts[0]
        if isinstance(first, tuple) and parts == [(first[0], index, size) for index in range(size)]:
            return first[0]
        return None

    def store(self, address: Value, size: int, value: Value) -> None:
        if not isinstance(address, int):
            raise Obscure
        if address not in HANDLER_STACK:
            found = self.chip.memory_at(address, size)
            if found is None:
                self.peripherals.write(address, size, value)
                return
            memory, address = found
            if memory.is_flash:
                raise Obscure
        if size < 4:
            value = intervals.field(value, 0, 8 * size)
        elif not address % 4:
            self.words.add(address)
        for index in range(size):
            part = value >> 8 * index & 0xFF if isinstance(value, int) else (value, index, size)
            self.stored[address + index] = _UNKNOWN_BYTE if value is None else part

    def cell(self, place: int) -> Value:
        """A register, by its place in `registers`; or the word at an address."""
        return self.registers[place] if place < len(self.registers) else self.load(place, 4)

    def set_cell(self, place: int, value: Value) -> None:
        if place < len(self.registers):
            self.registers[place] = value
        else:
            self.store(place, 4, value)

    def _byte(self, address: int) -> _Byte:
        if (part := self.stored.get(address)) is not None:
            return part
        found = self.chip.memory_at(address)
        return _UNKNOWN_BYTE if found is None else found[0].cells[found[1] - found[0].origin]

    # States

    def has_state_of(self, other: Machine) -> bool:
        return self.registers == other.registers and all(
            self._byte(at) == other._byte(at) for at in self.stored.keys() | other.stored.keys()
        )

    @property
    def has_unknowns(self) -> bool:
        return None in self.registers or _UNKNOWN_BYTE in self.stored.values()

    def widen(self, other: Machine) -> bool:
        """Forget all in which the other's state differs. Whether there was anything to forget."""
        registers = [a if a == b else None for a, b in zip(self.registers, other.registers, strict=True)]
        touched = self.stored.keys() | other.stored.keys()
        cells = [at for at in touched if self._byte(at) not in (other._byte(at), _UNKNOWN_BYTE)]
        has_changed = registers != self.registers or bool(cells)
        self.registers = registers
        self.stored.update(dict.fromkeys(cells, _UNKNOWN_BYTE))
        return has_changed

    def turn(self, most_steps: int) -> tuple[Machine, Path]:
        """A copy that has gone on until it is back at this place, and the way that it took."""
        end, place, path = self.copy(), self.place, []
        for _ in range(most_steps):
            path.append((end.pc, end.registers[SP]))
            end.step()
            if end.has_returned:
                break
            if end.pc == self.pc and end.place == place:
                return end, path
        raise Obscure

    def circle(self, most_steps: int) -> tuple[Machine, Path]:
        """Widen this state until it stands for the start of every turn, and give what `turn` then does.

        No branch has been undecided, so the loop takes that one path for as long as its inputs are as given.
        """
        while True:
            end, path = self.turn(most_steps)
            if not self.widen(end):
                return end, path
