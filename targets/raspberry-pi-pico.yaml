description: Raspberry Pi Pico (core 0), through a Raspberry Pi Debug Probe or another CMSIS-DAP probe
backend: pyocd
cpu: cortex-m0plus
features: [mpu]
memory:
  flash: {origin: 0x10000000, size: 2M}    # source builds start it with a second-stage boot loader
  ram:   {origin: 0x20000000, size: 264K}
pyocd: {chip: rp2040, frequency: 4MHz}
