"""One QEMU process, and the private endpoints that lead to it.

The UART and semihosting share QEMU's standard output, a blocking pipe: so their bytes keep their order, none
is lost, and the firmware never sees a busy UART that depends on how the host is scheduled.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import socket
import subprocess
from collections.abc import Callable

from hil.backends.doorbell import Doorbell
from hil.backends.gdbremote.client import Client
from hil.backends.gdbremote.transport import Transport
from hil.backends.process import Child
from hil.backends.qemu.channels import Qmp, Qtest
from hil.backends.qemu.machines import ICOUNT_SHIFT, find_machine
from hil.errors import DeviceLost, DeviceUnavailable
from hil.target.model import QemuSettings

_EXIT_TIMEOUT_S = 5
_MESSAGES_KEPT = 1 << 14
_LOCKUP = re.compile(r"qemu: fatal: Lockup: (.*)")
_REGISTER = re.compile(r"\b(R\d\d|XPSR)=([0-9a-f]{8})")
_REGISTER_NAMES = {"R13": "sp", "R14": "lr", "R15": "pc", "XPSR": "xpsr"}
# QEMU's own words, as against what the firmware writes to its standard error by semihosting.
_OWN_MESSAGE = re.compile(rb"^(?:\S*qemu-system-\w+: |Timer with (?:period|delta) zero).*\n", re.MULTILINE)


class Emulator:
    """A halted QEMU with nothing loaded."""

    def __init__(
        self, settings: QemuSettings, doorbell: Doorbell | None, on_output: Callable[[bytes], None]
    ) -> None:
        self._on_output = on_output
        self._messages = b""
        self._input = bytearray()
        self._streams: dict[int, Callable[[bytes], None]] = {}
        self._resources = contextlib.ExitStack()
        try:
            self._start(settings, doorbell)
        except DeviceLost as error:
            self.exit_status()
            self.close()
            raise DeviceUnavailable(_explain_failure(settings, self.messages or str(error))) from error
        except BaseException:
            self.close()
            raise

    @property
    def messages(self) -> str:
        """The end of QEMU's standard error."""
        return self._messages.decode(errors="replace").strip()

    @property
    def has_exited(self) -> bool:
        return self._child.process.poll() is not None

    @property
    def was_terminated(self) -> bool:
        """QEMU exits with status 0 on SIGTERM, as it does for the firmware's `exit(0)`."""
        return "terminating on signal" in self.messages

    def lockup(self) -> tuple[str, dict[str, int]] | None:
        """After an exit: QEMU's words and the core's registers, if it aborted on lockup."""
        match = _LOCKUP.search(self.messages)
        if match is None:
            return None
        registers = {
            _REGISTER_NAMES.get(name) or f"r{int(name[1:])}": int(value, 16)
            for name, value in _REGISTER.findall(self.messages, match.end())
        }
        return match[1].strip(), registers

    def exit_status(self) -> int | None:
        """Wait for a QEMU that is on its way out. None if it stays."""
        try:
            return self._child.process.wait(_EXIT_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            return None
        finally:
            self.pump()

    def send_input(self, data: bytes) -> None:
        self._input += data
        self.pump()

    def pump(self) -> None:
        """Move console bytes both ways, without waiting."""
        for fd in list(self._streams):
            self._drain(fd)
        self.feed()

    def feed(self) -> None:
        if self._input:
            with contextlib.suppress(OSError):
                del self._input[: os.write(self._input_fd, self._input)]

    def close(self) -> None:
        self._streams.clear()
        self._input.clear()
        self._resources.close()

    def _start(self, settings: QemuSettings, doorbell: Doorbell | None) -> None:
        command = _command(settings, doorbell)
        ours = {}
        with contextlib.ExitStack() as theirs:
            fds = list(doorbell.child_fds) if doorbell else []
            for name in ("gdb", "qmp", "qtest"):
                near, far = socket.socketpair()
                ours[name] = self._resources.enter_context(near)
                fds.append(theirs.enter_context(far).fileno())
                command += ["-chardev", f"socket,id={name},fd={far.fileno()}"]
            stdin, self._input_fd = self._pipe(theirs, self._resources)
            output, stdout = self._pipe(self._resources, theirs)
            errors, stderr = self._pipe(self._resources, theirs)
            for fd in (self._input_fd, output, errors):
                os.set_blocking(fd, False)
            try:
                self._child = Child(command, stdin=stdin, stdout=stdout, stderr=stderr, pass_fds=fds)
            except OSError as error:
                raise DeviceUnavailable(f"cannot run {command[0]}: {error}; check qemu.binary") from error
            self._resources.callback(self._child.close)
            self._stdout = os.dup(stdout)
        self._transport = transport = Transport(ours["gdb"], "QEMU")
        self._streams = {output: self._on_output, errors: self._on_errors}
        for fd in self._streams:
            transport.watch(fd, lambda fd=fd: self._drain(fd))  # type: ignore[misc]
        try:
            self.qmp = Qmp(ours["qmp"])
            self.qtest = Qtest(ours["qtest"])
            self.client = Client(transport, self._on_output)
            os.set_blocking(self._stdout, True)  # QEMU has made it non-blocking
        finally:
            os.close(self._stdout)

    @staticmethod
    def _pipe(reader_owner: contextlib.ExitStack, writer_owner: contextlib.ExitStack) -> tuple[int, int]:
        reader, writer = os.pipe()
        reader_owner.callback(os.close, reader)
        writer_owner.callback(os.close, writer)
        return reader, writer

    def _drain(self, fd: int) -> bool:
        try:
            data = os.read(fd, 1 << 20)  # more than a pipe holds
        except BlockingIOError:
            return False
        if data:
            self._streams[fd](data)
        else:
            del self._streams[fd]
            self._transport.unwatch(fd)
        return False

    def _on_errors(self, data: bytes) -> None:
        fatal = b"qemu: fatal"
        if fatal not in self._messages:
            self._on_output(_OWN_MESSAGE.sub(b"", data.partition(fatal)[0]))
        self._messages = (self._messages + data)[-_MESSAGES_KEPT:]


def _command(settings: QemuSettings, doorbell: Doorbell | None) -> list[str]:
    binary = shutil.which(settings.binary)
    if binary is None:
        raise DeviceUnavailable(
            f"{settings.binary} was not found; install QEMU (Debian: apt install qemu-system-arm; "
            "macOS: brew install qemu), or give its path as qemu.binary in the target file"
        )
    command = [binary, "-machine", settings.machine, "-accel", "tcg", "-S", "-nodefaults", "-display", "none"]
    command += ["-gdb", "chardev:gdb", "-mon", "chardev=qmp,mode=control"]
    command += ["-object", "qtest,id=bus,chardev=qtest,log=none"]
    # A reset by the firmware stops the machine instead, and so reaches us as a stop reply.
    command += ["-action", "reboot=shutdown,shutdown=pause"]
    command += ["-chardev", "stdio,id=uart,signal=off", "-serial", "chardev:uart"]
    if settings.icount:
        command += ["-icount", f"shift={ICOUNT_SHIFT},sleep=off"]
    if doorbell:
        shareable = find_machine(settings.machine).shareable
        assert shareable is not None
        backend = f"mem-path=/dev/fd/{doorbell.memory_fd},size={shareable.size},share=on"
        command += ["-object", f"memory-backend-file,id=spare,{backend}", "-machine", "memory-backend=spare"]
        command += ["-chardev", "file,id=semihosting,path=/dev/fd/1,append=on"]
        command += ["-semihosting-config", "enable=on,target=native,userspace=on,chardev=semihosting"]
    else:
        command += ["-semihosting-config", "enable=on,target=gdb,userspace=on"]
    return [*command, *settings.args]


def _explain_failure(settings: QemuSettings, messages: str) -> str:
    if "unsupported machine type" in messages:
        return (
            f"{settings.binary} has no machine '{settings.machine}'; choose one from "
            f"`{settings.binary} -machine help` as qemu.machine, or install a newer QEMU"
        )
    return f"{settings.binary} did not start (hil needs QEMU 7.2 or later; check qemu.args too): {messages}"
