description: Cortex-M55 with Helium on QEMU's MPS3 AN547
backend: qemu
cpu: cortex-m55
memory:
  flash: {origin: 0x00000000, size: 512K}
  ram:   {origin: 0x20000000, size: 512K}
qemu: {machine: mps3-an547}
