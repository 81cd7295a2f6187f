"""Every relative link of the manual leads to a file that exists, and to a heading that it has."""

import re
from collections import Counter
from pathlib import Path
from urllib.parse import unquote

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / name for name in ("README.md", "CONTRIBUTING.md", "CHANGELOG.md")] + sorted(ROOT.glob("docs/**/*.md"))
FENCED = re.compile(r"^ *```.*?^ *```$", re.MULTILINE | re.DOTALL)


def prose(page):
    return FENCED.sub("", page.read_text())


def anchors(page):
    """Those that GitHub makes of the headings. It numbers a heading that comes again."""
    titles = (re.sub(r"\]\(.*?\)", "", title) for title in re.findall(r"^#+ (.*)", prose(page), re.MULTILINE))
    counts = Counter(re.sub(r"[^\w -]", "", title.strip().lower()).replace(" ", "-") for title in titles)
    return {f"{anchor}-{n}" if n else anchor for anchor, count in counts.items() for n in range(count)}


def links(page):
    text = re.sub(r"`[^`\n]*`", "", prose(page))
    found = re.findall(r"\]\(([^)\s]+)", text) + re.findall(r'(?:src|href)="([^"]+)"', text)
    return [link for link in found if not re.match(r"\w+:", link)]


def resolves(link, page):
    path, _, anchor = unquote(link).partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or (target.suffix == ".md" and anchor in anchors(target)))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_resolve(page):
    broken = [link for link in links(page) if not resolves(link, page)]
    assert not broken, f"these lead nowhere: {', '.join(broken)}"
