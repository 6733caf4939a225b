"""What users hold, and the one path from there to a backend.

The modules here are the fronts: Device, Image, Kernel, Run and what they offer. Each folder imports only from
those after it:

    calls      one request: its arguments laid out, guarded and copied back
    session    which firmware is booted, and what happens after a failure
    values     Pointer, Buffer and objects; Python values as C arguments
    output     the console's sources
    loading    files to firmware, and firmware to its ready point
    control    who has the processor, the firmware or the runtime; our allocations
"""
