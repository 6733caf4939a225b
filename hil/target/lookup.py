"""Finds target files by name or path, and follows `extends`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from hil.errors import TargetError
from hil.target import fields
from hil.target.assemble import assemble
from hil.target.document import Node, read_document
from hil.target.model import Target
from hil.target.scalars import suggestion
from hil.target.schema import read_settings

MAX_EXTENDS = 32

_SUFFIXES = (".yaml", ".yml")
_PACKAGED = Path(__file__).resolve().with_name("builtin")
_BUILTIN = _PACKAGED if _PACKAGED.is_dir() else _PACKAGED.parents[2] / "targets"


def find_target(name_or_path: str | Path, project: Path | None = None) -> Target:
    """The target with this name, or in this file. Raises `TargetError`.

    Names are those of `list_targets(project)`. A relative path starts at the working directory.
    """
    if not isinstance(name_or_path, str | os.PathLike):
        raise TargetError(f"a target is a name or a path, not {name_or_path!r}; try 'qemu-cortex-m3'")
    if not is_path(name_or_path):
        known = list_targets(project)
        if not (path := _named(str(name_or_path), known)):
            raise TargetError(f"there is no target '{name_or_path}'; {suggestion(str(name_or_path), known)}")
        return _load(path, project)
    path = Path(os.path.abspath(os.path.expanduser(name_or_path)))
    if not os.path.isfile(path):
        raise TargetError(_no_file(path))
    return _load(path, project)


def list_targets(project: Path | None = None) -> dict[str, Path]:
    """The built-in targets and those in `project_folder(project)`, which win."""
    found = _files_in(_BUILTIN)
    if folder := project_folder(project):
        found |= _files_in(folder)
    return dict(sorted(found.items()))


def is_path(name_or_path: str | Path) -> bool:
    if not isinstance(name_or_path, str):
        return True
    return name_or_path.lower().endswith(_SUFFIXES) or "/" in name_or_path or "\\" in name_or_path


def project_folder(project: Path | None) -> Path | None:
    """The nearest `targets` folder at or above `project` (the working directory), in the same repository."""
    try:
        start = Path(os.path.abspath(project or "."))
    except FileNotFoundError:  # the working directory has been removed
        return None
    for folder in (start, *start.parents):
        if os.path.isdir(folder / "targets"):
            return folder / "targets"
        if os.path.exists(folder / ".git"):
            break
    return None


def _files_in(folder: Path) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for path in sorted(folder.glob("[!.]*")):
        if path.suffix.lower() in _SUFFIXES and os.path.isfile(path):
            if path.stem in found:
                raise TargetError(f"{found[path.stem]} and {path} both describe '{path.stem}'; remove one")
            found[path.stem] = path
    return found


def _named(name: str, known: dict[str, Path]) -> Path | None:
    name = name.strip()
    return known.get(name) or {stem.lower(): path for stem, path in known.items()}.get(name.lower())


def _no_file(path: Path) -> str:
    beside = _files_in(path.parent) if os.path.isdir(path.parent) else {}
    names = [file.name for file in beside.values()]
    return f"there is no target file {path}; {suggestion(path.name, names) if names else 'check the path'}"


def _load(path: Path, project: Path | None) -> Target:
    top = read_document(path)
    chain, files = [path], [read_settings(top)]
    while (extends := files[0].pop("extends", None)) and extends.value is not fields.REMOVED:
        chain.append(_parent(extends.node, project))
        _check_chain(chain, extends.node)
        files[0:1] = [read_settings(read_document(chain[-1])), files[0]]
        files[0].pop("description", None)
    return assemble(path.stem, top, files)


def _parent(extends: Node, project: Path | None) -> Path:
    name = fields.text(extends, "extends")
    if is_path(name):
        file = fields.path(extends, "extends")
        if not os.path.isfile(file):
            raise extends.error(_no_file(file))
        return file
    # A built-in target means the same in every project.
    folder = extends.path.parent
    folders = [folder] if folder == _BUILTIN else [folder, project_folder(project), _BUILTIN]
    listings = [_files_in(folder) for folder in folders if folder]
    found = [path for listing in listings if (path := _named(name, listing))]
    if not found:
        known = {stem for listing in listings for stem in listing} - {extends.path.stem}
        raise extends.error(f"there is no target '{name[:100]}' to extend; {suggestion(name, known)}")
    # A file may extend the one that it hides.
    return next((path for path in found if not path.samefile(extends.path)), found[0])


def _check_chain(chain: Sequence[Path], extends: Node) -> None:
    if any(chain[-1].samefile(path) for path in chain[:-1]):
        loop = " -> ".join(path.name for path in chain)
        raise extends.error(f"'extends' makes a loop: {loop}; remove one of the links")
    if len(chain) > MAX_EXTENDS:
        raise extends.error(f"'extends' may join at most {MAX_EXTENDS} files")
