"""The private connections to a QEMU: inherited descriptors, or loopback sockets where there are none."""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from hil._system import IS_POSIX, readiness_test
from hil.backends.gdbremote.transport import REPLY_TIMEOUT_S
from hil.errors import DeviceLost

CAN_INHERIT = IS_POSIX
_CHANNELS = ("gdb", "qmp", "qtest", "clock")
_MOST = 1 << 20  # more than a pipe holds


@dataclass(frozen=True)
class Outlet:
    """A file that QEMU writes, and that we read without waiting."""

    path: str
    read: Callable[[], bytes]
    is_readable: Callable[[], object]
    #: Set where it must be read promptly, or QEMU stalls.
    fd: int | None = None


class Endpoints(ABC):
    """QEMU's chardevs "gdb", "qmp", "qtest", "clock" and "uart", and its standard error."""

    def __init__(self, resources: contextlib.ExitStack) -> None:
        self.arguments: list[str] = []
        self.popen_options: dict[str, Any] = {}
        self.sockets: dict[str, socket.socket] = {}
        #: What must be read promptly, or QEMU stalls.
        self.readable: list[int] = []
        self._resources = resources

    @abstractmethod
    def add_outlet(self, name: str) -> Outlet:
        """Make an outlet, before QEMU is started."""

    @abstractmethod
    def connect(self, process: subprocess.Popen[bytes]) -> None:
        """Complete `sockets`, once QEMU has been started."""

    def settle(self) -> None:  # noqa: B027
        """Finish the set-up, once QEMU has opened all its chardevs."""

    @abstractmethod
    def read_output(self) -> bytes: ...

    @abstractmethod
    def read_errors(self) -> bytes: ...

    @abstractmethod
    def write_input(self, data: bytearray) -> int:
        """Send what the UART takes without waiting, and give its length. May raise OSError."""


class Inherited(Endpoints):
    """Endpoints that are inherited descriptors.

    The UART and semihosting share QEMU's standard output, a blocking pipe. So their bytes keep their order,
    none is lost, and the firmware never sees a busy UART that depends on how the host is scheduled.
    """

    def __init__(self, resources: contextlib.ExitStack, other_fds: Sequence[int]) -> None:
        super().__init__(resources)
        self._theirs = resources.enter_context(contextlib.ExitStack())
        fds = list(other_fds)
        for name in _CHANNELS:
            near, far = socket.socketpair()
            self.sockets[name] = resources.enter_context(near)
            fds.append(self._theirs.enter_context(far).fileno())
            self.arguments += ["-chardev", f"socket,id={name},fd={far.fileno()}"]
        self.arguments += ["-chardev", "stdio,id=uart,signal=off"]
        stdin, self._input = _pipe(self._theirs, resources)
        self._output, self._stdout = _pipe(resources, resources)
        self._errors, stderr = _pipe(resources, resources)
        for fd in (self._input, self._output, self._errors):
            os.set_blocking(fd, False)
        self.readable = [self._output, self._errors]  # never at their end, since we hold both ends
        self.popen_options = {"stdin": stdin, "stdout": self._stdout, "stderr": stderr, "pass_fds": fds}

    def add_outlet(self, name: str) -> Outlet:
        reader, writer = _pipe(self._resources, self._resources)
        os.set_blocking(reader, False)
        self.popen_options["pass_fds"].append(writer)
        is_readable = readiness_test(reader, self._resources)
        return Outlet(f"/dev/fd/{writer}", lambda: _read(reader), is_readable, reader)

    def connect(self, process: subprocess.Popen[bytes]) -> None:
        self._theirs.close()

    def settle(self) -> None:
        os.set_blocking(self._stdout, True)  # QEMU has made it non-blocking

    def read_output(self) -> bytes:
        return _read(self._output)

    def read_errors(self) -> bytes:
        return _read(self._errors)

    def write_input(self, data: bytearray) -> int:
        return os.write(self._input, data)


class Loopback(Endpoints):
    """Endpoints that are loopback ports, on each of which we listen for one connection only."""

    def __init__(self, resources: contextlib.ExitStack) -> None:
        super().__init__(resources)
        self._listeners = {}
        for name in (*_CHANNELS, "uart"):
            self._listeners[name] = listener = resources.enter_context(socket.create_server(("127.0.0.1", 0)))
            port = listener.getsockname()[1]
            self.arguments += ["-chardev", f"socket,id={name},host=127.0.0.1,port={port},nodelay=on"]
        self._folder = resources.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        self._errors = self.add_outlet("stderr")
        stderr = resources.enter_context(open(self._errors.path, "wb"))  # noqa: SIM115
        self.popen_options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": stderr}

    def add_outlet(self, name: str) -> Outlet:
        path = os.path.join(self._folder, name)
        file = self._resources.enter_context(open(path, "w+b", buffering=0))  # noqa: SIM115
        return Outlet(path, file.readall, lambda: True)

    def connect(self, process: subprocess.Popen[bytes]) -> None:
        deadline = time.monotonic() + REPLY_TIMEOUT_S
        for name, listener in self._listeners.items():
            listener.settimeout(0.1)
            while name not in self.sockets:
                if process.poll() is not None or time.monotonic() > deadline:
                    raise DeviceLost("QEMU did not connect")
                with contextlib.suppress(TimeoutError):
                    self.sockets[name] = self._resources.enter_context(listener.accept()[0])
            listener.close()
            self.sockets[name].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.sockets["uart"].setblocking(False)
        self.readable = [self.sockets["uart"].fileno()]

    def read_output(self) -> bytes:
        with contextlib.suppress(OSError, KeyError):
            return self.sockets["uart"].recv(_MOST)
        return b""

    def read_errors(self) -> bytes:
        return self._errors.read()

    def write_input(self, data: bytearray) -> int:
        return self.sockets["uart"].send(data)


def _pipe(reader_owner: contextlib.ExitStack, writer_owner: contextlib.ExitStack) -> tuple[int, int]:
    reader, writer = os.pipe()
    reader_owner.callback(os.close, reader)
    writer_owner.callback(os.close, writer)
    return reader, writer


def _read(fd: int) -> bytes:
    try:
        return os.read(fd, _MOST)
    except BlockingIOError:
        return b""
