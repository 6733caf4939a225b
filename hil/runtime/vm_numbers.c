/* The StackVM's arithmetic, as NumPy does it. No operand, however wrong, leads to undefined behaviour.
 *
 * f32 is computed in double and then rounded. A double has more than twice the digits, so for + - * / that
 * gives the same result as one rounding, and a CPU without an FPU needs only one set of routines.
 */
#include "vm.h"

#define SIGN_BIT 0x8000000000000000u

static uint64_t magnitude(uint64_t value, bool negative)
{
    return negative ? -value : value;
}

static bool is_negative(const union hil_vm_cell *cell, uint32_t type)
{
    return HIL_VM_SIGNED(type) && cell->i < 0;
}

static uint64_t wrap(uint64_t value, uint32_t type)
{
    return hil_vm_wrap(value, type);
}

static uint64_t quotient(uint64_t a, uint64_t b)
{
    return (a | b) >> 32 ? a / b : (uint32_t)a / (uint32_t)b;
}

uint32_t hil_vm_compare(const union hil_vm_cell *cells, uint32_t signs)
{
    bool left = !(signs & HIL_VM_LEFT_UNSIGNED) && cells[0].i < 0;
    bool right = !(signs & HIL_VM_RIGHT_UNSIGNED) && cells[1].i < 0;
    if (left != right)
        return left ? HIL_VM_LESS : HIL_VM_GREATER;
    return cells[0].u < cells[1].u ? HIL_VM_LESS : cells[0].u == cells[1].u ? HIL_VM_EQUAL : HIL_VM_GREATER;
}

uint32_t hil_vm_integer(union hil_vm_cell *cells, uint32_t op, uint32_t type)
{
    /* One operand is x in 0 - x. */
    bool unary = op == HIL_VM_NEGATE || op == HIL_VM_ABSOLUTE;
    const union hil_vm_cell *second = unary ? cells : cells + 1;
    uint64_t a = cells->u, b = second->u, result;
    bool a_negative = is_negative(cells, type), b_negative = is_negative(second, type);
    uint64_t a_size = magnitude(a, a_negative), b_size = magnitude(b, b_negative);
    uint64_t sign = a_negative ? UINT64_MAX : 0;
    bool differ = a_negative != b_negative, overflow = false;

    switch (op) {
    case HIL_VM_ADD:
        result = a + b;
        overflow = ((a ^ result) & (b ^ result)) >> 63;
        break;
    case HIL_VM_SUBTRACT:
        result = a - b;
        overflow = ((a ^ b) & (a ^ result)) >> 63;
        break;
    case HIL_VM_MULTIPLY:
        result = a * b;
        overflow = (a_size | b_size) >> 31 && b && a_size > quotient(SIGN_BIT - !differ, b_size);
        break;
    case HIL_VM_DIVIDE:
    case HIL_VM_MODULO:
        if (!b)
            return HIL_VM_STATUS_ZERO;
        result = quotient(a_size, b_size);
        if (differ)
            result = -result - (result * b_size != a_size);
        if (op == HIL_VM_MODULO)
            result = a - result * b;
        else
            overflow = !differ && result >> 63;
        break;
    case HIL_VM_SHIFT_LEFT:
        result = b < 64 ? a << b : 0;
        overflow = b < 64 ? (result ^ sign) >> 63 || (((result ^ sign) >> b) ^ sign) != a : a || b_negative;
        break;
    case HIL_VM_SHIFT_RIGHT:
        result = (b < 64 ? (a ^ sign) >> b : 0) ^ sign;
        overflow = b_negative;
        break;
    case HIL_VM_MINIMUM:
    case HIL_VM_MAXIMUM:
        result = (differ ? a_negative : a < b) == (op == HIL_VM_MINIMUM) ? a : b;
        break;
    default:
        result = op == HIL_VM_NEGATE ? -a : a_size;
        overflow = a == SIGN_BIT;
    }
    if (overflow && type == HIL_VM_INT)
        return HIL_VM_STATUS_OVERFLOW;
    cells->u = wrap(result, type);
    return 0;
}

static double real(const union hil_vm_cell *cell, uint32_t type)
{
    return type == HIL_VM_F32 ? (double)cell->f32 : cell->f64;
}

static void set_real(union hil_vm_cell *cell, uint32_t type, double value)
{
    cell->u = 0;
    if (type == HIL_VM_F32)
        cell->f32 = (float)value;
    else
        cell->f64 = value;
}

static double rounded(double value, uint32_t type)
{
    return type == HIL_VM_F32 ? (double)(float)value : value;
}

/* libgcc's addition for Arm can round a difference wrongly when the exponents are 33 apart (seen in GCC 12).
 * The error of a sum can be computed exactly, and adding it back gives the right rounding on any CPU. */
