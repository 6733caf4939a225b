"""ulp_distance, assert_memory, assert_close and Q formats."""

import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hil import ArgumentError, assert_close, assert_memory, from_q, to_q, ulp_distance

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)
f32 = np.float32
FLT_MAX = np.finfo(f32).max


@seeded
@given(st.sampled_from([16, 32, 64]), st.data(), st.integers(0, 20))
def test_distance_counts_nextafter_steps(width, data, steps):
    kind = np.dtype(f"f{width // 8}").type
    start = end = kind(data.draw(st.floats(width=width, allow_nan=False, max_value=60000)))
    for _ in range(steps):
        end = np.nextafter(end, kind(np.inf))
    assert ulp_distance(start, end) == ulp_distance(end, start) == steps


def test_distance_between_every_float16_and_another():
    values = np.unique(np.arange(1 << 16, dtype=np.uint16).view(np.float16))[:-1]  # one zero, no NaN
    pivot = 40000
    assert ulp_distance(values, values[pivot]).tolist() == np.abs(np.arange(values.size) - pivot).tolist()


@pytest.mark.parametrize(
    ("a", "b", "distance"),
    [
        (0.0, -0.0, 1),
        (math.nan, -math.nan, 0),
        (math.nan, 1.0, math.inf),
        (math.inf, math.inf, 0),
        (f32(0.1), 0.1, 0),
        (np.array(1, ">f4"), f32(1 + 2**-23), 1),
        (np.int8(-128), np.int8(127), 255),
        (np.uint64(2**63), np.int64(2**63 - 1), 1),
        (np.complex64(1 + 1j), 1 + (1 + 2**-22) * 1j, 2),
    ],
)
def test_distance_by_definition(a, b, distance):
    assert ulp_distance(a, b) == distance


def test_large_integers_in_a_list_are_not_rounded():
    assert ulp_distance([2**63 + 1, 1], [2**63 + 2, 1]).tolist() == [1, 0]


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (np.array([1, -2], np.int16), [1, -2]),
        (np.array([1, -2], np.int16), b"\x01\x00\xfe\xff"),
        (bytearray(b"ab"), memoryview(b"ab")),
        (b"ab", [97, 98]),
        (np.array([np.nan, 0.1], f32), [np.nan, 0.1]),
        (np.arange(6).reshape(2, 3).T, np.array([[0, 3], [1, 4], [2, 5]])),
        (np.array([1, 2], ">i4"), np.array([1, 2], "<i4")),
        (5, 5),
        (np.array([1], ">i4"), b"\0\0\0\1"),
        (np.array([1, 3], np.longdouble), np.array([2, 6], np.longdouble) / 2),
        ([2**63 + 1, -1], [2**63 + 1, -1]),
    ],
)
def test_equal_memory(actual, expected):
    assert_memory(actual, expected)
    assert_memory(expected, actual)


@pytest.mark.parametrize(
    ("actual", "expected", "words"),
    [
        (f32([0.0]), f32([-0.0]), r"0.0 \(0x00000000\), expected -0.0 \(0x80000000\)"),
        (f32([np.nan]), -f32([np.nan]), "1 of 1"),
        (np.zeros(4, np.int32), np.zeros(4, f32), "dtypes differ"),
        (np.zeros(4, np.int32), 0, "shapes differ"),
        (np.zeros((4, 1)), np.zeros(4), "shapes differ"),
        (np.uint8([44]), [300], "does not fit"),
        (np.int16([1]), [1.5], "not an integer"),
        (np.int16([1]), b"\x01", "sizes differ"),
        (b"abc", b"", "sizes differ"),
        (b"\1\0\0\0", np.array([1], ">i4"), "2 of 4 bytes"),
        ([2**63 + 1, 1], [2**63 + 2, 1], "1 of 2"),
        ([2**63 + 1, -1], [2**63 + 3, -1], "1 of 2"),
        (b"abc", b"abd", r"\[2\] at offset 0x2: 99 \(0x63\), expected 100"),
        (np.int16([[0, 0], [0, 7]]), np.zeros((2, 2), np.int16), r"\[1, 1\] at offset 0x6: 7"),
        (np.ones(100), np.zeros(100), r"(?s)100 of 100.*and 92 more, the last at \[99\]"),
    ],
)
def test_different_memory(actual, expected, words):
    with pytest.raises(AssertionError, match=words):
        assert_memory(actual, expected)


def test_struct_padding_is_ignored_and_members_are_named():
    struct = np.dtype([("a", "u1"), ("b", "<i4")], align=True)
    dirty = np.frombuffer(b"\x01\x7f\x7f\x7f\x02\x00\x00\x00", struct)
    assert_memory(dirty, [{"a": 1, "b": 2}])
    with pytest.raises(AssertionError, match="b is 2, expected 3"):
        assert_memory(dirty, [{"a": 1, "b": 3}])


