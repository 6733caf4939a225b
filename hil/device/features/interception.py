"""Python in the place of a C function: the arguments become Python values, and the result C's.

Both come and go in the layout of `struct hil_upcall`. The device fills that in for an upcall; at a breakpoint
it is made from the registers.
"""

from __future__ import annotations

import functools
import operator
import struct
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from hil._cstruct import WORD_CODES
from hil.abi import scalars, values
from hil.abi.conventions import Convention
from hil.abi.packer import picker
from hil.abi.plan import CallPlan
from hil.abi.signature import parse_type
from hil.backends.base import DebugDevice
from hil.device import wire
from hil.device.boot import Boot
from hil.device.execution.upcalls import Answerer, Upcall
from hil.device.values.arguments import lasting_address
from hil.device.values.views import found_on
from hil.errors import ArgumentError
from hil.symbols.types import CType, FunctionType, IntType, Parameter, PointerType

__tracebackhide__ = True

#: As a result: all bits zero, whatever the type.
ZERO = object()
_from_bytes = int.from_bytes  # which is slow to look up


class _Layout:
    """Where the arguments and the result of one function type lie in a record."""

    def __init__(self, convention: Convention, plan: CallPlan) -> None:
        word = convention.word_size
        self.header = wire.UPCALL[word]
        start = self.header.size
        self.frame = slice(start, start + len(plan.template) - plan.stack_bytes)
        fp = convention.fp_registers if plan.uses_fp else ()
        #: The bytes of each register.
        self.registers = _consecutive(convention.core_registers, start, word) | _consecutive(
            fp, self.frame.stop - len(fp) * convention.fp_register_size, convention.fp_register_size
        )
        code, sp_at = WORD_CODES[word], word * wire.UPCALL_SP
        core = f"<{sp_at}x{code}{start - sp_at - word}x{len(convention.core_registers)}{code}"
        self.pack_core = struct.Struct(core).pack_into
        self.pick_core = operator.itemgetter("sp", *convention.core_registers)
        size = convention.fp_register_size
        self.fp_fields = [(name, self.registers[name], size, (1 << 8 * size) - 1) for name in fp]
        self.action = wire.Action.RETURN
        #: Those that carry the result, with their bytes in the result block. A caller may rely on the others.
        self.results: dict[str, slice] = {}
        if plan.result_address_offset is not None:
            self.results = {convention.result_core_registers[0]: slice(0, word)}
        elif plan.result is not None:
            block = _consecutive(convention.result_core_registers, 0, word)
            block |= _consecutive(
                convention.result_fp_registers, len(block) * word, convention.fp_register_size
            )
            self.results = {
                name: span
                for name, span in block.items()
                if any(span.start - p.size < p.frame_offset < span.stop for p in plan.result.pieces)
            }
            if not self.results.keys().isdisjoint(fp):
                self.action = wire.Action.RETURN_FP
        self.unpack_scalars = _scalars_reader(plan, word)
        self.pointers = [
            (i, slot.type) for i, slot in enumerate(plan.slots) if isinstance(slot.type, PointerType)
        ]
        #: The values of a plain integer result, which then needs only `mask`.
        self.integers, self.mask = range(0), 0
        result = plan.result
        if result and isinstance(result.type, IntType) and len(self.results) == 1 and not result.type.bits:
            bits = 1 if result.type.is_bool else 8 * result.type.size
            least = -(1 << bits - 1) if result.type.signed and not result.type.is_bool else 0
            self.integers = range(least, least + (1 << bits))
            self.mask = (1 << 8 * max(result.type.size, result.widen_to)) - 1
            self.integer_offset = self.registers[next(iter(self.results))].start
            self.pack_integer = struct.Struct(f"<{code}").pack_into


_layout_of = functools.lru_cache(maxsize=1024)(_Layout)


def _consecutive(names: Sequence[str], start: int, size: int) -> dict[str, slice]:
    return {name: slice(start + n * size, start + (n + 1) * size) for n, name in enumerate(names)}


