import pytest

from hil.errors import SymbolError
from hil.symbols.table import Overloads
from tests.symbols.helpers import CLANG, GCC, Build, each, line_of, stored, table_of

pytestmark = each(
    [GCC, CLANG, Build("gcc", "cortex-m0", "-O0 -gdwarf-4"), Build("clang", "cortex-m3", "-O0 -gdwarf-4")]
)


@pytest.fixture
def table(build):
    flags = (
        "-std=c++17",
        "-fno-exceptions",
        "-fno-strict-aliasing",
        "-fno-builtin",
        "-Wl,--gc-sections,--unresolved-symbols=ignore-all",
    )
    return table_of(build, ("shapes.cpp",), *flags)


def test_overloads(table):
    area = table.lookup("geo::area")
    assert isinstance(area, Overloads)
    assert sorted(len(function.type.parameters) for function in area.functions) == [1, 1, 2, 2]
    assert len(table.lookup("mixed").functions) == 2


@pytest.mark.parametrize(
    ("name", "mangled"),
    [
        ("geo::area(int)", "_ZN3geo4areaEi"),
        ("shapes.cpp:geo::area(int,int)", "_ZN3geo4areaEii"),
        ("geo::area(const geo::Point &)", "_ZN3geo4areaERKNS_5PointE"),
        ("geo::area(char const*, unsigned)", "_ZN3geo4areaEPKcj"),
        ("geo::area(const char *, geo::length)", "_ZN3geo4areaEPKcj"),
        ("geo::deep::area", "_ZN3geo4deep4areaEs"),
        ("geo::Shape::size()", "_ZN3geo5Shape4sizeEv"),
        ("geo::Shape::size() const", "_ZNK3geo5Shape4sizeEv"),
        ("geo::Shape::operator()", "_ZNK3geo5ShapeclEi"),
        ("geo::Shape::count", "_ZN3geo5Shape5countEv"),
        ("geo::Shape::Shape", "_ZN3geo5ShapeC2Ei"),
        ("largest<int>", "_Z7largestIiET_S0_S0_"),
        ("internal", "_ZL8internali"),
        ("unnamed", "_ZN12_GLOBAL__N_17unnamedEi"),
        ("::plain", "_Z5plainc"),
        ("_Z5plainc", "_Z5plainc"),
    ],
)
def test_a_qualified_name_finds_its_mangled_symbol(table, name, mangled):
    function = table.lookup(name)
    assert function.address == table.elf.symbol(mangled).address
    assert function.type.prototyped


def test_methods_take_this_and_references_are_pointers(table):
    this, by = table.lookup("geo::Shape::grow").type.parameters
    assert (this.name, this.type.target.tag, by.name, str(by.type)) == (
        "this",
        "struct geo::Shape",
        "by",
        "geo::length",
    )
    assert len(table.lookup("geo::Shape::Shape").type.parameters) == 2
    (corner,) = table.lookup("geo::area(const geo::Point&)").type.parameters
    assert (str(corner.type), corner.type.target.const, corner.type.target.size) == (
        "const geo::Point &",
        True,
        8,
    )


def test_classes(table):
    assert [member.name for member in table.named_type("geo::Shape").members] == ["size_"]
    assert [(m.name, m.offset) for m in table.named_type("struct geo::Square").members] == [
        (None, 0),
        ("side", 8),
    ]
    passed = {
        name: table.named_type(f"geo::{name}").by_reference
        for name in ("Owner", "Holder", "Defaulted", "Shape")
    }
    assert passed == {"Owner": True, "Holder": True, "Defaulted": False, "Shape": False}


def test_variables_and_constants(table):
    assert (stored(table, "geo::made"), stored(table, "geo::Shape::instances")) == (2, 3)
    assert (table.lookup("geo::Unit::inch").value, table.lookup("geo::left").value) == (200, -1)
    assert stored(table, "internal_level") == 6
    corners = table.lookup("geo::corners")
    assert getattr(corners, "value", None) == 4 or stored(table, "geo::corners") == 4


def test_errors(table):
    with pytest.raises(SymbolError, match="did you mean 'geo::area'"):
        table.lookup("area")
    with pytest.raises(SymbolError, match=r'has no geo::area\(float\); it has .*"geo::area\(int, int\)"'):
        table.lookup("geo::area(float)")
    with pytest.raises(
        SymbolError, match=r'half_gone\(int\) is missing; pick one of "geo::half_gone\(short\)"'
    ):
        table.lookup("geo::half_gone")


def test_places(table):
    assert len(table.breakpoints("geo::area")) == 4
    assert len(table.breakpoints("geo::area(int)")) == 1
    (address,) = table.breakpoints(f"shapes.cpp:{line_of('shapes.cpp', 'grow body')}")
    assert table.locate(address).function == "geo::Shape::grow"
