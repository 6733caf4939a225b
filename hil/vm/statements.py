"""Code for statements. The stack is empty between them.

Alongside the code we follow which variables are certainly assigned, or None where control cannot reach. A
view of a scratch array stops counting as assigned when the array is freed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from hil.abi.values import compatible
from hil.vm import ir
from hil.vm import types as t
from hil.vm.bytecode import Routine, Shown, Site, Slot
from hil.vm.calls import KernelCalls, in_order, positions
from hil.vm.diagnostics import Mistake
from hil.vm.emitter import Emitter, Label, Tables, cell_types
from hil.vm.expressions import Expressions
from hil.vm.inference import STRING, Callee, Held, Types, annotated_type, lane_count, number, scratch_root
from hil.vm.opcodes import Op
from hil.vm.types import Array, Scalar, Type, Vector

Assigned = frozenset[str] | None
Specialise = Callable[[ir.Function, Mapping[str, Callee], Mapping[str, Type]], "Generator"]


def _merge(*paths: Assigned) -> Assigned:
    reached = [path for path in paths if path is not None]
    return frozenset.intersection(*reached) if reached else None


@dataclass
class _Loop:
    again: Label
    end: Label
    scratch_depth: int
    exits: list[Assigned] = field(default_factory=list)


class Generator:
    """One routine: a program, for one choice of kernels and pointer types."""

    def __init__(
        self,
        function: ir.Function,
        parameters: Mapping[str, Type],
        kernels: Mapping[str, Callee],
        tables: Tables,
        specialise: Specialise,
        is_entry: bool,
    ) -> None:
        self.out = Emitter(tables, Site(*(function.source or (function.name, 0, ""))))
        self.written: set[str] = set()
        self._function = function
        self._parameters = {name: type for name, type in parameters.items() if type != t.kernel}
        self._specialise = specialise
        self._types = Types(parameters, kernels)
        self._values = Expressions(self.out, self._types, self._read, self._call)
        self._kernels = KernelCalls(
            self.out, self._types, self._values, lambda a: self.written.update(a.roots)
        )
        self._slots: dict[str, tuple[int, ...]] = {}
        self._assigned: Assigned = frozenset(parameters)
        self._loops: list[_Loop] = []
        self._scratch: list[tuple[Scalar, int, Site]] = []
        self._link = None if is_entry else tables.slot(Slot(f"<return from {function.name}>", t.LINK))
        result = annotated_type(function.result, f"the result of {function.name}")
        if not isinstance(result, Scalar) and result != t.NONE:
            raise Mistake(f"a program returns one number or nothing, not {result}; fill an array parameter")
        self._result = result if isinstance(result, Scalar) else None

    def generate(self) -> None:
        self._types.infer(self._function.body)
        slots = [self.slots(name)[0] for name in self._parameters]
        if self._link is not None:
            self.out.emit(Op.ENTER, None, self._link)
            self.out.set(*slots)
        self._statement(self._function.body)
        if self._assigned is not None:
            if self._result is not None:
                raise Mistake(f"{self._function.name} can reach its end without returning {self._result}")
            self._return(None)

    def routine(self) -> Routine:
        cells = tuple(cell_types(type)[0] for type in self._parameters.values())
        return Routine(self._function.name, self.out.start.index, cells, self._result, self._link)

    def slots(self, name: str) -> tuple[int, ...]:
        if name not in self._slots:
            cells = cell_types(self._types.variables[name])
            names = [name] if len(cells) == 1 else [f"{name}.{index}" for index in range(len(cells))]
            self._slots[name] = tuple(map(self.out.tables.slot, map(Slot, names, cells)))
        return self._slots[name]

    def _read(self, name: str) -> Held:
        type = self._types.of(ir.Var(name))
        if name not in (self._assigned or ()):
            if isinstance(type, Array) and any(root.startswith("<scratch") for root in type.roots):
                raise Mistake(
                    f"{name} may be unassigned here: a scratch array ends with the block that made it"
                )
            raise Mistake(f"{name} may be unassigned here; give it a value on every path")
        return Held(type, self.slots(name))

    def _statement(self, statement: ir.Statement) -> None:
        if not isinstance(statement, ir.Statement):
            raise Mistake(f"expected an IR statement, not {statement!r}")
        if self._assigned is None:
            return
        with self.out.at(statement, variables=self._mentioned(statement)), self.out.temporaries():
            match statement:
                case ir.Sequence(statements):
                    for each in statements:
                        self._statement(each)
                case ir.Assign(name, value):
                    self._assign(name, value)
                case ir.Store():
                    self._store(statement)
                case ir.Evaluate(value):
                    for _ in cell_types(self._values.push(value)):
                        self.out.emit(Op.DROP)
                case ir.If():
                    self._if(statement)
                case ir.While():
                    self._while(statement)
                case ir.For():
                    self._for(statement)
                case ir.Break() | ir.Continue():
                    self._leave_loop(isinstance(statement, ir.Break))
                case ir.Allocate():
                    self._allocate(statement)
                case ir.Attribute(key, value, body):
                    with self.out.at(labels=(*self.out.site.labels, f"{key}={value}")):
                        self._statement(body)
                case ir.Assert():
                    self._assert(statement)
                case ir.Return(value):
                    self._return(value)
                case _:
                    raise Mistake(f"{statement!r} is not a valid statement")

    def _mentioned(self, statement: ir.Statement) -> tuple[Shown, ...]:
        """The numbers that a statement reads, to show if the program stops in it."""
        expressions = [child for child in ir._children(statement) if isinstance(child, ir.Expr)]
        names = [node.name for expr in expressions for node in ir.walk(expr) if isinstance(node, ir.Var)]
        return tuple(
            Shown(name, self.slots(name)[0])
            for name in dict.fromkeys(names)
            if name in (self._assigned or ())
            and name.isidentifier()
            and isinstance(self._types.variables[name], Scalar)
        )

    def _assign(self, name: str, value: ir.Expr) -> None:
        given = self._types.of(value)
        if given == t.NONE:
            number(given)
        cell_types(given)
        type = self._types.variables.setdefault(name, given)
        if not _assignable(given, type, name in self._types.declared):
            raise Mistake(
                f"{name} is {type} elsewhere, and {given} here; a variable has one type, so cast the value "
                "or use another name"
            )
        self._values.push_as(value, type)
        self._bind(name)

    def _bind(self, name: str) -> None:
        self.out.set(*self.slots(name))
        self._assigned = (self._assigned or frozenset()) | {name}

    def _store(self, store: ir.Store) -> None:
        values, index = self._values, store.index
        if not isinstance(target := self._types.of(store.array), Array) or STRING in target.roots:
            raise Mistake(
                f"only an array can be stored into, not {'a string' if isinstance(target, Array) else target}"
            )
        self.written |= target.roots
        if index is None:
            count = lane_count(self._types.of(store.value))
            if count is None:
                return self._fill(store)
            lane_count(target, Vector(t.INT, count))
            index = ir.Ramp(ir.Const(0), ir.Const(1), count)
        count = lane_count(self._types.of(index))
        if count is None:
            values.push_as(store.value, target.element)
            slot = values.hold(store.array).slots[0]
            values.push_index(index)
            return self.out.emit(Op.STORE, target.element, slot)
        # Every lane is computed before any is stored, since the two sides may overlap.
        lanes = [values.shared(lane) for lane in values.lanes(store.value, count)]
        view = values.hold(store.array)
        indices = [values.shared(lane) for lane in values.lanes(index, count)]
        for at, lane in zip(indices, lanes, strict=True):
            self._store(ir.Store(view, at, lane))

    def _fill(self, store: ir.Store) -> None:
        value, view = self._values.shared(store.value), self._values.hold(store.array)
        name = f"<fill {id(store)}>"
        self._types.variables[name] = t.INT
        self._for(
            ir.For(name, ir.Const(0), ir.Length(view), ir.Const(1), ir.Store(view, ir.Var(name), value))
        )

    def _if(self, statement: ir.If) -> None:
        second, end = self.out.label(), self.out.label()
        self._values.branch(statement.condition, False, second)
        before = self._assigned
        self._statement(statement.then)
        first, self._assigned = self._assigned, before
        if statement.otherwise is not None and first is not None:
            self.out.emit(Op.JUMP, None, end)
        self.out.place(second)
        self._statement(statement.otherwise or ir.Sequence())
        self.out.place(end)
        self._assigned = _merge(first, self._assigned)

    def _while(self, statement: ir.While) -> None:
        with self._loop(statement.body) as loop:
            self.out.place(loop.again)
            if not (isinstance(statement.condition, ir.Const) and statement.condition.value == 1):
                self._values.branch(statement.condition, False, loop.end)
                loop.exits.append(self._assigned)
            self._statement(statement.body)
            if self._assigned is not None:
                self.out.emit(Op.JUMP, None, loop.again)

    def _for(self, statement: ir.For) -> None:
        slots = [self.out.tables.slot(Slot(f"<{part}>", t.INT)) for part in ("range", "stop", "step")]
        for bound in (statement.start, statement.stop, statement.step):
            if (type := self._types.scalar(bound)).kind not in "iu":
                raise Mistake(f"a range takes integers, not {type}")
            self._values.push_as(bound, t.INT)
        self.out.set(*slots)
        variable = self._types.variables[statement.name]
        if not isinstance(variable, Scalar) or variable.kind not in "iu":
            raise Mistake(f"{statement.name} is {variable} elsewhere, so it cannot count; use another name")
        with self._loop(statement.body) as loop:
            loop.exits.append(self._assigned)
            top = self.out.label()
            self.out.emit(Op.JUMP, None, loop.again)
            self.out.place(top)
            self._values.convert(t.INT, variable, must_fit=True)
            self._bind(statement.name)
            self._statement(statement.body)
            self.out.place(loop.again)
            self.out.emit(Op.NEXT, None, slots[0])
            self.out.emit(Op.JUMP, None, top)

    @contextmanager
    def _loop(self, body: ir.Statement) -> Iterator[_Loop]:
        self._forget_scratch(body)
        loop = _Loop(self.out.label(), self.out.label(), len(self._scratch))
        self._loops.append(loop)
        yield loop
        self.out.place(loop.end)
        self._loops.pop()
        self._assigned = _merge(*loop.exits)
        self._forget_scratch(body)

    def _leave_loop(self, for_good: bool) -> None:
        if not self._loops:
            raise Mistake("break and continue belong in a loop")
        loop = self._loops[-1]
        self._free(loop.scratch_depth)
        self.out.emit(Op.JUMP, None, loop.end if for_good else loop.again)
        if for_good:
            loop.exits.append(self._assigned)
        self._assigned = None

    def _allocate(self, statement: ir.Allocate) -> None:
        if statement.element not in t.ELEMENTS:
            raise Mistake(f"an array cannot hold {statement.element}")
        slot = self.out.tables.slot(Slot(statement.name, Array(statement.element)))
        self._values.push_index(statement.length)
        self.out.emit(Op.ALLOCATE, statement.element, slot)
        self._assign(statement.name, Held(Array(statement.element), (slot,)))
        self._scratch.append((statement.element, slot, self.out.site))
        self._statement(statement.body)
        if self._assigned is not None:
            self._free(len(self._scratch) - 1)
        self._scratch.pop()
        self._forget_scratch(statement)

    def _free(self, depth: int) -> None:
        for element, slot, site in reversed(self._scratch[depth:]):
            with self.out.at(**site._asdict()):
                self.out.emit(Op.FREE, element, slot)

    def _forget_scratch(self, scope: ir.Statement) -> None:
        roots = {scratch_root(node) for node in ir.walk(scope) if isinstance(node, ir.Allocate)}
        if self._assigned is not None:
            variables = self._types.variables.items()
            self._assigned -= {
                name for name, type in variables if isinstance(type, Array) and type.roots & roots
            }

    def _assert(self, statement: ir.Assert) -> None:
        values, condition = self._values, statement.condition
        shown = list(self.out.site.variables)
        if isinstance(condition, ir.Compare):
            sides = {"left": values.shared(condition.left), "right": values.shared(condition.right)}
            for name, side in sides.items():
                if isinstance(side, Held) and not isinstance(getattr(condition, name), ir.Var):
                    shown.append(Shown(f"the {name} side", side.slots[0]))
            condition = ir.Compare(condition.op, sides["left"], sides["right"])
        holds = self.out.label()
        never = isinstance(condition, ir.Const) and condition.value == 0
        if not never:
            values.branch(condition, True, holds)
        parts = (statement.message,) if isinstance(statement.message, str) else statement.message
        with self.out.at(variables=tuple(shown), message=tuple(map(self._shown, parts))):
            self.out.emit(Op.FAIL)
        self.out.place(holds)
        if never:
            self._assigned = None

    def _shown(self, part: str | ir.Format) -> Shown:
        if isinstance(part, str):
            return Shown(part)
        type = self._types.of(part.value)
        if not isinstance(type, Scalar):
            raise Mistake(f"a message can show numbers, not {type}")
        try:
            format(0.0 if type.kind == "f" else 0, part.spec)
        except ValueError as error:
            raise Mistake(f"{type} cannot be formatted with {part.spec!r}: {error}") from None
        return Shown("", self._values.hold(part.value).slots[0], part.spec)

    def _return(self, value: ir.Expr | None) -> None:
        if self._result is None and value is not None:
            raise Mistake(f"{self._function.name} returns a value; annotate its type, as in `-> hil.i32`")
        if self._result is not None:
            if value is None:
                raise Mistake(f"{self._function.name} must return {self._result}")
            self._values.push_as(value, self._result)
        self._free(0)
        self.out.emit(Op.HALT if self._link is None else Op.RETURN, None, self._link or 0)
        self._assigned = None

    def _call(self, call: ir.Call) -> None:
        function = call.callee
        if not isinstance(function, ir.Function):
            return self._kernels.call(call, function)
        order = positions(call, list(function.parameters), f"{function.name}()")
        arguments = dict(
            zip(function.parameters, in_order(call, order, self._values, self._types), strict=True)
        )
        kernels, given = {}, {}
        for name, argument in arguments.items():
            type = annotated_type(function.parameters[name], name)
            given[name] = self._types.of(argument)
            if type == t.kernel:
                kernels[name] = self._types.callee(argument)
            elif _assignable(given[name], type, declared=True) or _both_integers(given[name], type):
                with self.out.at(message=(Shown(f"{name} of {function.name}()"),)):
                    self._values.push_as(argument, type, exact=True)
            else:
                raise Mistake(f"{name} of {function.name}() is {type}, which does not take {given[name]}")
        callee = self._specialise(function, kernels, {name: a for name, a in given.items() if a == t.pointer})
        for name, type in given.items():
            if name in callee.written and isinstance(type, Array):
                self.written |= type.roots
        self.out.emit(Op.CALL, None, callee.out.start)


def _both_integers(a: Type, b: Type) -> bool:
    return all(isinstance(each, Scalar) and each.kind in "iu" for each in (a, b))


def _assignable(given: Type, type: Type, declared: bool) -> bool:
    """A declared variable widens what it is given. Any other would then compute differently from NumPy."""
    if isinstance(given, Vector) and isinstance(type, Vector) and given.lanes == type.lanes:
        given, type = given.element, type.element
    if not isinstance(given, Scalar) or not isinstance(type, Scalar):
        return given == type
    if t.pointer in (given, type):
        return given == type and (
            not given.target or not type.target or compatible(given.target, type.target)
        )
    return given == type or ((given.weak or declared) and t.promote(given, type) == type)
