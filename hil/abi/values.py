"""Python values to the little-endian bytes of any C type, and back. Nothing here touches a device.

`what` names the place for messages, such as "motor_set(): duty" or "cfg.taps[2]". Pointers are the
caller's business: `on_pointer(type, value, what, offset in the packed bytes)` gives the address for a
value, and `make_pointer(address, type)` the value for an address.
"""

from __future__ import annotations

import functools
import operator
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from hil.abi import scalars
from hil.abi.arrays import check_elements, check_shape, convert_array, dtype_of, within_numpy
from hil.abi.layout import (
    ExtendedStruct,
    check_size,
    find_member,
    innermost,
    is_byte,
    member_span,
    named_members,
    parts,
    same_type,
    select_members,
)
from hil.abi.scalars import show
from hil.errors import ArgumentError, Unsupported
from hil.symbols.types import (
    ArrayType,
    ComplexType,
    CType,
    FloatType,
    IntType,
    Member,
    PointerType,
    StructType,
)

_MOST_ELEMENTS_SHOWN = 32  # of an array in a record's repr

OnPointer = Callable[[PointerType, Any, str, int], int]
MakePointer = Callable[[int, PointerType], Any]


def pack(ctype: CType, value: Any, what: str, on_pointer: OnPointer, *, extend: bool = False) -> bytes:
    """The `ctype.size` bytes of a value. With `extend`, a flexible array member may make them longer.

    A value with an `_as_value()` method stands for the struct or array that the method returns.
    """
    if type(value) is Record and _is_just(value._type, ctype):
        return value._data
    if type(value) is dict and (data := _pack_numbers(ctype, value)) is not None:
        return data
    if isinstance(ctype, IntType):
        return scalars.pack_int(ctype, value, what)
    if isinstance(ctype, FloatType):
        return scalars.pack_float(ctype, value, what)
    if isinstance(ctype, PointerType):
        return on_pointer(ctype, value, what, 0).to_bytes(ctype.size, "little")
    if isinstance(ctype, ComplexType):
        return scalars.pack_complex(ctype, value, what)
    check_size(ctype, what)
    if hasattr(type(value), "_as_value"):
        value = value._as_value()
    if isinstance(ctype, ArrayType):
        return _pack_array(ctype, value, what, on_pointer)
    if isinstance(ctype, StructType) and ctype.complete:
        return _pack_struct(ctype, value, what, on_pointer, extend)
    raise Unsupported(
        f"{what}: Python cannot make a value of type {ctype.name}; pass a pointer to one instead"
    )


@functools.lru_cache(maxsize=1024)
def _is_just(given: StructType, wanted: CType) -> bool:
    return given.size == wanted.size and same_type(given, wanted)


def _pack_numbers(ctype: CType, members: dict[Any, Any]) -> bytes | None:
    """A struct of plain numbers, in one step. None for any other, and for one that must be refused."""
    packer = _numbers_packer(ctype, (*members, *map(type, members.values())))
    try:
        return None if packer is None else packer(members)
    except (struct.error, OverflowError):
        return None


