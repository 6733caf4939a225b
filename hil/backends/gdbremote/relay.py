"""Lends our connection to the user's own gdb, since most servers take one client only.

Packets pass through unchanged, except those that would change the connection or let go of the core.
Afterwards the core is halted, and none of that gdb's breakpoints is left.
"""

from __future__ import annotations

import contextlib
import socket
import threading
from collections.abc import Iterator

from hil.backends.gdbremote import codec
from hil.backends.gdbremote.core import Core
from hil.errors import DeviceLost

_POLL_S = 0.1
_RESUMING = (b"c", b"C", b"s", b"S", b"vCont;")
_FEATURES = (b"qXfer:features:read", b"qXfer:memory-map:read")


@contextlib.contextmanager
def lend(core: Core) -> Iterator[str]:
    """Yield the "host:port" to attach to. Nothing else may use `core` meanwhile."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        done = threading.Event()
        thread = threading.Thread(
            target=_accept, args=(core, listener, done), name="hil gdb relay", daemon=True
        )
        thread.start()
        try:
            yield f"127.0.0.1:{listener.getsockname()[1]}"
        finally:
            done.set()
            thread.join()


def _accept(core: Core, listener: socket.socket, done: threading.Event) -> None:
    listener.settimeout(_POLL_S)
    with contextlib.suppress(DeviceLost):  # the transport raises it again for the next user
        while not done.is_set():
            with contextlib.suppress(TimeoutError), listener.accept()[0] as connection:
                _Visit(core, connection).serve(done)


class _Visit:
    def __init__(self, core: Core, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(10)
        self._core = core
        self._transport = core.client.transport
        self._connection = connection
        self._decoder = codec.Decoder()
        self._traps: set[bytes] = set()
        self._running = self._awaiting = self._over = False

    def serve(self, done: threading.Event) -> None:
        self._transport.watch(self._connection.fileno(), self._from_gdb)
        try:
            while not (self._over or done.is_set()):
                if (packet := self._transport.poll(_POLL_S)) is not None:
                    if not codec.is_output(packet) and not (self._running and packet[:1] == b"F"):
                        self._running = self._awaiting = False
                    self._send(codec.frame(packet))
        finally:
            self._transport.unwatch(self._connection.fileno())
        if self._running:
            self._core.client.stop = None
            self._core.client.interrupt()
            self._core.await_stop()
        elif self._awaiting:
            while codec.is_output(self._transport.receive()):
                pass
        self._core.client.requests([b"z" + trap for trap in self._traps])

    def _from_gdb(self) -> bool:
        try:
            data = self._connection.recv(1 << 16)
            events = self._decoder.feed(data)
        except (OSError, codec.ProtocolError):
            data, events = b"", []
        self._over |= not data
        for event in events:
            if event is codec.Event.INTERRUPT and self._running:
                self._transport.interrupt()
            elif isinstance(event, bytes):
                self._send(b"+")
                self._handle(event)
        return self._over

    def _handle(self, packet: bytes) -> None:
        if packet.startswith(b"qSupported"):
            client = self._core.client
            offers = [name + b"+" for name in _FEATURES if name in client.features]
            self._send(codec.frame(b";".join([b"PacketSize=%x" % (2 * client.chunk), *offers])))
        elif packet.startswith((b"D", b"k", b"vKill")):
            self._send(codec.frame(b"OK"))
        elif packet.startswith((b"QStartNoAckMode", b"QNonStop", b"!", b"qSymbol")):
            self._send(codec.frame(b""))
        else:
            if packet[:1] == b"Z":
                self._traps.add(packet[1:])
            elif packet[:1] == b"z":
                self._traps.discard(packet[1:])
            self._running |= packet.startswith(_RESUMING)
            self._awaiting = True
            self._transport.send([packet])

    def _send(self, data: bytes) -> None:
        try:
            self._connection.sendall(data)
        except OSError:
            self._over = True
