"""Python data that lives on the device for one request."""

from __future__ import annotations

import enum
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hil.errors import ArgumentError

Array = np.ndarray[Any, Any]


class Access(enum.IntEnum):
    WRITABLE = enum.auto()  # copied back
    CONST = enum.auto()  # C promised not to write
    FROZEN = enum.auto()  # C may write, but Python has nowhere to take it


#: A piece's size, its access, and its start modulo the alignment.
Shape = tuple[int, Access, int]
#: An array that a piece stands for, its offset in the piece, and whether it is copied back.
_View = tuple[Array, int, bool]
#: An array's index, where its bytes start and stop, and a `Struct.pack_into` for them, if one will do.
Output = tuple[int, int, int, Callable[[Any, int, bytes], None] | None]

_LARGEST_PACKED = 4096  # `pack_into` starts sooner than NumPy does, but fills with zeros first


class Staged:
    """One piece of device memory. Several arguments share one if they share memory in Python."""

    views: Sequence[_View] = ()
    #: The piece that has taken its place, and its offset in that.
    merged_into: tuple[Staged, int] | None = None
    skew = 0  # its start modulo the alignment
    address = 0

    def __init__(self, what: str, data: Any, size: int, access: Access, itemsize: int = 1) -> None:
        self.what = what
        #: Bytes of its own, in the device's order.
        self.data = data
        self.size = size
        self.access = access
        self.itemsize = itemsize

    @property
    def shape(self) -> Shape:
        return self.size, self.access, self.skew

    def __index__(self) -> int:
        """Its address, once the request has been placed."""
        if self.merged_into is None:
            return self.address
        return int(self.merged_into[0]) + self.merged_into[1]


def stage_array(array: Array, what: str, access: Access, pieces: list[Staged], skew: int = 0) -> Staged:
    """Add `array` to `pieces`, sharing memory with those that it overlaps."""
    native = array if array.dtype.isnative else array.astype(device_dtype(array.dtype))
    own = piece = Staged(what, native.tobytes(), array.nbytes, access, array.itemsize)
    own.skew = skew
    own.views = [(array, 0, access is Access.WRITABLE)]
    for other in pieces[:]:
        for view, _, _ in other.views:
            # Two different arrays that own their data cannot overlap, and that is the usual case.
            if view is array or ((array.base is not None or view.base is not None) and _overlap(view, array)):
                if (merged := _merge(other, piece)) is not None:
                    pieces.remove(other)
                    piece = merged
                break
    pieces.append(piece)
    return own


def output_for(array: Array, index: int, offset: int) -> Output:
    """How to copy back into arrays like this one, from that offset."""
    is_plain = array.flags.c_contiguous and array.dtype.isnative and 0 < array.nbytes <= _LARGEST_PACKED
    return index, offset, offset + array.nbytes, _packer(array.nbytes) if is_plain else None


@functools.cache
def _packer(size: int) -> Callable[[Any, int, bytes], None]:
    return struct.Struct(f"{size}s").pack_into


def assign(array: Array, content: Any, offset: int) -> None:
    """Fill any array from the device's bytes."""
    array[...] = np.ndarray(array.shape, device_dtype(array.dtype), content, offset)


def can_take_back(array: Array) -> bool:
    """Elements that share an address, as in a sliding window, could not each take their own value back."""
    if not array.flags.writeable or array.flags.forc:
        return array.flags.writeable
    extent = array.itemsize
    for stride, length in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if length > 1 and stride < extent:
            return False
        extent += stride * (length - 1)
    return True


def device_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def _overlap(a: Array, b: Array) -> bool:
    try:
        return bool(np.shares_memory(a, b, max_work=100_000))  # type: ignore[arg-type, unused-ignore]
    except np.exceptions.TooHardError:
        return True


def _start(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def _merge(first: Staged, second: Staged) -> Staged | None:
    """One piece for two that overlap; None if neither can be written, so that copies do as well."""
    arrays = [(view, writable) for piece in (first, second) for view, _, writable in piece.views]
    accesses = {first.access, second.access}
    what = f"{first.what} (which shares memory with {second.what.rpartition(': ')[2]})"
    if accesses == {Access.WRITABLE, Access.FROZEN}:
        raise ArgumentError(f"{what}: one view is read-only and both may be written; pass a copy of one")
    access = next(kind for kind in (Access.WRITABLE, Access.FROZEN, Access.CONST) if kind in accesses)
    layouts = {(_start(view), view.shape, view.strides, view.dtype) for view, _ in arrays}
    if len(layouts) == 1:
        merged = Staged(what, first.data, first.size, access, first.itemsize)
        merged.skew = max(first.skew, second.skew) if first.skew and second.skew else 0
        low = _start(arrays[0][0])
    elif all(view.flags.c_contiguous and view.dtype.isnative for view, _ in arrays):
        low = min(_start(view) for view, _ in arrays)
        data = bytearray(max(_start(view) + view.nbytes for view, _ in arrays) - low)
        for view, _ in arrays:
            data[_start(view) - low : _start(view) - low + view.nbytes] = view.tobytes()
        merged = Staged(what, data, len(data), access, first.itemsize)
        merged.skew = low % 8
    elif access is Access.WRITABLE:
        raise ArgumentError(
            f"{what}: overlapping views with gaps or another order cannot be one piece of device memory; "
            "pass contiguous views, or a copy of one"
        )
    else:
        return None
    merged.views = [(view, _start(view) - low, writable) for view, writable in arrays]
    for piece in (first, second):
        piece.merged_into = merged, min(_start(view) for view, _, _ in piece.views) - low
    return merged
