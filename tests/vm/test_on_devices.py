"""The same arithmetic on each kind of CPU, and batches that are far larger than its RAM."""

import numpy as np
import pytest

import hil
from hil.vm import ir
from tests.vm.helpers import (
    UFUNCS,
    all_pairs,
    assert_as_numpy,
    assert_same,
    check_operator,
    edge_values,
    elementwise,
)
from tests.vm.native import FIXTURES
from tests.vm.random_programs import RandomProgram


def test_random_programs(each_device):
    for seed in range(1000, 1012):
        program = RandomProgram(seed)
        assert_as_numpy(each_device, program.source, *program.arguments())


@pytest.mark.parametrize("type", [hil.i32, hil.i64, hil.u64, hil.f32, hil.f64], ids=repr)
def test_operators(each_device, type):
    a, b = all_pairs(type, type)
    for op in sorted(UFUNCS.keys() - {"&", "|", "^", "<=", ">=", "=="}):
        check_operator(each_device, op, a, b)


def test_conversions_to_floats(each_device):
    for type, to in [(hil.i64, hil.f32), (hil.u64, hil.f32), (hil.u64, hil.f64), (hil.f64, hil.f32)]:
        values = edge_values(type)
        actual = np.zeros(len(values), to.dtype)
        each_device.run_program(elementwise(lambda x, to=to: ir.Cast(to, x), [type], to), values, actual)
        with np.errstate(over="ignore"):
            assert_same(actual, values.astype(to.dtype), f"{type} to {to}")


def test_subtraction_that_borrows_across_the_exponent(each_device):
    """libgcc's own routine for Arm gets some of these wrong."""
    rng = np.random.default_rng(6)
    small = rng.uniform(1, 2, 250) * 2.0 ** rng.integers(-35, -30, 250)
    check_operator(each_device, "-", np.ones(250), small)
    check_operator(each_device, "%", -small, np.ones(250))


def test_a_map_of_several_chunks(each_device):
    rows, columns = np.arange(220).reshape(-1, 1) * 1000, np.arange(201)
    fw = each_device.load(FIXTURES / "kernels.c")
    assert np.array_equal(fw.add.map(rows, columns), rows + columns)
    with pytest.raises(hil.DeviceFault, match=r"x=219199, bad=219199\), the case at index \(219, 199\)"):
        fw.crash_on.map(rows + columns, np.full(201, 219_199))


def test_a_small_map_with_pointers_and_no_workspace(each_device):
    fw = each_device.load(FIXTURES / "kernels.c")
    table = np.array([7, 8, 9], np.int16)
    assert fw.lookup.map(table, [2, 0, 1]).tolist() == [9, 7, 8]
    assert fw.lookup.map(each_device.put(table), [2, 0, 1]).tolist() == [9, 7, 8]


def test_a_million_cases_in_16_kib():
    with hil.connect("qemu-cortex-m0") as device:
        fw = device.load(FIXTURES / "kernels.c", FIXTURES / "grids.c")
        xs = np.random.default_rng(7).integers(-128, 128, 1_000_000, np.int8)
        assert np.array_equal(fw.negate8.map(xs), -xs)


def test_maps_of_every_length_around_a_chunk():
    with hil.connect("qemu-cortex-m0") as device:
        fw = device.load(FIXTURES / "kernels.c")
        table = np.arange(100, 200, dtype=np.int16)
        for count in [*range(70), 255, 256, 257, *range(700, 2500, 97)]:
            indices = np.arange(count) * 7 % 100
            assert np.array_equal(fw.lookup.map(table, indices), table[indices]), count
