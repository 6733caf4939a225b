"""Builds ahead what a runner without a cross compiler needs to call into linked firmware."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from hil.backends.base import LowLevelDevice
from hil.backends.registry import backend_class
from hil.build.prepared import prepare
from hil.device.loading.firmware import bare
from hil.device.loading.loader import Loader
from hil.errors import TargetError
from hil.target.model import Target


def prepare_runner(target: Target, files: Sequence[Path], folder: Path) -> list[Path]:
    """Write the runtime, linked for its place beside the firmware in `files`, to `folder`. Needs no board."""
    with _stand_in(target) as backend:
        loader = Loader(backend)
        firmware = loader.describe_linked(loader.files(files), ready=None)
        workspaces = (firmware.workspace, bare(backend).workspace)
    return sorted(set(prepare(target, [(each.code, each.state) for each in workspaces], folder)))


@contextlib.contextmanager
def _stand_in(target: Target) -> Iterator[LowLevelDevice]:
    """A backend that can say where things go: an emulator itself, or a board's with no connection."""
    cls = backend_class(target)
    if getattr(cls, "spare_flash", False):
        with cls(target) as emulator:
            yield emulator
    elif "ram" in target.memory:
        backend = cls.__new__(cls)
        LowLevelDevice.__init__(backend, target)
        yield backend
    else:
        raise TargetError(
            f"{target.path}: without the board its memory map is unknown; state it under 'memory'"
        )
