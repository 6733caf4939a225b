"""The same firmware behaves the same, however it was compiled."""

import itertools
import zlib

import numpy as np
import pytest

import hil
from tests.firmware.helpers import BUTTON_IRQ, MATRIX, PROJECT, ask, sensor_at

every_variant = pytest.mark.parametrize("variant", MATRIX, ids=str)


def test_the_matrix_has_every_pair():
    rows = [(v.optimize, v.compiler, v.dwarf, v.board == "nrf52840") for v in MATRIX]
    columns = list(zip(*rows, strict=True))
    assert [len(set(column)) for column in columns] == [4, 2, 2, 2]
    for a, b in itertools.combinations(columns, 2):
        assert set(zip(a, b, strict=True)) == set(itertools.product(a, b))


@every_variant
def test_calls_run_among_the_firmwares_tasks_and_leave_it_as_it_was(dev, fw):
    before = ask(dev, "core")
    dev.run_until("sensor_read")
    data = np.random.default_rng(1).integers(0, 256, 300, dtype=np.uint8)
    assert fw.crc32(data, len(data)) == zlib.crc32(data)
    fw.calibration["offset_centi"] = -150
    assert fw.sensor_convert(-640, 2.0) == -11.5

    rounds = fw.worker_rounds
    assert fw.delay_ms(4) >= 4  # this takes SysTick, and a switch away from our stack and back
    assert fw.worker_rounds > rounds
    dev.trigger_irq(BUTTON_IRQ)

    assert ask(dev, "core") == before
    assert ask(dev, "status") == {"temperature": 0, "presses": 1, "errors": 0, "booted": 0}


@every_variant
def test_the_sensor_driver_works_on_a_mocked_bus(dev, fw):
    celsius = np.zeros(1, np.float32)
    fw.delay_ms(1)  # the sampler reads the sensor too, and then sleeps for 10 ms
    assert fw.sensor_read(celsius) == fw.SENSOR_ABSENT
    with dev.mock("i2c_read", sensor_at(-12.25)) as mock:
        assert (fw.sensor_read(celsius), celsius[0]) == (fw.SENSOR_OK, -12.25)
    assert [(address, register, size) for address, register, _, size in mock.calls] == [
        (0x48, 15, 1),
        (0x48, 0, 2),
    ]

    with dev.mock("i2c_read", sensor_at(21.5)):  # now for the firmware's own task
        stop = dev.run_until("publish")
    assert (stop.function, stop.locals["centi"]) == ("publish", 2150)
    assert [frame.function for frame in stop.backtrace][:2] == ["publish", "sampler_task"]


@every_variant
def test_what_the_optimiser_took_is_explained_and_can_be_linked_back(dev, fw, variant):
    with pytest.raises(hil.SymbolError, match="inlined|folded into its callers"):
        fw.big_endian(b"ab")
    # Link-time optimisation drops a function's debug information with it.
    with pytest.raises(
        hil.SymbolError, match="frame_is_intact" if "lto" in variant.optimize else "load_module"
    ):
        fw.frame_is_intact(b"", 0)
    module = dev.load_module(PROJECT / "app/checksum.c", include=[PROJECT / "board"])
    frame = b"hello" + zlib.crc32(b"hello").to_bytes(4, "little")
    assert [module.frame_is_intact(frame, size) for size in (9, 8)] == [True, False]
