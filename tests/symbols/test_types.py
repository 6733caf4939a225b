import struct

from hil.symbols.types import ComplexType, FloatType, OpaqueType
from tests.symbols.helpers import BUILDS, GCC, each, stored, table_of

LAYOUT_BUILDS = [
    *(build for build in BUILDS if "-flto" not in build.flags),
    GCC._replace(flags="-gdwarf-2"),
    GCC._replace(flags="-gdwarf-4 -fdebug-types-section -gz"),
    GCC._replace(flags="-gdwarf-5 -fdebug-types-section"),
]


def layouts(build):
    return table_of(build, ("layouts.c",))


def facts(table, prefix):
    found = [s for s in table.elf.symbols if s.name.startswith(prefix)]
    assert len(found) > 5
    return [(s.name.removeprefix(prefix), table.elf.read(s.address, s.size)) for s in found]


def member(table, path):
    name, _, wanted = path.partition("__")
    return next(member for member in table.named_type(name).members if member.name == wanted)


@each(LAYOUT_BUILDS)
def test_sizes_and_alignments_are_the_compilers(build):
    table = layouts(build)
    expected = {name: struct.unpack("<II", data) for name, data in facts(table, "facts_")}
    assert {
        name: (table.named_type(name).size, table.named_type(name).align) for name in expected
    } == expected


@each(LAYOUT_BUILDS)
def test_offsets_are_the_compilers(build):
    table = layouts(build)
    for path, _ in facts(table, "offset_"):
        assert member(table, path).offset == stored(table, f"offset_{path}"), path


@each(LAYOUT_BUILDS)
def test_bit_fields_cover_the_bits_that_the_compiler_sets(build):
    table = layouts(build)
    for path, data in facts(table, "ones_"):
        field = member(table, path)
        assert (1 << field.bit_size) - 1 << 8 * field.offset + field.bit_offset == int.from_bytes(
            data, "little"
        ), path
        assert 0 <= field.bit_offset < 8


@each(LAYOUT_BUILDS)
def test_arrays(build):
    table = layouts(build)
    matrix = table.lookup("constant_matrix").type
    assert (matrix.count, matrix.element.count, matrix.element.element.count) == (2, 3, 4)
    assert matrix.const and matrix.element.element.element.const
    assert (member(table, "flexible__items").type.count, member(table, "flexible__items").type.size) == (
        None,
        0,
    )
    assert member(table, "zero_length__none").type.count in (0, None)


@each(LAYOUT_BUILDS)
def test_scalars(build):
    table = layouts(build)
    assert isinstance(table.named_type("half"), FloatType)
    assert isinstance(table.named_type("vector"), OpaqueType)
    pair = table.named_type("complex_double")
    assert isinstance(pair, ComplexType) and str(pair.part) == "double"
    char = table.lookup("plain_char").type
    assert char.is_char and char.signed == (build.cpu == "x86_64")
    assert member(table, "bits__e").type.is_bool
    assert table.named_type("status").const


@each(LAYOUT_BUILDS)
def test_enums(build):
    table = layouts(build)
    expected = {
        "LOW": -3,
        "HIGH": 100,
        "SMALL": 200,
        "TOP": 1 << 31,
        "HUGE_ONE": 0x1122334455667788,
        "HUGE_MINUS": -(1 << 32),
    }
    assert {name: table.lookup(name).value for name in expected} == expected
    assert table.named_type("signed_enum").enumerators == {"LOW": -3, "HIGH": 100}
    assert [table.named_type(name).signed for name in ("signed_enum", "short_enum", "top_enum")] == [
        True,
        False,
        False,
    ]


@each(LAYOUT_BUILDS)
def test_types_are_spelled_as_in_c(build):
    table = layouts(build)
    node = table.named_type("struct node")
    assert [str(member.type) for member in node.members] == [
        "struct node *",
        "const char *const [2]",
        "int (*)(const void *, int)",
    ]
    assert node.members[0].type.target.tag == table.named_type("node").tag == "struct node"
    assert str(table.named_type("row_pointer").target) == "int[3]"
    assert [member.name for member in table.named_type("anonymous").members] == ["kind", None]
    assert table.named_type("union node") is None and table.named_type("struct plain") is None
