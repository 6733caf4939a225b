"""The bytes of a YAML file as a flat series of events.

Importing PyYAML takes several times longer than all else in reading a target, so the events are cached,
by the file's content.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple, cast

from hil._cache import cache_dir, load_entry, save_entry
from hil.errors import TargetError

_FORMAT = 2  # of a cached Event
_USUAL_MISTAKES = {
    rb"^ *\t": "indent with spaces, not tabs",
    rb"(^ *|:)\xc2\xa0": "replace the no-break space with a plain one",
    rb"^```": "remove the ``` lines around it",
    rb'"[^"]*\\': "put 'single quotes' around text with a backslash",
}

Kind = Literal["scalar", "alias", "list", "mapping", "end"]
# By name, since libyaml keeps to the classes of the first import, and pytester imports modules afresh.
_KINDS: dict[str, Kind] = {
    "ScalarEvent": "scalar",
    "AliasEvent": "alias",
    "SequenceStartEvent": "list",
    "MappingStartEvent": "mapping",
    "SequenceEndEvent": "end",
    "MappingEndEvent": "end",
}


class Event(NamedTuple):
    kind: Kind
    line: int
    anchor: str | None
    tag: str | None
    value: str
    plain: bool  # a scalar without quotes


def read_events(path: Path, data: bytes) -> Iterator[Event]:
    """Lazily, so that the reader can stop at its limits. `path` is for the messages."""
    entry = None
    with contextlib.suppress(OSError):
        entry = cache_dir("targets") / f"{hashlib.sha256(data).hexdigest()}.{_FORMAT}.entry"
    if entry and (saved := load_entry(entry)):
        yield from map(Event._make, json.loads(saved))
        return
    events = []
    for event in _parse(path, data):
        events.append(event)
        yield event
    if entry:
        save_entry(entry, json.dumps(events).encode())


def _parse(path: Path, data: bytes) -> Iterator[Event]:
    import yaml

    try:
        # libyaml is faster, and accepts the tabs that YAML allows between tokens.
        for event in yaml.parse(data, getattr(yaml, "CBaseLoader", yaml.BaseLoader)):
            if (kind := _KINDS.get(type(event).__name__)) and event.start_mark:
                anchor, tag = getattr(event, "anchor", None), getattr(event, "tag", None)
                value = getattr(event, "value", "")
                plain = kind == "scalar" and cast(yaml.ScalarEvent, event).implicit[0]
                yield Event(kind, event.start_mark.line + 1, anchor, tag, value, plain)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        context = f" ({error.context} from line {error.context_mark.line + 1})" if error.context_mark else ""
        raise TargetError(
            f"{path}:{line}: this is not valid YAML: {error.problem}{context}; {_syntax_advice(data, line)}"
        ) from error
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise TargetError(f"{path}:{line}: this is not text ({error.reason}); save it as UTF-8") from error
    except UnicodeError as error:
        raise TargetError(f"{path}: a tag is not valid text ({error}); remove it") from error


def _syntax_advice(data: bytes, line: int) -> str:
    """The parser often stumbles on the line after the mistake."""
    nearby = b"\n".join(data.splitlines()[max(0, line - 2) : line])
    for pattern, advice in _USUAL_MISTAKES.items():
        if re.search(pattern, nearby, re.MULTILINE):
            return advice
    return "indent with spaces, put a space after each ':', and 'single quotes' around special characters"
