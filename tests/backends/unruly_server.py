"""A gdb server of our own in front of a real one, which spoils some of that one's replies."""

import contextlib
import itertools
import re
import select
import socket
import threading
import time

from hil.backends.gdbremote import codec

WRONG_REPLIES = [
    *(b"", b"OK", b"E01", b"E.no", b"zz", b"0", b"xx" * 70, b"00" * 999, b"ff" * 168, b"0*", b"}"),
    *(b"l", b"m", b"l<", b"l<target/>", b"PacketSize=0", b"PacketSize=z"),
    *(b"W00", b"X09", b"S02", b"S03", b"S05", b"T05watch:0;", b"T05watch:;", b"O", b"Oz"),
    *(b"Fopen", b"Fwrite,1,ffffffff,ffffffff", b"Fwrite,1,,"),
]
WRONG_NUMBERS = [b"0", b"1", b"-1", b"", b"0x7fffffff", b"0xffffffff", b"0x10000000000", b"9" * 5000]


def replace(rng, reply):
    return codec.frame(rng.choice(WRONG_REPLIES))


def mangle(rng, reply):
    at = rng.randrange(len(reply) + 1)
    return codec.frame(reply[:at] + bytes([rng.choice(b'0123456789abcdef<>"x;:\xff')]) + reply[at + 1 :])


def shorten(rng, reply):
    return codec.frame(reply[: rng.randrange(len(reply) + 1)])


def renumber(rng, reply):
    """For the XML documents: another number in one attribute or element."""
    found = list(re.finditer(rb'(?<=[">])(0x[0-9a-f]+|\d+)(?=["<])', reply))
    if not found:
        return mangle(rng, reply)
    number = rng.choice(found)
    return codec.frame(reply[: number.start()] + rng.choice(WRONG_NUMBERS) + reply[number.end() :])


def cut(rng, reply):
    return codec.frame(reply)[: rng.randrange(len(reply) + 4)]


def repeat(rng, reply):
    return codec.frame(reply) * 2


def flood(rng, reply):
    return itertools.repeat(
        rng.choice([b"$O41#b4", b"$S05#b8", b"$m <#c9", b"$Fisatty,1#41", b"-", b"$"]) * 500
    )


def trickle(rng, reply):
    return (time.sleep(0.01) or b"+" for _ in itertools.count())


def hang_up(rng, reply):
    raise ConnectionError


MISCHIEF = [replace, mangle, shorten, renumber, cut, repeat, flood, trickle, hang_up]
#: Those that only a timeout ends.
SLOW = [cut, flood, trickle]


class UnrulyServer(contextlib.AbstractContextManager):
    def __init__(self, upstream):
        host, _, port = upstream.rpartition(":")
        self._upstream = host, int(port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        #: The replies since the last `spoil`.
        self.replies = []
        self._mischief = self._is_chosen = None
        self._thread = threading.Thread(target=self._accept, daemon=True)
        self._thread.start()

    def spoil(self, mischief=None, is_chosen=None):
        """Where `is_chosen(index, reply)`, send `mischief(reply)`: bytes, or an endless series of them."""
        self.replies, self._mischief, self._is_chosen = [], mischief, is_chosen

    def __exit__(self, *exc_info):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self._thread.join(60)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                with (
                    self._listener.accept()[0] as client,
                    contextlib.suppress(OSError),
                    socket.create_connection(self._upstream) as server,
                ):
                    self._relay(client, server)

    def _relay(self, client, server):
        decoder = codec.Decoder()
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := (source := select.select([client, server], [], [])[0][0]).recv(1 << 16):
            if source is client:
                server.sendall(data)
                continue
            for reply in decoder.feed(data):
                if isinstance(reply, bytes):
                    for part in self._in_place_of(reply):
                        client.sendall(part)

    def _in_place_of(self, reply):
        is_chosen = self._mischief and self._is_chosen(len(self.replies), reply)
        self.replies.append(reply)
        sent = self._mischief(reply) if is_chosen else codec.frame(reply)
        return [sent] if isinstance(sent, bytes) else sent
