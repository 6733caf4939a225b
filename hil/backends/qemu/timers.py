"""The machines' timers, as QEMU models them: how to borrow one, and how to see that one is in use."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from hil.arch import cortex_m
from hil.backends.gdbremote.breakpoints import ServerBreakpoints, Watch
from hil.backends.qemu.channels import Qmp
from hil.target.model import Region

Writes = Sequence[tuple[int, int]]  # (offset, value)
Read = Callable[[int], int]

_STELLARIS_RCC, _STELLARIS_RCC2 = 0x400FE060, 0x400FE070


@dataclass(frozen=True)
class Period:
    """A timer whose interrupt repeats every `reload` ticks, as against one that compares."""

    reload: int
    control: int | None  # None where a read would change it: the timer then counts as running
    enable: int  # bits of `control`
    interrupts: int
    hz: int  # the fastest that it may count
    #: Before QEMU 10 it counts as soon as it has a reload value.
    counts_disabled: bool = False
    #: How many ticks a period has beyond `reload`.
    extra_ticks: int = 1
    #: Whether `control` has a bit-band alias, through which no watchpoint on it sees a write.
    has_bit_band: bool = False

    @property
    def reloads(self) -> tuple[int, ...]:
        """The registers that set the reload value."""
        return (self.reload,)

    @property
    def reload_watches(self) -> frozenset[Watch]:
        return frozenset(Watch(at, 4) for at in self.reloads)

    @property
    def control_watches(self) -> frozenset[Watch]:
        if self.control is None:
            return frozenset()
        alias = [Watch(bit_band_alias(self.control), 4 * 32)] * self.has_bit_band
        return frozenset([Watch(self.control, 4), *alias])

    def effective(self, reload: int, control: int) -> int:
        """The reload value that it counts from."""
        return reload

    def length_us(self, reload: int) -> int:
        """Rounded down."""
        return (reload + self.extra_ticks) * 10**6 // self.hz

    def is_quicker(self, reload: int, than_us: float) -> bool:
        return (reload + self.extra_ticks) * 10**6 < than_us * self.hz


class _DualPeriod(Period):
    BGLOAD, PERIODIC, HAS_32_BITS = 0x18, 0x40, 0x02

    @property
    def reloads(self) -> tuple[int, ...]:
        return self.reload, self.reload + self.BGLOAD

    def effective(self, reload: int, control: int) -> int:
        most = 0xFFFFFFFF if control & self.HAS_32_BITS else 0xFFFF
        return reload & most if control & self.PERIODIC else most


@dataclass(frozen=True)
class SpareTimer:
    """A timer that can raise a single interrupt, if the firmware does not use it."""

    #: Registers that are all 0 until firmware uses it, and are 0 again after `stop`.
    IDLE: ClassVar[tuple[int, ...]]
    #: Registers that are put back after `stop`.
    KEPT: ClassVar[tuple[int, ...]] = ()
    #: Not 0 once it has expired.
    STATUS: ClassVar[int]
    #: The first of these masks its interrupt, which any other write would raise again.
    STOP: ClassVar[Writes]
    SIZE: ClassVar[int] = 0x1000
    IS_WIRED_TO_NMI: ClassVar[bool] = False

    base: int
    hz: int = 10**6
    #: Its QOM name, if it lies behind a protection controller, which hides it from qtest and the memory map.
    protected: str | None = field(default=None, kw_only=True)

    def contains(self, address: int) -> bool:
        return self.base <= address < self.base + self.SIZE

    def rate_hz(self, read: Read, now_us: int) -> float:
        return self.hz

    def start(self, ticks: int, now_us: int) -> Writes:
        raise NotImplementedError

    def finish_reset(self, now_us: int) -> Writes:
        """What QEMU's reset leaves undone."""
        return ()


