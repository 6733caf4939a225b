description: Cortex-M4F on QEMU's MPS2 AN386
backend: qemu
cpu: cortex-m4
memory:
  flash: {origin: 0x00000000, size: 4M}
  ram:   {origin: 0x20000000, size: 4M}
qemu: {machine: mps2-an386}
