"""What a name or an address turns out to be."""

from __future__ import annotations

from dataclasses import dataclass

from hil.symbols.types import CType, FunctionType


@dataclass(frozen=True)
class Function:
    name: str
    address: int  # with its Thumb bit
    size: int
    type: FunctionType | None  # None without debug information


@dataclass(frozen=True)
class Variable:
    name: str
    address: int
    size: int
    type: CType | None


@dataclass(frozen=True)
class Constant:
    name: str
    value: int


@dataclass(frozen=True)
class Overloads:
    name: str
    functions: tuple[Function, ...]


@dataclass(frozen=True)
class Location:
    function: str | None
    file: str | None
    line: int | None
