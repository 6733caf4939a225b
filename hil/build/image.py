"""The builds that hil asks for. Each gives the path of a cached ELF file, named after its content."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from hil.build import linking, scripts
from hil.build.chips import chip_objects, chip_settings
from hil.build.compiling import RUNTIME, Unit, assemble, compile_all
from hil.build.placement import Placement
from hil.build.prepared import find_prepared
from hil.build.runtime import OWN_FLAGS, fixed_address_flags, link_runtime, produce_linked
from hil.build.sources import Options, Sources, describe
from hil.build.store import Job
from hil.build.toolchain import find_toolchain, list_symbols, run
from hil.errors import BuildError
from hil.target.model import Region, Target

if TYPE_CHECKING:
    from hil.symbols.elf import ElfFile, ElfSymbol

__all__ = ["Options", "build_host_program", "build_image", "build_module", "build_runtime"]

_GLUE = RUNTIME / "image"
_INTERRUPTS = {"armv6-m": 32, "armv8-m.main": 480, "armv8.1-m.main": 480}
_USUAL_INTERRUPTS = 240
_LINKABLE_NAME = re.compile(r"[A-Za-z_][\w$]*")
#: Every module has its own.
_NOT_SHARED = re.compile(
    r"hil_(module_init|set_up_libc|constructors\w*|code_\w+|data_\w+|thread_pointer)|__aeabi_read_tp"
    r"|__(heap|exidx)_(start|end)|__dso_handle|__TMC_END__|__bss_start|_edata|_end|_init|_fini|_DYNAMIC"
    r"|_GLOBAL_OFFSET_TABLE_"
)


def build_image(target: Target, files: Sequence[Path], options: Options, placement: Placement) -> Path:
    """The files with start-up code and a C library, as firmware that boots to `main`."""
    sources = describe(target, files, options)

    def make(job: Job) -> Path:
        if target.is_cortex_m:
            glue = ["start_cortex_m.S", "system_cortex_m.c", "constructors.c", "libc.c", "traps.S"]
            flags = _script_flags(job, scripts.image_script(target, placement))
        else:
            glue = ["start_linux.S", "stdio_linux.c", "traps.S"]
            flags = [
                *fixed_address_flags(job, placement.code, scripts.host_script({})),
                "-Wl,--entry=hil_start",
            ]
        after = _compile_glue(job, target, sources, placement, glue)
        after += chip_objects(job, target, sources, placement)
        return linking.build(job, sources, linking.Frame(flags, after=after, check=_fit(sources, placement)))

    name = sources.files[0].stem if sources.files else "image"
    return produce_linked(f"{name}.elf", ("image", sources, placement, _traits(target)), make)


def build_module(
    target: Target,
    files: Sequence[Path],
    options: Options,
    placement: Placement,
    against: Sequence[ElfFile],
    pull: Sequence[str] = (),
) -> Path:
    """More code beside the files in `against`, of which the last wins a name that several have.

    It takes their floating-point convention. `pull` names library functions to link in. Call
    `hil_module_init` once it is loaded.
    """
    conventions = {elf.float_abi for elf in against}
    float_abi = next((abi for abi in ("hard", "softfp", "soft") if abi in conventions), None)
    sources = describe(target, files, options, float_abi)
    for name in pull:
        if not _LINKABLE_NAME.fullmatch(name):
            raise BuildError(f"{name!r} is not the name of a C function")

    def make(job: Job) -> Path:
        known = {name: symbol for name, symbol in _exports(against).items() if name not in pull}
        driver = sources.toolchain.driver

        def link(flags: list[str | Path], glue: list[str], before: Sequence[Path] = ()) -> Path:
            after = _compile_glue(job, target, sources, placement, glue)
            frame = linking.Frame(flags, before, after, pull, _fit(sources, placement))
            return linking.build(job, sources, frame)

        if target.is_cortex_m:
            has_heap = not known.keys() & {"_sbrk", "sbrk", "malloc", "_malloc_r"} or _lacks_heap(against)
            if has_heap:
                known.pop("_sbrk", None)
            flags = _script_flags(job, scripts.module_script(target, placement, has_heap))
            imports = assemble(job, driver, sources.abi_flags, "imports", _imports(known))
            elf = link(flags, ["constructors.c", "libc.c", "traps.S"], [imports])
        else:
            glue = ["module_linux.c"] if "abort" in known else ["module_linux.c", "traps.S"]
            addresses = {name: symbol.address for name, symbol in known.items()}
            elf = link(fixed_address_flags(job, placement.code, scripts.host_script(addresses)), glue)
            # As in one link, the module's weak definitions give way to the image's.
            if weak := {s.name for s in list_symbols(driver, elf) if s.letter in "WVu"} & known.keys():
                elf = link(
                    fixed_address_flags(job, placement.code, scripts.host_script(addresses, weak)), glue
                )
        # What is left is the module's own, so nobody takes an import for a definition without a type.
        linked = list_symbols(driver, elf)
        imported = [s.name for s in linked if s.name in known and s.value | 1 == known[s.name].address | 1]
        linking.rename_symbols(job, sources, elf, {}, imported)
        return elf

    digests = [elf.digest for elf in against]
    name = sources.files[0].stem if sources.files else "library"
    recipe = ("module", sources, placement, _traits(target), digests, tuple(pull))
    return produce_linked(f"{name}.elf", recipe, make)


def build_runtime(target: Target, code: Region, data: Region) -> Path:
    """The runtime, linked for the start of `code`, with its variables at the start of `data`."""
    return find_prepared(target, code, data) or link_runtime(target, code, data)


def build_host_program(target: Target, sources: Sequence[Path]) -> Path:
    """A position-independent executable of our own, which the user's flags do not reach."""
    toolchain = find_toolchain(target)

    def make(job: Job) -> Path:
        flags = ("-O2", "-g", "-Wall", "-Wextra", "-fPIE", f"-I{RUNTIME / 'include'}")
        objects = compile_all(
            job, toolchain, [Unit(toolchain.driver, path.absolute(), flags) for path in sources]
        )
        output = job.folder / "program"
        link = ["-pie", "-pthread", "-Wl,-z,now", "-Wl,-z,noexecstack", *objects, "-ldl", "-o", output]
        run([toolchain.driver.path, *link], f"linking {sources[0].name}")  # type: ignore[list-item]
        return output

    return produce_linked(sources[0].stem, ("program", toolchain, tuple(sources)), make)


