"""One contender, in a process of its own: under this Python, inside gdb, or in DOTT.NG's environment.

It reads "workload seconds" lines, and answers each with the mean seconds that one operation took. Every
result is checked. Only the standard library may be imported up here.
"""

import os
import struct
import time

FLOATS = 256
CASES = 100_000
# Two sets of inputs take turns, so that what the last operation left behind cannot pass for a result.
BLOCKS = [bytes(range(256)) * 4096, bytes(reversed(range(256))) * 4096]
A_BYTES = struct.pack(f"<{FLOATS}f", *(0.5 * i for i in range(FLOATS)))
B_BYTES = [struct.pack(f"<{FLOATS}f", *(step * i for i in range(FLOATS))) for step in (3, 5)]
SUM_BYTES = [struct.pack(f"<{FLOATS}f", *(step * i for i in range(FLOATS))) for step in (3.5, 5.5)]


def with_hil():
    import numpy as np

    import hil

    device = hil.connect("qemu-cortex-m3")
    fw = device.load(os.environ["BENCH_KERNELS"])
    a, *b = (np.frombuffer(data, np.float32).copy() for data in (A_BYTES, *B_BYTES))
    out = np.zeros(FLOATS, np.float32)
    blocks = [np.frombuffer(block, np.uint8) for block in BLOCKS]
    cases = np.arange(CASES, dtype=np.int32)

    def floats(turn):
        fw.add_floats(a, b[turn], out, FLOATS)
        return out.tobytes()

    def transfer(turn):
        with device.put(blocks[turn]) as buffer:
            return buffer.read().tobytes()

    def batch(turn):
        return np.array_equal(fw.add.map(cases, turn), cases + turn)

    return {"scalar": lambda turn: fw.add(2, turn), "floats": floats, "transfer": transfer, "map": batch}


def with_gdb():
    import gdb

    gdb.execute(f"file {os.environ['BENCH_ELF']}")
    gdb.execute(f"target remote 127.0.0.1:{os.environ['BENCH_PORT']}")
    memory = gdb.selected_inferior()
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

    return {"scalar": lambda turn: int(add(2, turn)), "floats": floats, "transfer": transfer}


def with_dott():
    from dottmi.dott import dott
    from dottmi.dott_conf import DottConf
    from dottmi.target_mem import TargetMemNoAlloc

    DottConf.set("monitor_type", "openocd")
    DottConf.set("gdb_server_addr", "127.0.0.1")
    DottConf.set("gdb_server_port", os.environ["BENCH_PORT"])
    target = dott().target
    target.load(None, os.environ["BENCH_ELF"])
    memory = TargetMemNoAlloc(target)
    a, b, out, block = (target.eval(f"(unsigned)&{name}") for name in ("a", "b", "out", "block"))

    def floats(turn):
        memory.write(a, A_BYTES)
        memory.write(b, B_BYTES[turn])
        target.eval(f"add_floats(a, b, out, {FLOATS})")
        return memory.read(out, 4 * FLOATS)

    def transfer(turn):
        memory.write(block, BLOCKS[turn])
        return memory.read(block, len(BLOCKS[turn]))

    return {"scalar": lambda turn: target.eval(f"add(2, {turn})"), "floats": floats, "transfer": transfer}


def serve():
    operations = {"hil": with_hil, "gdb": with_gdb, "dott": with_dott}[os.environ["BENCH_CONTENDER"]]()
    expected = {"scalar": [2, 3], "floats": SUM_BYTES, "transfer": BLOCKS, "map": [True, True]}
    turn = 0
    with open(int(os.environ["BENCH_FD"]), "r+b", buffering=0) as link:
        for line in link:
            name, seconds = line.decode().split()
            operation, answers = operations[name], expected[name]
            count, start = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - start) < float(seconds) or not count:
                turn ^= 1
                if operation(turn) != answers[turn]:
                    raise AssertionError(f"{name} gave a wrong result")
                count += 1
            link.write(b"%r\n" % (elapsed / count / (CASES if name == "map" else 1)))


if __name__ == "__main__":
    serve()
