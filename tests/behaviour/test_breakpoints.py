"""Stopping inside a call, and looking at memory."""

import numpy as np
import pytest

import hil
from tests.behaviour.helpers import FIXTURES, line_of


@pytest.fixture(scope="module")
def fw(device):
    return device.load(FIXTURES / "sort.c", cflags=["-O0"])


@pytest.fixture
def data():
    return np.array([30, 10, 40, 20], np.int32)


def at(mark):
    return f"sort.c:{line_of('sort.c', mark)}"


def test_stop_at_a_line_again_and_again(fw, data):
    with fw.sort.start(data, len(data)) as run:
        seen = []
        for i in range(4):
            stop = run.until(at("outer"))
            assert (stop.function, stop.line) == ("sort", line_of("sort.c", "outer"))
            assert (stop.locals["i"], stop.locals["n"]) == (i, 4)
            seen.append(run.args[0].read().tolist())
        assert data.tolist() == [30, 10, 40, 20]
        assert run.finish() == 3
    assert seen == [[30, 10, 40, 20], [10, 30, 40, 20], [10, 20, 40, 30], [10, 20, 30, 40]]
    assert data.tolist() == [10, 20, 30, 40]
    assert stop.locals["i"] == 3


def test_every_way_to_name_a_function(device, fw, data):
    even = fw.swap.address & ~int("cortex-m" in device.target.features)
    for where in ["swap", fw.swap, fw.swap.address, even]:
        with fw.sort.start(data, len(data)) as run:
            stop = run.until(where)
            assert [frame.function for frame in stop.backtrace] == ["swap", "sort"]
            assert stop.backtrace[1].line == line_of("sort.c", "call swap")
            if isinstance(where, int):
                assert stop.registers["pc"] == even
            else:
                assert (stop.locals["a"].read(), stop.locals["b"].read()) == (30, 10)


def test_condition(fw, data):
    with fw.sort.start(data, len(data)) as run:
        assert run.until(at("outer"), when=lambda stop: stop.locals["i"] == 2).locals["i"] == 2
        with pytest.raises(hil.BreakpointNotReached, match="condition"):
            run.until(at("outer"), when=lambda stop: fw.halve(8) == 5)
        assert run.finish() == 3


def test_not_reached(fw, data):
    with fw.sort.start(data, len(data)) as run:
        with pytest.raises(hil.SymbolError, match="swap"):
            run.until("swop")
        with pytest.raises(hil.BreakpointNotReached, match=r"returned before it reached never_called"):
            run.until("never_called")
        assert run.finish() == 3
    assert data.tolist() == [10, 20, 30, 40]


def test_leaving_early_abandons_the_call(device, fw, data):
    kept = device.put(data)
    with fw.sort.start(data, len(data)) as run:
        run.until(at("outer"), when=lambda stop: stop.locals["i"] == 1)
    assert data.tolist() == [30, 10, 40, 20]
    assert fw.swaps == 1
    assert fw.sort(kept, 4) == 4
    for use in (run.finish, run.args[0].read, run.step):
        with pytest.raises(hil.StaleHandle):
            use()


def test_writing_an_argument_at_a_stop(fw, data):
    with fw.sort.start(data, len(data)) as run:
        run.args[0][2] = -1
        run.finish()
    assert data.tolist() == [-1, 10, 20, 30]


def test_writing_a_const_argument_at_a_stop_is_no_fault_of_the_kernel(device, fw, data):
    for argument in (data, device.put(data)):
        with fw.summarise.start(argument, 2.0) as run:
            run.args[0][1] = 50
            assert run.finish() == 102
    assert data[1] == 10


def test_calls_at_a_stop_leave_it_as_it_was(device, data):
    fw = device.load(FIXTURES / "sort.c")  # optimised, so that values are in registers
    with fw.summarise.start(data, 1.5) as outer:
        outer.until(at("second"))
        assert fw.halve(1000) == 500
        with fw.sort.start(data.copy(), 4) as inner:
            inner.until("swap")
            with pytest.raises(hil.ArgumentError, match="started inside"):
                outer.finish()
            assert fw.halve(3) == 1.5
        assert outer.finish() == 16.5


def test_struct_locals_and_stepping(fw, data):
    with fw.summarise.start(data, 1.5) as run:
        stop = run.until(at("first"))
        assert stop.locals["stats"] == {"lowest": 30, "highest": 10, "seen": [1, 2, 3]}
        assert run.step().line == line_of("sort.c", "second")
        stop = run.step()
        assert (stop.line, stop.locals["scaled"]) == (line_of("sort.c", "third"), 15.0)
        with pytest.raises(hil.BreakpointNotReached):
            for _ in range(3):
                run.step()
        assert run.finish() == 16.5


def test_step_enters_a_function(fw, data):
    with fw.sort.start(data, len(data)) as run:
        run.until(at("call swap"))
        assert run.step().function == "swap"


def test_a_value_that_is_optimised_out_says_so(device, data):
    fw = device.load(FIXTURES / "sort.c", cflags=["-fno-var-tracking"])
    with fw.summarise.start(data, 1.5) as run:
        stats = run.until(at("second")).locals["stats"]
    assert repr(stats) == "<optimised out>"
    with pytest.raises(hil.SymbolError, match="optimised out"):
        assert stats != 0


def test_watchpoint(fw, data):
    with fw.sort.start(data, len(data)) as run:
        for count in (1, 2):
            assert run.until(hil.written("swaps")).function == "swap"
            assert fw.swaps == count
        assert run.finish() == 3


def test_snapshot_names_what_changed(device, fw, data):
    buffer = device.put(data)
    before = device.snapshot()
    assert before.diff() == []
    fw.summarise(data, 1.0)
    fw.swap(buffer[2:], buffer[3:])
    changes = {(c.symbol.partition(" at ")[0], c.offset, c.before, c.after) for c in before.diff()}
    assert changes == {
        ("history", 8, b"\0", bytes([30])),
        ("swaps", 0, b"\0", b"\1"),
        ("the buffer int32[4]", 8, bytes([40]), bytes([20])),
        ("the buffer int32[4]", 12, bytes([20]), bytes([40])),
    }
