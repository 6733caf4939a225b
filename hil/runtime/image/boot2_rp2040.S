/* The RP2040's second stage. The boot ROM runs it from RAM, to map flash and enter the vector table behind it.
 * It uses the plain 03h read command, which every serial flash has. The build appends the checksum. */
#include "macros.h"

#define SSI 0x18000000
#define CTRLR0 0x00
#define CTRLR1 0x04
#define SSIENR 0x08
#define BAUDR 0x14
#define SPI_CTRLR0 0xF4
#define VECTORS 0x10000100
#define VTOR 0xE000ED08

.macro put register, value
    ldr r0, =\register
    ldr r1, =\value
    str r1, [r0]
.endm

    put SSI + SSIENR, 0
    put SSI + BAUDR, 4
    put SSI + CTRLR0, (31 << 16 | 3 << 8)               /* 32-bit frames, EEPROM read mode */
    put SSI + SPI_CTRLR0, (0x03 << 24 | 2 << 8 | 6 << 2) /* an 8-bit command, then a 24-bit address */
    put SSI + CTRLR1, 0                                 /* one frame for each read */
    put SSI + SSIENR, 1
    put VTOR, VECTORS
    ldmia r1, {r0, r1}
    msr msp, r0
    bx r1
    .ltorg
