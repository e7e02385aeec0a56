"""The tutorial and the how-to guides, run on a real server. Each command must print what its page shows."""

import shlex

import pytest

from tests.support.evenhand import Server, evenhand
from tests.support.manual import DOCS, blocks, follow, matches, run
from tests.support.waiting import eventually

TUTORIAL = DOCS / "tutorial.md"
GUIDES = [page for page in sorted(DOCS.glob("how-to/*.md")) if "```console" in page.read_text()]


@pytest.fixture
def server(tmp_path):
    """The tutorial's server, which generates its admin token where the commands look for it."""
    (tmp_path / "docs").symlink_to(DOCS)
    config = tmp_path / "experiments.yaml"
    config.write_text(blocks(TUTORIAL, "yaml")[0])
    with Server(tmp_path / ".evenhand", "--config", config, admin_token=None).start() as server:
        yield server


def test_the_tutorial_reaches_a_verdict_and_ships(server):
    follow(server, TUTORIAL)


@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.stem)
def test_a_guides_commands_print_what_it_shows(server, tmp_path, page):
    for config in blocks(page, "yaml"):
        (tmp_path / "experiments.yaml").write_text(config)
    for rows in blocks(page, "csv"):
        (tmp_path / "history.csv").write_text(rows)
    follow(server, page)


def test_the_python_guides_click_is_counted_in_its_arm(server):
    [example] = blocks(DOCS / "how-to/call-from-python.md", "python")
    assert run(server, f"python -c {shlex.quote(example)}") == "personal\n"
    eventually(
        lambda: matches("...treatment 1 no estimate...", run(server, "evenhand results personal-ranking"))
    )


def test_the_file_guides_command_finds_a_planted_lift(tmp_path, rng, monkeypatch):
    page = DOCS / "how-to/analyse-a-file.md"
    rows = [
        f"v{number},{arm},{before + rng.normal(lift, 1):.2f},{rng.integers(2)},{before:.2f}\n"
        for number, before in enumerate(rng.normal(10, 2, 2000))
        for arm, lift in [("new", 1) if number % 2 else ("old", 0)]
    ]
    (tmp_path / "users.csv").write_text("".join([*blocks(page, "csv"), *rows]))
    monkeypatch.chdir(tmp_path)
    [command] = blocks(page, "sh")
    assert "SHIP  new is better on spend" in evenhand(*shlex.split(command)[1:]).stdout
