"""Clearing the runtime's way at a stop in Cortex-M firmware: privilege, and leave to execute from RAM."""

from __future__ import annotations

import contextlib

from hil.backends import cortex_m
from hil.backends.base import DebugDevice
from hil.errors import Unsupported
from hil.target.model import Region


def gain_privilege(debug: DebugDevice, undo: contextlib.ExitStack) -> bool:
    """True if the core is privileged now."""
    try:
        registers = debug.read_registers(["xpsr", "control"])
        if registers["xpsr"] & cortex_m.XPSR_IPSR or not registers["control"] & 1:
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
    if not cortex_m.is_mainline(debug.target):
        return
    before = debug.read_registers(["basepri"])
    pendsv = debug.read_word(cortex_m.SHPR3) >> 16 & 0xFF
    if 0 < pendsv < (before["basepri"] or 0x100):
        debug.write_registers({"basepri": pendsv})
        undo.callback(debug.write_registers, before)


def stay_awake(debug: DebugDevice, undo: contextlib.ExitStack) -> None:
    """With SLEEPONEXIT, the first interrupt would never return to the call."""
    if (scr := debug.read_word(cortex_m.SCR)) & cortex_m.SCR_SLEEPONEXIT:
        debug.write_word(cortex_m.SCR, scr & ~cortex_m.SCR_SLEEPONEXIT)
        undo.callback(debug.write_word, cortex_m.SCR, scr)


def allow_execution(debug: DebugDevice, code: Region, undo: contextlib.ExitStack) -> None:
    """Lift execute-never from the MPU regions that cover `code`. All other protection stays."""
    if not debug.read_word(cortex_m.MPU_CTRL) & 1:
        return
    is_v8 = cortex_m.is_armv8(debug.target)
    selected = debug.read_word(cortex_m.MPU_RNR)
    undo.callback(debug.write_word, cortex_m.MPU_RNR, selected)
    for number in range(debug.read_word(cortex_m.MPU_TYPE) >> 8 & 0xFF):
        debug.write_word(cortex_m.MPU_RNR, number)
        base, attributes = debug.read_word(cortex_m.MPU_RBAR), debug.read_word(cortex_m.MPU_RASR)
        origin = base & ~0x1F
        if is_v8:
            size, register, value, never = (attributes | 0x1F) + 1 - origin, cortex_m.MPU_RBAR, base, 1
        else:
            size, register, value, never = (
                2 << (attributes >> 1 & 0x1F),
                cortex_m.MPU_RASR,
                attributes,
                1 << 28,
            )
        if attributes & 1 and value & never and code.overlaps(origin, size):
            debug.write_word(register, value & ~never)
            undo.callback(debug.write_word, register, value)
            undo.callback(debug.write_word, cortex_m.MPU_RNR, number)
    debug.write_word(cortex_m.MPU_RNR, selected)
