/* Native loops over a kernel: `map` and `launch`. device/batch.py and device/launch.py mirror the layouts.
 *
 * Progress is kept in the body, where the host finds it after a crash, a timeout or a cancel.
 */
#include "vm_context.h"

/* The narrow kinds widen to a word. The host picks HIL_MOVE_BYTES wherever alignment is in doubt. */
enum hil_move_kind { HIL_MOVE_WORD, HIL_MOVE_U8, HIL_MOVE_I8, HIL_MOVE_U16, HIL_MOVE_I16, HIL_MOVE_BYTES };

/* One piece of every case: from a column to the frame, or from the result to a column. */
struct hil_move {
    uint32_t column, stride, place;
    uint16_t kind, size;
};

struct hil_map {
    uint32_t index, count;
    struct hil_callee callee;
    struct hil_loan loan;
    uint32_t frame, result;
    uint16_t inputs, outputs;
    struct hil_move moves[];
};

struct hil_launch {
    struct hil_dim3 block_idx, thread_idx;
    struct hil_callee callee;
    struct hil_loan loan;
    uint32_t frame;
    struct hil_dim3 grid_dim, block_dim;
    uint32_t shared, shared_bytes;
};

static inline __attribute__((always_inline)) void move(const struct hil_move *how, uint32_t to, uint32_t from)
{
    uint32_t word;
    if (__builtin_expect(how->kind == HIL_MOVE_WORD, 1)) {
        word = *HIL_AT(uint32_t, from);
    } else if (how->kind == HIL_MOVE_BYTES) {
        hil_copy_bytes(HIL_AT(void, to), HIL_AT(void, from), how->size);
        return;
    } else if (how->kind <= HIL_MOVE_I8) {
        word = how->kind == HIL_MOVE_U8 ? *HIL_AT(uint8_t, from) : (uint32_t)*HIL_AT(int8_t, from);
    } else {
        word = how->kind == HIL_MOVE_U16 ? *HIL_AT(uint16_t, from) : (uint32_t)*HIL_AT(int16_t, from);
    }
    *HIL_AT(uint32_t, to) = word;
}

void hil_op_map(void *body)
{
    struct hil_map *map = body;
    const struct hil_move *outputs = map->moves + map->inputs, *end = outputs + map->outputs;
    struct hil_state saved, *state = hil_context_open(&map->loan, &saved);

    for (uint32_t index = map->index; index < map->count; map->index = ++index) {
        const struct hil_move *how = map->moves;
        for (; how != outputs; how++)
            move(how, how->place, how->column + index * how->stride);
        state->workspace_used = 0;
        if (!hil_call(&map->callee, HIL_AT(void, map->frame), HIL_AT(void, map->result)))
            break;
        for (; how != end; how++)
            move(how, how->column + index * how->stride, how->place);
    }
    hil_context_close(state, &saved);
}

static void assign(struct hil_dim3 *to, const struct hil_dim3 *from)
{
    to->x = from->x;
    to->y = from->y;
    to->z = from->z;
}

/* Count with x fastest. False when the index has come round to zero. */
static bool advance(struct hil_dim3 *index, const struct hil_dim3 *size)
{
    if (++index->x < size->x)
        return true;
    index->x = 0;
    if (++index->y < size->y)
        return true;
    index->y = 0;
    if (++index->z < size->z)
        return true;
    index->z = 0;
    return false;
}

static bool run_block(struct hil_launch *launch, struct hil_state *state)
{
    uintptr_t result[HIL_RESULT_BYTES / sizeof(uintptr_t)];

    /* No block may depend on what the one before it left. */
    hil_fill(HIL_AT(void, launch->shared), HIL_POISON, launch->shared_bytes);
    assign(&state->block_idx, &launch->block_idx);
    do {
        assign(&state->thread_idx, &launch->thread_idx);
        state->workspace_used = 0;
        if (!hil_call(&launch->callee, HIL_AT(void, launch->frame), result))
            return false;
    } while (advance(&launch->thread_idx, &launch->block_dim));
    return true;
}

void hil_op_launch(void *body)
{
    struct hil_launch *launch = body;
    struct hil_state saved, *state = hil_context_open(&launch->loan, &saved);

    assign(&state->grid_dim, &launch->grid_dim);
    assign(&state->block_dim, &launch->block_dim);
    state->shared = launch->shared;
    state->shared_bytes = launch->shared_bytes;
    while (run_block(launch, state) && advance(&launch->block_idx, &launch->grid_dim)) {
    }
    hil_context_close(state, &saved);
}
