/* The runtime: what runs on the device on behalf of the host. device/wire.py mirrors these layouts.
 *
 * The host stops the firmware anywhere and jumps to hil_enter. That opens a *level*: it masks interrupts, moves
 * to our stack and saves what a debugger cannot. A level serves requests one after another, and between them
 * waits at hil_parked (the host comes back through hil_again) or at the doorbell. HIL_OP_LEAVE puts everything
 * back and stops at hil_left. A stop inside a request can open another level, so levels nest.
 *
 * An *upcall* is a request in the other direction: C calls a *stub*, and Python answers as a mock or a callback.
 * The stub masks interrupts, puts the registers in `struct hil_upcall`, answers the doorbell and waits there. The
 * host sets the action and rings. Where there is no doorbell, or the caller may not use it, the stub stops at
 * hil_upcall_trap instead, with the registers as the caller left them. The device has one such struct, so a host
 * that makes calls meanwhile keeps a copy.
 *
 * All of our own memory lies below 4 GiB, on the host too, so addresses in requests have 32 bits.
 */
#ifndef HIL_RUNTIME_H
#define HIL_RUNTIME_H

#include "cpu.h"

/* Word indices, for the assembly. Assertions below hold them to the structs. */
#define HIL_MAILBOX_LEVEL 0
#define HIL_MAILBOX_STACK_TOP 1
#define HIL_MAILBOX_STACK_LIMIT 2
#define HIL_MAILBOX_CANARY 4
#define HIL_MAILBOX_BELL 5
#define HIL_MAILBOX_USES_FPU 6
#define HIL_MAILBOX_UPCALL 7
#define HIL_LEVEL_INVOKE_SP 0
#define HIL_LEVEL_PLATFORM_REGISTER 1
#define HIL_UPCALL_ACTION 0
#define HIL_UPCALL_STUB 1
#define HIL_UPCALL_SP 2
#define HIL_UPCALL_FLAGS 3
#define HIL_UPCALL_FRAME 4

/* Byte offsets, likewise */
#define HIL_CALLEE_STACK_BYTES __SIZEOF_POINTER__
#define HIL_CALLEE_USES_FP (__SIZEOF_POINTER__ + 4)
#if defined(__arm__)
#define HIL_UPCALL_FP_FRAME (4 * HIL_UPCALL_FRAME + HIL_CORE_BYTES)
#define HIL_UPCALL_SAVED (HIL_UPCALL_FP_FRAME + HIL_FP_BYTES)
#define HIL_UPCALL_SP_LIMIT (HIL_UPCALL_SAVED + 40)
#endif

#define HIL_WITH_MVE 2    /* as the value of uses_fpu */
#define HIL_FROM_UPCALL 2 /* beside PRIMASK, in a level that is left to hil_upcall_leave */
#define HIL_HAS_FP 4      /* in an upcall's flags: its frame has the FP registers. This is CONTROL.FPCA */

/* An upcall's action. The device sets HIL_ASKING once it has saved all else, so that the host may then move a
 * halted core straight to hil_upcall_leave. The host replaces it with one of the others. */
#define HIL_RETURN 1    /* load the frame's core registers, and return to the caller */
#define HIL_RETURN_FP 2 /* and its FP registers too */
#define HIL_STOP 3      /* stop at hil_upcall_trap */
#define HIL_SERVE 4     /* Cortex-M: open a level for the doorbell's request. Leaving it acts on the action again */
#define HIL_SAVE_FP 5   /* Cortex-M: ask again, with the FP registers */
#define HIL_ASKING 0x6B

#ifndef __ASSEMBLER__

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef uint32_t __attribute__((may_alias)) hil_word;

#define HIL_AT(type, address) ((type *)(uintptr_t)(address))

/* Huge as an integer and as a float, so that it cannot hide within a tolerance. */
#define HIL_POISON 0x7F
#define HIL_CANARY 0xC0
#define HIL_CANARY_BYTES 64
#define HIL_ALIGN 16

