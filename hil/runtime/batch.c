/* Native loops over a kernel: `map` and `launch`. device/{cases,batch,launch}.py mirror the layouts.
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

/* It follows the operation's own fields. */
struct hil_batch {
    struct hil_callee callee;
    struct hil_loan loan;
    uint32_t frame, result;
    uint16_t inputs, outputs;
    struct hil_move moves[];
};

/* The host ends a long run early by clearing `count`. */
struct hil_map {
    volatile uint32_t index, count;
};

struct hil_launch {
    struct hil_dim3 block_idx, thread_idx, grid_dim, block_dim;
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

static inline __attribute__((always_inline)) bool run_case(const struct hil_batch *batch,
                                                           struct hil_state *state, uint32_t index)
{
    const struct hil_move *how = batch->moves, *end = how + batch->inputs;
    for (; how != end; how++)
        move(how, how->place, how->column + index * how->stride);
    state->workspace_used = 0;
    if (!hil_call(&batch->callee, HIL_AT(void, batch->frame), HIL_AT(void, batch->result)))
        return false;
    for (end += batch->outputs; how != end; how++)
        move(how, how->column + index * how->stride, how->place);
    return true;
}

void hil_op_map(void *body)
{
    struct hil_map *map = body;
    const struct hil_batch *batch = (const struct hil_batch *)(map + 1);
    struct hil_state saved, *state = hil_context_open(&batch->loan, &saved);

    for (uint32_t index = map->index; index < map->count && run_case(batch, state, index);)
        map->index = ++index;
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

static bool run_block(struct hil_launch *launch, const struct hil_batch *batch, struct hil_state *state)
{
    /* No block may depend on what the one before it left. */
    hil_fill(HIL_AT(void, launch->shared), HIL_POISON, launch->shared_bytes);
    assign(&state->block_idx, &launch->block_idx);
    do {
        assign(&state->thread_idx, &launch->thread_idx);
        if (!run_case(batch, state, 0))
            return false;
    } while (advance(&launch->thread_idx, &launch->block_dim));
    return true;
}

void hil_op_launch(void *body)
{
    struct hil_launch *launch = body;
    const struct hil_batch *batch = (const struct hil_batch *)(launch + 1);
    struct hil_state saved, *state = hil_context_open(&batch->loan, &saved);

    assign(&state->grid_dim, &launch->grid_dim);
    assign(&state->block_dim, &launch->block_dim);
    state->shared = launch->shared;
    state->shared_bytes = launch->shared_bytes;
    while (run_block(launch, batch, state) && advance(&launch->block_idx, &launch->grid_dim)) {
    }
    hil_context_close(state, &saved);
}
