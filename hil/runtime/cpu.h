/* What differs between CPUs: cpu_cortex_m.c and cpu_linux.c implement it. */
#ifndef HIL_CPU_H
#define HIL_CPU_H

/* Of a frame's core and FP registers, and of a result block */
#if defined(__arm__)
#define HIL_CORE_BYTES 16
#define HIL_RESULT_BYTES 40
#elif defined(__x86_64__)
#define HIL_CORE_BYTES 64
#define HIL_RESULT_BYTES 32
#else
#define HIL_CORE_BYTES 80
#define HIL_RESULT_BYTES 48
#endif
#define HIL_FP_BYTES 64

#ifndef __ASSEMBLER__

#include <stdbool.h>
#include <stdint.h>

#define HIL_INLINE __attribute__((always_inline)) static inline

#if defined(__arm__)
#define HIL_REGISTER(address) (*(volatile uint32_t *)(address))
#define HIL_GET(name) ({ uint32_t value; __asm__ volatile("mrs %0, " #name : "=r"(value)); value; })
#define HIL_SET(name, value) __asm__ volatile("msr " #name ", %0" ::"r"(value) : "memory")

struct hil_cpu {
    uint32_t primask, sp, sp_limit, mpu_ctrl; /* as hil_enter found them */
    uint32_t control, basepri, faultmask, sleep_on_exit;
    uint32_t has_fp, fpscr, vpr;
    uint32_t s[32];
};
#else
struct hil_cpu {
    uint64_t fp_control;
    uint16_t x87_control;
};

uint64_t hil_now_ns(void);
#endif

struct hil_level;

/* Save the stopped context's system state. `entry` is what hil_enter had to keep in registers. */
void hil_cpu_save(struct hil_level *level, const uintptr_t entry[4]);
/* Put the state back, and stop at hil_left. */
_Noreturn void hil_cpu_leave(const struct hil_cpu *cpu);
/* Copy for the host, which the firmware's MPU does not bind. */
void hil_cpu_copy(void *to, const void *from, uint32_t size);

/* Bracket an operation, which sees that state. `end` gives the bits of clobbered FP registers. */
#if defined(__arm__)
void hil_cpu_begin_fp(const struct hil_cpu *cpu);
uint32_t hil_cpu_end_fp(void);

HIL_INLINE void hil_cpu_begin(const struct hil_cpu *cpu)
{
#if __ARM_ARCH_ISA_THUMB == 2
    if (cpu->has_fp)
        hil_cpu_begin_fp(cpu);
    /* An emulator leaves its translated code at each write of these, but not at a read. */
    if ((HIL_GET(basepri) ^ cpu->basepri) | (HIL_GET(faultmask) ^ cpu->faultmask)) {
        HIL_SET(basepri, cpu->basepri);
        HIL_SET(faultmask, cpu->faultmask);
    }
#endif
    HIL_SET(primask, cpu->primask);
}

HIL_INLINE uint32_t hil_cpu_end(const struct hil_cpu *cpu)
{
    /* A buffered store to a bad address faults late. Once masked, that fault would wait for the next call. */
    __asm__ volatile("dsb\n isb\n cpsid i" ::: "memory");
    return __ARM_ARCH_ISA_THUMB == 2 && cpu->has_fp ? hil_cpu_end_fp() : 0;
}
#else
void hil_cpu_begin(const struct hil_cpu *cpu);
uint32_t hil_cpu_end(const struct hil_cpu *cpu);
#endif

/* The doorbell's pipes, by the descriptor numbers of the process that runs us. */
uint32_t hil_pipe_open(uint32_t fd, bool for_writing);

/* One transfer, laid out as semihosting takes it. */
struct hil_pipe {
    uint32_t handle, bytes, size;
};

#if defined(__arm__)
HIL_INLINE uint32_t hil_semihost(uint32_t operation, const void *block)
{
    register uint32_t r0 __asm__("r0") = operation;
    register const void *r1 __asm__("r1") = block;
    __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
    return r0;
}
#define hil_pipe_write(pipe) hil_semihost(5 /* SYS_WRITE */, pipe)
#define hil_pipe_read(pipe) hil_semihost(6 /* SYS_READ */, pipe)
#else
void hil_pipe_write(const struct hil_pipe *pipe);
void hil_pipe_read(const struct hil_pipe *pipe);
#endif

#endif
#endif
