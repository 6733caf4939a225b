import pytest

import hil
from tests.vm.native import Native, build_driver

TARGETS = ["host", "qemu-cortex-m0", "qemu-cortex-m3", "qemu-cortex-m4", "virtual-nrf52840"]


@pytest.fixture(scope="session")
def native(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vm")
    interpreter = Native(build_driver(folder), folder)
    yield interpreter
    interpreter.close()


@pytest.fixture(scope="module", params=TARGETS)
def each_device(request):
    with hil.connect(request.param) as device:
        yield device
