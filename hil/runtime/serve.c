/* The request loop. runtime.h describes the model.
 *
 * An emulator takes as long over a return or a loop's turn as over dozens of other instructions. So what every
 * call passes through is inline and unrolled. */
#include "runtime.h"

struct hil_mailbox hil_mailbox;

struct copy {
    uint64_t to, from;
    uint32_t size;
};

struct fill {
    uint32_t address, size, byte;
};

/* The first failure is the cause; later ones follow from it. */
HIL_INLINE void conclude(enum hil_status status, uint32_t detail)
{
    struct hil_request *request = &hil_mailbox.level->request;
    if (request->status == HIL_PENDING) {
        request->status = status;
        request->detail = detail;
    }
}

void hil_fail(enum hil_status status, uint32_t detail)
{
    conclude(status, detail);
}

HIL_INLINE void call(struct hil_level *level, const struct hil_callee *callee, const void *frame, void *result)
{
    struct hil_meter *meter = level->meter;
    uint32_t clobbered;
    if (meter) {
        level->meter = NULL; /* a program is timed whole, not call by call */
        clobbered = hil_meter_invoke(meter, callee, frame, result);
        level->meter = meter;
    } else {
        clobbered = hil_invoke(callee, frame, result);
    }
    if (clobbered && level->request.flags & HIL_GUARDED)
        hil_fail(HIL_BAD_REGISTERS, clobbered);
}

bool hil_call(const struct hil_callee *callee, const void *frame, void *result)
{
    struct hil_level *level = hil_mailbox.level;
    uintptr_t program_sp = level->invoke_sp; /* a program's calls nest in the program's own */
    call(level, callee, frame, result);
    if (level->request.op == HIL_OP_PROGRAM) /* else it tells the host where the call's stack began */
        level->invoke_sp = program_sp;
    return level->request.status == HIL_PENDING;
}

HIL_INLINE bool canary_is_whole(void)
{
    const hil_word *words = HIL_AT(hil_word, hil_mailbox.canary);
    uint32_t differences = 0;
#pragma GCC unroll 16
    for (int i = 0; i < HIL_CANARY_BYTES / 4; i++)
        differences |= words[i] ^ HIL_CANARY * 0x01010101u;
    return !differences;
}

static void call_program(void *body)
{
    const struct hil_callee callee = {(uintptr_t)hil_op_program, 0, 0};
    uintptr_t frame[(HIL_CORE_BYTES + HIL_RESULT_BYTES) / sizeof(uintptr_t)];
    frame[0] = (uintptr_t)body;
    hil_call(&callee, frame, frame);
}

static void run_code(struct hil_level *level, void *body)
{
    const struct hil_request *request = &level->request;
    level->meter = HIL_AT(struct hil_meter, request->meter);
    bool has_tables = request->argument_count | request->buffers;
    struct hil_seal seal = has_tables ? hil_seal_tables(request) : (struct hil_seal){0, 0};
    hil_cpu_begin(&level->cpu);
    if (request->op == HIL_OP_CALL) /* the result replaces the body, so that the reply is one short read */
        call(level, body, (struct hil_callee *)body + 1, body);
    else if (request->op == HIL_OP_MAP)
        hil_op_map(body);
    else if (request->op == HIL_OP_LAUNCH)
        hil_op_launch(body);
    else if (request->op == HIL_OP_PROGRAM)
        call_program(body);
    uint32_t clobbered = hil_cpu_end(&level->cpu);
    if (request->flags & HIL_GUARDED && !canary_is_whole())
        hil_fail(HIL_BAD_STACK, 0);
    if (hil_mailbox.lower_fence && !hil_fences_stand())
        hil_fail(HIL_BAD_FENCE, 0);
    if (has_tables && !hil_tables_hold(request, seal))
        hil_fail(HIL_BAD_MEMORY, 0);
    if (clobbered && request->flags & HIL_GUARDED)
        hil_fail(HIL_BAD_REGISTERS, clobbered);
}

static void run(struct hil_level *level, struct hil_request *request)
{
    void *body = request + 1;
    const struct copy *copy = body;
    const struct fill *fill = body;
#pragma GCC unroll 8
    for (size_t i = 0; i < sizeof *request / 4; i++) /* volatile, or this would become a call of memcpy */
        ((volatile hil_word *)&level->request)[i] = ((hil_word *)request)[i];
    if (request->poison_size)
        hil_fill(HIL_AT(void, request->poison), HIL_POISON, request->poison_size);
    switch (request->op) {
    case HIL_OP_NOTHING:
        break;
    case HIL_OP_LEAVE:
        hil_mailbox.level = level->outer;
        hil_cpu_leave(&level->cpu);
    case HIL_OP_COPY:
        hil_cpu_copy(HIL_AT(void, copy->to), HIL_AT(void, copy->from), copy->size);
        break;
    case HIL_OP_FILL:
        hil_fill(HIL_AT(void, fill->address), (uint8_t)fill->byte, fill->size);
        break;
    default:
        run_code(level, body);
    }
    conclude(HIL_DONE, 0);
    request->detail = level->request.detail;
    request->status = level->request.status;
}

void hil_serve(void)
{
    struct hil_request *request = HIL_AT(struct hil_request, hil_mailbox.request);
    for (bool rung = false;; rung = true) {
        bool stay = request->flags & HIL_STAY;
        run(hil_mailbox.level, request);
        if (!stay) {
            if (rung)
                hil_bell_answer(hil_mailbox.bell);
            hil_park();
        }
        request = HIL_AT(struct hil_request, hil_bell_wait(hil_mailbox.bell));
    }
}

void hil_open_level(uintptr_t a, uintptr_t b, uintptr_t c, uintptr_t d)
{
    const uintptr_t entry[4] = {a, b, c, d};
    struct hil_level level; /* hil_again restarts the stack just below it */
    level.outer = hil_mailbox.level;
    level.stack_limit = hil_mailbox.stack_limit;
    hil_cpu_save(&level, entry);
    hil_mailbox.level = &level;
    hil_again();
}
