description: ST NUCLEO-H743ZI, through its on-board ST-LINK
backend: pyocd
cpu: cortex-m7
fpu: double
memory:
  flash: {origin: 0x08000000, size: 2M}
  # The AXI SRAM, which pyOCD's map omits. The DTCM is smaller, and pyOCD's flash algorithm borrows it.
  ram:   {origin: 0x24000000, size: 512K}
  dtcm:  {origin: 0x20000000, size: 128K}
  sram4: {origin: 0x38000000, size: 64K}
pyocd: {chip: stm32h743xx, frequency: 4MHz}
serial: {port: probe, baud: 115200}
after_reset:
  - {address: 0x5C001004, value: 0x0070003F}    # DBGMCU_CR: debug clocks stay on in low-power modes
  - {address: 0x5C001034, value: 0x00000040}    # DBGMCU_APB3FZ1: WWDG1 stops with the core
  - {address: 0x5C001054, value: 0x00040000}    # DBGMCU_APB4FZ1: so does IWDG1
