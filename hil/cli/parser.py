"""The command line's grammar."""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from typing import NoReturn

_EPILOG = (
    "Exit codes: 0 success; 1 the device or a check failed; 2 a mistake in the command or a file; "
    "3 the device cannot be had, or was lost."
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")


def number(text: str) -> int:
    """A size or an address, spelled as in a target file."""
    from hil.target.scalars import size

    try:
        return size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} {error}") from None


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="hil", description="Call, flash and inspect Cortex-M firmware.", epilog=_EPILOG)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, module: str, text: str, *, data: bool = True) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=text, description=text, epilog=_EPILOG)
        sub.set_defaults(module=module)
        sub.add_argument(
            "-t",
            "--target",
            default=os.environ.get("HIL_TARGET") or None,
            help="a name or a YAML file (HIL_TARGET)",
        )
        if data:
            sub.add_argument("--json", action="store_true", help="print JSON")
        return sub

    command("targets", "setup", "list the targets, or describe one")
    sub = command("probes", "setup", "list the attached debug probes")
    sub.add_argument("--type", help="one of pyOCD's probe types; by default those on USB")
    command("doctor", "doctor", "check tools, permissions and the target, then make a real call")
    sub = command("init", "setup", "write a target file and a first test", data=False)
    sub.add_argument("--chip", help="pyOCD's name for it; by default that of the attached probe's board")
    sub.add_argument("--probe", help="the probe's ID")
    sub.add_argument("--cpu", help="such as cortex-m4; by default the chip is asked")
    sub.add_argument("--name", default="board", help="of the new target (board)")

    sub = command("flash", "firmware", "flash and verify firmware, and start it", data=False)
    sub.add_argument("files", nargs="+", type=Path, help="ELF files, and HEX or BIN files beside them")
    command("reset", "firmware", "reset the board, and let it run", data=False)
    sub = command("call", "firmware", "call a C function, and print its result")
    sub.add_argument("file", type=Path, help="an ELF file, or a source file")
    sub.add_argument("function")
    sub.add_argument("args", nargs="*", help="numbers, text, [1, 2, 3] for an array, a {dict} or None")
    sub.add_argument("--signature", help="such as 'float(float)', where there is no debug information")
    sub.add_argument("--ready", help="where to hold the firmware (main)")
    sub.add_argument(
        "--attach", action="store_true", help="the firmware is there already: do not flash or reset"
    )
    sub = command("console", "firmware", "show the firmware's output, and send it what you type", data=False)
    sub.add_argument("files", nargs="*", type=Path, help="firmware to load first")
    sub.add_argument("--until", metavar="TEXT", help="end at this output; fail if it does not come")
    sub.add_argument("--timeout", type=float, metavar="SECONDS", help="by default, run until Ctrl-C")
    sub = command("gdb", "firmware", "open gdb on the halted target", data=False)
    sub.add_argument("files", nargs="*", type=Path, help="firmware to load first")
    sub.add_argument(
        "--ex", action="append", default=[], metavar="COMMAND", help="run this in gdb, then quit"
    )
    sub = command("size", "firmware", "show what firmware takes of each memory region")
    sub.add_argument("file", type=Path, help="an ELF file")
    sub.add_argument("--top", type=int, default=10, help="how many of the largest symbols to list (10)")
    sub = command("prepare", "firmware", "build what a runner without a cross compiler needs", data=False)
    sub.add_argument("files", nargs="+", type=Path)
    sub.add_argument("--output", type=Path, required=True, metavar="DIR")

    sub = command("read", "memory", "read memory")
    sub.add_argument("address", type=number)
    sub.add_argument("size", type=number, nargs="?", default=4)
    sub.add_argument("--output", type=Path, metavar="FILE", help="save the bytes")
    sub = command("write", "memory", "write words to memory, or a value to a register or field", data=False)
    sub.add_argument("where", help="an address, or a name such as GPIOA.ODR or GPIOA.ODR.ODR5")
    sub.add_argument("values", nargs="+", type=number)
    sub.add_argument("--width", type=int, choices=(8, 16, 32), default=32)
    sub = command("regs", "memory", "show the core's registers, or a peripheral's")
    sub.add_argument("name", nargs="?", help="such as GPIOA or GPIOA.ODR")
    sub = command("memtest", "memory", "test RAM, destroying what it holds")
    sub.add_argument("region", help="a region's name in the target file, or an address")
    sub.add_argument("size", type=number, nargs="?", help="with an address")
    return parser
