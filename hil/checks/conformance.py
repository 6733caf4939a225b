"""Sweeping a kernel against a reference.

The calling thread drives the device, one chunk of cases at a time. Meanwhile a second thread judges the chunk
before against the reference, and makes the next. At most three chunks are alive, so memory does not grow
with the sweep.
"""

from __future__ import annotations

import contextlib
import itertools
import numbers
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from types import FrameType
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from hil.abi.arrays import dtype_of
from hil.checks.cases import Cases
from hil.checks.comparison import Array, as_array
from hil.checks.evidence import Sweep, audience
from hil.checks.generators import Source, bind
from hil.checks.progress import Progress
from hil.checks.tally import ConformanceReport, Tally
from hil.checks.ulp import check_tolerance
from hil.device.kernel import Kernel
from hil.errors import ArgumentError
from hil.symbols.types import FloatType, IntType

__tracebackhide__ = True

_FIRST_CHUNK = 1 << 10
_LARGEST_CHUNK = 1 << 17  # beyond this the arrays fall out of the cache
_CHUNK_TIME_S = 0.05


class Nonconformance(AssertionError):
    """A sweep found cases past its tolerance."""

    def __init__(self, report: ConformanceReport) -> None:
        super().__init__(report)
        self.report = report


def conformance(
    kernel: Kernel,
    reference: Callable[..., Any],
    *inputs: object,
    ulp: float = 0,
    precision: DTypeLike | None = None,
    shard: tuple[int, int] = (0, 1),
    chunk: int | None = None,
    progress: bool | Callable[[int, int], object] = True,
) -> ConformanceReport:
    """Compare `kernel` with `reference` on every case that `inputs` describe, one input for each parameter.

    `reference` gets arrays: floats as float64 (longdouble for a `double`; or `precision`), integers as int64.
    Its results are rounded to the kernel's type, and must be within `ulp` steps. A pointer parameter takes a
    `Buffer`, which only the kernel gets. `shard=(k, n)` runs the kth of n equal parts. `chunk` fixes the size
    of a batch. `progress` is False, or a function of the cases done and their total.

        report = hil.conformance(fw.sinf, np.sin, hil.exhaustive(0.5, 1.0), ulp=4)

    Raises `AssertionError`, with the report as its `.report`, if any case is past the tolerance.
    """
    if not isinstance(kernel, Kernel) or not callable(reference):
        raise ArgumentError(f"conformance() takes a kernel and a function, not {kernel!r} and {reference!r}")
    if isinstance(reference, Kernel):
        reference = reference.map
    what = f"conformance of {kernel.name}()"
    check_tolerance(ulp, f"{what}: ulp")
    if chunk is not None and not (isinstance(chunk, numbers.Integral) and chunk > 0):
        raise ArgumentError(f"{what}: chunk={chunk!r} must be a positive integer")
    if precision is not None and np.dtype(precision).kind != "f":
        raise ArgumentError(f"{what}: precision={precision!r} must be a floating-point dtype")
    sources = _bind_parameters(kernel, inputs, what)
    columns = list(sources.values())
    cases = Cases(columns, what)
    span = _shard_of(cases.count, shard, what)
    plotted = next((at for at, source in enumerate(columns) if source.count > 1), 0)
    tally = Tally(ulp, columns[plotted] if audience.on_sweep else None, plotted)

    def call(values: Sequence[Array]) -> Array:
        swept = dict(zip(sources, values, strict=True))
        return np.asarray(kernel.map(*(swept.get(at, given) for at, given in enumerate(inputs))))

    def judge(values: Sequence[Array], actual: Array) -> None:
        with np.errstate(all="ignore"):
            tally.add(values, actual, _evaluate(reference, values, precision, what))

    with contextlib.closing(Progress(kernel.name)) as display:
        notify = progress if callable(progress) else display if progress else lambda done, total: None
        with _Judge(judge) as in_background:
            for stop, values in in_background.ahead(cases.take, _chunks(span, chunk)):
                in_background(values, call(values))
                notify(stop - span.start, len(span))

    report = tally.report(kernel.name)
    if audience.on_sweep:
        starts, errors = tally.bins()
        audience.on_sweep(
            Sweep(
                kernel=kernel.name,
                parameter=_parameter_name(kernel, list(sources)[plotted]),
                passed=not report.failures,
                tolerance=float(ulp),
                text=str(report),
                bin_starts=starts,
                bin_errors=errors,
            )
        )
    if report.failures:
        raise Nonconformance(report)
    return report


def _parameter_name(kernel: Kernel, position: int) -> str:
    return kernel._type.parameters[position].name or f"argument {position + 1}"


def _bind_parameters(kernel: Kernel, inputs: Sequence[object], what: str) -> dict[int, Source]:
    """The values of each scalar parameter, by its position."""
    function = kernel._type
    if not isinstance(function.result, IntType | FloatType):
        raise ArgumentError(f"{what}: it returns {function.result}, but a sweep needs an integer or a float")
    if len(inputs) != len(function.parameters):
        raise ArgumentError(
            f"{what}: {len(inputs)} inputs were given for {function}; give one for each parameter"
        )
    return {
        at: bind(given, dtype_of(parameter.type), at, f"{what}: {_parameter_name(kernel, at)}")
        for at, (parameter, given) in enumerate(zip(function.parameters, inputs, strict=True))
        if isinstance(parameter.type, IntType | FloatType)
    }


