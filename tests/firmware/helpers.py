"""The sample firmware, built by its own CMake project, and what its sensor would say."""

import re
import struct
import subprocess
from pathlib import Path
from typing import NamedTuple

PROJECT = Path(__file__).parents[2] / "fixtures" / "firmware"
TARGETS = {
    "mps2-an385": "qemu-cortex-m3",
    "mps2-an386": "qemu-cortex-m4",
    "mps2-an505": "qemu-cortex-m33",
    "nrf52840": "virtual-nrf52840",
}
BUTTON_IRQ = 6


class Variant(NamedTuple):
    board: str
    optimize: str = "-O2"
    compiler: str = "gcc"
    dwarf: int = 5
    ram_size: str = "64K"

    def __str__(self):
        return f"{self.board}{self.optimize.replace(' ', '')}-{self.compiler}-dwarf{self.dwarf}"

    def build(self, folder):
        settings = [f"-D{name.upper()}={value}" for name, value in self._asdict().items()]
        for command in (["-S", PROJECT, "-B", folder, *settings], ["--build", folder]):
            done = subprocess.run(["cmake", *command], capture_output=True, text=True, timeout=300)
            assert done.returncode == 0, done.stdout + done.stderr
        return folder


LTO = "-O2 -flto"
M3 = Variant("mps2-an385")
M33 = Variant("mps2-an505", "-Os", "gcc", 4)
NRF = Variant("nrf52840", "-O2", "clang", 4)
#: Every pair of optimisation, compiler, DWARF version and kind of device (QEMU or the virtual board).
MATRIX = [
    Variant("mps2-an386", "-O0", "clang", 4),
    Variant("nrf52840", "-O0", "gcc", 5),
    M3,
    NRF,
    M33,
    Variant("nrf52840", "-Os", "clang", 5),
    Variant("mps2-an505", LTO, "clang", 5),
    Variant("nrf52840", LTO, "gcc", 4),
]


def ask(device, command):
    """What the firmware's shell answers, as a dict."""
    device.console.write(f"{command}\n".encode())
    answer = device.console.expect(re.compile(r"((?:\w+=\d+ )+)ok\n"))
    return {name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", answer[1])}


def sensor_at(celsius, chip_id=0x17):
    """A stand-in for i2c_read."""

    def i2c_read(address, register, data, size):
        data.write(bytes([chip_id]) if register == 0x0F else struct.pack(">h", round(celsius * 128)))
        return 0

    return i2c_read
