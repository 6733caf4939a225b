"""Input generators, and the values that they stand for once a parameter's type is known.

Values are numbered by *keys*: unsigned integers in the order of the values, with -0 just below +0 and NaNs
beyond the infinities. Any case can be computed from its index alone, so chunks and shards change nothing.
"""

from __future__ import annotations

import numbers
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from hil.abi.arrays import convert_array
from hil.checks.comparison import Array
from hil.errors import ArgumentError

_GOLDEN = 0x9E3779B97F4A7C15
_u64 = np.uint64


@dataclass(frozen=True, eq=False)
class Generator:
    """Made by `exhaustive` and `sampled`."""

    _low: Any
    _high: Any
    _special: Any
    _count: int | None = None
    _seed: int = 0


def exhaustive(low: float | None = None, high: float | None = None, *, special: Any = False) -> Generator:
    """Every value of the parameter's type from `low` to `high`, both included, in order.

    The ends are rounded to that type. With neither, every bit pattern is tried, NaNs too. `special=True` adds
    the type's edge cases (zeros, ones, extremes, subnormals, infinities, NaN); a list adds those values.
    """
    return Generator(low, high, special)


def sampled(
    low: float | None = None,
    high: float | None = None,
    *,
    count: int = 100_000,
    seed: int = 0,
    special: Any = False,
) -> Generator:
    """`count` of the values of `exhaustive(low, high)`, each as likely as any other. `seed` decides which."""
    for name, value, least in (("count", count, 1), ("seed", seed, 0)):
        if (
            isinstance(value, bool)
            or not isinstance(value, numbers.Integral)
            or not least <= int(value) < 2**64
        ):
            raise ArgumentError(f"sampled(): {name}={value!r} must be an integer from {least} to 2**64 - 1")
    return Generator(low, high, special, int(count), int(seed))


def to_keys(values: Array) -> Array:
    bits = values.view(f"u{values.itemsize}")
    if values.dtype.kind in "bu":
        return bits
    sign = bits.dtype.type(1 << 8 * values.itemsize - 1)
    return np.asarray(bits ^ sign if values.dtype.kind == "i" else bits ^ (_sign_fill(bits) | sign))


def from_keys(keys: Array, dtype: np.dtype[Any]) -> Array:
    bits = keys.astype(f"u{dtype.itemsize}")
    if dtype.kind in "if":
        sign = bits.dtype.type(1 << 8 * dtype.itemsize - 1)
        bits ^= sign if dtype.kind == "i" else ~_sign_fill(bits) | sign
    return bits.view(dtype)


def _sign_fill(bits: Array) -> Array:
    return np.asarray(bits.view(f"i{bits.itemsize}") >> 8 * bits.itemsize - 1).view(bits.dtype)


class Source(ABC):
    """One parameter's values. `first_key` and `last_key` bound all but the special ones."""

    def __init__(self, count: int, keys: tuple[int, int], special: Array) -> None:
        self.count = count
        self.first_key, self.last_key = keys
        self.special = special
        self.dtype = special.dtype

    @abstractmethod
    def take(self, indices: Array) -> Array:
        """The values at these uint64 indices, each below `count`."""


class Enumeration(Source):
    def take(self, indices: Array) -> Array:
        return from_keys(indices + _u64(self.first_key), self.dtype)


class Sample(Source):
    """SplitMix64, whose nth output needs no earlier one. Each parameter has a stream of its own."""

    def __init__(self, count: int, keys: tuple[int, int], special: Array, seed: int, stream: int) -> None:
        super().__init__(count, keys, special)
        self._origin = _mix(_mix(np.array([seed], _u64) + _u64(_GOLDEN)) + _u64(stream))[0]

    def take(self, indices: Array) -> Array:
        random = _mix(indices * _u64(_GOLDEN) + self._origin)
        span = self.last_key - self.first_key + 1
        return from_keys(
            (_scale(random, span) if span < 2**64 else random) + _u64(self.first_key), self.dtype
        )


class Listing(Source):
    def __init__(self, values: Array) -> None:
        keys = to_keys(values)
        super().__init__(values.size, (int(keys.min()), int(keys.max())) if keys.size else (0, 0), values[:0])
        self._values = values

    def take(self, indices: Array) -> Array:
        return self._values[indices]


def bind(given: object, dtype: np.dtype[Any], position: int, what: str) -> Source:
    """The values that a generator or an array gives to the parameter at `position`."""
    if not isinstance(given, Generator):
        return Listing(convert_array(given, dtype, what).ravel())
    keys = _key_range(given._low, given._high, dtype, what)
    if given._special is True:
        special = _edge_cases(dtype)
    else:
        listed = [] if given._special is False or given._special is None else given._special
        special = convert_array(listed, dtype, f"{what}: special").ravel()
    if given._count is None:
        return Enumeration(keys[1] - keys[0] + 1, keys, special)
    return Sample(given._count, keys, special, given._seed, position)


def _key_range(low: Any, high: Any, dtype: np.dtype[Any], what: str) -> tuple[int, int]:
    if low is None and high is None and dtype.kind != "b":
        return 0, 256**dtype.itemsize - 1
    least, most = _extremes(dtype)
    keys = []
    for name, end in (("low", least if low is None else low), ("high", most if high is None else high)):
        value = convert_array(end, dtype, f"{what}: {name}")
        if value.ndim or np.isnan(value):
            raise ArgumentError(f"{what}: {name}={end!r} must be a number; special= adds other values")
        keys.append(int(to_keys(value.ravel())[0]))
    if keys[0] > keys[1]:
        raise ArgumentError(f"{what}: low={low!r} is above high={high!r}, so the sweep would have no cases")
    return keys[0], keys[1]


def _extremes(dtype: np.dtype[Any]) -> tuple[float, float]:
    if dtype.kind == "b":
        return 0, 1
    return (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def _edge_cases(dtype: np.dtype[Any]) -> Array:
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
        return np.array(sorted({low, low + 1, max(low, -1), 0, 1, high - 1, high}), dtype)
    info = np.finfo(dtype)
    tiniest, normal = info.smallest_subnormal, info.smallest_normal
    positive = np.array([0, tiniest, normal - tiniest, normal, 1, info.max, np.inf], dtype)
    return np.concatenate([positive, -positive, np.array([np.nan], dtype)])


def _mix(x: Array) -> Array:
    x = (x ^ x >> _u64(30)) * _u64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> _u64(27)) * _u64(0x94D049BB133111EB)
    return np.asarray(x ^ x >> _u64(31))


def _scale(x: Array, span: int) -> Array:
    """The upper half of the 128-bit product, which unlike a remainder favours no part of the range."""
    shift, mask = _u64(32), _u64(0xFFFFFFFF)
    x_high, x_low, high, low = x >> shift, x & mask, _u64(span >> 32), _u64(span & 0xFFFFFFFF)
    middle = x_high * low + (x_low * low >> shift)
    if not high:
        return np.asarray(middle >> shift)
    return np.asarray(x_high * high + (middle >> shift) + ((middle & mask) + x_low * high >> shift))
