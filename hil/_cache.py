"""Where built and parsed things are kept between runs."""

from __future__ import annotations

import atexit
import functools
import os
import shutil
import tempfile
from pathlib import Path

_LAYOUT_VERSION = "v1"


def cache_dir(kind: str) -> Path:
    """A writable folder for one kind of entry. If the cache is unwritable, it lasts for this process."""
    try:
        folder = _root() / _LAYOUT_VERSION / kind
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    except (OSError, RuntimeError):  # RuntimeError: there is no home directory
        pass
    folder = _temporary_root() / kind
    folder.mkdir(exist_ok=True)
    return folder


def write_atomically(path: Path, data: bytes) -> None:
    """Replace `path` so that concurrent readers see the old content or the new, never a part."""
    partial = path.with_name(f".{path.name}.{os.urandom(6).hex()}")
    try:
        partial.write_bytes(data)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def _root() -> Path:
    if chosen := os.environ.get("HIL_CACHE_DIR"):
        return Path(chosen).absolute()
    return Path(
        os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or Path.home() / ".cache", "hil"
    )


@functools.cache
def _temporary_root() -> Path:
    folder = tempfile.mkdtemp(prefix="hil-cache-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
