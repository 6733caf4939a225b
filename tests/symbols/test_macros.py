import random

import pytest

from hil.errors import SymbolError
from tests.symbols.helpers import CLANG, GCC, HOST_BUILDS, each, stored, table_from

PRELUDE = """#include <stdint.h>
#include <stddef.h>
enum color { RED = -2, BLUE = 7 } color;
enum { BOTTOM = 1, TOP = 0x80000000u } top;
typedef unsigned char octet;
struct six { short s[3]; } six;
octet used;
#define BIT(n) (1u << (n))
#define JOIN(a, b) a##b
#define FIRST(x, ...) x
#define SUM 1 + 2
#define BLUE BLUE
void start(void) {}
"""
GOOD = r"""0; 017; 0b101; 0xFFFFFFFF; 4294967295; -0x80000000; -2147483648; -1u; -1ul; -1LLU; ~0; ~0u
1 << 31; -8 >> 1; -7 / 2; -7 % 2; -1 < 1u; -1L < 1u; 1 ? -1 : 0u; 0 && 1 / 0; 1 ? 2 : 1 << 99; !5
SUM * 3; BIT(BIT(2)); JOIN(0x, 1F); FIRST(4, 5, 6); UINT64_C(1) << 40; INT64_MIN; UINT32_MAX + 1
SIZE_MAX; 'a'; '\n'; '\377'; '\x80'; '\''; (char)200; (octet)-1; ~(octet)1; (int8_t)0x80
(const unsigned long)-1; (_Bool)256; (size_t)-1; (enum color)3; RED * BLUE; -TOP; sizeof(long)
-sizeof(struct six); sizeof(octet) - 2; (BLUE) - 1; (uint16_t)65535 * 2; ~BOTTOM"""
BAD = {
    "1.5": "not an integer",
    "(int)1e3": "not an integer",
    '"text"': "not an integer",
    "": "empty",
    "1 / 0": "divides by zero",
    "2147483647 + 1": "overflows",
    "1 << 32": "shifts",
    "((volatile uint32_t *)0x40000000)": "pointer",
    "(*(volatile uint32_t *)0x40000000)": "not an integer",
    "(float)1": "'float'",
    "used + 1": "'used' is not a macro",
    "start()": "'start' is not a macro",
    "1, 2": "','",
    "--1": "not an integer",
    "'ab'": "not an integer",
    "L'a'": "not an integer",
    "08": "not an integer",
    "BIT(1, 2)": "does not match",
    "__LINE__": "'__LINE__'",
    "99999999999999999999": "too large",
    "(" * 2000 + "1" + ")" * 2000: "nested too deeply",
}


def random_expression(rng, depth):
    if depth == 0:
        number = rng.choice([0, 1, 3, 31, 255, 2**15, 2**31 - 1, 2**31, 2**32 - 1, 2**40, 2**63 - 1])
        return rng.choice([str, hex])(number) + rng.choice(["", "", "u", "l", "UL", "ll", "ull"])
    a, b, c = (random_expression(rng, rng.randrange(depth)) for _ in range(3))
    cast = rng.choice(["char", "unsigned short", "int", "unsigned", "long", "uint64_t", "int8_t"])
    binary = rng.choice(["+", "-", "*", "/", "%", "<<", ">>", "<", ">=", "==", "&", "|", "^", "&&", "||"])
    return rng.choice(
        [
            f"{a} {binary} {b}",
            f"({a} {binary} {b})",
            f"({cast}){a}",
            f"{rng.choice('-~!')} {a}",
            f"({a} ? {b} : {c})",
        ]
    )


def defining(bodies):
    return PRELUDE + "".join(f"#define M{number} {body}\n" for number, body in enumerate(bodies))


def compilers_values(build, bodies, numbers):
    checks = "".join(
        f"const unsigned long long v{n} = (M{n}); const char negative{n} = (M{n}) < 0;\n" for n in numbers
    )
    table = table_from(build, {"a.c": defining(bodies) + checks}, "-w", "-Wno-parentheses")
    return {n: stored(table, f"v{n}", signed=bool(stored(table, f"negative{n}"))) for n in numbers}


