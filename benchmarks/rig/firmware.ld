ENTRY(start)
SECTIONS
{
    .text 0 : { *(.vectors) *(.start) . = ALIGN(1024); *(.text*) *(.rodata*) }
    .bss 0x20000000 (NOLOAD) : { *(.bss*) }
}