def _traits(target: Target) -> tuple[object, ...]:
    """What the start-up code and the scripts take from the target."""
    return target.architecture, target.build.heap, target.pyocd.chip, _can_guard_null(target)


def _can_guard_null(target: Target) -> bool:
    ram = [
        region
        for name, region in (*target.memory.items(), *target.scratch.items())
        if name in ("ram", "data")
    ]
    return not any(region.overlaps(0, scripts.PAGE) for region in ram)


def _compile_glue(
    job: Job, target: Target, sources: Sources, placement: Placement, names: list[str]
) -> list[Path]:
    guard = placement.stack_guard
    # Each file gets only the settings that it reads, so that builds share as many objects as they can.
    settings: dict[str, dict[str, int]] = {
        "start_cortex_m.S": {"INTERRUPTS": _INTERRUPTS.get(target.architecture, _USUAL_INTERRUPTS)},
        "system_cortex_m.c": {
            "SET_VTOR": not placement.vectors_at_origin and target.cpu != "cortex-m0",
            "GUARD_NULL": _can_guard_null(target),
            "STACK_GUARD": guard.origin if guard else 0,
            "STACK_GUARD_BITS": guard.size.bit_length() - 1 if guard else 0,
            **chip_settings(target),
        },
        "libc.c": {"SEMIHOSTING": placement.semihosting},
    }
    units = []
    for name in names:
        defines = [f"-DHIL_{key}={value:d}" for key, value in settings.get(name, {}).items()]
        flags = (*OWN_FLAGS, *sources.abi_flags, *defines)
        has_local_specs = any(
            "/" in flag or Path(flag.partition("=")[2]).is_file() for flag in sources.abi_flags
        )
        units.append(
            Unit(sources.toolchain.driver, _GLUE / name, flags, sources.cwd if has_local_specs else None)
        )
    return compile_all(job, sources.toolchain, units)


def _script_flags(job: Job, script: str) -> list[str | Path]:
    # -n: segments are not padded to pages, so none takes in the ELF header or the gap before it.
    return ["-nostartfiles", "-Wl,-n,-z,noexecstack", "-T", job.write("script.ld", script)]


def _fit(sources: Sources, placement: Placement) -> Callable[[Path], None]:
    def check(elf: Path) -> None:
        ends = {symbol.name: symbol.value for symbol in list_symbols(sources.toolchain.driver, elf)}
        if "hil_code_end" not in ends:
            raise BuildError(f"{sources.name} was linked without symbols; remove -s from the flags")
        advice = "load less, or choose a target with more memory"
        if sources.is_cortex_m:
            advice = f"try -Os, --specs=nano.specs or a smaller `build.heap`, {advice}"
        scripts.check_fit(
            sources.name, ends, placement.code, placement.data if sources.is_cortex_m else None, advice
        )
        if "hil_data_load" in ends:
            _check_load_copy(
                sources.name, elf, ends["hil_data_load"] - ends["hil_data_start"], placement.data
            )

    return check


def _check_load_copy(name: str, path: Path, distance: int, data: Region) -> None:
    """Start-up copies all initial values as one block."""
    from hil.symbols.elf import ElfFile

    elf = ElfFile(path)
    for section in elf.sections:
        if section.has_data and section.size and data.contains(section.address):
            segment = next(s for s in elf.segments if 0 <= section.address - s.address < s.size)
            if segment.load_address - segment.address != distance:
                raise BuildError(
                    f"{name}: start-up could not initialise the section {section.name}; align it to at most "
                    f"{scripts.PAGE} bytes, or leave its variables in the default sections"
                )


def _exports(against: Sequence[ElfFile]) -> dict[str, ElfSymbol]:
    """Globals, and the statics whose name is unique."""
    symbols = [
        symbol
        for elf in against
        for symbol in elf.symbols
        if _LINKABLE_NAME.fullmatch(symbol.name) and not _NOT_SHARED.fullmatch(symbol.name)
    ]
    statics = [symbol for symbol in symbols if not symbol.is_global and symbol.kind != "other"]
    counts = Counter(symbol.name for symbol in statics)
    unique = [symbol for symbol in statics if counts[symbol.name] == 1]
    return {symbol.name: symbol for symbol in (*unique, *(symbol for symbol in symbols if symbol.is_global))}


def _lacks_heap(against: Sequence[ElfFile]) -> bool:
    """An image of ours that does not use malloc has our `_sbrk`, but nothing behind it."""
    ours = any(elf.symbol("hil_reset") for elf in against)
    return ours and not any(elf.symbol(name) for elf in against for name in ("malloc", "_malloc_r"))


def _imports(known: dict[str, ElfSymbol]) -> str:
    """Weak, so that the module's own definitions win; defined, so that no library member is linked again."""
    lines = []
    for name, symbol in known.items():
        kind = "function" if symbol.kind == "function" else "object"
        lines += [f"#undef {name}"] * (name != "defined")
        lines.append(f".weak {name}; .type {name}, %{kind}; .set {name}, {symbol.address:#x}")
    return "\n".join(lines) + "\n"
