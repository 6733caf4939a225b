"""One contender, in a process of its own: under this Python, inside gdb, or in DOTT.NG's environment.

It reads "workload seconds" lines, and answers each with the mean seconds that one operation took. Every
result is checked. Only the standard library may be imported up here.
"""

import contextlib
import functools
import os
import struct
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

RIG = Path(os.environ["BENCH_RIG"])
FLOATS = 256
CASES = 100_000
HITS = 50
ACCESSES = 1000
ROUNDS = 200_000
REGISTER = 0x40000000
# Two sets of inputs take turns, so that what the last operation left behind cannot pass for a result.
BLOCKS = [bytes(range(256)) * 4096, bytes(reversed(range(256))) * 4096]
A_BYTES = struct.pack(f"<{FLOATS}f", *(0.5 * i for i in range(FLOATS)))
B_BYTES = [struct.pack(f"<{FLOATS}f", *(step * i for i in range(FLOATS))) for step in (3, 5)]
SUM_BYTES = [struct.pack(f"<{FLOATS}f", *(step * i for i in range(FLOATS))) for step in (3.5, 5.5)]


class Workload(NamedTuple):
    run: Callable[[int], object]  # takes the turn, 0 or 1
    expected: Sequence[object]  # by turn
    operations: int = 1  # in each `run`


def with_hil(name, resources):
    """Each workload has a device of its own. A name may begin with its machine, as in "m0-add"."""
    import numpy as np

    import hil

    machine, _, name = name.rpartition("-")
    if machine == "firmware":
        device = resources.enter_context(hil.connect(RIG / "stm32.yaml"))
        fw = device.load(os.environ["BENCH_FIRMWARE"], ready="ready")
    elif machine == "sim":
        device = resources.enter_context(hil.connect("sim-cortex-m3"))
        fw = device.load(RIG / ("sleeper.c" if name == "sleep" else "kernels.c"))
    else:
        target = RIG / "debugger.yaml" if machine == "debugger" else f"qemu-cortex-{machine or 'm3'}"
        device = resources.enter_context(hil.connect(target))
        fw = device.load(RIG / "kernels.c")

    def add():
        return Workload(lambda turn: fw.add(2, turn), [2, 3])

    def floats():
        a, *b = (np.frombuffer(data, np.float32).copy() for data in (A_BYTES, *B_BYTES))
        out = np.zeros(FLOATS, np.float32)

        def run(turn):
            fw.add_floats(a, b[turn], out, FLOATS)
            return out.tobytes()

        return Workload(run, SUM_BYTES)

    def no_floats():
        arrays = [np.ones(FLOATS, np.float32) for _ in range(3)]

        def run(turn):
            fw.add_floats(*arrays, 0)
            return arrays[2].tobytes()

        return Workload(run, [arrays[0].tobytes()] * 2)

    def instance():
        gain = device.new("struct gain", factor=3, offset=1)
        inputs, out = [np.arange(16, dtype=np.int32) + turn for turn in (0, 1)], np.zeros(16, np.int32)

        def run(turn):
            fw.apply_gain(gain, inputs[turn], out, 16)
            return out.tobytes()

        return Workload(run, [(3 * values + 1).tobytes() for values in inputs])

    def by_value():
        points = [fw.mirror({"x": 7, "y": turn}) for turn in (0, 1)]
        return Workload(lambda turn: fw.mirror(points[turn])["y"], [0, 1])

    def buffers():
        for _ in range(300):
            resources.enter_context(device.alloc(16, np.int32))
        return add()

    def mock():
        resources.enter_context(device.mock("read_sensor", lambda channel: 2))
        return Workload(lambda turn: fw.sum_sensors(HITS), [2 * HITS] * 2, HITS)

    def callback():
        readers = [lambda channel: 2, lambda channel: 3]
        return Workload(lambda turn: fw.sum_with(readers[turn], HITS), [2 * HITS, 3 * HITS], HITS)

    def mocked():
        resources.enter_context(device.mock("read_sensor", lambda channel: 2))
        return Workload(lambda turn: fw.sum_sensors(1), [2, 2])

    def reset():
        def run(turn):
            device.reset()
            return fw.add(2, turn)

        return Workload(run, [2, 3])

    def test():
        def run(turn):
            device._harness.begin_test()  # as the pytest plugin does
            return device.load(RIG / "kernels.c").add(2, turn)

        return Workload(run, [2, 3])

    def measure():
        return Workload(lambda turn: fw.add.measure(2, turn).result, [2, 3])

    def batch():
        cases = np.arange(CASES, dtype=np.int32)
        return Workload(lambda turn: np.array_equal(fw.add.map(cases, turn), cases + turn), [True] * 2, CASES)

    def transfer():
        blocks = [np.frombuffer(block, np.uint8) for block in BLOCKS]

        def run(turn):
            with device.put(blocks[turn]) as buffer:
                return buffer.read().tobytes()

        return Workload(run, BLOCKS)

    def fake():
        resources.enter_context(device.fake(REGISTER, read=lambda: 2))
        register = device.pointer(REGISTER, "uint32_t")
        return Workload(lambda turn: fw.sum_register(register, ACCESSES), [2 * ACCESSES] * 2, ACCESSES)

    def compute():
        return Workload(lambda turn: fw.compute(turn, ROUNDS), [computed(0), computed(1)])

    def sleep():
        def run(turn):
            before = fw.ticks
            device.run_for(1)
            return fw.ticks - before

        device.run_for(0.0005)
        return Workload(run, [1000, 1000])

    makers = add, floats, instance, by_value, buffers, mock, callback, mocked, reset, test, measure, transfer
    others = no_floats, fake, compute, sleep
    return {"map": batch, **{maker.__name__: maker for maker in (*makers, *others)}}[name]()


