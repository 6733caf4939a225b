"""Call C functions from Python, on the host, on QEMU and on Cortex-M boards."""
