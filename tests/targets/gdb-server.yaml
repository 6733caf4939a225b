description: The virtual nRF52840 behind pyocd gdbserver
backend: gdb
cpu: cortex-m4
gdb: {address: "127.0.0.1:1"}  # conftest.py starts the server, and puts its address here
