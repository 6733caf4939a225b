"""Each core's own registers. The values are those of Arm's manuals."""

import pytest

from hil.errors import TargetError
from hil.simulator import debug
from hil.simulator.cores import CoreConfig
from tests.simulator.bare_cores import CODE, RAM, Core

ICTR, ISER, IPR = 0xE000E004, 0xE000E100, 0xE000E400
CPUID, VTOR, CCR, SHPR1, CFSR, MMFAR = 0xE000ED00, 0xE000ED08, 0xE000ED14, 0xE000ED18, 0xE000ED28, 0xE000ED34
CCSIDR, MVFR0, DEMCR = 0xE000ED80, 0xE000EF40, 0xE000EDFC
MPU_TYPE, MPU_CTRL, MPU_RNR, MPU_RBAR, MPU_RLAR = range(0xE000ED90, 0xE000EDA4, 4)
ITM, DWT_CTRL, DWT_CYCCNT, DWT_LAR = 0xE0000000, 0xE0001000, 0xE0001004, 0xE0001FB0
ALL, PRECISE, DACCVIOL = 0xFFFFFFFF, 0x8200, 0x82


def kept_of_ones(core, address):
    core[address] = ALL
    return core[address]


@pytest.mark.parametrize(
    ("name", "part", "vtor", "regions", "mvfr0"),
    [
        ("m0", 0xC20, 0, 0, 0),
        ("m0plus", 0xC60, 0xFFFFFF00, 0, 0),
        ("m3", 0xC23, 0xFFFFFF80, 8, 0),
        ("m4", 0xC24, 0xFFFFFF80, 8, 0x10110021),
        ("m7", 0xC27, 0xFFFFFF80, 8, 0x10110221),
        ("m33", 0xD21, 0xFFFFFF80, 8, 0x10110021),
    ],
)
def test_a_core_tells_what_it_is(name, part, vtor, regions, mvfr0):
    core = Core(name)
    assert core[CPUID] >> 4 & 0xFFF == part
    assert (kept_of_ones(core, VTOR), core[MPU_TYPE] >> 8, core[MVFR0]) == (vtor, regions, mvfr0)


def test_the_m0_lacks_the_rest():
    core = Core("m0", "udf 0")
    assert core.run() is not None
    core[DEMCR] = debug.TRCENA
    assert [kept_of_ones(core, at) for at in (CFSR, MMFAR, SHPR1, MPU_CTRL, DWT_CYCCNT)] == [0] * 5
    assert (kept_of_ones(core, CCR), kept_of_ones(core, IPR)) == (0x208, 0xC0C0C0C0)


def test_the_chip_chooses_its_interrupts_and_priorities():
    core = Core("m4", irq_count=91, priority_bits=4)
    assert (core[ICTR], kept_of_ones(core, ISER + 8), kept_of_ones(core, ISER + 12)) == (2, (1 << 27) - 1, 0)
    assert (kept_of_ones(core, IPR + 88), kept_of_ones(core, IPR + 92)) == (0xF0F0F0, 0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "cortex-m55"}, "the simulator has no cortex-m55; it has cortex-m0, "),
        ({"name": "cortex-m3"}, "a cortex-m3 has no FPU fpv4-sp-d16"),
        ({"irq_count": 241}, "at most 240 interrupts"),
        ({"priority_bits": 9}, "2 to 8 bits"),
    ],
)
def test_a_core_that_cannot_be_is_refused(settings, message):
    with pytest.raises(TargetError, match=message):
        CoreConfig(**settings)


def test_the_m7_has_caches_to_turn_on():
    core = Core("m7")
    line, ways, sets = (
        16 << (core[CCSIDR] & 7),
        (core[CCSIDR] >> 3 & 0x3FF) + 1,
        (core[CCSIDR] >> 13 & 0x7FFF) + 1,
    )
    assert (line, ways, line * ways * sets) == (32, 4, 16384)
    assert (kept_of_ones(core, CCR) >> 16, kept_of_ones(Core("m4"), CCR) >> 16) == (7, 0)


@pytest.mark.parametrize(("name", "address"), [("m0", ITM), ("m4", 0xE0003000), ("m33", 0xE002ED00)])
@pytest.mark.parametrize("instruction", ["ldr r1, [r0]", "str r1, [r0]"])
def test_an_access_where_the_core_has_nothing_is_a_bus_fault(name, address, instruction):
    assert Core(name, instruction).run(address) == (PRECISE, 0)