enum hil_op {
    HIL_OP_NOTHING,
    HIL_OP_LEAVE,
    HIL_OP_COPY,
    HIL_OP_FILL,
    HIL_OP_CALL,
    HIL_OP_MAP,
    HIL_OP_LAUNCH,
    HIL_OP_PROGRAM,
};

enum hil_flag {
    HIL_STAY = 1,    /* answer through the doorbell and wait there */
    HIL_GUARDED = 2, /* check the stack and the callee-saved registers */
};

enum hil_status {
    HIL_PENDING,
    HIL_BAD_MEMORY, /* the host looks for the place itself */
    HIL_BAD_STACK,
    HIL_BAD_REGISTERS, /* detail: a bit for each register, as `callee_saved` in hil/arch lists them */
    HIL_OVER_BUDGET,
    HIL_BAD_FENCE,
    HIL_DONE = 0x600DD09E, /* no stray store is likely to fake this */
};

/* The operation's own body follows. */
struct hil_request {
    uint32_t status, detail;
    uint8_t op, flags;
    uint16_t argument_count;
    uint32_t arguments;           /* struct hil_guard[argument_count] */
    uint32_t buffers;             /* struct hil_guard[], ended by address 0; or 0 */
    uint32_t poison, poison_size; /* the previous call's arguments */
    uint32_t meter;               /* struct hil_meter, or 0 */
};

struct hil_guard {
    uint32_t address, size;
    uint16_t width; /* of the guard bytes at each end */
    uint8_t pattern, is_const;
    uint32_t checksum;
};

/* A frame holds the core argument registers, the FP ones if `uses_fp`, then `stack_bytes` of arguments. */
struct hil_callee {
    uintptr_t function;
    uint32_t stack_bytes, uses_fp;
};

struct hil_level {
    uintptr_t invoke_sp;
    uintptr_t platform_register; /* r9, which some firmware reserves */
    struct hil_level *outer;
    struct hil_request request; /* a copy, out of reach of an overrun argument */
    struct hil_meter *meter;
    uintptr_t stack_limit;
    struct hil_cpu cpu;
};

struct hil_upcall {
    uintptr_t action;
    uintptr_t stub; /* an address just past it */
    uintptr_t sp;   /* at the function's entry */
    uintptr_t flags;
    uint8_t frame[HIL_CORE_BYTES + HIL_FP_BYTES];
#if defined(__arm__)
    uint32_t primask, r4_to_r11[8], lr, sp_limit; /* The stack for the wait lies below this struct. */
#endif
};

struct hil_mailbox {
    struct hil_level *level;
    uintptr_t stack_top, stack_limit; /* for the next level; a limit of 0 means the firmware's own stack */
    uintptr_t request;
    uintptr_t canary; /* the bottom of our stack */
    struct hil_bell *bell;
    uintptr_t uses_fpu; /* else we keep off it: an RTOS may not expect an FP context */
    struct hil_upcall *upcall;
    uintptr_t upcall_check; /* its complement, else the stubs stop. Booting firmware may fill our RAM */
    /* Poison around our RAM, where that lies between the firmware's heap and stack; else all 0. */
    uintptr_t lower_fence, lower_size, upper_fence, upper_size;
    uintptr_t heap_break, gap_end; /* the variable that holds the heap's end, or 0; and how far that could go */
};

extern struct hil_mailbox hil_mailbox;

