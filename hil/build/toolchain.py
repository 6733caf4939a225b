"""Finding and running the compiler and its tools.

On Cortex-M, GCC always links and builds our own code, since it knows where the C library is. Clang, if
chosen, compiles the user's sources against that library's headers.
"""

from __future__ import annotations

import functools
import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hil.errors import BuildError
from hil.target.model import Target

_TIMEOUT_S = 600
_MESSAGE_LIMIT = 20_000
_ARM_GCC = "arm-none-eabi-gcc"
_ARM_PACKAGES = "gcc-arm-none-eabi libnewlib-arm-none-eabi libstdc++-arm-none-eabi-newlib"
_SEARCH_VARIABLES = (
    "CPATH",
    "C_INCLUDE_PATH",
    "CPLUS_INCLUDE_PATH",
    "LIBRARY_PATH",
    "COMPILER_PATH",
    "GCC_EXEC_PREFIX",
)


@dataclass(frozen=True)
class Compiler:
    """A compiler driver. Its repr changes when it is replaced, so it can be part of a recipe."""

    path: str
    is_clang: bool
    identity: tuple[object, ...]

    def tool(self, name: str) -> str:
        """The `nm` or `objcopy` that goes with it."""
        return _ask(self, f"-print-prog-name={name}").strip()

    @property
    def major_version(self) -> int:
        return int(_ask(self, "-dumpversion").split(".")[0])

    def library_headers(self, language: str, flags: Sequence[str]) -> list[str]:
        """Where GCC finds the C and C++ libraries' headers, without those of its own intrinsics."""
        listing = _ask(self, *flags, "-x", language, "-fsyntax-only", "-v", "-")
        folders = listing.partition("<...> search starts here:\n")[2].partition("End of search list")[0]
        own = os.path.realpath(_ask(self, "-print-file-name=include").strip())
        found = (os.path.realpath(line.strip()) for line in folders.splitlines())
        return [folder for folder in found if folder not in (own, own + "-fixed")]


@dataclass(frozen=True)
class Toolchain:
    compiler: Compiler  # for the user's sources
    driver: Compiler  # links, and compiles ours
    environment: tuple[str | None, ...]


@dataclass(frozen=True)
class Symbol:
    """A line of `nm`."""

    name: str
    letter: str
    value: int
    versioned: bool  # bound to a shared library

    @property
    def defined(self) -> bool:
        return self.letter not in "Uwv"


def find_toolchain(target: Target) -> Toolchain:
    """Starts no process."""
    usual = _ARM_GCC if target.is_cortex_m else "gcc" if _which("gcc") else "cc"
    compiler = _find(target.build.compiler or usual, target)
    driver = _find(usual, target) if compiler.is_clang and target.is_cortex_m else compiler
    return Toolchain(compiler, driver, tuple(map(os.environ.get, _SEARCH_VARIABLES)))


def cpu_flags(target: Target, float_abi: str | None = None) -> list[str]:
    if not target.is_cortex_m:
        return ["-fPIC"]
    float_abi = float_abi or target.build.float_abi or ("hard" if target.fpu else "soft")
    flags = [f"-mcpu={target.cpu}", "-mthumb", f"-mfloat-abi={float_abi}"]
    if float_abi != "soft" and target.fpu not in (None, "auto"):
        flags.append(f"-mfpu={target.fpu}")
    return flags


def run(command: Sequence[str | Path], what: str, cwd: str | None = None) -> str:
    """What the tool printed. If it fails, that is the text of a BuildError, under `what`."""
    try:
        done = subprocess.run(
            command,
            cwd=cwd,
            env={**os.environ, "LC_ALL": "C"},  # some messages are parsed
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        raise BuildError(f"{what} took over {_TIMEOUT_S} s; build it yourself and load the result") from None
    except (OSError, ValueError) as error:
        raise BuildError(f"{what} failed: cannot run {command[0]}: {error}") from error
    if done.returncode == 0:
        return os.fsdecode(done.stdout)
    output = done.stdout.decode(errors="replace").rstrip()
    if len(output) > _MESSAGE_LIMIT:
        output = f"{output[:_MESSAGE_LIMIT]}\n... and {len(output) - _MESSAGE_LIMIT} more characters"
    raise BuildError(f"{what} failed:\n{output or f'exit status {done.returncode}'}")


def list_symbols(driver: Compiler, file: Path) -> list[Symbol]:
    """Of an object, an archive or a linked file."""
    listing = run([driver.tool("nm"), "--portability", file], f"reading the symbols of {file.name}")
    lines = re.findall(r"^([^\s@]+)(\S*) (\S) (?:([0-9a-f]+) ?[0-9a-f]*)? *$", listing, re.MULTILINE)
    return [Symbol(name, letter, int(value or "0", 16), bool(at)) for name, at, letter, value in lines]


@functools.cache
def _ask(compiler: Compiler, *arguments: str) -> str:
    return run([compiler.path, *arguments], f"asking {compiler.path} about itself")


def _find(command: str, target: Target) -> Compiler:
    path = _which(command)
    if path is None:
        name = Path(command).name
        packages = "clang" if "clang" in name else _ARM_PACKAGES if target.is_cortex_m else "build-essential"
        raise BuildError(
            f"{target.name} needs the compiler {command}, which was not found. Install it (on Debian: "
            f"sudo apt-get install {packages}), or give its path as `build.compiler` in the target file"
        )
    status = os.stat(path)
    return Compiler(path, _is_clang(path, status.st_ino), (status.st_size, status.st_mtime_ns))


@functools.cache
def _is_clang(path: str, _inode: int) -> bool:
    return any("clang" in os.path.basename(name) for name in (path, os.path.realpath(path)))


def _which(command: str) -> str | None:
    path = shutil.which(command)
    return path and os.path.abspath(path)
