description: A QEMU that hil did not start, through the gdb backend
extends: qemu-cortex-m4
backend: gdb
gdb: {address: "127.0.0.1:1"}  # conftest.py starts the server, and puts its address here
