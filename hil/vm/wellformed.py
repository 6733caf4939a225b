"""Checks IR nodes against their annotations, so that the compiler can trust what a tool has built."""

from __future__ import annotations

import typing
from collections.abc import Mapping
from dataclasses import fields
from functools import cache
from types import UnionType
from typing import Any

from hil.vm import ir
from hil.vm.diagnostics import Mistake
from hil.vm.types import Array, Scalar

_NAMES = {ir.Expr: "an IR expression", ir.Statement: "an IR statement"}
#: Where the compiler takes more than the annotation says.
_LENIENT = {
    (ir.Slice, "start"): Any,  # a plain 0 stands for none
    (ir.Attribute, "key"): Any,
    (ir.Attribute, "value"): Any,
    (ir.Assign, "type"): Scalar | Array | None,
}


def check_fields(node: ir.Node) -> None:
    kind: type = type(node)
    for name, annotation in _annotations(kind).items():
        if not _fits(value := getattr(node, name), annotation):
            wanted = _NAMES.get(annotation) or getattr(annotation, "__name__", annotation)
            raise Mistake(f"expected {wanted}, not {value!r}, as the {name} of ir.{kind.__name__}")


@cache
def _annotations(kind: type) -> dict[str, Any]:
    hints = typing.get_type_hints(kind)
    return {each.name: _LENIENT.get((kind, each.name), hints[each.name]) for each in fields(kind)}


def _fits(value: object, annotation: Any) -> bool:
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is UnionType:
        return any(_fits(value, part) for part in parts)
    if origin is Mapping:
        return isinstance(value, Mapping) and all(_fits(key, parts[0]) for key in value)
    if origin is tuple:
        if not isinstance(value, tuple | list):
            return False
        wanted = parts[:1] * len(value) if parts[-1] is Ellipsis else parts
        return len(value) == len(wanted) and all(map(_fits, value, wanted))
    return annotation is Any or isinstance(value, annotation)
