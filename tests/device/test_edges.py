"""Corners where a handle, a mock or a nested call could give a wrong answer without a word."""

from dataclasses import dataclass

import numpy as np
import pytest

import hil
from tests.behaviour.helpers import FIXTURES

SOURCE, MODULE = FIXTURES / "edges.c", FIXTURES / "edges_module.c"
on_qemu = pytest.mark.parametrize("board", ["qemu-cortex-m3"], indirect=True)


def ints(*values):
    return np.array(values, np.int32)


@pytest.fixture(scope="module", params=["host", "qemu-cortex-m3"])
def board(request):
    with hil.connect(request.param) as device:
        yield device


@pytest.fixture
def fw(board):
    board._controls.begin_test()
    return board.load(SOURCE)


def test_assigning_an_attribute_does_not_pass_for_a_write(board, fw):
    for handle in (fw.node, fw.nodes, board.address_of("node")):
        with pytest.raises(hil.ArgumentError, match=r"x\['value'\] = value"):
            handle.value = 3


def test_a_buffer_of_zeros_is_not_true(fw):
    with pytest.raises(hil.ArgumentError, match="no truth value"):
        bool(fw.zeros)


def test_a_pointer_into_a_buffer_has_its_bounds_and_its_lifetime(board, fw):
    buffer = board.put(ints(1, 2, 3))
    pointer = fw.identity(buffer[1:])
    pointer.write(board.put(ints(8, 9)))
    assert (pointer[-1], pointer.read(2).tolist()) == (1, [8, 9])
    for outside in (lambda: pointer.read(3), lambda: pointer.write([0, 0, 0]), lambda: pointer[-2]):
        with pytest.raises(hil.ArgumentError, match="outside the buffer"):
            outside()
    buffer.free()
    board.put(ints(7, 7, 7))
    with pytest.raises(hil.StaleHandle, match="freed"):
        pointer.read()


def test_a_pointer_in_a_record_ends_with_what_it_points_into(board, fw):
    with board.put(ints(1)) as buffer:
        records = fw.make_node(buffer), fw.make_node(ints(2))
    board.put(ints(3))
    for record in records:
        with pytest.raises(hil.StaleHandle):
            record["next"].read()


def test_a_write_to_overlapping_elements_does_not_vanish(fw):
    windows = np.lib.stride_tricks.sliding_window_view(ints(1, 2, 3), 2, writeable=True)
    with pytest.raises(hil.ArgumentError, match="cannot take the change"):
        fw.copy(windows, ints(9))
    apart = np.zeros((3, 4), np.int32)[::-1, ::2].T
    fw.copy(apart, ints(9))
    assert apart[0, 0] == 9


def test_a_callback_that_c_has_stored_is_never_given_to_another(fw):
    fw.subscribe(0, lambda: -1)
    for n in range(40):  # more than there are stubs
        assert fw.subscribe(1, lambda n=n: n) == n
    assert (fw.fire(0), fw.fire(1)) == (-1, 39)


@pytest.mark.parametrize("board", ["host"], indirect=True)
def test_a_callback_that_c_has_stored_out_of_sight_is_not_mistaken_for_another(fw):
    for n in range(33):  # one more than there are stubs
        assert fw.subscribe_on_heap(n, lambda n=n: n) == n
    with pytest.raises(hil.StaleHandle, match="at most 32 different callables"):
        fw.fire_from_heap(0)


def test_equal_callbacks_are_not_the_same_callback(fw):
    @dataclass
    class Tally:
        count: int = 0

        def __call__(self):
            self.count += 1
            return self.count

    first, second = Tally(), Tally(1)
    assert (fw.subscribe(0, first), fw.subscribe(1, second), fw.fire(1)) == (1, 2, 3)
    assert (first.count, second.count) == (1, 3)
    for slot in range(40):  # more than there are stubs
        fw.subscribe(slot, first.__call__)
    assert first.count == 41


def test_a_write_into_a_const_buffer_has_its_offset_after_c_has_changed_the_buffer(board, fw):
    buffer = board.put(ints(1, 2, 3, 4))
    fw.copy(buffer[1:], ints(9))
    with pytest.raises(hil.MemoryCorruption, match="const argument p, .* at byte offset 8$"):
        fw.scribble(buffer[1:], 2)


def test_damage_that_may_be_older_than_the_call_says_so(board, fw):
    buffer = board.put(ints(1))
    for address in (buffer.address - 1, buffer.address + 3):
        board.write16(address, 0)
        with pytest.raises(hil.MemoryCorruption, match="may be older, .* write from Python, of 2 bytes"):
            fw.add(1, 2)
    with fw.overrun_and_sense.start(buffer) as run:
        run.until("sense")
    with pytest.raises(hil.MemoryCorruption, match="may be older, .* was abandoned"):
        fw.add(1, 2)
    with (
        board.mock("sense", lambda p: fw.add(1, 2)),
        pytest.raises(hil.MemoryCorruption, match="may be older, .* the unfinished call"),
    ):
        fw.overrun_and_sense(buffer)
    fw.add(1, 2)
    board.write32(buffer.address, 5)
    with pytest.raises(hil.MemoryCorruption, match="up to 7$"):
        fw.overrun_and_sense(buffer)


