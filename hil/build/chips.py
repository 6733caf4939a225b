"""What some chips need in flash and at start-up, to boot and to stay unlocked."""

from __future__ import annotations

import re
from pathlib import Path

from hil.build.compiling import RUNTIME, Unit, assemble, compile_all
from hil.build.placement import Placement
from hil.build.sources import Sources
from hil.build.store import Job
from hil.build.toolchain import run
from hil.target.model import Target

_RP2040_FLASH = 0x10000000
_BOOT2_SIZE = 252
#: No protection, and FSEC says "not secured". Code at that address could lock the chip for good.
_KINETIS_CONFIGURATION = b"\xff" * 12 + b"\xfe\xff\xff\xff"
#: The K, KV, KW2x and KL8x series. Other Kinetis chips have other watchdogs.
_HAS_KINETIS_WATCHDOG = re.compile(r"m?k([1-8]\d[dfp]|v[1-5]|w2\dd|l8)")


def chip_settings(target: Target) -> dict[str, int]:
    """For system_cortex_m.c."""
    chip = target.pyocd.chip.lower()
    return {"KINETIS_WATCHDOG": bool(_HAS_KINETIS_WATCHDOG.match(chip)), "NRF52": chip.startswith("nrf52")}


def chip_objects(job: Job, target: Target, sources: Sources, placement: Placement) -> list[Path]:
    chip, origin = target.pyocd.chip.lower(), placement.code.origin
    if chip.startswith("rp2040") and origin == _RP2040_FLASH:
        section, data = ".hil_boot2", _rp2040_boot2(job, sources)
    elif chip.startswith(("k", "mk")) and origin == 0:
        section, data = ".hil_flash_config", _KINETIS_CONFIGURATION
    else:
        return []
    text = f'.section {section}, "a"\n.byte {", ".join(map(str, data))}\n'
    return [assemble(job, sources.toolchain.driver, sources.abi_flags, "chip", text)]


def _rp2040_boot2(job: Job, sources: Sources) -> bytes:
    driver, binary = sources.toolchain.driver, job.folder / "boot2.bin"
    unit = Unit(driver, RUNTIME / "image" / "boot2_rp2040.S", sources.cpu)
    (compiled,) = compile_all(job, sources.toolchain, [unit])
    run([driver.tool("objcopy"), "-O", "binary", compiled, binary], "extracting the second-stage boot loader")
    code = binary.read_bytes().ljust(_BOOT2_SIZE, b"\0")
    return code + _crc32_mpeg2(code).to_bytes(4, "little")


def _crc32_mpeg2(data: bytes) -> int:
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte << 24
        for _ in range(8):
            crc = (crc << 1 ^ (0x04C11DB7 if crc >> 31 else 0)) & 0xFFFFFFFF
    return crc
