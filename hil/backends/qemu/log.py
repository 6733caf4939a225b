"""QEMU's one log, which has its complaints about the firmware, and the code that it translates."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence

from hil.backends.qemu.channels import Qmp
from hil.backends.qemu.endpoints import Outlet

#: With one of these the log is the user's.
LOG_OPTIONS = {"-d", "-D", "-trace", "--trace"}
#: Unlike `in_asm`, this ignores the address filter. A QEMU that was built for DTrace alone lacks it.
TRANSLATIONS = "trace:translate_block"
_TRANSLATED = re.compile(rb"translate_block [^ ]* pc:0x([0-9a-f]+),")
_COMPLAINTS = "unimp,guest_errors"
_COMPLAINT = re.compile(
    rb"^(?!IN:|0x|OBJD-T:|-----|R\d\d=|XPSR=|[\d@.:]*translate_block |Disassembler"
    rb"|Trace \d|Stopped execution|cpu_io_recompile|[\d@.:]*(?:memory_region_ops_write|nvic_\w+) "
    rb"|Invalid (?:read|write|access) at)"  # the core takes a BusFault for these, which says more
    rb".+",
    re.MULTILINE,
)


class Log:
    def __init__(self, qmp: Qmp, outlet: Outlet, is_users: bool) -> None:
        self._qmp = qmp
        self._outlet = outlet
        self._is_users = is_users
        self._on_translations: Callable[[list[int]], None] | None = None
        self._is_open = self._takes_complaints = False
        self._trace_items = ""
        self._listener: Callable[[bytes], None] | None = None
        self._register_items = ""
        self._on_registers: Callable[[bytes], None] | None = None
        self._events: Sequence[str] = ()
        self._on_events: Callable[[bytes], None] | None = None
        self._complaint: str | None = None
        self._partial_line = b""

    def listen(self, items: str, listener: Callable[[bytes], None] | None) -> str:
        """Log these items too, and hand the listener all that follows. Gives QEMU's objection, if any."""
        self.pump()
        self._trace_items, self._listener = items, listener
        return self._configure()

    def follow_registers(self, items: str, listener: Callable[[bytes], None] | None) -> str:
        """As `listen`, for a second listener."""
        if self._is_users:
            return "qemu.args has taken its log"
        self.pump()
        self._register_items, self._on_registers = items, listener
        return self._configure()

    def follow_events(self, events: Sequence[str], listener: Callable[[bytes], None] | None) -> bool:
        """As `listen`, for trace events. False if they cannot be had."""
        if self._is_users:
            return False
        self.pump()
        ended, is_new = set(self._events) - set(events), events != self._events
        self._events, self._on_events = events, listener
        if is_new and self._configure(*(f"trace:-{event}" for event in ended)):
            self._events, self._on_events = (), None
            return False
        return True

    def take_complaints(self, wanted: bool) -> None:
        """Whether to note what QEMU calls unimplemented, or an error of the guest's."""
        wanted &= not self._is_users
        if wanted != self._takes_complaints:
            self._takes_complaints = wanted
            self._configure()
        self.clear_complaint()

    def follow_translations(self, listener: Callable[[list[int]], None]) -> None:
        """Hand the listener the address of each block of code that QEMU translates, if QEMU can tell."""
        if not self._is_users:
            self._on_translations = listener
            if self._configure():
                self._on_translations = None

    def has_complaint(self) -> bool:
        """Whether there is a complaint. Quick enough to ask after every call."""
        if self._outlet.is_readable():
            self.pump()
        return self._complaint is not None

    def clear_complaint(self) -> str | None:
        """Forget all complaints, and give the first."""
        self.pump()
        complaint, self._complaint = self._complaint, None
        return complaint

    def pump(self) -> bool:
        """Read what has been logged, also after QEMU has ended. True while there is a complaint."""
        if data := self._outlet.read():
            if self._on_translations:
                self._on_translations([int(address, 16) for address in _TRANSLATED.findall(data)])
            if self._listener:
                self._listener(data)
            if self._on_registers:
                self._on_registers(data)
            if self._on_events:
                self._on_events(data)
            if self._listener or self._on_registers or self._partial_line:
                # A read may end inside a line of the trace. Some complaints, though, have no end of line.
                data, _, self._partial_line = (self._partial_line + data).rpartition(b"\n")
            if self._takes_complaints and self._complaint is None and (match := _COMPLAINT.search(data)):
                self._complaint = " ".join(match[0].decode(errors="replace").split())
        return self._complaint is not None

    def _configure(self, *once: str) -> str:
        if not self._is_open:
            if objection := self._qmp.monitor(f"logfile {json.dumps(self._outlet.path, ensure_ascii=False)}"):
                return objection
            self._is_open = True
        translations = TRANSLATIONS * bool(self._on_translations)
        complaints = _COMPLAINTS * self._takes_complaints
        events = (f"trace:{event}" for event in self._events)
        items = filter(
            None, (self._trace_items, self._register_items, translations, complaints, *events, *once)
        )
        return self._qmp.monitor(f"log {','.join(items) or 'none'}")
