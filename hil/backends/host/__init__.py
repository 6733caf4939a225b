"""The host backend: a native child process that behaves like a core under a debug probe."""

from hil.backends.host.device import HostDevice

__all__ = ["HostDevice"]
