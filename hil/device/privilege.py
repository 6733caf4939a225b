"""Clearing the runtime's way at a stop in Cortex-M firmware: privilege, and leave to execute from RAM."""

from __future__ import annotations

import contextlib

from hil.backends.base import DebugDevice
from hil.device.faults import is_mainline
from hil.errors import Unsupported
from hil.target.model import Region

_SCR, _SHPR3 = 0xE000ED10, 0xE000ED20
_SLEEPONEXIT = 1 << 1
_MPU_TYPE, _MPU_CTRL, _MPU_RNR, _MPU_RBAR, _MPU_RASR = range(
    0xE000ED90, 0xE000EDA4, 4
)  # RASR is RLAR on Armv8-M


def read_word(debug: DebugDevice, address: int) -> int:
    return int.from_bytes(debug.read(address, 4), "little")


def write_word(debug: DebugDevice, address: int, value: int) -> None:
    debug.write(address, value.to_bytes(4, "little"))


def gain_privilege(debug: DebugDevice, undo: contextlib.ExitStack) -> bool:
    """True if the core is privileged now."""
    try:
        registers = debug.read_registers(["xpsr", "control"])
        if registers["xpsr"] & 0x1FF or not registers["control"] & 1:
            return True
        debug.write_registers({"control": registers["control"] & ~1})
    except Unsupported:
        return False
    undo.callback(debug.write_registers, {"control": registers["control"]})
    with contextlib.suppress(Unsupported):  # the connection has no BASEPRI
        _hold_off_task_switches(debug, undo)
    return True


def _hold_off_task_switches(debug: DebugDevice, undo: contextlib.ExitStack) -> None:
    """A scheduler would take the privilege away as it switches back. More urgent interrupts still run."""
    if not is_mainline(debug.target):
        return
    before = debug.read_registers(["basepri"])
    pendsv = read_word(debug, _SHPR3) >> 16 & 0xFF
    if 0 < pendsv < (before["basepri"] or 0x100):
        debug.write_registers({"basepri": pendsv})
        undo.callback(debug.write_registers, before)


def stay_awake(debug: DebugDevice, undo: contextlib.ExitStack) -> None:
    """With SLEEPONEXIT, the first interrupt would never return to the call."""
    if (scr := read_word(debug, _SCR)) & _SLEEPONEXIT:
        write_word(debug, _SCR, scr & ~_SLEEPONEXIT)
        undo.callback(write_word, debug, _SCR, scr)


def allow_execution(debug: DebugDevice, code: Region, undo: contextlib.ExitStack) -> None:
    """Lift execute-never from the MPU regions that cover `code`. All other protection stays."""
    if not read_word(debug, _MPU_CTRL) & 1:
        return
    is_v8 = debug.target.architecture.startswith("armv8")
    selected = read_word(debug, _MPU_RNR)
    undo.callback(write_word, debug, _MPU_RNR, selected)
    for number in range(read_word(debug, _MPU_TYPE) >> 8 & 0xFF):
        write_word(debug, _MPU_RNR, number)
        base, attributes = read_word(debug, _MPU_RBAR), read_word(debug, _MPU_RASR)
        origin = base & ~0x1F
        if is_v8:
            size, register, value, never = (attributes | 0x1F) + 1 - origin, _MPU_RBAR, base, 1
        else:
            size, register, value, never = 2 << (attributes >> 1 & 0x1F), _MPU_RASR, attributes, 1 << 28
        if attributes & 1 and value & never and code.overlaps(origin, size):
            write_word(debug, register, value & ~never)
            undo.callback(write_word, debug, register, value)
            undo.callback(write_word, debug, _MPU_RNR, number)
    write_word(debug, _MPU_RNR, selected)
