"""Q-format fixed point."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from hil.checks.comparison import as_array, as_dtype
from hil.errors import ArgumentError


def to_q(x: object, bits: int, *, dtype: DTypeLike | None = None) -> Any:
    """Real numbers as fixed point with `bits` fractional bits: rounded (halves away from 0) and saturated.

    Q7 is int8, Q15 int16 and Q31 int32. `dtype` gives a format room for an integer part.

        hil.to_q([0.5, 1.0], 15)  # array([16384, 32767], dtype=int16)
    """
    bits = _checked_bits(bits, "to_q")
    narrowest = "i1" if bits <= 7 else "i2" if bits <= 15 else "i4"
    storage = as_dtype(narrowest if dtype is None else dtype, "to_q(): dtype")
    if storage.kind not in "iu" or storage.itemsize > 4:
        raise ArgumentError(f"to_q(): dtype={storage} must be an integer type of up to 32 bits")
    given = as_array(x, "to_q(): x", "biufc")
    if given.dtype.kind == "c":
        raise ArgumentError("to_q(): x is complex; interleave its parts first, with x.view(x.real.dtype)")
    values = given.astype(np.float64)
    if np.isnan(values).any():
        raise ArgumentError("to_q(): x holds a NaN, which fixed point cannot represent")
    limits = np.iinfo(storage)
    fraction, whole = np.modf(np.clip(values, limits.min / 2**bits, limits.max / 2**bits) * 2.0**bits)
    return (whole + np.trunc(2 * fraction)).astype(storage)[()]


def from_q(x: object, bits: int) -> Any:
    """Fixed-point integers with `bits` fractional bits as float64.

    hil.from_q(np.int16(16384), 15)  # 0.5
    """
    bits = _checked_bits(bits, "from_q")
    values = as_array(x, "from_q(): x", "biufc")
    if values.dtype.kind not in "iu" and values.size:
        raise ArgumentError(f"from_q(): x is {values.dtype}, but fixed-point samples are integers")
    return (values.astype(np.float64) / 2.0**bits)[()]


def _checked_bits(bits: object, function: str) -> int:
    if isinstance(bits, bool) or not isinstance(bits, numbers.Integral) or not 0 <= int(bits) <= 31:
        raise ArgumentError(f"{function}(): bits={bits!r} must be from 0 to 31, such as 15 for Q15")
    return int(bits)  # 2**np.int8(15) would wrap around
