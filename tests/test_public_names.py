"""What is released is kept for good. Add to these lists; never take from them or change them."""

import inspect

import pytest

import hil

ERRORS = [
    "TargetError",
    "BuildError",
    "SymbolError",
    "ArgumentError",
    "ProgramError",
    "DeviceFault",
    "MemoryCorruption",
    "DeviceTimeout",
    "BudgetExceeded",
    "Cancelled",
    "BreakpointNotReached",
    "OutOfMemory",
    "StaleHandle",
    "Unsupported",
    "DeviceUnavailable",
    "DeviceLost",
]
TYPES = ["i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64", "f32", "f64"]

FUNCTIONS = {
    "assert_close": "(actual, expected, *, ulp=None, lsb=None, snr_db=None)",
    "assert_memory": "(actual, expected)",
    "conformance": (
        "(kernel, reference, *inputs, ulp=0, precision=None, shard=(0, 1), chunk=None, progress=True)"
    ),
    "connect": "(target='host')",
    "exhaustive": "(low=None, high=None, *, special=False)",
    "from_q": "(x, bits)",
    "program": "(function=None, /, *, workspace_bytes=None)",
    "sampled": "(low=None, high=None, *, count=100000, seed=0, special=False)",
    "to_q": "(x, bits, *, dtype=None)",
    "ulp_distance": "(a, b)",
    "written": "(name)",
}

#: None marks an attribute.
CLASSES = {
    "Buffer": {
        "address": None,
        "free": "()",
        "nbytes": None,
        "read": "()",
        "tolist": "()",
        "write": "(value)",
    },
    "Device": {
        "address_of": "(name)",
        "alloc": "(shape, dtype, *, region=None, align=None)",
        "attach": "(*elves, ready=None)",
        "budget": "(*, cycles=None, instructions=None, ns=None)",
        "cancel": "()",
        "clock": "()",
        "close": "()",
        "console": None,
        "guard_bytes": None,
        "kernel": "(name, signature=None)",
        "load": "(*files, cflags=(), defines=None, include=(), mocks=(), ready=None, ram=False)",
        "load_module": "(*sources, cflags=(), defines=None, include=())",
        "memtest": "(region)",
        "mock": "(name, fn)",
        "new": "(ctype, /, **members)",
        "peripherals": None,
        "pointer": "(address, ctype)",
        "put": "(array, *, region=None, align=None)",
        "read": "(address, n)",
        "read16": "(address)",
        "read32": "(address)",
        "read8": "(address)",
        "reset": "()",
        "run_for": "(duration_s)",
        "run_program": "(program, /, *args)",
        "run_until": "(where, *, when=None)",
        "snapshot": "()",
        "target": None,
        "timeout_s": None,
        "trigger_irq": "(n)",
        "write": "(address, data)",
        "write16": "(address, value)",
        "write32": "(address, value)",
        "write8": "(address, value)",
    },
    "Image": {},
    "Kernel": {
        "address": None,
        "launch": "(*args, grid, block, shared_bytes=0, optimize=False)",
        "map": "(*args, **kwargs)",
        "measure": "(*args, **kwargs)",
        "name": None,
        "signature": None,
        "start": "(*args, **kwargs)",
    },
    "LowLevelDevice": {
        "close": "()",
        "device_type": None,
        "execute": "(function, breakpoint, timeout_s)",
        "read": "(address, size)",
        "to_address": "(offset)",
        "to_offset": "(address)",
        "write": "(address, data)",
    },
    "Pointer": {"read": "(count=None)", "string": "()", "write": "(value)"},
    "Run": {"finish": "()", "step": "()", "until": "(where, *, when=None)"},
    "TargetDataLayoutEncoder": {
        "alloc": "(dtype, count=1)",
        "alloc_dltensor": "(array)",
        "check_filled": "()",
        "clear": "()",
        "data": None,
        "pointer_dtype": None,
        "start_address": None,
    },
}


def spelled(function):
    """The signature without annotations."""
    parameters = inspect.signature(function).parameters.values()
    kept = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(kept))


def members(cls):
    own = {name for base in cls.__mro__ if base.__module__.startswith("hil") for name in vars(base)}
    found = {name: getattr(cls, name) for name in sorted(own) if not name.startswith("_")}
    return {name: spelled(value) if inspect.isfunction(value) else None for name, value in found.items()}


def test_the_names():
    assert set(hil.__all__) == {"HilError", *ERRORS, *TYPES, *FUNCTIONS, *CLASSES}
    assert all(getattr(hil, name) for name in hil.__all__)
    assert all(issubclass(getattr(hil, name), hil.HilError) for name in ERRORS)


def test_the_names_of_the_vm():
    assert sorted(hil.vm.__all__) == sorted(
        ["Bytecode", "Instruction", "Op", "Program", "attribute", "boolean", "ir", "verify"]
    )


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function(name):
    assert spelled(getattr(hil, name)) == FUNCTIONS[name]


@pytest.mark.parametrize("name", CLASSES)
def test_class(name):
    assert members(getattr(hil, name)) == CLASSES[name]
