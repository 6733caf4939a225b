"""A first call, a repeated one, `start` and `measure` share a layout and a verdict."""

import functools
import gc
import threading
import weakref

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

#include <stdbool.h>
int64_t narrow(int8_t a, uint8_t b, bool c, int16_t d, float e, int16_t f,
               uint16_t g, char h, int8_t i, bool j)
{
    return a + 3 * b + 5 * c + 7 * d + (int)e + 11 * f + 13 * g + 17 * h + 19 * i + 23 * j;
}

int char_is_signed(void) { return (char)-1 < 0; }
void mark(int *values, int at) { values[at] = 0; }
int second_initial(const char *const *words) { return *words[1]; }
struct counter { int total; };
struct counter shared;
int count(struct counter *counter, int by) { return counter ? counter->total += by : -1; }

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

void negate(int16_t *out, const int16_t *in, int n) { while (n--) out[n] = -in[n]; }
int sum_and_poke(const int *a, const int *b, int which)
{
    if (which)
        ++*(volatile int *)(which == 1 ? a : b);
    return (a ? *a : 100) + *b;
}

volatile int spins;
void never(void) { spins = 0; }
int main(void) { for (;;) spins += hook(1); }
"""
seeded = settings(derandomize=True, deadline=None, max_examples=60)


@pytest.fixture(scope="module", params=["host", "qemu-cortex-m3", "virtual-nrf52840"])
def loaded(request, tmp_path_factory):
    source = tmp_path_factory.mktemp("repeated") / "repeated.c"
    source.write_text(SOURCE)
    with hil.connect(request.param) as device:
        yield device, device.load(source)


def stopped_on_the_way(kernel, *args):
    with kernel.start(*args) as run:
        return run.finish()


def contents(arrays):
    return [array.tobytes() if isinstance(array, np.ndarray) else bytes(array) for array in arrays]


def outcome(call, arrays=()):
    try:
        result = call()
    except hil.HilError as error:
        return type(error), str(error), contents(arrays)
    return None, result, contents(arrays)


@seeded
@given(
    lengths=st.tuples(*[st.integers(0, 9)] * 3),
    dtype=st.sampled_from(["u1", "f2", "c8", "?", ">i4", "S3", "M8[s]"]),
    form=st.sampled_from(
        ["plain", "twice", "in place", "read-only", "strided", "no dimension", "bytes", "bytearray"]
    ),
    which=st.integers(0, 2),
    offset=st.integers(-20, 24),
)
def test_all_ways_agree(loaded, lengths, dtype, form, which, offset):
    device, _ = loaded

    def make():
        out, source = (np.arange(length, dtype=np.int16) for length in lengths[:2])
        extra = np.zeros(() if form == "no dimension" else lengths[2], dtype)
        extra.flags.writeable = form != "read-only"
        return {
            "twice": [out, source, out],
            "bytes": [out, source, extra.tobytes()],
            "bytearray": [out, source, bytearray(extra.tobytes())],
            "in place": [out, out, extra],
            "strided": [out, source[::-2], extra],
        }.get(form, [out, source, extra])

    poke = device.kernel("poke")  # a new one, which remembers nothing
    ways = [
        poke,
        poke,
        lambda *args: stopped_on_the_way(poke, *args),
        lambda *args: poke.measure(*args).result,
    ]
    first, *others = (
        outcome(lambda way=way, arrays=arrays: way(*arrays, which, offset), arrays)
        for way, arrays in ((way, make()) for way in ways)
    )
    assert others == [first] * 3
    is_inside = 0 <= offset < len(first[2][which])
    may_write = [True, form == "in place", form not in ("read-only", "bytes")][which]
    assert (first[0] is None) == (is_inside and may_write)


VIEWS = {
    "plain": lambda array: array.copy(),
    "view": lambda array: array[:],
    "strided": lambda array: np.repeat(array, 2)[::2],
    "matrix": lambda array: array.reshape(2, -1).copy(),
    "fortran": lambda array: np.asfortranarray(array.reshape(2, -1)),
    "swapped": lambda array: array.astype(">i2"),
    "read-only": lambda array: np.frombuffer(array.tobytes(), np.int16),
    "uint8": lambda array: array.view(np.uint8).copy(),
}
views = st.sampled_from(list(VIEWS))


@settings(seeded, max_examples=25)
@given(st.lists(st.tuples(views, views | st.sampled_from(["same", "alias"]), st.sampled_from([4, 6, 2100]))))
def test_a_call_does_not_depend_on_those_before_it(loaded, series):
    _, fw = loaded
    for out_form, in_form, length in [*series, *series[:1]]:
        values = np.arange(1, length + 1, dtype=np.int16)
        out = VIEWS[out_form](values.copy())
        source = out if in_form == "same" else out[...] if in_form == "alias" else VIEWS[in_form](values)
        if {out_form, in_form} & {"swapped", "uint8"} or out_form == "read-only":
            with pytest.raises(hil.ArgumentError):
                fw.negate(out, source, length)
        else:
            fw.negate(out, source, length)
            assert out.ravel().tolist() == (-values).tolist()


def test_each_call_has_its_own_const_buffers_checked(loaded):
    device, fw = loaded
    device.reset()
    one, two = device.put(np.int32([1])), device.put(np.int32([2]))
    for pair, total in [((one, two), 3)] * 3 + [((one, one), 2), ((two, two), 4)] + [((None, two), 102)] * 3:
        assert fw.sum_and_poke(*pair, 0) == total
    for which, name in (1, "a"), (2, "b"):
        for _ in range(3):
            one[0] = 5  # which is no write of the next call's
            assert fw.sum_and_poke(one, two, 0) == 7
        with pytest.raises(hil.MemoryCorruption, match=f"wrote into the const argument {name}"):
            fw.sum_and_poke(one, two, which)


def test_a_call_that_has_ended_holds_no_array(loaded):
    _, fw = loaded
    for _ in range(3):
        arrays = [np.ones(5, np.int16) for _ in range(2)]
        fw.negate(*arrays, 5)
        held = list(map(weakref.ref, arrays))
        del arrays
        assert [each() for each in held] == [None, None]


@pytest.mark.parametrize("way", ["measure", "start", "overrun", "refusal"])
def test_no_other_end_of_a_call_holds_its_arguments(loaded, way):
    _, fw = loaded
    for _ in range(2):
        out, source, extra = np.ones(2, np.int16), np.ones(2, np.int16), bytearray(4)
        fw.poke(out, source, extra, 2, 0)
        if way == "measure":
            fw.poke.measure(out, source, extra, 2, 0)
        elif way == "start":
            stopped_on_the_way(fw.poke, out, source, extra, 2, 0)
        else:
            offset, error = (4, hil.MemoryCorruption) if way == "overrun" else (1 << 40, hil.ArgumentError)
            assert outcome(functools.partial(fw.poke, out, source, extra, 2, offset))[0] is error
        held = weakref.ref(out)
        del out
        if held() is not None:  # by an error's traceback
            gc.collect()
        assert held() is None
        extra.append(0)  # which a view of it would forbid


def test_a_started_call_takes_a_list_of_pointers(loaded):
    _, fw = loaded
    assert stopped_on_the_way(fw.second_initial, ["one", "two"]) == ord("t")


def test_a_mock_may_call_the_function_that_is_under_way(loaded):
    device, fw = loaded
    outer, inner = np.int32([1, 2]), np.int32([-1, -2])

    def hook(x):
        if x > 0:
            fw.each(inner, 2)
        return 2 * x

    with device.mock("hook", hook):
        for _ in range(2):
            fw.each(outer, 2)
    assert (outer.tolist(), inner.tolist()) == ([4, 8], [-16, -32])


def fits(value, kind):
    if kind == "f4" or isinstance(value, float):
        return kind == "f4"
    least, most = (0, 1) if kind == "?" else (np.iinfo(kind).min, np.iinfo(kind).max)
    return least <= int(value) <= most


edges = st.sampled_from(
    [0, 1, True, np.int8(-1), -128, 127, np.uint8(255), -129, 256, -32768, np.uint64(32768), 1.0]
)


@seeded
@given(
    st.lists(st.integers(0, 1), min_size=10, max_size=10),
    st.dictionaries(st.integers(0, 9), edges, max_size=2),
)
def test_narrow_integers_are_widened_or_refused(loaded, plain, changes):
    _, fw = loaded
    args = [changes.get(index, value) for index, value in enumerate(plain)]
    error, result, _ = outcome(lambda: fw.narrow(*args))
    char = "i1" if fw.char_is_signed() else "u1"
    kinds = ["i1", "u1", "?", "i2", "f4", "i2", "u2", char, "i1", "?"]
    assert error is (None if all(map(fits, args, kinds)) else hil.ArgumentError)
    if error is None:
        assert result == sum(
            w * int(x) for w, x in zip((1, 3, 5, 7, 1, 11, 13, 17, 19, 23), args, strict=True)
        )


def test_references_are_checked(loaded):
    device, fw = loaded
    device.reset()
    counter, other = device.new("struct counter"), device.new("int16_t")
    assert [fw.count(counter, 2) for _ in range(3)] == [2, 4, 6]
    assert [fw.count(fw.shared, by=1), fw.count(None, 1)] == [1, -1]
    with pytest.raises(hil.ArgumentError, match="is no struct counter"):
        fw.count(other, 1)
    with pytest.raises(hil.MemoryCorruption, match="past the end of argument values, the buffer"):
        fw.mark(device.alloc(2, np.int32), 2)
    counter.free()
    with pytest.raises(hil.StaleHandle, match="freed"):
        fw.count(counter, 1)


def test_a_cancel_outlives_a_mocks_own_calls(loaded):
    device, fw = loaded

    def hook(x):
        fw.char_is_signed()
        cancel = threading.Thread(target=device.cancel)
        cancel.start()
        cancel.join()
        return fw.char_is_signed()

    device.reset()
    with device.mock("hook", hook), pytest.raises(hil.Cancelled):
        device.run_until("never")


def test_a_write_into_the_padding_behind_a_guard_is_named(loaded):
    _, fw = loaded
    arrays = [np.zeros(1, np.int16) for _ in range(3)]
    for _ in range(2):
        with pytest.raises(hil.MemoryCorruption, match="past the end of argument out .* offset 38"):
            fw.poke(*arrays, 0, 38)


def test_the_previous_call_s_array_is_poison_whatever_comes_next(loaded):
    device, fw = loaded
    device.reset()
    fw.peek_and_keep(np.ones(1, np.int16))
    for length in (4, 4, 4, 900, 2, 2, 2):
        assert fw.peek_and_keep(np.ones(length, np.int16)) == 0x7F7F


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


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_an_array_whose_buffer_is_read_only_though_it_can_be_written(loaded):
    _, fw = loaded
    fw.hook(0)
    plain = np.ones(3, np.int32)[None]
    broadcast, _ = np.broadcast_arrays(np.ones(3, np.int32), plain)
    for array in (plain, broadcast):
        fw.mark(array, 1)
        assert array.tolist() == [[1, 0, 1]]
