"""Linker scripts for Cortex-M.

They declare no MEMORY: the build reports an overflow better, and a section that the user has named then
follows its kind, with the same distance between load and run address as .data, so start-up copies it too. The
linker aligns load addresses as well, so that distance is a whole number of pages.
"""

from __future__ import annotations

from hil._region import Region
from hil.arch.placement import PAGE, Placement
from hil.arch.upcalls import GATE_SECTION

_MODULE_HEAP_LIMIT = 16 * 1024

_CODE = """
    .text {address} : {{
        hil_code_start = .;
        *(.text .text.* .gnu.linkonce.t.* .glue_7 .glue_7t .init .fini)
    }}
    .rodata : {{ *(.rodata .rodata.* .gnu.linkonce.r.* .isr_vector) }}
    .ARM.extab : {{ *(.ARM.extab* .gcc_except_table* .eh_frame*) }}
    .ARM.exidx : {{ __exidx_start = .; *(.ARM.exidx*) __exidx_end = .; }}
    .init_array : ALIGN(4) {{
        hil_constructors = .;
        KEEP(*(.preinit_array)) KEEP(*(SORT_BY_INIT_PRIORITY(.init_array.*))) KEEP(*(.init_array))
        hil_constructors_end = .;
        *(.fini_array*)
        LONG(0)
    }}
"""

# There is one thread, so its variables live in place. By the ABI, the thread pointer is 8 bytes before them.
_THREAD_DATA = """
    .tdata : {load} ALIGN(4) {{ *(.tdata .tdata.* .tbss .tbss.* .tcommon) LONG(0) }}
    hil_thread_pointer = ADDR(.tdata) - MAX(8, ALIGNOF(.tdata));
"""

# The host clears the gates' switches: start-up code would turn off the mocks that are in force from reset on.
_GATES = f"{GATE_SECTION} (NOLOAD) : {{ *({GATE_SECTION}) }}"

_HEAP = """
    .heap (NOLOAD) : ALIGN(8) {{
        __heap_start = .;
        PROVIDE(end = .); PROVIDE(_end = .); PROVIDE(__end__ = .);
        . = ABSOLUTE(.) + (DEFINED(_malloc_r) || DEFINED(malloc) ? {size} : 0);
        . = ALIGN(8);
        __heap_end = .;
    }}
    hil_data_end = __heap_end;
"""


def image_script(placement: Placement, heap: int | None) -> str:
    code, data = placement.code, placement.data
    origin = max(data.origin + -data.origin % 8, PAGE)
    if origin // PAGE == (code.end - 1) // PAGE:
        origin += -origin % PAGE
    offset = origin % PAGE
    return f"""
ENTRY(hil_reset)
hil_stack_top = {placement.stack_top:#x};
SECTIONS {{
    .boot2 {code.origin:#x} : {{ KEEP(*(.hil_boot2)) }}
    .vectors {code.origin:#x} + SIZEOF(.boot2) : {{ KEEP(*(.hil_vectors)) }}
    .flash_config MAX(., 0x400) : {{ KEEP(*(.hil_flash_config)) }}
    .hil_idle MAX(., {PAGE}) : {{ KEEP(*(.hil_idle)) }}
    {_CODE.format(address=f"ALIGN({PAGE})")}
    hil_data_load = ALIGN(ADDR(.init_array) + SIZEOF(.init_array) - {offset}, {PAGE}) + {offset};
    .data {origin:#x} : AT(hil_data_load) {{
        hil_data_start = .;
        LONG(0) /* an empty section would pass no load address on */
        *(.data .data.* .gnu.linkonce.d.* .got .got.*)
    }}
    {_THREAD_DATA.format(load="AT(hil_data_load + (ADDR(.tdata) - ADDR(.data)))")}
    .bss (NOLOAD) : ALIGN(4) {{ hil_bss_start = .; *(.bss .bss.* .gnu.linkonce.b.* COMMON) }}
    .noinit (NOLOAD) : ALIGN(4) {{ hil_bss_end = .; *(.noinit .noinit.*) }}
    {_GATES}
    {_HEAP.format(size=_heap_size(heap, data, data.size // 4))}
    hil_code_end = hil_data_load + (hil_bss_start - hil_data_start);
}}
"""


def module_script(placement: Placement, heap: int | None) -> str:
    code, data = placement.code, placement.data
    origin = f"{data.origin:#x}"
    if code.origin <= data.origin <= code.end + -code.end % PAGE:
        origin = f"MAX({origin}, ALIGN(hil_code_end, {PAGE}))"
    return f"""
ENTRY(hil_module_init)
SECTIONS {{
    {_CODE.format(address=f"ALIGN({code.origin:#x}, MAX(4, ALIGNOF(.text)))")}
    hil_code_end = ADDR(.init_array) + SIZEOF(.init_array);
    /* An emulator's reset puts back what was loaded, and coverage is read after it. */
    .counters ALIGN({origin}, 8) (NOLOAD) : {{ *(.bss.__gcov0.*) }}
    .data ALIGN(SIZEOF(.counters) ? . : {origin}, MAX(8, ALIGNOF(.data))) : {{
        *(.data .data.* .gnu.linkonce.d.* .got .got.* .bss .bss.* .gnu.linkonce.b.* COMMON .noinit .noinit.*)
        . = ALIGN(4);
        LONG(0)
    }}
    {_THREAD_DATA.format(load="")}
    {_GATES}
    {_HEAP.format(size=_heap_size(heap, data, min(data.size // 4, _MODULE_HEAP_LIMIT)))}
}}
"""


def runtime_script(code: Region, data: Region) -> str:
    return f"""
ENTRY(hil_enter)
SECTIONS {{
    .text {code.origin:#x} : {{ *(.hil_invoke) *(.text .text.* .rodata .rodata.*) *(.hil_upcall) }}
    .hil_traps ALIGN({PAGE}) : {{ *(.hil_traps) hil_code_end = .; }}
    .bss {data.origin:#x} (NOLOAD) : {{ *(.bss .bss.* COMMON) hil_data_end = .; }}
    .data : {{ *(.data .data.*) }}
    ASSERT(SIZEOF(.data) == 0, "the runtime has no start-up code, so it cannot have initialised data")
    /DISCARD/ : {{ *(.ARM.exidx* .ARM.extab*) }}
}}
"""


def _heap_size(asked: int | None, data: Region, usual: int) -> str:
    """The heap's size, for a script. Unless it was asked for, it leaves half of the free RAM to buffers."""
    if asked is not None:
        # The linker's addresses wrap around, and then a heap that is far too large would seem to fit.
        return str(min(asked, max(data.size, (1 << 32) - data.end - PAGE)))
    return f"MIN({usual}, ABSOLUTE({data.end:#x}) - MIN(ABSOLUTE(.), ABSOLUTE({data.end:#x})) >> 1)"
