"""C types from text."""

import random
import subprocess

import pytest

from hil.abi.arrays import dtype_of
from hil.abi.conventions import convention_for
from hil.abi.signature import check_signature
from hil.abi.values import unpack
from hil.errors import ArgumentError, HilError, SymbolError, Unsupported
from hil.symbols.types import IntType
from tests.abi.helpers import COMPILERS, plain

SPELLINGS = [
    *("char", "signed char", "char unsigned", "short int", "unsigned", "long", "long unsigned int", "_Bool"),
    *("long long", "unsigned long long int", "float", "long double", "double _Complex", "const void *"),
    *("size_t", "ptrdiff_t", "uintptr_t", "int8_t", "uint64_t", "intmax_t"),
    *("int[2][0x10]", "char *[3]", "char (*)[3]", "int (*[4])(int)", "short (*(*)(void))[5]"),
]


@pytest.mark.parametrize("machine", COMPILERS)
def test_sizes_and_signs_are_the_compilers(machine):
    lines = ["#include <stddef.h>", "#include <stdint.h>"]
    for text in SPELLINGS:
        ctype = plain(text, machine)
        facts = f"sizeof({text}) == {ctype.size} && _Alignof({text}) == {ctype.align}"
        if isinstance(ctype, IntType):
            facts += f" && (({text})-1 < 0) == {int(ctype.signed)}"
        lines.append(f'_Static_assert({facts}, "{text}");')
    command = [*COMPILERS[machine], "-w", "-ffreestanding", "-fsyntax-only", "-xc", "-"]
    done = subprocess.run(command, input="\n".join(lines), text=True, capture_output=True, timeout=60)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("text", "spelled"),
    [
        ("float(float)", "float (float)"),
        ("float sinf(float x);", "float (float x)"),
        ("void()", "void (void)"),
        ("char const*const", "const char *const"),
        ("volatile uint32_t * restrict", "uint32_t *"),
        ("int(const short xs[8], int(int))", "int (const short *xs, int (*)(int))"),
        ("int(char*, size_t, ..., int, double)", "int (char *, size_t, ..., int, double)"),
        ("void(struct unknown *)", "void (struct unknown *)"),
        ("int[2][3]", "int[2][3]"),
    ],
)
def test_spelling(text, spelled):
    assert str(plain(text)) == spelled


def test_extra_arguments_follow_the_dots():
    ctype = plain("int(const char *format, ..., int, double)")
    assert (ctype.variadic, ctype.fixed_count) == (True, 1)
    assert [parameter.name for parameter in ctype.parameters] == ["format", None, None]


@pytest.mark.parametrize(
    "text",
    [
        *("", "int(", "int)", "int(int,)", "int(int int)", "unsigned float", "long long long", "int[-1]"),
        *("int[010]", "void[2]", "int(void, int)", "int(int)(int)", "int(..., ...)", "int(int a, int a)"),
        *("int " + "(" * 2000, "int" + "*" * 100, "int " * 2000, None, float),
    ],
    ids=lambda text: str(text)[:20],
)
def test_bad_syntax(text):
    with pytest.raises(ArgumentError, match="is not a C type"):
        plain(text)


@pytest.mark.parametrize(
    "text", ["flaot", "struct fri", "const struct fri[2]", "int(struct fri)", "enum e *"]
)
def test_unknown_names(text):
    with pytest.raises(SymbolError, match="no C type is called"):
        plain(text)


def test_a_stated_signature_must_agree():
    actual = plain("int(const char *format, ...)")
    check_signature("printf", plain("int32_t(char *, ..., double)"), actual)
    for text in ("int(char *, double)", "void(char *, ...)", "int(int, ...)", "int(char *, int, ...)"):
        with pytest.raises(
            ArgumentError, match=r"printf\(\): the stated signature .* debug information says"
        ):
            check_signature("printf", plain(text), actual)
    with pytest.raises(ArgumentError, match="is not a signature"):
        check_signature("printf", plain("int"), None)


@pytest.mark.parametrize(
    ("opening", "closing"),
    [("(", ")"), ("(int", ")"), ("(*", ")[2]"), ("(*)(int", ")"), ("[1]", ""), ("*", "")],
)
def test_nesting_is_bounded(opening, closing):
    def nested(depth):
        return f"int {opening * depth}{'*' if opening == '(' else ''}{closing * depth}"

    plain(nested(12))  # what C asks of a compiler
    with pytest.raises(ArgumentError, match="nested more than 64 deep"):
        plain(nested(400))


def test_an_array_that_numpy_cannot_describe():
    with pytest.raises(Unsupported, match=r"int\[999999999\] is too large for NumPy"):
        dtype_of(plain("int[999999999]"))
    with pytest.raises(Unsupported, match="too large for NumPy"):
        unpack(plain("void *[][9999999999][9999999999]"), b"", None)
    assert unpack(plain("void *[][9999999999]"), b"", None).size == 0


def test_only_hil_errors_come_out_of_any_text(c):
    rng = random.Random(1)
    words = ["int", "long", "unsigned", "double", "_Complex", "void", "const", "struct", "point", "vec3", "x"]
    words += [*"**((()))[],,&;", "...", "3", "0", "9" * 12, "9" * 10, "::", "é", "²", "\0", "enum", "packet"]
    seeds = ["int ( * ( * ) ( vec3 , ... , double ) ) [ 3 ]", "struct point ( const vec3 * x , long [ 3 ] )"]
    parsed = 0
    for _ in range(5000):
        tokens = rng.choice(seeds).split()
        for _ in range(rng.randint(1, 3)):
            start = rng.randrange(len(tokens) + 1)
            tokens[start : start + rng.randint(0, 3)] = rng.choices(words, k=rng.randint(0, 2))
        try:
            ctype = c(" ".join(tokens))
            parsed += 1
            if hasattr(ctype, "parameters"):
                convention_for("arm", "hard").plan(ctype)
            dtype_of(ctype)
        except HilError:
            pass
    assert 200 < parsed < 4000
