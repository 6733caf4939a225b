/* The StackVM's layouts, which hil/vm/linker.py mirrors, and its arithmetic. */
#ifndef HIL_VM_H
#define HIL_VM_H

#include "vm_context.h"
#include "vm_opcodes.h"

#define HIL_VM_SIZE_LOG2(type) ((type) & 3u)
#define HIL_VM_SIGNED(type) ((type) & 4u)
#define HIL_VM_IS_FLOAT(type) (((type) | 1u) == HIL_VM_F64)

union hil_vm_cell {
    uint64_t u;
    int64_t i;
    float f32;
    double f64;
    struct {
        uint32_t address, length;
    } array;
};

struct hil_vm_instruction {
    uint8_t op, type;
    uint16_t argument;
};

/* Where one cell goes before a kernel is called, or where one comes from afterwards. */
struct hil_vm_place {
    uint32_t address, type;
};

struct hil_vm_import {
    struct hil_callee callee;
    uint32_t frame, result, state;
    uint16_t inputs, outputs;
    struct hil_vm_place places[];
};

/* The body of the request. After a fault, `operands` holds the values at fault. */
struct hil_vm {
    union hil_vm_cell operands[2];
    uint32_t status;
    volatile uint32_t next; /* the address of the instruction after the current one */
    uint32_t code, entry, slots, stack, imports;
    uint32_t workspace, workspace_bytes, workspace_used;
};

/* Each takes its operands from `cells`, leaves its result in cells[0], and returns 0 or a fault. */
uint32_t hil_vm_integer(union hil_vm_cell *cells, uint32_t op, uint32_t type);
uint32_t hil_vm_float(union hil_vm_cell *cells, uint32_t op, uint32_t type);
uint32_t hil_vm_convert(union hil_vm_cell *cell, uint32_t op, uint32_t to, uint32_t from);

/* The relation of cells[0] to cells[1]. */
uint32_t hil_vm_compare(const union hil_vm_cell *cells, uint32_t signs);
uint32_t hil_vm_compare_floats(const union hil_vm_cell *cells, uint32_t type);

/* The low bits of `value` that `type` has, extended again. */
static inline __attribute__((always_inline)) uint64_t hil_vm_wrap(uint64_t value, uint32_t type)
{
    if (type == HIL_VM_I32)
        return (uint64_t)(int32_t)value;
    if (HIL_VM_SIZE_LOG2(type) == 3)
        return value;
    uint32_t spare = 32 - (8u << HIL_VM_SIZE_LOG2(type)), high = (uint32_t)value << spare;
    return HIL_VM_SIGNED(type) ? (uint64_t)((int32_t)high >> spare) : high >> spare;
}

#endif
