"""Which arrays may stand for a pointer, and which conversions keep every value."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from hil.abi.arrays import check_elements, convert_array, dtype_of
from hil.abi.signature import ctype_of
from hil.errors import ArgumentError

PADDED = [("tag", "u1"), ("weight", "f8"), ("count", "u2")]
POINT = np.dtype([("x", "i2"), ("y", "i2")])


@pytest.mark.parametrize(
    ("element", "dtype"),
    [
        ("const int16_t", "i2"),
        ("char", "i1"),
        ("char", "u1"),
        ("char", "S5"),
        ("float", "c8"),
        ("double _Complex", "c16"),
        ("float[3][2]", "f4"),
        ("void", ">f8"),
        ("int *", "u4"),
        ("struct padded", np.dtype(PADDED, align=True)),
        ("struct header", [("kind", "u1"), ("length", "u4"), ("stamp", "u8")]),
        ("struct box", [("low", POINT), ("high", POINT)]),
        ("struct user", [("name", "S8"), ("key", "u1", 4), ("grid", "i2", (2, 3)), ("path", POINT, 2)]),
        ("struct event", [("kind", "u1"), ("padding", "V3"), ("key", "i4")]),
        ("struct status", [("raw", "u4")]),
        ("union word", [("real", "f4")]),
    ],
)
def test_arrays_that_suit(c, element, dtype):
    assert check_elements(c(element), np.dtype(dtype), "xs") is None


@pytest.mark.parametrize(
    ("element", "dtype", "message"),
    [
        ("int16_t", "i8", r"xs is an array of int64, but int16_t needs int16; .* \.astype\(np.int16\)"),
        ("int16_t", "u2", "needs int16"),
        ("int16_t", ">i2", "byte-swapped int16"),
        ("float", "f8", "needs float32"),
        ("float", "c16", "needs float32"),
        ("float", ">c8", "byte-swapped"),
        ("bool", "u1", "needs bool"),
        ("void", "O", "Python objects"),
        ("struct point", "i2", "int16 has no fields"),
        ("struct point", [("y", "i2"), ("x", "i2")], "'y' is at offset 0, but at 2 in C"),
        ("struct point", [("x", "i2"), ("z", "u2")], "C has no member 'z'"),
        ("struct point", [("x", "i2"), ("y", ">i2")], "'y' is >i2, but int16_t in C"),
        ("struct point", {"names": ["x"], "formats": ["i2"], "itemsize": 4}, "no field 'y'"),
        ("struct point", [("x", "i2"), ("y", "i2"), ("more", "u2")], "6 bytes, but 4 in C"),
        ("struct padded", PADDED, "'weight' is at offset 1, but at 8 in C"),
        ("struct status", [("mode", "u4")], "'mode' is a bit-field"),
    ],
)
def test_arrays_that_do_not(c, element, dtype, message):
    with pytest.raises(ArgumentError, match=message):
        check_elements(c(element), np.dtype(dtype), "xs")


def test_dtypes_have_the_c_layout(c):
    assert dtype_of(c("struct padded")) == np.dtype(PADDED, align=True)
    assert dtype_of(c("int16_t[2][3]")) == np.dtype(("i2", (2, 3)))
    assert dtype_of(c("struct status")).names == ("mode:3,trim:5,ready:1,code:16",)
    assert dtype_of(c("struct event")).fields["dy"][1] == 6


@pytest.mark.parametrize("dtype", ["?", "i1", "u8", "f2", "f8", "c8", ("i2", (2, 3)), PADDED])
def test_a_dtype_has_a_c_type(dtype):
    assert dtype_of(ctype_of(np.dtype(dtype), "arm")) == np.dtype(dtype)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    arrays.arrays(arrays.integer_dtypes() | arrays.unsigned_integer_dtypes() | arrays.floating_dtypes(), 2),
    st.sampled_from(["?", "i1", "u1", "i2", "u4", "i8", "u8"]),
    st.booleans(),
)
def test_integers_convert_exactly_or_not_at_all(source, dtype, as_list):
    low, high = (0, 1) if dtype == "?" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    value = source.tolist() if as_list else source
    if all(low <= x <= high and x == int(x) for x in source.tolist()):
        result = convert_array(value, np.dtype(dtype), "xs")
        assert (result.dtype, result.tolist()) == (dtype, source.tolist())
    else:
        with pytest.raises(ArgumentError, match=r"xs\[[01]\]="):
            convert_array(value, np.dtype(dtype), "xs")


def test_large_integers_do_not_pass_through_floats():
    assert convert_array([2**63 + 1, 1.0], np.dtype("u8"), "xs").tolist() == [2**63 + 1, 1]


@pytest.mark.parametrize(
    ("value", "dtype", "message"),
    [
        ([1.0, 1e39], "f4", r"xs\[1\]=1e\+39 does not fit float32"),
        ([10**400], "f8", "does not fit float64"),
        (2**64, "u8", "does not fit uint64"),
        ([1j], "f4", "cannot be converted"),
        (["1"], "i4", "cannot be converted"),
        ([1, None], "f4", r"xs\[1\]=None"),
        ([[1], [2, 3]], "i4", "ragged"),
        (np.ma.array([1, 2], mask=[0, 1]), "i8", "masked"),
        ({"x": 1}, POINT, "exactly the fields x, y"),
        ([1, 2], POINT, "exactly the fields x, y"),
        ([(1, 2), (3, 1 << 20)], POINT, r"xs\[1\].y=1048576 does not fit int16"),
    ],
)
def test_conversions_that_would_change_a_value(value, dtype, message):
    with pytest.raises(ArgumentError, match=message):
        convert_array(value, np.dtype(dtype), "xs")


def test_floats_round_and_infinity_stays():
    result = convert_array([0.1, -np.inf, np.nan], np.dtype("f4"), "xs")
    np.testing.assert_array_equal(result, np.array([0.1, -np.inf, np.nan], "f4"))


def test_fields_convert_by_name():
    swapped = np.array([(1, 2)], [("y", "i8"), ("x", ">i4")])
    assert convert_array(swapped, POINT, "xs").tolist() == [(2, 1)]
    assert convert_array([{"y": 1, "x": 2}, (3, 4)], POINT, "xs").tolist() == [(2, 1), (3, 4)]
