"""The gdb remote serial protocol's framing and replies. Bytes in, values out: there is no I/O here.

Whatever a server sends, the only error is `ProtocolError`, and the work is linear in the input.
"""

from __future__ import annotations

import binascii
import enum
import re
from dataclasses import dataclass

from hil.errors import DeviceLost

INTERRUPT = b"\x03"
#: The most that one packet may hold, on the wire and once expanded. Servers use 64 KiB at most.
MAX_PACKET = 1 << 20

_START = re.compile(rb"[$%\x03-]")
_SPECIAL = re.compile(rb"[#$}*]")
_ESCAPED = re.compile(rb"}(.?)", re.DOTALL)
_ERROR = re.compile(rb"E(?:[0-9a-fA-F]{2}|\..*)", re.DOTALL)
_NUMBER = re.compile(rb"[0-9a-fA-F]{1,16}")
_RUN_BIAS = 29


class ProtocolError(DeviceLost):
    """The server sent something that the protocol does not allow."""

    def __init__(self, what: str, data: bytes) -> None:
        super().__init__(f"the gdb server sent {what}: {data[:60]!r}; check that it is a gdb server")


class Event(enum.Enum):
    RESEND = "the server asks for our last packet again"
    INTERRUPT = "a debugger asks for a halt"
    DAMAGED = "a packet had the wrong checksum"


def frame(payload: bytes) -> bytes:
    return b"$%b#%02x" % (payload, sum(payload) & 0xFF)


def escape(data: bytes) -> bytes:
    """Binary data as it travels in a packet."""
    return _SPECIAL.sub(lambda match: bytes((0x7D, match[0][0] ^ 0x20)), data)


def unescape(payload: bytes) -> bytes:
    def restore(match: re.Match[bytes]) -> bytes:
        if not match[1]:
            raise ProtocolError("an unfinished escape", payload[-20:])
        return bytes((match[1][0] ^ 0x20,))

    return _ESCAPED.sub(restore, payload)


class Decoder:
    """Splits a stream into packets' payloads, with runs expanded. Acks and notifications are dropped."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._searched = 0  # how much of an unfinished packet is known to hold no "#"

    def feed(self, data: bytes) -> list[bytes | Event]:
        buffer = self._buffer
        buffer += data
        events: list[bytes | Event] = []
        at = 0
        while match := _START.search(buffer, at):
            at = match.start()
            if buffer[at] not in b"$%":
                events.append(Event.RESEND if buffer[at] == ord("-") else Event.INTERRUPT)
                at += 1
                continue
            end = buffer.find(b"#", max(at, self._searched))
            if (len(buffer) if end < 0 else end) - at > MAX_PACKET:
                raise ProtocolError(f"a packet of over {MAX_PACKET} bytes", bytes(buffer[at : at + 60]))
            if end < 0 or end + 3 > len(buffer):
                self._searched = (len(buffer) if end < 0 else end) - at
                del buffer[:at]
                return events
            if buffer[at] == ord("$"):
                payload = bytes(buffer[at + 1 : end])
                intact = buffer[end + 1 : end + 3].lower() == b"%02x" % (sum(payload) & 0xFF)
                events.append(_expand(payload) if intact else Event.DAMAGED)
            at = end + 3
            self._searched = 0
        buffer.clear()
        return events


def _expand(payload: bytes) -> bytes:
    star = payload.find(b"*")
    if star < 0:
        return payload
    expanded = bytearray()
    at = 0
    while star >= 0:
        expanded += payload[at:star]
        if not expanded or star + 1 == len(payload) or payload[star + 1] < _RUN_BIAS:
            raise ProtocolError("a malformed run", payload)
        expanded += expanded[-1:] * (payload[star + 1] - _RUN_BIAS)
        if len(expanded) > MAX_PACKET:
            raise ProtocolError(f"a packet of over {MAX_PACKET} bytes", payload)
        at = star + 2
        star = payload.find(b"*", at)
    return bytes(expanded) + payload[at:]


def is_error(payload: bytes) -> bool:
    return payload[:1] == b"E" and _ERROR.fullmatch(payload) is not None


def is_output(payload: bytes) -> bool:
    """Whether it is console text, which may come ahead of a monitor command's reply or of a stop."""
    return payload[:1] == b"O" and payload != b"OK"


def is_stop(payload: bytes) -> bool:
    return payload[:1] in (b"S", b"T") and _NUMBER.fullmatch(payload[1:3]) is not None


def unhex(payload: bytes) -> bytes:
    try:
        return binascii.unhexlify(payload)
    except binascii.Error:
        raise ProtocolError("bad hexadecimal data", payload) from None


def number(text: bytes) -> int:
    if not _NUMBER.fullmatch(text):
        raise ProtocolError("a bad number", text)
    return int(text, 16)


def parse_features(payload: bytes) -> dict[bytes, bytes]:
    """What a reply to qSupported offers: each name with its value, or with b"+"."""
    features = {}
    for item in payload.split(b";"):
        name, equals, value = item.partition(b"=")
        if equals:
            features[name] = value
        elif item.endswith(b"+"):
            features[item[:-1]] = b"+"
    return features


@dataclass(frozen=True)
class Stopped:
    signal: int  # in gdb's own numbering
    watched: int | None = None


@dataclass(frozen=True)
class Exited:
    status: int
    by_signal: bool = False


@dataclass(frozen=True)
class HostCall:
    """A File-I/O request, which is how a server forwards semihosting."""

    name: bytes
    arguments: tuple[bytes, ...]


SIGINT, SIGQUIT, SIGTRAP = 2, 3, 5


def parse_stop(payload: bytes) -> Stopped | Exited | HostCall:
    kind = payload[:1]
    if kind in (b"S", b"T"):
        watched = None
        for pair in payload[3:].split(b";"):
            name, _, value = pair.partition(b":")
            if name in (b"watch", b"rwatch", b"awatch"):
                watched = number(value)
        return Stopped(number(payload[1:3]), watched)
    if kind in (b"W", b"X"):
        return Exited(number(payload[1:].partition(b";")[0]), by_signal=kind == b"X")
    if kind == b"F":
        name, *arguments = payload[1:].split(b",")
        return HostCall(name, tuple(arguments))
    raise ProtocolError("no stop reply where one was due", payload)
