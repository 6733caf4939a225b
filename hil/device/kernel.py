"""A C function, as Python calls it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from hil.abi.layout import compatible
from hil.device.boot import Current
from hil.device.call.call import Call, place_call
from hil.device.call.callee import Callee, FunctionReference, LoadedCode
from hil.device.call.meter import Meter
from hil.device.execution.lock import exclusive, exclusive_call
from hil.device.per_test import Measurement, Profile
from hil.errors import ArgumentError, DeviceFault, DeviceTimeout, MemoryCorruption, Unsupported
from hil.symbols.table import Function
from hil.symbols.types import CType, FunctionType, VoidType
from hil.vm.types import KernelBase

if TYPE_CHECKING:
    from hil.device.run import Run

__tracebackhide__ = True


class Kernel(FunctionReference, KernelBase):
    """A function of an Image. Call it with Python values: `fw.dot(a, b, len(a))`.

    A wrong argument is an `ArgumentError` before anything runs; a crash is a `DeviceFault`.
    """

    def __init__(self, current: Current, code: LoadedCode, function: Function) -> None:
        self._lifetime = code
        self._current = current
        self._callee = Callee(code, function)
        self._address = function.address
        self._is_main = function.name == "main"

    @property
    def name(self) -> str:
        return self._callee.name

    @property
    def address(self) -> int:
        """The function's address, as a C function pointer holds it."""
        return self._address

    @property
    def signature(self) -> str:
        """Its C type, as text."""
        return self._type.name

    @exclusive_call
    def __call__(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
        self._lifetime.check()  # boots the image, if this test has not yet
        boot = self._current.boot
        if boot.hidden_by_patterns or self._is_main:
            self._prepare()
        try:
            return place_call(boot, self._callee, self._callee.bind(args, kwargs) if kwargs else args).make()
        except BaseException as error:
            boot.kept_calls.clear()  # one that has failed still holds its arguments
            if not isinstance(error, DeviceFault | MemoryCorruption | DeviceTimeout):
                raise
            # Hypothesis tells bugs apart by where they were raised, and we may notice one in several places.
            error.__context__ = error.__cause__
            raise error.with_traceback(None) from error.__cause__

    @exclusive
    def map(self, /, *args: object, **kwargs: object) -> Any:
        """One call per element of the broadcast scalar arguments, batched on the device. Returns an array.

            fw.saturate.map(np.arange(-500, 500), 100)

        What goes to a pointer parameter is passed whole to every call. An error names the case that failed.
        """
        from hil.device.call.batch import map_kernel

        self._prepare()
        return map_kernel(self._current, self._callee, args, kwargs)

    @exclusive
    def launch(
        self,
        /,
        *args: object,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        shared_bytes: int = 0,
        optimize: bool = False,
    ) -> None:
        """One call per thread of a grid of blocks, one after another, in one request.

            fw.scale.launch(xs, len(xs), 2.5, grid=4, block=8)

        `grid` and `block` have one to three dimensions, and C finds its place in them through <hil.h>.
        `optimize` promises that the result does not depend on them, so that one thread can do it all.
        """
        from hil.device.call.launch import launch_kernel

        self._prepare()
        launch_kernel(
            self._current,
            self._callee,
            args,
            grid=grid,
            block=block,
            shared_bytes=shared_bytes,
            optimize=optimize,
        )

    @exclusive
    def measure(self, /, *args: object, **kwargs: object) -> Measurement:
        """Call it, and give the result with the count, the stack, the heap and the code that the call took.

        Raises `Unsupported` wherever the count could be wrong.
        """
        return self._measure(args, kwargs, profiles=False)

    @exclusive
    def profile(self, /, *args: object, **kwargs: object) -> Profile:
        """As `measure`, with each function's share of the count. It takes the simulator or QEMU.

        assert fw.parse.profile(text).functions["strlen"].calls == 1
        """
        try:
            return cast(Profile, self._measure(args, kwargs, profiles=True))
        except DeviceTimeout as error:
            error.add_note("A profile looks at every instruction, so a long call needs a larger timeout_s.")
            raise

    @exclusive
    def start(self, /, *args: object, **kwargs: object) -> Run:
        """Begin a call, stopped at its first instruction.

        with fw.sort.start(data, len(data)) as run:
            stop = run.until("sort.c:21")
            run.finish()
        """
        from hil.device.run import Run

        args = tuple(self._callee.bind(args, kwargs))
        return Run(self._callee, args, self._call(args, {}))

    def __repr__(self) -> str:
        return f"<Kernel {self.name}>"

    @property
    def _type(self) -> FunctionType:
        return self._callee.type

    def _measure(self, args: Sequence[object], kwargs: Mapping[str, object], profiles: bool) -> Measurement:
        from hil.device.call.observer import Observer  # with the disassembler, which most runs can do without

        self._prepare()
        boot, size = self._current.boot, self._callee.function.size
        if boot.stopwatch is not None:
            raise Unsupported(
                f"{self.name}() cannot be measured from a mock, inside a call that is itself counted"
            )
        observer = Observer(boot, self._callee, profiles=profiles)
        call = self._call(args, kwargs)
        call.meter = meter = Meter(call.boot, stack=True, observer=observer)
        cost = call.make(), meter.count, meter.unit, meter.stack_bytes
        sizes = observer.heap_bytes, size or None, observer.total_code_bytes
        measurement = (
            Profile(*cost, *sizes, *observer.shares(meter.count)) if profiles else Measurement(*cost, *sizes)
        )
        if boot.firmware.is_sanitized:
            self._current.test.has_measured_checks = True
        else:
            self._current.test.measurements.append((self.name, size, measurement))
        return measurement

    def _call(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Call:
        """A call that the boot does not keep, since it is never repeated."""
        self._prepare()
        args = self._callee.bind(args, kwargs)
        return Call(self._current.boot, self._callee, self._callee.shapes(args), args)

    def _prepare(self) -> None:
        self._lifetime.check()
        if self._is_main:
            self._current.boot.note_main(has_run=True)
        # A vendor's pattern takes in the application's callbacks too, which the test means to run.
        for address, pattern in self._current.boot.hidden_by_patterns:
            if address == self._address:
                raise ArgumentError(
                    f"{self.name}() would not run, since {pattern!r} mocks it; leave it out of the pattern: "
                    f"{f'{pattern} !{self.name}'!r}"
                )

    def _check_target(self, target: CType, what: str) -> None:
        own = self._callee.function.type
        suits = isinstance(target, FunctionType) and (own is None or compatible(own, target))
        if not suits and not isinstance(target, VoidType):
            raise ArgumentError(
                f"{what}: {self.name} is {own or 'a function'}, where C wants a pointer to {target}"
            )
