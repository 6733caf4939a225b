"""Input generators, and how they combine."""

import itertools

import numpy as np
import pytest

from hil import ArgumentError, exhaustive, sampled
from hil.checks.cases import Cases
from hil.checks.generators import bind


def cases_of(dtype, *inputs):
    return Cases([bind(given, np.dtype(dtype), at, "x") for at, given in enumerate(inputs)], "f")


def columns(dtype, *inputs):
    cases = cases_of(dtype, *inputs)
    return cases.take(0, cases.count)


def rows(dtype, *inputs):
    return list(zip(*(column.tolist() for column in columns(dtype, *inputs)), strict=True))


def test_floats_come_in_order_with_both_ends_and_both_zeros():
    (values,) = columns("f2", exhaustive(-0.1, 3))
    every = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    inside = every[(every >= np.float16(-0.1)) & (every <= 3)]
    assert values.tolist() == sorted(inside.tolist())
    assert np.signbit(values[values == 0]).tolist() == [True, False]
    assert cases_of("f4", exhaustive(0.5, 1)).count == 2**23 + 1


def test_no_ends_means_every_bit_pattern():
    (values,) = columns("f2", exhaustive())
    assert np.unique(values.view(np.uint16)).size == values.size == 1 << 16
    assert cases_of("f4", exhaustive()).count == 2**32
    assert rows("?", exhaustive()) == [(False,), (True,)]


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u4", "i8", "u8"])
def test_the_ends_of_integers(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    assert rows(dtype, exhaustive(high=low + 1)) == [(low,), (low + 1,)]
    assert rows(dtype, exhaustive(high - 1)) == [(high - 1,), (high,)]


def test_products_and_pairs():
    assert rows("i2", exhaustive(-1, 1), 7, exhaustive(4, 5)) == list(
        itertools.product([-1, 0, 1], [7], [4, 5])
    )
    assert rows("i2", [1, 2], exhaustive(8, 9), [3, 4]) == [(1, 8, 3), (1, 9, 3), (2, 8, 4), (2, 9, 4)]
    x, y = columns("f4", sampled(0, 1, count=500), sampled(0, 1, count=500))
    assert x.size == 500
    assert not np.any(x == y)


def test_samples_depend_on_the_seed_alone():
    cases = cases_of("f4", sampled(-1, 1, count=100, seed=3))
    (whole,) = cases.take(0, 100)
    assert np.concatenate([cases.take(at, at + 20)[0] for at in range(0, 100, 20)]).tolist() == whole.tolist()
    assert not set(whole) & set(columns("f4", sampled(-1, 1, count=100, seed=4))[0])
    assert rows("u1", sampled(count=4, seed=1)) == [
        (10,),
        (110,),
        (108,),
        (138,),
    ]  # a recorded seed keeps its meaning


@pytest.mark.parametrize(
    ("dtype", "generator", "bucket", "buckets"),
    [
        ("f4", sampled(1, 255.99999, count=40000), lambda x: np.frexp(x)[1] - 1, 8),
        ("i1", sampled(-2, 2, count=40000), lambda x: x + 2, 5),
        ("u8", sampled(0, 3 * 2**62 - 1, count=40000), lambda x: x >> 62, 3),
        ("u8", sampled(count=40000), lambda x: x & 3, 4),
    ],
)
def test_samples_are_uniform_over_representable_values(dtype, generator, bucket, buckets):
    counts = np.bincount(bucket(columns(dtype, generator)[0]).astype(int))
    assert counts == pytest.approx([40000 / buckets] * buckets, rel=0.05)


def test_special_values():
    (values,) = columns("f4", exhaustive(2, 2, special=True))
    assert {0x80000000, 1, 0x007FFFFF, 0x7F7FFFFF, 0xFF800000, 0x7FC00000} < set(
        values.view(np.uint32).tolist()
    )
    both = rows("i2", sampled(0, 9, count=3, special=[-1, -2]), sampled(0, 9, count=3, special=[-3, -4]))
    assert both[3:] == [(-1, -3), (-1, -4), (-2, -3), (-2, -4)]


@pytest.mark.parametrize(
    ("dtype", "inputs", "words"),
    [
        ("f4", [exhaustive(1, 0)], "no cases"),
        ("f4", [[]], "no cases"),
        ("f4", [], "no cases"),
        ("f4", [exhaustive(np.nan, 1)], "must be a number"),
        ("f4", [exhaustive(0, 1e39)], "does not fit"),
        ("u1", [exhaustive(0, 256)], "does not fit"),
        ("i2", [exhaustive(0.5, 3)], "not an integer"),
        ("f8", [exhaustive()], "never end"),
        ("f4", [[1, 2], [1, 2, 3]], "paired"),
    ],
)
def test_refusals(dtype, inputs, words):
    with pytest.raises(ArgumentError, match=words):
        cases_of(dtype, *inputs)


def test_an_empty_sample_is_refused():
    with pytest.raises(ArgumentError, match="count=0"):
        sampled(0, 1, count=0)
