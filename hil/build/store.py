"""The build cache.

A *recipe* says how something is made: the command, but not what the files hold. Its entry lists the last few
*products* of that recipe, each with the digest of every input that the tools read. A product is reused when
all of those still match.

- A product's file is named after its content, so another result always has another path.
- Files appear by rename, so concurrent runs need no lock; at worst they make the same thing twice.
- Nothing is trusted: an entry that does not parse, or a product with the wrong digest, is a miss.
- A file's *stamp* (inode, size, times) stands in for its digest only if the file was already older than a
  tick of the file system's clock when it was hashed. An edit within the same tick keeps the stamp.
"""

from __future__ import annotations

import hashlib
import json
import os
import stat
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from hil._cache import cache_dir, write_atomically
from hil.errors import BuildError

_FORMAT = 1
_PRODUCTS_KEPT = 4
_SECOND_NS = 10**9
_HEADER_SUFFIXES = (".h", ".hh", ".hpp", ".hxx", ".inc", ".inl", ".def", ".a", ".so")
_ABSENT = "absent"
_UNKNOWN = "unknown"  # matches nothing

#: A stamp ("" if it proves nothing) and a digest.
State = tuple[str, str]

_states: dict[str, State] = {}


@dataclass(frozen=True)
class Product:
    path: Path
    inputs: Mapping[str, State]


class Job:
    """One run of a recipe: a scratch folder, and a note of what was read."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.inputs: dict[str, State] = {}
        self._started_ns = time.time_ns()

    def read(self, paths: Iterable[str | Path]) -> None:
        """Note files that a tool has read, or folders in which a new header or library would matter."""
        for path in map(str, paths):
            state = _state_of(path)
            self._note(path, ("", _UNKNOWN) if self._edited_meanwhile(path) else state)

    def use(self, product: Product) -> Path:
        for path, state in product.inputs.items():
            self._note(path, state)
        return product.path

    def write(self, name: str, text: str) -> Path:
        path = self.folder / name
        path.write_bytes(os.fsencode(text))
        return path

    def _note(self, path: str, state: State) -> None:
        if self.inputs.setdefault(path, state)[1] != state[1]:
            self.inputs[path] = ("", _UNKNOWN)

    def _edited_meanwhile(self, path: str) -> bool:
        try:
            status = os.stat(path)
        except OSError:
            return False
        return stat.S_ISREG(status.st_mode) and self._started_ns < status.st_ctime_ns <= time.time_ns()


def produce(name: str, recipe: object, make: Callable[[Job], Path]) -> Product:
    """The cached product of `recipe`, whose repr is its key; or the file that `make` leaves in its folder.

    `name` shows in the product's file name, and so in the linker's messages.
    """
    try:
        folder = cache_dir("build")
        key = hashlib.sha256(ascii((_FORMAT, recipe)).encode()).hexdigest()[:32]
        entry = folder / f"{key}.json"
        known = _read_entry(entry)
        for file, digest, inputs in known:
            if _unchanged(inputs) and _state_of(os.path.join(folder, file))[1] == digest:
                return Product(folder / file, inputs)
        with tempfile.TemporaryDirectory(prefix="job-", dir=folder, ignore_cleanup_errors=True) as scratch:
            job = Job(Path(scratch))
            made = make(job)
            digest = _hash_file(made)
            path = folder / f"{Path(name).stem[:40]}-{digest}{Path(name).suffix}"
            if _state_of(str(path))[1] != digest:
                os.replace(made, path)
        products = [(path.name, digest, job.inputs), *known][:_PRODUCTS_KEPT]
        write_atomically(entry, json.dumps(products).encode())
    except OSError as error:
        raise BuildError(
            f"cannot build {name}: {error}. If the build cache is at fault, make room for it, "
            "or set HIL_CACHE_DIR to another folder"
        ) from error
    return Product(path, job.inputs)


def digest_of(path: Path) -> str:
    return _state_of(str(path))[1]


def _read_entry(entry: Path) -> list[tuple[str, str, dict[str, State]]]:
    try:
        return [
            (str(file), str(digest), {path: (stamp, hashed) for path, (stamp, hashed) in inputs.items()})
            for file, digest, inputs in json.loads(entry.read_bytes())
        ]
    except (OSError, ValueError, TypeError, AttributeError):
        return []


def _unchanged(inputs: Mapping[str, State]) -> bool:
    return all(_state_of(path, state)[1] == state[1] for path, state in inputs.items())


def _state_of(path: str, recorded: State = ("", "")) -> State:
    try:
        status = os.stat(path)
        stamp = f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        if recorded[0] == stamp:
            return recorded
        if (remembered := _states.get(path)) and remembered[0] == stamp:
            return remembered
        changed_ns = max(status.st_mtime_ns, status.st_ctime_ns)
        tick_ns = _SECOND_NS // 20 if changed_ns % (_SECOND_NS // 100) else 3 * _SECOND_NS
        settled = time.time_ns() - changed_ns > tick_ns
        digest = _hash_folder(path) if stat.S_ISDIR(status.st_mode) else _hash_file(path)
    except (OSError, ValueError):
        return "", _ABSENT
    state = _states[path] = (stamp if settled else "", digest)
    return state


def _hash_file(path: str | Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def _hash_folder(path: str) -> str:
    names = sorted(name for name in os.listdir(path) if name.endswith(_HEADER_SUFFIXES))
    return hashlib.sha256(ascii(names).encode()).hexdigest()[:32] if names else _ABSENT
