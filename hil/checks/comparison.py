"""What the comparisons share: reading their operands, and failing with a picture of the difference."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hil.checks.evidence import Mismatch, Waveform
from hil.errors import ArgumentError

__tracebackhide__ = True

Array = NDArray[Any]

#: A waveform shows this many samples, around the one at fault.
WAVEFORM_SAMPLES = 1024


def as_array(value: object, what: str, kinds: str) -> Array:
    """`value` in this machine's byte order. `kinds` are the dtype kinds that make sense."""
    if np.ma.is_masked(value):
        raise ArgumentError(f"{what} has masked elements; select the others, or use .filled()")
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ArgumentError(f"{what} is not an array ({error}); give every row the same length") from None
    if array.dtype.kind not in kinds or array.dtype.hasobject:
        raise ArgumentError(
            f"{what} is a {type(value).__name__} of dtype {array.dtype}, which cannot be compared; "
            "pass numbers, an array or a Buffer"
        )
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def has_dtype(value: object) -> bool:
    """False for Python's own numbers and lists, whose width is not of the user's choosing."""
    return hasattr(value, "__array__") or isinstance(value, memoryview)


def require_same_shape(actual: Array, expected: Array) -> None:
    if actual.shape != expected.shape:
        raise Mismatch(
            f"the shapes differ: {actual.shape} against an expected {expected.shape}; nothing is broadcast"
        )


def subscript(flat_index: int, shape: tuple[int, ...]) -> str:
    return f"[{', '.join(map(str, np.unravel_index(flat_index, shape)))}]" if shape else "the value"


def show(number: Any) -> str:
    """A NumPy scalar in decimal and in hex, each enough to tell it from its neighbours."""
    if number.dtype.kind in "bc" or number.dtype.itemsize > 8:
        return f"{number!s}"
    size = number.dtype.itemsize
    return f"{number!s} ({int(number.view(f'u{size}')):#0{2 + 2 * size}x})"


def waveform(actual: Array, expected: Array, worst: int) -> Waveform | None:
    if actual.dtype.kind not in "biufc" or actual.size < 2:
        return None
    start = max(0, min(worst - WAVEFORM_SAMPLES // 2, actual.size - WAVEFORM_SAMPLES))
    pair = [array.flat[start : start + WAVEFORM_SAMPLES] for array in (actual, expected)]
    parts = {"real": np.real, "imaginary": np.imag} if np.iscomplexobj(pair[0]) else {"value": np.real}
    with np.errstate(all="ignore"):
        traces = {
            name: (part(pair[0]).astype(float).tolist(), part(pair[1]).astype(float).tolist())
            for name, part in parts.items()
        }
    return Waveform(start=start, worst=worst, size=actual.size, traces=traces)
