/* A context is the general registers of mcontext_t, followed by the XSAVE area. */
#include "agent.h"

#if defined(__x86_64__)

#define TRAP_FLAG 0x100
#define DIRECTION_FLAG 0x400
#define XSAVE_NOTE_OFFSET 464 /* of struct _fpx_sw_bytes, in bytes that FXSAVE leaves to software */

__asm__(".pushsection .text\n"
        ".globl cpu_syscall, cpu_copy, cpu_copy_start, cpu_copy_failed\n"
        "cpu_syscall:\n"
        "    mov %rdi, %rax; mov %rsi, %rdi; mov %rdx, %rsi; mov %rcx, %rdx; mov %r8, %r10\n"
        "    syscall\n"
        "    ret\n"
        "cpu_copy:\n"
        "cpu_copy_start:\n"
        "    mov %rdx, %rcx\n"
        "    rep movsb\n"
        "    mov $1, %eax\n"
        "    ret\n"
        "cpu_copy_failed:\n"
        "    xor %eax, %eax\n"
        "    ret\n"
        ".popsection");

uintptr_t cpu_pc(const ucontext_t *context)
{
    return (uintptr_t)context->uc_mcontext.gregs[REG_RIP];
}

void cpu_set_pc(ucontext_t *context, uintptr_t pc)
{
    context->uc_mcontext.gregs[REG_RIP] = (greg_t)pc;
}

void cpu_call(ucontext_t *context, void (*function)(void), uintptr_t stack_top)
{
    cpu_set_pc(context, (uintptr_t)function);
    context->uc_mcontext.gregs[REG_RSP] = (greg_t)stack_top - 8; /* as if a call had pushed its address */
    context->uc_mcontext.gregs[REG_EFL] &= ~DIRECTION_FLAG;
}

static size_t fp_size(const ucontext_t *context)
{
    const struct _fpx_sw_bytes *note = (void *)((char *)context->uc_mcontext.fpregs + XSAVE_NOTE_OFFSET);
    return note->magic1 == FP_XSTATE_MAGIC1 ? note->extended_size : sizeof *context->uc_mcontext.fpregs;
}

size_t cpu_export(const ucontext_t *context, uint8_t *to)
{
    cpu_copy(to, context->uc_mcontext.gregs, sizeof(gregset_t));
    cpu_copy(to + sizeof(gregset_t), context->uc_mcontext.fpregs, fp_size(context));
    return sizeof(gregset_t) + fp_size(context);
}

void cpu_import(ucontext_t *context, const uint8_t *from, size_t size)
{
    size_t room = fp_size(context), given = size - sizeof(gregset_t);
    cpu_copy(context->uc_mcontext.gregs, from, sizeof(gregset_t));
    cpu_copy(context->uc_mcontext.fpregs, from + sizeof(gregset_t), given < room ? given : room);
}

bool cpu_trapped(ucontext_t *context, const siginfo_t *info)
{
    if (info->si_signo != SIGTRAP || info->si_code != SI_KERNEL)
        return false;
    cpu_set_pc(context, cpu_pc(context) - TRAP_SIZE);
    return true;
}

void cpu_begin_step(ucontext_t *context)
{
    context->uc_mcontext.gregs[REG_EFL] |= TRAP_FLAG;
}

bool cpu_end_step(ucontext_t *context, const siginfo_t *info)
{
    context->uc_mcontext.gregs[REG_EFL] &= ~TRAP_FLAG;
    return info->si_signo == SIGTRAP && (info->si_code == TRAP_TRACE || info->si_code == TRAP_BRKPT);
}

#endif
