"""The qemu backend."""

from hil.backends.qemu.device import QemuDevice

__all__ = ["QemuDevice"]
