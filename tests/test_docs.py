"""The manual's links lead somewhere, and it stays short enough to read."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
GENERATED = ROOT / "docs/results"
PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    *sorted(page for page in ROOT.glob("docs/**/*.md") if GENERATED not in page.parents),
]
SOURCE_FOLDERS = (".ci", ".github", "configs", "csrc", "docker", "kvq_plugin", "tests", "tools")
MAX_WORDS = 15_000


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Each relative link's file and anchor."""
    for target in re.findall(r"\]\(([^)]+)\)", prose(page)):
        if "://" not in target:
            name, _, anchor = target.partition("#")
            yield (page.parent / name).resolve() if name else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_anchors_resolve(page):
    broken = [
        f"{file}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert not broken


def test_the_readme_links_to_every_page():
    readme, *others = PAGES
    assert {page.resolve() for page in others} <= {file for file, _ in links(readme)}


def test_pages_named_in_source_and_configs_exist():
    files = [ROOT / name for name in ("CMakeLists.txt", "Makefile", "pyproject.toml")]
    files += [file for folder in SOURCE_FOLDERS for file in (ROOT / folder).rglob("*")]
    named = {
        (str(file.relative_to(ROOT)), name.decode())
        for file in files
        if file.is_file() and file.suffix not in (".pyc", ".so")
        for name in re.findall(rb"\bdocs/[\w/-]+\.md", file.read_bytes())
    }
    assert named
    assert not [(file, name) for file, name in named if not (ROOT / name).exists()]


def test_the_manual_is_within_its_word_limit():
    assert sum(len(page.read_text("utf-8").split()) for page in PAGES) <= MAX_WORDS
