"""`run_for` in QEMU's virtual time. The expected counts come from the clocks in the machines' data sheets."""

import contextlib
import functools
import re
import subprocess
import time

import pytest

import hil
from tests.backends.remote_helpers import SOURCE

SYSTICK, CMSDK_TIMER, CMSDK_WATCHDOG, NRF51_TIMER, STM32_TIMER, STELLARIS_TIMER, SSE_TIMER = range(1, 8)
DUAL_TIMER, FREE_DUAL_TIMER, BIT_BAND_TIMER = range(8, 11)
OWN = {  # cpu, flash, RAM
    "netduinoplus2": ("cortex-m4", 0x08000000, 0x20000000),
    "lm3s6965evb": ("cortex-m3", 0, 0x20000000),
    "mps2-an521": ("cortex-m33", 0x10000000, 0x38000000),
    "stm32vldiscovery": ("cortex-m3", 0x08000000, 0x20000000),
}
CLOCKS_HZ = {
    "qemu-cortex-m0": 16_000_000,
    "qemu-cortex-m3": 25_000_000,
    "qemu-cortex-m33": 20_000_000,
    "qemu-cortex-m55": 32_000_000,
    "netduinoplus2": 168_000_000,
    "lm3s6965evb": 12_500_000,
}
WATCHDOGS = {
    "qemu-cortex-m3": (0x40008000, 25_000_000),
    "qemu-cortex-m33": (0x50081000, 20_000_000),
    "qemu-cortex-m55": (0x5802E000, 32_000),
}
M3 = "qemu-cortex-m3"
LOGGING_M3 = "logging"


@pytest.fixture(scope="module")
def boot(tmp_path_factory):
    """Gives the device and its firmware, stopped at `main` with these variables set."""
    folder = tmp_path_factory.mktemp("timers")

    @functools.cache
    def connect(name):
        path = folder / f"{name}.yaml"
        if name == LOGGING_M3:
            path.write_text(f"extends: {M3}\nqemu: {{args: [-d, unimp]}}\n")
        elif name in OWN:
            cpu, flash, ram = OWN[name]
            memory = f"{{flash: {{origin: {flash:#x}, size: 128K}}, ram: {{origin: {ram:#x}, size: 8K}}}}"
            path.write_text(f"backend: qemu\ncpu: {cpu}\nmemory: {memory}\nqemu: {{machine: {name}}}\n")
        return devices.enter_context(hil.connect(path if path.exists() else name))

    @functools.cache
    def link(flash, ram):
        script, elf = folder / "link.ld", folder / f"{flash:x}-{ram:x}.elf"
        script.write_text(
            f"SECTIONS {{ .text {flash:#x} : {{ *(.vectors) *(.text*) }} stack_top = {ram + 2048:#x};"
            f" .bss {ram:#x} : {{ bss_start = .; *(.bss*) bss_end = .; }} }}"
        )
        flags = ["-mcpu=cortex-m0", "-O1", "-g", "-nostdlib", "-eboot", f"-T{script}", "-o", elf]
        subprocess.run(["arm-none-eabi-gcc", *flags, SOURCE.with_name("timers.c")], check=True)
        return elf

    def boot(name, *timers, **variables):
        device = connect(name)
        fw = device.load(link(*(device.target.memory[region].origin for region in ("flash", "ram"))))
        for variable, timer in zip(("first", "second"), timers, strict=False):
            for index, value in enumerate(timer):
                device.write32(device.address_of(variable) + 4 * index, value)
        for variable, value in variables.items():
            setattr(fw, variable, value)
        return device, fw

    with contextlib.ExitStack() as devices:
        yield boot


def systick(name, hz):
    return SYSTICK, 0, CLOCKS_HZ[name] // hz


def about(count):
    """A run may begin and end anywhere in a period."""
    return pytest.approx(count, abs=1)


