"""Programs from text, and NumPy as their reference."""

import contextlib
import itertools
import linecache
import textwrap

import numpy as np
import pytest

import hil
from hil.vm import Program, ir
from hil.vm.types import ELEMENTS, boolean

_numbers = itertools.count()


def define(source, decorator=hil.program, **names):
    """The last function of `source`, in which `@program` stands for `decorator`."""
    source, file = textwrap.dedent(source).lstrip("\n"), f"program{next(_numbers)}.py"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    namespace = {"hil": hil, "np": np, "program": decorator, **{t.name: t for t in ELEMENTS if t != boolean}}
    namespace |= names
    exec(compile(source, file, "exec"), namespace)
    return list(namespace.values())[-1]


def assert_same(actual, expected, context, *inputs):
    """Bit for bit, except that all NaNs are alike."""
    actual, expected = np.atleast_1d(actual), np.atleast_1d(expected)
    assert actual.dtype == expected.dtype, context
    same = actual == expected
    if actual.dtype.kind == "f":
        same = (same & (np.signbit(actual) == np.signbit(expected))) | (np.isnan(actual) & np.isnan(expected))
    for at in np.flatnonzero(~same):
        raise AssertionError(f"{context}\n[{at}] {[x[at] for x in inputs]}: {actual[at]}, not {expected[at]}")


@contextlib.contextmanager
def as_numpy_2():
    """Around a reference. NumPy 1.26 has nearly the same rules of promotion, behind a switch."""
    with np.errstate(all="ignore"):
        if not np.__version__.startswith("1."):
            yield
            return
        np._set_promotion_state("weak")
        try:
            yield
        except OverflowError:
            pytest.skip("NumPy 1 is no reference for a comparison with a literal beyond the type")
        finally:
            np._set_promotion_state("legacy")


def assert_as_numpy(device, source, *args):
    """Run `source` on the device, and as plain Python on NumPy's scalars."""
    program, plain = define(source), define(source, lambda function: function)
    types = program.function.parameters.values()
    copies = [
        arg.copy() if isinstance(arg, np.ndarray) else t(arg) for arg, t in zip(args, types, strict=True)
    ]
    with as_numpy_2():
        expected = plain(*copies)
    actual = device.run_program(program, *args)
    if expected is not None:
        assert_same(program.function.result(actual), program.function.result(expected), source)
    for arg, copy in zip(args, copies, strict=True):
        if isinstance(arg, np.ndarray):
            assert_same(arg, copy, source)


def edge_values(type):
    if type.kind == "b":
        return np.array([False, True])
    if type.kind == "f":
        info = np.finfo(type.dtype)
        values = [0.0, -0.0, 1, -1, 0.1, -2.5, 7, 1e10, 2**24 + 2, np.inf, -np.inf, np.nan]
        return np.array([*values, info.max, -info.tiny, info.smallest_subnormal], type.dtype)
    info, bits = np.iinfo(type.dtype), 8 * type.size
    values = {0, 1, 3, -1, -7, bits - 1, bits, 64, 100, info.min, info.min + 1, info.max, info.max // 2 + 1}
    values.add(2**60 + 2**36 + 1)  # rounds to another f32 if it goes through a double
    return np.array(sorted(value for value in values if info.min <= value <= info.max), type.dtype)


UFUNCS = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.true_divide,
    "//": np.floor_divide,
    "%": np.remainder,
    "min": np.minimum,
    "max": np.maximum,
    "&": np.bitwise_and,
    "|": np.bitwise_or,
    "^": np.bitwise_xor,
    "<<": np.left_shift,
    ">>": np.right_shift,
    "==": np.equal,
    "!=": np.not_equal,
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
}


def elementwise(expression, inputs, result):
    """A program that stores `expression` of a[i], b[i]... into out[i]."""
    names = "ab"[: len(inputs)]
    value = expression(*(ir.Load(ir.Var(name), ir.Var("i")) for name in names))
    loop = ir.For(
        "i", ir.Const(0), ir.Length(ir.Var("out")), ir.Const(1), ir.Store(ir.Var("out"), ir.Var("i"), value)
    )
    parameters = {name: type[:] for name, type in zip(names, inputs, strict=True)}
    return Program(ir.Function("elementwise", {**parameters, "out": result[:]}, None, loop))


def type_of(array):
    return next(type for type in ELEMENTS if type.dtype == array.dtype)


def check_operator(device, op, a, b):
    """Where NumPy has the operator for these arrays, the device must agree; where not, it must be refused."""
    if op in ("/", "//", "%") and "f" not in (a.dtype.kind, b.dtype.kind):
        a, b = a[b != 0], b[b != 0]
    elif op in ("min", "max"):  # NumPy's choice between 0.0 and -0.0 depends on the CPU
        a, b = a[(a != 0) | (b != 0)], b[(a != 0) | (b != 0)]
    node = ir.Compare if UFUNCS[op](1, 1).dtype == bool else ir.Binary
    try:
        with np.errstate(all="ignore"):
            expected = UFUNCS[op](a, b)
    except TypeError:
        expected = None
    try:
        result = boolean if expected is None else type_of(expected)
        program = elementwise(lambda x, y: node(op, x, y), [type_of(a), type_of(b)], result)
    except hil.ProgramError:
        assert expected is None, (op, a.dtype, b.dtype)
        return
    actual = np.zeros_like(expected)
    device.run_program(program, a, b, actual)
    assert_same(actual, expected, f"{a.dtype} {op} {b.dtype}", a, b)


def all_pairs(left, right):
    return [grid.ravel() for grid in np.meshgrid(edge_values(left), edge_values(right))]
