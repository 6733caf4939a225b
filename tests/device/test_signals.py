"""An exception from a signal handler, which can come between any two statements."""

import gc
import inspect
import itertools
import os
import random
import sys

import numpy as np
import pytest

import hil
from tests.behaviour.helpers import FIXTURES
from tests.plugin.helpers import Project

ROUNDS = int(os.environ.get("HIL_ROUNDS", "1"))


class Late(BaseException):
    pass


def a_test(device):
    device._harness.begin_test()
    fw = device.load(FIXTURES / "timing.c")
    assert (fw.progress, fw.add(1, 2), fw.add(3, 4)) == (0, 3, 7)
    assert fw.twice(lambda x: fw.add(x, x), 3) == 13
    assert fw.add.map(np.arange(3), 1).tolist() == [1, 2, 3]
    assert fw.add.measure(1, 2).result == 3
    assert device.put(np.arange(3)).tolist() == [0, 1, 2]
    run = fw.add.start(5, 6)
    assert run.finish() == 11
    fw.progress = 1
    device.run_for(0.0005)


def interrupted(job, at):
    """Raise where Python looks for signals: in a function's first moment, and after a call of C."""
    events = itertools.count(1)

    def hook(frame, event, argument):
        # An exception in a generator that is being dropped would be ignored.
        is_start = event == "call" and frame.f_lasti < 4 and not frame.f_code.co_flags & inspect.CO_GENERATOR
        if (event == "c_return" or is_start) and next(events) == at:
            raise Late

    gc.disable()  # Python swallows what is raised in the collector's callbacks
    sys.setprofile(hook)
    try:
        job()
    finally:
        sys.setprofile(None)
        gc.enable()
    return next(events)


@pytest.mark.parametrize(
    ("target", "count"), [("host", 40), ("qemu-cortex-m3", 15), ("sim-cortex-m3", 6), ("virtual-nrf52840", 5)]
)
def test_it_ends_one_test_and_no_other(target, count):
    rng = random.Random(1)
    with hil.connect(target) as device:
        a_test(device)
        moments = interrupted(lambda: a_test(device), at=0)
        for _ in range(count * ROUNDS):
            with pytest.raises(Late):
                interrupted(lambda: [a_test(device) for _ in range(5)], rng.randrange(1, moments))
            assert device._harness.take_loss() is None
            a_test(device)


def test_it_is_not_hidden_by_putting_the_context_back(monkeypatch):
    def late(*args):
        raise Late

    def inner(x):
        fw.add(x, x)
        link, undo = device._current.connection.backend._link, device._current.boot.executor.levels[-1].undo
        undo.callback(monkeypatch.setattr, link, "_write", late)  # the first step, and the next one writes
        return x

    with hil.connect("virtual-nrf52840") as device:
        fw = device.load(FIXTURES / "timing.c")
        with pytest.raises(Late):
            fw.twice(inner, 3)
        assert (device._harness.take_loss(), fw.add(1, 2)) == (None, 3)


def test_a_context_that_it_left_open_may_be_collected_at_any_time():
    with hil.connect("host") as device:
        fw = device.load(FIXTURES / "timing.c")
        context = device._current.boot.running("a run")
        context.__enter__()
        device._current.connection.close()  # as the interruption does
        assert fw.add(1, 2) == 3
        buffer = device.put(np.arange(3))
        del context
        assert buffer.tolist() == [0, 1, 2]


def test_what_is_no_interruption_keeps_the_boot():
    with hil.connect("host") as device:
        fw = device.load(FIXTURES / "timing.c")
        buffer = device.put(np.arange(3))
        with pytest.raises(pytest.fail.Exception):
            fw.twice(lambda x: pytest.fail("in a callback"), 1)
        with pytest.raises(TypeError):
            device.read(1, 2, 3)
        try:
            raise Late
        except Late:
            with pytest.raises(hil.ArgumentError):
                fw.add(1)
        assert buffer.tolist() == [0, 1, 2]


def test_pytest_timeout(request):
    project = Project(request)
    project.add_neighbours()
    project.save(
        "test_it.py",
        f"""
        import signal

        import pytest

        @pytest.fixture
        def fw(device):
            return device.load({str(FIXTURES / "timing.c")!r})

        @pytest.mark.parametrize("n", range(4))
        class TestIt:
            @pytest.mark.timeout(60, func_only=True)
            def test_hangs(self, device, fw, n):
                # Python drops an exception that a handler raises inside a finalizer, so the alarm repeats.
                signal.setitimer(signal.ITIMER_REAL, 0.05, 3)
                while n:
                    device.reset()
                    fw.add(n, 1)
                fw.spin()

            def test_next(self, fw, n):
                assert fw.add(n, 1) == n + 1
        """,
    )
    result = project.run_afresh("-p", "pytest_timeout", "--target=host,qemu-cortex-m3,sim-cortex-m3")
    result.assert_outcomes(failed=12, passed=12)
    assert sum(line.startswith("E ") and "Failed: Timeout" in line for line in result.outlines) == 12
