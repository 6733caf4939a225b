import contextlib
import functools

import pytest

import hil
from tests.firmware.helpers import TARGETS


@pytest.fixture(scope="package")
def built(tmp_path_factory):
    """built(variant) gives its build folder."""
    return functools.cache(lambda variant: variant.build(tmp_path_factory.mktemp("firmware")))


@pytest.fixture(scope="package")
def connections():
    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda board: stack.enter_context(hil.connect(TARGETS[board])))


@pytest.fixture
def dev(connections, variant):
    """The device for the test's `variant`. The variant chooses it, so it is not the plugin's."""
    device = connections(variant.board)
    device.timeout_s = 60
    return device


@pytest.fixture
def folder(built, variant):
    return built(variant)


@pytest.fixture
def fw(dev, folder):
    return dev.load(folder / "app.elf", ready="app_ready")
