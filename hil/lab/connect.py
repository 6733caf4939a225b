"""Turns a target's name into a connected `Device`."""

from __future__ import annotations

from pathlib import Path

from hil.backends.registry import open_backend
from hil.device.device import Device
from hil.target.lookup import find_target
from hil.target.model import Target


def connect(target: str | Path | Target = "host") -> Device:
    """Connect to a target, given by name or as a YAML file. Halts the core and changes nothing."""
    found = target if isinstance(target, Target) else find_target(target)
    return Device(lambda: open_backend(found))
