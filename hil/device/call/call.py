"""One call of a C function: its arguments in, its result out.

Working out a request costs several times as much as running it. So the boot keeps a `Call` that has ended
well, and the next one with arguments of the same kinds only fills in its values.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hil.abi import values as c_values
from hil.device import wire
from hil.device.boot import Boot
from hil.device.call.callee import Callee
from hil.device.call.request import Request
from hil.device.call.shapes import Arrangement, Shapes
from hil.device.execution.lifetime import SupportsCheck
from hil.device.values.arguments import Arguments
from hil.device.values.staging import Staged

__tracebackhide__ = True

_CALL = int(wire.Op.CALL)
_MOST_KEPT = 1024


def place_call(boot: Boot, callee: Callee, args: Sequence[object]) -> Call:
    """A placed request to call `callee`, with arguments in C's order. Whoever gets one closes it."""
    kept = boot.kept_calls
    call: Call | None = kept.get(typing := (callee, *map(type, args)))
    if call is not None and call.repeat(args):
        return call
    if not (shapes := callee.shapes(args)).can_repeat:
        return Call(boot, callee, shapes, args)
    call = kept.get(sizing := (shapes, *shapes.sizes(args)))
    if call is None or not call.repeat(args):
        call = Call(boot, callee, shapes, args)
    if call.arrangement is not None:
        if len(kept) >= _MOST_KEPT:
            kept.clear()
        kept[typing] = kept[sizing] = call
    return call


class Call(Request):
    __slots__ = ("_args", "_callee", "_is_idle", "_passed", "_result_offset", "_shapes", "arrangement")

    def __init__(self, boot: Boot, callee: Callee, shapes: Shapes, args: Sequence[object]) -> None:
        super().__init__(boot)
        self.op, self._callee, self._shapes, self._args = _CALL, callee, shapes, args
        #: Whether it has ended well, and so may be repeated.
        self._is_idle = False
        #: The references that it was last given, each with its index, lifetime and address, if those hold.
        self._passed: Sequence[tuple[int, object, SupportsCheck, int]] | None = None
        values: list[Any] = [*args]
        if not shapes.are_numbers:
            for index, slot, what in shapes.packer.converted:
                values[index] = self.arguments.convert(slot, values[index], what)
            values += self._add_result(self.arguments)
        self.place(shapes.body_size)
        self._result_offset = int(values[-1]) - self.address if shapes.returns_in_memory else 0
        #: None if it cannot be repeated.
        self.arrangement = Arrangement.of(shapes, self.layout, self.pieces, values)
        try:
            self.body = shapes.packer.pack(values)
        except BaseException:
            self.close()
            raise

    def repeat(self, args: Sequence[object]) -> bool:
        """Place it again, for arguments of the same Python types. False if it is busy, or does not fit."""
        shapes = self._shapes
        if not self._is_idle or self.guard_bytes != self._current.test.guard_bytes:
            return False
        values: Any = args
        if not shapes.are_numbers and not (self.arrangement and self.arrangement.fits(values := [*args])):
            return False
        self._is_idle = False
        self._args = args
        if self._current.block is not None:
            self.boot.check_stopped()
        self._operation.begin_operation()
        if values is args:
            self.take_room(self.layout.table_offset)
        else:
            self._fill(values)
        try:
            self.body = shapes.packer.pack(values)
        except BaseException:
            self.close()
            raise
        return True

    def describe(self) -> str:
        return self._callee.describe(self._args)

    @property
    def entry(self) -> int:
        return self._callee.entry

    def make(self) -> object:
        """Run it to its end, and give the result."""
        try:
            result = self.result(self.submit(self._shapes.reply_size))
        finally:
            self.close()
        if self.meter is None:
            self._args = ()
            self._is_idle = True
            if not self._shapes.are_numbers:
                self.drop_arguments()
        return result

    def result(self, reply: bytes) -> object:
        if self.tail:
            content, start = self.copy_back()
            if self._result_offset:
                start += self._result_offset
                reply = content[start : start + self._shapes.result_size]
        if self._shapes.unpack_number is not None:
            return self._shapes.unpack_number(reply)[0]
        return self._shapes.read_result(reply, self.make_pointer)

    @property
    def pieces(self) -> Sequence[Staged]:
        """A repeated call works them out only if it must name one."""
        if self._arguments is None and self.tail:
            self._arguments = Arguments(self.boot)
            for index, slot, what in self._shapes.packer.converted:
                if index in self._shapes.arrays:
                    self._arguments.convert(slot, self._args[index], what)
            self._add_result(self._arguments)
            self._locate(self._arguments.pieces)
        return super().pieces

    def _fill(self, values: list[Any]) -> None:
        """Convert and place the arguments, as the first call has."""
        shapes, arrangement = self._shapes, self.arrangement
        assert arrangement is not None
        if shapes.by_value:
            for index, ctype, what in shapes.by_value:
                values[index] = c_values.pack(ctype, values[index], what, _no_pointers)
        if shapes.references:
            self._refer(values)
        self.occupy(tail := [*arrangement.tail])
        address = self.address
        if arrangement.inputs:
            self.arrays = [*values]
            self.outputs = arrangement.outputs
            for index, part, offset in arrangement.inputs:
                tail[part] = values[index].tobytes()
                values[index] = address + offset
        if self._result_offset:
            values.append(address + self._result_offset)

    def _refer(self, values: list[Any]) -> None:
        """Put addresses in the place of references. Mostly they are the last call's, and need no check."""
        if (passed := self._passed) is not None:
            for index, reference, lifetime, address in passed:
                if values[index] is not reference:
                    break
                lifetime.check()
                values[index] = address
            else:
                return
        self._passed, passed, references, is_direct = None, [], [], True
        for index, ctype, what in self._shapes.references:
            value: Any = self._args[index]
            values[index] = address = 0 if value is None else value._address_as(self.boot, ctype, what)
            passed.append((index, value, self.boot if value is None else value._lifetime, address))
            if value is not None:
                references.append((value, what, ctype.target.const))
                is_direct &= value._suits(ctype.target)  # a virtual base may move
        self.refer_to(references)
        self._passed = passed if is_direct else None

    def _add_result(self, arguments: Arguments) -> list[Staged]:
        """Memory for a result that does not come back in registers."""
        if not self._shapes.returns_in_memory:
            return []
        return [arguments.scratch(bytearray(self._shapes.result_size), f"{self._callee.name}(): the result")]


def _no_pointers(*args: object) -> int:
    raise AssertionError
