"""Every operator and cast against NumPy, on the interpreter under ASan and UBSan."""

import operator
import random

import numpy as np
import pytest

import hil
from hil.vm import Program, ir
from hil.vm.types import ELEMENTS, boolean
from tests.vm.helpers import (
    UFUNCS,
    all_pairs,
    assert_as_numpy,
    assert_same,
    check_operator,
    edge_values,
    elementwise,
)
from tests.vm.random_programs import RandomProgram

MIXED = [
    (hil.i8, hil.u8),
    (hil.u32, hil.i16),
    (hil.i64, hil.u64),
    (hil.u64, hil.i8),
    (hil.i16, hil.f32),
    (hil.f32, hil.i32),
    (hil.u64, hil.f64),
    (hil.f64, hil.f32),
    (boolean, hil.u8),
    (hil.f32, boolean),
]


@pytest.mark.parametrize(("left", "right"), [(type, type) for type in ELEMENTS] + MIXED, ids=repr)
def test_binary_operators(native, left, right):
    for op in UFUNCS:
        check_operator(native, op, *all_pairs(left, right))


@pytest.mark.parametrize("type", [hil.f32, hil.f64], ids=repr)
def test_floats_of_any_bits(native, type):
    rng = np.random.default_rng(1)
    a, b = np.frombuffer(bytearray(rng.bytes(2 * 2000 * type.size)), type.dtype).reshape(2, -1)
    near = (rng.normal(size=(2, 2000)) * 10.0 ** rng.integers(-4, 9, (2, 2000))).astype(type.dtype)
    for op in ["+", "-", "*", "/", "//", "%"]:
        check_operator(native, op, np.append(a, near[0]), np.append(b, near[1]))


@pytest.mark.parametrize("type", ELEMENTS, ids=repr)
def test_casts(native, type):
    for to in ELEMENTS:
        values = edge_values(type)
        if type.kind == "f" and to.kind in "iu":
            info = np.iinfo(to.dtype)
            values = values[[np.isfinite(x) and info.min <= int(x) <= info.max for x in values]]
        actual = np.zeros(len(values), to.dtype)
        native.run_program(elementwise(lambda x, to=to: ir.Cast(to, x), [type], to), values, actual)
        with np.errstate(over="ignore"):
            assert_same(actual, values.astype(to.dtype), f"{type} to {to}")


@pytest.mark.parametrize(
    ("type", "value"),
    [(hil.i8, 128.0), (hil.u8, -1.0), (hil.i64, 2.0**63), (hil.u64, 2.0**64), (hil.i32, np.nan)],
    ids=repr,
)
def test_a_float_that_does_not_fit_is_a_fault(native, type, value):
    program = elementwise(lambda x: ir.Cast(type, x), [hil.f64], type)
    with pytest.raises(hil.DeviceFault, match=f"does not fit {type}"):
        native.run_program(program, np.array([value]), np.zeros(1, type.dtype))


@pytest.mark.parametrize("type", [type for type in ELEMENTS if type != boolean], ids=repr)
def test_unary_operators(native, type):
    values = edge_values(type)
    for op, ufunc in {
        "-": np.negative,
        "abs": np.abs,
        "~": np.positive if type.kind == "f" else np.invert,
    }.items():
        op = "+" if ufunc is np.positive else op
        actual = np.zeros_like(values)
        native.run_program(elementwise(lambda x, op=op: ir.Unary(op, x), [type], type), values, actual)
        assert_same(actual, ufunc(values), f"{op} {type}")


PYTHON = {"+": "add", "-": "sub", "*": "mul", "//": "floordiv", "%": "mod", "<<": "lshift", ">>": "rshift"}


@pytest.mark.parametrize("op", PYTHON)
def test_a_plain_int_is_exact_or_faults(native, op):
    a, b = (ir.Cast(hil.vm.types.INT, ir.Var(name)) for name in "ab")
    program = Program(ir.Function("f", {"a": hil.i64, "b": hil.i64}, hil.i64, ir.Return(ir.Binary(op, a, b))))
    values = [0, 1, -1, 2, 62, 63, 64, 2**31, -(2**32), 3037000500, 2**62, -(2**62), 2**63 - 1, -(2**63)]
    for x in values:
        for y in values:
            try:
                expected = getattr(operator, PYTHON[op])(x, min(y, 200) if op == "<<" else y)
            except (ZeroDivisionError, ValueError):
                expected = 2**63
            if -(2**63) <= expected < 2**63:
                assert native.run_program(program, x, y) == expected, (x, y)
            else:
                with pytest.raises(hil.DeviceFault, match="overflows|division by zero|negative shift"):
                    native.run_program(program, x, y)


def test_ranges_are_pythons(native):
    source = """
        @program
        def walk(start: i64, stop: i64, step: i64) -> u64:
            trace = u64(1)
            for i in range(start, stop, step):
                trace = trace * 31 + u64(i)
            return trace
    """
    rng, top = random.Random(2), 2**63 - 1
    small = [(rng.randint(-9, 9), rng.randint(-9, 9), rng.choice([-3, -1, 1, 2])) for _ in range(20)]
    for bounds in [*small, (top - 3, top, 2), (-top, -top - 1, -5), (-top, top, top)]:
        assert_as_numpy(native, source, *bounds)


@pytest.mark.parametrize("first", range(0, 60, 20))
def test_random_programs(native, first):
    for seed in range(first, first + 20):
        program = RandomProgram(seed)
        assert_as_numpy(native, program.source, *program.arguments())
