import os
import sys

import pytest
from elftools.elf.elffile import ELFFile

from hil.errors import BuildError, SymbolError
from hil.symbols.elf import ElfFile, is_linked_elf
from hil.symbols.table import SymbolTable
from tests.symbols.helpers import (
    ARM_BUILDS,
    BUILDS,
    CLANG,
    FIXTURES,
    GCC,
    Build,
    each,
    names_table,
    run,
    table_from,
)

EMPTY = {"a.c": "void start(void) {}"}


@each(BUILDS)
def test_segments_and_symbols_are_pyelftools(build):
    elf = names_table(build).elf
    with elf.path.open("rb") as file:
        theirs = ELFFile(file)
        segments = [
            (s["p_paddr"], s["p_vaddr"], s.data(), s["p_memsz"]) for s in theirs.iter_segments("PT_LOAD")
        ]
        symbols = {
            (s.name, s["st_value"], s["st_size"], s["st_info"]["bind"] != "STB_LOCAL")
            for s in theirs.get_section_by_name(".symtab").iter_symbols()
            if s["st_info"]["type"] == "STT_FUNC" and s["st_shndx"] != "SHN_UNDEF"
        }
        assert (elf.entry, elf.word_size) == (theirs["e_entry"], theirs.elfclass // 8)
    assert [segment[:4] for segment in elf.segments] == segments
    assert {(s.name, s.address, s.size, s.is_global) for s in elf.symbols if s.kind == "function"} == symbols
    assert elf.machine == ("arm" if build.is_arm else build.cpu)


@each(ARM_BUILDS)
def test_chunks_are_what_objcopy_writes(build, tmp_path):
    elf = names_table(build).elf
    run("arm-none-eabi-objcopy", "-O", "binary", elf.path, tmp_path / "image.bin")
    image = bytearray()
    for address, data in elf.chunks:
        image += bytes(address - len(image)) + data
    assert image == (tmp_path / "image.bin").read_bytes()
    assert elf.vector_table == 0


@pytest.mark.parametrize(
    ("cpu", "flags", "architecture", "float_abi"),
    [
        ("cortex-m0plus", "", "armv6-m", "soft"),
        ("cortex-m3", "", "armv7-m", "soft"),
        ("cortex-m4", "-mfloat-abi=softfp", "armv7e-m", "softfp"),
        ("cortex-m23", "", "armv8-m.base", "soft"),
        ("cortex-m33", "-mfloat-abi=hard", "armv8-m.main", "hard"),
        ("cortex-m55", "-mfloat-abi=hard", "armv8.1-m.main", "hard"),
        ("cortex-a7", "-mbig-endian", "armv7-a", "soft"),
    ],
)
def test_build_attributes(cpu, flags, architecture, float_abi):
    table = table_from(Build("gcc", cpu, flags), EMPTY)
    elf = table.elf
    assert (elf.architecture, elf.float_abi, elf.uses_fpu) == (architecture, float_abi, float_abi != "soft")
    assert elf.vector_table is None
    assert str(table.lookup("start").type) == "void (void)"


def test_symbol_at():
    elf = names_table(GCC).elf
    add = elf.symbol("add")
    assert (
        elf.symbol_at(add.address - 1).address
        == elf.symbol_at(add.address + add.size - 2).address
        == add.address
    )
    assert elf.symbol_at(elf.symbol("counter").address + 3).name == "counter"
    assert elf.symbol_at(0x30000000) is None


def test_a_name_is_found_where_it_is_the_end_of_another():
    elf = table_from(GCC, {"a.c": "int restart = 1, art = 2; void start(void) {}"}).elf
    assert elf.section_data(".strtab").count(b"restart\0") == 1
    for name in ("restart", "start", "art"):
        assert [symbol.name for symbol in elf.symbols_named(name)] == [name]
    assert [symbol.name for symbol in elf.symbols_starting("star")] == ["start"]
    assert not any(map(elf.symbols_named, ("tart", "", "start\0", "$t")))


@pytest.mark.parametrize("method", ["zlib", "zlib-gnu", "zstd"])
def test_compressed_sections(method, tmp_path):
    plain = names_table(GCC).elf
    run("arm-none-eabi-objcopy", f"--compress-debug-sections={method}", plain.path, tmp_path / "app.elf")
    elf = ElfFile(tmp_path / "app.elf")
    assert plain.section_data(".debug_info") not in elf.path.read_bytes()
    if method == "zstd" and sys.version_info < (3, 14):
        with pytest.raises(BuildError, match=r"zstd, which needs Python 3.14.*-gz=zlib"):
            SymbolTable(elf)
    else:
        assert elf.section_data(".debug_info") == plain.section_data(".debug_info")
        assert SymbolTable(elf).lookup("UINT8_MAX").value == 255


@each([GCC, CLANG._replace(flags="-gdwarf-4")])
def test_split_dwarf_is_named_as_the_cause(build, tmp_path):
    (tmp_path / "a.c").write_text("enum { K = 4 }; int start(int x) { return x + K; }")
    run(*build.command(), "-gsplit-dwarf", "-c", "a.c", cwd=tmp_path)
    run(*build.command(), "a.o", "-o", "a.elf", cwd=tmp_path)
    table = SymbolTable(ElfFile(tmp_path / "a.elf"))
    assert table.lookup("start").type is None
    assert "without -gsplit-dwarf" in table.debug_advice
    assert names_table(GCC).debug_advice == "build with -g"
    with pytest.raises(SymbolError, match="without -gsplit-dwarf"):
        table.lookup("K")


def test_a_stripped_file_says_so(tmp_path):
    run("arm-none-eabi-strip", names_table(GCC).elf.path, "-o", tmp_path / "app.elf")
    elf = ElfFile(tmp_path / "app.elf")
    assert elf.stripped and elf.chunks == names_table(GCC).elf.chunks
    with pytest.raises(SymbolError, match="stripped"):
        SymbolTable(elf).lookup("add")


def test_files_that_are_not_programs(tmp_path):
    run(*GCC.command(), "-c", FIXTURES / "vectors.c", "-o", tmp_path / "a.o")
    os.mkfifo(tmp_path / "fifo")
    reasons = {
        tmp_path / "a.o": "link it first",
        FIXTURES / "names.c": "not an ELF file",
        tmp_path / "absent": "No such file",
        tmp_path: "not a regular file",
        tmp_path / "fifo": "not a regular file",
    }
    for path, reason in reasons.items():
        assert not is_linked_elf(path)
        with pytest.raises(BuildError, match=reason):
            ElfFile(path)


@pytest.mark.parametrize("length", [5, 40, 5000, -1])
def test_a_truncated_file_says_so(tmp_path, length):
    path = tmp_path / "cut.elf"
    path.write_bytes(names_table(GCC).elf.path.read_bytes()[:length])
    assert is_linked_elf(path)
    with pytest.raises(BuildError, match="truncated"):
        ElfFile(path)
