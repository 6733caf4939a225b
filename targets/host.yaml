description: This machine, in a child process
backend: host
cpu: host
memory:
  flash: {origin: 0x10000000, size: 256M}  # the address window for code and its variables
  ram:   {origin: 0x20000000, size: 256M}  # shared with the child
