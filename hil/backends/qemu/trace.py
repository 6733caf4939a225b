"""Which code has run, from QEMU's log of the blocks that it translates.

A block is translated just before it first runs, so the log costs nothing once the code is warm, and the guest
sees no difference.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import tempfile

from hil.backends.qemu.channels import Qmp
from hil.errors import DeviceUnavailable

_BLOCK = re.compile(rb"^IN:.*\n((?:.+\n)+)\n", re.MULTILINE)
_ADDRESS = re.compile(rb"^0x([0-9a-f]+):", re.MULTILINE)
# A QEMU that was built without a disassembler gives one address, and then the bytes.
_BYTES = re.compile(rb"^OBJD-T: ([0-9a-f]+)", re.MULTILINE)


class Trace:
    def __init__(self, qmp: Qmp) -> None:
        fd, path = tempfile.mkstemp(prefix="hil-trace-")
        self._log = os.fdopen(fd, "rb", buffering=0)
        self._unread = b""
        try:
            for command in (f"logfile {json.dumps(path, ensure_ascii=False)}", "log in_asm"):
                if complaint := qmp.execute("human-monitor-command", **{"command-line": command}):
                    raise DeviceUnavailable(f"QEMU cannot log the code that it runs: {complaint.strip()}")
        except BaseException:
            self.close()
            raise
        finally:
            with contextlib.suppress(OSError):  # Windows keeps an open file
                os.unlink(path)

    def blocks(self) -> list[tuple[int, int]]:
        """Those translated since the last call. Each ends in or just after its last instruction."""
        text, separator, self._unread = (self._unread + self._log.readall()).rpartition(b"\n\n")
        blocks = []
        for listing in _BLOCK.findall(text + separator):
            if addresses := _ADDRESS.findall(listing):
                size = sum(map(len, _BYTES.findall(listing))) // 2
                blocks.append((int(addresses[0], 16), int(addresses[-1], 16) + (size or 1)))
        return blocks

    def close(self) -> None:
        self._log.close()
