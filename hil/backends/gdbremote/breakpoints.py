"""Breakpoints and watchpoints: the user's, and ours, which may lie at the same addresses."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from hil.arch import cortex_m
from hil.backends.gdbremote.client import Client
from hil.backends.gdbremote.comparators import FREE_A_COMPARATOR, Comparators
from hil.backends.patches import Patch, Patches
from hil.errors import ArgumentError, Unsupported


class Watch(NamedTuple):
    """A watchpoint on writes, on reads, or on both. A stop names it by its address."""

    address: int
    size: int
    reads: bool = False
    writes: bool = True

    @property
    def trap(self) -> bytes:
        return b"%d,%x,%x" % (1 + 2 * self.reads + self.writes, self.address, self.size)


class SoftwareBreakpoints:
    """The bkpt instructions that we write into RAM ourselves, where the server has no `Z0`."""

    def __init__(self, client: Client) -> None:
        #: Called with the address and size of each write, for the caches' sake.
        self.before_write: Callable[[int, int], None] = lambda address, size: None
        self._client = client
        self._patches = Patches()
        self.conceal = self._patches.conceal

    def __contains__(self, address: int) -> bool:
        return self._patches.starts_at(address)

    def plant(self, address: int) -> None:
        self.before_write(address, len(cortex_m.BKPT))
        original = self._client.read(address, len(cortex_m.BKPT))
        if original is None or not self._client.write(address, cortex_m.BKPT) or not self._is_there(address):
            raise Unsupported(f"cannot set a breakpoint at {address:#010x}: that memory takes no writes")
        self._patches.add(Patch(address, cortex_m.BKPT, original))

    def pull(self, address: int) -> None:
        (patch,) = self._patches.remove(address)
        self.before_write(address, len(patch.code))
        if self._is_there(address):  # the firmware may have written over it
            self._client.write(address, patch.original)

    @contextlib.contextmanager
    def lifted(self, address: int, size: int) -> Iterator[None]:
        """Around a write to this range."""
        sites = [it.address for it in self._patches if address - len(it.code) < it.address < address + size]
        for site in sites:
            self.pull(site)
        try:
            yield
        finally:
            for site in sites:
                self.plant(site)

    def _is_there(self, address: int) -> bool:
        return self._client.read(address, len(cortex_m.BKPT)) == cortex_m.BKPT


class ServerBreakpoints:
    def __init__(
        self,
        client: Client,
        needs_hardware: Callable[[int], bool],
        software: SoftwareBreakpoints | None = None,
        comparators: Comparators | None = None,
    ) -> None:
        """`comparators` is for a server that does not check what it is asked for."""
        self.users: set[int] = set()
        self.ours: frozenset[int] = frozenset()
        self.watched: set[tuple[int, int]] = set()
        self.our_watches: frozenset[Watch] = frozenset()
        self._client = client
        self._needs_hardware = needs_hardware
        self._software, self._comparators = software, comparators
        self._inserted: dict[int, bytes] = {}  # what the server was told, by address
        #: False once the server has refused one, or if its reads would show it.
        self.uses_z0 = True

    def in_hardware(self) -> list[int]:
        """The addresses of the breakpoints that hold a comparator."""
        return [address for address, trap in self._inserted.items() if trap.startswith(b"1")]

    def add(self, address: int) -> None:
        if address not in self.users | self.ours:
            self._insert(address)
        self.users.add(address)

    def remove(self, address: int) -> None:
        self.users.discard(address)
        self._withdraw({address} - self.ours)

    def set_ours(self, addresses: Iterable[int]) -> None:
        wanted = frozenset(addresses)
        self._withdraw(self.ours - wanted - self.users)
        self.ours &= wanted
        for address in sorted(wanted - self.ours):
            if address not in self.users:
                self._insert(address)
            self.ours |= {address}

    def set_our_watches(self, watches: frozenset[Watch]) -> None:
        old, self.our_watches = self.our_watches, watches
        self._client.requests([b"z" + watch.trap for watch in old - watches])
        self._insert_again([watch.trap for watch in watches - old])

    def our_watch_at(self, address: int | None) -> Watch | None:
        """Our watchpoint that a stop names, unless the user has one there too."""
        if address is None or any(address == start for start, _ in self.watched):
            return None
        return next((watch for watch in self.our_watches if watch.address == address), None)

    @contextlib.contextmanager
    def unwatched(self, address: int, size: int) -> Iterator[None]:
        """Lift those of our watchpoints that an access of this range would meet."""
        watches = self.our_watches
        apart = (it for it in watches if address + size <= it.address or it.address + it.size <= address)
        self.set_our_watches(frozenset(apart))
        try:
            yield
        except ArgumentError:
            self.set_our_watches(watches)
            raise
        self.set_our_watches(watches)

    def watch(self, address: int, size: int) -> None:
        if (address, size) in self.watched:
            return
        traps, unit = self._own_blocks(address, size), self._comparators
        fits = size > 0 and (not unit or len(self._watchpoints()) + len(traps) <= unit.watchpoints)
        replies = self._send_watches(b"Z", traps) if fits else []
        if not fits or any(reply != b"OK" for reply in replies):
            taken = [trap for trap, reply in zip(traps, replies, strict=False) if reply == b"OK"]
            self._send_watches(b"z", taken)
            raise Unsupported(
                f"cannot watch {size} bytes at {address:#010x} beside {len(self.watched)} other watchpoints; "
                "remove one, or watch an aligned range of 1, 2 or 4 bytes"
            )
        self.watched.add((address, size))

    def unwatch(self, address: int, size: int) -> None:
        if (address, size) in self.watched:
            self.watched.remove((address, size))
            self._send_watches(b"z", self._own_blocks(address, size))

    def take_match(self) -> int | None:
        """An address that has been written since the last look, where we set the comparators ourselves."""
        return self._comparators.take_match() if self._comparators else None

    def start_of_watched(self, address: int) -> int:
        """The start of the watched range, of which a stop may name a later block."""
        return max((start for start, size in self.watched if 0 <= address - start < size), default=address)

    @contextlib.contextmanager
    def lifted(self, pc: int, *, watchpoints: bool = False) -> Iterator[None]:
        """Lift whatever would keep the core from stepping at `pc`."""
        traps = self._watchpoints() if watchpoints else []
        is_in_the_way = not self._client.is_qemu and pc in self._inserted  # QEMU steps through breakpoints
        self._send_watches(b"z", traps)
        if is_in_the_way:
            self._withdraw([pc])
        yield
        self._insert_again(traps)
        if is_in_the_way:
            self._insert(pc)

    def remove_all(self) -> None:
        """Clear the server of our traps, which `restore` puts back."""
        self._send_watches(b"z", self._watchpoints(self.our_watches))
        self._withdraw(set(self._inserted))

    def remove_foreign(self, address: int) -> None:
        self._client.requests([b"z%d,%x,2" % (self._needs_hardware(address), address)])

    def restore(self, client: Client) -> None:
        """Set everything again, on a server that has none of it."""
        self._client = client
        self._inserted = {}
        self._insert_again(self._watchpoints(self.our_watches))
        for address in sorted(self.users | self.ours):
            self._insert(address)

    def _watchpoints(self, ours: Iterable[Watch] = ()) -> list[bytes]:
        users = dict.fromkeys(trap for span in sorted(self.watched) for trap in self._blocks(*span))
        return [*(watch.trap for watch in ours), *users]

    def _own_blocks(self, address: int, size: int) -> list[bytes]:
        """Those that no watched range has: a server keeps one watchpoint, however often it is set."""
        shared = self._watchpoints()
        return [trap for trap in self._blocks(address, size) if trap not in shared]

    def _blocks(self, address: int, size: int) -> list[bytes]:
        spans = self._comparators.blocks(address, size) if self._comparators else [(address, size)]
        return [Watch(*span).trap for span in spans]

    def _insert(self, address: int) -> None:
        in_hardware = self._needs_hardware(address)
        if in_hardware and _is_plain_bkpt(self._client.read(address, 2)):
            return  # it halts the core by itself, and comparators are few
        trap = b"%d,%x,2" % (in_hardware, address)
        in_use = len(self.in_hardware()) if in_hardware else 0
        if in_hardware and self._comparators:
            self._comparators.check_breakpoint(address, in_use)
            if neighbour := self._inserted.get(address ^ 2):
                # st-util can remove the two breakpoints of a word only if it has given them one comparator.
                self._client.requests([b"z" + neighbour, b"Z" + neighbour])
        reply = self._client.request(b"Z" + trap) if in_hardware or self.uses_z0 else b""
        if not (reply or in_hardware) and self._software is not None:
            self.uses_z0 = False
            self._software.plant(address)
        elif reply != b"OK":
            raise Unsupported(
                f"cannot set a breakpoint at {address:#010x}: {self._client.transport.name} refuses it, with "
                f"{in_use} hardware breakpoints in use; {FREE_A_COMPARATOR}"
            )
        self._inserted[address] = trap

    def _withdraw(self, addresses: Iterable[int]) -> None:
        packets = []
        for address in addresses:
            trap = self._inserted.pop(address, None)
            if self._software is not None and address in self._software:
                self._software.pull(address)
            elif trap:
                packets.append(b"z" + trap)
        self._client.requests(packets)

    def _send_watches(self, command: bytes, traps: list[bytes]) -> list[bytes]:
        """Insert or remove them, by b"Z" or b"z". Gives the replies."""
        if not (self._comparators and self._comparators.are_ours):
            return self._client.requests([command + trap for trap in traps])
        for trap in traps:
            _, address, size = (int(number, 16) for number in trap.split(b","))
            (self._comparators.watch if command == b"Z" else self._comparators.unwatch)(address, size)
        return [b"OK"] * len(traps)

    def _insert_again(self, traps: list[bytes]) -> None:
        if any(reply != b"OK" for reply in self._send_watches(b"Z", traps)):
            raise self._client.transport.fail("refused a breakpoint that it had accepted before")


def _is_plain_bkpt(code: bytes | None) -> bool:
    """Whether it is a bkpt other than 0xab, which a server may serve as semihosting without telling us."""
    return code is not None and cortex_m.is_bkpt(code) and code != cortex_m.BKPT_SEMIHOSTING
