"""TIM2 of QEMU's STM32. The expected values are those of the reference manual, RM0090, section 18."""

import subprocess
import time

import pytest

import hil
from tests.backends.remote_helpers import SOURCE
from tests.backends.test_qemu_time import right_or_refused

TIM2, CR1, DIER, SR, EGR, CNT, PSC = 0x40000000, 0x00, 0x0C, 0x10, 0x14, 0x24, 0x28
UPDATE, COMPARE, ONE_PULSE = 1, 2, 8
MILLISECOND = 168_000  # of SysTick
TARGET = """backend: qemu
cpu: cortex-m4
memory: {flash: {origin: 0x08000000, size: 1M}, ram: {origin: 0x20000000, size: 128K}}
qemu: {machine: netduinoplus2}
"""
LAYOUT = """SECTIONS {
    .text 0x08000000 : { *(.vectors) *(.text*) } stack_top = 0x20000800; .bss 0x20000000 : { *(.bss*) }
}"""


@pytest.fixture(scope="module")
def board(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stm32")
    (folder / "stm32.yaml").write_text(TARGET)
    (folder / "link.ld").write_text(LAYOUT)
    flags = [
        "-mcpu=cortex-m4",
        "-O1",
        "-g",
        "-Wall",
        "-Wextra",
        "-Werror",
        "-nostdlib",
        "-eboot",
        "-Tlink.ld",
    ]
    subprocess.run(["arm-none-eabi-gcc", *flags, SOURCE.with_name("stm32_timer.c")], cwd=folder, check=True)
    with hil.connect(folder / "stm32.yaml") as device:
        yield device, folder / "a.out"


@pytest.fixture
def dev(board):
    return board[0]


@pytest.fixture
def fw(board):
    return board[0].load(board[1])


def refused(what):
    return pytest.raises(hil.Unsupported, match=f"{what} .*TIM2 at 0x40000000.* sim-stm32f429, mock")


def test_a_timer_can_be_set_up(dev, fw):
    assert fw.set_up(16, 1000) == 0xFFFFFFFF
    assert [dev.read32(TIM2 + at) for at in (CR1, DIER, EGR, PSC)] == [0, 0, 0, 15]
    assert fw.status() == fw.update_flag() == UPDATE


@pytest.mark.parametrize(
    ("register", "look"),
    [
        ("CNT", lambda dev, fw: fw.count()),
        ("CNT", lambda dev, fw: dev.read32(TIM2 + CNT)),
        ("SR", lambda dev, fw: fw.status()),
        ("SR", lambda dev, fw: fw.update_flag()),
        ("SR", lambda dev, fw: dev.read32(TIM2 + SR)),
    ],
)
def test_a_look_at_a_running_timer_is_refused(dev, fw, register, look):
    dev.run_until("idle")
    with refused(f"cannot read {register}"):
        look(dev, fw)


def test_the_count_of_a_stopped_timer_is_refused(fw):
    with refused("cannot read CNT"):
        fw.count()


def start_from_the_test(dev, fw):
    for register, value in ((SR, 0), (DIER, UPDATE), (CR1, 1)):
        dev.write32(TIM2 + register, value)


@pytest.mark.parametrize(
    "start",
    [
        lambda dev, fw: fw.start(UPDATE, 0),
        lambda dev, fw: fw.start(COMPARE, 0),
        lambda dev, fw: fw.start(0, ONE_PULSE),
        lambda dev, fw: fw.start_by_bit_band(),
        start_from_the_test,
    ],
)
def test_a_call_that_lasts_until_an_event_is_refused(dev, fw, start):
    fw.set_up(84, 10_000)
    fw.start_systick(MILLISECOND)
    with refused("relies on"):
        start(dev, fw)
        fw.updates_in(11)


def sleep_while_running(dev):
    with dev.running():
        time.sleep(0.05)


@pytest.mark.parametrize(
    "run",
    [
        lambda dev: dev.run_until(hil.written("updates")),
        lambda dev: dev.console.expect("never"),
        lambda dev: dev.wait_until(lambda: False),
        sleep_while_running,
    ],
)
def test_a_run_that_lasts_until_an_interrupt_is_refused(dev, fw, run):
    fw.boots_with_interrupts = UPDATE
    for _ in range(2):
        with refused("relies on"):
            run(dev)


def test_all_works_before_the_first_interrupt(dev, fw):
    fw.boots_with_interrupts = UPDATE  # which comes after 19 ms at the soonest
    dev.run_until("idle")
    fw.start_systick(MILLISECOND)
    assert [fw.add(n, 1) for n in range(50)] == list(range(1, 51))
    assert fw.updates_in(10) == 0
    fw.stop()
    assert fw.updates_in(100) == 0
    assert dev.time_s == pytest.approx(0.112, abs=0.003)


def test_a_timer_that_nothing_looks_at_is_no_hindrance(dev, fw):
    dev.run_until("idle")
    assert dev.time_s < 0.001
    fw.start_systick(MILLISECOND)
    dev.run_for(0.3)
    assert fw.ticks == pytest.approx(300, abs=1)
    assert [fw.add(n, 1) for n in range(1000)] == list(range(1, 1001))


@pytest.mark.parametrize(("retunes", "least_share"), [(1, 0.95), (2, 0.5)])
def test_a_timer_that_a_quick_handler_keeps_setting_leaves_the_firmware_its_time(
    dev, fw, retunes, least_share
):
    dev.run_until("idle")
    fw.start_systick(MILLISECOND // 10)
    undisturbed = fw.turns_in(20)
    fw.retunes, fw.last_retune = retunes, 200
    fw.turns_in(20)
    assert fw.turns_in(20) > least_share * undisturbed
    assert fw.retunes == retunes, "the handler has starved the call"
    with refused("relies on"):
        fw.start(UPDATE, 0)
        fw.updates_in(1)


@pytest.mark.parametrize("hz", [1000, 10_000, 50_000])
@pytest.mark.parametrize("is_timed", [False, True])
def test_a_handler_that_restarts_a_timer_loses_no_tick_at_first(dev, fw, hz, is_timed):
    dev.run_until("idle")
    fw.start_systick(1000 * MILLISECOND // hz)
    fw.turns_in(1)
    fw.retunes, fw.last_retune = 2, fw.ticks + 10
    began_s, ticks = dev.time_s, fw.ticks
    if is_timed:
        dev.run_for(30 / hz)
    else:
        fw.turns_in(12)
    assert fw.ticks - ticks == pytest.approx((dev.time_s - began_s) * hz, abs=1)


def test_a_handler_that_is_too_quick_for_any_stop_is_refused(dev, fw):
    dev.run_until("idle")
    fw.start_systick(MILLISECOND // 100)
    fw.retunes, began_s = 2, dev.time_s
    with right_or_refused(dev, "may have lost interrupts .* sim-stm32f429"):
        fw.turns_in(12)
        assert fw.ticks == pytest.approx((dev.time_s - began_s) * 100_000, abs=1)


def test_a_handler_that_restarts_a_timer_loses_no_tick_of_a_long_run(dev, fw):
    dev.run_until("idle")
    fw.start_systick(MILLISECOND)
    fw.retunes, fw.last_retune = 2, 80
    dev.run_for(1)
    assert fw.ticks == pytest.approx(1000, abs=1)


def test_an_interrupt_that_is_due_just_after_the_last_call_is_not_held_against_the_next_boot(board):
    device, elf = board
    outcomes = set()
    for period in range(300, 12_000, 300):
        fw = device.load(elf)
        fw.set_up(1, period)
        try:
            fw.start(UPDATE, 0)
            outcomes.add(fw.add(1, 2))
        except hil.Unsupported:
            outcomes.add("refused")
    assert outcomes == {"refused", 3}
