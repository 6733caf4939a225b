"""What hil knows about QEMU's machines. Any other Cortex-M machine works too, without `run_for`."""

from __future__ import annotations

from dataclasses import dataclass, replace

from hil.arch import cortex_m
from hil.arch.counters import Counter
from hil.backends.qemu import register_maps, timers
from hil.backends.qemu.timers import CmsdkTimer, CmsdkWatchdog, Period, SpareTimer
from hil.target.model import Region

ICOUNT_SHIFT = 7
INSTRUCTION_NS = 1 << ICOUNT_SHIFT
_FASTEST_HZ = 200_000_000  # of any machine's SysTick
_SLOW_HZ = 32_000


@dataclass(frozen=True)
class Machine:
    counter: Counter
    #: The one region that `-machine memory-backend` replaces.
    shareable: Region | None = None
    #: The timers that can end a run, the one that firmware is least likely to use first.
    spare_timers: tuple[SpareTimer, ...] = ()
    #: The periodic timers, apart from SysTick.
    other_periods: tuple[Period, ...] = ()
    #: The ranges where its devices have no register. Known only for the built-in targets' machines.
    gaps: tuple[Region, ...] = ()
    #: All that must be written to start one of its timers or to reset it. Empty where that is not known.
    timer_and_reset_registers: tuple[Region, ...] = ()
    #: With TrustZone it has a SysTick for each state.
    has_trustzone: bool = False

    @property
    def periods(self) -> tuple[Period, ...]:
        hz = self.counter.systick_hz or _FASTEST_HZ
        aliases = (0, cortex_m.NON_SECURE_ALIAS) if self.has_trustzone else (0,)
        return *(timers.systick(hz, alias) for alias in aliases), *self.other_periods

    @property
    def meter_reloads(self) -> dict[int, int]:
        """What the runtime's meter writes to a reload register as it begins to count, by address."""
        timer, systick = self.counter.timer, self.counter.systick_hz
        reloads = {timer + CmsdkTimer.RELOAD: 0xFFFFFFFF} if timer else {}
        return reloads | ({cortex_m.SYST_RVR: 0xFFFFFF} if systick and self.counter.watchdog else {})


_PLAIN = Counter("instructions", instruction_ns=INSTRUCTION_NS)


def _cmsdk(timer: int, watchdog: int, clock_hz: int) -> Counter:
    return replace(
        _PLAIN, timer=timer, timer_hz=clock_hz, systick_hz=clock_hz, watchdog=watchdog, watchdog_hz=clock_hz
    )


def _shareable(origin: int, size: int = 16 << 20) -> Region:
    return Region("spare RAM", origin, size)


def _with_system_registers(*spans: tuple[int, int]) -> tuple[Region, ...]:
    """The spans, SysTick and AIRCR. Secure code has a second address for the last two."""
    system = (0xE000E010, 12), (0xE002E010, 12), (0xE000ED0C, 4), (0xE002ED0C, 4)
    return tuple(Region("registers", origin, size) for origin, size in (*system, *spans))


def _with_secure_alias(*spans: tuple[int, int]) -> list[tuple[int, int]]:
    return [(origin | alias, size) for origin, size in spans for alias in (0, 0x10000000)]


def _with_bit_band(*periods: Period) -> tuple[Period, ...]:
    return tuple(replace(period, has_bit_band=True) for period in periods)


def _mps2(spare_ram: int) -> Machine:
    hz = 25_000_000
    spare = CmsdkWatchdog(0x40008000, hz), CmsdkTimer(0x40001000, hz), CmsdkTimer(0x40000000, hz)
    periods = _with_bit_band(*(timer.period for timer in spare), *timers.dual_timer(0x40002000, hz))
    bit_band = (0x42000000, 32 * 0x3000), (0x42100000, 32 * 0x1000)
    registers = _with_system_registers((0x40000000, 0x3000), (0x40008000, 0x1000), *bit_band)
    counter = _cmsdk(0x40001000, 0x40008000, hz)
    return Machine(counter, _shareable(spare_ram), spare, periods, register_maps.MPS2, registers)


