"""One call of a C function: its arguments in, its result out."""

from __future__ import annotations

from collections.abc import Sequence

from hil.abi import values
from hil.device.calls.callee import Callee
from hil.device.calls.request import Request
from hil.device.control import wire

__tracebackhide__ = True


class Call:
    """A placed request to call `callee`. Whoever makes one closes its request."""

    def __init__(self, callee: Callee, args: Sequence[object]) -> None:
        plan = self._plan = callee.plan
        request = self.request = Request(callee.session, lambda: callee.describe(args))
        arguments = request.arguments
        packed = arguments.for_call(plan, callee.labels, args)
        self._returned = None
        if plan.result_address_offset is not None:
            self._returned = arguments.scratch(
                bytearray(plan.type.result.size), f"{callee.name}(): the result"
            )
        request.place(callee.body_size)
        frame = plan.frame(packed)
        if self._returned is not None and (at := plan.result_address_offset) is not None:
            frame[at : at + 4] = self._returned.address.to_bytes(4, "little")
        self.body = callee.encoded + frame

    def run(self) -> object:
        try:
            return self.result(self.request.run(wire.Op.CALL, self.body, self._plan.result_bytes))
        finally:
            self.request.close()

    def result(self, block: bytes) -> object:
        plan, request = self._plan, self.request
        request.copy_back()
        if self._returned is not None:
            return values.unpack(plan.type.result, bytes(self._returned.data), request.make_pointer)
        if plan.result is None:
            return None
        return values.unpack(plan.type.result, plan.result_value(block), request.make_pointer)
