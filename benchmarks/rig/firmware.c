/* The start-up code that the peers need, for QEMU's mps2-an385. With CHECK, a whole test of its own. */
#include <stdint.h>

int add(int a, int b);

float a[256], b[256], out[256];
uint8_t block[1 << 20];

/* gdb returns from a call to a breakpoint here, and QEMU single-steps a page that holds one: so it gets its own. */
__attribute__((section(".start"))) void start(void)
{
#ifdef CHECK
    int passed = CHECK;
    register uint32_t operation __asm__("r0") = 0x18; /* SYS_EXIT */
    register uint32_t reason __asm__("r1") = passed ? 0x20026 : 0x20023;
    __asm__ volatile("bkpt 0xab" ::"r"(operation), "r"(reason));
#endif
    for (;;) {
    }
}

__attribute__((section(".vectors"))) void (*const vectors[])(void) = {(void (*)(void))0x20400000, start};
