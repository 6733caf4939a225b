/* The StackVM interpreter. hil/vm/opcodes.py specifies the instructions.
 *
 * The host has verified the code: jumps, slots, types and the depth of the stack need no checks here. What
 * depends on data is checked: indices, divisors, conversions and the workspace. Programs do not recurse, so
 * every variable has one slot, and the C stack does not grow with the program.
 *
 * An instruction that faults leaves its operands on the stack, and `sp` pointing to the first of them.
 */
#include "vm.h"

#define GUARD_BYTES 8

typedef union hil_vm_cell cell;

/* Arrays are aligned; what C structs hold may not be, and goes through `peek`. */
static inline __attribute__((always_inline)) uint64_t load(uint32_t array, uint32_t index, uint32_t type)
{
    switch (type) {
    case HIL_VM_U8:
        return HIL_AT(uint8_t, array)[index];
    case HIL_VM_I8:
        return (uint64_t)HIL_AT(int8_t, array)[index];
    case HIL_VM_BOOL:
        return HIL_AT(uint8_t, array)[index] != 0;
    case HIL_VM_U16:
        return HIL_AT(uint16_t, array)[index];
    case HIL_VM_I16:
        return (uint64_t)HIL_AT(int16_t, array)[index];
    case HIL_VM_I32:
        return (uint64_t)HIL_AT(int32_t, array)[index];
    case HIL_VM_U32:
    case HIL_VM_F32:
        return HIL_AT(uint32_t, array)[index];
    default:
        return HIL_AT(uint64_t, array)[index];
    }
}

static void store(uint32_t array, uint32_t index, uint32_t type, const cell *value)
{
    if (HIL_VM_SIZE_LOG2(type) == 2)
        HIL_AT(uint32_t, array)[index] = (uint32_t)value->u;
    else if (HIL_VM_SIZE_LOG2(type) == 1)
        HIL_AT(uint16_t, array)[index] = (uint16_t)value->u;
    else if (HIL_VM_SIZE_LOG2(type) == 0)
        HIL_AT(uint8_t, array)[index] = (uint8_t)value->u;
    else
        HIL_AT(uint64_t, array)[index] = value->u;
}

static uint32_t size_of(uint32_t type)
{
    return type == HIL_VM_POINTER ? sizeof(void *) : 1u << HIL_VM_SIZE_LOG2(type);
}

static void peek(cell *value, uintptr_t address, uint32_t type)
{
    value->u = 0;
    hil_copy_bytes(value, (const void *)address, size_of(type));
    value->u = type == HIL_VM_BOOL ? value->u != 0 : hil_vm_wrap(value->u, type);
}

static bool allocate(struct hil_vm *vm, cell *array, uint64_t length, uint32_t type)
{
    uint32_t room = vm->workspace_bytes - vm->workspace_used;
    if (room < 2 * GUARD_BYTES || length > (room - 2 * GUARD_BYTES) >> HIL_VM_SIZE_LOG2(type))
        return false;
    uint32_t start = vm->workspace + vm->workspace_used, size = (uint32_t)length << HIL_VM_SIZE_LOG2(type);
    hil_fill(HIL_AT(void, start), HIL_CANARY, GUARD_BYTES);
    start += GUARD_BYTES;
    hil_fill(HIL_AT(void, start), 0, size);
    hil_fill(HIL_AT(void, start + size), HIL_CANARY, GUARD_BYTES);
    vm->workspace_used += 2 * GUARD_BYTES + ((size + 7) & ~7u);
    array->array.address = start;
    array->array.length = (uint32_t)length;
    return true;
}

/* False if a kernel has written beside the array; `offset` then says where. */
static bool release(struct hil_vm *vm, const cell *array, uint32_t type, cell *offset)
{
    uint32_t size = array->array.length << HIL_VM_SIZE_LOG2(type);
    uint32_t used = array->array.address - GUARD_BYTES - vm->workspace;
    const uint8_t *start = HIL_AT(uint8_t, array->array.address);

    offset->i = 0;
    if (used % 8 || used >= vm->workspace_used || size + 2 * GUARD_BYTES > vm->workspace_used - used)
        return false;
    for (int32_t i = -GUARD_BYTES; i < GUARD_BYTES; i++) {
        int32_t at = i < 0 ? i : (int32_t)size + i;
        offset->i = at;
        if (start[at] != HIL_CANARY)
            return false;
    }
    vm->workspace_used = used;
    return true;
}