class CmsdkWatchdog(SpareTimer):
    LOAD, CONTROL, INTCLR, LOCK = 0x000, 0x008, 0x00C, 0xC00
    IDLE, KEPT, STATUS = (CONTROL, LOCK), (LOAD,), 0x010
    STOP = ((CONTROL, 0), (INTCLR, 1))
    IS_WIRED_TO_NMI = True

    def start(self, ticks: int, now_us: int) -> Writes:
        return (self.LOAD, ticks), (self.INTCLR, 1), (self.CONTROL, 1)

    @property
    def period(self) -> Period:
        return Period(self.base + self.LOAD, self.base + self.CONTROL, 1, 1, self.hz, counts_disabled=True)


class CmsdkTimer(SpareTimer):
    CTRL, VALUE, RELOAD, INTSTATUS = 0x0, 0x4, 0x8, 0xC
    IDLE, KEPT, STATUS = (CTRL, INTSTATUS), (RELOAD, VALUE), INTSTATUS
    STOP = ((CTRL, 0), (INTSTATUS, 1))

    def start(self, ticks: int, now_us: int) -> Writes:
        return (self.RELOAD, 0xFFFFFFFF), (self.VALUE, ticks), (self.CTRL, 0b1001)

    @property
    def period(self) -> Period:
        return Period(self.base + self.RELOAD, self.base + self.CTRL, 0b0001, 0b1000, self.hz)


class Nrf51Timer(SpareTimer):
    START, HALT, CLEAR, COMPARE0, SHORTS, INTENSET, INTENCLR = 0x000, 0x004, 0x00C, 0x140, 0x200, 0x304, 0x308
    MODE, BITMODE, PRESCALER, CC0 = 0x504, 0x508, 0x510, 0x540
    IDLE, STATUS = (COMPARE0, SHORTS, INTENSET, MODE, BITMODE, PRESCALER, *range(CC0, CC0 + 16, 4)), COMPARE0
    STOP = ((INTENCLR, 1 << 16), (HALT, 1), (CLEAR, 1), (COMPARE0, 0), (CC0, 0), (BITMODE, 0), (PRESCALER, 0))

    def start(self, ticks: int, now_us: int) -> Writes:
        set_up = (self.BITMODE, 3), (self.PRESCALER, 4), (self.CC0, ticks), (self.INTENSET, 1 << 16)
        return (self.HALT, 1), (self.CLEAR, 1), *set_up, (self.START, 1)