def _shard_of(count: int, shard: object, what: str) -> range:
    match shard:
        case (numbers.Integral() as k, numbers.Integral() as n) if 0 <= int(k) < int(n):
            if span := range(count * int(k) // int(n), count * (int(k) + 1) // int(n)):
                return span
            raise ArgumentError(f"{what}: shard={shard} has no cases, as there are only {count}; use fewer")
    raise ArgumentError(f"{what}: shard={shard!r} must be (k, n), with k from 0 to n - 1")


def _chunks(span: range, fixed_size: int | None) -> Iterator[tuple[int, int]]:
    """Chunks grow while they are quick, so that a slow device stays far from its timeout."""
    start, size = span.start, fixed_size or _FIRST_CHUNK
    while start < span.stop:
        began = time.monotonic()
        yield start, min(start + size, span.stop)
        start += size
        if fixed_size is None:
            took_s = time.monotonic() - began
            if took_s < _CHUNK_TIME_S:
                size = min(2 * size, _LARGEST_CHUNK)
            elif took_s > 10 * _CHUNK_TIME_S:
                size = max(size // 2, 1)


def _evaluate(
    reference: Callable[..., Any], values: Sequence[Array], precision: DTypeLike | None, what: str
) -> Array:
    result = reference(*(column.astype(_wider(column.dtype, precision)) for column in values))
    exact = np.asanyarray(result)
    if exact.dtype.hasobject and all(hasattr(item, "__float__") for item in exact.flat):
        exact = _from_objects(exact)
    exact = as_array(exact, f"{what}: the reference's result", "biuf")
    if exact.shape != values[0].shape:
        raise ArgumentError(
            f"{what}: the reference gave shape {exact.shape} for {values[0].size} cases; "
            "it must give one result for each, as np.vectorize arranges"
        )
    return exact


def _from_objects(objects: Array) -> Array:
    """Python integers, fractions or mpmath numbers."""
    if all(isinstance(item, numbers.Integral) for item in objects.flat):
        for dtype in (np.int64, np.uint64):
            with contextlib.suppress(OverflowError):
                return np.array([int(item) for item in objects.flat], dtype).reshape(objects.shape)
    return objects.astype(np.float64)


def _wider(dtype: np.dtype[Any], precision: DTypeLike | None) -> DTypeLike:
    if dtype.kind == "f":
        return (np.longdouble if dtype.itemsize == 8 else np.float64) if precision is None else precision
    return dtype if dtype.kind == "b" or dtype.itemsize == 8 else np.int64


class _UsesDevice(BaseException):
    """Not an Exception, so that the reference's own handlers let it through."""


class _Judge:
    """Runs a function on each chunk, in order and in the background.

    A device serves one thread. So a reference that calls a kernel itself is stopped before it gets there,
    and from then on runs in the foreground.
    """

    def __init__(self, function: Callable[[Sequence[Array], Array], None]) -> None:
        self._function = function
        self._pool = ThreadPoolExecutor(1, "hil-conformance")
        self._pending: tuple[Future[None], Sequence[Array], Array] | None = None
        self._overlaps = True

    def __call__(self, values: Sequence[Array], actual: Array) -> None:
        self._finish()
        if self._overlaps:
            self._pending = self._pool.submit(self._off_the_device, values, actual), values, actual
        else:
            self._function(values, actual)

    def ahead(
        self, take: Callable[[int, int], Sequence[Array]], chunks: Iterator[tuple[int, int]]
    ) -> Iterator[tuple[int, Sequence[Array]]]:
        """Each chunk's end and its cases, which are made while the device works on the chunk before."""
        made = ((stop, self._pool.submit(take, start, stop)) for start, stop in chunks)
        for (stop, values), _ in itertools.pairwise(itertools.chain(made, [(0, Future())])):
            yield stop, values.result()

    def __enter__(self) -> _Judge:
        return self

    def __exit__(self, error_type: object, *details: object) -> None:
        try:
            if error_type is None:
                self._finish()
        finally:
            self._pool.shutdown(wait=error_type is None)

    def _finish(self) -> None:
        if self._pending is None:
            return
        (future, values, actual), self._pending = self._pending, None
        if isinstance(future.exception(), _UsesDevice):
            self._overlaps = False
            self._function(values, actual)
        else:
            future.result()

    def _off_the_device(self, values: Sequence[Array], actual: Array) -> None:
        sys.setprofile(_refuse_device)
        try:
            self._function(values, actual)
        finally:
            sys.setprofile(None)


def _refuse_device(frame: FrameType, event: str, argument: object) -> None:
    if event == "call" and frame.f_globals.get("__package__") == "hil.device":
        raise _UsesDevice