def test_mocks_of_one_function_may_end_in_any_order(board, fw):
    older = board.mock("sense", lambda p: 10)
    older.__enter__()
    with board.mock("sense", lambda p: 20):
        older.__exit__(None, None, None)
        assert fw.relay(ints(1)) == 21
    assert fw.relay(ints(1)) == 2


def test_a_run_stops_at_a_mocked_function(board):
    fw = board.load(SOURCE, cflags="-O0")  # which gives it a prologue
    for where in ("sense", "edges.c:sense", fw.sense):
        with board.mock("sense", lambda p: 10) as mock, fw.relay.start(ints(1)) as run:
            assert (run.until(where).function, mock.calls) == ("sense", [])
            assert run.finish() == 11


def test_what_a_mock_calls_sets_off_no_watchpoint(board, fw):
    with board.mock("sense", lambda p: fw.copy(fw.zeros, ints(5)) or 10), fw.observe.start() as run:
        assert run.until(hil.written("zeros")).function == "observe"
        assert fw.zeros[0] == run.finish() == 11


@on_qemu
@pytest.mark.parametrize(
    "begin", [lambda d: d.budget(instructions=1).__enter__(), lambda d: d.clock().start()]
)
def test_a_budget_or_clock_that_could_not_count_is_refused(board, fw, begin):
    with board.mock("sense", lambda p: begin(board)), pytest.raises(hil.Unsupported, match="itself counted"):
        fw.relay.measure(ints(1))


def test_a_const_buffer_may_be_written_through_a_pointer_beside_it(board, fw):
    buffer = board.put(ints(1, 2))
    fw.copy(board.pointer(buffer.address + 4, "int"), buffer)
    assert buffer.tolist() == [1, 1]


def test_a_dangling_pointer_in_an_array_of_structs(board, fw):
    for nodes in (fw.nodes, board.new("struct node[2]")):
        with pytest.raises(hil.ArgumentError, match=r"list\[1\].next now points into"):
            fw.link_last(nodes, ints(1))


def test_what_a_mock_was_lent_ends_with_the_call(board, fw):
    with board.mock("sense", lambda p: p.read()) as mock:
        results = fw.relay(ints(4)), fw.relay_local(5), fw.relay(board.put(ints(6))), fw.relay(fw.zeros)
    assert results == (5, 6, 7, 1)
    argument, local, buffer, variable = (call[0] for call in mock.calls)
    assert (buffer.read(), variable.read()) == (6, 0)
    for pointer in (argument, local):
        with pytest.raises(hil.StaleHandle, match="call that has ended"):
            pointer.read()


def test_a_mock_that_calls_itself(board, fw):
    with board.mock("sense", fw.sense), pytest.raises(hil.OutOfMemory, match="Does a mock call"):
        fw.relay(ints(1))
    assert fw.relay(ints(1)) == 2


def test_a_load_that_cannot_boot_leaves_the_device_as_it_was(board, fw):
    with pytest.raises(hil.SymbolError, match="ready point"):
        board.load(SOURCE, ready="nowhere")
    assert board.put(ints(1)).tolist() == [1]
    assert fw.add(1, 2) == 3


def test_an_image_in_ram_is_whole_again_in_the_next_test():
    with hil.connect("virtual-nrf52840") as device:
        fw = device.load(SOURCE, ram=True)
        device.write32(device.address_of("answer"), 0)
        device._controls.begin_test()
        assert fw.answer == 42


def test_a_load_does_not_shed_a_mock(board, fw):
    with board.mock("sense", lambda p: 50):
        assert board.load(SOURCE).relay(ints(1)) == 51
        with pytest.raises(hil.StaleHandle, match="load first, then mock"):
            board.load(SOURCE, cflags="-O0")


def test_buffers_come_and_go_in_the_middle_of_a_call(board, fw):
    first, _ = board.put(ints(1)), board.put(ints(2))

    def churn(p):
        first.free()
        with board.alloc(1000, np.uint8) as scratch:
            pass
        assert board.alloc(1000, np.uint8).address == scratch.address  # the call never knew that one
        return sum(board.put(ints(1))[0] for _ in range(20))

    with board.mock("sense", churn):
        assert fw.relay(ints(0)) == 21
    fw.relay(ints(0))
    assert board.read(first.address, 4) == b"\x7f" * 4


def test_abandoning_a_run_ends_the_runs_inside_it(fw):
    with fw.add.start(1, 2):
        inner = fw.add.start(3, 4)
    with fw.add.start(5, 6) as outer, fw.add.start(7, 8) as other:
        with pytest.raises(hil.StaleHandle, match="abandoned"), inner:
            inner.finish()
        assert (other.finish(), outer.finish()) == (15, 11)


