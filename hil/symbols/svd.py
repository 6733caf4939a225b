"""Peripheral registers from a CMSIS-SVD file, flattened to dotted names such as "P0.PIN_CNF[3]"."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from hil.errors import TargetError

MAX_REGISTERS = 500_000
_MAX_DEPTH = 32
_INHERITED = ("size", "access")
#: The value that leaves a field alone, where writing back what was read would not.
_NEUTRAL = {f"{bit}To{verb}": bit == "zero" for bit in ("one", "zero") for verb in ("Clear", "Set", "Toggle")}


@dataclass(frozen=True)
class Field:
    name: str
    offset: int
    width: int
    meanings: Mapping[int, str]
    writable: bool
    neutral: bool | None

    @property
    def mask(self) -> int:
        return (1 << self.width) - 1 << self.offset


@dataclass(frozen=True)
class Register:
    name: str
    address: int
    size: int  # bytes
    readable: bool
    writable: bool
    changes_when_read: bool
    fields: Mapping[str, Field]


def read_svd(content: bytes, origin: str) -> dict[str, Register]:
    try:
        device = ElementTree.fromstring(content)
        if device.tag != "device":
            raise ValueError(f"its root is <{device.tag}>, not <device>")
        registers = {}
        for register in _Reader(device).registers():
            registers[register.name] = register
            if len(registers) > MAX_REGISTERS:
                raise ValueError(f"it has over {MAX_REGISTERS} registers")
    except (ElementTree.ParseError, ValueError, LookupError, RecursionError) as error:
        raise TargetError(f"{origin} is not a usable CMSIS-SVD file: {error}") from None
    return registers


def _number(text: str | None) -> int:
    if text is None:
        raise ValueError("an address, offset or size is missing")
    text = text.strip().lower().removeprefix("+")
    return int(text[1:], 2) if text[:1] == "#" else int(text, 0 if text[:2] in ("0x", "0b") else 10)


class _Reader:
    def __init__(self, device: Element) -> None:
        self._device = device
        self._parents = {child: parent for parent in device.iter() for child in parent}
        self._fields: dict[tuple[Element, bool], dict[str, Field]] = {}

    def registers(self) -> Iterator[Register]:
        defaults = {"size": "32", "access": "read-write"} | self._properties(self._device)
        for peripheral in self._device.iterfind("peripherals/peripheral"):
            base = _number(self._text(peripheral, "baseAddress"))
            inherited = defaults | self._properties(peripheral)
            # A derived peripheral's own registers add to, and replace, those of its base.
            lists = [each.find("registers") for each in reversed(list(self._lineage(peripheral)))]
            for name, offset in self._instances(peripheral):
                for children in lists:
                    yield from self._walk(
                        [] if children is None else list(children), name, base + offset, inherited
                    )

    def _walk(
        self, items: list[Element], prefix: str, base: int, inherited: dict[str, str]
    ) -> Iterator[Register]:
        for item in items:
            if item.tag not in ("cluster", "register"):
                continue
            properties = inherited | self._properties(item)
            for name, offset in self._instances(item):
                address = base + _number(self._text(item, "addressOffset")) + offset
                if item.tag == "register":
                    yield self._register(item, f"{prefix}.{name}", address, properties)
                else:
                    children = [child for each in reversed(list(self._lineage(item))) for child in each]
                    yield from self._walk(children, f"{prefix}.{name}", address, properties)

    def _register(self, item: Element, name: str, address: int, properties: dict[str, str]) -> Register:
        access = properties["access"].lower()
        elements = next(
            (found for each in self._lineage(item) if (found := each.findall("fields/field"))), []
        )
        key = item, access != "read-only"
        if key not in self._fields:
            writes = self._text(item, "modifiedWriteValues")
            self._fields[key] = {
                f.name: f for element in elements for f in self._field(element, key[1], writes)
            }
        fields = self._fields[key]
        return Register(
            name,
            address,
            max(1, _number(properties["size"]) // 8),
            readable=access.startswith("read"),
            writable=key[1] or any(field.writable for field in fields.values()),
            changes_when_read=any(self._text(each, "readAction") for each in (item, *elements)),
            fields=fields,
        )

    def _field(self, item: Element, writable: bool, writes: str | None) -> Iterator[Field]:
        if (span := self._text(item, "bitRange")) is not None:
            high, low = map(int, re.findall(r"\d+", span))
        elif self._text(item, "lsb") is not None:
            high, low = _number(self._text(item, "msb")), _number(self._text(item, "lsb"))
        else:
            low = _number(self._text(item, "bitOffset"))
            high = low + _number(self._text(item, "bitWidth") or "1") - 1
        if not 0 <= low <= high < 64:
            raise ValueError(f"the field {self._text(item, 'name')} has bits {high}..{low}")
        meanings = {
            _number(value): each.findtext("name", "").strip()
            for holder in self._lineage(item)
            for values in holder.iterfind("enumeratedValues")
            if values.findtext("usage", "").strip() != "write"
            for each in values.iterfind("enumeratedValue")
            if re.fullmatch(r"\s*(0[xX][\da-fA-F]+|(#|0b)[01]+|\d+)\s*", value := each.findtext("value", ""))
        }
        if access := self._text(item, "access"):
            writable = access != "read-only"
        neutral = _NEUTRAL.get(self._text(item, "modifiedWriteValues") or writes or "")
        for name, offset in self._instances(item):
            yield Field(
                name.replace("[", "").replace("]", ""),
                low + offset,
                high - low + 1,
                meanings,
                writable,
                neutral,
            )

    def _instances(self, item: Element) -> Iterator[tuple[str, int]]:
        name, count = item.findtext("name", "").strip(), self._text(item, "dim")
        if count is None or "%s" not in name:
            yield name, 0
            return
        step, listed = _number(self._text(item, "dimIncrement")), self._text(item, "dimIndex")
        if not 0 <= _number(count) <= MAX_REGISTERS:
            raise ValueError(f"{name} has {count} elements")
        indices = [str(index) for index in range(_number(count))]
        if listed and (span := re.fullmatch(r"(\d+)-\d+|([A-Z])-[A-Z]", listed)):
            indices = [
                str(int(span[1]) + n) if span[1] else chr(ord(span[2]) + n) for n in range(len(indices))
            ]
        elif listed:
            indices = [index.strip() for index in listed.split(",")]
        yield from ((name.replace("%s", index), step * n) for n, index in enumerate(indices))

    def _properties(self, item: Element) -> dict[str, str]:
        return {key: text for key in _INHERITED if (text := self._text(item, key))}

    def _text(self, item: Element, tag: str) -> str | None:
        texts = (each.findtext(tag) for each in self._lineage(item))
        return next((text.strip() for text in texts if text is not None), None)

    def _lineage(self, item: Element) -> Iterator[Element]:
        """The element, then what it derives from, and so on."""
        for _ in range(_MAX_DEPTH):
            yield item
            path = item.get("derivedFrom")
            if path is None:
                return
            item = self._resolve(item, path.split("."))
        raise ValueError("derivedFrom makes a loop")

    def _resolve(self, item: Element, names: list[str]) -> Element:
        """A plain name is a sibling's; a dotted one starts at a peripheral."""
        scope = self._parents[item] if len(names) == 1 else self._device
        for name in names:
            candidates = (*scope, *scope.iterfind("*/*"))
            found = next((each for each in candidates if each.findtext("name", "").strip() == name), None)
            if found is None:
                raise ValueError(f"derivedFrom names {'.'.join(names)}, which is not there")
            scope = found
        return scope
