"""A client for the gdb remote serial protocol, and the `DebugDevice` that is built on it."""
