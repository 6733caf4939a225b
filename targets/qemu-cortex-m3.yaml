description: Cortex-M3 on QEMU's MPS2 AN385
backend: qemu
cpu: cortex-m3
memory:
  flash: {origin: 0x00000000, size: 4M}
  ram:   {origin: 0x20000000, size: 4M}
qemu: {machine: mps2-an385}