@functools.lru_cache(maxsize=1024)
def _numbers_packer(ctype: CType, shape: tuple[Any, ...]) -> Callable[[Any], bytes] | None:
    """`shape` is a dict's keys, and then the types of its values."""
    given = dict(zip(shape[: len(shape) // 2], shape[len(shape) // 2 :], strict=True))
    if not isinstance(ctype, StructType) or not ctype.complete or ctype.is_union or len(given) < 2:
        return None
    names, layout, end = [member.name for member in ctype.members], "<", 0
    if set(names) != set(given) or None in names:
        return None
    for member in ctype.members:
        code = scalars.struct_code(member.type)
        is_plain = scalars.is_plain(member.type, given[member.name]) and code != "?"
        if not is_plain or member.bit_size is not None or member.offset < end:
            return None
        layout, end = f"{layout}{member.offset - end}x{code}", member.offset + member.type.size
    pack_all, pick = struct.Struct(f"{layout}{ctype.size - end}x").pack, operator.itemgetter(*names)
    return lambda members: pack_all(*pick(members))


def _shifted(on_pointer: OnPointer, base: int) -> OnPointer:
    return lambda ctype, value, what, offset: on_pointer(ctype, value, what, base + offset)


def _pack_struct(ctype: StructType, value: Any, what: str, on_pointer: OnPointer, extend: bool) -> bytes:
    if isinstance(value, Record):
        if not same_type(value._type, ctype) or (len(value._data) != ctype.size and not extend):
            raise ArgumentError(f"{what} is a {value._type.name}, but must be a {ctype.name}")
        return value._data
    if isinstance(value, np.ndarray | np.void) and value.dtype.names is not None:
        check_elements(ctype, value.dtype, what)
        if value.size != 1:
            raise ArgumentError(f"{what} has {value.size} elements, but is one {ctype.name}; pass array[i]")
        return value.tobytes()
    if not isinstance(value, Mapping):
        raise ArgumentError(
            f"{what}={show(value)} is not a {ctype.name}; pass a dict that names its members "
            f"({', '.join(named_members(ctype))}), a structured array or an object"
        )
    ctype = with_room_for(ctype, value) if extend else ctype
    data = bytearray(ctype.size)
    for member in select_members(ctype, value, what):
        item, where = value[member.name], f"{what}.{member.name}"
        span = slice(member.offset, member.offset + member_span(member))
        data[span] = pack_member(member, item, bytes(data[span]), where, _shifted(on_pointer, member.offset))
    return bytes(data)


def with_room_for(record: StructType, members: Mapping[Any, Any]) -> StructType:
    """The struct, grown so that its flexible array holds what `members` gives for it."""
    last = record.members[-1] if record.members else None
    if last is None or last.name not in members or not isinstance(last.type, ArrayType) or last.type.count:
        return record
    value = members[last.name]
    if isinstance(value, str):
        count = len(value.encode(errors="replace")) + 1
    else:
        count = len(value) if _is_sequence(value) else 0
    array = replace(last.type, count=count, size=count * last.type.element.size)
    grown = (*record.members[:-1], replace(last, type=array))
    size = max(record.size, last.offset + array.size)
    fields: dict[str, Any] = {"declared": record} | vars(
        replace(record, size=size, load_members=lambda: grown)
    )
    return ExtendedStruct(**fields)


def _is_sequence(value: object) -> bool:
    return isinstance(value, Sequence) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _pack_array(ctype: ArrayType, value: Any, what: str, on_pointer: OnPointer) -> bytes:
    element, shape = innermost(ctype)
    if isinstance(value, str | bytes | bytearray) and is_byte(ctype.element):
        return _pack_text(ctype, value, what)
    if not _is_sequence(value) or isinstance(value, str | bytes | bytearray):
        raise ArgumentError(
            f"{what}={show(value)} is not an array, as {ctype.name} needs; pass a list or an array"
        )
    if isinstance(value, np.ndarray) and value.dtype.names is not None:
        check_elements(element, value.dtype, what)
        return check_shape(value, shape, what).tobytes()
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc" and not isinstance(element, StructType):
        return check_shape(convert_array(value, dtype_of(element), what), shape, what).tobytes()
    if len(value) != shape[0]:
        hint = "give every element" if shape[0] else "a flexible array has no room here"
        raise ArgumentError(f"{what} has {len(value)} elements, but {ctype.name} has {shape[0]}; {hint}")
    return b"".join(
        pack(ctype.element, item, f"{what}[{index}]", _shifted(on_pointer, index * ctype.element.size))
        for index, item in enumerate(value)
    )


def encode_text(text: str, what: str) -> bytes:
    """A C string: UTF-8 and a NUL."""
    try:
        return text.encode() + b"\0"
    except UnicodeEncodeError as error:
        raise ArgumentError(f"{what}={show(text)} is not valid UTF-8 ({error.reason}); pass bytes") from None


def decode_text(data: bytes) -> str:
    return data.partition(b"\0")[0].decode(errors="backslashreplace")


class Chars(np.ndarray[Any, Any]):
    """A copy of a `char` array."""

    def string(self) -> str:
        """Its UTF-8 text, up to the first NUL or its end."""
        return decode_text(self.tobytes())

    def __array_wrap__(self, array: Any, *context: Any, **more: Any) -> Any:
        return np.asarray(array)[()]  # what is computed from text is plain numbers


def _pack_text(ctype: ArrayType, value: str | bytes | bytearray, what: str) -> bytes:
    """A char array's bytes. Text is padded with NULs, as in C; binary data that is too short is refused."""
    data = encode_text(value, what) if isinstance(value, str) else bytes(value)
    is_text = isinstance(value, str) or (isinstance(ctype.element, IntType) and ctype.element.is_char)
    if len(data) > ctype.size or (len(data) < ctype.size and not is_text):
        size = f"{len(data)} bytes{' with its NUL' if isinstance(value, str) else ''}"
        raise ArgumentError(f"{what}={show(value)} is {size}, but {ctype.name} holds {ctype.size}")
    return data.ljust(ctype.size, b"\0")


def pack_member(member: Member, value: Any, current: bytes, what: str, on_pointer: OnPointer) -> bytes:
    """The `member_span` bytes of a member. A bit-field keeps its neighbours' bits from `current`."""
    if member.bit_size is None or not isinstance(member.type, IntType):
        return pack(member.type, value, what, on_pointer)
    span = member_span(member)
    mask = (1 << member.bit_size) - 1 << member.bit_offset
    bits = scalars.to_int(member.type, value, what, member.bit_size) << member.bit_offset
    return (int.from_bytes(current[:span], "little") & ~mask | bits & mask).to_bytes(span, "little")


def unpack(ctype: CType, data: bytes, make_pointer: MakePointer) -> Any:
    """A Python scalar, a Record or a read-only array, from the start of `data`."""
    if isinstance(ctype, IntType):
        return scalars.unpack_int(ctype, data)
    if isinstance(ctype, FloatType):
        return scalars.unpack_float(ctype, data)
    if isinstance(ctype, PointerType):
        return make_pointer(int.from_bytes(data[: ctype.size], "little"), ctype)
    if isinstance(ctype, ComplexType):
        return scalars.unpack_complex(ctype, data)
    if isinstance(ctype, ArrayType):
        return _unpack_array(ctype, bytes(data[: ctype.size]), make_pointer)
    if isinstance(ctype, StructType) and ctype.complete:
        return Record(ctype, bytes(data[: ctype.size]), make_pointer)
    raise Unsupported(f"a value of type {ctype.name} cannot be read; read its bytes through a `uint8_t *`")


def _unpack_array(ctype: ArrayType, data: bytes, make_pointer: MakePointer) -> NDArray[Any]:
    element, shape = innermost(ctype)
    if not any(_needs_objects(part) for part in parts(element)):
        is_text = isinstance(ctype.element, IntType) and ctype.element.is_char
        return (Chars if is_text else np.ndarray)(shape, dtype_of(element), data)
    with within_numpy(ctype):
        array = np.empty(shape, object)
    items, size = array.reshape(-1), element.size
    for index in range(array.size):
        items[index] = unpack(element, data[index * size : (index + 1) * size], make_pointer)
    array.flags.writeable = False
    return array


def _needs_objects(ctype: CType) -> bool:
    """Whether a dtype would lose a pointer's type, the values of bit-fields, or that it is a union."""
    if isinstance(ctype, StructType):
        return ctype.is_union or any(member.bit_size is not None for member in ctype.members)
    return isinstance(ctype, PointerType)


def unpack_member(member: Member, data: bytes, make_pointer: MakePointer) -> Any:
    """The value of a member, from its own `member_span` bytes."""
    if member.bit_size is None or not isinstance(member.type, IntType):
        return unpack(member.type, data, make_pointer)
    stored = int.from_bytes(data[: member_span(member)], "little")
    return scalars.low_bits(member.type, stored >> member.bit_offset, member.bit_size)


class Record:
    """A read-only copy of a C struct or union: `value["member"]`, or `dict(value)` for them all.

    It equals a dict that names every member (one, of a union) with equal values. It has no public
    attribute, so none can be mistaken for a member.
    """

    __slots__ = ("_data", "_make_pointer", "_numbers", "_pointers", "_type")

    def __init__(self, ctype: StructType, data: bytes, make_pointer: MakePointer) -> None:
        self._type = ctype
        self._data = data
        self._make_pointer = make_pointer
        self._numbers, with_pointers = _sort_members(ctype)
        # Made at once: later, what they point into may have ended, and something else be there.
        self._pointers = {name: self._unpack(name) for name in with_pointers} if with_pointers else {}

    def __getitem__(self, name: str) -> Any:
        if isinstance(name, str):
            if unpack_number := self._numbers.get(name):
                return unpack_number(self._data)[0]
            if name in self._pointers:
                return self._pointers[name]
        return self._unpack(name)

    def _unpack(self, name: str) -> Any:
        member = find_member(self._type, name, "record")
        return unpack_member(member, self._data[member.offset :], self._make_pointer)

    def __setitem__(self, name: str, value: object) -> NoReturn:
        raise ArgumentError(
            f"this {self._type.name} is a read-only copy, so {name!r} cannot be set; "
            "change dict(value) instead"
        )

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"a record has no attribute {name!r}; read a member as value[{name!r}]")

    def __deepcopy__(self, memo: object) -> Record:
        return self  # it never changes, and its pointers refer to a device

    def __contains__(self, name: object) -> bool:
        return name in named_members(self._type)

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return ((name, self[name]) for name in named_members(self._type))

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Record):
            return same_type(self._type, other._type) and all(equal(v, other[name]) for name, v in self)
        if isinstance(other, np.void) and other.dtype.names is not None:
            other = {name: other[name] for name in other.dtype.names}
        if not isinstance(other, Mapping):
            return NotImplemented
        if set(other) != set(named_members(self._type)):
            try:
                select_members(self._type, other, "")
            except ArgumentError:
                return False
        return all(equal(self[name], value) for name, value in other.items())

    def __repr__(self) -> str:
        members = ", ".join(f"{name!r}: {self._show(name)}" for name in named_members(self._type))
        return f"({self._type.name}){{{members}}}"

    def _show(self, name: str) -> str:
        try:
            value = self[name]
        except Unsupported:
            return "..."
        if not isinstance(value, np.ndarray):
            return repr(value)
        return " ".join(np.array2string(value, separator=", ", threshold=_MOST_ELEMENTS_SHOWN).split())


@functools.lru_cache(maxsize=1024)
def _sort_members(ctype: StructType) -> tuple[dict[str, Callable[[bytes], tuple[Any, ...]]], list[str]]:
    """What reads each member that is a plain number, and the names of those that hold pointers."""
    members = named_members(ctype)
    numbers: dict[str, Callable[[bytes], tuple[Any, ...]]] = {
        name: struct.Struct(f"<{member.offset}x{code}").unpack_from
        for name, member in members.items()
        if member.bit_size is None
        and 0 <= member.offset <= ctype.size - member.type.size
        and (code := scalars.struct_code(member.type))
    }
    return numbers, [
        name
        for name, member in members.items()
        if member.type.size and any(isinstance(part, PointerType) for part in parts(member.type))
    ]


def equal(ours: Any, theirs: Any) -> bool:
    """Compare a member with any of the Python values that could have been packed into it."""
    if isinstance(ours, np.void) and ours.dtype.names is not None and isinstance(theirs, Mapping):
        return set(theirs) == set(ours.dtype.names) and all(equal(ours[k], v) for k, v in theirs.items())
    if not isinstance(ours, np.ndarray):
        return bool(ours == 0) if theirs is None else not _is_sequence(theirs) and bool(ours == theirs)
    if ours.ndim == ours.itemsize == 1 and isinstance(theirs, str):
        return ours.tobytes().partition(b"\0")[0] == theirs.encode()
    if ours.ndim == ours.itemsize == 1 and isinstance(theirs, bytes | bytearray):
        return ours.tobytes() == theirs.ljust(ours.size, b"\0")
    if not _is_sequence(theirs) or len(ours) != len(theirs):
        return False
    return all(map(equal, ours.tolist() if ours.ndim == 1 and ours.dtype.names is None else ours, theirs))
