"""Signals and exits, in words."""

from __future__ import annotations

import os
import signal

from hil.backends.process import signal_name

_SI_KERNEL = 0x80

# By signal and si_code, as in sigaction(2).
_CAUSES = {
    ("SIGSEGV", 1): "access to unmapped memory",
    ("SIGSEGV", 2): "access that the memory does not permit",
    ("SIGSEGV", _SI_KERNEL): "an invalid address, a misaligned vector access or a privileged instruction",
    ("SIGBUS", 1): "unaligned access",
    ("SIGFPE", 1): "integer division by zero, or one that overflows",
    ("SIGFPE", 3): "floating-point division by zero",
    ("SIGFPE", 4): "floating-point overflow",
    ("SIGFPE", 5): "floating-point underflow",
    ("SIGFPE", 6): "an inexact floating-point result",
    ("SIGFPE", 7): "an invalid floating-point operation",
}
_GENERAL_CAUSES = {
    "SIGSEGV": "a segmentation fault",
    "SIGBUS": "a bus error",
    "SIGILL": "an undefined instruction",
    "SIGFPE": "an arithmetic error",
    "SIGABRT": "abort()",
    "SIGTRAP": "a trap",
    "SIGSYS": "a forbidden system call",
}


def describe_signal(number: int, code: int) -> str:
    name = signal_name(number)
    return f"{_CAUSES.get((name, code)) or _GENERAL_CAUSES.get(name, 'a signal')} ({name})"


def names_an_address(number: int, code: int) -> bool:
    """Whether si_addr is the address of a bad access, rather than a pc, a sender or nothing."""
    return number in (signal.SIGSEGV, signal.SIGBUS) and 0 < code < _SI_KERNEL


def describe_exit(code: int, status: int) -> str:
    return f"exit({status})" if code == os.CLD_EXITED else f"a fatal signal ({signal_name(status)})"
