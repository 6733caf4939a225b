"""Baselines, the summary's table and JUnit properties, through real pytest runs."""

import json
import random
import re
import shutil
from xml.etree import ElementTree

import pytest

from hil import ArgumentError
from hil.checks.baseline import METRICS, Baseline, Tolerance, describe
from tests.plugin.helpers import ROOT, XDIST

KERNEL = """
int work(int n)
{
    volatile int cells[%d];
    for (unsigned i = 0; i < sizeof cells / sizeof *cells; i++)
        cells[i] = n;
    return cells[0];
}
"""
TESTS = """
def test_work(device):
    fw = device.load("work.c")
    assert fw.work.measure(1).result == fw.work.measure(1).result == 1

def test_other(device):
    device.load("work.c").work.measure(2)
"""
STORED = ROOT / "fixtures" / "stored"
M3 = "qemu-cortex-m3"
WORK = f"test_work.py::test_work[{M3}]"


def figures(count=100, stack=100, code=100, unit="cycles"):
    return {"unit": unit, "count": count, "stack_bytes": stack, "code_bytes": code}


@pytest.fixture
def project(project):
    project.pytester.makefile(".c", work=KERNEL % 20)
    project.pytester.makepyfile(test_work=TESTS)
    return project


def run(project, *options):
    return project.run(f"--target={M3}", "--hil-baseline=base line.json", *options)


def test_record_compare_regress_and_update(project):
    path = project.path / "base line.json"
    run(project, "--hil-baseline-update", "--target=host", *XDIST, "-n2").assert_outcomes(passed=4)
    text = path.read_text()
    recorded = json.loads(text)
    assert text == json.dumps(recorded, indent=1, sort_keys=True) + "\n"
    assert (recorded["version"], list(recorded["targets"])) == (1, ["host", M3])
    work = recorded["targets"][M3][WORK]
    assert work["work"] == work["work#2"]
    assert work["work"]["unit"] == "instructions"
    assert work["work"]["count"] > 40 and work["work"]["stack_bytes"] >= 80

    result = run(project, "--hil-baseline-tolerance=0", "--junitxml=junit.xml")
    result.assert_outcomes(passed=2)
    result.stdout.re_match_lines(
        [rf"test_work\[{M3}\] +{M3} +work +instructions +{work['work']['count']} .* ok"]
    )
    case = ElementTree.parse(project.path / "junit.xml").find(f".//testcase[@name='test_work[{M3}]']")
    properties = {p.get("name"): p.get("value") for p in case.iter("property")}
    assert (properties["hil.target"], properties["hil.work.instructions"]) == (M3, str(work["work"]["count"]))
    assert len(bytes.fromhex(properties["hil.image"])) >= 16

    project.pytester.makefile(".c", work=KERNEL % 40)
    result = run(project)
    result.assert_outcomes(failed=2)
    result.stdout.fnmatch_lines(
        [f"work on {M3}: instructions rose from *", "*stack bytes rose*", "*(+*%)*regressed"]
    )
    assert path.read_text() == text

    project.pytester.makepyfile(test_work=TESTS + "    assert False")
    run(project, "--hil-baseline-update").assert_outcomes(passed=1, failed=1)
    updated = json.loads(path.read_text())["targets"]
    assert updated[M3].pop(WORK)["work"]["count"] > recorded["targets"][M3].pop(WORK)["work"]["count"]
    assert updated == recorded["targets"]  # neither the failed test nor the other target has changed


def test_what_is_not_compared_is_named(project):
    document = {"version": 1, "targets": {M3: {WORK: {"renamed": figures()}}}}
    (project.path / "base line.json").write_text(json.dumps(document))
    run(project).stdout.fnmatch_lines(["not in the baseline*: 3;*", "*no longer measures renamed*"])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--hil-baseline=missing.json"], "no baseline"),
        (["--hil-baseline-update"], "needs --hil-baseline"),
        (
            ["--hil-baseline=b.json", "--hil-baseline-update", "--hil-baseline-tolerance=nan"],
            "not a tolerance",
        ),
        (["--hil-baseline=work.c"], "not a usable baseline"),
        (["--hil-cov", "test_work.py"], "name of a file to write"),
        (["--hil-report=work.c/page.html"], "cannot write"),
    ],
)
def test_mistakes_stop_the_run_before_it_starts(project, options, words):
    result = project.run(*options)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert words in result.stderr.str()


