description: Cortex-M33 on QEMU's MPS2 AN505
backend: qemu
cpu: cortex-m33
memory:
  flash: {origin: 0x10000000, size: 4M}
  ram:   {origin: 0x38000000, size: 4M}
qemu: {machine: mps2-an505}
