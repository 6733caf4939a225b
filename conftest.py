"""With no target chosen, the behavioural suite runs on every backend."""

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
]


def pytest_configure(config: pytest.Config) -> None:
    selection(config).set_default(ROOT / "tests" / "behaviour", BEHAVIOUR_TARGETS)