@each(
    [
        GCC,
        GCC._replace(flags="-gdwarf-4 -flto -Wl,-u,color,-u,top,-u,six,-u,used"),
        CLANG,
        CLANG._replace(flags="-gdwarf-4"),
        HOST_BUILDS[0],
    ]
)
def test_macros_have_the_compilers_values(build):
    good = [body.strip() for body in GOOD.replace("\n", ";").split(";")]
    rng = random.Random(str(build))
    bodies = good + [random_expression(rng, 4) for _ in range(300)]
    table = table_from(build, {"a.c": defining(bodies)})
    ours = {}
    for number, body in enumerate(bodies):
        try:
            ours[number] = table.lookup(f"M{number}").value
        except SymbolError as error:
            assert number >= len(good) and any(
                word in str(error) for word in ("overflows", "shifts", "zero")
            ), body
    assert len(ours) > 250
    theirs = compilers_values(build._replace(flags="-O0"), bodies, ours)
    assert {bodies[n]: value for n, value in ours.items()} == {
        bodies[n]: value for n, value in theirs.items()
    }


def test_an_enumerator_has_its_enums_fixed_type():
    enums = """enum plain { PLAIN = 1 } plain; /* not: unsigned { */
enum named : uint32_t { NAMED = 1 } named;
typedef enum /* {; */
    : // a register's width
    unsigned int
{ WRITTEN = 1 } written_t;
written_t written;
enum : long long { WIDE = 1 } wide;
enum : uint8_t { NARROW = 1 } narrow;
"""
    bodies = ["~PLAIN", "~NAMED", "WRITTEN - 2", "WIDE << 31", "-NARROW"]
    checks = "".join(f"const long long v{n} = M{n};\n" for n in range(len(bodies)))
    table = table_from(CLANG, {"a.c": defining(bodies) + enums + checks}, "-w")
    for number, body in enumerate(bodies):
        assert table.lookup(f"M{number}").value == stored(table, f"v{number}", signed=True), body


def test_true_and_false_are_keywords_only_from_c23():
    files = {"a.c": "#define ON (true + false + (bool)2)\nvoid start(void) {}"}
    assert table_from(GCC, files, "-std=c2x").lookup("ON").value == 2
    with pytest.raises(SymbolError, match="'true' is not a macro"):
        table_from(GCC, files, "-std=c17").lookup("ON")


def test_anything_else_is_refused():
    table = table_from(GCC, {"a.c": defining(BAD)})
    for number, reason in enumerate(BAD.values()):
        with pytest.raises(SymbolError, match=f"not an integer constant: .*{reason}"):
            table.lookup(f"M{number}")


def test_an_expansion_is_bounded():
    chain = "#define X0 1\n" + "".join(f"#define X{n + 1} (X{n} + X{n})\n" for n in range(60))
    table = table_from(GCC, {"a.c": PRELUDE + chain})
    assert table.lookup("X8").value == 256
    with pytest.raises(SymbolError, match="expands to more than"):
        table.lookup("X60")


@each([GCC, CLANG, GCC._replace(flags="-fuse-ld=bfd -gdwarf-4 -gstrict-dwarf")])
def test_across_units(build):
    files = {
        "shared.h": "enum { K = 4 };\n#define SHARED 1\n#define DERIVED (SIZE * 2)\n"
        "#define FROM_ENUM (K + 1)\n",
        "a.c": '#define SIZE 8\n#include "shared.h"\n#define GONE 1\n#undef GONE\n'
        "#define AGAIN 1\n#undef AGAIN\n#define AGAIN 2\nenum { E = 1 } e; int start(void) { return K; }",
        "b.c": '#define SIZE 16\n#include "shared.h"\nenum { E = 2 } f;',
    }
    table = table_from(build, files)
    expected = {"SHARED": 1, "AGAIN": 2, "a.c:DERIVED": 16, "b.c:DERIVED": 32, "b.c:E": 2, "FROM_ENUM": 5}
    assert {name: table.lookup(name).value for name in expected} == expected
    for name in ("SIZE", "DERIVED", "E"):
        with pytest.raises(SymbolError, match=rf'ambiguous.*"a.c:{name}" \(\d+\), "b.c:{name}"'):
            table.lookup(name)
    with pytest.raises(SymbolError, match="no function, variable or constant"):
        table.lookup("GONE")


def test_without_g3_the_error_asks_for_it():
    with pytest.raises(SymbolError, match="macros need -g3"):
        table_from(GCC._replace(flags="-g2"), {"a.c": "#define LIMIT 3\nvoid start(void) {}"}).lookup("LIMIT")