def _sse200(hz: int) -> Machine:
    spare = CmsdkWatchdog(0x50081000, hz), CmsdkWatchdog(0x5002E000, _SLOW_HZ)
    periods = [timer.period for timer in (*spare, CmsdkWatchdog(0x40081000, hz))]
    for base in (0x50000000, 0x40000000):  # Secure code may use either address
        periods += [CmsdkTimer(base, hz).period, CmsdkTimer(base + 0x1000, hz).period]
        periods += [CmsdkTimer(base + 0x2F000, _SLOW_HZ).period, *timers.dual_timer(base + 0x2000, hz)]
    spans = _with_secure_alias((0x40000000, 0x3000), (0x4002E000, 0x2000), (0x40081000, 0x1000))
    registers = _with_system_registers((0x50021108, 4), *spans)  # the first is SWRESET
    return Machine(_PLAIN, None, spare, tuple(periods), (), registers, has_trustzone=True)


def _an505() -> Machine:
    hz = 20_000_000
    counter = _cmsdk(0x50001000, 0x50081000, hz)
    return replace(_sse200(hz), counter=counter, shareable=_shareable(0x80000000), gaps=register_maps.AN505)


def _an547() -> Machine:
    counter = replace(_PLAIN, systick_hz=32_000_000, watchdog=0x5802E000, watchdog_hz=_SLOW_HZ)
    spare = CmsdkWatchdog(0x5802E000, _SLOW_HZ), CmsdkTimer(0x5802F000, _SLOW_HZ, protected="s32ktimer")
    system_counter = 0x58100000, 0x1000  # the system timers and watchdogs all count by it
    bases = [base + 0x1000 * index for base in (0x58000000, 0x48000000) for index in range(4)]
    periods = *(timer.period for timer in spare), *timers.system_timers(system_counter[0], bases, 32_000_000)
    swreset = 0x58021108, 4
    registers = _with_system_registers(swreset, system_counter, *_with_secure_alias((0x4802E000, 0x2000)))
    shareable = _shareable(0x60000000, 2 << 30)
    return Machine(counter, shareable, spare, periods, register_maps.AN547, registers, has_trustzone=True)


def _stellaris(count: int) -> Machine:
    spare = [timers.StellarisTimer(0x40030000 + 0x1000 * index, _FASTEST_HZ) for index in range(count)]
    periods = _with_bit_band(*(it.period for it in spare), CmsdkWatchdog(0x40000000, _FASTEST_HZ).period)
    return Machine(_PLAIN, None, tuple(reversed(spare)), periods)


_STM32 = Machine(_PLAIN, None, tuple(map(timers.Stm32Timer, range(0x40000C00, 0x3FFFFFFF, -0x400))))

_MACHINES = {
    "microbit": Machine(
        replace(_PLAIN, systick_hz=16_000_000),
        spare_timers=tuple(map(timers.Nrf51Timer, (0x4000A000, 0x40009000, 0x40008000))),
        gaps=register_maps.MICROBIT,
        timer_and_reset_registers=_with_system_registers((0x40008000, 0x3000)),
    ),
    "mps2-an385": _mps2(0x21000000),
    "mps2-an386": _mps2(0x21000000),
    "mps2-an500": _mps2(0x60000000),
    "mps2-an505": _an505(),
    "mps2-an511": replace(_mps2(0x21000000), counter=_PLAIN, shareable=None, gaps=()),
    "mps2-an521": _sse200(20_000_000),
    "mps3-an524": _sse200(32_000_000),
    "mps3-an547": _an547(),
    **dict.fromkeys(("musca-a", "musca-b1"), _sse200(40_000_000)),
    "lm3s811evb": _stellaris(3),
    "lm3s6965evb": _stellaris(4),
    **dict.fromkeys(("netduino2", "netduinoplus2", "olimex-stm32-h405"), _STM32),
}


def find_machine(name: str) -> Machine:
    return _MACHINES.get(name, Machine(_PLAIN))
