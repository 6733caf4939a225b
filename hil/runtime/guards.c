/* Memory guards. They are checked here, so that they cost the host no round trip. */
#include "runtime.h"

void hil_fill(void *start, uint8_t byte, size_t size)
{
    /* volatile, or the compiler would call memset, which the runtime does not have */
    volatile uint8_t *at = start, *end = at + size;
    uint32_t four = byte * 0x01010101u;
    while (at < end && (uintptr_t)at & 3)
        *at++ = byte;
    for (; end - at >= 32; at += 32) {
        volatile hil_word *w = (volatile hil_word *)at;
        w[0] = four, w[1] = four, w[2] = four, w[3] = four;
        w[4] = four, w[5] = four, w[6] = four, w[7] = four;
    }
    while (at < end)
        *at++ = byte;
}

static bool filled(uintptr_t address, uint8_t byte, uint32_t size)
{
    const uint8_t *at = HIL_AT(uint8_t, address), *end = at + size;
    uint32_t four = byte * 0x01010101u, differences = 0;
    while (at < end && (uintptr_t)at & 3)
        differences |= *at++ ^ byte;
    for (; end - at >= 16; at += 16) {
        const hil_word *w = (const hil_word *)at;
        differences |= (w[0] ^ four) | (w[1] ^ four) | (w[2] ^ four) | (w[3] ^ four);
    }
    while (at < end)
        differences |= *at++ ^ byte;
    return !differences;
}

/* Each step is a bijection, so a change to one word always shows. The rotation keeps two flipped sign bits
 * from cancelling. device/call/guards.py has the same function. */
#define MIX(sum, value) (((value) + ((sum) >> 15 | (sum) << 17)) * 0x9E3779B1u)

static uint32_t checksum(uint32_t address, uint32_t size)
{
    const uint8_t *at = HIL_AT(uint8_t, address), *end = at + size;
    uint32_t sum = 0;
    for (; at < end && (uintptr_t)at & 3; at++)
        sum = MIX(sum, *at);
    for (; end - at >= 32; at += 32) {
        const hil_word *w = (const hil_word *)at;
        sum = MIX(sum, w[0]), sum = MIX(sum, w[1]), sum = MIX(sum, w[2]), sum = MIX(sum, w[3]);
        sum = MIX(sum, w[4]), sum = MIX(sum, w[5]), sum = MIX(sum, w[6]), sum = MIX(sum, w[7]);
    }
    for (; at < end; at++)
        sum = MIX(sum, *at);
    return sum;
}

/* An argument's guard goes on through the padding behind it, which `pad_mask` gives. */
static bool intact(const struct hil_guard *guard, uint32_t pad_mask)
{
    uint32_t end = guard->address + guard->size, padding = guard->width ? -end & pad_mask : 0;
    return filled(guard->address - guard->width, guard->pattern, guard->width) &&
           filled(end, guard->pattern, guard->width + padding) &&
           (!guard->is_const || checksum(guard->address, guard->size) == guard->checksum);
}

/* The tables lie among what they guard, and an overrun that zeroed them must not pass for no damage. */
static uint32_t table_checksum(const struct hil_request *request, uint32_t buffer_count)
{
    return checksum(request->arguments, request->argument_count * sizeof(struct hil_guard)) +
           checksum(request->buffers, buffer_count * sizeof(struct hil_guard));
}

struct hil_seal hil_seal_tables(const struct hil_request *request)
{
    struct hil_seal seal = {0, 0};
    struct hil_guard *guards = HIL_AT(struct hil_guard, request->arguments);
    for (uint32_t i = 0; i < request->argument_count; i++)
        if (guards[i].is_const)
            guards[i].checksum = checksum(guards[i].address, guards[i].size);
    guards = HIL_AT(struct hil_guard, request->buffers);
    while (guards && guards[seal.buffer_count].address)
        seal.buffer_count++;
    seal.checksum = table_checksum(request, seal.buffer_count);
    return seal;
}

static bool all_intact(uint32_t table, uint32_t count, uint32_t pad_mask)
{
    for (uint32_t i = 0; i < count; i++)
        if (!intact(HIL_AT(struct hil_guard, table) + i, pad_mask))
            return false;
    return true;
}

bool hil_tables_hold(const struct hil_request *request, struct hil_seal seal)
{
    return table_checksum(request, seal.buffer_count) == seal.checksum &&
           all_intact(request->arguments, request->argument_count, HIL_ALIGN - 1) &&
           all_intact(request->buffers, seal.buffer_count, 0);
}

bool hil_fences_stand(void)
{
    const struct hil_mailbox *box = &hil_mailbox;
    uintptr_t heap_end = box->heap_break ? *HIL_AT(hil_word, box->heap_break) : 0;
    return (heap_end <= box->lower_fence || heap_end > box->gap_end) &&
           filled(box->lower_fence, HIL_POISON, box->lower_size) &&
           filled(box->upper_fence, HIL_POISON, box->upper_size);
}
