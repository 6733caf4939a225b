"""All that differs between Linux, macOS and Windows. No other module asks which of them it is on.

The plugin imports this into every pytest run, so what is slow to import waits for its use.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
import re
import select
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

NAME = {"win32": "Windows", "darwin": "macOS", "linux": "Linux"}.get(sys.platform, sys.platform)
#: The host backend and Landlock need Linux.
IS_LINUX = NAME == "Linux"
#: Whether there are Unix sockets, and descriptors that a child can inherit.
IS_POSIX = os.name == "posix"
#: Whether native code has Microsoft's calling convention, in which a stub may jump but not call.
HAS_WINDOWS_ABI = NAME == "Windows"
PROGRAM_SUFFIX = "" if IS_POSIX else ".exe"
#: What stands in for `host` where that cannot run.
SIMULATED_TARGET = "sim-cortex-m4"

Tool = Literal["arm-gcc", "arm-g++", "gcc", "g++", "clang", "gdb", "qemu"]

_INSTALLERS = {
    "Linux": "on Debian: sudo apt-get install",
    "macOS": "on macOS: brew install",
    "Windows": "on Windows: winget install",
}
_ARM_TOOLS: tuple[Tool, ...] = ("arm-gcc", "arm-g++", "gdb")
_PACKAGES: dict[str, dict[Tool, str]] = {
    "Linux": {
        "arm-gcc": "gcc-arm-none-eabi libnewlib-arm-none-eabi libstdc++-arm-none-eabi-newlib",
        "arm-g++": "libstdc++-arm-none-eabi-newlib",
        "gcc": "build-essential",
        "g++": "g++",
        "clang": "clang",
        "gdb": "gdb-multiarch",
        "qemu": "qemu-system-arm",
    },
    # The formula arm-none-eabi-gcc has no C library.
    "macOS": {**dict.fromkeys(_ARM_TOOLS, "--cask gcc-arm-embedded"), "clang": "llvm", "qemu": "qemu"},
    "Windows": {
        **dict.fromkeys(_ARM_TOOLS, "Arm.GnuArmEmbeddedToolchain"),
        "clang": "LLVM.LLVM",
        "qemu": "SoftwareFreedomConservancy.QEMU",
    },
}
_EXIT_TIMEOUT_S = 10
_REPLACE_PAUSES_S = (0.01, 0.05, 0.2, 0.5, 1)


def install_line(tool: Tool) -> str:
    """The command that installs a tool here, after the name of the system that it is for."""
    system = NAME if tool in _PACKAGES.get(NAME, ()) else "Linux"
    return f"{_INSTALLERS[system]} {_PACKAGES[system][tool]}"


def why_no_host() -> str | None:
    """Why `SIMULATED_TARGET` is the default here, and not `host`. None if it is not."""
    if not IS_LINUX:
        return f"host cannot run on {NAME}"
    if not any(map(shutil.which, ("gcc", "cc", "clang"))) and importlib.util.find_spec("unicorn"):
        return "host cannot run without a C compiler"
    return None


def default_target() -> str:
    return SIMULATED_TARGET if why_no_host() else "host"


def split_arguments(line: str) -> list[str]:
    """Split as a POSIX shell does, but on Windows a backslash escapes only `"`. Raises ValueError."""
    if NAME != "Windows":
        return shlex.split(line)
    return [word.replace("\0", "\\") for word in shlex.split(re.sub(r'\\(?!")', "\0", line))]


def join_arguments(words: Sequence[str]) -> str:
    """A command for the user to paste into a terminal."""
    return subprocess.list2cmdline(words) if NAME == "Windows" else shlex.join(words)


def decode(data: bytes) -> str:
    """A source, or a tool's output, whatever its encoding. On Windows `os.fsdecode` takes only UTF-8."""
    return data.decode(sys.getfilesystemencoding(), "surrogateescape")


def encode(text: str) -> bytes:
    """The reverse of `decode`."""
    return text.encode(sys.getfilesystemencoding(), "surrogateescape")


def replace_file(new: Path, old: Path) -> None:
    """`os.replace`, which Windows refuses while another test run or a virus scanner has either file open."""
    for pause_s in _REPLACE_PAUSES_S if NAME == "Windows" else ():
        with contextlib.suppress(PermissionError):
            return os.replace(new, old)
        time.sleep(pause_s)
    os.replace(new, old)


def sync_folder(folder: Path) -> None:
    """Put its list of names on the disk. Windows cannot open a folder."""
    if IS_POSIX:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def shared_folder() -> Path:
    """One that all users can write. Not TMPDIR, which differs between users and between CI jobs."""
    return Path("/tmp" if IS_POSIX else os.environ.get("PROGRAMDATA", tempfile.gettempdir()))


def readiness_test(fd: int, resources: contextlib.ExitStack) -> Callable[[], object]:
    """The quickest way to ask whether a pipe can be read, for asking after every call. Not on Windows."""
    if sys.platform == "linux":
        epoll = resources.enter_context(select.epoll())
        epoll.register(fd, select.EPOLLIN)
        return functools.partial(epoll.poll, 0, 1)
    poll = select.poll()
    poll.register(fd, select.POLLIN)
    return functools.partial(poll.poll, 0)


def thread_waits() -> int | None:
    """How often this thread has waited, where the system tells."""
    if sys.platform != "linux":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw


