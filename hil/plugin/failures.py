"""What a failed test leaves behind, and the line between a test's failure and the lab's.

Reports carry everything that the summary needs as attributes, which pytest-xdist passes on.
"""

from __future__ import annotations

import contextlib
import hashlib
import re
import sys
from collections.abc import Generator
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING

import pytest

from hil.errors import DeviceLost, DeviceUnavailable, HilError, TargetError
from hil.plugin.bench import bench
from hil.plugin.selection import uses_target

if TYPE_CHECKING:
    from hil.lab.connect import LabDevice

_SHOWN_CHARACTERS = 20_000
_PACKAGE = Path(__file__).parents[1]
_FAILURE_LOGGED = pytest.StashKey[bool]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("hil")
    group.addoption(
        "--hil-logs",
        metavar="DIR",
        help="where failed tests keep their console log and fault report (default: in pytest's cache)",
    )
    group.addoption(
        "--hil-debug",
        action="store_true",
        help="hold a failed test's device, and print the gdb command that attaches to it",
    )


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("hil_debug") and config.getoption("numprocesses", None):
        raise pytest.UsageError("--hil-debug needs the terminal, which pytest-xdist's workers lack; add -n 0")
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(_Summary(), "hil-summary")


# Outermost, so that it has the last word after xfail.
@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    here = bench(item.config)
    error = call.excinfo.value if call.excinfo else None
    is_brief = isinstance(error, HilError) and not item.config.getoption("fulltrace")
    if call.excinfo and is_brief:
        _hide_our_frames(call.excinfo)
    report = yield
    if is_brief and error and error.__cause__:  # the message has the cause, in words
        del getattr(report.longrepr, "chain", [])[:-1]
    if news := here.crew.take_news():
        report.__dict__["hil_news"] = news
    trouble = _cause(error, DeviceLost, DeviceUnavailable)
    if call.excinfo and (trouble or (call.when == "setup" and isinstance(error, TargetError))):
        report.outcome = "failed"
        report.__dict__.pop("wasxfail", None)
        report.__dict__["hil_infrastructure"] = bool(trouble)
        if isinstance(error, HilError) and call.when == "setup":
            report.longrepr = call.excinfo.getrepr(style="value", chain=False)
        elif isinstance(report.longrepr, tuple):  # a skip's reason
            report.longrepr = f"{type(trouble).__name__}: {trouble}"
    if call.when == "call" or trouble:
        for device in here.devices:
            device._link.note_test(lost=trouble is not None)
    if report.failed and (uses_target(item) or isinstance(error, HilError)):
        _keep_evidence(item, report, here.devices)
        if item.config.getoption("hil_debug") and not trouble:
            _hold(item, report, here.devices)
    return report


def _hide_our_frames(excinfo: pytest.ExceptionInfo[BaseException]) -> None:
    """pytest follows the raw links between frames, so filtering its list is not enough."""
    entries = [excinfo.tb]
    while inner := entries[-1].tb_next:
        entries.append(inner)
    rest = None
    for entry in reversed(entries):
        if _PACKAGE not in Path(entry.tb_frame.f_code.co_filename).parents:
            rest = TracebackType(rest, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    if rest:
        excinfo.traceback = type(excinfo.traceback)(rest)


def _cause(error: BaseException | None, *kinds: type[HilError]) -> BaseException | None:
    """An error of these kinds that `error` is, groups or came from. A skip comes from what it handles."""
    pending, seen = [error], set()
    while pending:
        error = pending.pop()
        if error is None or id(error) in seen:
            continue
        if isinstance(error, kinds):
            return error
        seen.add(id(error))
        pending += [error.__cause__, *(error.exceptions if isinstance(error, BaseExceptionGroup) else ())]
        if isinstance(error, pytest.skip.Exception | pytest.xfail.Exception):
            pending.append(error.__context__)
    return None


def _keep_evidence(item: pytest.Item, report: pytest.TestReport, devices: list[LabDevice]) -> None:
    files = {f"{report.when}-report.txt": f"{item.nodeid}\n\n{report.longreprtext}\n"}
    for number, device in enumerate(devices, 1):
        suffix = f"-{number}" if number > 1 else ""
        output = files[f"console{suffix}.log"] = device.console._transcript
        if output:
            cut = "[the start is in the log]\n" if len(output) > _SHOWN_CHARACTERS else ""
            shown = cut + _printable(output[-_SHOWN_CHARACTERS:])
            report.sections.append((f"Captured console of {device.target.name}{suffix}", shown))
    try:
        if devices and (folder := _log_folder(item)):
            for name, text in files.items():
                (folder / name).write_text(text, encoding="utf-8", errors="replace", newline="")
            report.sections.append(("hil logs", str(folder)))
    except OSError as error:
        report.sections.append(("hil logs", f"could not be kept: {error}"))


def _printable(output: str) -> str:
    """Firmware's output without the control codes that a terminal would obey."""
    return re.sub(
        r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda m: f"\\x{ord(m[0]):02x}", output.replace("\r\n", "\n")
    )


def _log_folder(item: pytest.Item) -> Path | None:
    config = item.config
    if chosen := config.getoption("hil_logs"):
        root: Path = config.invocation_params.dir / chosen
    elif hasattr(config, "cache"):
        root = config.cache.mkdir("hil-logs")
    else:
        return None
    digest = hashlib.sha256(item.nodeid.encode(errors="replace")).hexdigest()[:8]
    folder = root / f"{re.sub(r'[^A-Za-z0-9_-]+', '_', item.name)[:100].strip('_')}-{digest}"
    folder.mkdir(parents=True, exist_ok=True)
    if not item.stash.get(_FAILURE_LOGGED, False):
        item.stash[_FAILURE_LOGGED] = True
        for earlier_run in folder.glob("*-report.txt"):
            earlier_run.unlink()
    return folder


def _hold(item: pytest.Item, report: pytest.TestReport, devices: list[LabDevice]) -> None:
    if not devices:
        return
    capture = item.config.pluginmanager.getplugin("capturemanager")
    with contextlib.ExitStack() as held:
        if capture:
            capture.suspend(in_=True)
            held.callback(capture.resume)
        print(f"\n{report.longreprtext}\n")
        holding = False
        for device in devices:
            try:
                command = held.enter_context(device._hold_for_debugger())
            except HilError as error:
                print(f"{device.target.name} cannot be held: {error}")
            else:
                holding = True
                print(f"{device.target.name} is held. Attach with:\n\n    {command}\n")
        if holding:
            print("Press Enter to go on.", flush=True)
            with contextlib.suppress(OSError):  # there is no terminal
                sys.stdin.readline()


class _Summary:
    """Runs where the reports are shown."""

    def __init__(self) -> None:
        self._errors = 0
        self._news: dict[str, int] = {}

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None]:
        for line in getattr(report, "hil_news", ()):
            self._news[line] = self._news.get(line, 0) + 1
        when = report.when
        if getattr(report, "hil_infrastructure", False):
            self._errors += 1
            if when == "call":
                report.when = "setup"  # the only way to an <error> in JUnit XML
        try:
            return (yield)
        finally:
            report.when = when

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        return ("error", "E", "ERROR") if getattr(report, "hil_infrastructure", False) else None

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._errors or self._news:
            terminalreporter.section("hil lab", yellow=True)
        for line, count in self._news.items():
            terminalreporter.line(line if count == 1 else f"{line} ({count} times)")
        if self._errors:
            terminalreporter.line(f"errors from a missing or lost device, not from the test: {self._errors}")