/* The new stack pointer, or NULL if the request has failed. Not inlined: the loop needs its registers. */
static __attribute__((noinline)) cell *call_kernel(struct hil_vm *vm, uint32_t index, cell *sp)
{
    const struct hil_vm_import *import = HIL_AT(struct hil_vm_import, HIL_AT(uint32_t, vm->imports)[index]);
    const struct hil_vm_place *place = import->places;
    struct hil_loan loan = {import->state, vm->workspace + vm->workspace_used,
                            vm->workspace_bytes - vm->workspace_used};
    struct hil_state saved, *state = hil_context_open(&loan, &saved);

    sp -= import->inputs;
    for (uint32_t i = 0; i < import->inputs; i++, place++)
        hil_copy_bytes(HIL_AT(void, place->address), sp + i, size_of(place->type));
    bool returned = hil_call(&import->callee, HIL_AT(void, import->frame), HIL_AT(void, import->result));
    hil_context_close(state, &saved);
    if (!returned)
        return NULL;
    for (uint32_t i = 0; i < import->outputs; i++, place++)
        peek(sp++, place->address, place->type);
    return sp;
}

/* Push the next value of a range, which is three slots: that value, the stop and the step. */
static inline __attribute__((always_inline)) bool next(cell *range, cell *value)
{
    int64_t now = range[0].i;
    if (range[2].i < 0 ? now <= range[1].i : now >= range[1].i)
        return false;
    value->i = now;
    if (__builtin_add_overflow(now, range[2].i, &range[0].i))
        range[0].i = range[1].i;
    return true;
}

