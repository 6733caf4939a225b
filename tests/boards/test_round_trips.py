"""The budgets of blocking USB round trips. The virtual board makes them exact, so they can be asserted."""

import pytest

from benchmarks import round_trips


@pytest.fixture(scope="module")
def trips():
    return round_trips.run()


def test_a_scalar_call(trips):
    assert 1 <= trips["scalar call"]["hil"] <= 2


def test_a_call_with_arrays(trips):
    assert 1 <= trips["call with two 64-byte arrays in, one out"]["hil"] <= 6


@pytest.mark.parametrize("operation", ["write 64 KiB", "read 64 KiB"])
def test_bulk_data_moves_as_fast_as_through_pyocd(trips, operation):
    least = 65536 // (4 * 60)  # four packets of 15 words
    assert least <= trips[operation]["hil"] <= 1.1 * trips[operation]["pyocd"]
