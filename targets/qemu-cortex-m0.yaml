description: Cortex-M0 on QEMU's BBC micro:bit
backend: qemu
cpu: cortex-m0
memory:
  flash: {origin: 0x00000000, size: 256K}
  ram:   {origin: 0x20000000, size: 16K}
qemu: {machine: microbit}
