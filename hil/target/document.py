"""Reads a YAML file into nodes that remember their line.

Every scalar stays text: only the schema knows whether `000760012345` is a number or a probe's ID. An alias
shares its node, but counts at its expanded size and depth, so a walk over the result is always bounded.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import yaml

from hil.errors import TargetError

MAX_BYTES = 1 << 20
MAX_VALUES = 20_000
MAX_DEPTH = 32

# libyaml is faster, and accepts the tabs that YAML allows between tokens.
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


@dataclass(frozen=True)
class Node:
    """A YAML value. In a mapping, `line` is the line of its key."""

    value: str | list[Node] | dict[str, Node]
    path: Path
    line: int
    plain: bool = False  # a scalar without quotes
    weight: int = 1
    depth: int = 0

    @property
    def is_blank(self) -> bool:
        return self.plain and self.value == ""

    @property
    def is_null(self) -> bool:
        return self.plain and self.value in ("~", "null", "Null", "NULL")

    def error(self, message: str) -> TargetError:
        return TargetError(f"{self.path}:{self.line}: {message}")


def read_document(path: Path) -> Node:
    """Parse a file in UTF-8, or in UTF-16 with a byte order mark."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise TargetError(f"{path}: cannot be read: {error.strerror}") from error
    if len(data) > MAX_BYTES:
        raise TargetError(f"{path}: a target file may have at most {MAX_BYTES >> 20} MiB; is this one?")
    try:
        return _Composer(path, yaml.parse(data, _LOADER)).document()
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(path, error) from error
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise TargetError(f"{path}:{line}: this is not text ({error.reason}); save it as UTF-8") from error
    except UnicodeError as error:
        raise TargetError(f"{path}: a tag is not valid text ({error}); remove it") from error


def _syntax_error(path: Path, error: yaml.MarkedYAMLError) -> TargetError:
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    context = f" ({error.context} from line {error.context_mark.line + 1})" if error.context_mark else ""
    return TargetError(
        f"{path}:{line}: this is not valid YAML: {error.problem}{context}; indent with spaces, not tabs; "
        "put a space (not a no-break one) after each ':', and 'single quotes' around special characters"
    )


class _Composer:
    def __init__(self, path: Path, events: Iterator[yaml.Event]) -> None:
        self._path = path
        self._events = events
        self._anchors: dict[str, Node] = {}
        self._values = 0

    def document(self) -> Node:
        nodes = (self._node(event, 0) for event in self._events if isinstance(event, yaml.NodeEvent))
        documents = (node for node in nodes if not node.is_blank)
        first = next(documents, None)
        if first is None:
            raise TargetError(f"{self._path}:1: the file is empty; start with 'extends: qemu-cortex-m3'")
        if second := next(documents, None):
            raise second.error("a second YAML document starts here; give each target its own file")
        return first

    def _node(self, event: yaml.Event, depth: int) -> Node:
        assert isinstance(event, yaml.NodeEvent) and event.start_mark
        node = Node("", self._path, event.start_mark.line + 1)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise node.error(f"the alias *{event.anchor} has no complete &{event.anchor} above it")
            node = replace(self._anchors[event.anchor], line=node.line)
            self._count(node, depth)
            return node
        self._count(node, depth)
        if getattr(event, "tag", None) not in (None, "tag:yaml.org,2002:str"):
            raise node.error("YAML tags are not supported; put 'quotes' around text that starts with '!'")
        if isinstance(event, yaml.ScalarEvent):
            node = replace(node, value=event.value, plain=event.implicit[0])
        else:
            before = self._values
            children = list(self._children(depth + 1))
            node = replace(
                node,
                value=_mapping(children) if isinstance(event, yaml.MappingStartEvent) else children,
                weight=self._values - before + 1,
                depth=1 + max((child.depth for child in children), default=0),
            )
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _children(self, depth: int) -> Iterator[Node]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield self._node(event, depth)

    def _count(self, node: Node, depth: int) -> None:
        self._values += node.weight
        if self._values > MAX_VALUES:
            raise node.error(f"a target file may have at most {MAX_VALUES} values, with aliases expanded")
        if depth + node.depth > MAX_DEPTH:
            raise node.error(f"a target file may nest at most {MAX_DEPTH} levels deep")


def _mapping(children: list[Node]) -> dict[str, Node]:
    entries: dict[str, Node] = {}
    for key, value in zip(children[::2], children[1::2], strict=True):
        if not isinstance(key.value, str):
            raise key.error("a key must be a name, not a list or a mapping")
        if first := entries.get(key.value):
            raise key.error(f"'{key.value}' is repeated; it is also on line {first.line}. Keep one of them")
        entries[key.value] = replace(value, line=key.line)
    if merged := entries.pop("<<", None):
        for source in merged.value if isinstance(merged.value, list) else [merged]:
            if not isinstance(source.value, dict):
                raise merged.error("'<<' takes an alias of a mapping, or a list of them")
            entries = {**source.value, **entries}
    return entries
