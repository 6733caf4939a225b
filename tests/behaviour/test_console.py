"""`printf` in a source build just works."""

import re

import pytest

import hil
from tests.behaviour.helpers import FIXTURES


@pytest.fixture(scope="module")
def fw(device):
    return device.load(FIXTURES / "driver.c", mocks=["i2c_read", "calibrate", "clamp"])


def test_expect_consumes_through_its_match(device, fw):
    fw.greet("wörld", 1)
    fw.greet("again", 22)
    assert device.console.text == "hello wörld, 1\nhello again, 22\n"
    device.console.expect("wörld")
    assert device.console.expect(re.compile(r"again, (\d+)"))[1] == "22"
    assert device.console.read(5) == b"\n"
    with pytest.raises(hil.DeviceTimeout, match="did not show 'hello'"):
        device.console.expect("hello", timeout_s=0.02)
    assert fw.clamp(5) == 5


def test_old_output_never_satisfies_a_test(device, fw):
    assert device.console.text == ""
    fw.greet("old", 0)
    device.reset()
    fw.greet("new", 0)
    assert device.console.text == "hello new, 0\n"


def test_any_bytes(device, fw):
    fw.print_bytes(bytes(range(256)), 256, 8)
    assert "\ufffd" in device.console.text
    assert device.console.read() == bytes(range(256)) * 8


@pytest.mark.hil_requires("cortex-m")
def test_rtt(device):
    fw = device.load(FIXTURES / "rtt.c")
    fw.say("more than its ring can hold\n")
    device.console.expect("can hold\nready\n")
    device.console.write("longerthanthering")
    device.console.expect("LONGERTHANTHERING")
    fw.say("old")
    device.reset()
    device.console.expect("ready")
    assert device.console.text == "ready\n"
