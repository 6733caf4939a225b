"""Whole pytest runs that compete for boards, emulators and the build cache."""

import itertools
import os
import random
import time
from xml.etree import ElementTree

import psutil
import pytest

from hil.lab.locks import acquire_any
from tests.lab.helpers import pool_of, wait_until
from tests.plugin.helpers import XDIST

# Each test logs when it had which board, and looks for another run's hand in its variable.
LOGGING_TESTS = """
import os, time, pytest

@pytest.mark.parametrize("turn", range({turns}))
def test_mine(device, turn, request):
    fw = device.load("counter.c", defines={{"MODULE": __name__}})
    def log():
        with open("log", "a") as file:
            file.write(f"{{device.target.pyocd.probe}} {{os.getpid()}} {{__name__}}\\n")
    log()
    fw.counter = os.getpid()
    time.sleep({sleep_s})
    assert fw.bump() == os.getpid() + 1
    log()
"""


def read_log(project):
    """(board, pid, module), in the order that it happened."""
    log = project.path / "log"
    return [tuple(line.split()) for line in log.read_text().splitlines()] if log.exists() else []


def assert_never_shared(log):
    for board in {entry[0] for entry in log}:
        turns = [pid for pid, _ in itertools.groupby(entry[1] for entry in log if entry[0] == board)]
        assert len(turns) == len(set(turns)), f"{board} went back and forth between {turns}"


@pytest.fixture
def start(project):
    """Starts pytest in the background. Afterwards nothing that a run started may be left."""
    runs = []
    mark = str(project.path)

    def start(*arguments):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("HIL_TEST_RUN", mark)
            runs.append(project.start("-p", "no:cacheprovider", *arguments))
        return runs[-1]

    def left():
        processes = psutil.process_iter(["environ"])
        return [each for each in processes if (each.info["environ"] or {}).get("HIL_TEST_RUN") == mark]

    yield start
    for run in runs:
        run.close()
    wait_until(lambda: not left())


def assert_passes(run, count):
    result = run.result()
    result.assert_outcomes(passed=count)
    assert result.ret == 0


def test_eight_runs_share_three_boards_while_some_are_killed(project, boards, start):
    project.save("lab.yaml", pool_of("abc"))
    project.save("test_a.py", LOGGING_TESTS.format(turns=4, sleep_s=0.1))
    runs = [start("--target=lab.yaml") for _ in range(8)]
    generator = random.Random(8)
    victims = []
    # One dies soon after a board is first taken, when others are flashing or waiting; two die holding one.
    wait_until(lambda: any(board.status()["in_use"] for board in boards))
    time.sleep(generator.uniform(0, 0.3))
    victims.append(generator.choice(runs))
    victims[-1].kill()
    for lines in sorted(generator.sample(range(1, 30), 2)):
        wait_until(lambda lines=lines: len(log := read_log(project)) >= lines and holder(log, runs, victims))
        victims.append(holder(read_log(project), runs, victims) or victims[-1])
        victims[-1].kill()
    for run in runs:
        if run not in victims:
            assert_passes(run, 4)
    assert_never_shared(read_log(project))
    assert len({board for board, *_ in read_log(project)}) == 3
    for board in boards:
        acquire_any([board.probe_id], 0).release()
        wait_until(lambda board=board: not board.status()["in_use"])


def holder(log, runs, spared):
    """The run that last used a board."""
    return next((run for run in runs if str(run.pid) == log[-1][1] and run not in spared), None)


def test_junit_names_the_probe_that_a_pool_gave(project, boards):
    project.save("lab.yaml", pool_of("ab"))
    project.save("test_a.py", "def test_a(device): pass\ndef test_plain(): pass")
    lock = acquire_any([boards[0].probe_id], 0)
    project.run("--target=lab.yaml", "--junitxml=out.xml").assert_outcomes(passed=2)
    lock.release()
    on_a_board, plain = (
        {each.get("name"): each.get("value") for each in case.iter("property")}
        for case in ElementTree.parse(project.path / "out.xml").iter("testcase")
    )
    assert (on_a_board, plain) == ({"hil.target": "lab", "hil.probe": "b"}, {})


def test_a_run_that_waits_in_vain_says_so_and_ends_in_errors(project):
    project.save("lab.yaml", "extends: host\nlock: {id: bench, timeout: 100ms}")
    project.save("test_a.py", "def test_a(device): pass\ndef test_b(device): pass")
    lock = acquire_any(["bench"], 0)
    result = project.run("--target=lab.yaml")
    lock.release()
    result.assert_outcomes(errors=2)
    assert result.stderr.str().count("hil: waiting up to 0.1 s: bench is held by") == 1
    result.stdout.fnmatch_lines([f"*no board came free*pid {os.getpid()}*"])


def test_sixteen_qemu_runs_share_a_cold_cache(project, start):
    """Each run that finds no runtime compiles one, which is slow. So only three race for that."""
    project.monkeypatch.setenv("HIL_CACHE_DIR", str(project.path / "cold"))
    for count in (3, 16):
        project.save("runs.c", f"int runs(void) {{ return {count}; }}")
        project.save(
            f"test_{count}.py", f"def test_runs(device): assert device.load('runs.c').runs() == {count}"
        )
        for run in [start("--target=qemu-cortex-m3", f"test_{count}.py") for _ in range(count)]:
            assert_passes(run, 1)


def test_workers_take_turns_and_a_module_is_flashed_on_one_board(project, boards):
    boards[0].power(False)
    project.save("lab.yaml", pool_of("abc"))
    for name in "abc":
        project.save(f"test_{name}.py", LOGGING_TESTS.format(turns=5, sleep_s=0))
    result = project.run("--target=lab.yaml", *XDIST, "-n3")
    result.assert_outcomes(passed=15)
    result.stdout.fnmatch_lines(["*hil lab*", "lab: board hilvirtual:a is dead and left the pool*"])
    log = read_log(project)
    assert_never_shared(log)
    assert len({pid for _, pid, _ in log}) == 3
    assert len({(board, module) for board, _, module in log}) == 3


def test_workers_that_each_need_both_boards_do_not_deadlock(project):
    project.save("lab.yaml", "extends: host\npool: [lock: {id: a}, lock: {id: b}]\nlock: {timeout: 2min}")
    test = """
        def test_one(device):
            assert device.load("counter.c").bump() == 1

        def test_two(device, hil_connect):
            first = device.load("counter.c")
            second = hil_connect().load("counter.c")
            assert [first.bump(), first.bump(), second.bump()] == [1, 2, 1]
        """
    project.save("test_a.py", test)
    project.run("--target=lab.yaml", *XDIST, "-n2", "--dist=each").assert_outcomes(passed=4)