def _scalars_reader(plan: CallPlan, word: int) -> Callable[[bytearray], Sequence[Any]] | None:
    """Reads all the arguments from a frame in one step, if each is a plain number or an address."""
    fields = []
    for index, slot in enumerate(plan.slots):
        code = WORD_CODES[word] if isinstance(slot.type, PointerType) else scalars.struct_code(slot.type)
        if code is None or slot.indirect or len(slot.pieces) != 1:
            return None
        fields.append((slot.pieces[0].frame_offset, code, index))
    layout, order = "<", []
    for offset, code, index in sorted(fields):
        layout += f"{offset - struct.calcsize(layout)}x{code}"
        order.append(index)
    unpack = struct.Struct(layout).unpack_from
    if order == sorted(order):
        return unpack
    pick = picker([order.index(index) for index in range(len(order))])
    return lambda frame: pick(unpack(frame))


class Interception(Answerer):
    """`function` answers the calls of a C function of that type. `what` names it for messages."""

    def __init__(self, boot: Boot, what: str, ctype: FunctionType, function: Callable[..., object]) -> None:
        self._boot, self._what, self._function = boot, f"the result of {what}", function
        self._plan = plan = boot.firmware.plan(ctype)
        self._convention = boot.firmware.convention
        self._layout = _layout_of(self._convention, plan)
        self._make_pointer = found_on(boot)
        self._returning_names = ["sp", *filter(None, [boot.target.arch.registers.link])]
        self._names = (*self._returning_names, *self._layout.registers)
        self._arch, self._read_memory = boot.target.arch, boot.memory.read
        self._shorten_stops = boot.executor.backend.capabilities.shorten_stops
        self.uses_fp = plan.uses_fp

    def __call__(self) -> None:
        if (stopwatch := self._boot.stopwatch) is None:
            self._answer_at_stop()
        else:
            with stopwatch.interrupted():
                self._answer_at_stop()

    def answer(self, upcall: Upcall) -> None:
        boot = self._boot
        if boot.stopwatch is None:
            self._run(upcall.record)
        else:
            with boot.stopwatch.interrupted():
                self._run(upcall.record)
        if not boot.executor.can_return(upcall):
            with boot.executor.at_stop() as debug:
                returning = self._plan_return(debug.read_registers(self._returning_names))
                self._return_from_stop(debug, returning, upcall.record)

    def _answer_at_stop(self) -> None:
        executor, layout = self._boot.executor, self._layout
        debug = executor.debug
        assert debug is not None
        registers = debug.read_registers(self._names)
        record = bytearray(wire.UPCALL_SIZE)
        layout.pack_core(record, 0, *layout.pick_core(registers))
        if self.uses_fp:
            for name, span, size, mask in layout.fp_fields:
                record[span] = (registers[name] & mask).to_bytes(size, "little")
        returning = self._plan_return(registers)
        self._run(record)
        executor.at_stop()  # the function may have made calls of its own
        self._return_from_stop(debug, returning, record)

    def _run(self, record: bytearray) -> None:
        """Call the function with the record's arguments, and put its result there."""
        boot, plan, layout = self._boot, self._plan, self._layout
        args, frame = self._read(record)
        try:  # `call_user`, without its cost
            result = self._function(*args)
        except BaseException as error:
            boot.current.lock.expect(error)
            raise
        if boot.ended:  # the function may have swallowed a crash
            boot.check()
        if type(result) is int and result in layout.integers:
            layout.pack_integer(record, layout.integer_offset, result & layout.mask)
        elif plan.type.result.size:
            block = self._deliver(result, frame)
            for name, span in layout.results.items():
                record[layout.registers[name]] = block[span]
        record[0] = layout.action

    def _read(self, record: bytearray) -> tuple[Sequence[Any], bytearray]:
        """The arguments, and the frame that they are in."""
        plan, layout = self._plan, self._layout
        frame = record[layout.frame]
        if plan.stack_bytes:
            first = layout.header.unpack_from(record)[wire.UPCALL_SP] + self._convention.stack_offset
            frame += self._boot.memory.read(first, plan.stack_bytes)
        if (unpack := layout.unpack_scalars) is None:
            return self._arguments(frame), frame
        args = unpack(frame)
        if layout.pointers:
            args = list(args)
            for index, ctype in layout.pointers:
                args[index] = self._make_pointer(args[index], ctype)
        return args, frame

    def _arguments(self, frame: bytearray) -> Sequence[Any]:
        found = []
        for slot, data in zip(self._plan.slots, self._plan.arguments(frame), strict=True):
            if slot.indirect:
                data = self._boot.memory.read(int.from_bytes(data, "little"), slot.type.size)
            found.append(values.unpack(slot.type, data, self._make_pointer))
        return found

    def _deliver(self, result: object, frame: bytearray) -> bytes:
        """Store the result if it travels in memory. Gives the result block."""
        plan, boot = self._plan, self._boot
        ctype = plan.type.result
        if result is None and not isinstance(ctype, PointerType):
            raise ArgumentError(f"{self._what} is None, but C expects {ctype}; return a value")

        def on_pointer(pointer: PointerType, value: object, place: str, offset: int) -> int:
            is_handle = type(value) is int and not pointer.target.size and 0 <= value < 1 << 8 * pointer.size
            if is_handle and not isinstance(pointer.target, FunctionType):  # C cannot follow it
                return cast(int, value)
            return lasting_address(boot, pointer, value, place)

        is_zero = result is ZERO or _is_unset(result, ctype)
        data = bytes(ctype.size) if is_zero else values.pack(ctype, result, self._what, on_pointer)
        if plan.result_address_offset is None:
            return plan.result_block(data)
        address = bytes(frame[plan.result_address_offset :][: self._convention.word_size])
        boot.memory.write(int.from_bytes(address, "little"), data)
        return address

    def _plan_return(self, registers: Mapping[str, int]) -> dict[str, int]:
        """The registers that the function's own return would change."""
        if changes := self._arch.return_registers(self._read_memory, registers):
            return changes
        boot = self._boot
        boot.install_runtime()  # only a real instruction returns from an exception
        return {"pc": boot.executor.workspace.address_of("hil_nothing")}

    def _return_from_stop(self, debug: DebugDevice, returning: dict[str, int], record: bytearray) -> None:
        places = self._layout.registers
        for name in self._layout.results:
            returning[name] = _from_bytes(record[places[name]], "little")
        debug.write_registers(returning)
        if self._shorten_stops is not None:
            self._shorten_stops(True)


