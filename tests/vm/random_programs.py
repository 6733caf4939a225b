"""Seeded programs whose text is also plain Python, so that NumPy can run them.

They keep clear of what NumPy leaves undefined or where the device faults: a zero divisor, a float that does
not fit an integer, and the sign of min(0.0, -0.0).
"""

import random

import numpy as np

from hil.vm.types import ELEMENTS, boolean
from tests.vm.helpers import edge_values

TYPES = [type for type in ELEMENTS if type != boolean]
LENGTH = 8


def promoted(a, b):
    return next(type for type in TYPES if type.dtype == np.result_type(a.dtype, b.dtype))


class RandomProgram:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.types = self.random.sample(TYPES, 4)
        self.counters, self.helpers, self.lines, self.names = [], [], [], 0
        self.arrays = {}
        self._helper()
        self.arrays = {f"a{i}": type for i, type in enumerate(self.types)}
        self.variables = {f"v{i}": type for i, type in enumerate(self.types)}
        parameters = [f"{name}: {type}[:]" for name, type in self.arrays.items()]
        parameters += [f"{name}: {type}" for name, type in self.variables.items()]
        self.result = self.random.choice(self.types)
        self.lines += ["@program", f"def main({', '.join(parameters)}) -> {self.result}:"]
        self._block(1, 8, in_loop=False)
        self.lines += [f"    a{i}[0] = v{i}" for i in range(4)] + [f"    return {self.typed(self.result, 3)}"]
        self.source = "\n".join(self.lines) + "\n"

    def arguments(self):
        arrays = [np.array([self._value(type) for _ in range(LENGTH)], type.dtype) for type in self.types]
        return [*arrays, *(self._value(type) for type in self.types)]

    def _value(self, type):
        if self.random.random() < 0.25:
            return self.random.choice(edge_values(type))
        if type.kind == "f":
            return type(self.random.uniform(-1, 1) * 10 ** self.random.randint(-3, 6))
        return type(self.random.getrandbits(self.random.choice([3, 7, 64])) * self.random.choice([1, -1]))

    def _helper(self):
        x, y, result = (self.random.choice(self.types) for _ in range(3))
        self.variables = {"x": x, "y": y}
        self.lines += ["@program", f"def helper(x: {x}, y: {y}) -> {result}:", f"    if {self.condition(1)}:"]
        self.lines += [f"        return {self.typed(result, 2)}", f"    return {self.typed(result, 2)}"]
        self.helpers.append((x, y, result))

    def _name(self, prefix):
        self.names += 1
        return f"{prefix}{self.names}"

    def index(self):
        counters = [f"({counter} + {self.random.randrange(5)}) % {LENGTH}" for counter in self.counters]
        return self.random.choice([*counters, str(self.random.randrange(-LENGTH, LENGTH))])

    def leaf(self):
        name, type = self.random.choice([*self.variables.items(), *self.arrays.items()])
        return (f"{name}[{self.index()}]" if name in self.arrays else name), type

    def typed(self, type, depth):
        text, found = self.expression(depth)
        if found.kind == "f" and type.kind != "f":
            text, _ = self.leaf()
            return f"({type}({text}) if {-100 if type.kind == 'i' else 0} <= {text} < 100 else {type}(3))"
        return text if found == type else f"{type}({text})"

    def condition(self, depth):
        choice = self.random.randrange(6) if depth else 0
        if choice < 3:
            op = self.random.choice(["==", "!=", "<", "<=", ">", ">="])
            return f"{self.expression(depth)[0]} {op} {self.expression(depth)[0]}"
        if choice == 3:
            return f"not {self.expression(depth)[0]}"
        return f"({self.condition(depth - 1)} {'and' if choice == 4 else 'or'} {self.condition(depth - 1)})"

    def expression(self, depth):
        if not depth:
            return self.leaf()
        pick = self.random.choice
        (a, left), (b, right) = self.expression(depth - 1), self.expression(self.random.randrange(depth))
        both = promoted(left, right)
        match self.random.randrange(12):
            case 0:
                return f"({a} {pick('+-*')} {pick([*self.counters, '3', '100'])})", left
            case 1:
                return (
                    f"({a} {pick('+-*/')} {pick(['0.1', '-2.5e-3'])})",
                    left if left.kind == "f" else TYPES[-1],
                )
            case 2:
                return f"({a} {pick(['//', '%'])} ({b} or {right}(5)))", both
            case 3:
                return f"({a} / ({b} or {right}(5)))", both if both.kind == "f" else TYPES[-1]
            case 4 | 5 if both.kind != "f":
                op = pick(["&", "|", "^", "<<", ">>"])
                return (f"({a} {op} {b})" if len(op) == 1 else f"({a} {op} ({b} % 70))"), both
            case 6:
                return f"(np.{pick(['minimum', 'maximum'])}({a}, {b}) + 0)", both
            case 7:
                return f"{pick(['-', 'abs'] if left.kind == 'f' else ['-', 'abs', '~'])}({a})", left
            case 8:
                return f"({a} if {self.condition(depth - 1)} else {self.typed(left, depth - 1)})", left
            case 9:
                type = pick(TYPES)
                return self.typed(type, depth - 1), type
            case 10 if self.helpers:
                x, y, result = pick(self.helpers)
                return f"helper({self.typed(x, depth - 1)}, {self.typed(y, 0)})", result
        return f"({a} {pick('+-*')} {b})", both

    def _block(self, level, count, in_loop):
        arrays = dict(self.arrays)
        for _ in range(count):
            self._statement(level, in_loop)
        self.arrays = arrays

    def _statement(self, level, in_loop):
        def emit(line):
            self.lines.append("    " * level + line)

        pick, below = self.random.choice, self.random.randrange
        array, element = pick(list(self.arrays.items()))
        match below(10 if level < 3 else 6):
            case 0 | 1:
                name, type = pick(list(self.variables.items()))
                emit(f"{name} {pick(['=', '+=', '*='])} {self.typed(type, 2)}")
            case 2 | 3:
                emit(f"{array}[{self.index()}] {pick(['=', '-='])} {self.typed(element, 2)}")
            case 4:
                to, at = below(LENGTH - 3), below(3)
                vector = f"{array}[{at} : {at} + 6 : 2] {pick('+-*')} {self.typed(element, 1)}"
                emit(f"{array}[{to} : {to + 3}] {pick(['=', '+='])} {vector}")
            case 5 if in_loop:
                leave = pick(["break", "continue", "continue", f"return {self.typed(self.result, 1)}"])
                emit(f"if {self.condition(0)} and {self.condition(0)}: {leave}")
            case 5:
                name, type = self._name("t"), pick(self.types)
                emit(f"{name} = np.zeros({LENGTH}, {type})")
                self.arrays[name] = type
            case 6 | 7:
                emit(f"if {self.condition(1)}:")
                self._block(level + 1, 2, in_loop)
                if below(2):
                    emit("else:")
                    self._block(level + 1, 1, in_loop)
            case loop:
                counter = self._name("k")
                if loop == 8:
                    emit(f"for {counter} in range({pick(['4', '1, 9, 3', '5, 0, -2', '0'])}):")
                else:
                    for line in (f"{counter} = 0", f"while {counter} < 3:", f"    {counter} += 1"):
                        emit(line)
                self.counters.append(counter)
                self._block(level + 1, 3, in_loop=True)
                self.counters.pop()
