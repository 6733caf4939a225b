"""The CPUs that hil knows, and the features that follow from each."""

from __future__ import annotations

import platform
import re
from typing import NamedTuple

from hil.target.scalars import keyword, suggestion

FEATURES = frozenset({"cortex-m", "host", "fpu", "fpu-double", "dsp", "mve", "mpu", "divide", "unaligned"})

_DOUBLE_FPUS = ("fpv5-d16", "auto")


class Cpu(NamedTuple):
    name: str  # as GCC's -mcpu spells it
    architecture: str
    base_features: tuple[str, ...]
    fpus: tuple[str, ...] = ()  # the first is assumed, since code for it also runs on the others

    def fpu(self, text: str | None) -> str | None:
        """GCC's name for the FPU that `text` asks for. Raises ValueError."""
        usual = self.fpus[0] if self.fpus else None
        names: dict[str, str | None] = {"none": None, "false": None, "no": None, "auto": usual}
        for fpu in self.fpus:
            names |= {fpu: fpu, "double" if fpu in _DOUBLE_FPUS else "single": fpu}
            names |= {"true": usual, "yes": usual}
        wanted = keyword(text or "auto")
        if wanted not in names:
            choices = names.keys() - {"true", "false", "yes", "no"}
            raise ValueError(f"is not an FPU of the {self.name}; {suggestion(wanted, choices)}")
        return names[wanted]

    def features(self, fpu: str | None) -> set[str]:
        if fpu is None:
            return set(self.base_features) - {"mve"}  # a soft-float build cannot use its registers
        return {*self.base_features, "fpu", *(["fpu-double"] if fpu in _DOUBLE_FPUS else [])}


_MAINLINE = ("cortex-m", "divide", "unaligned", "mpu")
_NATIVE = ("host", "divide", "unaligned", "fpu", "fpu-double")
_CPUS = {
    cpu.name: cpu
    for cpu in (
        Cpu("cortex-m0", "armv6-m", ("cortex-m",)),
        Cpu("cortex-m0plus", "armv6-m", ("cortex-m",)),
        Cpu("cortex-m3", "armv7-m", _MAINLINE),
        Cpu("cortex-m4", "armv7e-m", (*_MAINLINE, "dsp"), ("fpv4-sp-d16",)),
        Cpu("cortex-m7", "armv7e-m", (*_MAINLINE, "dsp"), ("fpv5-sp-d16", "fpv5-d16")),
        Cpu("cortex-m23", "armv8-m.base", ("cortex-m", "divide")),
        Cpu("cortex-m33", "armv8-m.main", (*_MAINLINE, "dsp"), ("fpv5-sp-d16",)),
        Cpu("cortex-m55", "armv8.1-m.main", (*_MAINLINE, "dsp", "mve"), ("auto",)),
        Cpu("cortex-m85", "armv8.1-m.main", (*_MAINLINE, "dsp", "mve"), ("auto",)),
    )
}


def host_cpu() -> Cpu:
    """This machine's CPU. The host backend decides whether it can serve it."""
    machine = platform.machine().lower()
    name = {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)
    return Cpu(name, name, _NATIVE)


def find_cpu(text: str) -> Cpu:
    """Accepts `Cortex-M3`, `cortex_m0+`, `M4F` and the like. Raises ValueError."""
    name = keyword(text)
    if name in ("host", "native", keyword(host_cpu().name)):
        return host_cpu()
    if match := re.fullmatch(r"(?:arm-?)?(?:cortex-?|c)?m-?(\d+)-?(\+|plus|p)?(f?)", name):
        cpu = _CPUS.get(f"cortex-m{match[1]}{'plus' if match[2] else ''}")
        if cpu and (cpu.fpus or not match[3]):
            return cpu
    raise ValueError(f"is not a known CPU; {suggestion(name, [*_CPUS, 'host'])}")
