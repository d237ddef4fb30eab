"""The wheel lists every package. Who may import whom is in `.importlinter`."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
FOLDERS = ("hangsim", "scenarios", "diagnosis", "simulator", "faultinject")


def test_pyproject_lists_every_package():
    listing = re.search(
        r"^packages = \[(.*?)\]", (ROOT / "pyproject.toml").read_text(), re.S | re.M
    )
    folders = {
        path.parent.relative_to(ROOT).parts
        for top in FOLDERS
        for path in (ROOT / top).rglob("*.py")
    }
    packages = {
        ".".join(parts if parts[0] == "hangsim" else ("hangsim", *parts)) for parts in folders
    }
    assert set(re.findall(r'"(.*?)"', listing[1])) == packages
