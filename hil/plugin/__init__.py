"""The pytest plugin. It is loaded into every pytest run, so its modules import the library only on use."""

from __future__ import annotations

import importlib

import pytest

# The hooks of a later part wrap those of an earlier one, so `failures` sees what `outcomes` has decided.
_PARTS = (
    "selection",
    "markers",
    "fixtures",
    "outcomes",
    "failures",
    "distribution",
    "measurements",
    "coverage",
    "report",
)


def pytest_addoption(pluginmanager: pytest.PytestPluginManager) -> None:
    # For each name in `pytest_plugins`, pytest would read the entry points of every installed package.
    for part in _PARTS:
        pluginmanager.register(importlib.import_module(f"{__name__}.{part}"))