class VariadicInterception(Interception):
    """One that learns the types of the further arguments from the fixed ones, as printf does."""

    def __init__(
        self,
        boot: Boot,
        what: str,
        ctype: FunctionType,
        function: Callable[..., object],
        further_types: Callable[[Sequence[Any]], tuple[str, ...]],
    ) -> None:
        self._type, self._further_types = ctype, further_types
        # With a double, the record has the FP registers wherever further arguments may come in them.
        super().__init__(boot, what, _extended(ctype, ("double",), boot.target.arch.machine), function)

    def _read(self, record: bytearray) -> tuple[Sequence[Any], bytearray]:
        def read_as(further: tuple[str, ...]) -> tuple[Sequence[Any], bytearray]:
            ctype = _extended(self._type, further, self._boot.target.arch.machine)
            return Interception(self._boot, self._what, ctype, self._function)._read(record)

        return read_as(self._further_types(read_as(())[0]))


@functools.lru_cache(maxsize=1024)
def _extended(ctype: FunctionType, further: tuple[str, ...], machine: str) -> FunctionType:
    extra = (Parameter(None, parse_type(text, machine, lambda name: None)) for text in further)
    return replace(ctype, parameters=(*ctype.parameters, *extra))


def _is_unset(result: object, ctype: CType) -> bool:
    """Whether a `unittest.mock.Mock` with no `return_value` made it up. A `MagicMock`'s would pass for 1."""
    module = sys.modules.get("unittest.mock")
    is_callback = isinstance(ctype, PointerType) and isinstance(ctype.target, FunctionType)
    return module is not None and isinstance(result, module.NonCallableMock) and not is_callback
