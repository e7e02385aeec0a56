"""The demo, as a new user gets it: from a wheel, away from the checkout."""

import os
import re
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

from tests.support.evenhand import EVENHAND
from tests.support.manual import README, blocks, matches
from tests.support.process import free_port


def test_the_demo_in_the_wheel_finds_a_winner_a_flat_result_an_arm_to_halt_and_a_fading_effect(tmp_path):
    (wheel,) = WheelBuilder(str(Path(__file__).parents[2])).build(
        directory=str(tmp_path), versions=["standard"]
    )
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    start = "import evenhand_service.cli.main as cli; print(cli.__file__); cli.main()"
    # The demo must ignore settings that point at a real deployment.
    environment = os.environ | {
        "PYTHONPATH": str(tmp_path / "site"),
        "EVENHAND_ARCHIVE": str(tmp_path / "real"),
    }
    done = subprocess.run(
        [sys.executable, "-c", start, "demo", "--exit"],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(str(tmp_path / "site"))
    assert re.findall(r"^([\w-]+) \(phase 1, .*, (\w+)\)\n\n([A-Z]+)", done.stdout, re.MULTILINE) == [
        ("two-tower", "running", "SHIP"),
        ("clickbait", "halted", "HOLD"),
        ("large-thumbnails", "running", "INCONCLUSIVE"),
        ("confetti", "running", "KEEP"),
    ]
    # A halt comes at no fixed moment, so the figures vary.
    assert matches(re.sub(r"\d+\.\d+", "...", f"...{blocks(README, 'text')[0]}..."), done.stdout)
    said = " ".join(done.stdout.split())
    assert "verdict: ship" not in said.partition("confetti (phase")[2]
    assert "the effect is fading" in said and re.search(r"search_ctr .* mrr .*clickbait \(phase", said)
    assert not (tmp_path / "real").exists()


def test_ctrl_c_ends_the_demo_without_an_error_and_leaves_nothing(tmp_path):
    command, environment = [EVENHAND, "demo", "--port", str(free_port())], {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, env=os.environ | environment, stderr=subprocess.PIPE, text=True) as demo:
        assert demo.stderr.readline().startswith("Sending")
        demo.send_signal(signal.SIGINT)
        said = demo.stderr.read()
    assert (demo.returncode, "Error" in said) == (130, False), said
    assert not list(tmp_path.iterdir())
