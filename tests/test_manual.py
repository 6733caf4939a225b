"""Every Python example in the manual runs, and every link leads somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r'^```(\w+)(?: title="([^"]+)")?\n(.*?)^```$', re.M | re.S)


def blocks(page):
    return BLOCK.findall(page.read_text(encoding="utf-8"))


def has_examples(page):
    return any(language == "python" and not title for language, title, _ in blocks(page))


def run_pytest(folder, *arguments):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:labgrid",
        "-p",
        "no:pytest_embedded",
        *arguments,
    ]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)])}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=400)


def save_files(page, folder):
    for _, title, text in blocks(page):
        if title:
            (folder / title).write_text(text, encoding="utf-8")


@pytest.mark.parametrize("page", list(filter(has_examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    save_files(page, tmp_path)
    examples = [text for language, title, text in blocks(page) if language == "python" and not title]
    # A page of plain scripts runs as it is imported, and has no test of its own.
    (tmp_path / "test_page.py").write_text(
        "\n\n".join([*examples, "def test_imported(): pass"]), encoding="utf-8"
    )
    done = run_pytest(tmp_path, "--target=qemu-cortex-m3", "test_page.py")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout


def test_the_demo_passes():
    done = run_pytest(ROOT / "examples", "--target=host,qemu-cortex-m3", ".")
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_manuals_three_method_backend_passes_the_call_tests(tmp_path):
    save_files(ROOT / "docs" / "backends.md", tmp_path)
    (tmp_path / "mine-1.dist-info").mkdir()
    (tmp_path / "mine-1.dist-info" / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (tmp_path / "mine-1.dist-info" / "entry_points.txt").write_text(
        "[hil.backends]\nunicorn = mine:UnicornDevice\n"
    )
    names = ("calls", "structs", "globals", "buffers", "batches", "programs")
    files = [str(ROOT / "tests" / "behaviour" / f"test_{name}.py") for name in names]
    files += ["-k", "not cancel and not the_c_line"]  # these need run control
    done = run_pytest(
        tmp_path, "--target=unicorn-m4.yaml", f"--rootdir={ROOT}", f"-c{ROOT / 'pyproject.toml'}", *files
    )
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) > 50


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = BLOCK.sub("", page.read_text(encoding="utf-8"))
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub("`[^`]*`", "", prose)):
        linked = page.parent / file if file else page
        assert linked.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
    if page.name != "README.md":
        assert f"docs/{page.name}" in (ROOT / "README.md").read_text(encoding="utf-8")
