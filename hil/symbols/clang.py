"""Where Clang's DWARF does not describe the function that Clang emitted."""

from __future__ import annotations

import re

from hil.symbols.dwarf.constants import At
from hil.symbols.dwarf.ranges import expression_at
from hil.symbols.dwarf.units import Die
from hil.symbols.elf import ElfSymbol
from hil.symbols.program import Program
from hil.symbols.sightings import ARGUMENT_REGISTERS
from hil.symbols.typereader import declared_parameters
from hil.symbols.types import FunctionType, IntType, PointerType, VoidType

_OP_REG0 = 0x50
_LOWEST_TELLING_ADDRESS = 0x10000  # a smaller word in the image is too likely to be some other number
_VECTOR_BYTES = 64 * 4  # as much of the table as is surely vectors
_BUILT_BY_HIL = "hil_code_end"  # our own builds pin the signatures of statics


def may_have_changed(program: Program, die: Die, symbol: ElfSymbol, ctype: FunctionType) -> bool:
    """When LLVM sees every call of a function, it may drop unused parameters and results, replace a pointer
    by what it points to, or pass floats in other registers. It keeps the name. Only recent versions mark
    some of that with DW_CC_nocall, so such a function is trusted only on evidence."""
    is_optimised = At.CALL_ALL_CALLS in die or At.GNU_ALL_CALL_SITES in die
    if symbol.is_global or not is_optimised or "clang" not in die.unit.producer:
        return False
    if program.elf.symbol(_BUILT_BY_HIL) or _address_is_stored(program, symbol):
        return False
    return not (isinstance(ctype.result, VoidType) and _parameters_are_in_place(program, die, symbol, ctype))


def _address_is_stored(program: Program, symbol: ElfSymbol) -> bool:
    """In a vector table, a table of callbacks or a literal pool: then not every call is known."""
    size = program.elf.word_size
    if symbol.address < _LOWEST_TELLING_ADDRESS or size == 8:  # the host's addresses are stored on loading
        stores = [s for s in program.elf.sections if s.address == program.elf.vector_table]
        chunks = [(s.address, program.elf.read(s.address, min(s.size, _VECTOR_BYTES))) for s in stores]
    else:
        chunks = list(program.elf.chunks)
    pattern = re.escape(symbol.address.to_bytes(size, program.elf.byte_order))
    return any(
        (start + match.start()) % size == 0 for start, data in chunks for match in re.finditer(pattern, data)
    )


def _parameters_are_in_place(program: Program, die: Die, symbol: ElfSymbol, ctype: FunctionType) -> bool:
    """Is each one a word that, on entry, is in the register that the ABI gives it?"""
    registers = ARGUMENT_REGISTERS.get(program.elf.machine, ())
    declared, _ = declared_parameters(die)
    if len(declared) > len(registers):
        return False
    entry = program.elf.code_address(symbol.address)
    concrete = {child.first_origin: child for child in die.children()}
    for parameter, origin, register in zip(ctype.parameters, declared, registers, strict=False):
        is_word = (
            isinstance(parameter.type, IntType | PointerType) and parameter.type.size <= program.elf.word_size
        )
        copy = concrete.get(origin)
        if not is_word or not copy or expression_at(copy, At.LOCATION, entry) != bytes([_OP_REG0 + register]):
            return False
    return True
