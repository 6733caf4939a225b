/* What a kernel can ask of hil: its place in a launch, shared memory, and the workspace. */
#ifndef HIL_H
#define HIL_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

struct hil_dim3 {
    uint32_t x, y, z;
};

/* The runtime fills this in. Its layout is fixed, since it is compiled into firmware. */
struct hil_state {
    struct hil_dim3 block_idx, thread_idx, grid_dim, block_dim;
    uint32_t shared, shared_bytes;
    uint32_t workspace, workspace_bytes, workspace_used;
};

#ifndef HIL_RUNTIME_H

/* Weak, so that every file may include this header. An ordinary call is a grid of one thread. */
extern struct hil_state hil_context;
__attribute__((weak, used)) struct hil_state hil_context = {
    {0, 0, 0}, {0, 0, 0}, {1, 1, 1}, {1, 1, 1}, 0, 0, 0, 0, 0,
};

#define hil_block_idx (((const struct hil_state *)&hil_context)->block_idx)
#define hil_thread_idx (((const struct hil_state *)&hil_context)->thread_idx)
#define hil_grid_dim (((const struct hil_state *)&hil_context)->grid_dim)
#define hil_block_dim (((const struct hil_state *)&hil_context)->block_dim)

/* The block's `shared_bytes` of memory, or NULL if the launch asked for none. */
static inline void *hil_shared(void)
{
    return (void *)(uintptr_t)hil_context.shared;
}

static inline size_t hil_shared_bytes(void)
{
    return hil_context.shared_bytes;
}

/* Scratch memory, aligned to 8 bytes, that lasts until the kernel returns. NULL if the workspace is full,
 * or the kernel was not called by a program, `map` or `launch`. */
static inline void *hil_workspace_alloc(size_t size)
{
    uint32_t used = hil_context.workspace_used;
    if (!hil_context.workspace || size > hil_context.workspace_bytes - used)
        return NULL;
    hil_context.workspace_used = used + (((uint32_t)size + 7u) & ~7u);
    return (void *)(uintptr_t)(hil_context.workspace + used);
}

/* Give back `memory` and everything that was allocated after it. */
static inline void hil_workspace_free(void *memory)
{
    uintptr_t offset = (uintptr_t)memory - hil_context.workspace;
    if (memory && offset < hil_context.workspace_used)
        hil_context.workspace_used = (uint32_t)offset;
}

#endif

#ifdef __cplusplus
}
#endif

#endif
