description: Cortex-M3 on QEMU, through gdb-remote alone
extends: qemu-cortex-m3
qemu: {fast_path: false}
