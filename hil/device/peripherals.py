"""Peripheral registers by their SVD names: `device.peripherals.GPIOA.ODR`."""

from __future__ import annotations

import difflib
import numbers
import re
from collections.abc import Iterator, Mapping
from typing import Any, Self

from hil.device.session.session import Session
from hil.errors import ArgumentError, SymbolError, TargetError, Unsupported
from hil.symbols.svd import Field, Register, read_svd

__tracebackhide__ = True

#: Vendors often leave `readAction` out, so a dump also spares what is named like a data register.
_DATA_REGISTER = re.compile(r"(R?DR|RXD|RXDR|RXDATA|RDATA|DATA|RBR|D|POPR|\w*FIFO(RD)?)\d*")


def load_registers(session: Session) -> dict[str, Register]:
    target, debug = session.core.backend.target, session.core.debug
    if target.svd is not None:
        try:
            return read_svd(target.svd.read_bytes(), str(target.svd))
        except OSError as error:
            raise TargetError(f"{target.path}: cannot read the SVD file: {error}") from None
    content = debug.svd() if debug else None
    if content is None:
        raise Unsupported(
            f"{target.name} has no description of its peripherals; set `svd:` in the target file"
        )
    return read_svd(content, f"the SVD file of {target.name}")


class RegisterValue(int):
    """What a register held when it was read. Its fields are attributes or items, and can be assigned."""

    _session: Session
    _register: Register

    def __new__(cls, session: Session, register: Register) -> Self:
        self = super().__new__(cls, _read(session, register))
        vars(self).update(_session=session, _register=register)
        return self

    def __getattr__(self, name: str) -> int:
        field = self._field(name)
        return (self & field.mask) >> field.offset

    def __setattr__(self, name: str, value: object) -> None:
        """Read, modify, write; flags that writing back would clear are left alone."""
        register, field = self._register, self._field(name)
        what = f"{register.name}.{name}"
        if not field.writable:
            raise ArgumentError(f"{what} is read-only")
        number = next((n for n, meaning in field.meanings.items() if meaning == value), value)
        word = _read(self._session, register) & ~field.mask | _fit(number, field.width, what) << field.offset
        for other in register.fields.values():
            if other.neutral is not None and not other.mask & field.mask:
                word = word & ~other.mask | other.mask * other.neutral
        _write(self._session, register, word)

    __getitem__, __setitem__ = __getattr__, __setattr__

    def __iter__(self) -> Iterator[tuple[str, int]]:
        return ((name, self[name]) for name in self._register.fields)

    def __repr__(self) -> str:
        fields = self._register.fields
        shown = (f"{name}={fields[name].meanings.get(value, value)}" for name, value in self)
        return f"{int(self):#0{2 + 2 * self._register.size}x}" + (f" ({', '.join(shown)})" if fields else "")

    def _field(self, name: str) -> Field:
        if name not in self._register.fields:
            raise SymbolError(
                f"{self._register.name} has no field {name}; {_advice(name, list(self._register.fields))}"
            )
        return self._register.fields[name]


class Peripherals:
    """All peripherals, one of them, or a cluster or array within one. Naming a register reads it."""

    _session: Session
    _registers: Mapping[str, Register]
    _path: str

    def __init__(self, session: Session, registers: Mapping[str, Register], path: str = "") -> None:
        vars(self).update(_session=session, _registers=registers, _path=path)

    def __getitem__(self, key: str | int) -> Any:
        path = self._join(key)
        if path in self._registers:
            return RegisterValue(self._session, self._registers[path])
        within = {
            name: each for name, each in self._registers.items() if name.startswith((f"{path}.", f"{path}["))
        }
        if not within:
            raise self._unknown(key)
        return Peripherals(self._session, within, path)

    def __setitem__(self, key: str | int, value: object) -> None:
        register = self._registers.get(self._join(key))
        if register is None:
            raise self._unknown(key)
        _write(self._session, register, _fit(value, 8 * register.size, register.name))

    __getattr__, __setattr__ = __getitem__, __setitem__

    def __iter__(self) -> Iterator[tuple[str, RegisterValue]]:
        """A dump: (name, value) for each register that can be read without changing anything."""
        for name, register in self._registers.items():
            is_data = _DATA_REGISTER.fullmatch(name.rpartition(".")[2])
            if register.readable and not register.changes_when_read and not is_data:
                yield name, RegisterValue(self._session, register)

    def __dir__(self) -> list[str]:
        rests = (name[len(self._path) :].lstrip(".") for name in self._registers)
        return sorted({re.split(r"(?<!^)[.[]", rest)[0] for rest in rests})

    def __repr__(self) -> str:
        return f"<{self._path or 'peripherals'}: {len(self._registers)} registers>"

    def _join(self, key: str | int) -> str:
        return f"{self._path}.{key}".lstrip(".") if isinstance(key, str) else f"{self._path}[{key}]"

    def _unknown(self, key: str | int) -> SymbolError:
        start = len(self._path) + bool(self._path)
        known = [name[start:] for name in self._registers] if "." in str(key) else dir(self)
        return SymbolError(f"there is no register {self._join(key)}; {_advice(str(key), known)}")


def _advice(name: str, known: list[str]) -> str:
    near = difflib.get_close_matches(name.upper(), known, n=3)
    return f"did you mean {', '.join(near)}?" if near else f"there are: {', '.join(known[:40]) or 'none'}"


def _fit(value: object, bits: int, what: str) -> int:
    if not isinstance(value, numbers.Integral) or not 0 <= int(value) < 1 << bits:
        raise ArgumentError(f"{what}={value!r} does not fit its {bits} bit(s)")
    return int(value)


def _read(session: Session, register: Register) -> int:
    if not register.readable:
        raise ArgumentError(f"{register.name} is write-only; assign to it whole")
    session.ensure()
    return int.from_bytes(session.read(register.address, register.size), "little")


def _write(session: Session, register: Register, value: int) -> None:
    if not register.writable:
        raise ArgumentError(f"{register.name} is read-only")
    session.ensure()
    session.write(register.address, value.to_bytes(register.size, "little"))