def test_an_earlier_tests_module_does_not_take_a_name(board, fw):
    assert board.load_module(MODULE, defines={"STEP": 1}).advance() == 1
    board._controls.begin_test()
    module = board.load_module(MODULE, defines={"STEP": 2})
    assert (board.kernel("advance")(), board.address_of("total").read()) == (2, 2)
    with board.mock("step", lambda: 10):
        assert module.advance() == 12
    with module.advance.start() as run:
        assert run.until("step").function == "step"


def test_a_snapshot_covers_a_module_that_comes_back_later(board, fw):
    module = board.load_module(MODULE, defines={"STEP": 1})
    module.advance()
    board._controls.begin_test()
    snapshot = board.snapshot()
    module.advance()
    assert [(change.symbol, change.before, change.after) for change in snapshot.diff()] == [
        ("total", b"\0", b"\1")
    ]


def test_the_console_shows_a_boot_that_was_still_to_come(board, fw):
    board._controls.begin_test()
    assert "booted" in board.console.text


@on_qemu
def test_a_clock_does_not_count_a_module_coming_back(board, fw):
    module = board.load_module(MODULE, defines={"STEP": 1})
    alone = module.advance.measure().count
    board.reset()
    clock = board.clock().start()
    module.advance()
    assert clock.stop() == alone


@on_qemu
def test_sleep_on_exit_is_off_during_a_call_and_then_put_back(board, fw):
    scr = 0xE000ED10
    board.run_for(0.001)
    board.write32(scr, 2)
    assert fw.sense(board.pointer(scr, "int")) == 0
    board.run_for(0.001)
    assert board.read32(scr) == 2


@on_qemu
def test_a_null_pointer_leads_its_report(fw):
    with pytest.raises(hil.DeviceFault, match=r"crashed: a NULL pointer dereference at 0x0+ \(DACCVIOL, Mem"):
        fw.sense(None)


@on_qemu
def test_a_mocks_own_calls_do_not_count_as_stack(board, fw):
    alone = fw.relay.measure(ints(1)).stack_bytes
    with board.mock("sense", lambda p: fw.deep()):
        assert fw.relay.measure(ints(1)).stack_bytes == alone < 300


@on_qemu
@pytest.mark.parametrize(
    "mistake",
    [
        lambda device, fw: fw[["identity"]],
        lambda device, fw: device.load(SOURCE, ready=["main"]),
        lambda device, fw: fw.zeros[0.5:],
        lambda device, fw: device.address_of("zeros").read(1.5),
        lambda device, fw: device.address_of("zeros")[0:2],
        lambda device, fw: device.alloc(4, "i4,,x"),
        lambda device, fw: device.alloc(4, np.int32, region=["ram"]),
        lambda device, fw: device.trigger_irq("UART0"),
        lambda device, fw: device.run_until("add", when=True),
        lambda device, fw: device.console.write(5),
        lambda device, fw: device.console.write("\udc80"),
        lambda device, fw: device.console.read("5"),
        lambda device, fw: device.console.expect(5),
        lambda device, fw: device.console.expect("never", timeout_s=float("inf")),
        lambda device, fw: device.load(SOURCE, cflags="-DNAME='"),
        lambda device, fw: device.load(SOURCE, include=None),
        lambda device, fw: device.load(SOURCE, mocks=[fw.sense]),
    ],
)
def test_bad_input_is_an_argument_error(board, fw, mistake):
    with pytest.raises(hil.ArgumentError):
        mistake(board, fw)


def test_a_misspelt_setting_is_refused():
    with hil.connect("host") as device, pytest.raises(hil.ArgumentError, match="timeout_s"):
        device.timeout = 3


def test_source_text_is_no_file_name(board):
    with pytest.raises(hil.BuildError, match="there is no file"):
        board.load("int f(void) { return 1; }" * 20)


def test_a_name_that_is_no_text(board, fw):
    with pytest.raises(hil.SymbolError, match="is a string"):
        board.kernel(None, "int(int)")


def test_messages_name_the_sources_and_not_the_cache(board, fw):
    with pytest.raises(hil.SymbolError, match="^edges.c has no"):
        fw["no_such_name"]
    with pytest.raises(hil.BuildError, match="edges.c is not linked"):
        board.attach(SOURCE)


def test_a_struct_of_gigabytes_is_refused_before_it_is_made(board, tmp_path):
    source = tmp_path / "huge.c"
    source.write_text(
        "struct huge { char bytes[1 << 30]; };"
        "int peek(struct huge *h) { return h->bytes[0]; }"
        "struct huge copy(struct huge *h) { return *h; }"
    )
    fw = board.load(source)
    for call in (lambda: fw.peek({"bytes": b""}), lambda: fw.copy(None)):
        with pytest.raises(hil.OutOfMemory, match="at most 256 MiB"):
            call()


def test_a_good_call_clears_an_earlier_suspect(board, fw):
    buffer = board.put(ints(1))
    fw.add(1, 2)
    board.write8(buffer.address + 4, board.read8(buffer.address + 4))  # on the guard, and harmless
    fw.add(1, 2)
    with pytest.raises(hil.MemoryCorruption, match="up to 7$"):
        fw.overrun_and_sense(buffer)
