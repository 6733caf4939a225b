"""Macro expansion (C17, 6.10.3), as far as integer constants need it."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

from hil.symbols.dwarf.macros import Macro

MOST_TOKENS = 100_000  # that the expansion of one macro may produce

_TOKEN = re.compile(
    r"""\w*'(?:\\.|[^'\\])*' | "(?:\\.|[^"\\])*" | \.?\d(?:[eEpP][+-]|'\w|[\w.])* | \w+(?:::\w+)*
    | << | >> | <= | >= | == | != | && | \|\| | \#\# | \+\+ | -- | \S""",
    re.VERBOSE,
)


class NotConstant(Exception):
    """Why a macro is not an integer constant, in words that follow a colon."""


class _Token(NamedTuple):
    text: str
    hidden: frozenset[str]  # the macros that produced it, which it cannot call again


def expand(name: str, find: Callable[[str], Macro | None]) -> list[str]:
    return [token.text for token in _Expander(find).expand([_Token(name, frozenset())])]


class _Expander:
    def __init__(self, find: Callable[[str], Macro | None]) -> None:
        self._find = find
        self._produced = 0

    def expand(self, tokens: list[_Token]) -> list[_Token]:
        pending, done = tokens[::-1], []
        while pending:
            token = pending.pop()
            macro = (
                self._find(token.text)
                if token.text.isidentifier() and token.text not in token.hidden
                else None
            )
            is_called = bool(pending) and pending[-1].text == "("
            if macro is None or (macro.parameters is not None and not is_called):
                done.append(token)
                continue
            arguments = {} if macro.parameters is None else _arguments(token.text, macro.parameters, pending)
            hidden = token.hidden | {token.text}
            body = self._substitute(macro.body, arguments)
            self._produced += len(body) + 1
            if self._produced > MOST_TOKENS:
                raise NotConstant(f"it expands to more than {MOST_TOKENS} tokens")
            pending += (_Token(part.text, part.hidden | hidden) for part in reversed(body) if part.text)
        return done

    def _substitute(self, body: str, arguments: dict[str, list[_Token]]) -> list[_Token]:
        words = _TOKEN.findall(body)
        result: list[_Token] = []
        for before, word, after in zip(["", *words], words, [*words[1:], ""], strict=False):
            if word == "##":
                continue
            tokens = arguments.get(word, [_Token(word, frozenset())]) or [_Token("", frozenset())]
            if word in arguments and "##" not in (before, after):
                tokens = self.expand(arguments[word])
            if before == "##" and result:
                tokens = [_Token(result.pop().text + tokens[0].text, frozenset()), *tokens[1:]]
            result += tokens
        return result


def _arguments(name: str, parameters: tuple[str, ...], pending: list[_Token]) -> dict[str, list[_Token]]:
    """Takes a call's parentheses off `pending`, which is reversed."""
    is_variadic = bool(parameters) and parameters[-1].endswith("...")
    names = [parameter.removesuffix("...") or "__VA_ARGS__" for parameter in parameters]
    arguments: list[list[_Token]] = [[]]
    pending.pop()
    depth = 0
    while pending:
        token = pending.pop()
        depth += (token.text == "(") - (token.text == ")")
        if depth < 0:
            if len(arguments) != max(len(names), 1):
                break
            return dict(zip(names, arguments, strict=False))
        if token.text == "," and depth == 0 and not (is_variadic and len(arguments) == len(names)):
            arguments.append([])
        else:
            arguments[-1].append(token)
    raise NotConstant(f"its call of {name}() does not match that macro's parameters")
