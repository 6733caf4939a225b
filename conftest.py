"""With no target chosen, the behavioural suite runs on every backend."""

from dataclasses import replace
from pathlib import Path

import pytest

from hil.plugin.selection import selection

pytest_plugins = ["pytester"]

ROOT = Path(__file__).parent
BEHAVIOUR_TARGETS = [
    "host",
    "qemu-cortex-m0",
    "qemu-cortex-m3",
    "qemu-cortex-m4",
    "qemu-cortex-m7",
    "qemu-cortex-m33",
    "qemu-cortex-m55",
    "tests/targets/qemu-gdb-only.yaml",
    "virtual-nrf52840",
    "tests/targets/gdb-server.yaml",
]


def pytest_configure(config: pytest.Config) -> None:
    selection(config).set_default(ROOT / "tests" / "behaviour", BEHAVIOUR_TARGETS)


@pytest.fixture(scope="session")
def _hil_choice(_hil_choice):
    """The gdb backend needs a server, on a port of this process's own."""
    if _hil_choice.label != "gdb-server":
        yield _hil_choice
        return
    from tests.backends.remote_helpers import pyocd_server

    target = _hil_choice.target
    with pyocd_server() as address:
        yield replace(_hil_choice, found=replace(target, gdb=replace(target.gdb, address=address)))
