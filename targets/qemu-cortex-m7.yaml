description: Cortex-M7 with a double-precision FPU on QEMU's MPS2 AN500
backend: qemu
cpu: cortex-m7
fpu: double
memory:
  flash: {origin: 0x00000000, size: 4M}
  ram:   {origin: 0x20000000, size: 4M}
qemu: {machine: mps2-an500}
