"""`python -m benchmarks [name...]` runs each module's `run()`, and prints what it gives."""

from __future__ import annotations

import argparse
import importlib
import json
import os
import pkgutil
import platform
from collections.abc import Mapping
from pathlib import Path


def main() -> None:
    modules = pkgutil.iter_modules([str(Path(__file__).parent)])
    known = [module.name for module in modules if not module.ispkg and not module.name.startswith("_")]
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("names", nargs="*", metavar="name", help=f"of {', '.join(known)}; by default all")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also save the figures")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in known]:
        parser.error(f"there is no benchmark {unknown[0]}; choose from {', '.join(known)}")

    machine = {
        "cpu": platform.machine(),
        "cores": os.cpu_count(),
        "load": os.getloadavg()[0],
        "python": platform.python_version(),
    }
    results: dict[str, object] = {"version": 1, "machine": machine}
    _show("machine", machine)
    for name in arguments.names or known:
        results[name] = importlib.import_module(f"benchmarks.{name}").run()
        _show(name, results[name])
        if arguments.json:
            arguments.json.write_text(json.dumps(results, indent=2) + "\n")


def _show(name: str, value: object, indent: str = "") -> None:
    if isinstance(value, Mapping):
        print(f"{indent}{name}")
        for key, item in value.items():
            _show(str(key), item, indent + "  ")
    elif value is not None:  # a module may print a table of its own
        text = f"{value:,.{0 if value >= 100 else 2}f}" if isinstance(value, float) else value
        print(f"{indent + name:<40} {text}", flush=True)


if __name__ == "__main__":
    main()
