"""The manual's reference has each public name, with its signature as it is."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
OBJECTS = "device|console|clock|kernel|run|stop|frame|buffer|object|pointer"


def test_the_reference_is_complete():
    pinned = (ROOT / "tests" / "public_names.txt").read_text(encoding="utf-8")
    members = re.findall(rf"^<({OBJECTS})>(\.[a-z].*)", pinned, re.M)
    names = [owner + member for owner, member in members]
    names += re.findall(r"^(hil\.\w+(?:\(.*\))?)(?::|$)", pinned, re.M)
    names += re.findall(r"^variable (\w+)", pinned, re.M)
    assert len(names) > 100
    page = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    assert [name for name in names if f"`{name}`" not in page] == []
