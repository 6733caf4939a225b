"""From the arguments of `device.mock` and `mocks=` to the functions that are mocked, and their answerers."""

from __future__ import annotations

import difflib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from hil.device.boot import Boot
from hil.device.call.callee import Callee, LoadedCode, copies_of
from hil.device.call_log import CallLog
from hil.device.execution.upcalls import Answerer, Upcall
from hil.device.features.interception import ZERO, Interception, VariadicInterception
from hil.device.features.mocks import capture as capturing
from hil.device.features.mocks import records
from hil.device.features.mocks.answers import Answers
from hil.errors import ArgumentError, HilError, SymbolError, Unsupported
from hil.symbols.built_ins import BUILT_INS
from hil.symbols.entities import SUPPLIED_PREFIX, Assumptions, Function, Overloads
from hil.symbols.matches import Scope, find_matches, function_names
from hil.symbols.patterns import Pattern
from hil.symbols.query import listing
from hil.symbols.table import checked
from hil.symbols.types import FunctionType, IntType

__tracebackhide__ = True

_MOST_REASONS, _MOST_SHARED = 3, 1024


class Mock:
    """What `with device.mock(...)` gives. `calls` lists the argument tuples of the calls so far."""

    def __init__(self, names: set[str]) -> None:
        self.calls: list[tuple[Any, ...]] = CallLog(names=names)


class Plan:
    """One mock, of a function or of all that a pattern stands for. Making it checks that it can work."""

    def __init__(
        self,
        name: str,
        callees: Sequence[Callee],
        answers: Answers,
        capture: object = None,
        *,
        keeps_calls: bool = True,
    ) -> None:
        """`keeps_calls` is false for an image's own mock, whose `calls` nobody could read."""
        self.name, self.callees, self.answers = name, callees, answers
        self.is_pattern = Pattern.parse(name) is not None
        #: All that a test may call its functions.
        self.names = {name for callee in callees for name in (callee.name, self._name_of(callee))}
        self.mock, self._keeps_calls = Mock(self.names), keeps_calls
        self._capture = capturing.check({} if capture is None else capture)
        self._is_alone = len(names := {callee.name for callee in callees}) <= 1
        if answers.is_series and not self._is_alone:
            raise ArgumentError(
                f"{name!r} stands for {len(names)} functions, so they cannot share a list of answers; give "
                "it to a mock of one of them, inside this one"
            )
        if not self.is_pattern:
            for callee in callees:
                answers.check_suits(callee.type)
        typed = [callee for callee in callees if callee.function.type]
        misfits = [self._capture_for(callee).misfits for callee in typed] if self._capture else []
        for key in self._capture:
            if all(key in each for each in misfits):
                why = f"it suits no function of {name!r}" if self.is_pattern else misfits[0][key]
                raise ArgumentError(f"cannot capture {key!r}: {why}")

    def hides_code(self, callee: Callee) -> bool:
        """Whether a test that calls the function may mean its own code, and not know that it is mocked."""
        symbol = callee.code.table.elf.symbol_at(callee.entry)
        is_supplied = symbol and callee.code.table.elf.symbol(SUPPLIED_PREFIX + symbol.name)
        return self.is_pattern and not is_supplied

    def answerer(self, boot: Boot, callee: Callee) -> Answerer:
        try:
            return self._answerer(boot, callee)
        except (SymbolError, Unsupported) as error:
            if not self.is_pattern:
                raise
            return _Refusal(error, f"{callee.name}() was called, and {self.name!r} cannot answer for it")

    def _name_of(self, callee: Callee) -> str:
        return self.name if self.name.isidentifier() else callee.code.table.written_name(callee.name)

    def _capture_for(self, callee: Callee) -> capturing.Capture:
        return capturing.Capture(callee, self._capture)

    def _answerer(self, boot: Boot, callee: Callee) -> Answerer:
        current, assumed = boot.current, callee.check_interceptable()
        name, ctype = self._name_of(callee), _without_doubt(callee.type)
        capture, function = self._capture_for(callee), self.answers.function(ctype)
        is_unread = ctype.fixed_count == len(ctype.parameters) and capture.format is None
        arguments_class = records.arguments_class(
            callee, name, has_all_arguments=not is_unread, is_alone=self._is_alone
        )
        copy, calls = capture.copy if capture else None, self.mock.calls if self._keeps_calls else None
        if assumed.unchanged or assumed.results is not None or assumed.never_returns:
            function = functools.partial(_upholding, boot, name, assumed, function)
        # Firmware may poll a mock a million times, so calls with the same integers share one record.
        may_share = not ctype.variadic and all(isinstance(each.type, IntType) for each in ctype.parameters)
        shared: dict[tuple[object, ...], tuple[object, records.Call, Any]] = {}

        def answer(*args: object) -> object:
            log, known = current.test.mock_calls, shared.get(args) if may_share else None
            if known is not None and known[0] is log:
                _, entry, arguments = known
            else:
                arguments = arguments_class(copy(args) if copy else args)
                entry = tuple.__new__(records.Call, (name, arguments, {}))
                entry._log = log
                if may_share and len(shared) < _MOST_SHARED:
                    shared[args] = log, entry, arguments
            if calls is not None:
                calls.append(arguments)
            log.append(entry)
            return function(*args)

        if capture.format is not None:
            return VariadicInterception(boot, f"the mock of {name}()", ctype, answer, capture.further_types)
        return Interception(boot, f"the mock of {name}()", ctype, answer)


