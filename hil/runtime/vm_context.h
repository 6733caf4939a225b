/* The runtime's side of hil.h. */
#ifndef HIL_VM_CONTEXT_H
#define HIL_VM_CONTEXT_H

#include "runtime.h"

#include "include/hil.h"

/* `state` is the address of the image's hil_context, or 0. The workspace's size is a multiple of 8. */
struct hil_loan {
    uint32_t state, workspace, workspace_bytes;
};

/* Lend the workspace to the kernels that follow. What the context held goes into `saved`, since requests
 * nest; `saved` also stands in for the context of an image that has none. */
struct hil_state *hil_context_open(const struct hil_loan *loan, struct hil_state *saved);
void hil_context_close(struct hil_state *state, const struct hil_state *saved);

void hil_copy_bytes(void *to, const void *from, uint32_t size);

#endif
