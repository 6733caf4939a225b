"""Code for `assert`. The device only stops; the message is made on the host, from the slots named here."""

from __future__ import annotations

from hil.vm import ir
from hil.vm.bytecode import Shown
from hil.vm.diagnostics import Mistake
from hil.vm.emitter import Emitter
from hil.vm.expressions import Expressions
from hil.vm.inference import Held, Types
from hil.vm.opcodes import Op
from hil.vm.types import Scalar


def always_fails(statement: ir.Assert) -> bool:
    return isinstance(statement.condition, ir.Const) and statement.condition.value == 0


def emit_assertion(statement: ir.Assert, out: Emitter, types: Types, values: Expressions) -> None:
    condition, shown = statement.condition, list(out.site.variables)
    if isinstance(condition, ir.Compare):
        written = {"left": condition.left, "right": condition.right}
        sides = {name: values.shared(side) for name, side in written.items()}
        for name, side in sides.items():
            if isinstance(side, Held) and not isinstance(written[name], ir.Var):
                shown += [Shown(f"the {name} side", slot) for slot in side.slots[:1]]
        condition = ir.Compare(condition.op, sides["left"], sides["right"])
    holds = out.label()
    if not always_fails(statement):
        values.branch(condition, True, holds)
    parts = (statement.message,) if isinstance(statement.message, str) else statement.message
    with out.at(variables=tuple(shown), message=tuple(_shown(part, types, values) for part in parts)):
        out.emit(Op.FAIL)
    out.place(holds)


def _shown(part: str | ir.Format, types: Types, values: Expressions) -> Shown:
    if isinstance(part, str):
        return Shown(part)
    type = types.of(part.value)
    if not isinstance(type, Scalar):
        raise Mistake(f"a message can show numbers, not {type}")
    try:
        format(0.0 if type.kind == "f" else 0, part.spec)
    except ValueError as error:
        raise Mistake(f"{type} cannot be formatted with {part.spec!r}: {error}") from None
    return Shown("", values.hold(part.value).slots[0], part.spec)
