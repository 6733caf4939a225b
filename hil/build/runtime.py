"""Linking the runtime, and what all links share."""

from __future__ import annotations

import os
from pathlib import Path

from hil.build import scripts
from hil.build.compiling import RUNTIME, Unit, compile_all
from hil.build.store import Job, produce
from hil.build.toolchain import cpu_flags, find_toolchain, list_symbols, run
from hil.target.model import Region, Target

#: For our own C and assembly.
OWN_FLAGS = (
    "-Os",
    "-g",
    "-ffreestanding",
    "-fno-stack-protector",
    "-Wall",
    "-Wextra",
    f"-I{RUNTIME / 'include'}",
)
FIT_ADVICE = "give it more room with `scratch` in the target file"


def fixed_address_flags(job: Job, code: Region, script: str) -> list[str | Path]:
    """For a shared object on the host that is bound to its own symbols first, and leaves none undefined."""
    linker = f"-Wl,-Ttext-segment={code.origin:#x},-Bsymbolic,--no-undefined,-z,now,-z,noexecstack"
    return ["-shared", linker, "-T", job.write("script.ld", script)]


def runtime_sources() -> list[Path]:
    return [RUNTIME / name for name in sorted(os.listdir(RUNTIME)) if name.endswith((".c", ".S"))]


def runtime_flags(target: Target) -> tuple[str, ...]:
    return (*OWN_FLAGS, *cpu_flags(target, "soft"))


def link_runtime(target: Target, code: Region, data: Region) -> Path:
    return _link_bare(target, runtime_sources(), code, data)


def link_memtest(target: Target, code: Region, data: Region) -> Path:
    return _link_bare(target, [RUNTIME / "memtest" / "memtest.c"], code, data)


def _link_bare(target: Target, sources: list[Path], code: Region, data: Region) -> Path:
    toolchain, flags = find_toolchain(target), runtime_flags(target)
    driver = toolchain.driver

    def make(job: Job) -> Path:
        objects = compile_all(job, toolchain, [Unit(driver, source, flags) for source in sources])
        output = job.folder / "runtime.elf"
        if target.is_cortex_m:
            # libgcc's division refers to the exception unwinder, which would bring in a C library.
            layout: list[str | Path] = ["-Wl,-n,--defsym=__aeabi_unwind_cpp_pr0=0"]
            layout += ["-T", job.write("script.ld", scripts.runtime_script(code, data))]
        else:
            layout = fixed_address_flags(job, code, scripts.host_script({}))
        run(
            [driver.path, *flags, "-nostdlib", *layout, *objects, "-lgcc", "-o", output],
            "linking the runtime",
        )
        ends = {symbol.name: symbol.value for symbol in list_symbols(driver, output)}
        scripts.check_fit("the runtime", ends, code, data if target.is_cortex_m else None, FIT_ADVICE)
        return output

    recipe = (
        "runtime",
        driver,
        toolchain.environment,
        [source.name for source in sources],
        flags,
        code,
        data,
    )
    return produce("runtime.elf", recipe, make).path
