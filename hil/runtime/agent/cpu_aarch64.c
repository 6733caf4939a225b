/* A context is the whole mcontext_t, whose records hold the FP and vector state.
 *
 * A process cannot single-step itself here, so a step puts traps wherever the instruction can lead.
 */
#include "agent.h"

#if defined(__aarch64__)

#define BRK 0xD4200000u
#define BRANCH_TYPE (3u << 10)          /* in PSTATE */
#define ADDRESS_BITS ((1ull << 48) - 1) /* above them a pointer may be signed */

static struct patch successors[2];
static size_t successor_count;

__asm__(".pushsection .text\n"
        ".balign 4\n"
        ".globl cpu_syscall, cpu_copy, cpu_copy_start, cpu_copy_failed\n"
        "cpu_syscall:\n"
        "    mov x8, x0; mov x0, x1; mov x1, x2; mov x2, x3; mov x3, x4\n"
        "    svc #0\n"
        "    ret\n"
        "cpu_copy:\n"
        "cpu_copy_start:\n"
        "    cbz x2, 2f\n"
        "1:  ldrb w3, [x1], #1\n"
        "    strb w3, [x0], #1\n"
        "    subs x2, x2, #1\n"
        "    b.ne 1b\n"
        "2:  mov w0, #1\n"
        "    ret\n"
        "cpu_copy_failed:\n"
        "    mov w0, #0\n"
        "    ret\n"
        ".popsection");

uintptr_t cpu_pc(const ucontext_t *context)
{
    return context->uc_mcontext.pc;
}

void cpu_set_pc(ucontext_t *context, uintptr_t pc)
{
    context->uc_mcontext.pc = pc;
    context->uc_mcontext.pstate &= ~(uint64_t)BRANCH_TYPE;
}

void cpu_call(ucontext_t *context, void (*function)(void), uintptr_t stack_top)
{
    cpu_set_pc(context, (uintptr_t)function);
    context->uc_mcontext.sp = stack_top;
}

size_t cpu_export(const ucontext_t *context, uint8_t *to)
{
    cpu_copy(to, &context->uc_mcontext, sizeof(mcontext_t));
    return sizeof(mcontext_t);
}

void cpu_import(ucontext_t *context, const uint8_t *from, size_t size)
{
    cpu_copy(&context->uc_mcontext, from, size);
}

bool cpu_trapped(ucontext_t *context, const siginfo_t *info)
{
    (void)context; /* pc is at the BRK already */
    return info->si_signo == SIGTRAP && info->si_code == TRAP_BRKPT;
}

static void trap_at(uintptr_t address)
{
    struct patch *patch = &successors[successor_count++];
    patch->address = address;
    patch->instruction = BRK;
    patch_code(patch);
}

/* The signed count of instructions in `width` bits from bit `low`, in bytes. */
static uintptr_t displacement(uint32_t instruction, int low, int width)
{
    return (uintptr_t)((intptr_t)((int32_t)(instruction << (32 - low - width)) >> (32 - width)) * 4);
}

/* Encodings: Arm ARM, C4.1, "Branches, Exception Generating and System instructions". */
void cpu_begin_step(ucontext_t *context)
{
    uintptr_t pc = cpu_pc(context);
    uint32_t instruction = 0, next = 0;
    cpu_copy(&instruction, (void *)pc, 4);
    cpu_copy(&next, (void *)(pc + 4), 4);
    if ((instruction & 0x7C000000) == 0x14000000) { /* B, BL */
        trap_at(pc + displacement(instruction, 0, 26));
    } else if ((instruction & 0xFE000000) == 0xD6000000) { /* BR, BLR, RET and their signed forms */
        unsigned n = instruction >> 5 & 31;
        trap_at(context->uc_mcontext.regs[n == 31 ? 30 : n] & ADDRESS_BITS);
    } else if ((instruction & 0x3FC00000) == 0x08000000 && (next & 0x7F000000) == 0x35000000) {
        trap_at(pc + 8); /* a store-exclusive and its retry: it cannot succeed with a trap in the loop */
    } else {
        trap_at(pc + 4);
        if ((instruction & 0xFF000000) == 0x54000000 || (instruction & 0x7E000000) == 0x34000000)
            trap_at(pc + displacement(instruction, 5, 19)); /* B.cond, CBZ, CBNZ */
        else if ((instruction & 0x7E000000) == 0x36000000)
            trap_at(pc + displacement(instruction, 5, 14)); /* TBZ, TBNZ */
    }
}

bool cpu_end_step(ucontext_t *context, const siginfo_t *info)
{
    bool arrived = false;
    while (successor_count) {
        struct patch *patch = &successors[--successor_count];
        arrived |= patch->address == cpu_pc(context);
        if (patch->done)
            patch_code(patch);
    }
    return arrived && cpu_trapped(context, info);
}

#endif
