"""Console output that waits to be read."""

from __future__ import annotations

#: Of a flood that nobody reads, the newest bytes are kept.
MAX_UNREAD = 16 << 20


class ConsoleBuffer:
    def __init__(self) -> None:
        self._data = bytearray()

    def add(self, data: bytes) -> None:
        self._data += data
        del self._data[:-MAX_UNREAD]

    def take(self) -> bytes:
        data, self._data = self._data, bytearray()
        return bytes(data)