@contextlib.contextmanager
def right_or_refused(device, match="lost interrupts .* QEMU 10 or later"):
    """Before QEMU 10 the block may be refused: a halt by the wall clock can let hil catch up in time."""
    is_old = int(re.search(r"QEMU (\d+)", device._current.connection.backend.description)[1]) < 10
    try:
        yield
    except hil.Unsupported as refusal:
        if not (is_old and re.search(match, str(refusal))):
            raise


@pytest.mark.parametrize("sleeps", [0, 1])
@pytest.mark.parametrize("name", CLOCKS_HZ)
def test_every_tick_is_taken(boot, name, sleeps):
    device, fw = boot(name, systick(name, 1000), sleeps=sleeps)
    device.run_for(1.2)  # it starts the timer
    assert fw.ticks == about(1200)
    device.run_for(1.1)
    assert fw.ticks == about(2300)


@pytest.mark.parametrize(("hz", "duration_s"), [(2, 600), (20_000, 0.06), (100_000, 0.02)])
def test_at_any_rate(boot, hz, duration_s):
    device, fw = boot(M3, systick(M3, hz), sleeps=1)
    device.run_for(duration_s)
    assert fw.ticks == about(hz * duration_s)


@pytest.mark.parametrize(
    ("name", "sleeps"), [(M3, 0), (M3, 1), ("qemu-cortex-m0", 1), ("qemu-cortex-m55", 0)]
)
def test_short_runs_add_up(boot, name, sleeps):
    device, fw = boot(name, systick(name, 50_000), sleeps=sleeps)
    for _ in range(40):
        device.run_for(25e-6)
        device._current.connection.backend.read_registers(
            ["primask", "control"]
        )  # these run instructions of ours
    assert fw.ticks == about(50)


def test_the_end_of_a_run_does_not_wake_a_tickless_kernel(boot):
    device, fw = boot(M3, systick(M3, 1000), sleeps=2)
    for _ in range(8):
        device.run_for(0.0003)
    assert (fw.ticks, fw.wakings) == (2, 2)


def test_a_timer_that_starts_late(boot):
    device, fw = boot(M3, systick(M3, 1000), sleeps=1, delay=1_000_000)
    device.run_for(2.256)  # two instructions a loop, of 128 ns each
    assert fw.ticks == about(2000)


def test_a_timer_that_is_set_anew_at_every_tick(boot):
    device, fw = boot(M3, systick(M3, 10_000), sleeps=1, rewrites=1)
    device.run_for(0.15)
    assert fw.ticks == about(1500)


@pytest.mark.parametrize(
    ("name", "timer", "ticks"),
    [
        (M3, (CMSDK_TIMER, 0x40001000, 2500), 1500),
        ("qemu-cortex-m33", (CMSDK_TIMER, 0x50000000, 2000), 1500),
        ("mps2-an521", (CMSDK_TIMER, 0x50000000, 2000), 1500),
        ("qemu-cortex-m55", (SSE_TIMER, 0x58000000, 32_000), 150),
        ("lm3s6965evb", (STELLARIS_TIMER, 0x40030000, 12_500), 150),
        ("qemu-cortex-m0", (NRF51_TIMER, 0x4000A000, 1000), 150),  # which hil has borrowed by then
    ],
)
def test_a_timer_of_the_machine(boot, name, timer, ticks):
    device, fw = boot(name, timer, sleeps=1)
    device.run_for(0.15)
    assert fw.ticks == about(ticks)


