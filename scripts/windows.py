"""Runs tests with Windows CPython under Wine, on a machine that has nothing but what pip installs.

    windows.py sample                     a few tests, as CI does
    windows.py full [PYTEST_ARGUMENT...]  the behavioural suite on sim, and a sample through pyOCD

pyOCD reaches a virtual board, which runs on this side, as a remote probe. Wine's prefix and that Python are
kept in the virtual environment.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from hil.backends.process import Child

ROOT = Path(__file__).resolve().parents[1]
FOLDER = Path(sys.prefix, "windows")
PYTHON = FOLDER / "python"
PACKAGES = PYTHON / "Lib" / "site-packages"
WINE, WINE_SERVER = "/usr/lib/wine/wine64", "/usr/lib/wine/wineserver64"
PYTHON_VERSION = "3.12"
PAGE = 4096
ENVIRONMENT = {
    "WINEPREFIX": str(FOLDER / "prefix"),
    "WINEDEBUG": "-all",
    # NumPy needs Microsoft's C runtime. The others would start installers, and edit the user's menus.
    "WINEDLLOVERRIDES": "ucrtbase=n,b;mscoree,mshtml,winemenubuilder.exe=",
    "PYTHONPATH": f"Z:{ROOT}",
    "LC_ALL": "C.UTF-8",  # for files' names; Windows programs still get the code page 1252
    **{name: os.environ[name] for name in ("HOME", "USER", "CI") if name in os.environ},
}
SETUP_TIMEOUT_S, SAMPLE_TIMEOUT_S, FULL_TIMEOUT_S = 300, 600, 3600

BEHAVIOUR = "tests/behaviour/test_{}.py::test_{}".format
#: A call, a stop, a fault and a mock.
SAMPLE = [
    BEHAVIOUR("calls", "arrays_are_copied_back_in_row_major_order"),
    BEHAVIOUR("breakpoints", "watchpoint"),
    BEHAVIOUR("faults", "undefined_instruction"),
    BEHAVIOUR("mocks", "a_driver_with_no_sensor"),
]
#: One for each instruction set, and for each target that tests are marked with.
SIMULATED = "sim-cortex-m0,sim-cortex-m3,sim-cortex-m4"


def run(*command: str | Path, env: dict[str, str] | None = None) -> None:
    subprocess.run(command, cwd=ROOT, env=env, stdin=subprocess.DEVNULL, check=True, timeout=SETUP_TIMEOUT_S)


def install(extras: list[str], tools: list[str]) -> None:
    if not (ready := FOLDER / "ready").exists():
        if not shutil.which("micromamba"):
            sys.exit("Windows CPython comes from conda-forge; install micromamba, and put it on PATH")
        shutil.rmtree(FOLDER, ignore_errors=True)
        channel = ["--override-channels", "--channel=conda-forge", "--platform=win-64"]
        run(
            "micromamba",
            "create",
            "--quiet",
            "--yes",
            "--prefix",
            PYTHON,
            *channel,
            f"python={PYTHON_VERSION}",
        )
        (PYTHON / "DLLs" / "_wmi.pyd").unlink()  # it crashes Wine 8, and `platform` does without it
        run(WINE, "winecfg", "-v", "win10", env=ENVIRONMENT)
        ready.touch()
    uv = [sys.executable, "-m", "uv", "pip", "install", "--quiet", f"--python={sys.executable}"]
    uv += ["--python-platform=x86_64-pc-windows-msvc", f"--python-version={PYTHON_VERSION}"]
    run(*uv, f"--target={PACKAGES}", f"--editable=.[{','.join(extras)}]", *tools)
    align_sections(PACKAGES / "ziglang" / "zig.exe")


def align_sections(program: Path) -> None:
    """Move them to whole pages of the file. Wine can then map it; else it reads all 190 MB at each start."""
    data = program.read_bytes()
    (header,) = struct.unpack_from("<I", data, 0x3C)
    count, optional_size = struct.unpack_from("<H12xH", data, header + 6)
    if struct.unpack_from("<I", data, alignment_at := header + 60) == (PAGE,):
        return
    aligned = bytearray(data[:PAGE])
    struct.pack_into("<I", aligned, alignment_at, PAGE)
    for number in range(count):
        extent_at = header + 24 + optional_size + 40 * number + 16
        size, offset = struct.unpack_from("<II", data, extent_at)
        struct.pack_into("<II", aligned, extent_at, size + -size % PAGE, len(aligned))
        aligned += data[offset : offset + size] + bytes(-size % PAGE)
    program.unlink()  # it is a link to uv's cache
    program.write_bytes(aligned)
    program.chmod(0o755)


@contextlib.contextmanager
def remote_probe() -> Iterator[str]:
    """Yields the path of a target file for a virtual board behind `pyocd server`."""
    with socket.socket() as reserved, tempfile.TemporaryDirectory() as folder:
        # Bound but not listening, it keeps the port from all but the server, which shares addresses too.
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        command = [sys.executable, "-m", "pyocd", "server", "--no-config", "-u", "hilvirtual:private"]
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        with contextlib.closing(Child([*command, "-p", str(port)], **quiet)) as server:
            deadline = time.monotonic() + SETUP_TIMEOUT_S
            while not is_listening(port):
                if server.process.poll() is not None or time.monotonic() > deadline:
                    sys.exit("pyocd server did not start")
                time.sleep(0.2)
            target = Path(folder, "remote-nrf52840.yaml")
            probe = f"{{chip: nrf52840, probe: 'remote:127.0.0.1:{port}'}}"
            target.write_text(f"backend: pyocd\ncpu: cortex-m4\npyocd: {probe}\n")
            yield f"Z:{target}"


def is_listening(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def pytest(*arguments: str, board: str, is_full: bool) -> int:
    command = [
        WINE,
        str(PYTHON / "python.exe"),
        "-u",
        "-m",
        "pytest",
        "-o",
        "cache_dir=C:/pytest",
        *arguments,
    ]
    # Python cannot start under Wine 8 unless its streams are pipes.
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    environment = {**ENVIRONMENT, "HIL_TEST_BOARD": board}
    with subprocess.Popen(
        command, cwd=ROOT, env=environment, encoding="cp1252", errors="replace", **pipes
    ) as wine:
        watchdog = threading.Timer(FULL_TIMEOUT_S if is_full else SAMPLE_TIMEOUT_S, stop_wine)
        watchdog.daemon = True
        watchdog.start()
        wine.stdin.close()
        has_misfired = False
        for text in wine.stdout if is_full else [wine.stdout.read()]:  # CI has others' output beside it
            print(text, end="", flush=True)
            has_misfired |= "[WinError 1359]" in text
        watchdog.cancel()
    # Now and then Wine cannot start a process. The tests that failed then get one more run.
    if wine.returncode == 1 and has_misfired and "--last-failed" not in arguments:
        return pytest(*arguments, "--last-failed", board=board, is_full=is_full)
    return abs(wine.returncode)


def stop_wine() -> None:
    """End the programs of our prefix, and no others."""
    subprocess.run([WINE_SERVER, "--kill"], env=ENVIRONMENT, timeout=SETUP_TIMEOUT_S)


def main(arguments: list[str]) -> int:
    if not arguments or arguments[0] not in ("sample", "full"):
        sys.exit(__doc__)
    is_full = arguments[0] == "full"
    try:
        install(
            ["toolchain", "virtual", *["report"] * is_full],
            ["hypothesis", "mpmath", "pytest-xdist"] * is_full,
        )
        with remote_probe() as board:
            if not is_full:
                sample = ["--target=sim-cortex-m4", *SAMPLE, "tests/install", "-m", "not thorough"]
                return pytest(*sample, board=board, is_full=False)
            runs = [
                [f"--target={SIMULATED}", "tests/behaviour", "tests/build/test_builtins.py", "-rfEs"],
                [f"--target={board}", *SAMPLE],
                ["tests/install"],  # apart, since it connects to the board itself
            ]
            return max(pytest(*each, *arguments[1:], board=board, is_full=True) for each in runs)
    finally:
        stop_wine()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
