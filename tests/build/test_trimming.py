"""The cache has a bound, and keeping to it takes nothing that is in use."""

import os
import time

import pytest
from filelock import FileLock

from hil import _cache
from hil.build.store import produce

DAY_S = 24 * 3600
SIZE = 100_000


@pytest.fixture
def root(tmp_path, monkeypatch):
    """A cache with room for three products."""
    monkeypatch.setenv("HIL_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(_cache, "LIMIT_BYTES", 3 * SIZE + SIZE // 2)
    return tmp_path / "v1"


def product(letter):
    return produce(f"{letter}.o", letter, lambda job: job.write("out", letter * SIZE)).path


def let_pass(root, seconds):
    for path in root.rglob("*"):
        os.utime(path, (time.time(), path.stat().st_mtime - seconds))


def kept(root):
    return "".join(sorted(path.name[0] for path in root.glob("build/*.o")))


def test_the_least_recently_used_go_first(root):
    for letter in "abcad":
        product(letter)
        let_pass(root, 2 * DAY_S)
    assert kept(root) == "abcd"
    product("e")
    assert kept(root) == "acde"
    assert product("b").read_text() == "b" * SIZE


def test_what_was_used_in_the_last_twelve_hours_stays_whatever_its_size(root):
    for letter in "abcde":
        product(letter)
    let_pass(root, DAY_S / 2 - 60)
    for letter in "abcde":
        product(letter)
    let_pass(root, DAY_S / 2)
    product("f")
    assert kept(root) == "abcdef"


def test_a_hit_neither_trims_nor_writes(root):
    for letter in "abcde":
        product(letter)
    let_pass(root, 2 * DAY_S)
    product("a")
    assert kept(root) == "abcde"
    let_pass(root, 60)
    before = {path: path.stat().st_mtime_ns for path in root.rglob("*")}
    product("a")
    assert {path: path.stat().st_mtime_ns for path in root.rglob("*")} == before


def test_only_our_own_leftovers_are_removed(root, monkeypatch):
    monkeypatch.setattr(_cache, "LIMIT_BYTES", 0)
    product("a")
    _cache.save_entry(_cache.cache_dir("symbols") / f"{0:064x}.1.index", b"index")
    (root / "build/notes.txt").write_text("somebody else's")
    (root / "build/job-killed_1/deeper").mkdir(parents=True)
    let_pass(root, 2 * DAY_S)
    (root / "build/job-running1").mkdir()
    _cache.trim_if_due(root)
    assert sorted(path.name for path in root.glob("*/*")) == ["job-running1", "notes.txt"]


def test_an_old_file_is_not_handed_out_while_another_process_trims(root, monkeypatch):
    monkeypatch.setattr(_cache, "_LOCK_TIMEOUT_S", 0)
    path = product("a")
    let_pass(root, 2 * DAY_S)
    with FileLock(root / "trimming.lock"):
        assert not _cache.mark_used(path)
        assert time.time() - product("a").stat().st_mtime < DAY_S  # made afresh
