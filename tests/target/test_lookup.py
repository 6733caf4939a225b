import os
import subprocess

import pytest

from hil.errors import TargetError
from hil.target.lookup import find_target, list_targets
from hil.target.model import Region

QEMU_TARGETS = [f"qemu-cortex-m{number}" for number in (0, 3, 4, 7, 33, 55)]


@pytest.fixture
def save(tmp_path):
    def save(name, text):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    return save


def test_every_builtin_target_is_valid(tmp_path):
    names = list(list_targets(tmp_path))
    assert {"host", *QEMU_TARGETS} <= set(names)
    assert [find_target(name, tmp_path).name for name in names] == names


@pytest.mark.parametrize("name", QEMU_TARGETS)
def test_features_agree_with_the_compiler(name):
    target = find_target(name)
    fpu = ["-mfloat-abi=hard", f"-mfpu={target.fpu}"] if target.fpu else []
    command = ["arm-none-eabi-gcc", f"-mcpu={target.cpu}", "-mthumb", *fpu, "-dM", "-E", "-xc", os.devnull]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    macros = {line.split()[1]: line.split()[-1] for line in lines}
    expected = {
        "fpu": "__ARM_FP" in macros,
        "fpu-double": int(macros.get("__ARM_FP", 0)) & 8,
        "dsp": "__ARM_FEATURE_DSP" in macros,
        "mve": "__ARM_FEATURE_MVE" in macros,
        "divide": "__ARM_FEATURE_IDIV" in macros,
        "unaligned": "__ARM_FEATURE_UNALIGNED" in macros,
    }
    assert target.features & expected.keys() == {feature for feature, has in expected.items() if has}


def test_a_project_file_extends_the_builtin_that_it_hides(save, tmp_path):
    save("targets/qemu-cortex-m3.yaml", "extends: qemu-cortex-m3\nmemory: {ram: {size: 64K}}")
    save("targets/child.yml", "extends: qemu-cortex-m3")
    for name in ("qemu-cortex-m3", "child", "QEMU-Cortex-M3"):
        assert find_target(name, tmp_path).memory["ram"] == Region("ram", 0x20000000, 0x10000)


def test_the_project_is_found_from_a_subfolder_but_not_from_another_repository(save, tmp_path, monkeypatch):
    save("targets/mine.yaml", "extends: host")
    monkeypatch.chdir(save("sub/deep/file", "").parent)
    assert find_target("mine").backend == "host"
    save("sub/.git", "")
    assert "mine" not in list_targets()


def test_mappings_merge_lists_replace_and_null_removes(save):
    save(
        "base.yaml",
        "extends: qemu-cortex-m3\nfeatures: [can]\nserial: {port: a}\ndescription: base\n"
        "build: {cflags: [-Os], defines: {A: 1, B: 2}, stack: 1K}\nqemu: {icount: false}",
    )
    child = "extends: base\nfeatures: [imu]\nserial: null\nqemu:\nbuild: {cflags: [-O3], defines: {B: null}}"
    target = find_target(save("child.yaml", child))
    assert (target.build.cflags, target.build.stack) == (("-O3",), 1024)
    assert target.build.defines == {"A": "1", "B": None}
    assert {"can", "imu"} <= target.features
    assert (target.serial, target.qemu.icount, target.description) == (None, False, "")


def test_relative_paths_start_at_the_file_that_gives_them(save, tmp_path, monkeypatch):
    save("vendor é/base.yaml", "extends: host\nbuild: {include: inc}")
    save("my boards/a.yaml", "extends: ../vendor é/base.yaml\nbuild: {compiler: ./cc}")
    monkeypatch.chdir(tmp_path)
    build = find_target("my boards/a.yaml").build
    assert build.include == (tmp_path / "vendor é/inc",)
    assert build.compiler == str(tmp_path / "my boards/cc")


def test_a_mistake_is_reported_in_the_file_that_has_it(save):
    save("base.yaml", "extends: host\n\nbuild: {stack: lots}")
    with pytest.raises(TargetError, match=r"base\.yaml:3: build\.stack: 'lots'"):
        find_target(save("child.yaml", "extends: base\nbuild: {stack: 1K}"))


def test_loops(save):
    save("b.yaml", "cpu: m3\nextends: a.yaml")
    with pytest.raises(TargetError, match=r"b\.yaml:2: .*a\.yaml -> b\.yaml -> a\.yaml"):
        find_target(save("a.yaml", "extends: b"))
    with pytest.raises(TargetError, match=r"self\.yaml:1: 'extends' makes a loop"):
        find_target(save("self.yaml", "extends: self"))


def test_unknown_names_get_a_suggestion(save, tmp_path):
    with pytest.raises(TargetError, match="did you mean 'qemu-cortex-m33'"):
        find_target("qemu-cortx-m33")
    with pytest.raises(TargetError, match=r"a\.yaml:1: .*did you mean 'host'"):
        find_target(save("a.yaml", "extends: hots"))
    with pytest.raises(TargetError, match=r"no target file .*did you mean 'a\.yaml'"):
        find_target(tmp_path / "a.yml")
    with pytest.raises(TargetError, match="a name or a path, not None"):
        find_target(None)


def test_two_files_for_one_name(save, tmp_path):
    save("targets/a.yaml", "extends: host")
    save("targets/a.yml", "extends: qemu-cortex-m0")
    with pytest.raises(TargetError, match="both describe 'a'"):
        find_target("a", tmp_path)
