"""The calling conventions against real compilers, through real calls."""

from dataclasses import replace

import pytest

import hil
from hil.abi.conventions import convention_for
from hil.target.lookup import find_target
from hil.target.model import BuildSettings
from tests.abi.helpers import COMPILERS, link, plain, types_in
from tests.abi.random_calls import Program, check_callbacks, check_calls

HALVES = ("-mfp16-format=ieee",)
BUILDS = {
    "soft-gcc": ("qemu-cortex-m3", BuildSettings(cflags=HALVES)),
    "softfp-gcc": ("qemu-cortex-m4", BuildSettings(cflags=HALVES, float_abi="softfp")),
    "hard-gcc": ("qemu-cortex-m4", BuildSettings(cflags=HALVES)),
    "soft-clang": ("qemu-cortex-m3", BuildSettings(compiler="clang")),
    "hard-clang": ("qemu-cortex-m7", BuildSettings(compiler="clang")),
    "host-gcc": ("host", BuildSettings()),
    "host-clang": ("host", BuildSettings(compiler="clang")),
    "aarch64-gcc": ("host", BuildSettings(compiler="aarch64-linux-gnu-gcc")),
}


@pytest.fixture(scope="module", params=BUILDS)
def build(request):
    """The name of a way to build, and a device for it."""
    name, settings = BUILDS[request.param]
    target = replace(find_target(name), build=settings)
    with pytest.MonkeyPatch.context() as patch:
        if request.param.startswith("aarch64") and target.cpu != "aarch64":
            patch.setenv("_HIL_RUNNER_AARCH64", "qemu-aarch64 -L /usr/aarch64-linux-gnu")
            target = replace(target, cpu="aarch64", architecture="aarch64")
        with hil.connect(target) as device:
            yield request.param, device


def load(device, program, folder):
    (folder / "random.c").write_text(program.source)
    return device.load(folder / "random.c", cflags=["-O0", "-w"])


def test_python_calls_c(build, tmp_path):
    name, device = build
    program = Program(name, 80, halves="gcc" in name)  # Clang 14 cannot pass __fp16
    check_calls(device, load(device, program, tmp_path), program)


def test_c_calls_python(build, tmp_path):
    name, device = build
    program = Program(name, 20, callbacks=True)
    check_callbacks(load(device, program, tmp_path), program)


def frame_offsets(machine, float_abi, signature):
    plan = convention_for(machine, float_abi).plan(plain(signature, machine))
    return [piece.frame_offset for slot in plan.slots for piece in slot.pieces]


def test_a_single_fills_the_gap_before_a_double():
    s0 = 16
    assert frame_offsets("arm", "hard", "void(float, double, float)") == [s0, s0 + 8, s0 + 4]


def test_a_variadic_call_uses_no_vfp_register():
    plan = convention_for("arm", "hard").plan(plain("double(float, ..., float)"))
    assert not plan.uses_fp
    assert [str(slot.type) for slot in plan.slots] == ["float", "double"]


@pytest.mark.parametrize(
    ("machine", "members", "reason"),
    [
        ("arm", "int n; int rest[];", "has no fixed size"),
        ("arm", "int __attribute__((vector_size(8))) v;", "no Python equivalent"),
        ("arm", "struct __attribute__((aligned(8))) { int a; } inner;", "leaves out"),
        ("aarch64", "long double x;", "no Python equivalent"),
        ("x86_64", "float a; int : 32; float b;", "unnamed bit-fields"),
        (
            "x86_64",
            "struct __attribute__((packed)) { short a; char b; } pairs[2];",
            "array of packed structs",
        ),
        ("x86_64", "_Alignas(32) int a;", "aligned to 32 bytes"),
    ],
)
def test_structs_that_cannot_cross(machine, members, reason, tmp_path):
    (tmp_path / "s.c").write_text(f"struct s {{ {members} }} s;")
    c = types_in(link(COMPILERS[machine], [tmp_path / "s.c"], tmp_path / "s.elf"))
    with pytest.raises(hil.Unsupported, match=f"struct s cannot be passed or returned by value.*{reason}"):
        convention_for(machine, "hard").plan(c("void(int, struct s)"))


def test_an_unknown_machine():
    with pytest.raises(hil.Unsupported, match="riscv"):
        convention_for("riscv", "soft")
