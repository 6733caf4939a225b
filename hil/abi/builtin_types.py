"""The C types that need no debug information: the basic ones, and the standard headers' typedefs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache

from hil.symbols.types import VOID, ComplexType, CType, FloatType, IntType

_COMPLEX = {"_Complex", "complex"}
SPECIFIERS = _COMPLEX | {
    *("void", "bool", "_Bool", "char", "short", "int", "long", "signed", "unsigned", "__int128"),
    *("float", "double", "_Float16", "__fp16"),
}


def _integer(name: str, size: int, signed: bool) -> IntType:
    return IntType(name=name, size=size, align=size, signed=signed)


def basic_type(words: Sequence[str], machine: str) -> CType | None:
    """The type that specifiers such as `unsigned long int` name, in any order; None if there is none."""
    name = " ".join(words)
    is_32_bit = machine == "arm"
    real = [word for word in words if word not in _COMPLEX]
    key = " ".join(sorted(real))
    floats = {"_Float16": 2, "__fp16": 2, "float": 4, "double": 8, "double long": 8 if is_32_bit else 16}
    if size := floats.get(key):
        part = FloatType(name=" ".join(real), size=size, align=size)
        if len(real) == len(words):
            return part
        return (
            ComplexType(name=name, size=2 * size, align=size, part=part)
            if len(words) == len(real) + 1
            else None
        )
    if name == "void":
        return VOID
    if name in ("bool", "_Bool"):
        return replace(_integer(name, 1, False), is_bool=True)
    if name == "char":
        return replace(_integer(name, 1, machine == "x86_64"), is_char=True)
    rest = sorted(word for word in words if word not in ("signed", "unsigned"))
    sizes = {"char": 1, "short": 2, "int short": 2, "": 4, "int": 4, "long long": 8, "int long long": 8}
    sizes |= {"long": 4, "int long": 4} if is_32_bit else {"long": 8, "int long": 8, "__int128": 16}
    size = sizes.get(" ".join(rest))
    return _integer(name, size, "unsigned" not in words) if size and len(words) - len(rest) <= 1 else None


@cache
def standard_typedefs(machine: str) -> Mapping[str, CType]:
    word = 4 if machine == "arm" else 8
    sizes = {"int8_t": 1, "int16_t": 2, "int32_t": 4, "int64_t": 8, "intptr_t": word, "intmax_t": 8}
    types = [_integer(name, size, True) for name, size in sizes.items()]
    types += [_integer(f"u{name}", size, False) for name, size in sizes.items()]
    types += [_integer(name, word, name != "size_t") for name in ("size_t", "ssize_t", "ptrdiff_t")]
    return {ctype.name: ctype for ctype in types}
