"""Getting firmware onto the core, and the core to the firmware's ready point."""

from __future__ import annotations

import time

from hil.backends import cortex_m
from hil.backends.base import DebugDevice
from hil.device.core import Core
from hil.device.firmware import Firmware
from hil.device.flow import Derailed, Why
from hil.device.foreign import first_vectors
from hil.errors import BuildError, SymbolError
from hil.symbols.elf import ElfFile

#: Where C code goes to die. Source builds trap there by themselves.
FATAL_FUNCTIONS = ("__assert_func", "abort", "_exit", "exit", "__assert_fail")


def reset(core: Core, firmware: Firmware, *, flash: bool) -> None:
    """Leave the core halted at the firmware's first instruction."""
    debug = core.debug
    core.quiesce()  # far quicker than halting a runtime that sleeps
    core.forget()
    core.breakpoints.clear()
    if debug is None:
        for address, data in firmware.chunks:
            core.backend.write(address, data)
        verify(core, firmware)
        return
    if flash:
        debug.unload_objects()
        debug.reset()
        core.breakpoints.apply(debug)  # they are in code that is about to go
        if debug.loads_objects:
            for elf in firmware.elves:
                debug.load_object(elf.path)
        elif firmware.chunks:
            debug.flash(firmware.chunks)
            debug.reset()
    else:
        debug.reset()
        for address, data in firmware.chunks:
            if debug.target.memory["ram"].contains(address, len(data)):
                debug.write(address, data)  # it outlasts a reset, with whatever the last boot did to it
    if debug.counter and debug.counter.unit == "cycles" and not cortex_m.is_mainline(debug.target):
        debug.write_word(cortex_m.SYST_RVR, 0)  # unknown after a reset, and the meter takes 0 for unused
    if firmware.started_by_hand:
        _point_at_entry(debug, firmware)


def verify(core: Core, firmware: Firmware) -> None:
    for address, data in firmware.chunks:
        found = core.backend.read(address, len(data))
        if found != data:
            at = address + next(i for i, byte in enumerate(found) if byte != data[i])
            raise BuildError(
                f"the device does not hold {firmware.name}: it differs at {at:#010x}; "
                "give the ELF file that was flashed, or `load` this one"
            )


def check_running(core: Core, firmware: Firmware) -> None:
    """Flash may hold the firmware in a slot that is idle, while another image runs."""
    debug = core.flow.debug
    flash, pc = debug.target.memory.get("flash"), debug.read_registers(["pc"])["pc"]
    if flash is None or not flash.contains(pc):
        return
    # The core may stand in a boot loader's service, on behalf of the firmware whose vectors are in force.
    vectors = -1 if debug.target.cpu == "cortex-m0" else debug.read_word(cortex_m.VTOR)
    in_own_code = any(0 <= pc - address < len(data) for address, data in firmware.chunks)
    if not in_own_code and all(elf.vector_table != vectors for elf in firmware.elves):
        raise BuildError(
            f"the device holds {firmware.name}, but runs other code, at {pc:#010x}; give the files of the "
            "image that runs, with those of its boot loader or radio stack, or `load` this one"
        )


def watch(core: Core, firmware: Firmware) -> None:
    """Make sure that dying firmware halts, where it would loop or reset."""
    if core.debug is None or not core.debug.target.is_cortex_m:
        return
    core.debug.catch_faults([elf.vector_table for elf in firmware.elves if elf.vector_table is not None])
    if firmware.options is None and firmware.elves:
        for name in FATAL_FUNCTIONS[:3]:
            if (symbol := firmware.elves[-1].symbol(name)) and symbol.kind == "function":
                core.breakpoints.add(symbol.address & ~1, _die, optional=True)


def run_to_ready(core: Core, firmware: Firmware) -> None:
    if not firmware.elves:
        return
    ready = ready_addresses(firmware)
    if core.debug is None:
        core.backend.execute(firmware.elves[-1].entry & ~1, ready[0], core.timeout_s)
        return
    flow = core.flow
    flow.begin_operation()
    with core.breakpoints.at(ready):
        flow.resume()
        halt = flow.follow(ready, time.monotonic() + core.timeout_s)
    if halt is None or halt.pc not in ready:
        raise Derailed(Why.HALTED)
    core.pristine = firmware.options is not None and firmware.ready is None


def ready_addresses(firmware: Firmware) -> list[int]:
    if "ready" not in firmware.memo:
        main = firmware.elves[-1].symbol("main")
        if firmware.ready is None and firmware.options is not None and main is not None:
            firmware.memo["ready"] = [firmware.elves[-1].code_address(main.address)]  # without any DWARF
        else:
            try:
                firmware.memo["ready"] = firmware.tables[-1].breakpoints(firmware.ready or "main")
            except SymbolError as error:
                raise SymbolError(f"{firmware.name} has no such ready point; set `ready=`. {error}") from None
    addresses = firmware.memo["ready"]
    assert isinstance(addresses, list)
    return addresses


def place_code(core: Core, elf: ElfFile) -> None:
    """Put the runtime or a module beside the halted firmware."""
    if core.debug is None:
        for address, data in elf.chunks:
            core.backend.write(address, data)
    elif core.debug.loads_objects:
        core.debug.load_object(elf.path)
    else:
        core.debug.flash(elf.chunks)


def _point_at_entry(debug: DebugDevice, firmware: Firmware) -> None:
    """Do what a boot loader would."""
    elf = firmware.elves[-1]
    if firmware.options is not None:
        debug.write_registers({"sp": firmware.workspace.stack.end})
        debug.jump(elf.entry)
    elif vectors := first_vectors(elf):
        assert elf.vector_table is not None
        if debug.target.cpu != "cortex-m0":
            debug.write_word(cortex_m.VTOR, elf.vector_table)
        debug.write_registers({"sp": vectors[0]})
        debug.jump(vectors[1])
    else:
        raise BuildError(
            f"{firmware.name} has no vector table, so it cannot be booted; load its sources instead"
        )


def _die() -> None:
    raise Derailed(Why.HALTED)