@functools.cache
def computed(seed):
    """What `compute` in kernels.c must give."""
    table, total = [0] * 64, 0
    for _ in range(ROUNDS):
        seed = seed * 1664525 + 1013904223 & 0xFFFFFFFF
        entry = table[seed >> 26] + (seed // ((seed & 0xFF) + 1) if seed & 0x100 else seed >> 3) & 0xFFFFFFFF
        table[seed >> 26] = entry
        total = total ^ entry if entry > total else total + 1 & 0xFFFFFFFF
    return total


@functools.cache
def gdb_workloads():
    import gdb

    gdb.execute(f"file {os.environ['BENCH_ELF']}")
    gdb.execute(f"target remote 127.0.0.1:{os.environ['BENCH_PORT']}")
    memory = gdb.selected_inferior()
    compute = gdb.parse_and_eval("compute")
    add, add_floats, a, b, out, block = map(
        gdb.parse_and_eval, ["add", "add_floats", "&a[0]", "&b[0]", "&out[0]", "&block[0]"]
    )

    def floats(turn):
        memory.write_memory(a, A_BYTES)
        memory.write_memory(b, B_BYTES[turn])
        add_floats(a, b, out, FLOATS)
        return bytes(memory.read_memory(out, 4 * FLOATS))

    def transfer(turn):
        memory.write_memory(block, BLOCKS[turn])
        return bytes(memory.read_memory(block, len(BLOCKS[turn])))

    return {
        "add": Workload(lambda turn: int(add(2, turn)), [2, 3]),
        "floats": Workload(floats, SUM_BYTES),
        "transfer": Workload(transfer, BLOCKS),
        "compute": Workload(lambda turn: int(compute(turn, ROUNDS)), [computed(0), computed(1)]),
    }


@functools.cache
def dott_workloads():
    from dottmi.dott import dott
    from dottmi.dott_conf import DottConf
    from dottmi.target_mem import TargetMemNoAlloc

    DottConf.set("monitor_type", "openocd")
    DottConf.set("gdb_server_addr", "127.0.0.1")
    DottConf.set("gdb_server_port", os.environ["BENCH_PORT"])
    target = dott().target
    target.load(None, os.environ["BENCH_ELF"])
    memory = TargetMemNoAlloc(target)
    a, b, out = (target.eval(f"(unsigned)&{name}") for name in ("a", "b", "out"))

    def floats(turn):
        memory.write(a, A_BYTES)
        memory.write(b, B_BYTES[turn])
        target.eval(f"add_floats(a, b, out, {FLOATS})")
        return memory.read(out, 4 * FLOATS)

    return {
        "add": Workload(lambda turn: target.eval(f"add(2, {turn})"), [2, 3]),
        "floats": Workload(floats, SUM_BYTES),
    }


def set_up(name, resources):
    contender = os.environ["BENCH_CONTENDER"]
    if contender == "hil":
        return with_hil(name, resources)
    return (gdb_workloads if contender == "gdb" else dott_workloads)()[name]


def serve():
    current, turn = None, 0
    with open(int(os.environ["BENCH_FD"]), "r+b", buffering=0) as link, contextlib.ExitStack() as resources:
        for line in link:
            name, seconds = line.decode().split()
            if name != current:
                resources.close()
                current, (run, expected, operations) = name, set_up(name, resources)
            count, limit, start = 0, float(seconds), time.perf_counter()
            while (elapsed := time.perf_counter() - start) < limit or not count:
                turn ^= 1
                if run(turn) != expected[turn]:
                    raise AssertionError(f"{name} gave a wrong result")
                count += 1
            link.write(b"%r\n" % (elapsed / count / operations))


if __name__ == "__main__":
    serve()
