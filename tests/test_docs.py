"""Runs the examples in the README and the manual, each page in a folder of its own.

A block that starts with `# name.py` or `# name.yaml` is saved as that file. Other YAML must load,
other Python must run, and so must each `hangsim` and `pytest` command: with status 0, or as its
`# exits N` says. A block after `<!-- not run -->` is left alone.
"""

import ast
import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from hangsim import load

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(<!-- not run -->\n+)?^```(\w*)\n(.*?)^```", re.S | re.M)
COMMAND = re.compile(r"(\w+=\S* +)*(hangsim|pytest) ")
FRAMEWORK_PAGES = [
    page for page in PAGES if (ROOT / f"examples/frameworks/with_{page.stem}.py").exists()
]


def examples(page):
    blocks = BLOCK.findall(page.read_text(encoding="utf-8"))
    return [(language, code) for skipped, language, code in blocks if not skipped]


def commands(language, code, folder):
    """Saves what is to be saved, and yields what is to be run."""
    if named := re.match(r"# (\S+\.(?:py|yaml))\n", code):
        (folder / named[1]).write_text(code, encoding="utf-8")
    elif language == "yaml" and "program:" in code:
        (folder / "example.yaml").write_text(code, encoding="utf-8")
        load(folder / "example.yaml")
    elif language == "python":
        (folder / "example.py").write_text(code, encoding="utf-8")
        yield "pytest example.py" if "def test_" in code else "python example.py"
    elif language == "sh":
        lines = code.replace("\\\n", " ").splitlines()
        yield from filter(COMMAND.match, lines)


def marked(page):
    return pytest.param(
        page, id=page.stem, marks=[pytest.mark.framework] * (page in FRAMEWORK_PAGES)
    )


@pytest.mark.parametrize("page", [marked(page) for page in PAGES if examples(page)])
def test_examples_run(page, tmp_path):
    for name in ("examples", "benchmarks"):
        (tmp_path / name).symlink_to(ROOT / name)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    for language, code in examples(page):
        for command in commands(language, code, tmp_path):
            result = subprocess.run(
                ["bash", "-c", command],
                cwd=tmp_path,
                env=os.environ | {"PATH": path},
                capture_output=True,
                text=True,
            )
            expected = re.search(r"# exits (\d)", command)
            status = int(expected[1]) if expected else 0
            assert result.returncode == status, f"{command}\n{result.stdout}\n{result.stderr}"


def is_defined(target, script):
    """Reads the source, since an import of each framework would take a minute in all."""
    module, _, names = target.partition(":")
    if module == "__main__":
        file = script
    else:
        package, *rest = module.split(".")
        file = Path(find_spec(package).origin).parent.joinpath(*rest).with_suffix(".py")
    scope = ast.parse(file.read_text(encoding="utf-8"))
    for name in names.split("."):
        scope = {getattr(node, "name", None): node for node in scope.body}.get(name)
        if scope is None:
            return False
    return True


@pytest.mark.parametrize("page", FRAMEWORK_PAGES, ids=lambda page: page.stem)
def test_targets_exist_in_the_installed_framework(page):
    script = ROOT / f"examples/frameworks/with_{page.stem}.py"
    targets = re.findall(r"`at=([\w.]+:[\w.]+)`", page.read_text(encoding="utf-8"))
    assert targets
    assert [target for target in targets if not is_defined(target, script)] == []


def prose(page):
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """Those that GitHub makes of the page's headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)", prose(page))
    assert [link for link in links if not leads_somewhere(link, page)] == []


def test_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
