"""One call of a C function: its arguments in, its result out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hil.abi import values
from hil.abi.conventions import CallPlan
from hil.device import wire
from hil.device.arguments import show
from hil.device.request import Request
from hil.device.session import Session
from hil.errors import ArgumentError

__tracebackhide__ = True


@dataclass(frozen=True)
class Callee:
    """A function and how to call it."""

    name: str
    address: int
    plan: CallPlan
    parameters: tuple[str, ...]  # C's names, or "argument 1" and so on
    labels: tuple[str, ...]  # "f(): x", for messages
    #: `struct hil_callee`
    encoded: bytes
    result_room: int

    @classmethod
    def of(cls, name: str, address: int, plan: CallPlan, machine: str, word_size: int) -> Callee:
        parameters = tuple(p.name or f"#{index + 1}" for index, p in enumerate(plan.type.parameters))
        labels = tuple(f"{name}(): {parameter}" for parameter in parameters)
        encoded = wire.CALLEE[word_size].pack(address, plan.stack_bytes, plan.uses_fp)
        return cls(name, address, plan, parameters, labels, encoded, wire.RESULT_BYTES[machine])

    def bind(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Sequence[object]:
        """The arguments in C's order."""
        names = self.parameters
        if not kwargs and len(args) == len(names):
            return args
        wanted = names[len(args) :]
        if len(args) > len(names):
            problem = f"takes {len(names)} argument(s), and got {len(args)}"
            if self.plan.type.variadic:
                problem += (
                    "; state the types of the further ones: device.kernel(name, 'int(char *, ..., int)')"
                )
        elif unknown := [key for key in kwargs if key not in wanted]:
            problem = (
                f"got {unknown[0]!r} twice" if unknown[0] in names else f"has no parameter {unknown[0]!r}"
            )
        elif missing := [name for name in wanted if name not in kwargs]:
            problem = f"takes {len(names)} argument(s), and is missing {', '.join(missing)}"
        else:
            return [*args, *(kwargs[name] for name in wanted)]
        raise ArgumentError(f"{self.name}() {problem}. Its signature is {self.plan.type.name}")

    def describe(self, args: Sequence[object]) -> str:
        shown = (f"{name}={show(value)}" for name, value in zip(self.parameters, args, strict=False))
        return f"{self.name}({', '.join(shown)})"


class Call:
    """A placed request to call `callee`. Whoever makes one closes its request."""

    def __init__(self, session: Session, callee: Callee, args: Sequence[object]) -> None:
        plan = self._plan = callee.plan
        request = self.request = Request(session, lambda: callee.describe(args))
        arguments = request.arguments
        packed = arguments.for_call(plan, callee.labels, args)
        self._returned = None
        if plan.result_address_offset is not None:
            self._returned = arguments.scratch(
                bytearray(plan.type.result.size), f"{callee.name}(): the result"
            )
        request.place(max(len(callee.encoded) + len(plan.template), callee.result_room))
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
