"""Picks among the readings of a struct, which `hil.abi.readings` lists.

The compiler's probes count first, and then where the function itself finds its parameters. With no evidence,
a struct is taken to be as plain as it looks.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Protocol

from hil.abi.classify import refuse
from hil.abi.layout import parts, same_type
from hil.abi.plan import CallPlan
from hil.abi.readings import Reading
from hil.symbols.types import CType, FunctionType, Sighting, StructType

_MOST_COMBINATIONS = 4096


class Planner(Protocol):
    def readings(self, struct: StructType) -> list[Reading]: ...
    def lay_out(self, function: FunctionType, chosen: Mapping[CType, Reading]) -> CallPlan: ...
    def frame_offset(self, plan: CallPlan, place: str | int) -> int: ...


def settled_plan(planner: Planner, function: FunctionType) -> CallPlan:
    """Raises Unsupported where the evidence fits several plans equally well, or a probe fits none."""
    types = (function.result, *(parameter.type for parameter in function.parameters))
    structs = (ctype for ctype in types if isinstance(ctype, StructType))
    choices = {struct: planner.readings(struct) for struct in structs}
    first: dict[CType, Reading] = {struct: readings[0] for struct, readings in choices.items()}
    plan = planner.lay_out(function, first)
    others = ({struct: reading} for struct, readings in choices.items() for reading in readings[1:])
    if all(_places(planner.lay_out(function, first | other)) == _places(plan) for other in others):
        return plan
    variadic = function.variadic or function.core_floats  # which pass a struct alike
    narrowed = {
        struct: _as_probed(planner, struct, readings, variadic) for struct, readings in choices.items()
    }
    return _best_plan(planner, function, narrowed)


def _as_probed(
    planner: Planner, struct: StructType, readings: list[Reading], variadic: bool
) -> list[Reading]:
    """The readings that agree with the compiler."""
    for probe in struct.load_probes(variadic) if len(readings) > 1 else ():
        twin = probe.parameters[-2].type
        if any(same_type(struct, part) for part in parts(twin)):  # or else the source has changed
            seen = probe.load_sightings()
            plans = {reading: planner.lay_out(probe, {twin: reading}) for reading in readings}
            readings = [reading for reading in readings if not _misses(planner, plans[reading], seen)]
    if not readings:
        raise refuse(struct, "the compiler departs from the calling convention for it")
    return readings


def _best_plan(
    planner: Planner, function: FunctionType, choices: Mapping[StructType, list[Reading]]
) -> CallPlan:
    def plan_for(readings: Sequence[Reading]) -> CallPlan:
        return planner.lay_out(function, dict(zip(choices, readings, strict=True)))

    plan = plan_for([readings[0] for readings in choices.values()])
    unsettled = [struct for struct, readings in choices.items() if len(readings) > 1]
    if not unsettled:
        return plan
    seen = function.load_sightings()
    suspects = [struct for struct in unsettled if not _has_one_likely(choices[struct])]
    if not suspects and not _misses(planner, plan, seen):
        return plan
    if math.prod(map(len, choices.values())) <= _MOST_COMBINATIONS:
        ranked: dict[tuple[int, int], list[CallPlan]] = {}
        for readings in itertools.product(*choices.values()):
            plan = plan_for(readings)
            surprises = sum(not reading.is_likely for reading in readings)
            ranked.setdefault((_misses(planner, plan, seen), surprises), []).append(plan)
        best = ranked[min(ranked)]
        if len(set(map(_places, best))) == 1:
            return best[0]
    raise refuse(
        (suspects or unsettled)[0],
        "its place depends on packing, alignment or unnamed bit-fields that the debug information leaves out",
    )


def _has_one_likely(readings: list[Reading]) -> bool:
    """And is it the first?"""
    return readings[0].is_likely and not any(reading.is_likely for reading in readings[1:])


def _places(plan: CallPlan) -> Hashable:
    return tuple((slot.pieces, slot.indirect) for slot in (*plan.slots, plan.result) if slot is not None)


def _misses(planner: Planner, plan: CallPlan, seen: Sequence[Sighting]) -> int:
    """How many parameters the function finds somewhere else than `plan` puts them."""
    return len({sighting.parameter for sighting in seen if not _explains(planner, plan, sighting)})


def _explains(planner: Planner, plan: CallPlan, sighting: Sighting) -> bool:
    found = planner.frame_offset(plan, sighting.place)
    if sighting.parameter is None:
        pieces = (piece for slot in plan.slots for piece in slot.pieces)
        # A variadic function has code for more arguments than one call need pass.
        return plan.type.variadic or any(at <= found < at + size for _, size, at in pieces)
    slot, offset = plan.slots[sighting.parameter], sighting.offset
    planned = (at + offset - start for start, size, at in slot.pieces if start <= offset < start + size)
    return slot.indirect or next(planned, found) == found  # padding may be seen anywhere
