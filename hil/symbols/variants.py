"""Functions that do not follow the calling convention of the file that holds them."""

from __future__ import annotations

from dataclasses import replace

from hil.errors import SymbolError
from hil.symbols.dwarf.constants import At, Convention, Tag
from hil.symbols.dwarf.ranges import expression_at
from hil.symbols.dwarf.units import Die
from hil.symbols.elf import ElfFile
from hil.symbols.types import FloatType, FunctionType, IntType, PointerType, StructType

_LLVM_AAPCS, _LLVM_AAPCS_VFP = 0xC3, 0xC4  # DW_CC_*
# As DW_OP_regN.
_R0_TO_R3 = (b"\x50", b"\x51", b"\x52", b"\x53")
_RCX = b"\x52"


def with_convention(
    elf: ElfFile, name: str, address: int, ctype: FunctionType, die: Die | None
) -> FunctionType:
    """`ctype`, marked if it keeps its floats in core registers. Raises SymbolError for any other variant.

    Clang records a function's convention. GCC does not, but optimised code says where the parameters arrive.
    """
    stated = (die and die.inherited(At.CALLING_CONVENTION)) or Convention.NORMAL
    is_hard = elf.machine == "arm" and elf.float_abi == "hard"
    arrivals = _arrivals(elf, address, ctype, die) if die and die.unit.producer.startswith("GNU") else []
    if stated not in (Convention.NORMAL, _LLVM_AAPCS) and not (is_hard and stated == _LLVM_AAPCS_VFP):
        raise _own_convention(name, f"DW_CC {stated:#x}")
    if elf.machine == "x86_64" and _is_ms_abi(ctype, arrivals):
        raise _own_convention(name, "ms_abi")
    if is_hard and (
        stated == _LLVM_AAPCS or _has_core_floats(ctype, arrivals) or _is_helper(elf, name, address)
    ):
        return replace(ctype, core_floats=True)
    return ctype


def _own_convention(name: str, which: str) -> SymbolError:
    return SymbolError(
        f"{name}() has a calling convention of its own ({which}); call it from a plain function"
    )


def _arrivals(elf: ElfFile, address: int, ctype: FunctionType, die: Die) -> list[bytes | None]:
    """Each parameter's location at the first instruction."""
    entry = elf.code_address(address)
    by_name = {child.name: child for child in die.children(Tag.PARAMETER)}
    found = (by_name.get(parameter.name) if parameter.name else None for parameter in ctype.parameters)
    return [expression_at(child, At.LOCATION, entry) if child else None for child in found]


def _is_ms_abi(ctype: FunctionType, arrivals: list[bytes | None]) -> bool:
    """Its first parameter is in rcx. One that is merely assigned from the fourth shares that register."""
    if not arrivals or isinstance(ctype.result, StructType):
        return False
    is_word = isinstance(ctype.parameters[0].type, IntType | PointerType)
    return is_word and arrivals[0] == _RCX and arrivals.count(_RCX) == 1


def _has_core_floats(ctype: FunctionType, arrivals: list[bytes | None]) -> bool:
    """As under pcs("aapcs"). A double is in two pieces, of which the first tells."""
    registers = [(arrival or b"")[:1] for arrival in arrivals]
    return any(
        isinstance(parameter.type, FloatType) and register in _R0_TO_R3 and registers.count(register) == 1
        for parameter, register in zip(ctype.parameters, registers, strict=False)
    )


def _is_helper(elf: ElfFile, name: str, address: int) -> bool:
    """The run-time ABI's helpers, such as __aeabi_dadd and its alias __adddf3, never use VFP registers."""
    return name.startswith("__") and any(
        symbol.address == address for symbol in elf.symbols_starting("__aeabi_")
    )
