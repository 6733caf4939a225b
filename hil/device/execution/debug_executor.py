"""The executor for a backend with run control. `executor.py` describes the states that it moves between."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from hil.backends.base import DebugDevice, Halt
from hil.backends.capabilities import Bell
from hil.backends.chunks import Chunk
from hil.device import wire
from hil.device.execution import fences
from hil.device.execution.breakpoints import Breakpoints, Installed
from hil.device.execution.dead_loops import DeadLoopWatch
from hil.device.execution.executor import RED_ZONE, SERVICE_TIMEOUT_S, Executor, Level, Sendable
from hil.device.execution.heap import Heap
from hil.device.execution.lifetime import Lifetime
from hil.device.execution.run_control import RunControl, UnexpectedStop, Why
from hil.device.execution.stub_server import StubServer
from hil.device.execution.upcalls import Stubs, Upcall
from hil.device.loading.workspace import BOUNCE_OFFSET, Workspace
from hil.errors import HilError, OutOfMemory, Unsupported
from hil.target.model import Region

if TYPE_CHECKING:
    from hil.rtos.base import Rtos

_MOST_LEVELS = 16
_MOST_BOOTS = 4
_LEAST_STACK = 768  # for the canary, the runtime's own frames, and a small function


class DebugExecutor(Executor):
    debug: DebugDevice

    def __init__(
        self,
        debug: DebugDevice,
        installed: Installed,
        boot: Lifetime,
        timeout_s: Callable[[], float],
        *,
        may_reside: bool,
        shares_stack: bool,
        copied_code: Sequence[Chunk],
        rtos: Rtos | None,
    ) -> None:
        """`may_reside` is false where something must be able to halt the core at any moment.

        With `shares_stack` the firmware boots on our stack, and its interrupt handlers run there.
        """
        super().__init__(debug, boot, timeout_s)
        self.debug = debug
        self._port = contextlib.nullcontext(debug)
        self.bell = debug.capabilities.doorbell
        self._breakpoints = Breakpoints(installed, self._park, copied_code)
        self._run = RunControl(debug, self._breakpoints, before_user_code=self._yield_to_user_code)
        self._may_reside, self._shares_stack = may_reside, shares_stack
        self._stubs: Stubs | None = None
        self._server: StubServer | None = None
        self._is_booting = False
        self._rtos = rtos
        self._other_code: Region | None = None
        if debug.target.arch.is_bare_metal:
            watch = DeadLoopWatch(self._run, lambda: self.in_call, self._must_finish)
            self._run.pollers.append(watch.poll)

    def _must_finish(self) -> bool:
        return (self.in_call or self._is_booting) and self._run.ticker is None  # a plant may end any wait

    @property
    def run_control(self) -> RunControl:
        return self._run

    operation = run_control

    @property
    def can_serve_upcall(self) -> bool:
        is_asking = self._server is not None and self._server.asking is not None
        may_reside = self._may_reside and self._run.ticker is None and self.stack_watcher is None
        return is_asking and may_reside and self.debug.target.arch.upcalls.can_serve

    def halted(self) -> contextlib.AbstractContextManager[DebugDevice]:
        self._check_may_halt()
        self._park()
        return self._port

    memory_access = halted

    def at_stop(self) -> contextlib.AbstractContextManager[DebugDevice]:
        self._check_may_halt()
        if self._server or self._run.refusal is not None or not (self._levels and self._levels[-1].busy):
            self._close_idle_level()
        return self._port

    def _check_may_halt(self) -> None:
        if self._is_released:  # the core is a later boot's, and may be running
            self._boot.check()
        if (chip := self._run.chip) is not None and chip.is_running:
            chip.check_not_running()

    def install(self, workspace: Workspace, heap: Heap, *, uses_fpu: bool) -> None:
        super().install(workspace, heap, uses_fpu=uses_fpu)
        self._uses_fpu = uses_fpu
        self._breakpoints.add(workspace.parked)

    def allow_code_in(self, ram: Region) -> None:
        known = self._other_code or ram
        origin = min(known.origin, ram.origin)
        self._other_code = Region("code", origin, max(known.end, ram.end) - origin)
        if not (self.workspace.code_in_ram or self.is_pristine):
            self.at_stop()  # so that the next call looks at the memory's protection again

    def clean_cache(self) -> None:
        arch = self.debug.target.arch
        if self.has_runtime and arch.cpu.has_caches and arch.is_data_cache_on(self.debug):
            rtos, self._rtos = self._rtos, None  # whose structures cannot be read yet
            try:
                self.service_request(wire.Op.NOTHING)
                self._close_idle_level()
            finally:
                self._rtos = rtos

    def use_stubs(self) -> Stubs:
        if self._stubs is None:
            bell = self.bell if self.workspace.bell is not None else None
            stubs = Stubs(self.debug, self.workspace, bell)
            self._park()
            server = StubServer(self._run, stubs, drop_level=self._drop_level, on_error=self._stop_if_alive)
            self._breakpoints.apply(self.debug)
            self._stubs, self._server, self._run.upcalls = stubs, server, server
            self._offer_doorbell()
        return self._stubs

    def submit(
        self, request: Sendable, reply_size: int, *, may_stay: bool = True, is_service: bool = False
    ) -> bytes:
        bell, address = self.bell, request.address
        if self._rtos is not None and not is_service:
            self._watch_for_waits(request)
        if self.is_resident and may_stay:
            assert bell is not None
            request.send(True)
            if not bell.ring(address) or (self._stubs is not None and self._stubs.is_asking()):
                self._await_answer(bell, is_service)
        elif may_stay and bell is not None and self._can_reside(self.next_level()):
            if self.is_resident:  # an upcall has opened the level
                return self.submit(request, reply_size, is_service=is_service)
            request.send(True)
            bell.expect(address)
            self._launch(address)
            self._await_answer(bell, is_service)
        else:
            self._send_and_launch(request)
            return self._await_parking(address, reply_size, self._bound_s(is_service), is_service)
        if (shared := self._shared) is None:
            return self.debug.read(address, reply_size)
        offset = address - shared.origin
        return shared.memory[offset : offset + reply_size]

    def start(self, request: Sendable, until: int) -> None:
        if self._rtos is not None:
            self._watch_for_waits(request)
        with self._breakpoints.at([until]):
            self._send_and_launch(request)
            self._run.follow([until], time.monotonic() + self._timeout_s())

    def run_to_ready(self, entry: int, ready: Sequence[int], *, is_pristine: bool) -> None:
        self._run.begin_operation()
        self.has_run_firmware = True
        self._is_booting = True
        try:
            with self._breakpoints.at(ready):
                halt = self._boot_to(ready, time.monotonic() + self._timeout_s())
        finally:
            self._is_booting = False
        if halt is None or halt.pc not in ready:
            raise UnexpectedStop(Why.HALTED)
        self.is_pristine, self.has_run_firmware = is_pristine, not is_pristine
        if self.has_runtime and not is_pristine:  # the firmware is free to clear RAM as it boots
            if gap := self.workspace.gap:
                fences.check_vacant(gap, self.debug, has_fences=True)
            super().install(self.workspace, self._heap, uses_fpu=self._uses_fpu)
            self._offer_doorbell()

    def _boot_to(self, ready: Sequence[int], deadline: float) -> Halt | None:
        """Start-up code may write a new chip's settings and reset, and an emulator's chip is always new."""
        for _ in range(_MOST_BOOTS):
            self._run.resume()
            try:
                return self._run.follow(ready, deadline)
            except UnexpectedStop as stop:
                if stop.why is not Why.HALTED or not self.debug.why_halted().applies_settings:
                    raise
        raise UnexpectedStop(Why.HALTED)

    def abandon(self, depth: int) -> bool:
        level = self._levels[depth]
        self._park()
        while self._levels[-1] is not level:
            if not self.is_idle and not self.abandon(len(self._levels) - 1):
                return False
            self._close_idle_level()
        if not level.busy:
            return True
        registers = self.debug.read_registers()
        # In an interrupt handler, or in another thread, there is more to undo than a stack.
        in_handler = self.debug.target.arch.in_handler(registers)
        if in_handler or level.stack is None or not level.stack.contains(registers["sp"]):
            return False
        if self.stack_watcher:
            self.stack_watcher.before_abandoning()
        level.rest()
        self.service_request(wire.Op.NOTHING)
        return True

    def release(self, *, restore: bool) -> None:
        self._run.ticker = self._run.refusal = None
        if alarm := self.debug.capabilities.alarm:
            alarm(None)  # a tick's would outlast the firmware's own reset
        if restore:
            self._close_idle_level()
            self._withdraw_stubs()
        if self.debug.capabilities.chip and self.is_resident and not restore:
            self.debug.halt()  # which costs a simulator nothing
        else:
            with contextlib.suppress(Unsupported):  # a refusal to run on is no concern of the next boot
                self._park()  # far quicker than halting a runtime that sleeps
        super().release(restore=restore)

    def forget(self) -> None:
        super().forget()
        if self._server:
            self._server.asking = None

    # Upcalls

    def can_return(self, upcall: Upcall) -> bool:
        server = self._server
        # After a debug stop, an alarm may have rung, or the watchpoints have been removed.
        if server is None or server.has_stopped:
            return False
        return server.asking is upcall or (self.is_resident and self._levels[-1].upcall is upcall)

    def _drop_level(self) -> None:
        self.is_resident = False
        self._levels.pop().undo.close()

    def _stop_if_alive(self) -> None:
        if self._boot.alive and not self._is_released:
            self._close_idle_level()

    def _offer_doorbell(self) -> None:
        """Let the stubs use it, if there is one. The core must be halted."""
        workspace = self.workspace
        if self._stubs is not None and self._stubs.bell is not None:
            self.debug.write(workspace.upcall, bytes(wire.UPCALL_SIZE) + wire.control(wire.Op.LEAVE))
            complement = ~workspace.upcall & (1 << 8 * self.debug.target.arch.word_size) - 1
            self._write_mailbox(wire.MAILBOX_UPCALL, workspace.upcall, complement)
            self._stubs.listen()

    def _withdraw_stubs(self) -> None:
        """Leave firmware that goes on without this boot no way to wait for it."""
        if self._stubs is not None and self._stubs.bell is not None:
            self._write_mailbox(wire.MAILBOX_UPCALL, 0, 0)
            if patcher := self.debug.capabilities.patcher:
                patcher.unpatch()

    # Levels

    def _can_reside(self, level: Level) -> bool:
        return self.is_resident or (
            self._may_reside
            and self._run.ticker is None
            and self.workspace.bell is not None
            and len(self._levels) == 1
            and level.privileged
        )

    def _send_and_launch(self, request: Sendable) -> None:
        self._park()
        self.next_level()
        request.send(False)
        self._launch(request.address)

    def _launch(self, request: int) -> None:
        """Start a request on the parked or new level, and leave it running."""
        self._breakpoints.apply(self.debug)  # if comparators run out, nothing has started
        self.debug.jump(self._announce(request))
        self._run.resume()

    def _await_answer(self, bell: Bell, is_service: bool) -> None:
        def check_bell() -> None:
            if bell.is_overwritten:
                raise UnexpectedStop(Why.HALTED, "it overwrote memory far beyond any argument or buffer")

        def is_answered() -> bool:
            return bell.nudge() and not (self._stubs and self._stubs.is_asking())

        level, run = self._levels[-1], self._run
        level.busy, self.is_resident = True, False
        deadline = time.monotonic() + self._bound_s(is_service)
        run.pollers.append(check_bell)
        try:
            if run.follow((), deadline, while_running=is_answered, cancellable=not is_service):
                raise UnexpectedStop(Why.HALTED)
        finally:
            run.pollers.remove(check_bell)
        level.rest()
        self.is_resident = True

    def _await_parking(self, request: int, reply_size: int, timeout_s: float, is_service: bool) -> bytes:
        level, parked = self._levels[-1], self.workspace.parked
        reply = b""

        def done() -> bool:
            # Reading the reply first saves a probe the round trips of asking why the core halted.
            nonlocal reply
            try:
                reply = self.debug.read(request, reply_size)
            except HilError:
                return False  # the core may be gone, which asking will tell
            return bool(wire.STATUS.unpack_from(reply)[0] == wire.DONE)

        halt = self._run.follow(
            [parked], time.monotonic() + timeout_s, once_halted=done, cancellable=not is_service
        )
        if halt is not None:
            if halt.pc != parked:
                raise UnexpectedStop(Why.HALTED)
            reply = self.debug.read(request, reply_size)
        level.rest()
        return reply

    def _park(self) -> None:
        """From resident to parked, and from asking to stopped."""
        if self._run.refusal is not None:
            self._run.check_not_refused()
        if self._server:
            self._server.stop_asking()
        if not self.is_resident:
            return
        assert self.bell is not None
        self.is_resident, control = False, self.workspace.control
        self.debug.write(control, wire.control(wire.Op.NOTHING))
        self.bell.dismiss(control)
        self._levels[-1].busy = True
        self._await_parking(control, wire.STATUS.size, SERVICE_TIMEOUT_S, is_service=True)
        if self._stubs:
            self._stubs.listen()

    def _yield_to_user_code(self) -> None:
        self._close_idle_level()
        self.is_pristine = False
        if not self.in_call:
            self.has_run_firmware, self.chosen_task = True, None

    def _close_idle_level(self) -> None:
        """From resident or parked to stopped: put back the context that the level saved."""
        self._park()
        if not self._levels or (level := self._levels[-1]).busy:
            return
        if level.upcall and self._server:
            self._server.stop(level.upcall, self._launch)
        elif level.entered:
            self._leave()
        self._levels.pop()
        level.undo.close()

    def _leave(self) -> None:
        """Put back the system state. What is pending stays so, for a breakpoint to catch."""
        run, debug, workspace = self._run, self.debug, self.workspace
        deadline = time.monotonic() + SERVICE_TIMEOUT_S
        debug.write(workspace.control, wire.control(wire.Op.LEAVE))
        with self._breakpoints.at([workspace.left]):
            self._launch(workspace.control)
            run.follow([workspace.left], deadline, cancellable=False)
            if not (unmask_size := debug.target.arch.unmask_size):
                return
            debug.jump(workspace.unmask)
            debug.step()
            if debug.why_halted().pc != workspace.unmask + unmask_size:
                run.resume()  # this server has stepped into a handler, which must return first
                run.follow([workspace.left], deadline, cancellable=False)

    def _save_context(self, level: Level) -> int:
        workspace, debug, server = self.workspace, self.debug, self._server
        arch = debug.target.arch
        if not self.can_serve_upcall:
            self._park()
        if server and (upcall := server.asking):
            sp = wire.UPCALL[arch.word_size].unpack_from(upcall.record)[wire.UPCALL_SP]
            top, cuts_in = self._choose_stack(level, sp)
            self._keep_announcement(level.undo)
            level.is_masked = server.open_level(upcall, is_exclusive=cuts_in)
            level.upcall, level.entered = upcall, True
            self._announced, self.is_resident = 0, True
            return top
        if self._rtos is not None:
            self.clean_cache()
        if self.stack_watcher:
            self._run.finish_counting()
            self.stack_watcher.before_level()
        context = debug.save_context()
        level.stopped_sp = debug.read_registers(["sp"])["sp"]
        top, cuts_in = self._choose_stack(level, level.stopped_sp)
        if self._rtos is not None:
            self._borrow_task(level, self._rtos, top)
        if not self.is_pristine:
            in_ram = workspace.code if workspace.code_in_ram else self._other_code
            level.privileged = arch.prepare_for_calls(debug, in_ram, level.undo)
        level.is_masked = cuts_in and arch.mask_thread(debug, level.undo)
        # Undone first: pc must have left the runtime before its RAM is non-executable again.
        level.undo.callback(debug.restore_context, context)
        if self._levels:
            self._keep_announcement(level.undo)
        self.is_pristine = False
        return top

    def _borrow_task(self, level: Level, rtos: Rtos, top: int) -> None:
        from hil.device.execution.task_calls import Borrowed

        stack = level.stack
        assert stack is not None
        try:
            level.borrowed = borrowed = Borrowed(rtos, self.debug, self._breakpoints, level.undo)
        except Unsupported:  # the kernel is not as we know it, and so is treated as an unknown one
            return
        if top != stack.end:  # inside an unfinished call, whose paint this one must not spoil
            borrowed.nest_in(stack, top, keeps_paint=self.chosen_task is not None)
            return
        if self.chosen_task is not None and not self._levels:
            borrowed.hold_to_task(stack)
        level.stack = borrowed.settle_on(stack)
        if level.stack != stack:
            level.undo.callback(self._write_mailbox, wire.MAILBOX_CANARY, stack.origin)
            self._write_mailbox(wire.MAILBOX_CANARY, level.stack.origin)

    def _watch_for_waits(self, request: Sendable) -> None:
        is_asking = self._server is not None and self._server.asking is not None
        if is_asking or (self.is_idle and self._levels[-1].upcall):  # only a debug stop shows the task
            self._close_idle_level()
        if borrowed := self.next_level().borrowed:
            borrowed.arm(request.entry)

    def _choose_stack(self, level: Level, sp: int) -> tuple[int, bool]:
        """Set the level's stack. Gives its top, and whether it cuts in on another thread's request.

        Levels must end innermost first, so the scheduler must not go back to that thread meanwhile.
        """
        outer, arch = self._levels, self.debug.target.arch
        stack = level.stack = outer[-1].stack if outer else self.workspace.stack
        is_on_it = stack is not None and stack.contains(sp - 1)
        is_full = (
            is_on_it and bool(outer) and stack is not None and sp - RED_ZONE - stack.origin < _LEAST_STACK
        )
        if is_full or len(outer) == _MOST_LEVELS:
            raise OutOfMemory(
                f"there is no room for a call inside {len(outer)} unfinished ones. Does a mock "
                "call the function that it replaces, or is a `start` never finished?"
            )
        if is_on_it:
            return sp - RED_ZONE, False
        if arch.is_bare_metal and (outer or self._shares_stack):
            level.stack = self._borrow_stack(level.undo)
            return level.stack.end, bool(outer)
        if outer:  # a process's threads have room of their own
            level.stack = None
            return sp - RED_ZONE, False
        return self.workspace.stack.end, False

    def _borrow_stack(self, undo: contextlib.ExitStack) -> Region:
        """For when ours is in use to an unknown depth. A task's or a handler's own would be too small."""
        size = min(self.workspace.stack.size, self._heap.largest()[1] // 2) & -wire.ALIGN
        origin = self._heap.take(size, wire.ALIGN) if size >= _LEAST_STACK else None
        if origin is None:
            raise OutOfMemory(
                "there is no room for the second stack that a call from this task or handler needs; "
                "free some buffers first"
            )
        undo.callback(self._heap.give, origin, size)
        undo.callback(self._write_mailbox, wire.MAILBOX_CANARY, self.stack.origin)
        self.debug.write(origin, wire.CANARY)
        self._write_mailbox(wire.MAILBOX_CANARY, origin)
        if self.on_new_stack:
            self.on_new_stack(Region("stack", origin, size))
        return Region("stack", origin, size)

    def _keep_announcement(self, undo: contextlib.ExitStack) -> None:
        """A pending interrupt is taken before the outer level has read where its stack and request are."""
        word, workspace = self.debug.target.word_size, self.workspace
        words = wire.MAILBOX_REQUEST + 1 - wire.MAILBOX_STACK_TOP
        told = workspace.mailbox + wire.MAILBOX_STACK_TOP * word, words * word
        for address, size in (told, (workspace.control, BOUNCE_OFFSET)):
            undo.callback(self.debug.write, address, self.debug.read(address, size))
        undo.callback(setattr, self, "_announced", self._announced)
