"""Sources to objects, each cached by itself."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from hil.build.store import Job, Product, produce
from hil.build.toolchain import Compiler, Toolchain, run

RUNTIME = Path(__file__).resolve().parent.parent / "runtime"
LANGUAGES = {
    **dict.fromkeys([".c", ".h"], "c"),
    **dict.fromkeys([".cc", ".cpp", ".cxx", ".c++", ".C", ".hh", ".hpp"], "c++"),
    **dict.fromkeys([".S", ".sx"], "assembler-with-cpp"),
    ".s": "assembler",
}

# Clang has no flag that stops it dropping, folding or changing the convention of a static. An annotation
# takes its address, which does. The pragma must be closed in the same translation unit, hence a wrapper.
_CLANG_WRAPPER = """\
#pragma clang diagnostic ignored "-Wpragma-clang-attribute"
#pragma clang attribute hil.push(__attribute__((annotate(""))), apply_to = any(function, variable(is_global)))
#include "{source}"
#pragma clang attribute hil.pop
"""


@dataclass(frozen=True)
class Unit:
    """One compilation. `cwd` is where relative paths in the flags start; None if there are none."""

    compiler: Compiler
    source: Path
    flags: tuple[str, ...]
    cwd: str | None = None
    pin_statics: bool = False  # for Clang

    @property
    def language(self) -> str:
        return LANGUAGES[self.source.suffix]


def compile_all(job: Job, toolchain: Toolchain, units: Sequence[Unit]) -> list[Path]:
    """The objects, in order. The error is that of the first unit that fails."""

    def cached(unit: Unit) -> Product:
        recipe = (unit, toolchain.environment, _CLANG_WRAPPER)
        return produce(f"{unit.source.name}.o", recipe, lambda own: _compile(own, unit))

    return [job.use(product) for product in _in_parallel(cached, units)]


def assemble(job: Job, driver: Compiler, flags: Sequence[str], name: str, text: str) -> Path:
    """An object from generated assembly, which lasts as long as the job."""
    source = job.write(f"{name}.S", f'#include "macros.h"\n.file "{name}"\n{text}')
    output = source.with_suffix(".o")
    run([driver.path, *flags, f"-I{RUNTIME / 'image'}", "-c", source, "-o", output], f"assembling {name}")
    return output


def flag_values(flags: Sequence[str], *options: str) -> Iterator[str]:
    """The values of options that are written `-Ivalue` or `-I value`."""
    for flag, following in zip(flags, [*flags[1:], ""], strict=False):
        for option in options:
            if flag.startswith(option):
                yield flag.removeprefix(option) or following


def files_named_in(flags: Sequence[str], cwd: str | None) -> list[str]:
    """Those that the driver reads itself, and lists in no dependency file."""
    return [os.path.join(cwd or "", name) for name in flag_values(flags, "@", "--specs=", "-specs=") if cwd]


def _in_parallel(work: Callable[[Unit], Product], units: Sequence[Unit]) -> list[Product]:
    pool = ThreadPoolExecutor(os.cpu_count())
    try:
        return list(pool.map(work, units))
    finally:
        pool.shutdown(cancel_futures=True)


def _compile(job: Job, unit: Unit) -> Path:
    output, rules = job.folder / "out.o", [job.folder / "compiler.d", job.folder / "assembler.d"]
    source, flags = unit.source, list(unit.flags)
    if unit.pin_statics:
        source = job.write(source.name, _CLANG_WRAPPER.format(source=source))
        flags.append(f"-fdebug-prefix-map={job.folder}={unit.source.parent}")
    if not unit.compiler.is_clang:  # the assembler reports .incbin and .include
        flags += ["-pipe", "-Xassembler", "--MD", "-Xassembler", str(rules[1])]
        flags.append(f"-frandom-seed={source}")
    cwd = unit.cwd or source.anchor  # it goes into the debug information, so keep it the same
    command = [unit.compiler.path, "-x", unit.language, *flags, "-MD", "-MT", "out", "-MF", str(rules[0])]
    run([*command, "-c", source, "-o", output], f"compiling {unit.source.name}", cwd)

    folders = [os.path.join(cwd, name) for name in flag_values(flags, "-I", "-iquote", "-isystem")]
    named = [name for rule in rules if rule.exists() for name in _prerequisites(rule)]
    files = {str(unit.source), *(os.path.join(cwd, name) for name in named)}
    if unit.compiler.is_clang:
        files.update(_embedded_files(unit.source, [cwd, *folders]))
    files = {file for file in files if os.path.isfile(file) and not file.startswith(str(job.folder))}
    job.read([*files, *files_named_in(flags, unit.cwd), *_shadowing_folders(unit.source, files, folders)])
    return output


def _prerequisites(rule: Path) -> list[str]:
    """Of a rule in Make's syntax."""
    text = os.fsdecode(rule.read_bytes()).replace("\\\n", " ").partition(": ")[2]
    words = re.findall(r"(?:\\[ \t]|[^ \t\r\n])+", text)
    return [re.sub(r"\\([ \t#])", r"\1", word).replace("$$", "$") for word in words]


def _embedded_files(source: Path, folders: Sequence[str]) -> Iterator[str]:
    for name in re.findall(rb'\.(?:incbin|include)\s*\\?"([^"\\]+)', source.read_bytes()):
        yield from (os.path.join(folder, os.fsdecode(name)) for folder in folders)


def _shadowing_folders(source: Path, files: Iterable[str], searched: Sequence[str]) -> set[str]:
    """Where a new header could take the place of one that was included."""
    roots = {os.path.normpath(folder) for folder in (str(source.parent), *searched)}
    parents = {os.path.dirname(os.path.normpath(file)) for file in files}
    below = {
        parent[len(root) + 1 :] for parent in parents for root in roots if parent.startswith(root + os.sep)
    }
    return roots | {os.path.join(root, part) for root in roots for part in below}
