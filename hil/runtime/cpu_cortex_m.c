/* System state and semihosting on Cortex-M. */
#include "runtime.h"

#define MAINLINE (__ARM_ARCH_ISA_THUMB == 2)
#define SCR HIL_REGISTER(0xE000ED10)
#define SCR_SLEEPONEXIT 2u
#define CPACR HIL_REGISTER(0xE000ED88)
#define MPU_CTRL HIL_REGISTER(0xE000ED94)
#define CONTROL_NPRIV 1u
#define CONTROL_FPCA 4u
#define FIRST_FP_BIT 16

_Noreturn void hil_switch_back(uint32_t primask, uint32_t sp, uint32_t sp_limit, uint32_t mpu_ctrl);
void hil_fp_save(uint32_t *fpscr_vpr_s);
void hil_fp_restore(const uint32_t *fpscr_vpr_s);
void hil_fp_begin(uint32_t fpscr, const uint32_t *sentinels);
void hil_fp_end(uint32_t *s16_to_s31);
void hil_fp_unpredicate(void);

#if MAINLINE
static const uint32_t fp_sentinels[16] = {
    0x7FD00010, 0x7FD00011, 0x7FD00012, 0x7FD00013, 0x7FD00014, 0x7FD00015, 0x7FD00016, 0x7FD00017,
    0x7FD00018, 0x7FD00019, 0x7FD0001A, 0x7FD0001B, 0x7FD0001C, 0x7FD0001D, 0x7FD0001E, 0x7FD0001F,
};
#endif

void hil_cpu_save(struct hil_level *level, const uintptr_t entry[4])
{
    struct hil_cpu *cpu = &level->cpu;
    cpu->primask = entry[0], cpu->sp = entry[1], cpu->sp_limit = entry[2], cpu->mpu_ctrl = entry[3];
    cpu->control = HIL_GET(control);
    cpu->sleep_on_exit = 0;
    if (cpu->primask & HIL_FROM_UPCALL) { /* at a debug stop the host sees to these */
        hil_mailbox.request = hil_bell_request(hil_mailbox.bell);
#if MAINLINE /* QEMU's Cortex-M0 has no SCR */
        cpu->sleep_on_exit = SCR & SCR_SLEEPONEXIT; /* with it, the first interrupt would never return to a call */
        SCR &= ~SCR_SLEEPONEXIT;
#endif
    }
    level->platform_register = *(const uint32_t *)(hil_mailbox.stack_top - 4); /* hil_enter put r9 there */
    if (!level->platform_register)
        level->platform_register = 0x99999999;
#if MAINLINE
    cpu->basepri = HIL_GET(basepri);
    cpu->faultmask = HIL_GET(faultmask);
    bool privileged = HIL_GET(ipsr) || !(cpu->control & CONTROL_NPRIV);
    cpu->has_fp = hil_mailbox.uses_fpu && (privileged ? CPACR >> 20 & 3 : cpu->control & CONTROL_FPCA);
    if (cpu->has_fp)
        hil_fp_save(&cpu->fpscr);
#endif
}

#if MAINLINE && __ARM_ARCH >= 8
/* For hil_again. Code may be stopped, or abandoned, under MVE's predication. That must not bind a kernel, and
 * in a tail-predicated loop the `le` instruction that ends one of our own loops would fault. */
void hil_cpu_unpredicate(void)
{
    if (hil_mailbox.level->cpu.has_fp)
        hil_fp_unpredicate();
}
#endif

#if MAINLINE
void hil_cpu_begin_fp(const struct hil_cpu *cpu)
{
    hil_fp_begin(cpu->fpscr, fp_sentinels);
}

uint32_t hil_cpu_end_fp(void)
{
    uint32_t after[16], clobbered = 0;
    hil_fp_end(after);
    for (int i = 0; i < 16; i++)
        clobbered |= (uint32_t)(after[i] != fp_sentinels[i]) << (FIRST_FP_BIT + i);
    return clobbered;
}
#endif

void hil_cpu_leave(const struct hil_cpu *cpu)
{
#if MAINLINE
    if (cpu->has_fp)
        hil_fp_restore(&cpu->fpscr);
    HIL_SET(basepri, cpu->basepri);
    HIL_SET(faultmask, cpu->faultmask);
#endif
    if (cpu->sleep_on_exit)
        SCR |= SCR_SLEEPONEXIT;
    HIL_SET(control, cpu->control);
    __asm__ volatile("isb");
    hil_switch_back(cpu->primask, cpu->sp, cpu->sp_limit, cpu->mpu_ctrl);
}

void hil_cpu_copy(void *to, const void *from, uint32_t size)
{
    uint32_t mpu_ctrl = MPU_CTRL;
    if (mpu_ctrl) {
        MPU_CTRL = 0;
        __asm__ volatile("dsb\n isb" ::: "memory");
    }
    for (uint32_t i = 0; i < size; i++)
        ((volatile uint8_t *)to)[i] = ((const uint8_t *)from)[i];
    if (mpu_ctrl) {
        MPU_CTRL = mpu_ctrl;
        __asm__ volatile("dsb\n isb" ::: "memory");
    }
}

enum { SYS_OPEN = 1, MODE_RB = 1, MODE_WB = 5 };

uint32_t hil_pipe_open(uint32_t fd, bool for_writing)
{
    static const char folder[] = "/dev/fd/";
    char path[20], *end = path + sizeof path - 1;
    volatile char *at = end;
    *at = '\0';
    do
        *--at = (char)('0' + fd % 10);
    while (fd /= 10);
    for (size_t i = sizeof folder - 1; i;)
        *--at = folder[--i];
    const uint32_t block[3] = {(uintptr_t)at, for_writing ? MODE_WB : MODE_RB, (uint32_t)(end - at)};
    return hil_semihost(SYS_OPEN, block);
}