def test_the_itm_passes_on_port_0():
    core, output = Core("m4", "strb r1, [r0]; strh r1, [r0]; str r1, [r0, 4]; str r1, [r0]; ldr r0, [r0]"), []
    core.cpu.debug.listen_to_itm(output.append)
    assert core.run(ITM, int.from_bytes(b"abcd", "little")) is None
    assert (output, core.register(0)) == ([b"a", b"ab", b"abcd"], 1)


@pytest.mark.parametrize(("name", "key", "cycles"), [("m3", 0, 5), ("m7", 0, 0), ("m7", 0xC5ACCE55, 5)])
def test_cyccnt_counts_instructions_once_it_is_unlocked(name, key, cycles):
    start = "str r1, [r0, 0xFB0]; movs r1, 1; str r1, [r0]"
    core = Core(name, f"{start}; ldr r1, [r0, 4]; itt eq; nopeq; nopeq; nop; ldr r0, [r0, 4]; subs r0, r1")
    core[DEMCR] = debug.TRCENA
    assert (core.run(DWT_CTRL, key), core.register(0)) == (None, cycles)


@pytest.mark.parametrize("size", [32, 2048])
@pytest.mark.parametrize(
    ("attributes", "instruction", "status"),
    [
        ([0], "str r1, [r0]", None),
        ([4], "ldr r1, [r0]", None),
        ([4], "str r1, [r0]", DACCVIOL),
        ([0, 0], "ldr r1, [r0]", DACCVIOL),  # regions may not overlap
        ([0], "adds r0, 1; blx r0", None),
        ([1], "adds r0, 1; blx r0", 1),
    ],
)
def test_the_m33_has_pmsav8(size, attributes, instruction, status):
    core, start = Core("m33", instruction), RAM + 0x1000
    for number, each in enumerate(attributes, 3):
        core[MPU_RNR], core[MPU_RBAR], core[MPU_RLAR] = number, start | each, start + size - 32 | 1
    core[MPU_CTRL] = 5
    core[start - 4] = core[start + size - 4] = core[start + size] = 0x4770  # a return
    assert core.run(start - 4) is None and core.run(start + size) is None
    assert (core.run(start + size - 4) or [None])[0] == status


def test_any_number_of_watches_stop_at_their_own_bytes():
    core = Core("m3", "strh r1, [r0]; nop")
    core.cpu.debug.own_watches = frozenset((RAM + 8 * i + 4, RAM + 8 * i + 5) for i in range(100))
    core.cpu.protection_changed()
    for offset in range(776, 808):
        core.cpu.debug.own_hit = None
        core.run(RAM + offset)
        is_hit = offset % 8 in (3, 4) and offset < 800
        assert core.cpu.debug.own_hit == (RAM + offset // 8 * 8 + 4 if is_hit else None)
        assert core.register(15) == CODE + (2 if is_hit else 4)


def test_a_watch_stops_inside_an_it_block():
    core = Core("m3", "cmp r0, r0; ittte eq; streq r1, [r0]; addeq r1, 1; streq r1, [r0, 4]; addne r1, 8")
    core.cpu.debug.own_watches = frozenset([(RAM, RAM + 4)])
    core.cpu.protection_changed()
    assert core.run(RAM, 5) is None
    assert (core.register(15), core.register(1), core[RAM], core[RAM + 4]) == (CODE + 6, 5, 5, 0)
    core.go_on()
    assert (core.register(15), core.register(1), core[RAM + 4], core.cpu.now) == (CODE + 12, 6, 6, 6)


@pytest.mark.parametrize("name", ["m3", "m33"])
def test_unprivileged_code_may_write_only_stir_and_only_if_ccr_allows(name):
    stir, ispr, usersetmpend, bus_fault = 0xE000EF00, 0xE000E200, 2, 0x8200

    def outcome(ccr, *accesses):
        core = Core(name, "movs r3, 1; msr control, r3; isb; " + "; ".join(accesses))
        core[CCR] = core[CCR] | ccr
        fault = core.run(stir, 5, VTOR)
        return fault and fault[0], core[ispr], core[VTOR]

    assert outcome(usersetmpend, "str r1, [r0]") == (None, 1 << 5, 0)
    assert outcome(0, "str r1, [r0]") == (bus_fault, 0, 0)
    assert outcome(usersetmpend, "str r1, [r0]", "str r0, [r2]") == (bus_fault, 1 << 5, 0)
    assert outcome(usersetmpend, "str r1, [r0]", "ldr r0, [r2]") == (bus_fault, 1 << 5, 0)
