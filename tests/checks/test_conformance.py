"""Sweeps, on the host. tests/behaviour/test_checks.py runs some on every backend."""

import io
import threading
import tracemalloc
from fractions import Fraction
from pathlib import Path

import mpmath
import numpy as np
import pytest

import hil
from hil import _progress

NUMERICS = Path(__file__).parents[2] / "fixtures" / "checks" / "numerics.c"
NEEDLE = np.float32(0.7501)


@pytest.fixture(scope="module")
def host():
    with hil.connect("host") as device:
        yield device


@pytest.fixture(scope="module")
def fw(host):
    return host.load(NUMERICS)


def halve(x):
    return x / 2


def failing(*args, **kwargs):
    with pytest.raises(AssertionError) as failure:
        hil.conformance(*args, **kwargs)
    return failure.value.report


def test_one_wrong_input_in_eight_million_in_constant_memory(fw):
    tracemalloc.start()
    try:
        report = failing(fw.needle, halve, hil.exhaustive(0.5, 1.0), ulp=4)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    steps = int((NEEDLE / np.float32(2)).view(np.int32) - np.float32(0.375).view(np.int32))
    assert (report.cases, report.failures, report.max_ulp) == (2**23 + 1, 1, steps)
    assert [case.inputs for case in report.worst] == [(NEEDLE,)]
    assert f"{steps} ULP at 0.7501 (0x3f40068e): 0.375 (0x3ec00000), expected 0.37505" in str(report)
    assert peak < 20e6


def test_the_report_does_not_depend_on_chunks_and_shards_add_up(fw):
    arguments = (fw.q15_mul, lambda a, b: a * b / 2**15, *[hil.sampled(-30000, 30000, count=3000)] * 2)
    whole = failing(*arguments)
    assert (whole.max_ulp, len(whole.worst)) == (1, 10)
    assert failing(*arguments, chunk=7) == whole
    shards = [failing(*arguments, shard=(k, 7)) for k in range(7)]
    assert (sum(s.cases for s in shards), sum(s.failures for s in shards)) == (3000, whole.failures)
    assert hil.conformance(*arguments, ulp=1).failures == 0


def test_integers_do_not_wrap_or_round_into_a_pass(fw):
    ends = hil.exhaustive(-32768, -32767)
    report = failing(fw.q15_mul, lambda a, b: a * b >> 15, ends, ends)
    assert (report.failures, report.max_ulp, report.worst[0].inputs) == (1, 65536, (-32768, -32768))
    top = hil.exhaustive(2**64 - 20, 2**64 - 2)
    assert failing(fw.successor, lambda n: n + np.uint64(1), top).failures == 1
    assert failing(fw.successor, lambda n: [int(k) + 1 for k in n], top).failures == 1


@pytest.mark.parametrize("kind", [int, Fraction, lambda n: n + Fraction(1, 3)])
def test_a_reference_in_python_numbers_keeps_all_64_bits(fw, kind):
    wrong = 2**64 - 6
    inputs = np.array([0, 2**63 + 2, wrong], np.uint64)
    report = failing(fw.successor, lambda ns: [kind(int(n) + 1) for n in ns], inputs)
    assert [(case.inputs, case.ulp) for case in report.worst] == [((wrong,), 1)]


def test_a_reference_beyond_every_float(fw):
    assert failing(fw.third, lambda xs: [10**400, 1], [3.0, 3.0]).max_ulp == np.inf


def test_a_finite_result_for_infinity_fails_at_any_tolerance(fw):
    report = failing(fw.saturating, lambda x: x + x, hil.sampled(0, 1, count=9, special=True), ulp=1e9)
    assert (report.failures, report.max_ulp) == (2, np.inf)


def test_the_reference_gets_more_precision_than_the_kernel_has(fw):
    seen = set()

    def third(x):
        seen.add(x.dtype.type)
        return x / 3

    assert hil.conformance(fw.third, third, hil.sampled(count=999), ulp=1).cases == 999
    assert hil.conformance(fw.third, third, hil.sampled(count=999), precision=np.float64).max_ulp == 0
    assert seen == {np.longdouble, np.float64}
    exact = np.vectorize(lambda x: mpmath.mpf(x) / 2)
    assert hil.conformance(fw.half, exact, hil.sampled(-9, 9, count=99)).max_ulp == 0


def test_a_buffer_goes_to_the_kernel_alone(host, fw):
    table = np.arange(256, dtype=np.int32) ** 2
    with host.put(table) as buffer:
        assert hil.conformance(fw.look_up, lambda i: i * i, buffer, hil.exhaustive()).cases == 256


def test_the_reference_overlaps_the_device_unless_it_uses_one(fw):
    threads = []

    def noting(function):
        def reference(x):
            result = function(x)
            threads.append(threading.current_thread())
            return result

        return reference

    hil.conformance(fw.half, noting(halve), hil.sampled(count=500), chunk=100)
    assert threading.current_thread() not in threads
    threads.clear()
    hil.conformance(fw.half, noting(fw.needle.map), hil.sampled(0, 0.5, count=500), chunk=100)
    assert threads == [threading.current_thread()] * 5
    assert failing(fw.half, fw.needle, [0.5, NEEDLE]).failures == 1


def test_progress(fw, monkeypatch):
    calls = []
    hil.conformance(fw.half, halve, np.arange(250), chunk=100, progress=lambda *call: calls.append(call))
    assert calls == [(100, 250), (200, 250), (250, 250)]
    monkeypatch.setattr(_progress, "LOG_INTERVAL_S", 0)
    with _progress.progress_on(log := io.StringIO()):
        hil.conformance(fw.half, halve, np.arange(250), chunk=100, progress=False)
        hil.conformance(fw.half, halve, np.arange(250), chunk=np.int8(100))
    lines = [line.partition(",")[0] for line in log.getvalue().splitlines()]
    assert lines == ["half: 40% of 250", "half: 80% of 250", "half: 100% of 250"]


def test_the_reference_may_fail_in_its_own_way(fw):
    with pytest.raises(ZeroDivisionError):
        hil.conformance(fw.half, lambda x: 1 // 0, [1.0])


@pytest.mark.parametrize(
    ("kernel", "reference", "inputs", "options", "words"),
    [
        ("half", halve, [[]], {}, "no cases"),
        ("half", halve, [[1]], {"shard": (0, 2)}, "no cases"),
        ("half", halve, [[1]], {"shard": (2, 2)}, "must be"),
        ("half", halve, [[1]], {"ulp": np.inf}, "finite"),
        ("half", halve, [[1]], {"chunk": 0}, "positive"),
        ("half", halve, [[1], [2]], {}, "one for each parameter"),
        ("half", lambda x: 0.5, [[1, 1]], {}, r"shape \(\)"),
        ("half", lambda x: None, [[1]], {}, "cannot be compared"),
        ("half", lambda x: [[1], [1, 2]], [[1, 1]], {}, "same length"),
        ("half", halve, [[1]], {"precision": "quad"}, "not a dtype"),
        ("half", None, [[1]], {}, "a kernel and a function"),
        ("nothing", halve, [[1]], {}, "returns void"),
    ],
)
def test_refusals(fw, kernel, reference, inputs, options, words):
    with pytest.raises(hil.ArgumentError, match=words):
        hil.conformance(fw[kernel], reference, *inputs, **options)