@pytest.mark.parametrize(
    ("tolerance", "now", "before", "regressions"),
    [
        ("2", figures(102, 102, 102), figures(), 0),
        ("2", figures(103, 103, 103), figures(), 3),
        ("stack=0, 5%", figures(105, 101, 1), figures(), 1),
        ("2", figures(stack=8), figures(stack=0), 1),
        ("2", figures(stack=None), figures(), 0),
        ("2", figures(1, unit="instructions"), figures(), 1),
        ("2", figures(19_000, unit="ns"), figures(unit="ns"), 0),
        ("2", figures(3e6, unit="ns"), figures(1e6, unit="ns"), 1),
        ("ns=300", figures(3e6, unit="ns"), figures(1e6, unit="ns"), 0),
    ],
)
def test_tolerance(tolerance, now, before, regressions):
    assert len(Tolerance.parse(tolerance).regressions(now, before)) == regressions


@pytest.mark.parametrize(
    "document",
    [
        [],
        {"version": 2, "targets": {}},
        {"version": 1},
        {"version": 1, "targets": {"t": {"a": {"k": figures("9")}}}},
        {"version": 1, "targets": {"t": {"a": {"k": figures(10**400)}}}},
    ],
)
def test_a_damaged_or_newer_file_is_refused(tmp_path, document):
    (tmp_path / "b.json").write_text(json.dumps(document))
    with pytest.raises(ArgumentError, match="not a usable baseline"):
        Baseline(tmp_path / "b.json")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[" * 100_000, "recursion|Stack overflow"),
        ('{"version": 1, "targets": {"t": {"a": {}}, "t": {}}}', "'t' appears twice"),
    ],
    ids=["deep", "merged"],
)
def test_hostile_json_is_refused(tmp_path, text, words):
    (tmp_path / "b.json").write_text(text)
    with pytest.raises(ArgumentError, match=words):
        Baseline(tmp_path / "b.json")


def mutants(data, count):
    """`data` with one of its tokens replaced, or with one byte changed."""
    rng, tokens = random.Random(8), list(re.finditer(rb'"[^"]*"|\d+|[{}]', data))
    junk = [
        b"null",
        b"true",
        b"-1",
        b"0",
        b"1e999",
        b"NaN",
        b"9" * 400,
        b"9" * 5000,
        b"[]",
        b"{}",
        b'"\\ud800"',
    ]
    for _ in range(count):
        start, end = rng.choice(tokens).span()
        yield data[:start] + rng.choice(junk) + data[end:]
        at = rng.randrange(len(data))
        yield data[:at] + rng.randbytes(1) + data[at + 1 :]


def test_a_mutated_file_is_refused_or_usable(tmp_path):
    data, path, usable = (STORED / "baseline.v1.json").read_bytes(), tmp_path / "b.json", 0
    (test,) = json.loads(data)["targets"][M3]
    huge = figures(10**9, 10**9, 10**9, "instructions")
    for mutant in mutants(data, 300):
        path.write_bytes(mutant)
        try:
            baseline = Baseline(path)
        except ArgumentError:
            continue
        usable += 1
        for before in baseline.of(M3, test).values():
            assert Tolerance().regressions(huge, before)
            assert all(describe(metric, huge, before) for metric in METRICS)
        baseline.save(still_exists=lambda test: True)
        assert Baseline(path).of(M3, test) == baseline.of(M3, test)
    assert 20 < usable < 300


def test_a_file_of_version_1_opens_whole(tmp_path):
    path = tmp_path / "b.json"
    shutil.copy(STORED / "baseline.v1.json", path)
    baseline = Baseline(path)
    assert baseline.of("host", "test_stored.py::test_twice[host]") == {"twice": figures(450, 8, 4, "ns")}
    path.unlink()
    baseline.save(still_exists=lambda test: True)
    assert path.read_bytes() == (STORED / "baseline.v1.json").read_bytes()


def test_a_file_of_version_1_still_matches_its_test(project):
    shutil.copy(STORED / "baseline_suite.py", project.path / "test_stored.py")
    shutil.copy(STORED / "delay.S", project.path)
    shutil.copy(STORED / "baseline.v1.json", project.path / "base line.json")
    result = run(project, "test_stored.py", "--hil-baseline-tolerance=0")
    result.assert_outcomes(passed=1)
    result.stdout.re_match_lines([r".* delay +instructions +22 +8 +8 +ok", r".* delay#2 .* 202 +8 +8 +ok"])
