/* Patching code, and watchpoints.
 *
 * While the core runs, the pages of a watched range are read-only. A write to one faults; the stub then opens
 * them, steps the instruction and asks watch_hit. The fault tells where a write starts but not its width,
 * so the watched bytes around it are also compared.
 */
#include "agent.h"

#define REACH 2048 /* no instruction writes further than this from the address of its fault */

static struct watch {
    uintptr_t start, end;
    uintptr_t near_start, near_end;
    uint8_t before[2 * REACH];
} watches[MAX_WATCHES];
static size_t watch_count;
static bool watches_armed;
static uintptr_t claimed;

static uintptr_t page_of(uintptr_t address)
{
    return address & -agent.page_size;
}

static void protect(uintptr_t start, uintptr_t end, int protection)
{
    if (start - agent.ram.address < agent.ram.size)
        protection |= PROT_EXEC;
    cpu_syscall(SYS_mprotect, (long)page_of(start), (long)(end - page_of(start)), protection, 0);
}

void patch_code(struct patch *patch)
{
    char *code = (char *)patch->address;
    uint32_t original = 0;
    patch->done = cpu_copy(&original, code, TRAP_SIZE);
    if (!patch->done)
        return;
    /* Pages outside RAM that can be written without help are data, and must stay writable. */
    if (!cpu_copy(code, &patch->instruction, TRAP_SIZE)) {
        protect(patch->address, patch->address + TRAP_SIZE, PROT_READ | PROT_WRITE | PROT_EXEC);
        patch->done = cpu_copy(code, &patch->instruction, TRAP_SIZE);
        protect(patch->address, patch->address + TRAP_SIZE, PROT_READ | PROT_EXEC);
    }
    __builtin___clear_cache(code, code + TRAP_SIZE);
    patch->instruction = original;
}

static bool is_writable(uintptr_t start, uintptr_t end)
{
    for (uintptr_t at = start; at < end; at = page_of(at) + agent.page_size)
        if (!cpu_copy((void *)at, (void *)at, 1))
            return false;
    return true;
}

size_t watch_set(const struct range *ranges, size_t count)
{
    watch_count = 0;
    for (size_t i = 0; i < count && i < MAX_WATCHES; i++) {
        struct watch *watch = &watches[watch_count];
        watch->start = ranges[i].address;
        watch->end = ranges[i].address + ranges[i].size;
        watch_count += is_writable(watch->start, watch->end);
    }
    return watch_count;
}

void watch_arm(bool armed)
{
    if (armed == watches_armed)
        return;
    watches_armed = armed;
    for (size_t i = 0; i < watch_count; i++)
        protect(watches[i].start, watches[i].end, armed ? PROT_READ : PROT_READ | PROT_WRITE);
}

bool watch_claims(uintptr_t fault)
{
    bool ours = false;
    for (size_t i = 0; watches_armed && i < watch_count; i++)
        ours |= page_of(fault) >= page_of(watches[i].start) && page_of(fault) < watches[i].end;
    if (!ours)
        return false;
    claimed = fault;
    for (struct watch *watch = watches; watch < watches + watch_count; watch++) {
        watch->near_start = watch->start > fault - REACH ? watch->start : fault - REACH;
        watch->near_end = watch->end < fault + REACH ? watch->end : fault + REACH;
        if (watch->near_start < watch->near_end)
            cpu_copy(watch->before, (void *)watch->near_start, watch->near_end - watch->near_start);
    }
    return true;
}

uintptr_t watch_hit(bool completed)
{
    for (const struct watch *watch = watches; watch < watches + watch_count; watch++) {
        if (completed && claimed >= watch->start && claimed < watch->end)
            return watch->start;
        for (uintptr_t at = watch->near_start; at < watch->near_end; at++)
            if (*(volatile uint8_t *)at != watch->before[at - watch->near_start])
                return watch->start;
    }
    return 0;
}
