"""Timeouts, budgets, cancelling and wrong arguments, in batches and programs."""

import contextlib
import threading
import time

import numpy as np
import pytest

import hil
from hil.backends.qemu import QemuDevice
from hil.target.lookup import find_target
from hil.vm import Bytecode
from tests.vm.helpers import define
from tests.vm.native import FIXTURES, ROOT


@pytest.fixture(scope="module", params=["host", "qemu-cortex-m0", "qemu-cortex-m3", "virtual-nrf52840"])
def connected(request):
    with hil.connect(request.param) as device:
        yield device, device.load(FIXTURES / "kernels.c", FIXTURES / "grids.c")


@pytest.fixture
def device(connected):
    connected[0].timeout_s = 10
    return connected[0]


@pytest.fixture
def fw(connected, device):
    assert connected[1].add(1, 2) == 3
    return connected[1]


@pytest.fixture(scope="module")
def host():
    with hil.connect("host") as device:
        yield device, device.load(FIXTURES / "kernels.c", FIXTURES / "grids.c")


@hil.program
def forever(limit: hil.u8) -> hil.u8:
    turns = hil.u8(0)
    while turns <= limit:
        turns |= 5
    return turns


@hil.program
def call(kernel: hil.Kernel, x: hil.i32) -> hil.i32:
    return kernel(x, 6)


HANGS = {
    r"hang_on\(x=6, bad=6\), the case at index 6": lambda device, fw: fw.hang_on.map(range(9), 6),
    r"thread \(1, 0, 0\) of block \(2, 0, 0\)": lambda device, fw: fw.hang_in_thread.launch(
        5, grid=4, block=2
    ),
    r"forever\(\) at .*test_control.py:\d+ .*turns = 5": lambda device, fw: device.run_program(forever, 9),
}


@pytest.mark.parametrize("place", HANGS, ids=["map", "launch", "program"])
def test_a_timeout_says_where(device, fw, place):
    device.timeout_s = 0.5
    with pytest.raises(hil.DeviceTimeout, match=place):
        HANGS[place](device, fw)


@pytest.mark.parametrize("place", HANGS, ids=["map", "launch", "program"])
def test_a_budget_says_where(device, fw, place):
    with (
        device.budget(cycles=50_000, instructions=50_000, ns=2e8),
        pytest.raises(hil.BudgetExceeded, match=place),
    ):
        HANGS[place](device, fw)


def test_a_budget_is_for_each_case(device, fw):
    with device.budget(cycles=5000, instructions=5000, ns=1e9):
        assert fw.spin.map([100] * 100).tolist() == [100] * 100


@pytest.mark.parametrize(
    "work",
    [
        *list(HANGS.values())[1:],
        lambda device, fw: fw.tally.map(np.zeros(1, np.uint32), np.broadcast_to(np.uint8(0), 10**11)),
    ],
    ids=["launch", "program", "many chunks"],
)
def test_cancel(device, fw, work):
    done = threading.Event()

    def keep_cancelling():
        while not done.wait(0.05):
            device.cancel()

    thread = threading.Thread(target=keep_cancelling)
    thread.start()
    try:
        with pytest.raises(hil.Cancelled):
            work(device, fw)
    finally:
        done.set()
        thread.join()


def test_the_timeout_is_for_each_case(device, fw):
    """The slow cases come last, where no estimate from the earlier ones could foresee them."""
    turns = 1000
    while (began := time.monotonic()) and fw.spin(turns) and time.monotonic() - began < 0.01:
        turns *= 2
    device.timeout_s = 0.8
    cases = [0] * 100 + [turns] * 90
    assert fw.spin.map(cases).tolist() == cases


def test_an_abandoned_launch_leaves_no_grid_behind(host):
    _, fw = host
    with pytest.raises(ZeroDivisionError):
        fw.call_back.launch(lambda: 1 / 0, grid=2, block=3)
    assert (fw.thread_count(), fw.sum_in_workspace(1)) == (1, -1)


def test_a_batch_inside_a_batch(host):
    _, fw = host
    assert fw.apply.map(lambda a, b: int(fw.add.map(range(a), b).sum()), [2, 3]).tolist() == [5, 12]


def test_a_module_shares_the_grid_with_its_image(device, fw, tmp_path):
    source = tmp_path / "extra.c"
    source.write_text(
        "#include <hil.h>\nuint32_t thread_count(void);\n"
        "void both(uint32_t *out) { out[hil_block_idx.x] = thread_count(); }\n"
    )
    out = np.zeros(3, np.uint32)
    device.load_module(source).both.launch(out, grid=3, block=2)
    assert out.tolist() == [6, 6, 6]


@pytest.mark.parametrize(
    "sizes",
    [{"grid": 0}, {"grid": (1, 1, 1, 1)}, {"block": 1.0}, {"block": ()}, {"shared_bytes": -1}],
    ids=str,
)
def test_bad_launch_sizes(host, sizes):
    with pytest.raises(hil.ArgumentError, match=f"{next(iter(sizes))}=.* must be"):
        host[1].thread_count.launch(**{"grid": 1, "block": 1} | sizes)


def test_too_much_shared_memory(host):
    with pytest.raises(hil.OutOfMemory, match="shared memory"):
        host[1].thread_count.launch(grid=1, block=1, shared_bytes=2**31 - 1)


