description: NXP LPCXpresso55S69 (core 0), through its on-board LPC-Link2
backend: pyocd
cpu: cortex-m33
memory:
  flash: {origin: 0x00000000, size: 608K}
  ram:   {origin: 0x20000000, size: 256K}
  sram4: {origin: 0x20040000, size: 16K}
  sramx: {origin: 0x04000000, size: 32K}
pyocd: {chip: lpc55s69, frequency: 4MHz}
serial: {port: probe, baud: 115200}
