"""No firmware takes the process down, holds it up, or runs code that has been rewritten."""

import gc
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import unicorn

import hil
from hil.simulator import internals
from hil.simulator.engine import XPSR
from tests.simulator.bare_cores import CODE, RAM, Core

ROOT = Path(__file__).parents[2]
ROUNDS = int(os.environ.get("HIL_ROUNDS", "1"))
RUNAWAYS = ["hints", "exceptions", "rewrites", "registers", "pages", "watched_stores"]
REGISTER = 0x40000000


@pytest.fixture(scope="module")
def sim():
    with hil.connect("sim-cortex-m3") as device:
        yield device


@pytest.fixture
def fw(sim):
    sim._harness.begin_test()
    return sim.load(ROOT / "fixtures" / "simulator" / "runaways.c")


def returning(number):
    return np.array([0x2000 | number, 0x4770], np.uint16)  # movs r0, number; bx lr


def test_random_firmware_ends_alike_wherever_it_is_sliced():
    command = [sys.executable, "-m", "tests.simulator.fuzzing", "0", str(5 * ROUNDS)]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (0, ""), run.stdout


def test_a_fault_has_the_it_state_of_the_way_that_led_to_it():
    core = Core("m3", "it eq; ldreq r0, [r0]")
    for start, address in (2, RAM), (0, RAM), (2, 0xE0005000):
        core.cpu.engine.set(XPSR, 0x41000000)
        fault = core.run(address, at=CODE + start)
    assert (fault, core[core.register(13) + 28]) == ((0x8200, 0), 0x41000000)


@pytest.mark.parametrize("name", RUNAWAYS)
def test_a_runaway_is_stopped_on_time(sim, fw, name):
    sim.timeout_s, start = 0.01, time.process_time()
    with pytest.raises(hil.DeviceTimeout):
        fw[name]()
    assert time.process_time() - start < 1


def test_a_call_takes_the_same_time_wherever_it_is_sliced(sim, fw, monkeypatch):
    def times():
        sim.reset()
        with sim.put(returning(7)) as code:
            return [(fw.run(code.address), sim.time_s) for _ in range(4)]

    expected = times()
    for cycles in 1, 7, 50:
        monkeypatch.setattr("hil.backends.sim.device._SLICE_CYCLES", cycles)
        assert times() == expected


class Late(BaseException):
    pass


@pytest.mark.parametrize("name", RUNAWAYS)
def test_a_signal_is_never_swallowed(sim, fw, name):
    def interrupt(*_):
        raise Late

    rng, previous = random.Random(1), signal.signal(signal.SIGVTALRM, interrupt)
    gc.disable()  # Python itself swallows what is raised in the collector's callbacks
    try:
        for _ in range(4 * ROUNDS):
            assert fw.turns == 0
            with pytest.raises(Late):
                signal.setitimer(signal.ITIMER_VIRTUAL, rng.uniform(0.002, 0.01))
                fw[name]()
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
        gc.enable()


@pytest.mark.parametrize("place", ["a buffer", "the chip's RAM"])
def test_code_that_python_rewrites_never_runs_stale(sim, fw, place):
    address = sim.alloc(2, np.uint16).address if place == "a buffer" else RAM + 0x8000
    for number in 1, 2, 1:
        sim.write(address, returning(number).tobytes())
        assert fw.run(address) == number
    with sim.fake(REGISTER, read=lambda: sim.write(address, returning(3).tobytes()) or 0):
        assert fw.run_around_a_read(address, REGISTER) == 13


def test_an_argument_that_is_code_never_runs_stale(fw):
    assert [fw.run_array(returning(number)) for number in (1, 2, 1)] == [1, 2, 1]


def test_a_fake_that_closes_the_device_ends_the_call():
    with hil.connect("sim-cortex-m3") as device:
        fw = device.load(ROOT / "fixtures" / "simulator" / "runaways.c")
        code = device.put(returning(1))
        with (
            device.fake(REGISTER, read=lambda: device.close() or 0),
            pytest.raises(hil.HilError, match="closed"),
        ):
            fw.run_around_a_read(code.address, REGISTER)


def test_closing_frees_unicorn():
    def connect(count):
        devices = [hil.connect("sim-cortex-m0") for _ in range(count)]
        size = psutil.Process().memory_info().vms
        for device in devices:
            device.close()
        return size - psutil.Process().memory_info().vms

    gc.collect()
    assert connect(4) >= 4 * internals._CODE_BUFFER_BYTES


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [(unicorn, "__version__", "2.1.5"), (internals, "_CODE_HOOKS_COUNT", -76), (internals, "IT_STATE", 138)],
)
def test_another_build_of_unicorn_is_refused(monkeypatch, owner, name, value):
    monkeypatch.setattr(owner, name, value)
    with pytest.raises(hil.DeviceUnavailable, match=r"install unicorn==2\.1\.4"):
        hil.connect("sim-cortex-m3")
