"""The express way and the general way must be the same to a user. Arguments by name take the general way."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hil

SOURCE = """
#include <stdint.h>
void poke(int16_t *out, const int16_t *in, void *extra, int which, int offset)
{
    volatile uint8_t *arrays[] = {(uint8_t *)out, (uint8_t *)in, extra};
    arrays[which][offset] ^= 0x55;
}

void clear(int *out, const int *in, int n) { while (n--) out[n] = 0; (void)in; }

static const int16_t *kept;
int peek_and_keep(const int16_t *next)
{
    int value = kept ? *kept : 0;
    kept = next;
    return value;
}

__attribute__((noipa)) int hook(int x) { return x; }
int each(int *values, int n)
{
    for (int i = 0; i < n; i++)
        values[i] = hook(values[i]);
    return n;
}
"""
seeded = settings(derandomize=True, deadline=None, max_examples=120)


@pytest.fixture(scope="module", params=["host", "qemu-cortex-m3"])
def loaded(request, tmp_path_factory):
    source = tmp_path_factory.mktemp("express") / "express.c"
    source.write_text(SOURCE)
    with hil.connect(request.param) as device:
        yield device, device.load(source)


def outcome(call, arrays):
    try:
        call()
    except hil.HilError as error:
        return type(error), str(error), [array.tobytes() for array in arrays]
    return None, None, [array.tobytes() for array in arrays]


@seeded
@given(
    lengths=st.tuples(*[st.integers(0, 9)] * 3),
    dtype=st.sampled_from(["u1", "f2", "c8", "?", ">i4", "S3", "M8[s]"]),
    form=st.sampled_from(["plain", "twice", "in place", "read-only", "strided", "no dimension"]),
    which=st.integers(0, 2),
    offset=st.integers(-20, 24),
)
def test_both_ways_agree(loaded, lengths, dtype, form, which, offset):
    _, fw = loaded

    def make():
        out, source = (np.arange(length, dtype=np.int16) for length in lengths[:2])
        extra = np.zeros(() if form == "no dimension" else lengths[2], dtype)
        extra.flags.writeable = form != "read-only"
        return {
            "twice": [out, source, out],
            "in place": [out, out, extra],
            "strided": [out, source[::-2], extra],
        }.get(form, [out, source, extra])

    first, second = make(), make()
    fw.hook(0)  # the runtime is resident from the second call of a boot
    express = outcome(lambda: fw.poke(*first, which, offset), first)
    general = outcome(lambda: fw.poke(*second, which, offset=offset), second)
    assert express == general
    is_inside = 0 <= offset < first[which].nbytes
    may_write = first[which].flags.writeable and (which != 1 or form == "in place")
    assert (express[0] is None) == (is_inside and may_write)


def test_a_write_into_the_padding_behind_a_guard_is_named(loaded):
    _, fw = loaded
    arrays = [np.zeros(1, np.int16) for _ in range(3)]
    fw.hook(0)
    with pytest.raises(hil.MemoryCorruption, match="past the end of argument out .* offset 38"):
        fw.poke(*arrays, 0, 38)


def test_the_previous_call_s_array_is_poison_whatever_comes_next(loaded):
    device, fw = loaded
    device.reset()
    fw.peek_and_keep(np.ones(1, np.int16))
    for length, by_name in [(4, False)] * 3 + [(900, False), (2, False), (2, True), (2, False), (2, False)]:
        ones = np.ones(length, np.int16)
        assert (fw.peek_and_keep(next=ones) if by_name else fw.peek_and_keep(ones)) == 0x7F7F


def test_a_series_of_calls_holds_no_memory_back(loaded):
    device, fw = loaded

    def largest_buffer():
        low, high = 0, 1 << 30
        while low < high:
            middle = (low + high + 1) // 2
            try:
                device.alloc(middle, np.uint8).free()
                low = middle
            except hil.OutOfMemory:
                high = middle - 1
        return low

    device.reset()
    device.guard_bytes = 0  # which spares poisoning megabytes
    before = largest_buffer()
    for length in (10, 10, 10, 3000, 5):
        assert fw.each(np.zeros(length, np.int32), length) == length
    assert largest_buffer() == before
    device.guard_bytes = 32


def test_a_mock_may_make_calls_inside_one(loaded):
    device, fw = loaded
    values = np.arange(3, dtype=np.int32)

    def hook(x):
        fw.peek_and_keep(np.full(8, -1, np.int16))
        return x + 10

    with device.mock("hook", hook):
        for _ in range(3):
            fw.each(values, 3)
    assert values.tolist() == [30, 31, 32]


def test_an_overrun_is_not_blamed_on_what_it_tramples(loaded):
    _, fw = loaded
    with pytest.raises(hil.MemoryCorruption) as caught:
        fw.clear(np.zeros(4, np.int32), np.ones(4, np.int32), 26)
    assert "past the end of argument out (16 bytes), at byte offset 16 (element 4) and further" in str(
        caught.value
    )
    assert "damage in or around argument in too" in str(caught.value)
    assert "before the start" not in str(caught.value)
