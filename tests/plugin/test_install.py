"""`make demo` on a machine without the Arm tools. apt-get and pytest are stand-ins that log their calls."""

import shutil
import subprocess

import pytest

from tests.plugin.helpers import ROOT

ARM_PACKAGES = "qemu-system-arm gcc-arm-none-eabi libnewlib-arm-none-eabi"
ARM_TOOLS = ("qemu-system-arm", "arm-none-eabi-gcc")


@pytest.fixture
def make_demo(tmp_path):
    tools, venv, log = tmp_path / "bin", tmp_path / "my venv", tmp_path / "log"
    tools.mkdir()
    (venv / "bin").mkdir(parents=True)
    for name in ("make", "gcc", "cmp", "cp", "dirname", "env", "ln", "uname"):
        (tools / name).symlink_to(shutil.which(name))

    def script(path, body):
        path.write_text(f"#!/bin/sh\n{body}\n")
        path.chmod(0o755)

    def make_demo(apt_get):
        script(venv / "bin/python", "")
        script(venv / "bin/pytest", f"echo pytest \"$@\" >> '{log}'")
        script(tools / "id", "echo 0")
        script(tools / "apt-get", f"echo apt-get \"$@\" >> '{log}'; cd '{tools}'; {apt_get}")
        command = ["make", "-C", ROOT, "demo", f"VENV={venv}"]
        result = subprocess.run(command, env={"PATH": str(tools)}, capture_output=True, text=True, timeout=60)
        assert result.returncode == 0, result.stderr
        return log.read_text().splitlines(), result.stderr

    return make_demo


def test_missing_tools_are_installed(make_demo):
    calls, said = make_demo(f"ln -sf {' '.join(shutil.which(tool) for tool in ARM_TOOLS)} .")
    assert calls[-2].endswith(ARM_PACKAGES)
    assert calls[-1] == "pytest examples --target=host,qemu-cortex-m3"
    assert f"installing with apt-get: {ARM_PACKAGES}" in said


def test_where_they_cannot_be_the_demo_runs_on_the_host(make_demo):
    calls, said = make_demo("exit 100")
    assert calls[-1] == "pytest examples --target=host"
    assert said.strip().endswith(f"sudo apt-get install {ARM_PACKAGES}")
