"""The host's side of hil.h: where an image keeps `hil_context`, and how much workspace its kernels get."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Iterable, Iterator

from hil.device.kernel import Kernel
from hil.device.session import Session
from hil.errors import HilError

DEFAULT_WORKSPACE_BYTES = 64 * 1024
_IDLE = struct.pack("<17I", *[0] * 6, *[1] * 6, *[0] * 5)


def context_of(kernel: Kernel) -> int:
    """0 if none of the kernel's sources includes hil.h."""
    scope = kernel._scope
    for elf in (scope.table.elf, scope.firmware.elves[-1]):
        if (symbol := elf.symbol("hil_context")) is not None:
            return symbol.address
    return 0


@contextlib.contextmanager
def lending(session: Session, contexts: Iterable[int]) -> Iterator[None]:
    """A request that is abandoned, say by a mock's exception, cannot take back what it lent. Do it here."""
    boot = session.boot
    try:
        yield
    except BaseException:
        with contextlib.suppress(HilError):
            if boot.alive and not any(level.busy for level in session.core.levels):
                for address in {*contexts} - {0}:
                    session.write(address, _IDLE)
        raise
