"""Real boards, through any debug probe that pyOCD drives."""

from hil.backends.pyocd.device import PyocdDevice
from hil.backends.pyocd.probes import list_probes

__all__ = ["PyocdDevice", "list_probes"]
