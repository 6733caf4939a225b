"""Choosing the target, and connecting to it."""

from __future__ import annotations

from argparse import Namespace
from typing import TYPE_CHECKING

from hil.errors import ArgumentError
from hil.target.lookup import find_target
from hil.target.model import Target

if TYPE_CHECKING:
    from hil.device.device import Device


def target_of(args: Namespace, default: str | None = None) -> Target:
    name = args.target or default
    if name is None:
        raise ArgumentError(f"`hil {args.command}` needs --target or HIL_TARGET; `hil targets` lists them")
    return find_target(name)


def connect(args: Namespace, default: str | None = None) -> Device:
    from hil.lab.connect import connect

    return connect(target_of(args, default))
