description: NXP FRDM-K64F, through its on-board OpenSDA probe
backend: pyocd
cpu: cortex-m4
features: {mpu: false}    # it has NXP's own protection unit instead of Arm's
memory:
  flash: {origin: 0x00000000, size: 1M}
  # An access must not straddle the two SRAM banks, so they are separate regions.
  ram:    {origin: 0x20000000, size: 192K}
  sram_l: {origin: 0x1FFF0000, size: 64K}
pyocd: {chip: k64f, frequency: 4MHz}
serial: {port: probe, baud: 115200}
