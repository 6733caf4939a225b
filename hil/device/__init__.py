"""What users hold, and the one path from there to a backend.

Device, Image, Kernel, Buffer, Run    the public fronts
Request                               one call's arguments, laid out, guarded and copied back
Session                               which firmware is booted, and what happens after a failure
Arena, Memory                         our allocations; the quickest way to any address
Core                                  who has the processor: the firmware, or the runtime
"""
