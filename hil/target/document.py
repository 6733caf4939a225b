"""Reads a YAML file into nodes that remember their line.

Every scalar stays text: only the schema knows whether `000760012345` is a number or a probe's ID. An alias
shares its node, but counts at its expanded size and depth, so a walk over the result is always bounded.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from hil.errors import TargetError
from hil.target.events import Event, read_events

MAX_BYTES = 1 << 20
MAX_VALUES = 20_000
MAX_DEPTH = 32
MAX_VALUE_LENGTH = 32_000


class Node(NamedTuple):
    """A YAML value. In a mapping, `line` is the line of its key."""

    value: str | list[Node] | dict[str, Node]
    path: Path
    line: int
    plain: bool = False  # a scalar without quotes
    # With all that is below it, and aliases expanded:
    values: int = 1
    characters: int = 0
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
    return _Composer(path, read_events(path, data)).document()


class _Composer:
    def __init__(self, path: Path, events: Iterator[Event]) -> None:
        self._path = path
        self._events = events
        self._anchors: dict[str, Node] = {}
        self._values = self._characters = 0

    def document(self) -> Node:
        nodes = (self._node(event, 0) for event in self._events)
        documents = (node for node in nodes if not node.is_blank)
        first = next(documents, None)
        if first is None:
            raise TargetError(f"{self._path}:1: the file is empty; start with 'extends: qemu-cortex-m3'")
        if second := next(documents, None):
            raise second.error("a second YAML document starts here; give each target its own file")
        return first

    def _node(self, event: Event, depth: int) -> Node:
        node = Node(event.value, self._path, event.line, event.plain, characters=len(event.value))
        if event.kind == "alias":
            if event.anchor is None or event.anchor not in self._anchors:
                raise node.error(f"the alias *{event.anchor} has no complete &{event.anchor} above it")
            node = self._anchors[event.anchor]._replace(line=node.line)
            self._count(node, depth)
            return node
        self._count(node, depth)
        if event.tag not in (None, "tag:yaml.org,2002:str"):
            raise node.error("YAML tags are not supported; put 'quotes' around text that starts with '!'")
        if event.kind != "scalar":
            children = list(self._children(depth + 1))
            node = node._replace(
                value=_mapping(children) if event.kind == "mapping" else children,
                values=1 + sum(child.values for child in children),
                characters=sum(child.characters for child in children),
                depth=1 + max((child.depth for child in children), default=0),
            )
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _children(self, depth: int) -> Iterator[Node]:
        while (event := next(self._events)).kind != "end":
            yield self._node(event, depth)

    def _count(self, node: Node, depth: int) -> None:
        self._values += node.values
        self._characters += node.characters
        if self._values > MAX_VALUES:
            raise node.error(f"a target file may have at most {MAX_VALUES} values, with aliases expanded")
        if self._characters > MAX_BYTES:
            raise node.error(f"a target file may have at most {MAX_BYTES >> 20} MiB, with aliases expanded")
        if len(node.value) > MAX_VALUE_LENGTH:
            raise node.error(f"a value may have at most {MAX_VALUE_LENGTH} characters")
        if depth + node.depth > MAX_DEPTH:
            raise node.error(f"a target file may nest at most {MAX_DEPTH} levels deep")


def _mapping(children: list[Node]) -> dict[str, Node]:
    entries: dict[str, Node] = {}
    for key, value in zip(children[::2], children[1::2], strict=True):
        if not isinstance(key.value, str):
            raise key.error("a key must be a name, not a list or a mapping")
        if first := entries.get(key.value):
            raise key.error(f"'{key.value}' is repeated; it is also on line {first.line}. Keep one of them")
        entries[key.value] = value._replace(line=key.line)
    if merged := entries.pop("<<", None):
        for source in merged.value if isinstance(merged.value, list) else [merged]:
            if not isinstance(source.value, dict):
                raise merged.error("'<<' takes an alias of a mapping, or a list of them")
            entries = {**source.value, **entries}
    return entries
