"""A tour of hil. Run it with: pytest examples --target=host,qemu-cortex-m3"""

import numpy as np
import pytest

import hil


@pytest.fixture(scope="module")
def fw(device):
    return device.load("dsp.c")  # built for the target, flashed once, cached


def test_call_c_like_numpy(fw):
    a = np.arange(64, dtype=np.int16)
    assert fw.dot(a, a, len(a)) == 85344  # the signature comes from DWARF


def test_arrays_are_changed_in_place(fw):
    x = np.linspace(0, 1, 256, dtype=np.float32)
    expected = x * np.float32(0.5)
    fw.scale(x, len(x), gain=0.5)
    hil.assert_memory(x, expected)


def test_wrong_arguments_are_refused(fw):
    with pytest.raises(hil.ArgumentError, match="float64"):
        fw.scale(np.ones(4), 4, 0.5)


def test_stop_at_a_breakpoint(device):
    fw = device.load("dsp.c", cflags=["-O0"])
    x = np.ones(4, np.float32)
    with fw.scale.start(x, len(x), 3.0) as run:
        stop = run.until("dsp.c:15", when=lambda stop: stop.locals["i"] == 2)
        assert stop.function == "scale"
        assert run.args[0].read().tolist() == [3, 3, 1, 1]  # device memory, half way through
        run.finish()
    assert x.tolist() == [3, 3, 3, 3]


def test_an_overrun_is_named(fw):
    with pytest.raises(hil.MemoryCorruption, match="past the end of argument x"):
        fw.clear(np.ones(8, np.int32), 8)


def test_a_crash_explains_itself(fw):
    with pytest.raises(hil.DeviceFault, match="NULL") as crash:
        fw.first(None)
    assert crash.value.backtrace[0].line == 35
    assert fw.mean(np.array([2, 4], np.int32), 2) == 3  # and the device works again
