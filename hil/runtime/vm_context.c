#include "vm_context.h"

void hil_copy_bytes(void *to, const void *from, uint32_t size)
{
    /* Volatile, or the compiler calls a memcpy that we do not have. */
    volatile uint8_t *out = to;
    const uint8_t *in = from;
    while (size--)
        *out++ = *in++;
}

struct hil_state *hil_context_open(const struct hil_loan *loan, struct hil_state *saved)
{
    struct hil_state *state = saved;
    if (loan->state) {
        state = HIL_AT(struct hil_state, loan->state);
        hil_copy_bytes(saved, state, sizeof *state);
    }
    state->workspace = loan->workspace;
    state->workspace_bytes = loan->workspace_bytes;
    state->workspace_used = 0;
    return state;
}

void hil_context_close(struct hil_state *state, const struct hil_state *saved)
{
    if (state != saved)
        hil_copy_bytes(state, saved, sizeof *state);
}