@functools.lru_cache(maxsize=4096)
def _without_doubt(ctype: FunctionType) -> FunctionType:
    """Its own code does not run."""
    return replace(ctype, load_doubt=lambda: None)


class _Refusal(Answerer):
    """For a function of a pattern whose type is not known. That matters only if it is called."""

    uses_fp = False

    def __init__(self, error: HilError, headline: str) -> None:
        self._kind, self._message = type(error), f"{headline}: {error}"

    def __call__(self) -> None:
        raise self._kind(self._message)

    def answer(self, upcall: Upcall) -> None:
        self()


def _matching(codes: Sequence[LoadedCode], pattern: Pattern, in_sources: Scope) -> list[Callee]:
    """The functions that a pattern stands for. Raises `SymbolError` unless each of them can be mocked."""
    callees, problems = [], {}
    for code in codes:
        options, is_image = code.firmware.options, code.table is code.firmware.table
        scope = Scope.ALL if options is None and is_image else in_sources
        found = find_matches(code.table, pattern, scope, tuple(options.mocks) if options else ())
        problems.update({} if code.trusts_debug_info else found.unreachable)
        for function in found.functions:
            try:
                callee = Callee(code, checked(function, code.trusts_debug_info))
                callee.check_interceptable()
                callees.append(callee)
            except SymbolError as error:
                problems[function.name] = str(error)
    if problems:
        names = sorted(problems)
        reasons = "".join(f"\n  {problems[name]}" for name in names[:_MOST_REASONS])
        raise SymbolError(
            f"{pattern.text!r} matches {len(names)} function(s) that cannot be mocked: {listing(names)}. To "
            f"let one run, leave it out, as in {f'{pattern.text} !{names[0]}'!r}.{reasons}"
        )
    return callees


def covered(codes: Sequence[LoadedCode], pattern: Pattern) -> list[Callee]:
    """The functions of a pattern in `device.mock`. `codes` are an image and its modules."""
    if not (callees := _matching(codes, pattern, Scope.CALLED)):
        raise _nothing_matches(pattern, codes[0])
    check_words(pattern, codes)
    return callees