@pytest.mark.parametrize("name", WATCHDOGS)
def test_firmware_that_feeds_the_watchdog(boot, name):
    base, hz = WATCHDOGS[name]
    device, fw = boot(name, systick(name, 1000), (CMSDK_WATCHDOG, base, hz * 3 // 2000), sleeps=1)
    for runs in (1, 2):
        device.run_for(0.1)
        assert fw.ticks == about(100 * runs)


def test_two_timers_keep_in_step_outside_a_timed_run(boot):
    device, fw = boot(M3, systick(M3, 1000), (CMSDK_TIMER, 0x40000000, 25_000_000 // 10), sleeps=1)
    device.run_until("started")
    device.run_until(hil.written("other_ticks"))
    assert fw.ticks == about(100)


@pytest.mark.parametrize(
    ("name", "timer", "hz", "rewrites"),
    [
        *((name, systick(name, 1000), 1000, 0) for name in (M3, "qemu-cortex-m0", "qemu-cortex-m55")),
        (M3, systick(M3, 20), 20, 0),
        (M3, systick(M3, 50_000), 50_000, 0),
        (M3, systick(M3, 1000), 1000, 1),
        (M3, (CMSDK_TIMER, 0x40000000, 500), 50_000, 0),
        (M3, (CMSDK_TIMER, 0x40001000, 25_000), 1000, 0),
        (M3, (CMSDK_TIMER, 0x40001000, 500), 50_000, 0),
        (M3, (FREE_DUAL_TIMER, 0x40002000, 0), 25e6 / 0x10000, 0),
        (M3, (BIT_BAND_TIMER, 0x40000000, 25_000), 1000, 0),
        ("qemu-cortex-m0", (NRF51_TIMER, 0x40008000, 1000), 1000, 0),
        ("qemu-cortex-m55", (SSE_TIMER, 0x58000000, 32_000), 1000, 0),
        ("lm3s6965evb", (STELLARIS_TIMER, 0x40030000, 12_500), 1000, 0),
        ("mps2-an521", (CMSDK_TIMER, 0x50000000, 20_000), 1000, 0),
    ],
)
def test_a_lone_timer_keeps_in_step_with_the_time_since_reset(boot, name, timer, hz, rewrites):
    device, _ = boot(name, timer, sleeps=1, rewrites=rewrites, last_tick=200)
    device.run_until("reached")
    assert device.time_s == pytest.approx(200 / hz, abs=5 / hz + 3e-4)  # each stop may take a period


@pytest.mark.parametrize(
    ("first", "second", "counted", "hz"),
    [
        (systick(M3, 2), (CMSDK_TIMER, 0x40000000, 5000), "other_ticks", 5000),
        ((CMSDK_WATCHDOG, 0x40008000, 25_000_000), systick(M3, 5000), "ticks", 5000),
    ],
)
def test_a_timer_that_starts_beside_a_slow_one_costs_that_no_period(boot, first, second, counted, hz):
    device, fw = boot(M3, first, second, sleeps=1, last_tick=200)
    device.run_until("reached")
    assert fw[counted] == 200
    assert device.time_s == pytest.approx(200 / hz, abs=0.021)  # two stops, of 10 ms at most


@pytest.mark.parametrize(
    ("timers", "false_starts"),
    [
        ([(CMSDK_TIMER, 0x40000000, 500)], 50),
        ([(CMSDK_WATCHDOG, 0x40008000, 25_000_000), systick(M3, 50_000)], 0),
    ],
)
def test_a_quick_timer_is_followed_after_writes_to_another(boot, timers, false_starts):
    device, _ = boot(M3, *timers, sleeps=1, false_starts=false_starts, last_tick=2000)
    device.run_until("reached")
    assert device.time_s == pytest.approx(2000 / 50_000, abs=0.011)


def test_a_quick_timer_that_cannot_be_followed_is_right_or_refused(boot):
    device, _ = boot(M3, systick(M3, 1000), sleeps=1, rewrites=1, later_period=500, last_tick=2010)
    with right_or_refused(device, r"lost interrupts .* 0xe000e014.* QEMU 10 or later"):
        device.run_until("reached")
        assert device.time_s == pytest.approx(10 / 1000 + 2000 / 50_000, abs=0.005)

    device, fw = boot(M3, systick(M3, 50_000), false_starts=50)  # a core that stays awake loses none
    device.run_until(hil.written("ticks"))
    assert fw.ticks == 1


@pytest.mark.parametrize(
    ("name", "kind", "base"),
    [
        ("qemu-cortex-m0", SYSTICK, 0),
        ("qemu-cortex-m33", SYSTICK, 0),
        ("lm3s6965evb", SYSTICK, 0),
        (M3, CMSDK_TIMER, 0x40000000),
        (M3, DUAL_TIMER, 0x40002020),
        ("qemu-cortex-m33", DUAL_TIMER, 0x50002000),
        ("qemu-cortex-m55", SSE_TIMER, 0x58000000),
        ("lm3s6965evb", STELLARIS_TIMER, 0x40030000),
    ],
)
def test_a_timer_that_is_quick_only_for_a_while_is_right_or_refused(boot, name, kind, base):
    hz = CLOCKS_HZ[name]
    burst = {"rewrites": 1, "later_period": hz // 25_000, "later_ticks": 500}
    device, _ = boot(name, (kind, base, hz // 500), sleeps=1, last_tick=520, **burst)
    with right_or_refused(device):
        device.run_until("reached")
        assert device.time_s == pytest.approx(20 / 500 + 500 / 25_000, abs=0.01)


#: 10 ticks of 10 ms, 2,000 of 20 us, and more of 10 ms.
BURST = {"rewrites": 1, "later_period": 500, "later_ticks": 2000}


def run_for(device, fw):
    device.run_for(0.2)


def call(device, fw):
    fw.sleep_until(2011)


def sleep_while_running(device, fw):
    with device.running():
        time.sleep(0.2)


def record(device, fw):
    with device.record("ticks", every_s=0.2):
        device.run_for(0.2)


def wait_for_output(device, fw):
    while fw.ticks < 2011:
        with contextlib.suppress(hil.DeviceTimeout):
            device.console.expect("never", timeout_s=0.2)


@pytest.mark.parametrize("run", [run_for, call, sleep_while_running, record, wait_for_output])
@pytest.mark.parametrize("name", [M3, LOGGING_M3])
def test_no_tick_is_lost_unseen_however_the_firmware_runs(boot, name, run):
    device, fw = boot(name, systick(M3, 100), sleeps=1, **BURST)
    with right_or_refused(device, "qemu.args" if name == LOGGING_M3 else "0xe000e014"):
        run(device, fw)
        quick = min(max(fw.ticks - 10, 0), 2000)
        assert device.time_s == pytest.approx((fw.ticks - quick) / 100 + quick / 50_000, abs=0.025)


def test_a_timer_that_is_set_once_needs_no_log(boot):
    device, fw = boot(LOGGING_M3, systick(M3, 50_000), sleeps=1)
    device.run_for(0.012)
    assert fw.ticks == about(600)


@pytest.mark.parametrize("name", [M3, LOGGING_M3])
def test_a_core_that_stays_awake_may_overrun_a_timer(boot, name):
    _, fw = boot(name, systick(M3, 1000), rewrites=1, later_period=500, later_ticks=10)
    fw.overrun()
    assert fw.ticks == 30


@pytest.mark.parametrize("name", [M3, "qemu-cortex-m33", "netduinoplus2"])
def test_a_restarted_systick_counts_the_rest_before_its_next_period(boot, name):
    _, fw = boot(name)
    for rest in range(5000, 5012):  # more often than hil watches a timer
        assert fw.restart(rest, 100_000) == pytest.approx(rest, abs=200)


def test_a_short_rest_of_a_tick_is_no_loss(boot):
    _, fw = boot(M3)
    fw.restart_often(60)
    assert fw.ticks == 120


@pytest.mark.parametrize("name", WATCHDOGS)
def test_a_watchdog_has_its_reset_value(boot, name):
    base, _ = WATCHDOGS[name]
    device, fw = boot(name)
    assert fw.peek(base) == 0xFFFFFFFF
    assert device.time_s < 0.01
    device, _ = boot(name)
    assert device.read32(base) == 0xFFFFFFFF


def test_a_watchdog_that_is_enabled_without_a_load_counts_from_its_reset_value(boot):
    base, hz = WATCHDOGS[M3]
    device, _ = boot(M3, (CMSDK_WATCHDOG, base, 0), sleeps=1)
    device.run_for(0.1)
    assert 0xFFFFFFFF - device.read32(base + 4) == pytest.approx(hz * 0.1, rel=0.01)


@pytest.mark.parametrize(("secure_hz", "non_secure_hz"), [(1000, 200), (200, 1000)])
def test_both_systicks_of_trustzone_keep_time(boot, secure_hz, non_secure_hz):
    name = "qemu-cortex-m33"
    period = CLOCKS_HZ[name] // non_secure_hz
    device, _ = boot(name, systick(name, secure_hz), non_secure_period=period, last_tick=secure_hz // 2)
    device.run_until("started")
    for _ in range(3):  # which stops it in the Secure state, with the other SysTick running
        device.run_until(hil.written("ticks"))
    device.run_until("reached")
    assert device.time_s == pytest.approx(0.5, abs=0.02)
    assert device.read32(0x00200100) == pytest.approx(non_secure_hz / 2, rel=0.04)


@pytest.mark.parametrize("is_unprivileged", [False, True])
def test_a_run_may_end_in_non_secure_code(boot, is_unprivileged):
    name, count, spare = "qemu-cortex-m33", 0x00200100, 0x00200104
    period = CLOCKS_HZ[name] // 1000 + is_unprivileged  # an odd one has the firmware give up its privilege
    device, fw = boot(name, systick(name, 100), non_secure_period=period)
    device.run_until("started")
    device.write32(spare, 1234)
    for run in (1, 2):
        device.run_for(0.05)
        assert (device.read32(count), fw.ticks) == (about(50 * run), about(5 * run))
        assert device.read32(spare) == 1233 + run
        device.write32(spare, 1235)


def test_a_look_at_non_secure_memory_does_not_alarm_its_controller(boot):
    name, code, interrupt_status = "qemu-cortex-m33", 0x00201000, 0x58007020
    device, _ = boot(name, systick(name, 1000), non_secure_period=20_000, last_tick=5)
    device.run_until("reached")
    peek = device._current.connection.backend.capabilities.peek
    assert peek(code + 2, 22) == device.read(code + 2, 22) != bytes(22)
    assert device.read32(interrupt_status) == 0


def test_a_background_load_is_followed(boot):
    device, _ = boot(
        M3, (DUAL_TIMER, 0x40002000, 25_000), sleeps=1, rewrites=1, later_period=5000, last_tick=210
    )
    device.run_until("reached")
    assert device.time_s == pytest.approx(10 / 1000 + 200 / 5000, abs=0.005)


def test_a_rewritten_timer_is_judged_by_the_rate_that_the_core_has(boot):
    """At the fastest rate of that machine, the later period would be shorter than the pace."""
    name = "lm3s6965evb"
    device, _ = boot(name, systick(name, 100), sleeps=1, rewrites=1, later_period=2500, last_tick=510)
    device.run_until("reached")
    assert device.time_s == pytest.approx(10 / 100 + 500 / 5000, abs=0.011)


def test_an_stm32_timer_is_refused_and_leaves_nothing_to_the_next_boot(boot):
    name = "netduinoplus2"
    device, _ = boot(name, (STM32_TIMER, 0x40000000, 0x10000000), sleeps=1)
    with pytest.raises(hil.Unsupported, match=r"0x40000000.* 1 GHz.* sim-stm32f429"):
        device.run_for(0.01)
    device, _ = boot(name, systick(name, 1000), sleeps=1, last_tick=20)
    device.run_until("reached")
    assert device.time_s == pytest.approx(0.02, abs=0.005)


def test_a_reset_stops_a_stellaris_timer(boot):
    device, _ = boot("lm3s6965evb", (STELLARIS_TIMER, 0x40030000, 12_500))
    device.run_until("started")
    device, fw = boot("lm3s6965evb")
    device.run_for(0.01)
    assert fw.ticks == 0


def test_a_machine_with_no_timer_to_spare_says_so(boot):
    device, _ = boot("stm32vldiscovery")
    with pytest.raises(hil.Unsupported, match=r"stm32vldiscovery has no timer .* `qemu: \{icount: false\}`"):
        device.run_for(0.01)