class Stm32Timer(SpareTimer):
    """An STM32 timer. QEMU counts it at 1 GHz, and it expires on time only if CNT holds QEMU's uptime."""

    CR1, SMCR, DIER, SR, EGR, CNT, PSC, ARR = 0x00, 0x08, 0x0C, 0x10, 0x14, 0x24, 0x28, 0x2C
    IDLE, STATUS, SIZE = (CR1, DIER, SR, PSC, ARR), SR, 0x400
    STOP = ((CR1, 0), (DIER, 0), (SR, 0), (ARR, 0), (PSC, 0), (CNT, 0))

    @property
    def most(self) -> int:
        """Its highest count. TIM2 and TIM5 have 32 bits."""
        return 0xFFFFFFFF if self.base in (0x40000000, 0x40000C00) else 0xFFFF

    def rate_hz(self, read: Read, now_us: int) -> float:
        return 1e6 / self._tick_us(now_us)

    def start(self, ticks: int, now_us: int) -> Writes:
        tick_us = self._tick_us(now_us)
        set_up = (self.PSC, 1000 * tick_us - 1), (self.CNT, now_us // tick_us), (self.ARR, ticks)
        return *set_up, (self.DIER, 1), (self.CR1, 1)

    def finish_reset(self, now_us: int) -> Writes:
        # Only a new deadline ends the last boot's, to which a debug stop would jump.
        return *self.start(1, now_us), *self.STOP

    def _tick_us(self, now_us: int) -> int:
        return (now_us >> 32) + 1


class StellarisTimer(SpareTimer):
    CFG, TAMR, CTL, IMR, RIS, ICR, TAILR = 0x00, 0x04, 0x0C, 0x18, 0x1C, 0x24, 0x28
    IDLE, STATUS = (CFG, TAMR, CTL, IMR, RIS, TAILR), RIS
    STOP = ((IMR, 0), (CTL, 0), (ICR, 1), (TAMR, 0), (TAILR, 0))

    def rate_hz(self, read: Read, now_us: int) -> float:
        rcc2 = read(_STELLARIS_RCC2)
        sysdiv = rcc2 >> 23 & 0x3F if rcc2 >> 31 else read(_STELLARIS_RCC) >> 23 & 0xF
        return self.hz / (sysdiv + 1)

    def start(self, ticks: int, now_us: int) -> Writes:
        return (self.TAMR, 1), (self.TAILR, ticks), (self.IMR, 1), (self.CTL, 1)

    def finish_reset(self, now_us: int) -> Writes:
        return *self.STOP, (self.CFG, 0)  # it would run on

    @property
    def period(self) -> Period:
        return Period(self.base + self.TAILR, self.base + self.CTL, 1, 1, self.hz, extra_ticks=0)


def rewire(qmp: Qmp, timer: SpareTimer, line: str) -> tuple[str, str]:
    """Lead its interrupt to that input, or to none. Gives its QOM path, and the input that it had."""
    path = timer.protected
    if path is None:
        owner = re.search(rf" 0*{timer.base:x}-.* path=(\S+)}}", qmp.monitor("info mtree -f -o"))
        assert owner is not None
        path = owner[1]
    before = qmp.execute("qom-get", path=path, property="sysbus-irq[0]")
    wire(qmp, path, line)
    return path, before


def wire(qmp: Qmp, path: str, line: str) -> None:
    qmp.execute("qom-set", path=path, property="sysbus-irq[0]", value=line)


def bit_band_alias(register: int) -> int:
    return 0x42000000 + 32 * (register - 0x40000000)


def systick(hz: int, alias: int = 0) -> Period:
    return Period(cortex_m.SYST_RVR + alias, None, 0b01, 0b10, hz)


def dual_timer(base: int, hz: int) -> tuple[Period, ...]:
    return tuple(_DualPeriod(at, at + 0x8, 0x80, 0x20, hz) for at in (base, base + 0x20))


def system_timers(counter: int, bases: Sequence[int], hz: int) -> tuple[Period, ...]:
    """The SSE-300's timers, which repeat by auto-increment, and the counter that they compare with.

    That counts as a timer of 1 ms while it is on: an expired comparison would take time to its very end.
    """
    periods = (Period(base + 0x48, base + 0x2C, 1, 1, hz, extra_ticks=0) for base in bases)
    return Period(counter, None, 1, 1, 1000), *periods


class FirstUse:
    """A watch for the first write, after a reset, to a register that starts a timer or resets the machine.

    Until then nothing can see virtual time pass, and no reset needs catching. Most tests never get that far.
    Watchpoints tell, and so unlike a look at the registers this costs a call nothing.
    """

    def __init__(
        self, traps: ServerBreakpoints, registers: Sequence[Region], on_change: Callable[[bool], None]
    ) -> None:
        """Without `registers` they always count as used. `on_change` is told whether they may be."""
        self.watches: frozenset[Watch] = frozenset()
        self._traps, self._registers, self._on_change = traps, registers, on_change

    @property
    def is_pending(self) -> bool:
        return bool(self.watches)

    def came_out_of_reset(self) -> None:
        self._set(frozenset(Watch(region.origin, region.size) for region in self._registers))

    def note(self) -> None:
        """Note that one of the registers is about to be written."""
        self._set(frozenset())

    def note_write(self, address: int, size: int) -> None:
        if any(region.overlaps(address, size) for region in self._registers):
            self.note()

    def _set(self, watches: frozenset[Watch]) -> None:
        if watches != self.watches:
            self._traps.set_our_watches(self._traps.our_watches - self.watches | watches)
            self.watches = watches
        self._on_change(not watches)