#define HIL_AT_BYTE(type, member, offset) \
    _Static_assert(offsetof(struct type, member) == (offset), "the assembly has " #type "." #member " elsewhere")
#define HIL_AT_WORD(type, member, index) HIL_AT_BYTE(type, member, (index) * sizeof(uintptr_t))
/* For members that one instruction loads or stores together. */
#define HIL_IN_A_ROW(type, first, next) \
    HIL_AT_BYTE(type, next, offsetof(struct type, first) + sizeof(((struct type *)0)->first))

HIL_AT_WORD(hil_mailbox, level, HIL_MAILBOX_LEVEL);
HIL_AT_WORD(hil_mailbox, stack_top, HIL_MAILBOX_STACK_TOP);
HIL_AT_WORD(hil_mailbox, stack_limit, HIL_MAILBOX_STACK_LIMIT);
HIL_AT_WORD(hil_mailbox, bell, HIL_MAILBOX_BELL);
HIL_AT_WORD(hil_mailbox, uses_fpu, HIL_MAILBOX_USES_FPU);
HIL_AT_WORD(hil_mailbox, upcall, HIL_MAILBOX_UPCALL);
HIL_IN_A_ROW(hil_mailbox, upcall, upcall_check);
HIL_AT_WORD(hil_level, invoke_sp, HIL_LEVEL_INVOKE_SP);
HIL_AT_WORD(hil_level, platform_register, HIL_LEVEL_PLATFORM_REGISTER);
HIL_AT_BYTE(hil_callee, function, 0);
HIL_AT_BYTE(hil_callee, stack_bytes, HIL_CALLEE_STACK_BYTES);
HIL_AT_BYTE(hil_callee, uses_fp, HIL_CALLEE_USES_FP);
HIL_IN_A_ROW(hil_callee, function, stack_bytes);
HIL_IN_A_ROW(hil_callee, stack_bytes, uses_fp);
HIL_AT_WORD(hil_upcall, action, HIL_UPCALL_ACTION);
HIL_AT_WORD(hil_upcall, stub, HIL_UPCALL_STUB);
HIL_AT_WORD(hil_upcall, sp, HIL_UPCALL_SP);
HIL_AT_WORD(hil_upcall, flags, HIL_UPCALL_FLAGS);
HIL_AT_WORD(hil_upcall, frame, HIL_UPCALL_FRAME);
HIL_AT_BYTE(hil_upcall, action, 0);
HIL_IN_A_ROW(hil_upcall, action, stub);
HIL_IN_A_ROW(hil_upcall, stub, sp);
HIL_IN_A_ROW(hil_upcall, sp, flags);
HIL_IN_A_ROW(hil_upcall, flags, frame);
#if defined(__arm__)
HIL_AT_BYTE(hil_upcall, primask, HIL_UPCALL_SAVED);
HIL_IN_A_ROW(hil_upcall, primask, r4_to_r11);
HIL_IN_A_ROW(hil_upcall, r4_to_r11, lr);
HIL_AT_BYTE(hil_upcall, sp_limit, HIL_UPCALL_SP_LIMIT);
HIL_IN_A_ROW(hil_cpu, fpscr, vpr);
HIL_IN_A_ROW(hil_cpu, vpr, s);
#endif

/* Call a kernel. `result` has room for HIL_RESULT_BYTES; both pointers are word-aligned, and may overlap.
 * False means that the request has failed, and the operation must return at once. */
bool hil_call(const struct hil_callee *callee, const void *frame, void *result);

void hil_fail(enum hil_status status, uint32_t detail);

/* The operations. They run with interrupts as the firmware left them. */
void hil_op_map(void *body);
void hil_op_launch(void *body);
void hil_op_program(void *body);

/* Assembly. Returns a bit for each callee-saved register that the function did not preserve. */
uint32_t hil_invoke(const struct hil_callee *callee, const void *frame, void *result);
void hil_nothing(void);
_Noreturn void hil_again(void);
_Noreturn void hil_park(void);

/* serve.c, for the assembly */
_Noreturn void hil_open_level(uintptr_t a, uintptr_t b, uintptr_t c, uintptr_t d);
_Noreturn void hil_serve(void);

/* guards.c */
void hil_fill(void *start, uint8_t byte, size_t size);
struct hil_seal {
    uint32_t buffer_count, checksum;
};
struct hil_seal hil_seal_tables(const struct hil_request *request);
bool hil_tables_hold(const struct hil_request *request, struct hil_seal seal);
bool hil_fences_stand(void);

/* meter.c */
uint32_t hil_meter_invoke(struct hil_meter *meter, const struct hil_callee *callee, const void *frame,
                          void *result);

/* doorbell.c */
void hil_bell_answer(struct hil_bell *bell);
uintptr_t hil_bell_wait(struct hil_bell *bell); /* answers too, and gives the next request */
uintptr_t hil_bell_request(const struct hil_bell *bell);

#endif
#endif