if sys.platform == "win32":
    import ctypes
    import struct
    import weakref

    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel.VirtualAlloc.restype = _kernel.CreateJobObjectW.restype = _Handle = ctypes.c_void_p
    _kernel.AddVectoredExceptionHandler.restype = _Handle
    _MEM_COMMIT, _MEM_RESERVE, _MEM_RELEASE, _PAGE_EXECUTE_READWRITE = 0x1000, 0x2000, 0x8000, 0x40
    _ACCESS_VIOLATION, _CONTINUE_SEARCH, _CONTINUE_EXECUTION = 0xC0000005, 0, -1
    _CREATE_SUSPENDED, _EXTENDED_LIMIT_INFORMATION = 4, 9
    #: A JOBOBJECT_EXTENDED_LIMIT_INFORMATION with only JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE.
    _KILL_ON_CLOSE = struct.pack("16xI2NIN2I0q48x4N", 0x2000, *[0] * 10)

    def _checked(result: int | None) -> int:
        if not result:
            raise ctypes.WinError(ctypes.get_last_error())
        return result

    class ProcessGroup:
        """A job object. However we end, our handle closes, and Windows kills the job's processes."""

        def __init__(self) -> None:
            self._job = job = _Handle(_checked(_kernel.CreateJobObjectW(None, None)))
            self.end = weakref.finalize(self, _kernel.CloseHandle, job)
            limits = (_EXTENDED_LIMIT_INFORMATION, _KILL_ON_CLOSE, len(_KILL_ON_CLOSE))
            _checked(_kernel.SetInformationJobObject(job, *limits))

        def start(self, command: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
            # Suspended, so that it starts nothing before it is in the job.
            flags = _CREATE_SUSPENDED | subprocess.CREATE_NEW_PROCESS_GROUP
            process = subprocess.Popen(command, creationflags=flags, **options)
            try:
                _checked(
                    _kernel.AssignProcessToJobObject(self._job, handle := _Handle(vars(process)["_handle"]))
                )
                ctypes.WinDLL("ntdll").NtResumeProcess(handle)
            except BaseException:
                process.kill()
                raise
            return process

    class ExecutableMemory:
        """A copy of machine code at `address`, which lasts as long as this object. Raises OSError."""

        def __init__(self, code: bytes) -> None:
            size = ctypes.c_size_t(len(code))
            start = _checked(
                _kernel.VirtualAlloc(None, size, _MEM_COMMIT | _MEM_RESERVE, _PAGE_EXECUTE_READWRITE)
            )
            weakref.finalize(self, _kernel.VirtualFree, _Handle(start), None, _MEM_RELEASE).atexit = False
            ctypes.memmove(start, code, len(code))
            self.address = start

    @contextlib.contextmanager
    def committing_at_once() -> Iterator[None]:
        """Commit the whole of any reserved memory that this thread touches meanwhile, as executable.

        Unicorn commits its code buffer piece by piece, on access violations. pytest's faulthandler sees them
        first, and would report each as a fatal exception.
        """
        words = ctypes.POINTER(ctypes.c_uint64)
        thread = _kernel.GetCurrentThreadId()

        def handle(pointers: Any) -> int:
            record, region = (
                pointers[0],
                (ctypes.c_uint64 * 6)(),
            )  # EXCEPTION_RECORD, MEMORY_BASIC_INFORMATION
            if record[0] & 0xFFFFFFFF != _ACCESS_VIOLATION or _kernel.GetCurrentThreadId() != thread:
                return _CONTINUE_SEARCH
            _kernel.VirtualQuery(_Handle(record[5]), region, ctypes.c_size_t(ctypes.sizeof(region)))
            extent, state = (_Handle(region[0]), ctypes.c_size_t(region[3])), region[4] & 0xFFFFFFFF
            if state == _MEM_RESERVE and _kernel.VirtualAlloc(*extent, _MEM_COMMIT, _PAGE_EXECUTE_READWRITE):
                return _CONTINUE_EXECUTION
            return _CONTINUE_SEARCH

        callback = ctypes.WINFUNCTYPE(ctypes.c_long, ctypes.POINTER(words))(handle)
        handler = _Handle(_checked(_kernel.AddVectoredExceptionHandler(True, callback)))
        try:
            yield
        finally:
            _kernel.RemoveVectoredExceptionHandler(handler)

else:
    committing_at_once = contextlib.nullcontext

    class ProcessGroup:
        """Its leader is a shell that reads a pipe from us. However we end, the pipe closes and the shell
        kills its group. Unlike PR_SET_PDEATHSIG this works on macOS, and does not tie a child to a thread.
        """

        def __init__(self) -> None:
            self._guard = subprocess.Popen(
                ["/bin/sh", "-c", "read _; kill -s KILL 0"],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                process_group=0,
            )

        def start(self, command: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
            return subprocess.Popen(command, process_group=self._guard.pid, **options)

        def end(self) -> None:
            if self._guard.returncode is None:  # or its number may be another's by now
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(self._guard.pid, signal.SIGKILL)
                self._guard.communicate(timeout=_EXIT_TIMEOUT_S)

    class ExecutableMemory:
        """A copy of machine code at `address`, which lasts as long as this object. Raises OSError."""

        def __init__(self, code: bytes) -> None:
            import ctypes
            import mmap

            self._memory = mmap.mmap(-1, len(code), flags=mmap.MAP_PRIVATE)
            self._memory.write(code)
            self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
            extent = ctypes.c_void_p(self.address), ctypes.c_size_t(len(code))
            if ctypes.CDLL(None).mprotect(*extent, mmap.PROT_READ | mmap.PROT_EXEC):
                raise PermissionError("mprotect failed")
