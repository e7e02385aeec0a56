"""The tutorial and the how-to guides, run on a real server. Each command must print what its page shows."""

import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from tests.support.evenhand import EVENHAND, Server, evenhand
from tests.support.programs import program
from tests.support.waiting import eventually

DOCS = Path(__file__).parents[2] / "docs"
TUTORIAL = DOCS / "tutorial.md"
GUIDES = [page for page in sorted(DOCS.glob("how-to/*.md")) if "```console" in page.read_text()]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def matches(shown, printed):
    """White space is ignored, since pages wrap long lines, and `...` stands for any text."""
    shown, printed = ("".join(text.split()) for text in (shown, printed))
    return re.fullmatch(".*".join(map(re.escape, shown.split("..."))), printed)


@pytest.fixture
def server(tmp_path):
    """The tutorial's server, which generates its admin token where the commands look for it."""
    (tmp_path / "docs").symlink_to(DOCS)
    config = tmp_path / "experiments.yaml"
    config.write_text(blocks(TUTORIAL, "yaml")[0])
    with Server(tmp_path / ".evenhand", "--config", config, admin_token=None).start() as server:
        yield server


def run(server, script):
    environment = os.environ | {
        "PATH": f"{EVENHAND.parent}{os.pathsep}{os.environ['PATH']}",
        "EVENHAND_PORT": str(server.port),
        "no_proxy": "127.0.0.1,localhost",
    }
    command = ["sh", "-ec", script.replace(":8000", f":{server.port}")]
    done = subprocess.run(
        command, cwd=server.data_dir.parent, env=environment, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def follow(server, page):
    def check(command, shown):
        printed = run(server, command)
        assert matches(shown, printed), f"$ {command}\n{printed}"
        return True

    program("curl", "apt-get install curl")
    steps = re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", "".join(blocks(page, "console")), re.MULTILINE)
    assert steps
    for command, shown in steps:
        if command.startswith("evenhand results"):  # Results trail the events by a moment.
            eventually(lambda step=(command, shown): check(*step))
        else:
            check(command, shown)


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