void hil_op_program(void *body)
{
    struct hil_vm *vm = body;
    const struct hil_vm_instruction *pc = HIL_AT(struct hil_vm_instruction, vm->code) + vm->entry;
    cell *slots = HIL_AT(cell, vm->slots), *sp = HIL_AT(cell, vm->stack);
    uint32_t status;

    for (;;) {
        const uint32_t op = pc->op, type = pc->type, argument = pc->argument;
        uint64_t value;
        vm->next = (uint32_t)(uintptr_t)++pc;

        switch (op) {
        case HIL_VM_SMALL:
            sp++->i = (int16_t)argument;
            continue;
        case HIL_VM_GET:
            sp++->u = slots[argument].u;
            continue;
        case HIL_VM_SET:
        case HIL_VM_ENTER:
            slots[argument].u = (--sp)->u;
            continue;
        case HIL_VM_DROP:
            sp--;
            continue;
        case HIL_VM_LOAD:
        case HIL_VM_STORE: {
            const cell *array = slots + argument;
            value = sp[-1].u;
            if (sp[-1].i < 0)
                value += array->array.length;
            if (value >= array->array.length) {
                sp--;
                status = HIL_VM_STATUS_INDEX;
                break;
            }
            if (op == HIL_VM_LOAD) {
                sp[-1].u = load(array->array.address, (uint32_t)value, type);
            } else {
                sp -= 2;
                store(array->array.address, (uint32_t)value, type, sp);
            }
            continue;
        }
        case HIL_VM_LENGTH:
            sp[-1].u = sp[-1].array.length;
            continue;
        case HIL_VM_SLICE:
            sp -= 2;
            if (sp[0].u > sp[1].u || sp[1].u > slots[argument].array.length) {
                status = HIL_VM_STATUS_INDEX;
                break;
            }
            value = sp[0].u;
            sp->array.address = slots[argument].array.address + ((uint32_t)value << HIL_VM_SIZE_LOG2(type));
            sp->array.length = (uint32_t)(sp[1].u - value);
            sp++;
            continue;
        case HIL_VM_ADDRESS:
            sp[-1].array.length = 0;
            continue;
        case HIL_VM_PEEK:
            peek(sp - 1, (uintptr_t)sp[-1].u + argument, type);
            continue;
        case HIL_VM_ALLOCATE:
            if (allocate(vm, slots + argument, (--sp)->u, type))
                continue;
            status = HIL_VM_STATUS_WORKSPACE;
            break;
        case HIL_VM_FREE:
            if (release(vm, slots + argument, type, sp))
                continue;
            status = HIL_VM_STATUS_OVERRUN;
            break;

        /* The commonest arithmetic stays in the loop, unless it has to look for overflow. */
        case HIL_VM_ADD:
            value = sp[-2].u + sp[-1].u;
            goto wrap;
        case HIL_VM_SUBTRACT:
            value = sp[-2].u - sp[-1].u;
            goto wrap;
        case HIL_VM_MULTIPLY:
            value = sp[-2].u * sp[-1].u;
        wrap:
            if (type == HIL_VM_INT)
                goto binary;
            sp--;
            sp[-1].u = hil_vm_wrap(value, type);
            continue;
        case HIL_VM_AND:
            sp--;
            sp[-1].u &= sp->u;
            continue;
        case HIL_VM_OR:
            sp--;
            sp[-1].u |= sp->u;
            continue;
        case HIL_VM_XOR:
            sp--;
            sp[-1].u ^= sp->u;
            continue;
        case HIL_VM_DIVIDE:
        case HIL_VM_MODULO:
        case HIL_VM_SHIFT_LEFT:
        case HIL_VM_SHIFT_RIGHT:
        case HIL_VM_FADD:
        case HIL_VM_FSUBTRACT:
        case HIL_VM_FMULTIPLY:
        case HIL_VM_FDIVIDE:
        case HIL_VM_FFLOOR_DIVIDE:
        case HIL_VM_FMODULO:
        case HIL_VM_MINIMUM:
        case HIL_VM_MAXIMUM:
        case HIL_VM_DIVISOR:
        binary:
            sp--;
            __attribute__((fallthrough));
        case HIL_VM_NEGATE:
        case HIL_VM_ABSOLUTE:
            sp--;
            status = (HIL_VM_IS_FLOAT(type) ? hil_vm_float : hil_vm_integer)(sp, op, type);
            if (status)
                break;
            sp += op == HIL_VM_DIVISOR ? 2 : 1;
            continue;
        case HIL_VM_COMPARE:
            sp--;
            sp[-1].u = (hil_vm_compare(sp - 1, argument) & argument) != 0;
            continue;
        case HIL_VM_FCOMPARE:
            sp--;
            sp[-1].u = (hil_vm_compare_floats(sp - 1, type) & argument) != 0;
            continue;
        case HIL_VM_CAST:
        case HIL_VM_FIT:
            status = hil_vm_convert(--sp, op, type, argument);
            if (status)
                break;
            sp++;
            continue;

        case HIL_VM_JUMP_IF:
        case HIL_VM_JUMP_UNLESS:
            if (((uint32_t)(--sp)->u != 0) != (op == HIL_VM_JUMP_IF))
                continue;
            goto jump;
        case HIL_VM_CALL:
            sp++->u = (uintptr_t)pc;
            __attribute__((fallthrough));
        case HIL_VM_JUMP:
        jump:
            pc = HIL_AT(struct hil_vm_instruction, vm->code) + argument;
            continue;
        case HIL_VM_RETURN:
            pc = HIL_AT(struct hil_vm_instruction, slots[argument].u);
            continue;
        case HIL_VM_NEXT:
            if (!slots[argument + 2].u) {
                status = HIL_VM_STATUS_ZERO;
                break;
            }
            if (next(slots + argument, sp)) {
                sp++;
                pc = HIL_AT(struct hil_vm_instruction, vm->code) + pc->argument;
            } else {
                pc++;
            }
            continue;
        case HIL_VM_KERNEL:
            sp = call_kernel(vm, argument, sp);
            if (!sp)
                return;
            continue;
        case HIL_VM_FAIL:
            status = HIL_VM_STATUS_ASSERTION;
            break;
        case HIL_VM_HALT:
            sp = HIL_AT(cell, vm->stack);
            status = HIL_VM_STATUS_DONE;
            break;
        default:
            status = HIL_VM_STATUS_OPCODE;
        }
        /* The stack has two spare cells, so these can always be read. */
        vm->operands[0].u = sp[0].u;
        vm->operands[1].u = sp[1].u;
        vm->status = status;
        return;
    }
}
