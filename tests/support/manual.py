"""Reads the examples out of a page of the manual, and runs them against a server."""

import os
import re
import subprocess

from tests.support.evenhand import EVENHAND
from tests.support.programs import ROOT, program
from tests.support.waiting import eventually

DOCS = ROOT / "docs"
README = ROOT / "README.md"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def matches(shown, printed):
    """White space is ignored, since pages wrap long lines, and `...` stands for any text."""
    printed, *parts = ("".join(text.split()) for text in (printed, *shown.split("...")))
    return re.fullmatch(".*".join(map(re.escape, parts)), printed)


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
