"""The manual's links and source paths lead somewhere, and it names the gauges that exist."""

import re
from pathlib import Path

import pytest

from evenhand_analysis.render.prometheus import HELP

ROOT = Path(__file__).parents[2]
MANUAL = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *MANUAL]
SOURCE_PATH = re.compile(
    r"(?<![\w/.`])`?((?:assignment|analysis|service|tests|loadtest|docs|\.ci)/[\w/.-]*\w)"
)
CONFIG_PATH = re.compile(r"(?<![\w/.])config/[\w/-]+\.(?:yml|yaml|json)\b")

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor of each relative link."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / name).resolve() if name else page, anchor) for name, anchor in found]


@every_page
def test_every_link_leads_to_a_file_and_heading_that_exist(page):
    broken = [
        f"{target}#{anchor}"
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert not broken


@every_page
def test_every_source_path_exists(page):
    text = page.read_text()
    assert not [
        path for path in SOURCE_PATH.findall(text) + CONFIG_PATH.findall(text) if not (ROOT / path).exists()
    ]


@every_page
def test_a_link_that_shows_a_path_leads_to_that_path(page):
    shown = re.findall(r"\[`([\w./]+(?:\.py|/))`\]\(([^)]*)\)", page.read_text())
    assert not [path for path, target in shown if not f"/{target}".endswith(f"/{path}")]


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    assert set(MANUAL) - {target for target, _ in links(index)} == {index}


def test_every_gauge_of_a_report_is_documented():
    assert set(HELP) <= set(re.findall(r"`(\w+)`", (ROOT / "docs/http.md").read_text()))


def test_the_changelog_has_each_topic_once_in_a_release():
    for release in (ROOT / "CHANGELOG.md").read_text().split("\n## "):
        topics = re.findall(r"^### (.*)", release, re.MULTILINE)
        assert sorted(topics) == sorted(set(topics))
