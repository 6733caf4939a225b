description: ST NUCLEO-F429ZI, through its on-board ST-LINK
backend: pyocd
cpu: cortex-m4
memory:
  flash: {origin: 0x08000000, size: 2M}
  ram:   {origin: 0x20000000, size: 192K}
  ccm:   {origin: 0x10000000, size: 64K}
pyocd: {chip: stm32f429xi, frequency: 4MHz}
serial: {port: probe, baud: 115200}
after_reset:
  - {address: 0xE0042004, value: 0x00000007}    # DBGMCU_CR: debug stays on in Sleep, Stop and Standby
  - {address: 0xE0042008, value: 0x06E01DFF}    # DBGMCU_APB1_FZ: timers and watchdogs stop with the core