static double sum(double a, double b)
{
    union hil_vm_cell large = {.f64 = a}, small = {.f64 = b};
    if (large.u << 1 < small.u << 1) {
        large.f64 = b;
        small.f64 = a;
    }
    double result = a + b;
    uint32_t exponent = (large.u >> 52) & 0x7FF;
    if ((large.u ^ small.u) & SIGN_BIT && exponent != 0x7FF && exponent - ((small.u >> 52) & 0x7FF) == 33)
        result += small.f64 - (result - large.f64);
    return result;
}

/* C's fmod, by long division. Every subtraction is exact, since it takes away at least half. */
static double truncated_remainder(double a, double b)
{
    double rest = __builtin_fabs(a), divisor = __builtin_fabs(b), step = divisor;
    if (!(rest < __builtin_inf() && divisor > 0))
        return __builtin_nan("");
    if (rest < divisor)
        return a;
    while (step + step <= rest)
        step += step;
    for (;; step *= 0.5) {
        if (step <= rest)
            rest -= step;
        if (step == divisor)
            return __builtin_copysign(rest, a);
    }
}

/* As Python and NumPy do: derive the quotient from the exact remainder, then snap it to a whole number. */
static double floor_divide(double a, double b, uint32_t type, bool want_remainder)
{
    double rest = truncated_remainder(a, b);
    bool adjust = rest != 0 && (b < 0) != (rest < 0);
    if (want_remainder)
        return rest == 0 ? __builtin_copysign(0, b) : adjust ? sum(rest, b) : rest;
    if (b == 0)
        return a / b;
    double near = rounded(rounded(sum(a, -rest), type) / b, type);
    if (adjust)
        near = rounded(sum(near, -1), type);
    if (near == 0)
        return __builtin_copysign(0, a / b);
    if (!(__builtin_fabs(near) < 0x1p52))
        return near;
    double whole = (double)(int64_t)near;
    if (whole > near)
        whole -= 1;
    return near - whole > 0.5 ? whole + 1 : whole;
}

uint32_t hil_vm_compare_floats(const union hil_vm_cell *cells, uint32_t type)
{
    double a = real(cells, type), b = real(cells + 1, type);
    return a < b ? HIL_VM_LESS : a > b ? HIL_VM_GREATER : a == b ? HIL_VM_EQUAL : HIL_VM_UNORDERED;
}

uint32_t hil_vm_float(union hil_vm_cell *cells, uint32_t op, uint32_t type)
{
    if (op == HIL_VM_NEGATE || op == HIL_VM_ABSOLUTE) {
        uint64_t sign = type == HIL_VM_F32 ? SIGN_BIT >> 32 : SIGN_BIT;
        cells->u = op == HIL_VM_NEGATE ? cells->u ^ sign : cells->u & ~sign;
        return 0;
    }
    double a = real(cells, type), b = real(cells + 1, type);
    switch (op) {
    case HIL_VM_FADD:
        a = sum(a, b);
        break;
    case HIL_VM_FSUBTRACT:
        a = sum(a, -b);
        break;
    case HIL_VM_FMULTIPLY:
        a *= b;
        break;
    case HIL_VM_FDIVIDE:
        a /= b;
        break;
    case HIL_VM_MINIMUM:
    case HIL_VM_MAXIMUM:
        if (a == a && !(op == HIL_VM_MINIMUM ? a < b : a > b))
            cells[0].u = cells[1].u;
        return 0;
    case HIL_VM_DIVISOR:
        return b == 0 ? HIL_VM_STATUS_ZERO : 0;
    default:
        a = floor_divide(a, b, type, op == HIL_VM_FMODULO);
    }
    set_real(cells, type, a);
    return 0;
}

uint32_t hil_vm_convert(union hil_vm_cell *cell, uint32_t op, uint32_t to, uint32_t from)
{
    bool negative = is_negative(cell, from), must_fit = op == HIL_VM_FIT;
    uint64_t value = cell->u;

    if (HIL_VM_IS_FLOAT(from)) {
        double number = real(cell, from), size = __builtin_fabs(number);
        if (HIL_VM_IS_FLOAT(to)) {
            set_real(cell, to, number);
            return 0;
        }
        if (to == HIL_VM_BOOL) {
            cell->u = number != 0;
            return 0;
        }
        /* NumPy leaves what does not fit to the CPU, so there is no right answer to give. */
        if (!(size < 0x1p64))
            return HIL_VM_STATUS_RANGE;
        negative = number <= -1;
        value = magnitude((uint64_t)size, negative);
        must_fit = true;
    } else if (HIL_VM_IS_FLOAT(to)) {
        value = magnitude(value, negative);
        /* Fold the bits that a double lacks into one, or an f32 would be rounded twice. */
        if (to == HIL_VM_F32 && value >> 53 && (value & 0x7FF))
            value = (value | 0x800) & ~(uint64_t)0x7FF;
        set_real(cell, to, negative ? -(double)value : (double)value);
        return 0;
    }
    union hil_vm_cell result = {.u = to == HIL_VM_BOOL ? value != 0 : wrap(value, to)};
    if (must_fit && (result.u != value || is_negative(&result, to) != negative))
        return HIL_VM_STATUS_RANGE;
    cell->u = result.u;
    return 0;
}
