"""Code in the RAM that is shared with hil, which writes there without a word to the engine."""

from __future__ import annotations

from hil.simulator.bus import PAGE
from hil.simulator.engine import Engine
from hil.simulator.memory import Memory


class SharedCode:
    def __init__(self, engine: Engine, shared: Memory) -> None:
        self._engine, self._shared = engine, shared
        self._pages = frozenset(shared.pages[::PAGE])
        self.copies: list[tuple[int, bytes]] = []

    def remember(self) -> None:
        """After the core has run."""
        if not self._pages.isdisjoint(self._engine.code_pages):
            pages = self._pages & self._engine.code_pages
            self.copies = [(page, self._shared.get(page, PAGE)) for page in pages]

    def drop_changed(self) -> None:
        """Before it runs again."""
        while self.copies:
            page, copy = self.copies.pop()
            if self._shared.get(page, PAGE) != copy:
                self._engine.code_changed(page, PAGE)
