"""Runs tests on the oldest and newest of what hil supports, each in an environment of its own.

    matrix.py sample                     a few tests on the two ends, as CI does
    matrix.py full [PYTEST_ARGUMENT...]  the suite on the oldest dependencies, and on each Python

The oldest end is the oldest Python with every dependency at its lower bound. The Pythons are those on the
path, pyenv's, and those that the variable PYTHONS lists; none is downloaded.
"""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
USERS_EXTRAS = [extra for extra in PROJECT["optional-dependencies"] if extra not in ("test", "dev")]
OLDEST_MINOR = int(PROJECT["requires-python"].rpartition(".")[2])
MINORS = range(OLDEST_MINOR, OLDEST_MINOR + 10)

#: What leans hardest on pytest and NumPy, and one use of each other dependency.
SAMPLE = [
    "--target=host,qemu-cortex-m3",
    "tests/plugin/test_failures.py::test_a_lost_device_is_an_error_and_never_a_failure_or_a_skip",
    "tests/plugin/test_fixtures.py::test_every_test_starts_fresh_on_one_connection_a_target",
    "tests/plugin/test_selection.py::test_beside_a_conftest_that_owns_the_option",
    "tests/plugin/test_selection.py::test_markers",
    "tests/behaviour/test_calls.py",
    "tests/behaviour/test_buffers.py",
    "tests/cli/test_command.py::test_targets",
    "tests/lab/test_locks.py::test_a_waiter_names_the_holder_and_a_killed_holder_frees_the_board",
]


@dataclass(frozen=True)
class Environment:
    minor: int
    base: str
    lower_bounds: bool

    @property
    def name(self) -> str:
        return f"python3.{self.minor}-{'oldest' if self.lower_bounds else 'newest'}"

    @property
    def folder(self) -> Path:
        return Path(sys.prefix, "matrix", self.name)

    @property
    def python(self) -> Path:
        return self.folder / "bin" / "python"

    def install(self, requirements: list[str], extras: list[str]) -> None:
        self._uv("venv", "--clear", self.folder, python=self.base)
        wanted: list[str | Path] = [*requirements]
        if self.lower_bounds:
            # Pinned first, or a test tool could pull a newer pytest in.
            bounds = self.folder / "bounds.txt"
            lowest = ["--resolution=lowest-direct", *(f"--extra={extra}" for extra in extras)]
            self._uv("pip", "compile", "pyproject.toml", *lowest, "--output-file", bounds, python=self.python)
            wanted += ["--constraint", bounds]
        self._uv("pip", "install", *wanted, python=self.python)
        (self.folder / "neighbours").symlink_to(Path(sys.prefix, "neighbours"))

    def _uv(self, *arguments: str | Path, python: str | Path) -> None:
        options = ["--quiet", "--no-python-downloads", "--python", python]
        subprocess.run([sys.executable, "-m", "uv", *arguments, *options], cwd=ROOT, check=True)


def find_pythons() -> dict[int, str]:
    """One working interpreter for each supported minor version, the oldest first."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"), "versions")
    candidates = [*shlex.split(os.environ.get("PYTHONS", "")), sys.executable]
    for minor in MINORS:
        candidates += filter(None, [shutil.which(f"python3.{minor}")])
        candidates += map(str, pyenv.glob(f"3.{minor}.*[0-9]/bin/python"))
    found: dict[int, str] = {}
    for python in candidates:
        asked = subprocess.run([python, "-Sc", "import sys; print(sys.version_info[1])"], capture_output=True)
        if asked.returncode == 0 and int(asked.stdout) in MINORS:  # pyenv's shims fail for inactive versions
            found.setdefault(int(asked.stdout), python)
    return dict(sorted(found.items()))


def run_sample(environment: Environment) -> int:
    environment.install(["--editable=.", "psutil", "pytest-xdist"], extras=[])
    command = [environment.python, "-m", "pytest", "-p", "no:cacheprovider", *SAMPLE]
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    print(f"\n{environment.name}\n{done.stdout}", flush=True)
    return done.returncode


def run_in_full(environment: Environment, arguments: list[str]) -> int:
    print(f"\n{environment.name}", flush=True)
    environment.install(["--editable=.[test]"], extras=USERS_EXTRAS)
    return subprocess.run([environment.python, "-m", "pytest", *arguments], cwd=ROOT).returncode


def main(arguments: list[str]) -> int:
    pythons = list(find_pythons().items())
    oldest = Environment(*pythons[0], lower_bounds=True)
    current = [Environment(*python, lower_bounds=False) for python in pythons]
    match arguments:
        case ["sample"]:
            environments = [oldest, current[-1]]
            with ThreadPoolExecutor() as pool:
                statuses = list(pool.map(run_sample, environments))
        case ["full", *for_pytest]:
            environments = [oldest, *current]
            statuses = [run_in_full(environment, for_pytest) for environment in environments]
        case _:
            sys.exit(__doc__)
    for environment, status in zip(environments, statuses, strict=True):
        print(f"{environment.name}: {'FAILED' if status else 'ok'}")
    return int(any(statuses))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