@pytest.mark.parametrize(
    ("actual", "expected", "enough", "too_little"),
    [
        (f32([1, 1 + 2**-22]), [1, 1], {"ulp": 2}, {"ulp": 1}),
        (float(f32(1 + 2**-23)), f32(1), {"ulp": 1}, {"ulp": 0}),
        (np.float64([1 + 2**-30]), f32([1]), {"ulp": 2**22}, {"ulp": 1000}),
        (np.complex64([1 + 1j]), [1 + (1 + 2**-23) * 1j], {"ulp": 1}, {"ulp": 0}),
        (np.int16([-32768]), np.int16([32767]), {"lsb": 65535}, {"lsb": 1}),
        (np.int16([3]), [3.4], {"lsb": 0.5}, {"lsb": 0.3}),
        (np.int64([2**62 + 1]), np.uint64([2**62]), {"lsb": 1}, {"lsb": 0}),
        (np.uint64([2**63, 1]), [2**63 + 2, 1], {"lsb": 2}, {"lsb": 1}),
        (np.int64([2**62, 1]), [2**62 + 2, 1.0], {"ulp": 2}, {"ulp": 1}),
        ([2**60 + 257, 0.5], [2**60 + 1, 0.5], {"ulp": 1}, {"ulp": 0}),
        (np.int16([3]), [3.4], {"lsb": Fraction(1, 2)}, {"lsb": Fraction(1, 3)}),
        (np.complex64([3 + 4j]), [3 + 6j], {"lsb": 2}, {"lsb": 1}),
        (np.int16([30300, -30300]), np.int16([30000, -30000]), {"snr_db": 39.99}, {"snr_db": 40.01}),
        ([1.01e300, math.nan], [1e300, math.nan], {"snr_db": 39.99}, {"snr_db": 40.01}),
        ([1.0], [1 + 0.1j], {"snr_db": 20}, {"snr_db": 20.1}),
        (np.int8([100, 2]), [100, 0], {"snr_db": 30, "lsb": 2}, {"snr_db": 30, "lsb": 1}),
    ],
)
def test_tolerances_are_sharp(actual, expected, enough, too_little):
    assert_close(actual, expected, **enough)
    with pytest.raises(AssertionError, match="the worst is"):
        assert_close(actual, expected, **too_little)


@pytest.mark.parametrize("tolerance", [{"ulp": 1e30}, {"snr_db": -1000}])
@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (f32([FLT_MAX]), [np.inf]),
        (f32([np.inf]), [FLT_MAX]),
        (f32([np.inf]), [-np.inf]),
        (f32([1, np.nan]), [1, 1]),
        (np.int16([1]), [np.nan]),
        (np.zeros((3, 1)), np.zeros(3)),
        (np.zeros(3), 0),
    ],
)
def test_what_fails_at_any_tolerance(actual, expected, tolerance):
    with pytest.raises(AssertionError):
        assert_close(actual, expected, **tolerance)


def test_silence():
    assert_close([0.0], [0.0], snr_db=300)
    with pytest.raises(AssertionError, match="-inf dB"):
        assert_close([1e-300], [0.0], snr_db=0)


def test_the_worst_sample_is_named():
    with pytest.raises(AssertionError) as failure:
        assert_close(np.int16([[0, 2], [9, 0]]), np.zeros((2, 2), np.int16), lsb=1)
    assert str(failure.value) == (
        "2 of 4 samples are off by more than 1 LSB; the largest error is 9\n"
        "  the worst is [1, 0]: 9 (0x0009), expected 0 (0x0000)"
    )


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: assert_close([1], [1]), "needs ulp="),
        (lambda: assert_close([1], [1], ulp=math.nan), "finite"),
        (lambda: assert_close([1], [1], lsb=-1), "0 or more"),
        (lambda: assert_close([], [], ulp=1), "no samples"),
        (lambda: assert_close([0.1], [0.9], lsb=1), "integer samples"),
        (lambda: assert_close(None, None, ulp=1), "NoneType"),
        (lambda: assert_close([[1], [1, 2]], [1], ulp=1), "same length"),
        (lambda: assert_memory(np.ma.array([1], mask=True), [1]), "masked"),
        (lambda: assert_memory(None, None), "NoneType"),
        (lambda: ulp_distance([1, 2], [1, 2, 3]), "broadcast"),
        (lambda: to_q(math.nan, 15), "NaN"),
        (lambda: assert_close([1], [1], ulp=10**400), "finite"),
        (lambda: to_q(0.5, 15, dtype="q15"), "not a dtype"),
        (lambda: to_q([[1], [1, 2]], 15), "same length"),
        (lambda: to_q(1j, 15), "complex"),
        (lambda: to_q(0.5, 32), "0 to 31"),
        (lambda: to_q(0.5, 15, dtype=float), "integer type"),
        (lambda: from_q(0.5, 15), "integers"),
    ],
)
def test_refusals(call, words):
    with pytest.raises(ArgumentError, match=words):
        call()


@seeded
@given(st.sampled_from([7, 15, 31]), st.floats(-2, 2))
def test_q_formats_against_exact_arithmetic(bits, x):
    nearest = int(math.copysign(math.floor(abs(Fraction(x)) * 2**bits + Fraction(1, 2)), x))
    q = to_q(x, bits)
    assert (q, q.dtype) == (max(-(2**bits), min(nearest, 2**bits - 1)), np.dtype(f"int{bits + 1}"))
    assert from_q(q, bits) == Fraction(int(q), 2**bits)


def test_q_halves_infinities_and_integer_parts():
    assert to_q([0.5 / 128, -2.5 / 128, np.inf, -np.inf], 7).tolist() == [1, -3, 127, -128]
    assert to_q(2.5, 15, dtype=np.int32) == 81920
    assert to_q([0.5, 2], np.int8(15)).tolist() == [16384, 32767]
