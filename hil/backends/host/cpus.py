"""Where each register lies in the context that the agent sends: the signal frame, as Linux lays it out."""

from __future__ import annotations

import struct
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping

from hil.errors import ArgumentError, Unsupported

_Layout = Mapping[str, tuple[int, int]]  # name: (offset, size)


def _consecutive(names: Iterable[str], offset: int, size: int) -> _Layout:
    return {name: (offset + size * index, size) for index, name in enumerate(names)}


class Cpu(ABC):
    trap: bytes
    general: _Layout
    others: _Layout

    def read(self, context: bytearray, name: str) -> int:
        offset, size = self._place(name)
        return int.from_bytes(context[offset : offset + size], "little")

    def write(self, context: bytearray, name: str, value: int) -> None:
        offset, size = self._place(name)
        if not 0 <= value < 1 << 8 * size:
            raise ArgumentError(f"{value:#x} does not fit the {8 * size}-bit register {name}")
        context[offset : offset + size] = value.to_bytes(size, "little")

    @abstractmethod
    def clean(self, context: bytearray) -> None:
        """Give the context the execution state that the ABI promises at a function's entry."""

    def _place(self, name: str) -> tuple[int, int]:
        if place := self.general.get(name) or self.others.get(name):
            return place
        raise Unsupported(
            f"this CPU has no register '{name}'; it has {', '.join([*self.general, *self.others])}"
        )


class _X86(Cpu):
    _FXSAVE = 23 * 8
    _MODE_FLAGS = 1 << 8 | 1 << 10 | 1 << 18  # trap, direction, alignment check

    def __init__(self) -> None:
        self.trap = b"\xcc"
        numbered = (f"r{n}" for n in range(8, 16))
        named = ("rdi", "rsi", "rbp", "rbx", "rdx", "rax", "rcx", "sp", "pc", "eflags")
        self.general = _consecutive([*numbered, *named], 0, 8)
        self.others = {
            "rsp": self.general["sp"],
            "rip": self.general["pc"],
            "fsw": (self._FXSAVE + 2, 2),
            "ftw": (self._FXSAVE + 4, 1),
            "mxcsr": (self._FXSAVE + 24, 4),
            **_consecutive((f"xmm{n}" for n in range(16)), self._FXSAVE + 160, 16),
        }

    def clean(self, context: bytearray) -> None:
        self.write(context, "eflags", self.read(context, "eflags") & ~self._MODE_FLAGS)
        self.write(context, "fsw", 0)
        self.write(context, "ftw", 0)  # an empty x87 stack


class _AArch64(Cpu):
    _RECORDS = 288  # the first is always the FP and SIMD one
    _AFTER_SIMD = _RECORDS + 528
    _BRANCH_TYPE = 3 << 10
    _SVE_MAGIC = 0x53564501
    _SVE_HEADER_SIZE = 16

    def __init__(self) -> None:
        self.trap = struct.pack("<I", 0xD4200000)
        self.general = _consecutive([*(f"x{n}" for n in range(31)), "sp", "pc", "pstate"], 8, 8)
        self._vectors = _consecutive((f"v{n}" for n in range(32)), self._RECORDS + 16, 16)
        self.others = {
            "lr": self.general["x30"],
            **_consecutive(("fpsr", "fpcr"), self._RECORDS + 8, 4),
            **self._vectors,
        }

    def write(self, context: bytearray, name: str, value: int) -> None:
        super().write(context, name, value)
        if name in self._vectors and (offset := self._scalable_vector(context, int(name[1:]))):
            context[offset : offset + 16] = value.to_bytes(16, "little")

    def clean(self, context: bytearray) -> None:
        self.write(context, "pstate", self.read(context, "pstate") & ~self._BRANCH_TYPE)

    def _scalable_vector(self, context: bytearray, number: int) -> int | None:
        """The offset of the SVE register that overlaps a SIMD one, if the context has them."""
        offset = self._AFTER_SIMD
        while True:
            magic, size, vector_size = struct.unpack_from("<IIH", context, offset)
            if magic == self._SVE_MAGIC and size > self._SVE_HEADER_SIZE:
                return int(offset + self._SVE_HEADER_SIZE + number * vector_size)
            if not size:
                return None
            offset += size


CPUS: Mapping[str, Cpu] = {"x86_64": _X86(), "aarch64": _AArch64()}
