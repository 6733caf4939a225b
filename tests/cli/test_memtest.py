import json
import os

import pytest

import hil

ORIGIN, SIZE = 0x20008000, 0x1000


@pytest.fixture
def device(board):
    with hil.connect(os.environ["HIL_TARGET"]) as device:
        yield device


def test_good_ram_passes_and_only_the_region_is_lost(device):
    for address in (ORIGIN - 4, ORIGIN, ORIGIN + SIZE, 0x2003FC00):
        device.write32(address, 0x12345678)
    device.memtest((ORIGIN, SIZE))
    assert [device.read32(at) for at in (ORIGIN - 4, ORIGIN, ORIGIN + SIZE, 0x2003FC00)] == [
        0x12345678,
        0,
        0x12345678,
        0x12345678,
    ]


def test_each_kind_of_fault_is_named(device, board):
    for inject, words in [
        (lambda: board.stick_data_bit(9, 1, ORIGIN, SIZE), "data line D9 "),
        (lambda: board.stick_data_bit(31, 0, ORIGIN, SIZE), "data line D31 "),
        (lambda: board.alias_address_line(7, ORIGIN, SIZE), "address line A7 "),
        (lambda: board.break_cell(ORIGIN + 0x234, 5, 0), "bit 5 of the cell at 0x20008234"),
        (lambda: board.break_cell(ORIGIN, 3, 1), "bit 3 of the cell at 0x20008000"),
    ]:
        inject()
        with pytest.raises(hil.MemoryCorruption, match=words):
            device.memtest((ORIGIN, SIZE))
        board.repair()


@pytest.mark.parametrize("cell", [0x20000010, 0x20020000, 0x2003FFF0])
def test_the_whole_ram_includes_the_corners_that_the_test_runs_from(hil_command, board, cell):
    board.break_cell(cell, 0, 1)
    status, out, _ = hil_command("memtest", "ram", "--json")
    assert (status, json.loads(out)["address"]) == (1, cell)


@pytest.mark.parametrize(("name", "ram"), [("qemu-cortex-m0", "16K"), ("qemu-cortex-m33", "256K")])
def test_on_qemu(name, ram, tmp_path):
    target = tmp_path / "small.yaml"
    target.write_text(f"extends: {name}\nmemory: {{ram: {{size: {ram}}}}}")
    (tmp_path / "a.c").write_text("int n = 5; int next(void) { return n++; }")
    with hil.connect(target) as device:
        fw = device.load(tmp_path / "a.c")
        assert fw.next() == 5
        device.memtest("ram")
        assert fw.next() == 5
        with pytest.raises(hil.DeviceFault, match="no RAM there"):
            device.memtest((0x2F000000, 64))
        with pytest.raises(hil.ArgumentError, match="'ram'"):
            device.memtest("flash")
        assert fw.next() == 5
