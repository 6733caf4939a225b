/* Entering and leaving the runtime, and calling a kernel, on Cortex-M. Armv6-M instructions unless marked. */
#include "assembly.h"

#define MPU_CTRL 0xE000ED94
#define PAD 128 /* keeps the runtime's own frames out of the kernel's stack figure */

/* System registers fault when read without privilege. Uses r4. */
.macro if_unprivileged label
    mrs r4, ipsr
    cmp r4, #0
    bne 9f
    mrs r4, control
    lsls r4, #31
    bne \label
9:
.endm

/* A debugger sees memory, not the M7's or M55's caches: clean and invalidate them. Uses r4-r8, r10, lr. */
.macro sync_caches
#if MAINLINE && defined(__ARM_FEATURE_DSP)
    bl hil_sync_caches
#endif
.endm

    .text
#if MAINLINE && defined(__ARM_FEATURE_DSP)
function hil_sync_caches
    if_unprivileged 4f
    ldr r4, =0xE000ED14     /* CCR */
    ldr r5, [r4]
    tst r5, #1 << 16        /* DC */
    beq 3f
    movs r6, #0
    str r6, [r4, #0x70]     /* CSSELR: the level 1 data cache */
    dsb
    ldr r6, [r4, #0x6C]     /* CCSIDR */
    ubfx r7, r6, #13, #15   /* sets - 1 */
    ubfx r6, r6, #3, #10    /* ways - 1 */
1:  mov r8, r6
2:  lsl r10, r8, #30        /* the M7, M55 and M85 all have four ways of 32-byte lines */
    orr r10, r10, r7, lsl #5
    str r10, [r4, #0x260]   /* DCCISW */
    subs r8, #1
    bpl 2b
    subs r7, #1
    bpl 1b
3:  dsb
    tst r5, #1 << 17        /* IC */
    it ne
    strne r5, [r4, #0x23C]  /* ICIALLU */
    dsb
    isb
4:  bx lr
end hil_sync_caches
#endif

/* Nothing touches the firmware's stack, which may be full or invalid. */
function hil_enter
    mrs r0, primask
    cpsid i
    .global hil_enter_masked
    .thumb_func
hil_enter_masked:           /* r0: PRIMASK as it was, and perhaps HIL_FROM_UPCALL */
    mov r1, sp
    movs r2, #0
    movs r3, #0
    if_unprivileged 1f
    ldr r4, =MPU_CTRL       /* with the MPU on, our RAM needs the background region */
    ldr r5, [r4]
    movs r6, #5
    ands r6, r5
    cmp r6, #1
    bne 1f
    movs r3, r5
    adds r5, #4
    str r5, [r4]
    dsb
    isb
1:  sync_caches
    ldr r5, =hil_mailbox
    ldr r6, [r5, #4 * HIL_MAILBOX_STACK_TOP]
    ldr r7, [r5, #4 * HIL_MAILBOX_STACK_LIMIT]
    movs r5, #0
    swap_limit r5, r2
    mov sp, r6
#if HAS_LIMITS              /* a scheduler that sets no PSPLIM would leave ours in force for its other tasks */
    cbnz r2, 3f
    mrs r4, control
    lsls r4, #30            /* SPSEL */
    bmi 4f
#endif
3:  cmp r7, #0
    bne 2f
4:  movs r7, r2
2:  swap_limit r7, r5
    mov r4, r9
    sub sp, #8
    str r4, [sp, #4]
    bl hil_open_level
end hil_enter

function hil_again
    cpsid i
    sync_caches
    ldr r0, =hil_mailbox
    ldr r0, [r0, #4 * HIL_MAILBOX_LEVEL]
    lsrs r0, #3
    lsls r0, #3
    mov sp, r0
#if MAY_HAVE_MVE
    bl hil_cpu_unpredicate
#endif
    bl hil_serve
end hil_again

function hil_park
    sync_caches
    bl hil_parking
end hil_park

/* (primask, sp, sp_limit, mpu_ctrl or 0 if untouched) */
function hil_switch_back
#if MAINLINE || __ARM_ARCH >= 8
    clrex                   /* as an exception return does: a call may have changed what `ldrex` read */
#endif
    sync_caches
    movs r5, #0
    swap_limit r5, r6
    mov sp, r1
    swap_limit r2, r6
    cmp r3, #0
    beq 1f
    ldr r4, =MPU_CTRL
    str r3, [r4]
    dsb
1:  cmp r0, #HIL_FROM_UPCALL
    blo 2f
    bl hil_upcall_leave
2:  bl hil_left
end hil_switch_back

/* The host steps the first instruction, so that what is pending is taken in the firmware's own context. */
function hil_unmask
    msr primask, r0
    isb
    bl hil_left
end hil_unmask

/* Set `bit` in r0 if `register` does not hold what r3 does. Uses r1, r2. */
.macro differs register, bit
    mov r1, \register
    eors r1, r3
    subs r2, r1, #1
    sbcs r1, r2
    lsls r1, #\bit
    orrs r0, r1
.endm

.macro sentinel register, value
#if MAINLINE
    mov \register, #\value
#else
    ldr r3, =\value
    mov \register, r3
#endif
.endm

.macro check register, value, bit
    ldr r3, =\value
    differs \register, \bit
.endm

/* (callee, frame, result). It comes first, beside `map`'s loop: QEMU links branches only within a page. */
    .section .hil_invoke, "ax", %progbits
function hil_invoke
#if MAINLINE
    push {r0, r2, r3, r4-r11, lr}
#else
    push {r4-r7, lr}
    mov r4, r8
    mov r5, r9
    mov r6, r10
    mov r7, r11
    push {r4-r7}
    push {r0, r2, r3}
#endif
    sub sp, #PAD
    ldr r3, =hil_mailbox
    ldr r3, [r3, #4 * HIL_MAILBOX_LEVEL]
    mov r4, sp
    str r4, [r3, #4 * HIL_LEVEL_INVOKE_SP]
    ldr r3, [r3, #4 * HIL_LEVEL_PLATFORM_REGISTER]
    mov r9, r3
    ldm r0!, {r5, r6, r7}   /* function, stack_bytes, uses_fp */
    mov r12, r5
    str r6, [sp, #PAD + 8]
    str r7, [sp, #PAD]
    movs r2, #HIL_CORE_BYTES
    adds r2, r1
#if MAINLINE
    cbz r7, 1f
    vldm r2!, {s0-s15}
#endif
1:  cmp r6, #0
    beq 3f
    subs r4, r6
    mov sp, r4
2:  subs r6, #4
    ldr r3, [r2, r6]
    str r3, [r4, r6]
    bne 2b
3:  sentinel r4, 0x44444444
    sentinel r5, 0x55555555
    sentinel r6, 0x66666666
    sentinel r7, 0x77777777
    sentinel r8, 0x88888888
    sentinel r10, 0xAAAAAAAA
    sentinel r11, 0xBBBBBBBB
    ldm r1, {r0-r3}
    blx r12

    ldr r2, =hil_mailbox    /* trust no register that the kernel could have changed */
    ldr r2, [r2, #4 * HIL_MAILBOX_LEVEL]
    mov lr, r2
    ldr r2, [r2, #4 * HIL_LEVEL_INVOKE_SP]
    mov r12, sp
    mov sp, r2
    ldr r2, [sp, #PAD + 4]
    stm r2!, {r0, r1}
#if MAINLINE
    ldr r0, [sp, #PAD]
    cbz r0, 4f
    vstm r2, {s0-s7}
4:  ldr r0, [sp, #PAD + 8]  /* the common case, without a branch for each register */
    add r0, r12
    mov r1, sp
    eors r0, r1
    ldr r1, [lr, #4 * HIL_LEVEL_PLATFORM_REGISTER]
    eor r1, r9
    orrs r0, r1
    .irp pair, "r4, #0x44444444", "r5, #0x55555555", "r6, #0x66666666", "r7, #0x77777777", \
               "r8, #0x88888888", "r10, #0xAAAAAAAA", "r11, #0xBBBBBBBB"
    eor r1, \pair
    orrs r0, r1
    .endr
    beq 5f
#endif
    movs r0, #0
    check r4, 0x44444444, 0
    check r5, 0x55555555, 1
    check r6, 0x66666666, 2
    check r7, 0x77777777, 3
    check r8, 0x88888888, 4
    mov r3, lr
    ldr r3, [r3, #4 * HIL_LEVEL_PLATFORM_REGISTER]
    differs r9, 5
    check r10, 0xAAAAAAAA, 6
    check r11, 0xBBBBBBBB, 7
    ldr r3, [sp, #PAD + 8]
    add r3, r12
    differs sp, 8
5:  add sp, #PAD + 12
#if MAINLINE
    pop {r4-r11, pc}
#else
    pop {r4-r7}
    mov r8, r4
    mov r9, r5
    mov r10, r6
    mov r11, r7
    pop {r4-r7, pc}
#endif
end hil_invoke

    .text
function hil_nothing
    bx lr
end hil_nothing

#if MAINLINE
#define VMRS_R2_VPR 0xEEFC2A10
#define VMSR_VPR_R2 0xEEEC2A10
#define LCTP 0xF00FE001

/* A soft-float build has no MVE mnemonics, and cannot tell whether the core has it. Uses r3. */
.macro with_mve instruction
#if MAY_HAVE_MVE
    ldr r3, =hil_mailbox
    ldr r3, [r3, #4 * HIL_MAILBOX_USES_FPU]
    cmp r3, #HIL_WITH_MVE
    bne 9f
    .inst.w \instruction
9:
#endif
.endm

function hil_fp_save
    vmrs r1, fpscr
    with_mve VMRS_R2_VPR
    stm r0!, {r1, r2}
    vstm r0, {s0-s31}
    bx lr
end hil_fp_save

function hil_fp_restore
    ldm r0!, {r1, r2}
    vldm r0, {s0-s31}
    vmsr fpscr, r1
    with_mve VMSR_VPR_R2
    bx lr
end hil_fp_restore

function hil_fp_begin
    vldm r1, {s16-s31}
    vmsr fpscr, r0
#if MAY_HAVE_MVE            /* falls through, since that FPSCR may be a tail-predicated loop's */
    .global hil_fp_unpredicate
    .thumb_func
hil_fp_unpredicate:
    movs r2, #0
    with_mve VMSR_VPR_R2
    with_mve LCTP
#endif
    bx lr
end hil_fp_begin

function hil_fp_end
    vstm r0, {s16-s31}
    bx lr
end hil_fp_end
#endif

/* Where the host keeps breakpoints. QEMU single-steps a page that holds one, so they have their own. */
    .section .hil_traps, "ax", %progbits
.macro trap name
function \name
    bkpt 0
    b \name
end \name
.endm
    .balign 4
    nop
    .thumb_func
hil_parking:                /* backends/qemu/marked_stops.py says why this load is here */
    ldr.n r3, 1f
    trap hil_parked
    .balign 4
1:  .ascii "hil!"
    trap hil_left
    trap hil_ask_count
