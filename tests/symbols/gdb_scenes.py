"""Runs inside gdb: at each stop of stacks.c, records the machine's state and what gdb makes of it."""

import json
import os

import gdb

RAM, RAM_SIZE = 0x20000000, 0x1000
CORE = [*(f"r{n}" for n in range(13)), "sp", "lr", "pc", "xpsr"]


def plain(value):
    kind = value.type.strip_typedefs()
    if kind.code == gdb.TYPE_CODE_ARRAY:
        return [plain(value[index]) for index in range(kind.range()[1] + 1)]
    if kind.code == gdb.TYPE_CODE_STRUCT:
        return {field.name: plain(value[field]) for field in kind.fields()}
    return float(value) if kind.code == gdb.TYPE_CODE_FLT else int(value)


def locals_of(frame):
    found = {}
    block = frame.block() if frame.function() else None
    while block:
        for symbol in block:
            if symbol.is_variable or symbol.is_argument or symbol.is_constant:
                try:
                    # gdb's Python gives a variable-length array arbitrary bounds.
                    found.setdefault(symbol.name, None if symbol.type.dynamic else plain(symbol.value(frame)))
                except gdb.error:
                    found.setdefault(symbol.name, None)
        block = None if block.function else block.superblock
    return found


def frames(frame):
    while frame:
        if frame.type() not in (gdb.SIGTRAMP_FRAME, gdb.TAILCALL_FRAME):
            yield {
                "function": frame.name(),
                "line": frame.find_sal().line or None,
                "locals": locals_of(frame),
            }
        frame = frame.older()


def registers(frame):
    found = {name: int(frame.read_register(name)) & 0xFFFFFFFF for name in CORE}
    if "d0" in (register.name for register in frame.architecture().registers()):
        for line in gdb.execute(
            "info registers " + " ".join(f"s{n}" for n in range(32)), to_string=True
        ).splitlines():
            found[line.split()[0]] = int(line.rstrip(")").split()[-1], 16)
    return found


def main():
    gdb.execute(f"target remote | {os.environ['SCENES_QEMU']}")
    for place in ("*probe", "*handler", "*leaf", os.environ["SCENES_LINE"], "*finished"):
        gdb.Breakpoint(place)
    scenes = []
    while not scenes or scenes[-1]["frames"][0]["function"] != "finished":
        gdb.execute("continue")
        frame = gdb.newest_frame()
        ram = bytes(gdb.selected_inferior().read_memory(RAM, RAM_SIZE)).hex()
        scenes.append({"registers": registers(frame), "ram": ram, "frames": list(frames(frame))})
    with open("scenes.json", "w") as file:
        json.dump(scenes, file)
    gdb.execute("kill")


main()