def check_words(pattern: Pattern, codes: Sequence[LoadedCode], *, may_be_spare: bool = False) -> None:
    """Refuse a word that means nothing. A wanted one `may_be_spare`: the link tells what is missing."""
    if len(pattern.wanted) == 1 and not pattern.unwanted:
        return
    names = frozenset().union(*(function_names(code.table) for code in codes))
    for word in pattern.idle_words(names):
        bare = word.removeprefix("!")
        # Whether a built-in function is called differs from one target to the next.
        if not (BUILT_INS.fullmatch(bare) or (may_be_spare and word == bare)):
            near = [name for name in difflib.get_close_matches(bare, names, 1) if name != bare]
            raise SymbolError(
                f"in {pattern.text!r}, {word!r} {'matches' if word == bare else 'leaves out'} no function of "
                f"{codes[0].name}; {f'did you mean {near[0]}? Otherwise ' if near else ''}drop that word"
            )


def _nothing_matches(pattern: Pattern, code: LoadedCode) -> SymbolError:
    which = "that is called, or that `mocks=` supplies or names," if code.firmware.options else "at all"
    return SymbolError(
        f"{pattern.text!r} matches no function {which} in {code.name}, so its mock could never fire"
    )


def from_mapping(image: LoadedCode, mapping: Mapping[str, object]) -> list[Plan]:
    """The mocks in the `mocks=` of a load, with each function under the narrowest entry that has it."""
    plans = []
    for name, value in mapping.items():
        answers = Answers(name, *((value, None) if callable(value) else (None, value)))
        if answers.is_series:
            raise ArgumentError(
                f"mocks: {name!r} answers in every boot, so it takes a constant or a callable; give a list "
                f"to device.mock({name!r}, returns=[...])"
            )
        if pattern := Pattern.parse(name):
            callees = _matching([image], pattern, Scope.FOREIGN)
            if not callees and image.firmware.options is None:
                raise _nothing_matches(pattern, image)
            check_words(pattern, [image], may_be_spare=image.firmware.options is not None)
        else:
            callees = copies_of(image, name) or _named(image, name, value)
        plans.append(Plan(name, callees, answers, keeps_calls=False))
    return sorted(plans, key=lambda plan: (not plan.is_pattern, -len(plan.callees)))


def _named(image: LoadedCode, name: str, value: object) -> list[Callee]:
    found = image.table.lookup(name, trusted=image.trusts_debug_info)
    if not isinstance(found, Function | Overloads):
        if value is None and image.firmware.options:  # a variable, which is only to be supplied
            return []
        raise SymbolError(f"mocks: {name!r} is not a function, so it cannot be answered; assign to fw.{name}")
    callees = [Callee(image, each) for each in (found.functions if isinstance(found, Overloads) else [found])]
    for callee in callees:
        callee.check_interceptable()
    return callees


def _upholding(
    boot: Boot, name: str, assumed: Assumptions, answer: Callable[..., object], *args: object
) -> object:
    """The mock's answer. Raises `Unsupported` if it does what the callers of the real function rule out."""
    before = [boot.read(variable.address, variable.size) for variable in assumed.unchanged]
    result = answer(*args)
    boot.check()
    if assumed.results is not None and (0 if result is ZERO else result or 0) not in tuple(assumed.results):
        raise Unsupported(
            f"the mock of {name}() returned {result!r}, but its callers were optimised knowing its results, "
            f"and are only sure to heed {', '.join(map(str, sorted(assumed.results)))}; {assumed.advice}"
        )
    if assumed.never_returns:
        raise Unsupported(
            f"the mock of {name}() returned, but its callers were compiled for a function that never does, "
            "and have no code to go on with; raise an exception in the mock"
        )
    for variable, old in zip(assumed.unchanged, before, strict=True):
        if boot.read(variable.address, variable.size) != old:
            raise Unsupported(
                f"the mock of {name}() changed {variable.name}, but its callers were optimised knowing that "
                f"{name}() does not, and may go on with the old value; {assumed.advice}"
            )
    return result
