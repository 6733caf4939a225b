/* RAM tests for board bring-up. This is a program of its own, far smaller than the runtime, so that it can
 * run from a corner of the RAM under test. device/memtest.py mirrors the job. */
#include <stdint.h>

enum test { DATA_BUS = 1, ADDRESS_BUS, MARCH_ELEMENT };

struct job {
    uint32_t test, origin, words;
    /* a March element: optionally read and compare, then optionally write, over every word */
    uint32_t descending, reads, expect, writes, value;
    /* the outcome */
    uint32_t done, failed, address, expected, actual, other;
};

volatile struct job hil_memtest_job;

#define JOB hil_memtest_job
#define INLINE static inline __attribute__((always_inline))

/* Without the barrier, a Cortex-M7 would answer the next read from its store buffer, whatever the RAM holds. */
INLINE void put(volatile uint32_t *at, uint32_t value)
{
    *at = value;
    __asm__ volatile("dsb" ::: "memory");
}

INLINE int holds(volatile uint32_t *at, uint32_t expected)
{
    uint32_t actual = *at;
    if (actual == expected)
        return 1;
    JOB.failed = 1, JOB.address = (uintptr_t)at, JOB.expected = expected, JOB.actual = actual;
    return 0;
}

/* Walking ones, then zeros. Another write in between keeps a floating bus from echoing the pattern. */
INLINE void data_bus(volatile uint32_t *word)
{
    for (uint32_t i = 0; i < 64; i++) {
        uint32_t pattern = i < 32 ? 1u << i : ~(1u << (i - 32));
        put(word, pattern);
        put(&JOB.other, ~pattern);
        if (!holds(word, pattern))
            return;
    }
}

/* A word whose address differs from the first in one line must not share its storage. */
INLINE void address_bus(volatile uint32_t *ram, uint32_t words)
{
    for (uint32_t line = 1; line < words; line <<= 1) {
        uintptr_t partner = (uintptr_t)ram ^ line * 4;
        volatile uint32_t *low = ram, *high = (volatile uint32_t *)partner;
        if (high < ram) /* the origin has this bit set: go to where it is clear */
            low = ram + line, high = (volatile uint32_t *)((uintptr_t)low | line * 4);
        if (high >= ram + words)
            continue;
        put(low, 0xAAAAAAAA);
        put(high, 0x55555555);
        if (*low == 0x55555555) {
            JOB.other = line * 4;
            holds(low, 0xAAAAAAAA);
            return;
        }
    }
}

INLINE void march_element(volatile uint32_t *at, uint32_t words)
{
    int step = JOB.descending ? -1 : 1;
    uint32_t reads = JOB.reads, writes = JOB.writes, expect = JOB.expect, value = JOB.value;
    for (at += step < 0 ? words - 1 : 0; words--; at += step) {
        if (reads && !holds(at, expect))
            return;
        if (writes)
            put(at, value);
    }
}

__attribute__((used)) static void run(void)
{
    volatile uint32_t *ram = (volatile uint32_t *)JOB.origin;
    if (JOB.test == DATA_BUS)
        data_bus(ram);
    else if (JOB.test == ADDRESS_BUS)
        address_bus(ram, JOB.words);
    else
        march_element(ram, JOB.words);
    put(&JOB.done, 1);
}

uint32_t hil_memtest_stack[32] __attribute__((aligned(8)));

/* Exchanges the stack limits with r6 and r7, since our stack may lie below the firmware's. */
#if __ARM_ARCH >= 8
#define SWAP_LIMITS " mrs r0, msplim\n msr msplim, r6\n mov r6, r0\n mrs r0, psplim\n msr psplim, r7\n mov r7, r0\n"
#else
#define SWAP_LIMITS ""
#endif

__attribute__((naked)) void hil_enter(void)
{
    __asm__ volatile(".syntax unified\n"
                     " mrs r4, primask\n"
                     " cpsid i\n"
                     " mov r5, sp\n"
                     " movs r6, #0\n"
                     " movs r7, #0\n" SWAP_LIMITS
                     " ldr r0, =hil_memtest_stack + 128\n"
                     " mov sp, r0\n"
                     " bl run\n"
                     " mov sp, r5\n" SWAP_LIMITS
                     " msr primask, r4\n"
                     " .global hil_memtest_done\n"
                     "hil_memtest_done:\n"
                     " bkpt 0\n"
                     " .ltorg");
}
