/* Sets the core up so that mistakes fault. It runs before .data and .bss exist. */
#include <stdint.h>

#define REGISTER(address) (*(volatile uint32_t *)(address))
#define VTOR REGISTER(0xE000ED08)
#define CCR REGISTER(0xE000ED14)
#define SHCSR REGISTER(0xE000ED24)
#define CPACR REGISTER(0xE000ED88)
#define MPU_TYPE REGISTER(0xE000ED90)
#define MPU_CTRL REGISTER(0xE000ED94)
#define MPU_RNR REGISTER(0xE000ED98)
#define MPU_RBAR REGISTER(0xE000ED9C)
#define MPU_RASR REGISTER(0xE000EDA0)
#define MPU_RLAR REGISTER(0xE000EDA0)

#define CCR_DIV_0_TRP (1u << 4)
#define CCR_LOB (1u << 19)
#define SHCSR_FAULTS (__ARM_ARCH >= 8 ? 0xFu << 16 : 0x7u << 16) /* MemManage, Bus, Usage, Secure */
#define CPACR_FPU (0xFu << 20)
#define MPU_ENABLE 1u
#define MPU_PRIVDEFENA 4u
#define RBAR_REGION(number) (1u << 4 /* VALID */ | (number))
#define NULL_PAGE_BITS 10

#define WDOG_STCTRLH (*(volatile uint16_t *)0x40052000)
#define WDOG_UNLOCK (*(volatile uint16_t *)0x4005200E)
#define WDOG_OFF 0x01D2 /* its reset value, less WDOGEN */
#define UICR_APPROTECT REGISTER(0x10001208)
#define APPROTECT_DISABLE REGISTER(0x40000558)
#define APPROTECT_OPEN 0x5A

extern const uint32_t hil_vectors[];

/* The MPU does not bind vector fetches, so a table at address 0 still works. */
static void guard_null(void)
{
    if (!(MPU_TYPE >> 8 & 0xFF))
        return;
    MPU_CTRL = 0;
#if __ARM_ARCH >= 8
    /* No permission denies a privileged read, but any access to overlapping regions faults. */
    for (uint32_t region = 0; region < 2; region++) {
        MPU_RNR = region;
        MPU_RBAR = 0;
        MPU_RLAR = ((1u << NULL_PAGE_BITS) - 32) | MPU_ENABLE;
    }
#else
    MPU_RBAR = 0 | RBAR_REGION(0);
    MPU_RASR = 1u << 28 /* XN, and no access */ | (NULL_PAGE_BITS - 1) << 1 | MPU_ENABLE;
#if HIL_STACK_GUARD_BITS
    /* Some buses ignore a write to nothing, and a large frame would skip the canary. Armv8-M has SP limits. */
    MPU_RBAR = HIL_STACK_GUARD | RBAR_REGION(1);
    MPU_RASR = 6u << 24 /* read-only */ | (HIL_STACK_GUARD_BITS - 1) << 1 | MPU_ENABLE;
#endif
#endif
    MPU_CTRL = MPU_PRIVDEFENA | MPU_ENABLE;
}

static void set_up_chip(void)
{
    if (HIL_KINETIS_WATCHDOG) { /* it runs from reset, and only the core is quick enough to unlock it */
        WDOG_UNLOCK = 0xC520;
        WDOG_UNLOCK = 0xD928;
        (void)WDOG_STCTRLH; /* the unlocking takes a bus cycle */
        WDOG_STCTRLH = WDOG_OFF;
    }
    /* Newer revisions shut the probe out after a power cycle, unless the firmware agrees with the UICR. */
    if (HIL_NRF52 && (UICR_APPROTECT & 0xFF) == APPROTECT_OPEN)
        APPROTECT_DISABLE = APPROTECT_OPEN;
}

void hil_set_up_core(void)
{
    set_up_chip();
    if (HIL_SET_VTOR)
        VTOR = (uintptr_t)hil_vectors;
#if __ARM_ARCH_ISA_THUMB == 2
#if !defined(__ARM_ARCH_7M__) /* the Cortex-M3 never has one */
    CPACR |= CPACR_FPU;       /* MVE too; a core with neither ignores it */
#endif
    SHCSR = SHCSR_FAULTS;
    CCR |= CCR_DIV_0_TRP;
#endif
#if defined(__ARM_FEATURE_MVE)
    CCR |= CCR_LOB; /* else Helium's loops pay for each branch, and cycle counts mislead */
#endif
    if (HIL_GUARD_NULL)
        guard_null();
    __asm__ volatile("dsb\n isb" ::: "memory");
}