@hil.program
def clear(xs: hil.i16[:], value: hil.i16):
    xs[:] = value


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((np.zeros(2, np.int16),), r"takes 2 argument\(s\) \(xs, value\), and got 1"),
        ((np.zeros(2, np.int32), 1), r"int32, but i16\[:\] needs int16"),
        ((np.zeros((2, 2), np.int16), 1), "has one dimension"),
        (([1, 2], 1), "pass a NumPy array or a Buffer"),
        ((np.zeros(2, np.int16), 40000), "value=40000 does not fit"),
        ((np.frombuffer(b"1234", np.int16), 1), "cannot take the change"),
    ],
)
def test_bad_program_arguments(host, args, message):
    with pytest.raises(hil.ArgumentError, match=message):
        host[0].run_program(clear, *args)


def test_a_strided_array_is_copied_back(host):
    xs = np.zeros(5, np.int16)
    host[0].run_program(clear, xs[::-2], -7)
    assert xs.tolist() == [-7, 0, -7, 0, -7]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fw.add(1)", "takes 2 arguments, not 1"),
        ("fw.add(1, c=2)", "no parameter c"),
        ("fw.add(1, 0.5)", "b of .* is int32_t, which does not take float"),
        ("fw.negate8(128)", "128 does not fit i8"),
        ("fw.fill(xs, 1, 1)", "is an array of int16, but int32_t needs int32"),
        ("fw.fill(0, 1, 1)", "give an array, a slice, a pointer or None"),
        ("fw.fill(p, 1, 1)", "does not take a pointer to struct counter"),
        ("fw.flip(p)", "does not take struct counter"),
        ("fw.flip({'x': 1})", "needs exactly"),
        ("fw.apply(fw.halve, 1)", "does not take a kernel of type"),
        ("t = fw.fill(None, 0, 0)", "a call that returns nothing"),
        ("t = p['nothing']", "has no member 'nothing'"),
        ("t = p[1]", "a pointer has no length"),
    ],
)
def test_bad_kernel_calls(host, line, message):
    device, fw = host
    program = define(f"@program\ndef f(xs: i16[:], p: hil.Pointer):\n    {line}\n", fw=fw)
    with pytest.raises(hil.ProgramError, match=f".py:3: .*{message}"):
        device.run_program(program, np.zeros(1, np.int16), device.new("struct counter"))


def test_saved_bytecode_runs_with_kernels_of_the_same_type(host, device, fw):
    saved = Bytecode.from_bytes(call.compile(kernel=host[1].crash_on).to_bytes())
    assert device.run_program(saved, fw.add, 1) == 7
    with pytest.raises(hil.ArgumentError, match=r"compiled for int32_t\(int32_t, int32_t\)"):
        device.run_program(saved, fw.halve, 1)
    with pytest.raises(hil.ArgumentError, match="on another device"):
        device.run_program(saved, host[1].add, 1)


class ThreeMethods(hil.LowLevelDevice):
    """QEMU, with its debug port hidden."""

    device_type = "three methods"

    def __init__(self):
        self.qemu = QemuDevice(find_target(ROOT / "tests" / "targets" / "qemu-gdb-only.yaml"))
        super().__init__(self.qemu.target)

    def read(self, address, size):
        return self.qemu.read(address, size)

    def write(self, address, data):
        self.qemu.write(address, data)

    def execute(self, function, breakpoint, timeout_s):
        self.qemu.execute(function, breakpoint, timeout_s)

    def close(self):
        self.qemu.close()


def test_a_backend_of_three_methods_gets_batches_and_programs():
    with contextlib.closing(hil.Device(ThreeMethods)) as device:
        fw = device.load(FIXTURES / "kernels.c", FIXTURES / "grids.c")
        xs, order = np.arange(5000), np.zeros(6, np.uint16)
        assert np.array_equal(fw.add.map(xs, 1), xs + 1)
        fw.record_order.launch(order, np.zeros(1, np.uint16), grid=2, block=3)
        assert order.tolist() == [0, 1, 2, 3, 4, 5]
        assert device.run_program(call, fw.add, 1) == 7


def test_a_clobbered_register_names_the_case(tmp_path):
    source = tmp_path / "clobber.c"
    source.write_text(
        "__attribute__((naked)) int clobber(int x) {\n"
        '    __asm__("cmp r0, #5; bne 1f; mov r6, r0; 1: bx lr");\n'
        "}\n"
    )
    with hil.connect("qemu-cortex-m3") as device:
        clobber = device.load(source).clobber
        with pytest.raises(hil.MemoryCorruption, match=r"clobber\(x=5\), the case at index 4 .* r6"):
            clobber.map(range(1, 9))


@pytest.mark.parametrize(("name", "flag"), [("grid.cpp", "-Werror"), ("grid.c", "-flto")])
def test_hil_h_in_other_builds(tmp_path, name, flag):
    source = tmp_path / name
    source.write_text("#include <hil.h>\nvoid number(uint8_t *out) { out[hil_thread_idx.x] = 1; }\n")
    out = np.zeros(3, np.uint8)
    with hil.connect("qemu-cortex-m3") as device:
        device.load(source, FIXTURES / "grids.c", cflags=[flag]).number.launch(out, grid=1, block=3)
    assert out.tolist() == [1, 1, 1]
