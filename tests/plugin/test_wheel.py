import subprocess
import sys
import zipfile

from tests.plugin.helpers import ROOT


def test_the_wheel_works_outside_the_checkout(project):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", project.path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    site = project.path / "site é"
    with zipfile.ZipFile(next(project.path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    project.monkeypatch.setenv("PYTHONPATH", str(site))
    project.save(
        "test_a.py",
        """
        def test_add(device):
            assert "@py_builtins" not in device.load.__globals__  # the mark of pytest's slow rewriting
            assert device.target.path.parent.name == "builtin"
            assert device.load("counter.c").add(2, 3) == 5
        """,
    )
    project.run_afresh("--target=qemu-cortex-m3", "test_a.py").assert_outcomes(passed=1)
