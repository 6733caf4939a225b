"""One contender, in a process of its own: under this Python, inside gdb, or in DOTT.NG's environment.

It reads "workload seconds" lines, and answers each with the mean seconds that one operation took. Every
result is checked. Only the standard library may be imported up here.
"""

import os
import struct
import time

FLOATS = 256
CASES = 100_000
BLOCK = bytes(range(256)) * 4096
A, B = [0.5 * i for i in range(FLOATS)], [3.0 * i for i in range(FLOATS)]
A_BYTES, B_BYTES, SUM_BYTES = (
    struct.pack(f"<{FLOATS}f", *v) for v in (A, B, [3.5 * i for i in range(FLOATS)])
)


def with_hil():
    import numpy as np

    import hil

    device = hil.connect("qemu-cortex-m3")
    fw = device.load(os.environ["BENCH_KERNELS"])
    a, b, out = np.array(A, np.float32), np.array(B, np.float32), np.zeros(FLOATS, np.float32)
    block = np.frombuffer(BLOCK, np.uint8)
    cases = np.arange(CASES, dtype=np.int32)

    def floats():
        fw.add_floats(a, b, out, FLOATS)
        return out.tobytes()

    def transfer():
        with device.put(block) as buffer:
            return buffer.read().tobytes()

    def batch():
        return np.array_equal(fw.add.map(cases, 3), cases + 3)

    return {"scalar": lambda: fw.add(2, 3), "floats": floats, "transfer": transfer, "map": batch}


def with_gdb():
    import gdb

    gdb.execute(f"file {os.environ['BENCH_ELF']}")
    gdb.execute(f"target remote 127.0.0.1:{os.environ['BENCH_PORT']}")
    memory = gdb.selected_inferior()
    add, add_floats, a, b, out, block = map(
        gdb.parse_and_eval, ["add", "add_floats", "&a[0]", "&b[0]", "&out[0]", "&block[0]"]
    )

    def floats():
        memory.write_memory(a, A_BYTES)
        memory.write_memory(b, B_BYTES)
        add_floats(a, b, out, FLOATS)
        return bytes(memory.read_memory(out, len(SUM_BYTES)))

    def transfer():
        memory.write_memory(block, BLOCK)
        return bytes(memory.read_memory(block, len(BLOCK)))

    return {"scalar": lambda: int(add(2, 3)), "floats": floats, "transfer": transfer}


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

    def floats():
        memory.write(a, A_BYTES)
        memory.write(b, B_BYTES)
        target.eval(f"add_floats(a, b, out, {FLOATS})")
        return memory.read(out, len(SUM_BYTES))

    def transfer():
        memory.write(block, BLOCK)
        return memory.read(block, len(BLOCK))

    return {"scalar": lambda: target.eval("add(2, 3)"), "floats": floats, "transfer": transfer}


def serve():
    operations = {"hil": with_hil, "gdb": with_gdb, "dott": with_dott}[os.environ["BENCH_CONTENDER"]]()
    expected = {"scalar": 5, "floats": SUM_BYTES, "transfer": BLOCK, "map": True}
    with open(int(os.environ["BENCH_FD"]), "r+b", buffering=0) as link:
        for line in link:
            name, seconds = line.decode().split()
            operation, answer = operations[name], expected[name]
            count, start = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - start) < float(seconds) or not count:
                if operation() != answer:
                    raise AssertionError(f"{name} gave a wrong result")
                count += 1
            link.write(b"%r\n" % (elapsed / count / (CASES if name == "map" else 1)))


if __name__ == "__main__":
    serve()
