"""The simulated core's registers, by the names that a backend gives them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from hil.abi.packer import picker
from hil.arch import cortex_m
from hil.errors import ArgumentError, Unsupported
from hil.simulator import engine
from hil.simulator.cpu import Cpu
from hil.target.model import Target

_GENERAL = dict(zip(cortex_m.GENERAL, engine.R, strict=False))


@functools.lru_cache(maxsize=256)
def _sort(names: tuple[str, ...]) -> tuple[Callable[[Any], tuple[int, ...]], list[str]]:
    """What picks a value for each name from r0 to r15, and the names for which that is not the right one."""
    pick = picker([_GENERAL.get(name, 0) for name in names])
    return pick, [name for name in names if name not in _GENERAL]


class Registers:
    def __init__(self, cpu: Cpu, target: Target) -> None:
        self._engine, self._cpu_name = cpu.engine, target.cpu
        numbers = _GENERAL | {
            "xpsr": engine.XPSR,
            "msp": engine.MSP,
            "psp": engine.PSP,
            "control": engine.CONTROL,
            "primask": engine.PRIMASK,
        }
        if cortex_m.is_mainline(target.arch.cpu):
            numbers |= {"basepri": engine.BASEPRI, "faultmask": engine.FAULTMASK}
        if target.fpu:
            numbers |= {f"s{n}": number for n, number in enumerate(engine.S)} | {"fpscr": engine.FPSCR}
        self._numbers = numbers

    def read(self, names: Iterable[str] | None = None) -> dict[str, int]:
        names = cortex_m.GENERAL if names is None else tuple(names)
        pick, others = _sort(names)
        values = dict(zip(names, pick(self._engine.registers)))  # noqa: B905 (the keyword would be slow)
        for name in others:
            values[name] = self._engine.get(self._number(name))
        return values

    def write(self, values: Mapping[str, int]) -> None:
        for name, value in values.items():
            if value >> 32 or name not in _GENERAL:
                self._write_any(values)
                return
        core = self._engine.registers
        for name, value in values.items():
            core[_GENERAL[name]] = value
        core[engine.PC] &= ~1

    def _write_any(self, values: Mapping[str, int]) -> None:
        for name, value in values.items():
            self._number(name)
            if value >> 32:
                raise ArgumentError(f"{value:#x} does not fit the register {name}")
        # The mode and CONTROL come first, since they decide which stack pointer "sp" is.
        for name in sorted(values, key=lambda name: (name != "xpsr", name != "control")):
            self._engine.set(self._numbers[name], values[name])

    def _number(self, name: str) -> int:
        if name not in self._numbers:
            raise Unsupported(f"this {self._cpu_name} has no register called {name}")
        return self._numbers[name]
